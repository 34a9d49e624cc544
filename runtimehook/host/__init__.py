"""The node: sysfs, procfs, cgroups, systemd and kubelet's files, all read below one root."""
