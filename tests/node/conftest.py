"""Tests on the real node. They are sorted so that each node boots once and each set-up is made once."""

import os

import pytest

from tests.node.rig import Lab


def pytest_collection_modifyitems(config, items):
    chosen = set(filter(None, config.getoption("--node").split(",")))
    on_node = [item for item in items if "rig" in item.fixturenames]
    if on_node and not chosen and os.environ.get("CI"):
        raise pytest.UsageError("CI must run the real-node tests: pass --node")
    for item in on_node:
        if not chosen:
            item.add_marker(pytest.mark.skip(reason="needs the real node: hack/test --node"))
    others = [item for item in on_node if chosen and item.callspec.params["rig"].node not in chosen]
    config.hook.pytest_deselected(items=others)
    wanted = sorted((item for item in on_node if item not in others), key=lambda item: item.callspec.params["rig"])
    items[:] = [item for item in items if item not in on_node] + wanted


@pytest.fixture(scope="session")
def lab():
    lab = Lab()
    yield lab
    lab.close()


@pytest.fixture
def rig(lab, request):
    rig = lab.rig(request.param)
    failures = request.session.testsfailed
    yield rig
    if request.session.testsfailed > failures or rig.spoiled:
        print(rig.node.journal(60))
        lab.forget()
    else:
        rig.clean()
