"""Commands, wiring and tables."""
