"""An image with Debian's PostgreSQL, Redis and Java runtime, for the benchmark of what real programs gain."""

from pathlib import Path

from .daemon_image import buildah
from .host import KEYRING, building, cache_dir, call, digest, ensure_tools
from .node import Node

IMAGE = "localhost/servers:test"
USER = 65534  # PostgreSQL refuses to run as root, or as a user that has no name.
PATH = "/usr/bin:/usr/lib/postgresql/17/bin:/usr/lib/jvm/java-21-openjdk-amd64/bin"

_PACKAGES = "base-files,dash,coreutils,postgresql-17,redis-server,openjdk-21-jre-headless"
# An emulated guest unpacks slowly. Only PostgreSQL's JIT compiler uses the two libraries.
_UNUSED = (
    *(f"./usr/share/{name}" for name in ("doc", "i18n", "locale", "man", "perl")),
    *(f"./usr/lib/x86_64-linux-gnu/{name}" for name in ("gconv", "perl", "libLLVM*", "libz3*")),
    "./usr/lib/postgresql/17/lib/bitcode",
)


def archive() -> Path:
    target = cache_dir() / f"servers-{digest(Path(__file__).read_bytes())}"
    if not target.is_dir():
        ensure_tools()
        with building(target) as out:
            call(
                "mmdebstrap",
                "--variant=extract",
                "--architectures=amd64",
                f"--include={_PACKAGES}",
                f"--keyring={KEYRING}",
                '--aptopt=Acquire::Check-Valid-Until "false"',
                f'--extract-hook=echo nobody:x:{USER}:{USER}::/:/bin/false >"$1/etc/passwd"',
                "trixie",
                out / "root.tar",
            )
            call("tar", "--delete", "--wildcards", "-f", out / "root.tar", *_UNUSED)
            container = buildah("from", "scratch")
            buildah("add", container, out / "root.tar", "/")
            buildah("config", "--env", f"PATH={PATH}", "--user", str(USER), container)
            buildah("commit", "--rm", container, f"docker-archive:{out}/image.tar:{IMAGE}")
            (out / "root.tar").unlink()
    return target / "image.tar"


def load(node: Node) -> None:
    if IMAGE not in node.run("ctr -n k8s.io images list --quiet").split():
        node.run("ctr -n k8s.io images import -", input=archive().read_bytes(), timeout=900)
