"""The update machine."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtimehook.model.cpuset import CpuSet
from runtimehook.model.workload import Resources
from runtimehook.plan._updates import TRANSITIONS, Phase, Progress, Step, advance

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
        (Step.MOVE_BEGAN, Step.MOVE_APPLIED),
        (Step.FILE_WRITTEN, Step.WRITE_BEGAN, Step.WRITE_ECHOED, Step.ECHO_ENDED, Step.WRITE_APPLIED),
        (resize(OLD), Step.OUTCOME_LOST, Step.DESCRIBED),
    ],
)
def test_each_call_ends_where_it_began(steps):
    assert after(*steps[:-1]) != Progress() == after(*steps)


@pytest.mark.parametrize("steps", [(Step.WRITE_BEGAN, Step.WRITE_FAILED), (Step.MOVE_BEGAN, Step.MOVE_FAILED)])
def test_an_update_that_fails_must_be_sent_again(steps):
    assert after(*steps) == Progress(stale=True)


def test_a_resize_whose_outcome_is_lost_stays_pending_until_the_runtime_describes_the_container():
    lost = after(resize(OLD), Step.OUTCOME_LOST)
    assert (lost.before_update, lost.free, advance(lost, Step.RESIZE_ENDED)) == (OLD, False, None)


def test_two_resizes_at_once_go_back_to_the_first_values_and_believe_no_event():
    both = after(resize(OLD), resize(NEWER), Step.RESIZE_ENDED)
    assert (both.phase, both.before_update, both.unsure) == (Phase.IDLE, OLD, True)


def test_a_resize_takes_over_from_a_move():
    assert after(Step.MOVE_BEGAN, resize(OLD), Step.MOVE_APPLIED) == Progress(
        Phase.RESIZING, stale=True, before_update=OLD
    )


def test_cpus_are_arriving_only_while_an_update_is_under_way():
    writing = after((Step.WRITE_BEGAN, {"own_cpus": CpuSet.parse("4-5")}))
    assert (str(writing.arriving), str(after(Step.WRITE_APPLIED, start=writing).arriving)) == ("4-5", "")


@given(st.lists(st.sampled_from([*Step, resize(OLD)])))
def test_from_any_state_a_timeout_and_a_description_free_the_container(steps):
    end = after(*steps, Step.OUTCOME_LOST, Step.DESCRIBED, start=Progress(Phase.CREATING))
    assert (end.free, end.before_update) == (True, None)


@pytest.mark.parametrize("step", Step)
def test_the_manual_has_the_same_table(step):
    manual, transition = (Path(__file__).parents[2] / "docs/architecture.md").read_text(), TRANSITIONS[step]
    sources = "any" if len(transition.sources) == len(Phase) else ", ".join(transition.sources)
    assert f"| `{step}` | {sources} | {transition.target or 'same'} |" in manual
