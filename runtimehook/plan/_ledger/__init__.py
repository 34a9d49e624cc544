"""The base classes of `Ledger`, and the changes that it publishes to its subscribers."""
