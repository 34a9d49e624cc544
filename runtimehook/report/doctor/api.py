"""Reports what the daemon has found of the API server. `doctor` sends nothing itself: it may lack the credentials."""

from runtimehook.model.cluster import ApiCause
from runtimehook.report.doctor.facts import Facts
from runtimehook.report.doctor.findings import Finding, Results

_NETWORK = "Check that the API server is up, and that no firewall, NetworkPolicy or HTTPS_PROXY is in the way."
_FIXES: dict[str, str] = {
    ApiCause.CREDENTIALS: "Mend the file or field that the evidence names. The daemon reads it again by itself.",
    ApiCause.DNS: "Check the kubeconfig's `server`, and that this node can resolve that name.",
    ApiCause.TLS: "Check the kubeconfig's `certificate-authority` and `tls-server-name`, and this node's clock.",
    ApiCause.UNAUTHORIZED: "Renew the token or the client certificate, and check this node's clock.",
    ApiCause.FORBIDDEN: "Restore the chart's ClusterRole. With kubelet's credentials, check --node-name.",
    ApiCause.THROTTLED: "The API server is shedding load. Check its API Priority and Fairness metrics.",
    ApiCause.SERVER: "Read the API server's log, and check that the kubeconfig's `server` is the API server.",
    ApiCause.BROKEN: "Check that any proxy or load balancer before the API server allows long-lived responses.",
}


def api_server(facts: Facts) -> Results:
    if facts.daemon and facts.running and facts.daemon.rule_problems:
        yield Finding(
            "resource-rule",
            "error",
            "a ResourceRule is not usable on this node",
            [f"{name}: {why}" for name, why in facts.daemon.rule_problems.items()][:10],
            "Containers do not get what the rule now says.",
            ["Mend it with `kubectl edit resourcerule NAME`. `kubectl runtimehook diff` checks a rule beforehand."],
        )
    if facts.daemon and facts.running and facts.daemon.api_error:
        yield Finding(
            "api-server",
            "error",
            "the daemon's requests to the Kubernetes API fail",
            [facts.daemon.api_error],
            "Running pods keep their settings. New pods may lack those that depend on the API, readiness gates may "
            "stay shut, and the node's resource may be out of date.",
            [_FIXES.get(facts.daemon.api_cause, _NETWORK)],
        )
