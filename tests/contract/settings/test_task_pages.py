"""Runs each page of docs/tasks as written: its config and pod go in, and its table says what must come out."""

import json
import re
from functools import partial

import pytest
import yaml

from runtimehook.engine.sync import devices
from runtimehook.manifests import pods as manifest
from runtimehook.model.workload.fail_closed import WAIT_CONTAINER
from runtimehook.store.lock import folder_lock
from tests.support import process
from tests.support.manual import TASKS, blocks, page
from tests.support.scenarios.isolation import MASKS
from tests.support.scenarios.loans import NodeLoad
from tests.support.scenarios.pools import Load
from tests.support.scenarios.waiter import released
from tests.support.standins.devices import FakePodResources
from tests.support.standins.kubelet import resources
from tests.support.standins.tree import MI, write_tree
from tests.support.waiting import eventually
from tests.support.world import refusal


@pytest.fixture(params=["proxy", "nri"])
def frontend(request):
    return request.param


async def run_example(world, text):
    """Loads the page's config and starts its pod as kubelet would. Returns each container's id by its name."""
    config, pod_text = blocks(text, "yaml")
    if "ResourceRule" in config:  # tests/contract/pod_watch shows that the daemon treats both alike.
        config = yaml.safe_dump({"rules": [one["spec"] | one["metadata"] for one in yaml.safe_load_all(config)]})
    world.config_path.write_text(config)
    await world.tick()
    [spec] = manifest.read_manifest(pod_text.encode(), "default").pods
    main = [one for one in spec.containers if one.name != WAIT_CONTAINER]
    cpu, memory = (sum(getattr(one, key) for one in main) for key in ("cpu_limit", "memory_limit"))
    pod = await world.kubelet.pod(
        spec.pod.name,
        spec.pod.namespace,
        qos=spec.pod.qos.lower(),
        cpu=cpu,
        labels=spec.pod.labels,
        annotations=yaml.safe_load(pod_text)["metadata"].get("annotations", {}),
        resources=resources(cpu, memory=memory // MI),
    )
    containers = {}
    for one in spec.containers:
        sizes = {"cpu": one.cpu_request, "limit": one.cpu_limit, "memory": one.memory_limit // MI}
        pages = [{"page_size": size, "limit": MI} for size in one.hugepages]  # only the page size matters to the daemon
        containers[one.name] = await world.kubelet.run(pod, one.name, hugepage_limits=pages, **sizes)
        if one.name == WAIT_CONTAINER:
            await eventually(partial(released, world, containers[one.name]))
            await world.runtime.exit(containers.pop(one.name))
    await world.settle()
    return containers


def assert_table_holds(world, text, containers):
    table = re.findall(r"(?m)^\| `(\w+)` \| `([\w.]+)` \| `(.*?)` \|", text)
    assert {name for name, _, _ in table} == set(containers)
    assert [(name, file, world.read(containers[name], file)) for name, file, _ in table] == table


async def assert_prints(world, arguments, shown):
    printed = (await process.run(world, *arguments)).out
    lines = [line.split() for line in printed.splitlines()]
    assert [line for line in shown.splitlines() if line.split() not in lines] == [], printed


@pytest.mark.parametrize("task", ["pin-a-database", "find-a-missing-setting"])
async def test_the_kernel_files_have_the_values_in_the_pages_table(world, task):
    assert_table_holds(world, page(task), await run_example(world, page(task)))


async def test_the_storefront_has_the_quotas_in_the_pages_table_on_a_quiet_node(world, monkeypatch):
    text, load = page("stop-throttling"), NodeLoad(world, monkeypatch)
    containers = await run_example(world, text)
    await load.quiet()
    assert_table_holds(world, text, containers)


@pytest.mark.parametrize("frontend", ["nri"])
async def test_doctor_finds_no_problem_with_the_database(world):
    await run_example(world, page("pin-a-database"))
    world.tree.run_kubelet()
    write_tree(world.tree.root, {"run/nri/nri.sock": ""})
    with folder_lock(world.store.folder):
        result = await process.run(world, "doctor", "--json")
    assert (result.code, [one["id"] for one in json.loads(result.out)["findings"]]) == (0, ["require"])


async def test_the_router_runs_beside_its_card_and_a_third_one_waits_or_is_far(make_world, monkeypatch):
    text = page("a-gpu-or-dpdk-node")
    cmdline, shown = blocks(text, "text")
    world = await make_world(partitions=True, cmdline=cmdline, nohz_full=re.search(r"nohz_full=(\S+)", cmdline)[1])
    node, pages = re.search(r"hugepages=(\d+):(\d+)", cmdline).groups()
    pool = f"sys/devices/system/node/node{node}/hugepages/hugepages-2048kB/nr_hugepages"
    write_tree(world.tree.root, MASKS | {pool: pages})
    monkeypatch.setattr(devices, "_WAIT", 5)  # A busy test machine must not pass for a slow kubelet.
    kubelet = FakePodResources(world.tree.root, {f"vf{n}": 1 for n in range(4)})
    kubelet.resource, kubelet.namespace = "example.com/vf", "network"

    async def start(name, device, example=text):
        kubelet.assigned[name] = {"router": [device]}
        return await run_example(world, example.replace("metadata:\n  name: router", f"metadata:\n  name: {name}"))

    await kubelet.start()
    try:
        assert_table_holds(world, text, await start("router", "vf0"))
        await assert_prints(world, ["status"], shown)
        await start("second", "vf1")
        assert re.search("its Events say\n`(.*?)`", text)[1] in await refusal(start("third", "vf2"))
        await start("far", "vf3", text.replace("require: [nearDevices, ", "require: ["))
        await assert_prints(world, ["status"], "1 example.com/vf vf3 network/far/router 2-3 far")
    finally:
        await kubelet.stop()


async def test_the_batch_job_follows_the_load_in_the_pages_table(world, monkeypatch):
    text, load = page("run-batch-on-idle-cpus"), Load(world, monkeypatch)
    [job] = (await run_example(world, text)).values()
    table = re.findall(r"(?m)^\| (\d+) \| `(.*?)` \|", text)
    assert len({cpus for _, cpus in table}) > 1
    for busy, cpus in table:
        await load.samples(12, int(busy), job)
        assert world.read(job, "cpuset.cpus") == cpus, f"with {busy} busy CPUs"


async def test_status_prints_the_lines_that_the_page_shows(world):
    text = page("find-a-missing-setting")
    await run_example(world, text)
    [command], [shown] = blocks(text, "sh"), blocks(text, "text")
    await assert_prints(world, command.split()[1:], shown)


async def test_the_fix_for_the_missing_setting_works(world):
    text = page("find-a-missing-setting").replace("app: postgresql", "app: postgres")
    containers = await run_example(world, re.sub(r"  annotations:\n.*\n", "", text))
    assert world.read(containers["postgres"], "cpuset.cpus") == "2-3"
    assert world.read(containers["postgres"], "cpu.max") == "max 100000"


async def test_the_sample_test_for_contributors_passes(world):
    [source] = blocks((TASKS.parents[1] / "CONTRIBUTING.md").read_text(), "python")
    exec(source, names := {})
    await names["test_a_rule_lifts_the_quota"](world)
