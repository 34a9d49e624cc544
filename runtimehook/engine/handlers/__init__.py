"""The handlers, which answer a front end's calls to create, start, resize and stop a container."""
