"""What workloads gain on the real test node."""
