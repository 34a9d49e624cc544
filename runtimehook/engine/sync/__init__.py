"""What learns from the runtime and the node: it lists, describes, times out calls and finds placements."""
