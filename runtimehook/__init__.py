"""Gives Kubernetes containers their cpuset, CFS quota and memory protection before they start."""

VERSION = "0.1.0"
