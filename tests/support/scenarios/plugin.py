"""Runs the kubectl plugin on given API objects, with no kubectl."""

from unittest import mock

from click.testing import CliRunner

from runtimehook.advice.workloads import Workloads
from runtimehook.kubectl import listing
from runtimehook.kubectl.main import plugin


def run_plugin(*arguments, pods=(), nodes=None, events=(), **others):
    """Without `nodes`, the user may only list the pods outside kube-system. `others` are by their resource."""

    def get(kind, words):
        of_daemons = "--namespace=kube-system" in words
        if nodes is None and (kind != "pods" or of_daemons):
            raise listing.Failed(f"Error from server (Forbidden): {kind} is forbidden")
        if kind != "pods":
            return iter({"nodes": nodes, "events": events, **others}.get(kind, ()))
        if of_daemons:
            return (one for one in pods if one["metadata"]["namespace"] == "kube-system")
        if listing.has_names(words):
            return (one for one in pods if one["metadata"]["name"] in words)
        return (one for one in pods if "-n" not in words or one["metadata"]["namespace"] in words)

    with mock.patch.object(listing, "get", get):
        return CliRunner().invoke(plugin, arguments, catch_exceptions=False)


def rows_for(pods, *advice):
    workloads = Workloads()
    added = {pod["metadata"]["name"]: workloads.add_object(pod, True) for pod in pods}
    for one in advice:
        workloads.note(added[one.pod], one)
    return workloads.rows()
