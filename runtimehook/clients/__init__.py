"""Clients of the services around the daemon."""
