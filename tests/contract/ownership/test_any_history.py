"""Whatever another agent writes, and wherever the daemon is killed, we change only what we need and give it all back.

A seed chooses the steps, and a failure's output lists them. tests/support/scenarios/shared_node.py has the checks.
"""

import random

import pytest

from tests.support.scenarios.shared_node import CPUS, PODS, WISHES, SharedNode
from tests.support.world import needs_outcomes

STEPS = 40


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(100 if metafunc.config.getoption("--thorough") else 1))


def some_rules(rng):
    return {pod: {key: rng.choice(values) for key, values in WISHES.items() if rng.random() < 0.4} for pod in PODS}


def next_steps(rng, node, attributes):
    """Returns the steps before the next check, each as a method of the node with its arguments."""

    possible = node.open_to_others()
    writes = [("other_agent_writes", *one, rng.random() < 0.5) for one in rng.sample(possible, min(5, len(possible)))]
    pod, configure = rng.choice(list(PODS)), ("configure", some_rules(rng), rng.random() < 0.85)
    weighted = [
        (5, writes),
        (5, [configure]),
        (1, [("replace_pod", pod)]),
        (pod in node.pods, [("restart_container", pod)]),
        (0.5, [("remove_pod", pod)]),
        (1, [("stop",)]),
        (1.5, [("give_back",)]),
        (1.5 * attributes, [("stop",), ("lose_the_state_folder",)]),
        (0 if node.world.engine else 16, [("start",)]),
    ]
    return rng.choices([steps for _, steps in weighted], [weight for weight, _ in weighted])[0]


@needs_outcomes
@pytest.mark.parametrize("v2", [True, False], ids=["v2", "v1"])
async def test_only_needed_files_change_and_each_is_given_back(make_world, monkeypatch, frontend, v2, seed):
    rng, attributes = random.Random(f"{frontend} {v2} {seed}"), seed % 5 != 4
    node = SharedNode(await make_world(v2=v2), monkeypatch, attributes)
    for pod in PODS:
        await node.replace_pod(pod)
    for _ in range(STEPS):
        node.writes_left = rng.randrange(rng.choice([6, 30])) if rng.random() < 0.35 else None
        for name, *arguments in next_steps(rng, node, attributes):
            print(name, *arguments, f"(kill after {node.writes_left} writes)" * (node.writes_left is not None))
            await getattr(node, name)(*arguments)
        await node.come_to_rest()
        node.check()
    print("give_back")
    await node.give_back()
    node.check_after_a_reload()


@needs_outcomes
async def test_a_restart_leaves_a_given_back_cpuset_alone_below_another_agents(make_world, monkeypatch, frontend):
    """The container runs on fewer CPUs than its file names, which is no reason to write the file."""
    node = SharedNode(await make_world(v2=True), monkeypatch)
    await node.replace_pod("second")
    await node.other_agent_writes(node.pods["second"].sandbox.cgroup, CPUS, "2,4-5,7", True)
    await node.configure({"second": {"cpuset": "4-5"}})
    await node.come_to_rest()
    await node.restart_container("second")
    await node.configure({})
    await node.come_to_rest()
    await node.stop()
    await node.lose_the_state_folder()
    await node.start()
    await node.come_to_rest()
    node.check()
