"""The update machine."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtimehook.model.cpuset import CpuSet
from runtimehook.model.workload.resources import Resources
from runtimehook.plan.phases import Phase, Progress, Step, advance
from tests.support import PROJECT

OLD, NEWER = Resources(cpu_shares=1024), Resources(cpu_shares=2048)


def after(*steps, start=Progress()):  # noqa: B008 - it is frozen
    for step in steps:
        step, carried = step if isinstance(step, tuple) else (step, {})
        start = advance(start, step, **carried) or start
    return start


def resize(before):
    return Step.RESIZE_BEGAN, {"before_update": before}


@pytest.mark.parametrize(
    "steps",
    [
        (Step.START_BEGAN, Step.START_ENDED),
        (resize(OLD), (Step.RESIZE_OFFERED, {"offered_cpus": CpuSet.parse("2")}), Step.RESIZE_ENDED),
        (resize(OLD), Step.OUTCOME_LOST, Step.DESCRIBED),
    ],
)
def test_each_call_ends_where_it_began(steps):
    assert after(*steps[:-1]) != Progress() == after(*steps)


def test_a_resize_whose_outcome_is_lost_stays_pending_until_the_runtime_describes_the_container():
    lost = after(resize(OLD), Step.OUTCOME_LOST)
    assert lost.before_update == OLD
    assert lost.free is False
    assert advance(lost, Step.RESIZE_ENDED) is None


def test_two_resizes_at_once_go_back_to_the_first_values_and_believe_no_event():
    both = after(resize(OLD), resize(NEWER), Step.RESIZE_ENDED)
    assert (both.phase, both.before_update, both.unsure) == (Phase.IDLE, OLD, True)


@given(st.lists(st.sampled_from([*Step, resize(OLD)])))
def test_from_any_state_a_timeout_and_a_description_free_the_container(steps):
    end = after(*steps, Step.OUTCOME_LOST, Step.DESCRIBED, start=Progress(Phase.CREATING))
    assert (end.free, end.before_update) == (True, None)


@pytest.mark.parametrize("step", Step)
def test_the_manual_has_the_same_table(step):
    manual = (PROJECT / "docs/dev/architecture.md").read_text()
    sources = "any" if len(step.sources) == len(Phase) else ", ".join(step.sources)
    assert f"| `{step.name.lower()}` | {sources} | {step.target or 'same'} |" in manual
