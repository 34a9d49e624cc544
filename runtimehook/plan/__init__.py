"""Decides the values of containers and of their ancestor cgroups, from their settings. Nothing here does I/O."""
