"""The controllers, which write containers, ancestors, isolation, elastic pools, records and Events."""
