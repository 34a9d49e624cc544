"""The daemon's core: it answers the front ends' calls, and keeps the node in line with the ledger."""
