"""`require` means require: a pod that lacks what it requires does not start, or else is told so."""

import pytest

from runtimehook.engine.cluster import pods
from runtimehook.kubectl.rows import pod_row
from tests.support import process
from tests.support.waiting import eventually
from tests.support.world import refusal

CLUSTER = {"conditions": True}
EXCLUSIVE = {"runtimehook.io/cpuset": "exclusive"}
REQUIRE = {"runtimehook.io/require": "cpuset"}
NOT_ALLOWED = {"allowAnnotations": []}


@pytest.fixture(params=["proxy", "nri"])
def frontend(request):
    return request.param


@pytest.fixture
async def world(make_world, monkeypatch):
    monkeypatch.setattr(pods, "LONGEST_WAIT", 20)  # so that a busy machine fails no test
    world = await make_world(api=True)
    await world.configure(cluster=CLUSTER)
    return world


async def bind(world, annotations, containers=("main",), cpu=2000, **spec):
    world.api.bind("db", annotations=annotations, containers=[{"name": name} for name in containers], **spec)
    return await world.kubelet.pod("db", cpu=cpu, annotations=annotations)


async def required(world, status, reason):
    await eventually(lambda: world.api.condition("db", "Required")[:2], equals=(status, reason))
    return world.api.condition("db", "Required")[2]


@pytest.mark.parametrize(
    ("annotations", "config", "words"),
    [
        ({"runtimehook.io/require": "cpusets"}, {}, "did you mean 'cpuset'?"),
        ({"runtimehook.io/required": "cpuset"}, {}, "did you mean 'runtimehook.io/require'?"),
        ({"runtimehook.io/reqiure": "cpuset"} | {f"runtimehook.io/a{n}": "" for n in range(9)}, {}, "reqiure"),
        ({"require.runtimehook.io/mian": "cpuset"}, {}, "the pod has no container 'mian'"),
        (EXCLUSIVE | REQUIRE, NOT_ALLOWED, "allowAnnotations does not allow it"),
        (REQUIRE, NOT_ALLOWED, "no rule or annotation asks for it"),
        (EXCLUSIVE | REQUIRE, {"rules": [{"name": "off", "ignore": True}]}, "ignored by rule off"),
        ({"runtimehook.io/cpuset": "99"} | REQUIRE, {"rules": [{"require": []}]}, "beyondRequest"),
    ],
)
async def test_a_require_that_cannot_hold_the_pod_back_makes_required_false(world, annotations, config, words):
    await world.configure(cluster=CLUSTER, **config)
    container = await world.kubelet.run(await bind(world, annotations), cpu=2000)
    await eventually(lambda: world.api.condition("db", "Required")[0], equals="False")
    assert words in world.api.condition("db", "Required")[2]
    assert world.read(container, "cpuset.cpus") == "0-7"


async def test_a_require_that_is_not_allowed_is_still_met_by_a_rule(world):
    await world.configure({"cpuset": "exclusive"}, cluster=CLUSTER, **NOT_ALLOWED)
    await world.kubelet.run(await bind(world, REQUIRE), cpu=2000)
    assert await required(world, "True", "Met") == "main: cpuset"


@pytest.mark.parametrize("setting", ["cpuset", "wholeCores"])
@pytest.mark.parametrize(("cpu", "sidecar"), [(1900, 0), (3850, 1000)])
async def test_more_than_one_cpu_but_not_whole_ones_is_held_back(world, cpu, sidecar, setting):
    await world.configure({"cpuset": "exclusive", "wholeCores": True, "require": [setting]}, cluster=CLUSTER)
    pod = await bind(world, {}, ["sidecar", "main"][not sidecar :], cpu + sidecar)
    if sidecar:
        await world.kubelet.run(pod, "sidecar", cpu=sidecar)
    why = f"the CPU request of {cpu}m is not a whole number of CPUs"
    assert why in await refusal(world.kubelet.create(pod, cpu=cpu))
    assert why in await required(world, "False", "HeldBack")


async def test_containers_under_one_cpu_are_skipped_beside_a_pinned_one(world):
    pod = await bind(world, EXCLUSIVE | REQUIRE, ["sidecar", "main"], 2999, initContainers=[{"name": "first"}])
    await world.runtime.exit(await world.kubelet.run(pod, "first", cpu=500))
    await world.kubelet.run(pod, "sidecar", cpu=999)
    await world.kubelet.run(pod, cpu=2000)
    assert await required(world, "True", "Met") == "main: cpuset"


async def test_observe_lists_the_containers_that_enforce_would_hold_back(world, caplog):
    await world.configure(cluster=CLUSTER, mode="observe")
    pod = await bind(world, EXCLUSIVE | REQUIRE, initContainers=[{"name": "first"}])
    await world.runtime.exit(await world.kubelet.run(pod, "first", cpu=1500))
    await world.kubelet.run(pod, cpu=2000)
    words = "mode enforce would hold back first: cpuset: the CPU request of 1500m is not a whole number"
    await eventually(lambda: words in (world.api.condition("db", "Required")[2] or ""))
    await required(world, "True", "Observing")
    assert words in pod_row(world.api.pods["db"]).message
    await world.settle()
    assert "default/db, container first, would be held back" in (await process.run(world, "status")).out
    assert [one.args["container"] for one in caplog.records if one.msg == "would hold back"] == ["first"]
