"""The containerd NRI plugin."""
