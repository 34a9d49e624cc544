"""The API client against a real API server, with no node."""

import json

import pytest
from testnode.cluster.control_plane import Cluster

from runtimehook.clients.kubernetes import api as kubernetes
from runtimehook.clients.kubernetes.api import EXPIRED, Api
from runtimehook.clients.kubernetes.failures import ApiFailure
from runtimehook.clients.kubernetes.objects import node_of, pod_of
from runtimehook.engine.cluster.watch import Watch
from runtimehook.model.cluster import APPLIED, Condition, Notice
from runtimehook.model.workload.pods import Pod
from tests.support.waiting import eventually

pytestmark = pytest.mark.node
TEXT = "a\x85b\u2028c"


def create(cluster, name, memory="64Mi", **metadata):
    main = {"name": "main", "image": "none", "resources": {"requests": {"memory": memory}}}
    spec = {"nodeName": "node", "automountServiceAccountToken": False, "containers": [main]}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, **metadata}, "spec": spec}
    text = json.dumps(pod).replace('"DEEP"', '{"f:a":' * 1500 + "{}" + "}" * 1500)
    cluster.kubectl("create", "--raw", "/api/v1/namespaces/default/pods", "-f", "-", input=text)


async def test_every_kind_of_request_works_and_an_outage_is_explained(monkeypatch):
    monkeypatch.setattr(kubernetes, "_WATCH_TIMEOUT", 3)
    with Cluster() as cluster:
        taints = [{"key": "ours", "effect": "NoSchedule"}]
        node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "node"}, "spec": {"taints": taints}}
        cluster.kubectl("create", "-f", "-", input=json.dumps(node))
        cluster.kubectl("create", "serviceaccount", "default", check=False)
        create(cluster, "listed", "100e198")
        api = Api(cluster.admin_conf)
        pods = Watch(api, "Pod", lambda found: found["metadata"]["name"], pod_of)
        nodes = Watch(api, "Node", lambda found: found["metadata"]["name"], node_of)
        pods.start({"spec.nodeName": "node"})
        nodes.start({"metadata.name": "node"})
        await eventually(lambda: "listed" in pods.objects and nodes.objects)
        owner = {"manager": "m", "operation": "Update", "apiVersion": "v1", "fieldsType": "FieldsV1"}
        create(cluster, "deep", managedFields=[owner | {"fieldsV1": "DEEP"}])
        create(cluster, "app", annotations={"runtimehook.io/cpuset": TEXT})
        await eventually(lambda: len(pods.objects), equals=3)
        app, condition = pods.objects["app"], Condition(True, "Applied", "all is well")
        assert (app.annotations, pods.error) == ({"runtimehook.io/cpuset": TEXT}, "")

        await api.set_pod_conditions(app, {APPLIED: condition})
        await api.set_node_status("node", nodes.objects["node"], "6", condition)
        await api.remove_taint("node", nodes.objects["node"], "ours")
        await eventually(
            lambda: [pods.objects["app"].conditions.get(APPLIED), nodes.objects["node"].condition],
            equals=[condition] * 2,
        )
        await eventually(lambda: nodes.objects["node"].taints, until=lambda taints: "ours" not in taints)
        pod = Pod(id="1", uid=app.uid, namespace="default", name="app")
        assert (await api.memory_requests(pod)).memory == {"main": 64 << 20}
        assert await api.memory_requests(Pod(id="2", uid="2", namespace="default", name="gone")) is None
        await api.post(Notice(pod, "SettingLate", "a message", True))
        assert "a message" in cluster.kubectl("get", "events")

        # Only a bookmark can tell the pod watch a version that was reached by writing something else.
        last = int(pods._version)
        cluster.kubectl("run", "elsewhere", "--image", "none")
        await eventually(lambda: int(pods._version), until=lambda version: version > last)
        assert (pods.current, api.health.failure) == (True, None)
        ahead = [event async for event, _ in api.follow("Pod", {}, "", not_older_than=str(last + 10**6))]
        assert ahead == [EXPIRED]

        cluster.stop_api_server()
        with pytest.raises(ApiFailure, match="Connection refused"):
            await api.memory_requests(pod)
        await pods.stop()
        await nodes.stop()
        await api.close()
