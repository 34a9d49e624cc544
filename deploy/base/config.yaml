# Every key is optional: see docs/config.md.
mode: observe  # report only; set it to enforce when the reports look right
cluster:
  watchPods: true
  advertise: true
  conditions: true
rules: []
