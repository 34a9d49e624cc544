"""The controllers that talk to the API server, about pods, the Node and its node group."""
