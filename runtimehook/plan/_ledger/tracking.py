"""The part of the ledger that follows updates: kubelet's resizes, our own writes, and what the runtime was sent."""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from runtimehook.model.cpuset import EMPTY, CpuSet
from runtimehook.model.errors import Refused
from runtimehook.model.settings import Setting, Values
from runtimehook.model.workload import Resources, State, cpu_request
from runtimehook.plan._ledger.base import LedgerBase, holder_of, publishing
from runtimehook.plan._ledger.changes import CameLate, PhaseChanged, Resized, ResizeRefused
from runtimehook.plan._pod_resources import outgrows
from runtimehook.plan._preconditions import lost_by_resize
from runtimehook.plan._updates import TRANSITIONS, Phase, Step, advance
from runtimehook.plan.bandwidth import startup_seconds
from runtimehook.plan.slots import Run, Sandbox, Slot


class LedgerUpdates(LedgerBase):
    def check_resize(self, slot: Slot, resources: Resources) -> None:
        """Raises Refused if the container would not have the exclusive CPUs that it requires."""
        if not (self.grant(slot) and slot.settings.requires_grant and self.limits.enforce):
            return
        pod, container = slot.sandbox.pod, slot.run.container
        grows = cpu_request(pod, resources) > cpu_request(pod, container.resources)
        if Setting.CPUSET in self.plan(slot).refusals() and not grows:
            return  # it is short of CPUs already, and this resize does not make that worse
        container = replace(container, resources=resources)
        trial = self._dry_run(slot, self._settings_if(slot.sandbox, container), container)
        if reasons := lost_by_resize(slot.settings.require, self.plan(slot), trial):
            raise Refused(reasons)

    @publishing
    def resize(self, slot: Slot, resources: Resources) -> None:
        """Stores kubelet's new values without checking `require`."""
        slot.run.container = replace(slot.run.container, resources=resources)
        self._review([slot])

    @publishing
    def begin_resize(self, slot: Slot, asked: Resources) -> None:
        """Checks a resize and claims what it needs. The old and the new values stay claimed until `end_resize`."""
        sandbox, before = slot.sandbox, slot.run.container.resources
        resources = before.updated(asked)
        self.review_outdated([sandbox])
        if sandbox.reported and (
            resources.cpu_quota > before.cpu_quota or resources.memory_limit > before.memory_limit
        ):
            if outgrows(sandbox.pod, sandbox.reported, resources):
                sandbox.reported = None  # we missed or refused a later report of a pod-level resize
            else:
                self._detect_shared(sandbox, replace(slot.run.container, resources=resources), sandbox.slots.values())
        self._check_or_wait(slot, resources, cpu_request(sandbox.pod, resources))
        self._step(slot, Step.RESIZE_BEGAN, before_update=before)
        self.grants.begin(holder_of(slot, slot.settings))
        slot.run.follows_report = True
        self.resize(slot, resources)
        self._queue.append(Resized(slot.sandbox))

    @publishing
    def resize_pod(self, sandbox: Sandbox, resources: Resources) -> None:
        """kubelet is resizing the pod's own cgroup. Raises Refused if a required grant could not follow."""
        before, sandbox.reported = sandbox.reported, (sandbox.reported or sandbox.pod.resources).updated(resources)
        try:
            for slot in sandbox.slots.values() if self.grants.met(sandbox) else ():
                if holder_of(slot, slot.settings) is sandbox:
                    self._check_or_wait(slot, slot.run.container.resources, cpu_request(sandbox.pod, resources))
        except Refused:
            sandbox.reported = before
            raise
        for slot in sandbox.slots.values():
            slot.run.follows_report = False
        self.dirty_records.add(sandbox.pod.id)
        self._review(sandbox.slots.values())
        self._queue.append(Resized(sandbox))

    @publishing
    def offer_resize(self, slot: Slot) -> Values:
        """Returns our values, which are sent to the runtime together with kubelet's resize."""
        run, target = slot.run, self.note_changing(slot)
        cpus = target.cpuset or run.sent.cpuset or self.kubelet_values(slot).cpuset or EMPTY
        self._step(slot, Step.RESIZE_OFFERED, offered=target, offered_cpus=cpus | run.progress.offered_cpus)
        return target

    @publishing
    def end_resize(self, slot: Slot, accepted: bool) -> None:
        """The runtime has answered an update: commits or aborts the resize."""
        run, progress = slot.run, slot.run.progress
        if progress.echoed:
            self._step(slot, Step.ECHO_ENDED)  # the answer is to our own update
        elif progress.before_update is None or not self._step(slot, Step.RESIZE_ENDED):
            if accepted:
                self._step(slot, Step.DOUBTED)  # an update has landed that we had given up on, or never saw
        elif accepted and not progress.unsure:
            self.note_sent(slot, progress.offered)
            self.grants.commit(holder_of(slot, slot.settings))
            if run.container.resources.cpu_shares != progress.before_update.cpu_shares:
                self._set_waiting(slot, "")
            self._review([slot])
        elif not progress.unsure:
            self._review((), self._roll_back(slot, progress.before_update))
        if progress.before_update is not None:
            self._queue.append(Resized(slot.sandbox))

    @publishing
    def resize_withdrawn(self, slot: Slot) -> None:
        """kubelet has stopped retrying a refused resize."""
        self._set_waiting(slot, "")

    @publishing
    def begin_moves(self, owner: Slot, moves: Mapping[Slot, CpuSet]) -> None:
        """The reply to the owner's create gives these containers new cpusets."""
        for slot, cpus in moves.items():
            self.note_changing(slot)
            self._step(slot, Step.MOVE_BEGAN)
            owner.run.moved.append((slot, slot.run, cpus))

    @publishing
    def begin_write(self, slot: Slot, update: Resources, values: Values) -> None:
        """The daemon is sending an update of its own, which carries these values."""
        self._step(slot, Step.WRITE_BEGAN, own_update=update, own_cpus=values.cpuset or EMPTY)

    @publishing
    def echo_write(self, slot: Slot) -> Values:
        """NRI is showing us our own update. Returns the latest target, which replaces it."""
        target = self.note_changing(slot)
        self._step(slot, Step.WRITE_ECHOED, own_cpus=target.cpuset or EMPTY)
        return target

    @publishing
    def end_write(self, slot: Slot, run: Run, applied: Values | None) -> None:
        if slot.run is not run:
            run.progress = advance(run.progress, Step.WRITE_FAILED) or run.progress  # a failed create may bring it back
            return
        self._step(slot, Step.WRITE_FAILED if applied is None else Step.WRITE_APPLIED)
        if applied:
            self.note_sent(slot, applied)

    @publishing
    def note_changed(self, slot: Slot, settings: Iterable[Setting], resend: bool = False) -> None:
        """Notes that we changed these settings without an update, by a write to a cgroup file for example.

        With `resend`, an update must follow, so that the runtime's spec has them too.
        """
        slot.run.changed = slot.run.changed.union(settings)
        if resend:
            self._step(slot, Step.FILE_WRITTEN)

    @publishing
    def doubt(self, slots: Iterable[Slot]) -> None:
        """Marks containers whose specs may have changed without our seeing it. The runtime must describe them again."""
        for slot in slots:
            if slot.run.state.live:
                self._step(slot, Step.DOUBTED)

    @publishing
    def lose_outcome(self, slots: Iterable[Slot]) -> None:
        """Gives up on the calls that are under way for these containers, because no event will report their end."""
        for slot in slots:
            self._end_moves(slot.run, applied=False)
            if slot.run.state.live:
                self._step(slot, Step.OUTCOME_LOST)

    @publishing
    def note_changing(self, slot: Slot) -> Values:
        """Returns the target, which is about to be sent and may take effect even if the call fails."""
        target = self.target(slot)
        slot.run.changed |= target.settings()
        self.dirty_records.add(slot.sandbox.pod.id)
        return target

    @publishing
    def note_sent(self, slot: Slot, values: Values) -> None:
        """Notes that the runtime has these values, or is about to get them."""
        run = slot.run
        quota_moved = values.cpu_quota not in (None, run.sent.cpu_quota)
        run.sent |= values
        run.changed |= values.settings()
        self.dirty_records.add(slot.sandbox.pod.id)
        if quota_moved:
            self._dirty_sandboxes.add(slot.sandbox)

    @publishing
    def note_verified(self, slot: Slot) -> None:
        """Notes that the kernel shows the target. Settings restored to kubelet's values are no longer ours."""
        run, ours = slot.run, self.wanted(slot).settings()
        if run.verified != self.wanted(slot):
            run.verified = self.wanted(slot)
            self.dirty_records.add(slot.sandbox.pod.id)
        if not self.grants.is_open:
            ours |= {Setting.CPUSET}  # `target` has not widened it yet
        if not run.changed <= ours:
            run.changed, run.sent = run.changed & ours, run.sent.only(ours)
            self.dirty_records.add(slot.sandbox.pod.id)

    @publishing
    def note_problems(self, slot: Slot, problems: dict[Setting, str]) -> None:
        """Stores why these settings are not in effect in the kernel."""
        slot.run.problems = problems
        self.dirty_records.add(slot.sandbox.pod.id)

    @publishing
    def found_changed(self, slot: Slot, problems: dict[Setting, str]) -> None:
        """Notes drift: the kernel no longer shows the container's target."""
        self.note_problems(slot, problems)
        self.dirty_slots.add(slot)

    def startup_left(self, slot: Slot) -> float:
        """Returns the seconds until the start-up quota ends. Setting the clock back cannot exceed its duration."""
        seconds, started = startup_seconds(slot.settings), slot.run.started_at
        return min(started + seconds - self._clock(), seconds) if started else seconds

    @publishing
    def note_late(self, slot: Slot) -> None:
        if not slot.run.late:
            slot.run.late = True
            self.dirty_records.add(slot.sandbox.pod.id)
            self._queue.append(CameLate(slot))

    def note_told(self, slot: Slot) -> None:
        """Notes that the log and the pod's Events have reported the present plan. Observe mode posts no Events."""
        plan, enforce = self.plan(slot), self.limits.enforce
        slot.told_values = enforce, plan.summary()
        slot.told_grant = self.grant(slot) if enforce else EMPTY
        slot.told_refusals = frozenset(plan.refusals() if enforce else ())

    @publishing
    def hold_back(self, slot: Slot, refusal: Refused) -> None:
        """Notes that an unmet required setting keeps the container from running."""
        slot.held_back = str(refusal)
        self.dirty_records.add(slot.sandbox.pod.id)

    def still_changed(self, slot: Slot) -> bool:
        """Whether the container may still have a value that is not kubelet's."""
        run = slot.run
        restored = self.kubelet_values(slot).only(run.changed)
        return bool(run.changed) and (run.state is State.RUNNING or run.sent.only(run.changed) != restored)

    def _check_or_wait(self, slot: Slot, resources: Resources, millicores: int) -> None:
        try:
            self.check_resize(slot, resources)
        except Refused as refusal:
            self._queue.append(ResizeRefused(slot, first=not slot.waiting_resize))
            self._set_waiting(slot, f"a resize to {millicores}m of CPU waits: {refusal}")
            raise

    def _step(self, slot: Slot, step: Step, **carried: object) -> bool:
        """Advances the container's state machine in `_updates`. Returns whether the step was allowed."""
        self._mark_heard(slot)
        progress = advance(slot.run.progress, step, **carried)
        if progress is None:
            return False
        slot.run.progress = progress
        if TRANSITIONS[step].target or progress.unsure:
            self._queue.append(PhaseChanged(slot))
        if TRANSITIONS[step].target is Phase.IDLE and progress.free:
            self.dirty_slots.add(slot)
        return True

    def _roll_back(self, slot: Slot, before: Resources) -> set[Slot]:
        """Gives a container the resources and exactly the CPUs that it had before a resize."""
        slot.run.container = replace(slot.run.container, resources=before)
        affected = self._claim_all([slot])
        self.grants.abort(holder_of(slot, slot.settings))
        return affected

    def _end_moves(self, owner: Run, applied: bool) -> None:
        """The runtime ignores a move that fails, so each moved container is still read back afterwards."""
        while owner.moved:
            slot, run, cpus = owner.moved.pop()
            if slot.run is run and self._step(slot, Step.MOVE_APPLIED if applied else Step.MOVE_FAILED) and applied:
                self.note_sent(slot, Values(cpuset=cpus))

    def _set_waiting(self, slot: Slot, reason: str) -> None:
        if reason != slot.waiting_resize:
            slot.waiting_resize = reason
            self.dirty_records.add(slot.sandbox.pod.id)
            self._dirty_sandboxes.add(slot.sandbox)
