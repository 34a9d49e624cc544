"""The controllers that keep the ledger in step with the runtime and the node."""
