"""The table of cases, and steady load near each threshold. Both need no node and no daemon."""

import json
import random
from itertools import pairwise

import msgspec
import pytest
from msgspec.structs import replace

from runtimehook.advice import history as histories
from runtimehook.advice.evidence import Evidence, Given
from runtimehook.advice.symptoms import judge
from runtimehook.model.advice import Bounds, Counters, CpuCounters
from tests.support import PROJECT

CASES = json.loads((PROJECT / "tests/samples/advice.json").read_text())


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_each_case_gets_its_right_answer(case):
    """`cure` must be in the best cure of the first symptom, and `never` in no part of any answer."""
    symptoms = judge(msgspec.convert(case["evidence"], Evidence))
    assert [one.cause for one in symptoms] == case["causes"]
    for first in symptoms[:1]:
        settings = ", ".join(f"{key}: {text}" for some in first.candidates[:1] for key, text in some.items())
        assert case["cure"] in f"{settings or first.otherwise}; {first.note}"
    assert [words for words in case.get("never", ()) if words in repr(symptoms)] == []


def throttled(share, use=0.4, periods=4, each=0.08):
    """One second of a container with a limit of 200m. `use` is of its quota in the counted periods."""
    return {"own": CpuCounters(use * periods * 0.02, periods, share * periods, share * periods * each)}


# One second of each load, where `near` is the factor by which it misses the threshold.
LOADS = {
    "least throttled periods": lambda near: throttled(0.2, periods=near * 20 / 240 / 0.2),
    "throttled percent": lambda near: throttled(0.05 * near),
    "lasting throttled percent": lambda near: throttled(0.5 * near),
    "near limit percent": lambda near: throttled(0.25, use=0.7 * near),
    "flat out percent": lambda near: throttled(0.8, use=min(0.9 * near, 1), periods=10),
    "room percent": lambda near: throttled(0.25) | {"idle": 0.3 * near},
    "a burst is enough": lambda near: throttled(0.25, each=0.048 * near) | {"idle": 0},
    "CPU wait": lambda near: {"cpu_wait": 0.1 * near},
    "use against the request": lambda near: {"cpu_wait": 0.5, "own": CpuCounters(0.2 * near)},
    "throttled or crowded": lambda near: throttled(0.5) | {"cpu_wait": 0.16 + 0.2 * near},
    "memory wait": lambda near: {"memory_wait": 0.1 * near},
    "memory wait with refaults": lambda near: {"memory_wait": 0.01 * near, "refaulted": 2**20},
    "refaults": lambda near: {"memory_wait": 0.05, "refaulted": 512 * 1024 * near},
    "disk wait": lambda near: {"io_wait": 0.1 * near, "io_operations": 50},
    "disk operations": lambda near: {"io_wait": 0.5, "io_operations": 0.05 * near},
}


def an_hour_of(load, near, chance):
    """Yields the answer of each minute, once the window is full. Each minute's load is off by up to a tenth."""
    given = Given(limit=0.2, request=0.2)
    history = replace(histories.began(None, given, "run", Counters(0), None), bounds=Bounds(quota=0.2))
    standing = frozenset()
    for minute in range(64):
        rates = load(near * chance.uniform(0.9, 1.1))
        node = Evidence(Counters(0), node_cpus=8, idle=rates.pop("idle", 0.8), standing=standing)
        history = histories.sampled(history, sum([Counters(1, **rates)] * 60, history.last))
        symptoms = judge(histories.evidence(history, minute * 60, node))
        answer = [(one.cause, *(key for some in one.candidates for key in some)) for one in symptoms]
        standing = frozenset(word for one in answer for word in one)
        yield answer


@pytest.mark.parametrize("load", LOADS.values(), ids=LOADS)
def test_in_an_hour_of_steady_load_near_a_threshold_no_verdict_changes_more_than_once(load):
    chance = random.Random(1)
    for near in (0.9, 0.95, 0.98, 1, 1.02, 1.05, 1.1):
        answers = list(an_hour_of(load, near, chance))[4:]
        assert sum(before != after for before, after in pairwise(answers)) <= 1, (near, answers)
    below, above = (list(an_hour_of(load, near, chance))[-1] for near in (0.6, 1.6))
    assert below != above, "this load must cross a threshold"
