"""Checks of the node's cgroups, and of those who manage them."""

import re

from runtimehook.host.cgroups import NOT_ON_V1
from runtimehook.host.containerd import ContainerdConfig, table_name
from runtimehook.model.quantity import show_bytes
from runtimehook.model.settings import OF_A_GRANT, Setting
from runtimehook.model.workload import Driver
from runtimehook.policy.resolve import mentions
from runtimehook.report.doctor.facts import Facts, Member
from runtimehook.report.doctor.findings import Edit, Finding, Results, Unknown, containerd_fix

_RESTART_KUBELET = "Run `systemctl restart kubelet`."
_RECREATE = "Drain the node, or delete its pods: a running container stays in the cgroup where it started."


def _where(member: Member) -> str:
    return f"{member.pod}/{member.name} is in {member.cgroup.of('cpu')}, not below {member.pod.cgroup_parent}"


def drivers(facts: Facts) -> Results:
    runtime, kubelet, config = facts.runtime, facts.kubelet, facts.containerd
    if runtime is None or not runtime.handlers or kubelet.driver is None:
        missing = (
            "containerd does not show its handlers"
            if kubelet.driver
            else "neither kubelet's config nor a pod cgroup was found"
        )
        yield Unknown("driver-mismatch", f"whether the cgroup drivers agree: {missing}")
        return
    for handler, driver in runtime.handlers.items():
        if driver is None:
            yield Unknown("driver-mismatch", f"the cgroup driver of the handler {handler}, which is not runc's shim")
        if driver in (None, kubelet.driver):
            continue
        wanted = kubelet.driver == Driver.SYSTEMD
        table = config.handler_table(handler)
        evidence = [
            f"kubelet's cgroup is {kubelet.shown[1]}"
            if kubelet.shown
            else f"kubelet has cgroupDriver: {kubelet.driver}",
            f"containerd is running with SystemdCgroup = {str(not wanted).lower()} for the handler {handler}",
            *_what_the_file_says(config, table, wanted),
        ]
        outside = (m for m in facts.seen.members if not m.inside_pod and (m.pod.handler or runtime.default) == handler)
        evidence += [_where(member) for member in outside][:1]
        # A handler's table replaces the built-in one whole, so it must name its type.
        changes = [] if config.get(*table, "runtime_type") else [(table, "runtime_type", '"io.containerd.runc.v2"')]
        fix = containerd_fix(config, *changes, ((*table, "options"), "SystemdCgroup", str(wanted).lower()))
        if wanted:
            consequence = (
                "Containers run outside their pod's cgroup, so pod limits, eviction and usage figures miss them."
            )
            consequence += " kubelet keeps restarting their pods." * facts.node.cgroup_v2
            fix.append(_RECREATE)
            if not (facts.config and facts.config.limits.repair_cgroup_parent):
                fix.append("Until then, `repairCgroupParent: true` in runtimehook's config places new pods correctly.")
        else:
            consequence = "No pod can start with this handler: runc refuses the cgroup path that kubelet asks for."
            fix.append(f"Or set `cgroupDriver: systemd` in {kubelet.config_path}, and restart kubelet.")
        title = f"kubelet uses the {kubelet.driver} cgroup driver, and containerd's handler {handler} uses {driver}"
        yield Finding("driver-mismatch", "error", title, evidence, consequence, fix)


def _what_the_file_says(config: ContainerdConfig, table: tuple[str, ...], wanted: bool) -> list[str]:
    stated, header = config.get(*table, "options", "SystemdCgroup"), table_name((*table, "options"))
    if config.text is None or config.error:
        return [f"{config.path} cannot be read: {config.error or 'there is no such file'}"]
    if stated is wanted:
        return [
            f"{config.path} has the right value, so containerd has not been restarted since, or an import overrides it"
        ]
    if stated is None and (stray := re.search(r"(?im)^\s*(systemd_?cgroup\s*=\s*true)", config.text)):
        return [f"{config.path} has `{stray[1]}`, but only SystemdCgroup under {header} counts"]
    return [f"{config.path} {'does not set it, and the default is false' if stated is None else 'says the same'}"]


def kubelet_driver(facts: Facts) -> Results:
    kubelet = facts.kubelet
    if kubelet.shown and kubelet.stated not in (None, kubelet.shown[0]):
        driver, path = kubelet.shown
        cause = (
            f"its flag --cgroup-driver={kubelet.flag} overrides the file"
            if kubelet.flag
            else "it has not been restarted since the file changed, or it takes the driver from containerd 2"
        )
        yield Finding(
            "kubelet-driver",
            "warning",
            f"kubelet's config file says {kubelet.stated}, and its cgroups show {driver}",
            [f"{kubelet.config_path} has cgroupDriver: {kubelet.stated}", f"its cgroup is {path}", cause],
            "A restart or an upgrade of kubelet may switch the driver under running pods.",
            [Edit(kubelet.config_path, "", "cgroupDriver", driver)],
        )


def outside_pod(facts: Facts) -> Results:
    if facts.seen.unseen:
        yield Unknown("outside-pod", f"the cgroups of {facts.seen.unseen} pod(s), whose processes are not visible")
    if outside := [member for member in facts.seen.members if member.pod.qos and not member.inside_pod]:
        yield Finding(
            "outside-pod",
            "error",
            f"{len(outside)} container(s) are outside their pod's cgroup",
            [_where(member) for member in outside[:3]],
            "The pod's limits do not cover them, and tools that look below the pod's cgroup report no usage.",
            ["Mend the cgroup driver first, if that is reported too.", _RECREATE],
        )


def _asked(facts: Facts, settings: list[Setting]) -> list[str]:
    rules = facts.config.rules if facts.config else ()
    pods = (pod for pod in facts.seen.pods if mentions(pod, settings))
    return [
        *(f"rule {rule.name}" for rule in rules if rule.asks.keys() & settings),
        *(f"the pod {pod}" for pod in pods),
    ]


def controllers(facts: Facts) -> Results:
    unsupported = {key: why for key, why in facts.node.unsupported.items() if key not in OF_A_GRANT}
    on_v1 = [setting for setting, why in unsupported.items() if why == NOT_ON_V1]
    if askers := _asked(facts, on_v1):
        yield Finding(
            "cgroup-v1",
            "warning",
            "memory protection is asked for, and cgroup v1 has none",
            ["/sys/fs/cgroup has no cgroup.controllers", f"it is asked for by {', '.join(askers[:3])}"],
            f"{', '.join(on_v1)} are refused; a container that requires one does not start.",
            ["Add systemd.unified_cgroup_hierarchy=1 to the kernel's command line, drain the node and reboot it."],
        )
    for name in sorted({setting.controller for setting in unsupported if setting not in on_v1}):
        yield Finding(
            "missing-controller",
            "error",
            f"the {name} controller is not enabled",
            [f"/sys/fs/cgroup{'/cgroup.controllers' * facts.node.cgroup_v2} does not have {name}"],
            f"{', '.join(setting for setting in unsupported if setting.controller == name)} are refused.",
            [f"On the kernel's command line, remove cgroup_disable={name} or add cgroup_enable={name}, and reboot."],
        )


def chain(facts: Facts) -> Results:
    if short := {path: sizes for path, sizes in facts.chain.items() if sizes[0] < sizes[1]}:
        by_hand = (
            f"Run `systemctl set-property --runtime {path.rpartition('/')[2]} MemoryMin={need}`."
            if path.endswith(".slice")
            else f"Write {need} to /sys/fs/cgroup{path}/memory.min."
            for path, (_, need) in short.items()
        )
        yield Finding(
            "memory-chain",
            "error",
            "the chain of memory.min is broken",
            [
                f"{path} holds {show_bytes(held)}; its containers hold {show_bytes(need)}"
                for path, (held, need) in short.items()
            ],
            "A container is protected only as far as every ancestor is, so its memory can be reclaimed.",
            ["A running daemon mends its own chains at its next pass; its log says if it cannot. By hand:", *by_hand],
        )


def kubelet_managers(facts: Facts) -> Results:
    kubelet, path = facts.node.kubelet, facts.kubelet.config_path
    if kubelet.static_cpu_policy:
        yield Finding(
            "static-cpu-policy",
            "warning",
            "kubelet's static CPU policy owns cpusets",
            [f"the policy is static in {path}, in kubelet's flags or in its cpu_manager_state"],
            "runtimehook sets no cpuset here: lists, pools and exclusive are refused.",
            [
                "Drain the node.",
                Edit(path, "", "cpuManagerPolicy", "none"),
                "Remove /var/lib/kubelet/cpu_manager_state.",
                _RESTART_KUBELET,
            ],
        )
    if kubelet.memory_qos:
        yield Finding(
            "memory-qos",
            "warning",
            "kubelet's MemoryQoS also writes memory protection",
            [f"MemoryQoS is on in {path} or in kubelet's flags"],
            "kubelet rewrites the QoS cgroups about once a minute, so our chain is short until the next pass.",
            [Edit(path, "", "featureGates.MemoryQoS", "false"), _RESTART_KUBELET],
        )
