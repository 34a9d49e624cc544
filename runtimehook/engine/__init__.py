"""The container lifecycle, every write, and reconciliation."""
