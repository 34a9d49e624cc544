"""ResourceRule objects."""

PINS = {"cpuset": "exclusive", "require": ["cpuset"]}


def resource_rule(name, match=None, **settings):
    spec = {"match": match or {"namespaces": ["*"]}, **settings}
    return {"apiVersion": "runtimehook.io/v1", "kind": "ResourceRule", "metadata": {"name": name}, "spec": spec}
