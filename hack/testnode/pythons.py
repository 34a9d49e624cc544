"""The Pythons that users run: the newest patch release of each minor version, from conda-forge.

A distribution's Python lags behind, while the image's base and a fresh install have the newest patch release.
"""

import fcntl
import re
import time
import tomllib
from pathlib import Path

from .host import NodeError, cache_dir, call, which

_ROOT = Path(__file__).parents[2]
_CURRENT_FOR_SECONDS = 24 * 3600


def image_minor() -> str:
    """The Python of the image's default base, such as "3.13"."""
    if not (found := re.search(r"(?m)^(?:ARG|FROM) .*\bpython:(3\.\d+)", (_ROOT / "deploy/Containerfile").read_text())):
        raise NodeError("deploy/Containerfile names no base image such as python:3.13-slim")
    return found[1]


def minors() -> list[str]:
    """The oldest and the newest Python that the package claims, and the image's."""
    classifiers = tomllib.loads((_ROOT / "pyproject.toml").read_text())["project"]["classifiers"]
    claimed = [int(minor) for minor in re.findall(r"Python :: 3\.(\d+)", "\n".join(classifiers))]
    return sorted({f"3.{min(claimed)}", f"3.{max(claimed)}", image_minor()})


def python(minor: str) -> Path:
    """The interpreter, at bin/python in a cached prefix. Once a day, micromamba looks for a newer patch release."""
    # micromamba writes the prefix's path into its files, so the prefix cannot be built elsewhere and then renamed.
    prefix = cache_dir() / f"python-{minor}"
    checked = prefix / ".checked"
    with open(cache_dir() / f"python-{minor}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not checked.exists() or time.time() - checked.stat().st_mtime > _CURRENT_FOR_SECONDS:
            if not which("micromamba"):
                raise NodeError(f"micromamba is missing, and the tests need it to install Python {minor}")
            action = "update" if checked.exists() else "create"
            call("micromamba", action, "-y", "-q", "-p", prefix, "-c", "conda-forge", f"python={minor}")
            checked.touch()
    return prefix / "bin/python"
