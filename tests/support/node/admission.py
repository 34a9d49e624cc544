"""Asks a real API server what its admission makes of pods. Its policies follow a change only after a moment."""

import json
import time
import uuid
from functools import partial

from testnode import NodeError

from tests.support.scenarios.rules import PINS, resource_rule


def as_list(*objects):
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})


def admitted(cluster, *pods):
    text = cluster.kubectl("create", "--dry-run=server", "-o", "json", "-f", "-", input=as_list(*pods))
    return json.loads("[" + text.replace("\n}\n{", "\n},\n{") + "]")


def wait_until(read, expected, timeout=90):
    deadline = time.monotonic() + timeout
    while (found := read()) != expected:
        assert time.monotonic() < deadline, found
        time.sleep(0.5)


def wait_for_admission(cluster):
    """Returns once the policy follows a rule that is newer than all others."""
    name = f"probe-{uuid.uuid4().hex[:8]}"
    main = {"name": "main", "image": "any", "resources": {"limits": {"cpu": "1"}}}
    probe = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": {"probe": name}}}
    rule = as_list(resource_rule(name, {"labels": {"probe": name}}, **PINS))
    # The API server takes no rule in the first seconds after the CRD's install.
    wait_until(lambda: "created" in cluster.kubectl("create", "-f", "-", input=rule, check=False), True)
    wait_until(lambda: "initContainers" in admitted(cluster, probe | {"spec": {"containers": [main]}})[0]["spec"], True)
    cluster.kubectl("delete", "resourcerule", name)


def apply_rules(cluster, *rules):
    apply = partial(cluster.kubectl, "apply", "-f", "-", input=as_list(*rules))
    try:
        apply()
    except NodeError as error:
        if "Kind=ResourceRule not found" not in str(error):
            raise
        wait_for_admission(cluster)  # Helm has only just installed the CRD.
        apply()
    wait_for_admission(cluster)
