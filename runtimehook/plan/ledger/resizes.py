"""The part of the ledger that follows kubelet's resizes, from the request until the runtime has answered."""

from msgspec.structs import replace

from runtimehook.model.cpuset import EMPTY
from runtimehook.model.errors import Refused
from runtimehook.model.quantity import UNLIMITED
from runtimehook.model.records import Holdings
from runtimehook.model.settings import Setting, Values
from runtimehook.model.workload.pods import Container, Qos, cpu_request
from runtimehook.model.workload.resources import DEFAULT_PERIOD, Resources, shares_for
from runtimehook.plan.entries import Sandbox, Slot
from runtimehook.plan.ledger.changes import Resized, ResizeRefused
from runtimehook.plan.ledger.feed import Feed, publishing
from runtimehook.plan.ledger.planner import Planner, holder_of
from runtimehook.plan.ledger.registry import Registry
from runtimehook.plan.ledger.targets import target
from runtimehook.plan.phases import Step
from runtimehook.plan.pod.reports import LARGEST_PAGE, covering, pod_after, requests_behind, without_our_quota
from runtimehook.plan.pod.resources import exceeded
from runtimehook.plan.preconditions import lost_by_resize


class Resizes:
    def __init__(self, registry: Registry, planner: Planner, feed: Feed) -> None:
        self._registry, self._planner, self._grants, self._feed = registry, planner, planner.grants, feed

    @publishing
    def begin(self, slot: Slot, asked: Resources) -> None:
        """Checks a resize and claims what it needs. The old and the new values stay claimed until `end`."""
        sandbox, before = slot.sandbox, slot.run.container.resources
        resources = before.updated(asked)
        self._planner.review_outdated([sandbox])
        if resources.cpu_quota > before.cpu_quota or resources.memory_limit > before.memory_limit:
            self._compare_with_report(sandbox, replace(slot.run.container, resources=resources))
        self._check_or_wait(slot, resources, cpu_request(sandbox.pod, resources))
        self._registry.step(slot, Step.RESIZE_BEGAN, before_update=before)
        self._grants.begin(holder_of(slot, slot.settings))
        slot.run.follows_report, slot.run.update_may_land = True, False
        slot.run.container = replace(slot.run.container, resources=resources)
        self._planner.review([slot])
        self._feed.post(Resized(slot.sandbox))

    @publishing
    def report_pod(self, sandbox: Sandbox, told: Resources, overhead: Resources, held: Holdings) -> None:
        """kubelet changes the pod's cgroup, whose mark is `held`. Raises Refused if a required grant cannot follow."""
        pod, before, running = sandbox.pod, sandbox.account.reported, _running(sandbox).values()
        requests = requests_behind(told, overhead) if self._planner.node.cgroup_v2 else ()
        kubelets = without_our_quota(told, overhead, held)
        after = pod_after(pod, before or pod.resources, kubelets, requests, running)
        sandbox.account.reported = after if kubelets == told else covering(after, running, sandbox.account.shared)
        try:
            for slot in sandbox.slots.values() if self._grants.met(sandbox) else ():
                if holder_of(slot, slot.settings) is sandbox:
                    self._check_or_wait(slot, slot.run.container.resources, cpu_request(pod, after))
        except Refused:
            sandbox.account.reported = before
            raise
        for slot in sandbox.slots.values():
            slot.run.follows_report = False
        self._feed.pods.add(sandbox.pod.id)
        self._planner.review(sandbox.slots.values())
        self._feed.post(Resized(sandbox))

    @publishing
    def found_pod_limits(self, sandbox: Sandbox, kernel: Values) -> None:
        """Takes the limits in the pod's cgroup before its first create. Lower ones show an unreported shrink."""
        found, stated = Resources.carrying(kernel), sandbox.pod.resources
        now = stated
        if found.cpu_limit < stated.cpu_limit < UNLIMITED:
            shares = min(stated.cpu_shares, shares_for(found.cpu_limit))  # No request is above its limit.
            now = replace(now, cpu_quota=found.cpu_quota, cpu_period=found.period, cpu_shares=shares)
        # The kernel rounds a memory limit down to whole pages.
        if 0 < found.memory_limit < stated.memory_limit - LARGEST_PAGE:
            now = replace(now, memory_limit=found.memory_limit)
        if now != stated:
            sandbox.account.reported = now
            self._feed.pods.add(sandbox.pod.id)

    @publishing
    def offer(self, slot: Slot, values: Values) -> None:
        """kubelet's resize is going to the runtime, and puts these values in the place of ours."""
        run = slot.run
        self._registry.note(slot, run.applied.before_write(target(self._planner, slot)))
        cpus = values.cpuset or run.applied.in_spec.cpuset or EMPTY
        self._registry.step(slot, Step.RESIZE_OFFERED, offered=values, offered_cpus=cpus | run.progress.offered_cpus)

    @publishing
    def end(self, slot: Slot, accepted: bool) -> None:
        """The runtime has answered an update: commits or aborts the resize."""
        run, progress = slot.run, slot.run.progress
        if progress.before_update is None or not self._registry.step(slot, Step.RESIZE_ENDED):
            if accepted:
                self._registry.step(slot, Step.DOUBTED)  # an update has landed that we had given up on, or never saw
        elif accepted and not progress.unsure:
            # runc has written the whole spec again.
            self._registry.note(slot, run.applied.after_spec_edit(run.applied.in_spec | progress.offered))
            self._grants.commit(holder_of(slot, slot.settings))
            if run.container.resources.cpu_shares != progress.before_update.cpu_shares:
                self._set_waiting(slot, "")
            self._planner.review([slot])
        elif not progress.unsure:
            self._planner.review((), self._planner.roll_back(slot, progress.before_update))
        if progress.before_update is not None:
            self._feed.post(Resized(slot.sandbox))

    @publishing
    def withdraw(self, slot: Slot) -> None:
        """kubelet has stopped retrying a refused resize."""
        self._set_waiting(slot, "")

    def _compare_with_report(self, sandbox: Sandbox, grown: Container) -> None:
        pod, account = sandbox.pod, sandbox.account
        if account.reported and pod.qos is Qos.GUARANTEED and exceeded(pod, account.reported, [grown.resources]):
            account.reported = None  # No container has more than its pod, so we missed or refused a later report.
        elif account.reported:
            if 0 < self._planner.ancestors.needs(sandbox.cgroup, DEFAULT_PERIOD)[Setting.CPU_QUOTA] < UNLIMITED:
                running = _running(sandbox) | {grown.name: grown.resources}
                account.reported = covering(account.reported, running.values(), account.shared)
            self._planner.detect_shared(sandbox, grown, sandbox.slots.values())

    def _check_or_wait(self, slot: Slot, resources: Resources, millicores: int) -> None:
        try:
            self._check(slot, resources)
        except Refused as refusal:
            self._feed.post(ResizeRefused(slot, first=not slot.waiting_resize))
            self._set_waiting(slot, f"a resize to {millicores}m of CPU waits: {refusal}")
            raise

    def _check(self, slot: Slot, resources: Resources) -> None:
        """Raises Refused if the container would not have the exclusive CPUs that it requires."""
        if not (self._planner.grant(slot) and slot.settings.requires_grant and self._planner.limits.enforce):
            return
        pod, container = slot.sandbox.pod, slot.run.container
        grows = cpu_request(pod, resources) > cpu_request(pod, container.resources)
        if Setting.CPUSET in self._planner.plan(slot).refusals() and not grows:
            return  # it is short of CPUs already, and this resize does not make that worse
        container = replace(container, resources=resources)
        trial = self._planner.dry_run(slot, self._planner.settings_if(slot.sandbox, container), container)
        if reasons := lost_by_resize(slot.settings.require, self._planner.plan(slot), trial):
            raise Refused(reasons)

    def _set_waiting(self, slot: Slot, reason: str) -> None:
        if reason != slot.waiting_resize:
            slot.waiting_resize = reason
            self._feed.pods.add(slot.sandbox.pod.id)
            self._planner.dirty_sandboxes.add(slot.sandbox)


def _running(sandbox: Sandbox) -> dict[str, Resources]:
    return {name: slot.run.container.resources for name, slot in sandbox.slots.items() if slot.run.state.live}
