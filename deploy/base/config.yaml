# Every key is optional: see docs/settings.md. Start with `observe` to see what would be done.
mode: enforce
rules: []
