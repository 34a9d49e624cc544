"""The daemon's image, built by hack/image from deploy/Containerfile, on a base made here: none can be pulled."""

import fcntl
import os
import re
import shutil
import ssl
import tempfile
from pathlib import Path

from .host import KEYRING, NodeError, building, cache_dir, call, digest, ensure_tools
from .pythons import image_minor, python

PROJECT = Path(__file__).parents[2]

_UNUSED = shutil.ignore_patterns(
    "test", "idlelib", "lib2to3", "*tkinter*", "*sqlite3*", "turtledemo", "config-3*", "*.opt-?.pyc"
)


def buildah_environment() -> dict[str, str]:
    """Keeps the tests' images out of the user's own store, and lets buildah push to loopback without TLS."""
    folder = cache_dir() / "buildah"
    if not folder.is_dir():
        with building(folder) as out:
            roots = f'graphroot = "{folder}/store"\nrunroot = "{folder}/run"\n'
            (out / "storage.conf").write_text(f'[storage]\ndriver = "overlay"\n{roots}')
            (out / "registries.conf").write_text('[[registry]]\nlocation = "127.0.0.1"\ninsecure = true\n')
    return {
        "CONTAINER_ENGINE": "buildah",
        "CONTAINERS_STORAGE_CONF": str(folder / "storage.conf"),
        "CONTAINERS_REGISTRIES_CONF": str(folder / "registries.conf"),
    }


def buildah(*arguments: str | Path) -> str:
    return call("buildah", *arguments, env=buildah_environment()).strip()


def base(minor: str = "") -> str:
    """Stands for python:<minor>-slim: Debian's C libraries, and the newest patch release of that Python."""
    ensure_tools()
    prefix = python(minor or image_minor()).resolve().parents[1]
    packages = sorted(record.name for record in prefix.glob("conda-meta/*.json"))
    name = f"localhost/python:{digest(packages, Path(__file__).read_bytes())}"
    with (cache_dir() / "base.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if name not in buildah("images", "--format", "{{.Name}}:{{.Tag}}").split():
            with tempfile.TemporaryDirectory() as scratch:
                container = buildah("from", "scratch")
                buildah("add", container, _debian(), "/")
                _add_python(prefix, Path(scratch))
                buildah("add", container, scratch, "/")
                buildah("config", "--env", "PATH=/usr/local/bin:/usr/bin", container)
                buildah("commit", "--rm", container, name)
    return name


def build(tree: Path = PROJECT, minor: str = "") -> str:
    """Builds a checkout, or a tree from `release`, and returns the image's ID."""
    name, base_name = f"localhost/runtimehook:{digest(str(tree))}", base(minor)
    if tree != PROJECT:  # A release may have no hack/image, and may name its base outright.
        shutil.copy(PROJECT / "hack/image", tree / "hack/image")
        recipe = tree / "deploy/Containerfile"
        recipe.write_text(re.sub(r"(?m)^FROM python:\S+", f"FROM {base_name}", recipe.read_text()))
    call(tree / "hack/image", name, env=buildah_environment() | {"BASE_IMAGE": base_name})
    return buildah("inspect", "--type", "image", "--format", "{{.FromImageID}}", name)


def release(commit: str) -> Path:
    """The tree of an earlier commit, with its chart in the usual place."""
    target = cache_dir() / f"release-{commit}"
    if not target.is_dir():
        with building(target) as out, tempfile.NamedTemporaryFile() as archive:
            try:
                call("git", "-C", PROJECT, "archive", "--output", archive.name, commit)
            except NodeError:
                raise NodeError(
                    f"this checkout does not have the commit {commit}\nhint: git fetch --unshallow"
                ) from None
            call("tar", "-xf", archive.name, "-C", out)
    return target


def _debian() -> Path:
    """Only what Python, the wheels and a RUN line need, because an emulated guest unpacks slowly."""
    options = ("--variant=extract", "--architectures=amd64", "--include=base-files,dash,libstdc++6")
    target = cache_dir() / f"base-{digest(options, Path(__file__).read_bytes())}"
    if not target.is_dir():
        with building(target) as out:
            dated = '--aptopt=Acquire::Check-Valid-Until "false"'
            call("mmdebstrap", *options, f"--keyring={KEYRING}", dated, "trixie", out / "root.tar")
            call("tar", "--delete", "-f", out / "root.tar", "./usr/lib/x86_64-linux-gnu/gconv", "./usr/share")
    return target / "root.tar"


def _add_python(prefix: Path, root: Path) -> None:
    local, interpreter = root / "usr/local", (prefix / "bin/python3").resolve()
    library = local / "lib" / interpreter.name
    shutil.copytree(prefix / "lib" / interpreter.name, library, ignore=_UNUSED)
    (local / "bin").mkdir()
    shutil.copy(interpreter, local / "bin")
    for name in ("python", "python3"):
        (local / "bin" / name).symlink_to(interpreter.name)
    modules = (prefix / module.relative_to(local) for module in library.glob("lib-dynload/*.so"))
    linked = call("ldd", interpreter, *modules)
    for path in {Path(os.path.normpath(found)) for found in re.findall(r"=> (/\S+)", linked)}:
        if path.is_relative_to(prefix):
            shutil.copy(path, local / "lib")
    call("strip", local / "bin" / interpreter.name, *library.glob("lib-dynload/*.so"), *local.glob("lib/*.so*"))
    call(local / "bin/python", "-I", "-m", "compileall", "-q", library)
    # pip has to trust whatever the host does, which may be a proxy's authority.
    (root / "etc").mkdir()
    shutil.copyfile(
        ssl.get_default_verify_paths().cafile or "/etc/ssl/certs/ca-certificates.crt", root / "etc/host.crt"
    )
    (root / "etc/pip.conf").write_text("[global]\ncert = /etc/host.crt\n")
    root.chmod(0o755)
