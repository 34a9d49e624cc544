"""The parts of the class `Ledger`, and the changes that it tells its subscribers."""
