"""hack/bench"""

import asyncio
import sys
import tempfile
from pathlib import Path

import click

from tests.bench import measures
from tests.bench.stage import Target, listener, staged
from tests.support.world import eventually

GROUPS = ("calls", "scale", "grant", "idle", "allocation")


async def _calls(size, rounds, peer, runtime):
    async with staged("proxy", size, runtime_socket=runtime) as stage:
        targets = [stage.direct, await stage.relay(), stage.ours]
        if peer:
            print(f"Waiting for a proxy on {peer} that forwards to {runtime}", file=sys.stderr)
            await eventually(lambda: listener(peer), 600)
            targets.append(Target("peer", peer))
        yield measures.relayed("Added to a pass-through call", "Version", targets, rounds, "bare relay", 1.25)
        yield measures.relayed(f"Added to a list of {size}", "ListContainers", targets, rounds, "peer", 0.5)
        yield measures.steady_cpu(targets[1:], rounds)
        yield await measures.create(stage, targets, rounds)


async def _rows(groups, size, rounds, peer, runtime):
    if "calls" in groups:
        async for rows in _calls(size, rounds, peer, runtime):
            yield rows
    for frontend in ("proxy", "nri"):
        if "scale" in groups:
            async with staged(frontend, size) as small, staged(frontend, size * 10) as large:
                yield await measures.scaling(small, large, rounds)
                yield await measures.synchronize(large) if frontend == "nri" else ()
        if "grant" in groups:
            async with staged(frontend, size, label="plain") as stage:
                yield await measures.grant(stage)
        if "idle" in groups:
            async with staged(frontend, size) as stage:
                yield await measures.idle(stage, rounds * 0.06)
                yield await measures.start(stage, rounds)
    if "allocation" in groups:
        with tempfile.TemporaryDirectory() as folder:
            yield measures.allocation(Path(folder), rounds)


async def _print(*arguments):
    print("| Measure | Figure | Target | Met |\n|---|---|---|---|")
    async for rows in _rows(*arguments):
        for row in rows:
            met = {True: "yes", False: "NO", None: ""}[row.met]
            print(f"| {row.measure} | {row.figure} | {row.target} | {met} |", flush=True)


@click.command()
@click.argument("groups", nargs=-1, type=click.Choice(GROUPS))
@click.option("--containers", type=click.IntRange(2), default=250, show_default=True, help="On the stand-in node.")
@click.option("--rounds", type=click.IntRange(1), default=1000, show_default=True, help="Timings of each kind.")
@click.option("--peer", type=click.Path(path_type=Path), metavar="SOCKET", help="Another CRI proxy, which you start.")
def main(groups, containers, rounds, peer):
    """Measure runtimehook, a bare relay and a peer in one interleaved run.

    The peer must forward to the stand-in runtime, which listens on SOCKET.runtime.
    """
    peer = peer and peer.absolute()
    runtime = peer and Path(f"{peer}.runtime")
    if runtime and listener(runtime):
        raise click.UsageError(f"something is already listening on {runtime}")
    asyncio.run(_print(groups or GROUPS, containers, rounds, peer, runtime))


if __name__ == "__main__":
    main(prog_name="hack/bench")
