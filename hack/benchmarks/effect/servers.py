"""What PostgreSQL, Redis and a JVM's start gain on the real node, beside kubelet's default and its static policy."""

import json
import random
import shlex
import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from testnode import servers

from tests.support.node.rig import container, pod, rule

DEFAULT, STATIC = "kubelet's default", "kubelet's static policy"
SECONDS = 8
# The load is sized once, so that the server uses this share of its CPU limit on whatever machine this runs.
_USE = 0.5
# The static policy needs a reservation. One whole CPU, as in reservedSystemCPUs, would leave no room for the batch pod.
_STATIC = {"cpuManagerPolicy": "static", "kubeReserved": {"cpu": "100m"}, "cpuManagerReconcilePeriod": "3s"}
# The database is in memory and outlives its pods, so the emulated disk and initdb are no part of any figure.
_DATA = {"name": "data", "hostPath": {"path": "/dev/shm"}}
_POSTGRES = """
export PGDATA=/data/postgresql PGHOST=127.0.0.1 PGDATABASE=postgres
[ -e $PGDATA/filled ] || { rm -rf $PGDATA; initdb --no-sync --auth trust >&2; }
rm -f $PGDATA/postmaster.pid
pg_ctl start --timeout 200 -o "-c jit=off -c autovacuum=off -c shared_buffers=64MB -h $PGHOST -k /tmp" >&2 || exit
[ -e $PGDATA/filled ] || { pgbench --initialize --scale 2 --quiet >&2 && touch $PGDATA/filled; }
"""
_REDIS = "redis-server --save '' --dir /tmp >&2 & until redis-cli ping >&2; do sleep 0.5; done"


class Program(NamedTuple):
    script: str  # ends once the server can be measured
    then: str = "exec sleep 99999"
    warm_up: int = 0  # operations; 0 for a program that is measured once in each container


class Case(NamedTuple):
    program: str
    millicores: int  # the request and the limit
    busy: bool  # whether the node has busy neighbours
    ours: tuple[str, ...]


PROGRAMS = {
    "postgresql": Program(_POSTGRES, warm_up=60),
    "redis": Program(_REDIS, warm_up=2000),
    "jvm": Program("mkfifo /tmp/go", then="read go </tmp/go; exec java --module jdk.httpserver --directory /tmp >&2"),
}
SETTINGS = {
    "cpuset: exclusive": {"cpuset": "exclusive"},
    "cpuIsolation: host": {"cpuset": "exclusive", "cpuIsolation": "host"},
    "cpuBurst: 100%": {"cpuBurst": "100%"},
    "startupCpuQuota: 2": {"startupCpuQuota": "2", "startupDuration": "5m"},
}
CASES = {
    "PostgreSQL, 1 CPU, busy node": Case("postgresql", 1000, True, ("cpuset: exclusive", "cpuIsolation: host")),
    "Redis, 1 CPU, busy node": Case("redis", 1000, True, ("cpuset: exclusive", "cpuIsolation: host")),
    "PostgreSQL, 250m, quiet node": Case("postgresql", 250, False, ("cpuBurst: 100%",)),
    "A JVM's start, 500m, quiet node": Case("jvm", 500, False, ("startupCpuQuota: 2",)),
}


def _in_force(case, setup):
    """What the kernel must show for the server before it is measured."""
    quota = case.millicores * 100
    pinned = setup in ("cpuset: exclusive", "cpuIsolation: host") or (setup == STATIC and case.millicores == 1000)
    return {
        "cpuset.cpus.effective": "1" if pinned else "0-1",
        "cpuset.cpus.partition": "root" if setup == "cpuIsolation: host" else "member",
        "cpu.max": f"{'max' if pinned else 200000 if setup == 'startupCpuQuota: 2' else quota} 100000",
        "cpu.max.burst": str(quota if setup == "cpuBurst: 100%" else 0),
    }


class Bench:
    def __init__(self, rig):
        self.rig, self.node = rig, rig.node
        self.results = defaultdict(lambda: defaultdict(list))  # by case and set-up, with one entry for each run
        self._operations, self._policy, self._pods, self._batch = {}, None, 0, ""
        self._random = random.Random(1)

    def _shuffled(self, items):
        return self._random.sample(list(items), len(items))

    def run(self, number):
        """Measures each set-up once. The two policies take turns to go first, and the rest is shuffled."""
        for policy in (DEFAULT, STATIC)[:: -1 if number % 2 else 1]:
            self._use(policy)
            # The first server of all also makes the database, which takes too long on a quarter of a CPU.
            for name in self._shuffled(CASES) if self._operations else CASES:
                setups = [STATIC] if policy == STATIC else self._shuffled((DEFAULT, *CASES[name].ours))
                for some in [setups] if PROGRAMS[CASES[name].program].warm_up else [[one] for one in setups]:
                    self._measure_in_one_pod(name, some)

    def _use(self, policy):
        """The batch pod is replaced too, because a container keeps the cpuset that the static policy gave it."""
        if policy != self._policy:
            self.rig.clean()
            self.node.run("systemctl stop kubelet; rm -f /var/lib/kubelet/cpu_manager_state")
            self.node.start_kubelet(config=_STATIC if policy == STATIC else {})
            self._policy = policy
            name = self._start(container(requests={"cpu": "500m"}))
            self._batch = self.rig.folder(name)

    def _start(self, main, app="batch", volumes=()):
        self._pods += 1
        manifest = pod(name := f"{app}{self._pods}", main)
        manifest["metadata"]["labels"] = {"app": app}
        manifest["spec"]["volumes"] = list(volumes)
        self.rig.run(manifest)
        return name

    def _configure(self, setup):
        self.rig.configure(*[rule("server", **SETTINGS[setup])] if setup in SETTINGS else ())

    def _measure_in_one_pod(self, name, setups):
        case = CASES[name]
        program, limits = PROGRAMS[case.program], {"cpu": f"{case.millicores}m", "memory": "512Mi"}
        mounts = [{"name": "data", "mountPath": "/data"}]
        main = container(script=program.script, then=program.then, limits=limits, volumeMounts=mounts)
        self._configure(setups[0])
        server = self._start(main | {"image": servers.IMAGE}, "server", [_DATA])
        target = {"program": case.program, "pid": self.rig.pid(server), "folder": self.rig.folder(server)}
        if program.warm_up:
            self._drive(**target, operations=program.warm_up, seconds=1)
            if name not in self._operations:
                cost = self._drive(**target, operations=program.warm_up * 3, seconds=3)["used"] / (program.warm_up * 3)
                self._operations[name] = round(SECONDS * _USE * case.millicores / 1000 / cost)
        for setup in setups:
            if setup != setups[0]:
                self._configure(setup)
            for file, value in (expected := _in_force(case, setup)).items():
                self.rig.expect(target["folder"], file, value)
            pinned = expected["cpuset.cpus.effective"] == "1"
            self.rig.expect(self._batch, "cpuset.cpus.effective", "0" if pinned else "0-1")
            load = {"operations": self._operations.get(name, 0), "seconds": SECONDS}
            found = self._drive(**target, **load, batch=case.busy and self._batch)
            self.results[name][setup].append(found)
            print(json.dumps({"case": name, "setup": setup, **load, **found}), file=sys.stderr, flush=True)
        self.node.remove_pod(server)
        self.node.wait(lambda: all(one.state for one in self.rig.sandboxes(server)), "the server to end")

    def _drive(self, **arguments):
        script = Path(__file__).with_name("servers_guest.py").read_text()
        return json.loads(
            self.node.run(f"python3 -S - {shlex.quote(json.dumps(arguments))}", input=script, timeout=900)
        )


def measure(rig, runs):
    """Returns each run's figures, by case and set-up."""
    bench = Bench(rig)
    servers.load(bench.node)
    for number in range(runs):
        bench.run(number)
    return {
        name: {setup: bench.results[name][setup] for setup in (DEFAULT, STATIC, *case.ours)}
        for name, case in CASES.items()
    }
