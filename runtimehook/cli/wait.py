"""The command for an init container. It imports little, because it runs under a small CPU and memory limit."""

import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import click

from runtimehook.cli.durations import seconds_or_number
from runtimehook.model.workload.fail_closed import (
    RELEASE_FILE,
    RELEASE_FOLDER,
    SERVING_FILE,
    SERVING_MARK,
    SERVING_VALUE,
    WAIT_CONTAINER,
)

_POLL_SECONDS = 0.1
_REMINDER_SECONDS = 60


@click.command()
@click.option(
    "--cgroup-dir",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    default="/sys/fs/cgroup",
    show_default=True,
    help="Where this container's own cgroup is mounted.",
)
@click.option(
    "--release-file",
    type=click.Path(path_type=Path),
    default=f"{RELEASE_FOLDER}/{RELEASE_FILE}",
    show_default=True,
    help="Stop waiting once this file says true.",
)
@click.option("--timeout", metavar="DURATION", callback=seconds_or_number, help="Let the pod start after this long.")
def wait(cgroup_dir: Path, release_file: Path, timeout: int | None) -> None:
    """Wait, in an init container, until the daemon serves this node.

    The container must be named runtimehook-wait. It needs no privilege and no API access.
    """
    # A container's first process gets no signal that it does not handle, and the pod's deletion would have to wait.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    began = remind_at = time.monotonic()
    while not _is_marked(cgroup_dir):
        if _holds(release_file, "true"):
            return click.echo("The pod is released, and starts without the runtimehook daemon.")
        if timeout and time.monotonic() >= began + timeout:
            return click.echo(f"The runtimehook daemon has not come in {timeout} s, so the pod starts without it.")
        if time.monotonic() >= remind_at:
            remind_at += _REMINDER_SECONDS
            click.echo(
                "Waiting for the runtimehook daemon to serve this node. If the daemon is ready already, check that "
                f"this container is named {WAIT_CONTAINER} and is not privileged. "
                "`kubectl runtimehook release` lets the pod start without the daemon."
            )
        time.sleep(_POLL_SECONDS)
    return click.echo("The runtimehook daemon serves this node.")


def _holds(file: Path, text: str) -> bool:
    with suppress(FileNotFoundError):
        return file.read_text().strip() == text
    return False


def _is_marked(cgroup_dir: Path) -> bool:
    if _holds(cgroup_dir / SERVING_FILE, SERVING_VALUE):
        return True
    return any((folder / SERVING_MARK).is_dir() for folder in (cgroup_dir, cgroup_dir / "cpu"))  # cgroup v2, and v1
