"""The ledger: every sandbox and slot on the node, and what each is given.

Whenever a subscriber is called, or no method of the ledger or its parts is running:
- only the ledger and its parts have changed an entry, and none of them has waited or done I/O;
- `by_id` has exactly the present run of each slot, once the runtime has given that run an id;
- each slot's claims are those of its settings, and the invariants at the top of cpus/grants.py hold;
- a slot's plan follows from its settings, kubelet's own values and the grants, and never from a value of ours;
- a create or a resize that may still fail keeps its old CPUs and memory.min claimed too;
- each ancestor's need is the sum over the live containers below it;
- in `mode: observe` every plan is still worked out, and nothing is wanted;
- every change has been given to the subscribers, or is waiting in the feed.

The pods in `outdated` are the exception to the third: they still have the claims of the config before.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import nullcontext
from functools import partial

from msgspec.structs import replace

from runtimehook.model.cgroups import V2, Cgroup, Placement
from runtimehook.model.node import Node
from runtimehook.model.records import Borrowing, PodRecord
from runtimehook.model.settings import NOTHING, Ask, Limits, Setting, Settings, Values
from runtimehook.model.workload.devices import Devices
from runtimehook.model.workload.fail_closed import WAIT_CONTAINER
from runtimehook.model.workload.pods import PLAIN_PATH, Container, Pod, State
from runtimehook.model.workload.resources import Resources
from runtimehook.plan.applied import Applied
from runtimehook.plan.draft import Plan
from runtimehook.plan.entries import Sandbox, Slot
from runtimehook.plan.ledger import targets
from runtimehook.plan.ledger.admission import Admission
from runtimehook.plan.ledger.changes import CameLate, PhaseChanged, SandboxSeen, StartupEnded
from runtimehook.plan.ledger.feed import Feed, Guard, publishing
from runtimehook.plan.ledger.planner import Planner, Policy, with_request
from runtimehook.plan.ledger.recovery import Recovery
from runtimehook.plan.ledger.registry import Registry
from runtimehook.plan.ledger.resizes import Resizes
from runtimehook.plan.phases import Step
from runtimehook.plan.settings.isolation import Isolated
from runtimehook.plan.settings.planning import kubelet_values

_ORDER = {state: index for index, state in enumerate(State)}
_ONE_CPU = Resources(cpu_quota=100_000, cpu_shares=1024)


class Ledger:
    """Each method that changes something is named for what happened. So are those of its three public parts."""

    def __init__(
        self, node: Node, limits: Limits, policy: Policy, guard: Guard = nullcontext, clock: Callable[[], float] = float
    ) -> None:
        """`clock` gives seconds since the boot, so setting the node's time does not move it."""
        self._feed = feed = Feed(guard, lambda: planner.update_isolated(), lambda: planner.update_ancestors())
        self._registry = registry = Registry(feed, clock)
        planner: Planner = Planner(registry, feed, guard)
        self._planner, self.grants, self.ancestors = planner, planner.grants, planner.ancestors
        self.sandboxes, self.by_id = registry.sandboxes, registry.by_id
        self.admission = Admission(registry, planner, feed)
        self.resizes = Resizes(registry, planner, feed)
        self.recovery = Recovery(registry, planner, feed)
        # These only read, and the part that has the facts answers them.
        self.slots, self.holds, self.startup_left = registry.slots, registry.holds, registry.startup_left
        self.plan, self.wanted, self.grant, self.claimed = planner.plan, planner.wanted, planner.grant, planner.claimed
        self.target, self.to_send = partial(targets.target, planner), partial(targets.to_send, planner)
        self.cpus, self.pod_need = partial(targets.cpus, planner), partial(targets.pod_need, planner)
        self.feed, self.subscribe = feed, feed.subscribe
        self.configure(node, limits, policy)

    # The node and its config

    @property
    def node(self) -> Node:
        return self._planner.node

    @property
    def limits(self) -> Limits:
        return self._planner.limits

    @property
    def outdated(self) -> Collection[Sandbox]:
        return self._planner.outdated

    @publishing
    def configure(self, node: Node, limits: Limits, policy: Policy, gradually: bool = False) -> None:
        """Applies a new config or node.

        With `gradually`, only the pods that hold grants are planned again now. The caller does the rest later, through
        `review_outdated`.
        """
        self._planner.configure(node, limits, policy, gradually)

    def change_node(self, node: Node) -> None:
        self.configure(node, self.limits, self._planner.policy)

    @publishing
    def review_outdated(self, sandboxes: Iterable[Sandbox]) -> None:
        self._planner.review_outdated(sandboxes)

    # What each container has, and should have

    @property
    def isolated(self) -> Isolated:
        return self._planner.isolated

    def settings_for(self, sandbox: Sandbox, container: Container) -> Settings:
        return self._planner.policy(sandbox.pod, with_request(sandbox, container))

    def settings_by_name(self, pod: Pod, name: str) -> Settings:
        """Returns what may be asked for a container of which only the name is known."""
        return self._planner.policy(pod, Container(name, _ONE_CPU))

    def would_plan(self, slot: Slot, annotations: Mapping[str, str], asks: Mapping[Setting, Ask]) -> Plan:
        """Returns the plan with more annotations, or under a first rule with these asks, and changes nothing."""
        pod, container = slot.sandbox.pod, slot.run.container
        asked = self._planner.policy(replace(pod, annotations={**pod.annotations, **annotations}), container)
        asked = replace(asked, asks={**asked.asks, **asks})
        return self._planner.dry_run(
            slot, slot.sandbox.account.amounts.limit(pod, container.resources, asked), container
        )

    def still_changed(self, slot: Slot) -> bool:
        """Whether the container may still have a value of ours."""
        applied = slot.run.applied
        if not applied.changed or (slot.run.state is State.RUNNING and applied.verified != NOTHING):
            return bool(applied.changed)
        return applied.sent.only(applied.changed) != (kubelet_values(self.node, slot) | applied.found).only(
            applied.changed
        )

    # What happens to pods

    @publishing
    def add_sandbox(self, pod: Pod, pid: int = 0) -> Sandbox:
        self._feed.hear(pod.id)
        if pod.id not in self.sandboxes:
            self.sandboxes[pod.id] = Sandbox(pod, repaired=pod.cgroup_parent.endswith(".slice" + PLAIN_PATH))
            self._feed.pods.add(pod.id)
        sandbox = self.sandboxes[pod.id]
        sandbox.pid = sandbox.pid or pid
        if sandbox.placement is None:
            self._feed.post(SandboxSeen(sandbox))
        return sandbox

    @publishing
    def found_sandbox(self, pod: Pod, placement: Placement | None, record: PodRecord | None) -> None:
        """The runtime lists a sandbox that we did not see being made."""
        # Prefer the record if the pod watch had updated it.
        sandbox = self.add_sandbox(record.pod if record and record.pod.watched else pod)
        if placement:
            self.place(sandbox, placement)
        if record:
            sandbox.account.shared, sandbox.account.reported = record.shared, record.reported
            self._planner.refresh_resources(sandbox)
        if record and record.repaired:
            self.repair(sandbox)

    @publishing
    def place(self, sandbox: Sandbox, placement: Placement) -> None:
        if placement != sandbox.placement and self.sandboxes.get(sandbox.pod.id) is sandbox:
            self.ancestors.update(sandbox, [])
            sandbox.placement = placement
            self._feed.pods.add(sandbox.pod.id)
            self._planner.review(sandbox.slots.values())

    @publishing
    def repair(self, sandbox: Sandbox) -> None:
        """Puts the sandbox's containers inside the pod's cgroup from now on, wherever its pause process is."""
        sandbox.repaired = True
        self._feed.pods.add(sandbox.pod.id)
        if (found := sandbox.placement) and found.misplaces(sandbox.pod):
            self.place(sandbox, Placement(Cgroup({V2: sandbox.pod.own_cgroup}), True, found.has_burst))

    @publishing
    def drop_sandbox(self, sandbox: Sandbox) -> None:
        del self.sandboxes[sandbox.pod.id]
        self._planner.outdated.pop(sandbox, None)
        self._feed.hear(sandbox.pod.id)
        self._feed.pods.add(sandbox.pod.id)
        self._registry.drop(slots := list(sandbox.slots.values()))
        self._planner.review(slots)

    @publishing
    def learn_requests(self, sandbox: Sandbox, requests: Mapping[str, int]) -> None:
        sandbox.requests = requests
        for slot in sandbox.slots.values():
            slot.run.container = with_request(sandbox, slot.run.container)
        self._planner.review(sandbox.slots.values())

    @publishing
    def learn_pod(self, sandbox: Sandbox, pod: Pod) -> None:
        """Stores what the pod watch knows: newer labels and annotations, and the fields that CRI does not carry."""
        sandbox.pod = pod
        # The spec overrules what was inferred before the watch had the pod.
        sandbox.account.shared = (
            frozenset() if pod.pod_level is False else sandbox.account.shared | pod.shared_resources
        )
        self._planner.refresh_resources(sandbox)
        self._feed.pods.add(pod.id)
        self._planner.review(sandbox.slots.values())

    @publishing
    def learn_devices(self, slot: Slot, devices: Devices) -> None:
        """Stores the devices of a container that exists already. A grant that it has stays where it is."""
        slot.run.container = replace(slot.run.container, devices=devices)
        self._planner.review([slot])

    # What happens to containers

    @publishing
    def created(self, slot: Slot, container_id: str) -> None:
        slot.run.container = replace(slot.run.container, id=container_id)
        self.by_id[container_id] = slot
        self.advance(slot, State.CREATED)

    @publishing
    def advance(self, slot: Slot, state: State) -> None:
        """Moves a run to a later state. An event for a state that it has already passed changes nothing."""
        run = slot.run
        self._registry.mark_heard(slot)
        if _ORDER[state] <= _ORDER[run.state]:
            return
        was_creating, run.state = run.state is State.CREATING, state
        self._feed.slots.add(slot)
        self._feed.pods.add(slot.sandbox.pod.id)
        if was_creating:
            self._end_create(slot)
        if state in (State.STARTING, State.RUNNING):
            slot.held_back = ""
        if state is State.STARTING:
            self._registry.step(slot, Step.START_BEGAN)
        elif state is State.RUNNING:
            run.started_at = run.started_at or self._registry.clock()
            self._registry.step(slot, Step.START_ENDED)
        elif not state.live:
            before = run.progress.before_update
            self._registry.end_run(slot)
            self._planner.review((), self._planner.roll_back(slot, before or run.container.resources))

    @publishing
    def located(self, slot: Slot, cgroup: Cgroup | None, placement: Placement, is_daemon: bool) -> None:
        """Stores the cgroup of the container's own process, which is better evidence than the pause process's."""
        slot.run.cgroup, slot.run.is_daemon = cgroup, is_daemon
        # crun is recognised by a child cgroup, which a container with cpuIsolation may lack. So keep what is known.
        self.place(slot.sandbox, replace(placement, crun=True) if slot.sandbox.on_crun and cgroup else placement)
        self._feed.pods.add(slot.sandbox.pod.id)
        # systemd would name the cgroup as a scope. A bare id in a pod's slice means that an earlier daemon repaired
        # this pod, and that the record of it was lost.
        if cgroup and (cgroup.of("cpu") or "").endswith(f".slice/{slot.run.id}"):
            slot.sandbox.repaired = True

    @publishing
    def end_startup(self, slot: Slot) -> None:
        """Ends the start-up quota, because its time is up or the container has become ready."""
        if slot.run.starting_up and slot.run.state.live:
            if self.plan(slot).has_startup_quota:
                self._feed.post(StartupEnded(slot))
            slot.run.starting_up = False
            self._planner.review([slot])

    @publishing
    def finish(self, slot: Slot) -> None:
        """Notes that this was an init container and that it has succeeded, which frees its grant."""
        slot.finished = True
        self._planner.review([slot])

    @publishing
    def failed(self, slot: Slot) -> None:
        """Notes an exit with an error. The container will run again, so its grant still counts against its pod."""
        self._planner.detect_shared(slot.sandbox, exited=[slot])

    @publishing
    def doubt(self, slots: Iterable[Slot]) -> None:
        """Marks containers whose specs may have changed without our seeing it. The runtime must describe them again."""
        for slot in slots:
            if slot.run.state.live:
                self._registry.step(slot, Step.DOUBTED)

    @publishing
    def lose_outcome(self, slots: Iterable[Slot]) -> None:
        """Gives up on the calls that are under way for these containers, because no event will report their end."""
        for slot in slots:
            if slot.run.state.live:
                self._registry.step(slot, Step.OUTCOME_LOST)

    @publishing
    def lend(self, quotas: Mapping[Slot, int]) -> None:
        """Gives containers these quotas on loan, within their ceilings. 0 takes a loan back."""
        for slot, quota in quotas.items():
            if quota != slot.run.loan:
                slot.run.loan = quota
                self._feed.slots.add(slot)
                self._planner.dirty_sandboxes.add(slot.sandbox)

    @publishing
    def note_borrowing(self, slot: Slot, borrowing: Borrowing) -> None:
        slot.run.borrowing = borrowing
        self._feed.pods.add(slot.sandbox.pod.id)

    # What the daemon has written and read back

    @publishing
    def note_changing(self, slot: Slot, values: Values) -> None:
        """Notes that we are about to give the container these values, and must restore their settings one day."""
        self._registry.note(slot, slot.run.applied.before_write(values))

    @publishing
    def note_found(self, slot: Slot, found: Values) -> None:
        """Notes all the values that other agents have written to the container's files."""
        before = slot.run.applied
        self._registry.note(slot, replace(before, found=found))
        if found.cpuset != before.found.cpuset:
            self._planner.review([slot])

    @publishing
    def note_sent(self, slot: Slot, values: Values, in_spec: bool = False) -> None:
        """Notes that we have given the container these values, and whether the runtime's spec has them."""
        applied = slot.run.applied
        self._note(slot, applied.after_spec_edit(values) if in_spec else applied.after_write(values))
        self._feed.pods.add(slot.sandbox.pod.id)

    @publishing
    def note_checked(self, slot: Slot, matched: bool) -> None:
        """Notes that every setting has been read back, and whether the kernel showed the whole target."""
        applied = replace(slot.run.applied, checked=(wanted := self.wanted(slot)))
        self._note(slot, applied.after_match(wanted, self.target(slot), self.grants.is_open) if matched else applied)

    @publishing
    def note_problems(self, slot: Slot, problems: dict[Setting, str]) -> None:
        """Stores why the container's own cgroup does not show these settings."""
        self._registry.note(slot, replace(slot.run.applied, problems=problems))

    @publishing
    def note_obstacles(self, slot: Slot, obstacles: dict[Setting, str] | None) -> None:
        self._registry.note(slot, replace(slot.run.applied, obstacles=obstacles))

    @publishing
    def note_late(self, slot: Slot) -> None:
        """The daemon's own container and `runtimehook wait` are meant to start before the daemon, so are never late."""
        if not (slot.run.applied.late or slot.run.is_daemon or slot.name == WAIT_CONTAINER):
            self._registry.note(slot, replace(slot.run.applied, late=True))
            self._feed.post(CameLate(slot))

    def _note(self, slot: Slot, applied: Applied) -> None:
        if applied.sent.cpu_quota != slot.run.applied.sent.cpu_quota:
            self._planner.dirty_sandboxes.add(slot.sandbox)  # The pod's quota follows those that its containers have.
        self._registry.note(slot, applied)

    def _end_create(self, slot: Slot) -> None:
        self._registry.step(slot, Step.CREATE_ENDED)
        if slot.previous:
            slot.previous = None
            self.grants.commit(slot)
            self._planner.review(())
        if slot.run.progress.unsure:
            self._feed.post(PhaseChanged(slot))  # it now has an id, so the runtime can describe it
