"""Build and cache a node's disk, kernel and ssh key."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import busybox, interpreter, rootfs
from .host import KEYRING, NodeError, Progress, building, cache_dir, call, digest, ensure_tools, report, which
from .recipes import Recipe, recipe_named

# The modules whose text decides what is in an image.
_SOURCES = ("busybox.py", "images.py", "interpreter.py", "rootfs.py")


def ensure_image(name: str, progress: Progress = report) -> Path:
    """Return the directory that holds `disk.raw`, `vmlinuz`, `ssh_key` and `python/`, building it if need be."""
    recipe = recipe_named(name)
    given = _given_kubelet(recipe)
    ensure_tools(progress)
    sources = [Path(__file__).with_name(source).read_bytes() for source in _SOURCES]
    key = digest(recipe.suite, recipe.kubelet, sources, given and (str(given), given.stat().st_mtime_ns))
    image = cache_dir() / f"{recipe.suite}-{key}"  # nodes that differ only in how they boot share one
    if image.is_dir():
        return image
    if not given and not which("micromamba"):
        raise NodeError(
            f"the {name} node needs kubelet {recipe.kubelet}\n"
            f"hint: install micromamba, or take the linux/amd64 kubelet from the Kubernetes v{recipe.kubelet} "
            f"release and set {_kubelet_variable(recipe)} to its path"
        )
    progress(f"building the {name} image: Debian {recipe.suite}, kubelet {recipe.kubelet}")
    with building(image) as out:
        work = out / "work"
        work.mkdir()
        with ThreadPoolExecutor() as pool:
            kubelet = pool.submit(lambda: given or _download_kubelet(recipe, work / "kubelet"))
            root = _bootstrap(recipe, work)
            rootfs.customize(root, kubelet.result())
        busybox.write_archive(root / "bin/busybox", root / busybox.ARCHIVE.lstrip("/"))
        _make_keys(root, out / "ssh_key")
        shutil.copyfile(next(root.glob("boot/vmlinuz-*")), out / "vmlinuz")
        interpreter.extract(root, out / "python")
        mkfs = which("mkfs.ext4") or "mkfs.ext4"
        # No journal: the disk is thrown away after every boot.
        call(*_as_root(work), mkfs, "-q", "-O", "^has_journal,^metadata_csum", "-d", root, out / "disk.raw", "6G")
        shutil.rmtree(work)
    return image


def _kubelet_variable(recipe: Recipe) -> str:
    return f"RUNTIMEHOOK_TEST_KUBELET_{recipe.name.upper()}"


def _given_kubelet(recipe: Recipe) -> Path | None:
    value = os.environ.get(_kubelet_variable(recipe))
    if value and not Path(value).is_file():
        raise NodeError(f"{_kubelet_variable(recipe)} names {value}, which is not a file")
    return Path(value).resolve() if value else None


def _download_kubelet(recipe: Recipe, prefix: Path) -> Path:
    package = f"kubernetes-node={recipe.kubelet}"
    call("micromamba", "create", "-y", "-q", "-p", prefix, "--no-deps", "-c", "conda-forge", package)
    return prefix / "bin/kubelet"


def _as_root(work: Path) -> tuple[str | Path, ...]:
    """A command prefix under which the tree keeps the owners that it has in the archive."""
    if os.geteuid() == 0:
        return ()
    state = work / "owners"
    state.touch()
    return ("fakeroot", "-i", state, "-s", state)


def _bootstrap(recipe: Recipe, work: Path) -> Path:
    archive, root = work / "root.tar", work / "root"
    call(
        "mmdebstrap",
        "--variant=minbase",
        "--architectures=amd64",
        f"--keyring={KEYRING}",
        f"--include={','.join(rootfs.PACKAGES)}",
        # A mirror's Release file can be past its date. Signatures are still checked.
        '--aptopt=Acquire::Check-Valid-Until "false"',
        '--aptopt=Acquire::Retries "3"',
        "--dpkgopt=force-unsafe-io",
        *(f"--dpkgopt=path-exclude=/usr/share/{unused}/*" for unused in ("doc", "info", "locale", "man")),
        # The cloud kernel has NVMe and ext4 built in, so it needs no initramfs.
        '--essential-hook=chroot "$1" dpkg-divert --no-rename --add /usr/sbin/update-initramfs',
        '--essential-hook=ln -s /bin/true "$1/usr/sbin/update-initramfs"',
        recipe.suite,
        archive,
    )
    root.mkdir()
    call(*_as_root(work), "tar", "-xf", archive, "-C", root, "--numeric-owner", "--exclude=./dev/*")
    archive.unlink()
    return root


def _make_keys(root: Path, client_key: Path) -> None:
    for key in (client_key, root / "etc/ssh/host_key"):
        call("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "test-node", "-f", key)
    authorized = root / "root/.ssh/authorized_keys"
    authorized.parent.mkdir(mode=0o700, exist_ok=True)
    shutil.move(client_key.with_suffix(".pub"), authorized)
    authorized.chmod(0o600)
