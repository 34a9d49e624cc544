"""hack/bench"""

import asyncio
import sys
import tempfile
from contextlib import AsyncExitStack, closing
from functools import partial
from pathlib import Path

import click

from benchmarks import advice, compare, loans, measures, port, rules
from benchmarks.stage import Target, listener, staged
from tests.support.waiting import eventually

GROUPS = ("calls", "nri", "plain", "scale", "input", "grant", "devices", "idle", "cluster", "elastic", "allocation")
GROUPS += ("loans", "rules", "sampling", "advise", "compare", *port.GROUPS)
# These run in this process, need keys and commands that another checkout may lack, or run that checkout themselves.
_ONLY_HERE = ("allocation", "cluster", "devices", "elastic", "loans", "rules", "sampling", "advise", "compare")
_ONLY_HERE += port.GROUPS
_ON_THE_NODE = ("effect", "throttling")
_FEW = 10


async def _calls(staged, size, rounds, peer):
    async with staged("proxy", size, runtime_socket=peer and Path(f"{peer}.runtime")) as stage:
        targets = [stage.direct, await stage.relay(), stage.ours]
        if peer:
            print(f"Waiting for a proxy on {peer} that forwards to {stage.runtime_socket}", file=sys.stderr)
            await eventually(lambda: listener(peer), timeout=600)
            targets.append(Target("peer", peer))
        yield measures.relayed("Added to a pass-through call", "Version", targets, rounds, "bare relay", 1.25)
        yield measures.relayed(f"Added to a list of {size}", "ListContainers", targets, rounds, "peer", 0.5)
        yield measures.steady_cpu(targets[1:], rounds)
        yield await measures.create(stage, targets, rounds)


async def _nri(staged, size, rounds, peer):
    async with AsyncExitStack() as stack:
        stages = {"runtimehook": await stack.enter_async_context(staged("nri", size))}
        if peer:
            theirs = staged("nri", size, runtime_socket=peer / "containerd.sock", daemon=False)
            stages["peer"] = await stack.enter_async_context(theirs)
            print(f"Waiting for an NRI plugin to register at {peer}/nri.sock", file=sys.stderr)
            stages["peer"].direct.timed("Registered")
        return await measures.nri_create(stages, rounds)


async def _rows(staged, groups, size, rounds, peer, nri_peer):
    ordinary = partial(staged, label="plain", mixed=True)
    if "calls" in groups:
        async for rows in _calls(staged, size, rounds, peer):
            yield rows
    if "nri" in groups:
        yield await _nri(staged, size, rounds, nri_peer)
    if "plain" in groups:
        async with ordinary("nri", size) as without, ordinary("nri", size) as granted:
            await measures.grant(granted)
            yield await measures.plain_create({"no grant": without, "beside a grant": granted}, rounds)
            yield await measures.first_plain_create(granted, max(rounds // 4, 1))
    if "input" in groups:
        async with staged("nri", 0) as plain, staged("nri", 0) as noisy:
            yield await measures.noisy_pod(plain, noisy)
        async with staged("nri", size * 2) as few, staged("nri", size * 2, other_rules=1000) as many:
            yield await measures.many_rules(few, many)
    for frontend in ("proxy", "nri"):
        if "scale" in groups:
            async with staged(frontend, size) as small, staged(frontend, size * 10) as large:
                yield await measures.scaling(small, large, rounds)
                if frontend == "nri":
                    yield await measures.restart(small, large)
                    yield await measures.stalls(large)
        if "grant" in groups:
            fewer = min(_FEW, size // 2)
            async with ordinary(frontend, fewer) as few, ordinary(frontend, size) as many:
                yield await measures.exclusive_start({fewer: few, size: many}, max(rounds // 50, 1))
        if "idle" in groups:
            async with staged(frontend, size) as stage:
                yield await measures.idle(stage, rounds * 0.06)
                yield await measures.start(stage, rounds)
            async with ordinary(frontend, size) as stage:
                await measures.grant(stage)
                yield await measures.idle(stage, rounds * 0.06, " beside a grant")
    if "devices" in groups:
        async with ordinary("nri", size, gpus=8) as stage:
            yield await measures.device_create(stage, 8, max(rounds // 25, 1))
    if "cluster" in groups:
        async with staged("nri", size, api=True) as stage:
            yield await measures.cluster(stage, rounds * 0.06)
    if "elastic" in groups:
        yield measures.traces()
        async with staged("nri", size // 2, label="plain", pools=True) as stage:
            yield await measures.elastic(stage, size // 2, rounds * 0.06)
    if "loans" in groups:
        yield loans.traces()
        yield await loans.cost(size, rounds * 0.06)
    if "rules" in groups:
        async for rows in rules.rows(size, rounds):
            yield rows
    if "sampling" in groups:
        yield await advice.sampling(size)
    if "advise" in groups:
        yield await advice.cluster(size * 600)
    if "allocation" in groups:
        with tempfile.TemporaryDirectory() as folder:
            yield measures.allocation(Path(folder), rounds)


async def _print(against, groups, size, rounds, *peers):
    print("| Measure | Figure | Target | Met | Other checkout |\n|---|---|---|---|---|")
    for group in groups:
        theirs = {}
        if against and group not in _ONLY_HERE:
            async for rows in _rows(partial(staged, checkout=against), [group], size, rounds, None, None):
                theirs |= {row.measure: row.figure for row in rows}
        ours = port.rows(group, size, rounds, against) if group in port.GROUPS else None
        if group == "compare" and against:
            ours = compare.rows(size, rounds, against)
        async for rows in ours or _rows(staged, [group], size, rounds, *peers):
            for row in rows:
                met = {True: "yes", False: "NO", None: ""}[row.met]
                print(
                    f"| {row.measure} | {row.figure} | {row.target} | {met} | {theirs.get(row.measure, '')} |",
                    flush=True,
                )


def _on_the_node(runs, chart, with_servers):
    from benchmarks.effect import report, servers, throttling  # The other groups need no test node.
    from tests.support.node.rig import Lab, Setup

    with closing(Lab()) as lab:
        rig = lab.rig(Setup("small", False, "nri"))
        print(throttling.tables(throttling.measure(rig, runs)), end="\n\n", flush=True)
        if with_servers:
            print(report.table(results := servers.measure(rig, runs)))
            if chart:
                report.draw(results, chart)


_FOLDER = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)


@click.command()
@click.argument("groups", nargs=-1, type=click.Choice((*GROUPS, *_ON_THE_NODE)))
@click.option("--containers", type=click.IntRange(2), default=250, show_default=True, help="On the stand-in node.")
@click.option("--rounds", type=click.IntRange(1), default=1000, show_default=True, help="Timings of each kind.")
@click.option("--peer", type=click.Path(path_type=Path), metavar="SOCKET", help="Another CRI proxy, which you start.")
@click.option("--nri-peer", type=_FOLDER, metavar="DIR", help="For another NRI plugin, which you start.")
@click.option("--against", type=_FOLDER, metavar="DIR", help="Another checkout, whose daemon runs each group first.")
@click.option("--runs", type=click.IntRange(1), default=5, show_default=True, help="Interleaved runs of effect.")
@click.option("--chart", type=click.Path(dir_okay=False, path_type=Path), metavar="FILE", help="Where effect draws.")
def main(groups, containers, rounds, peer, nri_peer, against, runs, chart):
    """Measure runtimehook, a bare relay and peers in one interleaved run.

    A proxy must forward to the stand-in runtime, which listens on SOCKET.runtime. A plugin must connect to
    DIR/nri.sock, and set a cpuset, a quota and memory.min at each create.

    The group `effect` measures a spiky server, PostgreSQL, Redis and a JVM on the real test node, and `throttling` only
    the first. They run only when they are named.
    """
    if set(groups) & set(_ON_THE_NODE):
        _on_the_node(runs, chart, "effect" in groups)
        if not (groups := [group for group in groups if group not in _ON_THE_NODE]):
            return
    if "compare" in groups and not against:
        raise click.UsageError("the group compare needs --against")
    peer = peer and peer.absolute()
    for runtime in filter(None, (peer and Path(f"{peer}.runtime"), nri_peer and nri_peer / "nri.sock")):
        if listener(runtime):
            raise click.UsageError(f"something is already listening on {runtime}")
    asyncio.run(_print(against, groups or GROUPS, containers, rounds, peer, nri_peer))


if __name__ == "__main__":
    main(prog_name="hack/bench")
