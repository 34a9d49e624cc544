"""What talks to the API server: the watch, pods, the Node and node groups."""
