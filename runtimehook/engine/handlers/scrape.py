"""Counts what is in the ledger, for metrics."""

from collections import Counter
from collections.abc import Callable, Iterable

from runtimehook.model.cpuset import CpuSet
from runtimehook.model.figures import Measured, NodeFigures, PoolFigures
from runtimehook.model.workload.pods import State
from runtimehook.plan.cpus.pools import pool_kind
from runtimehook.plan.entries import Slot
from runtimehook.plan.ledger.ledger import Ledger


def collect_metrics(
    ledger: Ledger,
    rules: Iterable[str],
    contested: int,
    elastic_cpus: Callable[[str], CpuSet],
    borrowed: Callable[[Slot], float | None],
) -> NodeFigures:
    """`contested` is the number of cgroups that another writer keeps changing.

    `elastic_cpus` gives a pool's CPUs now, and `borrowed` the CPU time of a container that has a ceiling.
    """
    matches, unmet = Counter(dict.fromkeys(rules, 0)), Counter[str]()
    changed, containers, alike = 0, [], Counter[tuple[str, ...]]()
    held_back, members, starting_up = [], Counter[str](), 0
    for slot in ledger.slots():
        run, pod = slot.run, slot.sandbox.pod
        if slot.held_back:
            held_back.append((pod.namespace, pod.name, slot.name))
            unmet.update(() if run.state.live else ledger.plan(slot).refusals().keys() | run.applied.problems.keys())
        if not run.state.live:
            continue
        alike[slot.settings.matched] += 1
        unmet.update(ledger.plan(slot).refusals().keys() | run.applied.faults.keys())
        members[ledger.plan(slot).pool] += 1
        starting_up += ledger.plan(slot).has_startup_quota
        changed += ledger.still_changed(slot)
        if run.state is State.RUNNING and run.cgroup:
            isolation = ledger.wanted(slot).cpu_isolation or 0
            plan, seconds = ledger.plan(slot), borrowed(slot)
            ceiling = (
                None if seconds is None else plan.ceiling / (plan.values.cpu_period or run.container.resources.period)
            )
            containers.append(
                Measured(pod.namespace, pod.name, slot.name, run.id, run.cgroup, isolation, ceiling, seconds)
            )
    for names, count in alike.items():
        matches.update(dict.fromkeys(names, count))
    sandboxes, supply = ledger.sandboxes.values(), ledger.grants.supply
    pools = [
        PoolFigures(name, pool_kind(name, supply.fenced, supply.elastic), len(now), len(cpus), members[name])
        for name, cpus in sorted(supply.pools.items())
        for now in [elastic_cpus(name) if name in supply.elastic else cpus]
    ]
    return NodeFigures(
        rule_matches=matches,
        unmet=unmet,
        free_cpus=ledger.grants.free_count(),
        granted_cpus=len(ledger.grants.supply.granted),
        waiting=len(ledger.grants.waiting()),
        changed=changed,
        contested=contested,
        outside_pod=sum(bool(one.placement and one.placement.misplaces(one.pod)) for one in sandboxes),
        repaired=sum(one.repaired for one in sandboxes),
        containers=containers,
        held_back=sorted(set(held_back)),
        isolated_cpus=len(ledger.isolated.cpus),
        pools=pools,
        starting_up=starting_up,
        lent=sum(bool(slot.run.loan and slot.run.state.live) for slot in ledger.slots()),
    )
