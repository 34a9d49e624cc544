"""Whatever happens to pods, to the runtime and to the daemon, exclusive CPUs neither overlap nor leak."""

import asyncio
import shutil
from contextlib import suppress
from dataclasses import dataclass

import grpc
import uvloop
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from runtimehook.engine import calls
from runtimehook.model.cpuset import CpuSet
from tests.support.containerd import CREATED, RUNNING, Failure
from tests.support.kubelet import resources
from tests.support.world import TRUSTING, Gate, World, eventually, needs_outcomes

RULES = [
    {"match": {"namespaces": ["high"]}, "cpuset": "exclusive", "priority": 1},
    {"match": {"namespaces": ["low"]}, "cpuset": "exclusive", "cpuBurst": "50%"},
    {"match": {"namespaces": ["firm"]}, "cpuset": "exclusive", "require": ["cpuset"]},
    {"match": {"namespaces": ["pooled"]}, "cpuset": "pool:batch"},
]
KINDS = st.sampled_from(["high", "low", "low", "firm", "pooled", "shared", "listed"])
CPUS = st.integers(1, 5)
EVERYTHING = "0-11"
FAILING = ["ContainerStatus", "PodSandboxStatus", "ListContainers"]
has_pods = precondition(lambda self: self.pods)


async def reject(_):
    raise Failure("rejected")


@dataclass
class Workload:
    name: str
    kind: str
    cpus: int
    sandbox: object = None


class Node(RuleBasedStateMachine):
    def __init__(self, frontend):
        super().__init__()
        self.runner = asyncio.Runner(loop_factory=uvloop.new_event_loop)
        self.world = World(frontend, cores=3)
        self.world.write_config(*RULES, pools={"batch": {"size": 2}}, allowAnnotations=TRUSTING)
        self.pods, self.serial, self.past_events, self.delayed = [], 0, [], []
        # For each running container that requires its grant: its CPUs, and the shares with which it got them.
        self.firm = {}
        self.in_flight = []
        self.do(self.world.open())

    def do(self, coroutine):
        """Runs a step. A step that waits for delayed writes gets them, the latest first."""

        async def step():
            task = asyncio.ensure_future(coroutine)
            async with asyncio.timeout(30):
                while not (await asyncio.wait([task], timeout=0.02))[0]:
                    if self.delayed:
                        self.delayed.pop().open()
            with suppress(grpc.aio.AioRpcError):
                return task.result()

        return self.runner.run(step())

    @property
    def ledger(self):
        return self.world.engine.context.ledger

    def pick(self, data):
        return data.draw(st.sampled_from(self.pods))

    def boxes(self, pod, *states):
        boxes = self.world.runtime.containers.values()
        return [box for box in boxes if box.request.pod_sandbox_id == pod.sandbox.id and box.state in states]

    def make_sandbox(self, pod):
        self.serial += 1
        ask = {"cpuset": "6-7"} if pod.kind == "listed" else {}
        made = self.world.kubelet.pod(pod.name, pod.kind, cpu=pod.cpus * 1000, ask=ask, attempt=self.serial)
        pod.sandbox = self.do(made)

    def launch(self, pod, start=True):
        if not self.boxes(pod, CREATED, RUNNING):
            self.do(self.world.kubelet.create(pod.sandbox, cpu=pod.cpus * 1000))
        for box in self.boxes(pod, CREATED) if start else ():
            self.past_events += [calls.Created(box.id), calls.Unsure(box.id)]
            self.do(self.world.kubelet.start(box.id))
            if box.state == RUNNING:
                self.past_events.append(calls.Started(box.id))
                self.check_first_instruction(box)

    def check_first_instruction(self, box):
        slot, seen = self.ledger.by_id.get(box.id), self.world.first_seen[box.id]
        if slot and (grant := self.ledger.grant(slot)) and "cpuset" in slot.settings.require:
            assert seen["cpuset.cpus"] == str(grant)
            assert not any(CpuSet.parse(cpus) & grant for cpus in seen["others"].values())

    @precondition(lambda self: len(self.pods) < 6)
    @rule(kind=KINDS, cpus=CPUS, outcome=st.sampled_from(["start", "start", "start", "create", "fail", "cancel"]))
    def add(self, kind, cpus, outcome):
        pod, hooks = Workload(f"pod{self.serial}", kind, cpus), self.world.runtime.before
        self.pods.append(pod)
        self.make_sandbox(pod)

        async def cancel():
            gate = hooks["store"] = Gate()
            call = asyncio.create_task(self.world.kubelet.create(pod.sandbox, cpu=cpus * 1000))
            await eventually(lambda: gate.reached.is_set() or call.done())
            call.cancel()
            await asyncio.gather(call, return_exceptions=True)
            gate.open()
            await eventually(lambda: not gate.reached.is_set() or self.boxes(pod, CREATED))

        if outcome == "fail":
            hooks["store"] = reject
        if outcome == "cancel":
            self.do(cancel())
        else:
            self.launch(pod, outcome == "start")
        hooks.pop("store", None)

    @has_pods
    @rule(data=st.data())
    def retry_or_restart(self, data):
        self.launch(self.pick(data))

    @has_pods
    @rule(data=st.data(), code=st.sampled_from([0, 1]))
    def exit(self, data, code):
        for box in self.boxes(self.pick(data), RUNNING):
            self.do(self.world.runtime.exit(box.id, code))
            self.past_events.append(calls.Exited(box.id))

    def update(self, pod, cpus):
        async def update():
            for box in self.boxes(pod, RUNNING):
                with suppress(grpc.aio.AioRpcError):
                    await self.world.kubelet.update(box.id, resources(cpus * 1000))
                pod.cpus = box.spec.cpu_shares // 1024

        return update()

    @has_pods
    @rule(data=st.data(), cpus=CPUS, other_cpus=st.none() | CPUS, rejected=st.booleans())
    def resize_one_or_two_at_once(self, data, cpus, other_cpus, rejected):
        sizes = {self.pick(data).name: size for size in (cpus, other_cpus) if size}
        hooks = self.world.runtime.before

        async def resize():
            await asyncio.gather(*(self.update(pod, sizes[pod.name]) for pod in self.pods if pod.name in sizes))

        if rejected:
            hooks["write"] = reject
        self.do(resize())
        if rejected:
            del hooks["write"]

    @precondition(lambda self: self.pods and not self.in_flight)
    @rule(data=st.data(), cpus=CPUS, rejected=st.booleans())
    def begin_a_resize_that_ends_later(self, data, cpus, rejected):
        pod, gate, hooks = self.pick(data), Gate(), self.world.runtime.before

        async def slow(request):
            if request.linux.cpu_shares:  # kubelet's, not ours
                del hooks["write"]
                await gate()
                if rejected:
                    await reject(request)

        async def begin():
            hooks["write"] = slow
            self.in_flight = [gate, call := asyncio.create_task(self.update(pod, cpus))]
            await eventually(lambda: gate.reached.is_set() or call.done())
            hooks.pop("write", None)

        self.do(begin())

    @precondition(lambda self: self.in_flight)
    @rule()
    def end_that_resize(self):
        (gate, call), self.in_flight = self.in_flight, []
        gate.open()
        self.do(asyncio.wait([call]))
        self.do(asyncio.sleep(0.02))  # the runtime carries on with a call that the last daemon's end cut off
        for pod in self.pods:
            for box in self.boxes(pod, RUNNING):
                pod.cpus = box.spec.cpu_shares // 1024

    @rule(method=st.sampled_from(FAILING), fails=st.booleans())
    def make_a_call_fail_or_work(self, method, fails):
        if fails:
            self.world.runtime.before[method] = reject
        else:
            self.world.runtime.before.pop(method, None)

    @rule()
    def restart_the_daemon_at_once(self):
        """With whatever is under way, and whichever calls fail."""
        self.do(self.world.restart_daemon(drain=False))

    @has_pods
    @rule(data=st.data(), lost=st.booleans(), again=st.booleans())
    def remove_or_make_the_sandbox_again(self, data, lost, again):
        pod = self.pick(data)
        self.remove(pod, lost)
        if again:
            self.pods.append(pod)
            self.make_sandbox(pod)
            self.launch(pod)

    def remove(self, pod, lost):
        world = self.world
        world.runtime.lost = {"StopContainer", "StopPodSandbox", "RemoveContainer"} if lost else set()
        self.do((world.direct if lost else world.kubelet).remove_pod(pod.sandbox))
        world.runtime.lost = set()
        self.past_events.append(calls.SandboxDown(pod.sandbox.id))
        self.pods.remove(pod)

    @precondition(lambda self: self.past_events)
    @rule(data=st.data())
    def late_event(self, data):
        async def observe(event):
            self.world.engine.observe(event)

        self.do(observe(data.draw(st.sampled_from(self.past_events))))

    @rule()
    def delay_writes(self):
        async def delay(_):
            self.delayed.append(gate := Gate())
            await gate()

        self.world.runtime.before["write"] = delay

    @rule(wipe=st.booleans())
    def restart_the_daemon(self, wipe):
        self.quiesce()
        before = {slot.run.id: cpus for slot, cpus in self.ledger.grants.held.items() if slot.run.state.live}
        # With no record and no grant in sight, nothing tells a cpuset of ours from another plugin's.
        wipe &= any(
            box.request.config.annotations or box.annotations for pod in self.pods for box in self.boxes(pod, RUNNING)
        )
        self.do(self.world.restart_daemon(lambda: wipe and shutil.rmtree(self.world.folder / "state")))
        assert {one: self.ledger.grant(self.ledger.by_id[one]) for one in before} == before

    @invariant()
    def grants_are_disjoint_and_belong_to_slots(self):
        held = self.ledger.grants.held
        claimed = [self.ledger.claimed(slot) for slot in self.ledger.slots()]
        assert len(CpuSet.union(claimed)) == sum(map(len, claimed))
        assert all(self.ledger.holds(slot) for slot in held)
        assert all(self.ledger.target(slot).cpuset != CpuSet() for slot in self.ledger.slots())

    @invariant()
    def a_required_grant_changes_only_with_an_accepted_resize(self):
        running = [box for pod in self.pods if pod.kind == "firm" for box in self.boxes(pod, RUNNING)]
        now = {box.id: (self.world.read(box.id, "cpuset.cpus"), box.resizes) for box in running}
        for container, (cpus, resizes) in now.items():
            before = self.firm.get(container, (cpus, resizes))
            assert before[0] == cpus or before[1] < resizes
            holders = [slot.run.id for slot in self.ledger.slots() if self.ledger.grant(slot) & CpuSet.parse(cpus)]
            assert holders in ([container], [])
        self.firm = now

    @rule()
    def quiesce(self):
        """Once writes have landed and a pass has run, the kernel's files agree with the grants."""
        for method in ("write", *FAILING):
            self.world.runtime.before.pop(method, None)
        if self.in_flight:
            self.end_that_resize()
        self.do(self.world.time_passes())
        self.do(self.world.tick())
        held = {slot.run.id: cpus for slot, cpus in self.ledger.grants.held.items()}
        assert {slot.sandbox.pod.id for slot in self.ledger.grants.held} <= {pod.sandbox.id for pod in self.pods}
        granted = CpuSet.union(held.values())
        for pod in self.pods:
            for box in self.boxes(pod, RUNNING):
                cpus, quota = CpuSet.parse(self.world.read(box.id, "cpuset.cpus")), self.world.read(box.id, "cpu.max")
                if len(held.get(box.id, ())) == pod.cpus:
                    assert (cpus, len(cpus), quota) == (held[box.id], pod.cpus, "max 100000")
                    continue
                assert cpus and cpus & granted == held.get(box.id, CpuSet())
                assert quota == f"{pod.cpus}00000 100000"
                assert pod.kind != "firm"
                if pod.kind not in ("pooled", "listed"):
                    assert str(cpus | granted) == EVERYTHING

    def teardown(self):
        try:
            self.quiesce()
            for pod in list(self.pods):
                self.remove(pod, lost=False)
            self.do(self.world.settle())
            assert not self.ledger.grants.supply.granted
        finally:
            self.do(self.world.close())
            self.runner.close()


@needs_outcomes
def test_exclusive_cpus_neither_overlap_nor_leak(frontend, request):
    examples = 400 if request.config.getoption("--thorough") else 15
    # Shrinking a run of real servers takes many minutes.
    chosen = settings(
        max_examples=examples, stateful_step_count=30, phases=[Phase.generate], report_multiple_bugs=False
    )
    run_state_machine_as_test(lambda: Node(frontend), settings=chosen)
