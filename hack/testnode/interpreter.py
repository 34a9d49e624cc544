"""The guest's Python, runnable on the host.

pip and the byte-compiler take minutes under emulation. Run natively through the guest's own dynamic loader they take
seconds, need no chroot, and still choose the wheels, markers and bytecode of the guest's version.
"""

import shutil
from pathlib import Path

_LAUNCHER = """\
#!/bin/sh
usr=${0%/bin/*}
lib=$usr/lib/x86_64-linux-gnu
exec "$lib/ld-linux-x86-64.so.2" --library-path "$lib" --argv0 "$0" "$usr/bin/python3" "$@"
"""


def extract(root: Path, target: Path) -> None:
    """Copy the interpreter, its libraries and pip out of a root file system."""
    python = (root / "usr/bin/python3").resolve()
    for tree in (f"lib/{python.name}", "lib/x86_64-linux-gnu", "share/python-wheels"):
        shutil.copytree(root / "usr" / tree, target / tree, symlinks=True)
    # An absolute link into /etc, where the host may have a file of its own.
    (target / "lib" / python.name / "sitecustomize.py").unlink(missing_ok=True)
    (target / "bin").mkdir()
    shutil.copy(python, target / "bin/python3")
    (target / "bin/python").write_text(_LAUNCHER)
    (target / "bin/python").chmod(0o755)
