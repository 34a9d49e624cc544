"""Checks that the daemon is where kubelet and containerd will call it, with a config that it can use."""

import re
from pathlib import Path

from runtimehook.clients.endpoint import HOOK_DIR, HOOK_FILE, PROXY_ENDPOINT
from runtimehook.host.distro.containerd import socket_on_node, table_name
from runtimehook.host.distro.units import unit_name
from runtimehook.model.wishes import Keyword
from runtimehook.model.workload.fail_closed import REQUIRED_PLUGINS, WAIT_CONTAINER
from runtimehook.report.doctor.facts import Facts
from runtimehook.report.doctor.findings import Edit, Finding, Results, Unknown, containerd_fix
from runtimehook.report.doctor.kubelet import kubelet_fix

_UNADJUSTED = "Containers start with kubelet's values alone."


def runtime(facts: Facts) -> Results:
    if facts.other_runtime:
        yield Finding(
            "wrong-runtime",
            "error",
            "runtimehook and kubelet use different containerds",
            [f"kubelet uses {facts.kubelet.endpoint}", f"runtimehook uses {facts.runtime_socket}"],
            "The daemon does not see kubelet's containers, and this report describes the other containerd.",
            [f"Give doctor and the daemon `--runtime-endpoint {facts.kubelet.endpoint}`."],
        )
    elif facts.seen.error:
        yield Unknown("outside-pod", "where containers are: the runtime does not answer")
        fix: list[str | Edit] = ["Run as root, check that the runtime's service is up, or set --runtime-endpoint."]
        if facts.containerd.disablers("cri"):
            fix = containerd_fix(facts.containerd, enabling="cri")
        yield Finding(
            "runtime-down",
            "error",
            "the runtime does not answer",
            [f"{facts.runtime_socket}: {facts.seen.error}"],
            "No pod can start, unless this is the wrong socket.",
            fix,
        )
    if facts.is_crio:
        yield Finding(
            "unsupported-runtime",
            "warning",
            "CRI-O is not supported: only containerd is",
            [f"the runtime is {facts.seen.version or 'CRI-O'}"],
            "runtimehook has never been run on CRI-O. CRI-O cannot refuse a start, so a container whose own cgroup "
            "does not take a required setting runs without it. CRI-O's own tuning can overwrite values, and "
            "runtimehook does not see a pod-level resize there.",
            ["Use `mode: observe` here, or move the node to containerd."],
        )


def config(facts: Facts) -> Results:
    if error := facts.config_error or (facts.daemon.config_error if facts.daemon and facts.running else ""):
        yield Finding(
            "bad-config",
            "error",
            "the config file is not usable",
            [error],
            "The daemon keeps its last good config. After a restart it is not ready until the file is mended.",
            ["Mend the file, and try it with `runtimehook check-config FILE`."],
        )
    if facts.daemon and facts.running and facts.daemon.group_error:
        yield Finding(
            "node-labels",
            "error",
            "the daemon cannot tell which node group this node is in",
            [facts.daemon.group_error],
            "It is not ready. It keeps the config in force, or else takes the node for one with no labels.",
            ["Check that the daemon can reach the API server; a unit needs `runtimehook install --kubeconfig FILE`."],
        )


def daemon(facts: Facts) -> Results:
    if facts.frontend and not facts.running:
        unit = unit_name(facts.frontend)
        yield Finding(
            "daemon-down",
            "error",
            "the daemon is not running",
            ["nothing holds the lock on the state folder"],
            "kubelet has no runtime, so nothing starts or stops." if facts.frontend == "proxy" else _UNADJUSTED,
            [f"Read `journalctl -u {unit}`, or the log of the DaemonSet's pod.", f"Run `systemctl start {unit}`."],
        )


def nri_state(facts: Facts) -> str:
    release, file = facts.seen.release, facts.containerd
    if facts.is_crio:
        return "on" if facts.nri_socket else "unknown"
    if release and release < (1, 7):
        return "absent"
    disabled = True if file.disablers("nri") else file.get(*file.nri_table, "disable")
    if file.error or (disabled is None and release is None):
        return "on" if facts.nri_socket else "unknown"
    if disabled or (disabled is None and release and release < (2, 0) and not facts.nri_socket):
        return "off"
    if file.get(*file.nri_table, "disable_connections"):
        return "closed to connections"
    return "on" if facts.nri_socket else "on, with no socket"


def nri(facts: Facts) -> Results:
    state, file = nri_state(facts), facts.containerd
    needed = facts.frontend == "nri" or (not facts.frontend and state == "closed to connections")
    if not needed or state == "on":
        return
    if state == "unknown":
        why = "" if facts.is_crio else file.error
        yield Unknown("nri", f"whether NRI is on: {why or 'its config does not say'}, and there is no socket")
        return
    header, key = table_name(file.nri_table), "disable" if state == "off" else "disable_connections"
    path = part.path if (part := file.decider(*file.nri_table, key)) else file.path
    evidence = {
        "absent": f"this is {facts.seen.version}, and NRI came with containerd 1.7",
        "off": f"{path} does not have disable = false under {header}",
        "closed to connections": f"{path} has disable_connections = true under {header}",
    }.get(state, f"NRI is on in containerd's config, and {file.nri_socket} does not exist")
    changes = ((file.nri_table, name, "false") for name in ("disable", "disable_connections"))
    fix = containerd_fix(file, *changes, enabling="nri")
    if disablers := file.disablers("nri"):
        evidence = f"{disablers[-1].path} has NRI among its disabled_plugins"
    if state == "absent":
        fix = ["Run `runtimehook install --mode proxy`, or upgrade containerd."]
    yield Finding("nri", "error", f"NRI is {state}", [evidence], f"The plugin cannot connect. {_UNADJUSTED}", fix)


def proxy(facts: Facts) -> Results:
    if facts.frontend != "proxy":
        return
    kubelet, ours = facts.kubelet, (facts.daemon and facts.daemon.endpoint) or PROXY_ENDPOINT

    used, served = (socket_on_node(Path("/"), one) for one in (kubelet.endpoint or "", ours))
    if not kubelet.running and kubelet.endpoint is None:
        yield Unknown("kubelet-endpoint", "whether kubelet uses the proxy: no kubelet process was found")
    elif used != served:
        yield Finding(
            "kubelet-endpoint",
            "error",
            "kubelet is not pointed at the proxy",
            [f"kubelet uses {kubelet.endpoint or 'its default endpoint'}", f"the proxy listens on {ours}"],
            "Containers get their settings only after they have started, and `require` does not hold.",
            kubelet_fix(kubelet, {} if kubelet.drop_in else {"containerRuntimeEndpoint": f"unix://{served}"}),
        )


def hook_server(facts: Facts) -> Results:
    if facts.frontend != "hook-server":
        return
    ours = facts.hook_servers.get(HOOK_FILE)
    for name, other in facts.hook_servers.items():
        both = [stage for stage in other.runtime_hooks if ours and stage in ours.runtime_hooks]
        if both and name != HOOK_FILE:
            yield Finding(
                "second-hook-server",
                "error",
                "another hook server is registered for the same stages",
                [f"/{HOOK_DIR}/{name} has {', '.join(both)}"],
                "koord-runtime-proxy calls only one server for a stage, at random.",
                [f"Stop the other server, and remove /{HOOK_DIR}/{name}."],
            )
    exclusive = (rule for rule in facts.rules if any(ask.wish is Keyword.EXCLUSIVE for ask in rule.asks.values()))
    asked = [f"rule {rule.name} asks for exclusive" for rule in exclusive]
    if facts.config and facts.config.limits.repair_cgroup_parent:
        asked.append("repairCgroupParent is true")
    if asked:
        yield Finding(
            "unsupported-in-mode",
            "warning",
            "the config asks for what hook-server mode cannot do",
            asked,
            "No exclusive CPUs are granted, and no cgroup parent is repaired.",
            ["Run `runtimehook install --mode nri`, or `--mode proxy`."],
        )


def _users_of_require(facts: Facts) -> list[str]:
    pods = (pod for pod in facts.seen.pods if any(re.search(r"(^|/)require\b", key) for key in pod.annotations))
    if facts.frontend == "nri":  # The `required-plugins` check speaks for a pod that has containerd's annotation.
        pods = (pod for pod in pods if pod not in facts.seen.requiring_plugin)
    return [f"rule {rule.name}" for rule in facts.rules if rule.require] + [f"the pod {pod}" for pod in pods]


def require(facts: Facts) -> Results:
    users, file = _users_of_require(facts), facts.containerd
    table = (*file.nri_table, "default_validator")
    enforced = file.get(*table, "enable") and "runtimehook" in str(file.get(*table, "required_plugins"))
    if not users or facts.frontend in ("", "proxy") or (facts.frontend == "nri" and enforced):
        return
    fix: list[str | Edit] = ["Run `runtimehook install --mode proxy`: only the proxy can enforce it here."]
    if facts.frontend == "hook-server":
        if HOOK_FILE in facts.hook_servers and facts.hook_servers[HOOK_FILE].failure_policy == "Fail":
            return
        fix = ["Add RUNTIMEHOOK_FAILURE_POLICY=Fail to /etc/default/runtimehook, and restart the daemon."]
    elif facts.is_crio:
        fix = [f"Give each such pod the init container {WAIT_CONTAINER}."]
    elif facts.has_validator and file.error:
        yield Unknown("require", f"whether `require` holds while the daemon is down: {file.error}")
        return
    elif facts.has_validator:
        fix = containerd_fix(
            file,
            (table, "enable", "true"),
            (table, "required_plugins", '["runtimehook"]'),
            (table, "tolerate_missing_plugins_annotation", '"tolerate-missing-plugins.noderesource.dev"'),
        )
    when = " while the daemon is down" if facts.frontend == "nri" else ""
    yield Finding(
        "require",
        "advice" if facts.frontend == "nri" else "warning",
        f"`require` does not hold in {facts.frontend} mode{when}",
        [f"it is used by {', '.join(users[:3])}"],
        "A container can start without what it requires.",
        fix,
    )


def required_plugins(facts: Facts) -> Results:
    """Checks that containerd honours the annotation by which a pod requires the plugin."""
    pods, file = facts.seen.requiring_plugin, facts.containerd
    if not pods or not facts.seen.release or facts.is_crio:
        return
    if facts.has_validator and file.error:
        yield Unknown("required-plugins", f"whether containerd honours {REQUIRED_PLUGINS}: {file.error}")
        return
    exposed = [pod for pod in pods if pod.id not in facts.seen.waiting]
    evidence = [f"{pod} has {REQUIRED_PLUGINS}" for pod in (exposed or pods)[:3]]
    table = (*file.nri_table, "default_validator")
    enabled = facts.has_validator and file.get(*table, "enable")
    if facts.frontend in ("proxy", "hook-server"):
        if enabled:
            yield Finding(
                "required-plugins",
                "error",
                f"a pod requires runtimehook's NRI plugin, and the daemon runs in {facts.frontend} mode",
                evidence,
                "containerd refuses to create that pod's containers.",
                [f"Take {REQUIRED_PLUGINS} off the pod, or run `runtimehook install --mode nri`."],
            )
        return
    # A pod that also has the init container carries the annotation for the nodes that can honour it.
    if enabled or not (exposed or facts.has_validator):
        return
    fix: list[str | Edit] = ["Upgrade to containerd 2.2 or newer, or run `runtimehook install --mode proxy`."]
    why = f"{facts.seen.version} has no default validator"
    if facts.has_validator:
        why, fix = "containerd's default validator is off", containerd_fix(file, (table, "enable", "true"))
    yield Finding(
        "required-plugins",
        "warning" if exposed else "advice",
        "containerd ignores a pod's annotation that requires runtimehook",
        [*evidence, why],
        f"While the daemon is down, that pod's containers can {'' if exposed else 're'}start without their settings.",
        fix,
    )
