"""The node's only container image: the guest can pull none."""

import hashlib
import io
import json
import tarfile
from pathlib import Path

from .host import call

IMAGE = "localhost/busybox:test"
ARCHIVE = "/usr/local/share/busybox.tar"

# The default command doubles as the pause process. PID 1 gets no signal that it has no handler for.
_PAUSE = ["/bin/sh", "-c", "trap 'exit 0' TERM INT; sleep 2147483647 & wait"]


def _add(
    tar: tarfile.TarFile, name: str, data: bytes = b"", *, mode: int = 0o755, kind: bytes = tarfile.REGTYPE
) -> None:
    entry = tarfile.TarInfo(name)
    entry.type, entry.mode, entry.size = kind, mode, len(data)
    if kind == tarfile.SYMTYPE:
        entry.linkname = "busybox"
    tar.addfile(entry, io.BytesIO(data))


def _layer(busybox: Path) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for directory in ("bin", "dev", "etc", "proc", "sys"):
            _add(tar, directory, kind=tarfile.DIRTYPE)
        _add(tar, "tmp", mode=0o1777, kind=tarfile.DIRTYPE)
        _add(tar, "etc/passwd", b"root:x:0:0::/:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n", mode=0o644)
        _add(tar, "etc/group", b"root:x:0:\nnogroup:x:65534:\n", mode=0o644)
        _add(tar, "bin/busybox", busybox.read_bytes())
        for applet in sorted(set(call(busybox, "--list").split()) - {"busybox"}):
            _add(tar, f"bin/{applet}", kind=tarfile.SYMTYPE)
    return buffer.getvalue()


def write_archive(busybox: Path, target: Path) -> None:
    """Wrap a static busybox in a one-layer archive for `ctr images import`."""
    layer = _layer(busybox)
    config = {
        "architecture": "amd64",
        "os": "linux",
        "config": {"Env": ["PATH=/bin"], "Cmd": _PAUSE},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]
    with tarfile.open(target, "w") as tar:
        _add(tar, "layer.tar", layer)
        _add(tar, "config.json", json.dumps(config).encode())
        _add(tar, "manifest.json", json.dumps(manifest).encode())
