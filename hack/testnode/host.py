"""What the machine that runs the guest has to provide: a cache directory and a few programs."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

Progress = Callable[[str], object]

KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")

_PACKAGE_OF = {
    "buildah": "buildah",
    "qemu-system-x86_64": "qemu-system-x86",
    "mmdebstrap": "mmdebstrap",
    "mkfs.ext4": "e2fsprogs",
    "openssl": "openssl",
    "strip": "binutils",
    "ssh": "openssh-client",
    "ssh-keygen": "openssh-client",
}


class NodeError(Exception):
    """The node cannot do what was asked. The message is complete without a traceback."""


def report(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def cache_dir() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path = Path(os.environ.get("RUNTIMEHOOK_TEST_CACHE") or base / "runtimehook").absolute()
    path.mkdir(parents=True, exist_ok=True)
    return path


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


@contextmanager
def building(target: Path) -> Iterator[Path]:
    """Yield a scratch directory that becomes `target` only if the block succeeds."""
    scratch = Path(tempfile.mkdtemp(prefix=".building-", dir=target.parent))
    try:
        yield scratch
        try:
            scratch.rename(target)
        except OSError:
            if not target.is_dir():  # Otherwise a concurrent build of the same thing finished first.
                raise
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def which(program: str) -> str | None:
    # Debian keeps mkfs off an ordinary user's PATH.
    return shutil.which(program) or shutil.which(program, path="/usr/sbin:/sbin")


def call(*argv: str | Path, env: Mapping[str, str] | None = None) -> str:
    """Run a host program quietly and return its output; a failure carries the end of what it printed."""
    done = subprocess.run(
        argv, env={**os.environ, **(env or {})}, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False
    )
    if done.returncode:
        command = " ".join(map(str, argv))
        raise NodeError(f"exit code {done.returncode} from: {command[:300]}\n{tail(done.stdout + done.stderr)}")
    return done.stdout


def tail(text: str, lines: int = 30) -> str:
    return "\n".join(text.splitlines()[-lines:])


def _missing_packages() -> list[str]:
    missing = {package for program, package in _PACKAGE_OF.items() if not which(program)}
    if os.geteuid():
        missing |= {package for program, package in (("fakeroot",) * 2, ("newuidmap", "uidmap")) if not which(program)}
    # bookworm got the keys that sign trixie and forky in a point release, so the keyring can be there but too old.
    if not KEYRING.exists() or b"(13/trixie)" not in KEYRING.read_bytes():
        missing.add("debian-archive-keyring")
    return sorted(missing)


def ensure_tools(progress: Progress = report) -> None:
    """Install the missing host packages when root; otherwise name them."""
    missing = _missing_packages()
    if missing and os.geteuid() == 0 and which("apt-get"):
        progress(f"installing {', '.join(missing)}")
        # An unrelated source that is unreachable fails the update; the install says whether it mattered.
        subprocess.run(["apt-get", "update"], capture_output=True, check=False)
        call("apt-get", "install", "-y", "--no-install-recommends", *missing, env={"DEBIAN_FRONTEND": "noninteractive"})
        missing = _missing_packages()
    if missing:
        raise NodeError(
            f"the test node needs packages that are missing or too old: {', '.join(missing)}\n"
            f"hint: sudo apt-get update && sudo apt-get install {' '.join(missing)}"
        )
