"""What writes: containers, ancestors, isolation, elastic pools, start-up quotas, records and Events."""
