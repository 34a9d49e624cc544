"""What answers a call from a front end: create, start, resize and stop, and how the front ends differ."""
