"""What turns a bare Debian tree into a node."""

import shutil
from pathlib import Path

HOSTNAME = "node"

PACKAGES = (
    "busybox-static",
    "containerd",
    "containernetworking-plugins",
    "crun",
    "dbus",
    "initramfs-tools",  # Never run, but the kernel depends on some such tool, and images.py disarms this one.
    "iproute2",
    "iptables",
    "irqbalance",
    "kmod",
    "linux-image-cloud-amd64",
    "openssh-server",
    "procps",
    "python3",
    "python3-venv",
    "runc",
    "systemd",
    "systemd-sysv",
)

# Each process costs real time under emulation, and the hardware is known, so even udev can go.
_MASKED = """
    apt-daily-upgrade.timer apt-daily.timer dev-hugepages.mount dev-mqueue.mount dpkg-db-backup.timer
    e2scrub_all.timer e2scrub_reap.service fstrim.timer getty-static.service getty.target kmod-static-nodes.service
    ldconfig.service modprobe@.service proc-sys-fs-binfmt_misc.automount sshd-keygen.service
    sys-fs-fuse-connections.mount sys-kernel-config.mount sys-kernel-debug.mount sys-kernel-tracing.mount
    systemd-binfmt.service systemd-firstboot.service systemd-hwdb-update.service
    systemd-journal-catalog-update.service systemd-journal-flush.service systemd-logind.service
    systemd-machine-id-commit.service systemd-modules-load.service systemd-pstore.service systemd-random-seed.service
    systemd-remount-fs.service systemd-sysusers.service systemd-tmpfiles-clean.timer
    systemd-tmpfiles-setup-dev-early.service systemd-tmpfiles-setup-dev.service systemd-udev-load-credentials.service
    systemd-udev-trigger.service systemd-udevd-control.socket systemd-udevd-kernel.socket
    systemd-udevd-varlink.socket systemd-udevd.service systemd-update-done.service systemd-update-utmp.service
    systemd-update-utmp-runlevel.service tmp.mount
"""

_FILES = {
    "etc/hostname": f"{HOSTNAME}\n",
    "etc/hosts": f"127.0.0.1 localhost\n10.0.2.15 {HOSTNAME}\n",
    "etc/resolv.conf": "",
    "etc/machine-id": "5f0c1d7e9a3b4c6d8e2f1a0b9c8d7e6f\n",
    "root/.bashrc": "",  # bash reads it for every ssh command.
    "etc/ssh/sshd_config": """\
HostKey /etc/ssh/host_key
PasswordAuthentication no
KbdInteractiveAuthentication no
UsePAM no
MaxSessions 100
LogLevel ERROR
SetEnv LANG=C.UTF-8
""",
    # Eight virtual CPUs share far fewer real ones, so each idle Go thread that spins takes time from a busy one.
    "etc/systemd/system.conf.d/node.conf": "[Manager]\nDefaultEnvironment=GOMAXPROCS=2\n",
    "etc/systemd/journald.conf.d/node.conf": "[Journal]\nStorage=volatile\nRateLimitBurst=0\nCompress=no\n",
    "etc/systemd/system/containerd.service.d/node.conf": "[Unit]\nStartLimitIntervalSec=0\n",
    # Tests run the node out of memory on purpose, and must still be able to ask what happened.
    "etc/systemd/system/ssh.service.d/node.conf": "[Service]\nExecStartPre=\nOOMPolicy=continue\n",
    "etc/systemd/system/node-network.service": """\
[Unit]
Description=Static address on QEMU's user network
DefaultDependencies=no
Before=ssh.service

[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=/bin/sh -ec 'modprobe -a virtio_pci virtio_net; ip link set eth0 up; \\
    ip address add 10.0.2.15/24 dev eth0; ip route add default via 10.0.2.2'
""",
    "etc/cni/net.d/10-node.conflist": """\
{"cniVersion": "0.4.0", "name": "node", "plugins": [
  {"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.88.0.0/16", "dataDir": "/run/cni-ipam"}}
]}
""",
    "usr/lib/systemd/system/kubelet.service": """\
[Unit]
Description=kubelet: The Kubernetes Node Agent
StartLimitIntervalSec=0

[Service]
ExecStart=/usr/bin/kubelet
Restart=always
RestartSec=2

[Install]
WantedBy=multi-user.target
""",
    "usr/lib/systemd/system/kubelet.service.d/10-kubeadm.conf": """\
[Service]
Environment="KUBELET_KUBECONFIG_ARGS="
Environment="KUBELET_CONFIG_ARGS=--config=/var/lib/kubelet/config.yaml"
EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env
EnvironmentFile=-/etc/default/kubelet
ExecStart=
ExecStart=/usr/bin/kubelet $KUBELET_KUBECONFIG_ARGS $KUBELET_CONFIG_ARGS $KUBELET_KUBEADM_ARGS $KUBELET_EXTRA_ARGS
""",
}


def customize(root: Path, kubelet: Path) -> None:
    for name, text in _FILES.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # It may be an absolute link, which from here points at the host's file.
        path.write_text(text)
    units = root / "etc/systemd/system"
    for unit in _MASKED.split():
        (units / unit).unlink(missing_ok=True)
        (units / unit).symlink_to("/dev/null")
    wanted = units / "multi-user.target.wants"
    (wanted / "node-network.service").symlink_to("../node-network.service")
    (wanted / "containerd.service").unlink(missing_ok=True)  # A reset starts it, once it has a configuration.
    (wanted / "irqbalance.service").unlink(missing_ok=True)  # The tests that need it start it.
    for generator in (root / "usr/lib/systemd/system-generators").iterdir():
        generator.unlink()  # They run again on every daemon-reload, and none has anything to do here.
    shutil.copyfile(kubelet, root / "usr/bin/kubelet")
    (root / "usr/bin/kubelet").chmod(0o755)
