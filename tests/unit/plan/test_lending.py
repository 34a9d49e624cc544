"""The law of the elastic quota, on the benchmark's seeded traces and on any samples."""

import pytest
from benchmarks.loan_traces import RANDOM, STEADY, TRACES, Elastic, Koordinator, replay
from hypothesis import given
from hypothesis import strategies as st

from runtimehook.plan.cpus.lending import SAMPLE_SECONDS, Lending, Member, Step, decided, observed, pace

MEMBERS = {"a": Member(0.1, 0.5, 1.5), "b": Member(2, 2, 8), "c": Member(0, 1, 1)}
_SAMPLES = st.lists(st.tuples(st.floats(0, 1), st.floats(0, 9), st.integers(1, 15)), max_size=12)


@given(_SAMPLES)
def test_every_quota_stays_between_its_limit_and_its_ceiling_and_three_full_samples_end_every_loan(samples):
    state = Lending()
    for idle, use, count in (*samples, (0, 1, 3)):
        for _ in range(count):
            state = decided(*observed(state, idle), 16, MEMBERS, dict.fromkeys(MEMBERS, use))
            assert [key for key, one in MEMBERS.items() if not one.limit <= state.quota(key, one) <= one.ceiling] == []
    assert [state.quota(key, one) for key, one in MEMBERS.items()] == [one.limit for one in MEMBERS.values()]


@given(st.floats(0.1, 1), st.floats(0, 1))
def test_whenever_between_two_samples_the_node_fills_every_loan_is_back_within_a_second(idle_before, part):
    state = Lending(all_back=False)
    seconds, idle = part * pace(state, Step.NONE, idle_before) * SAMPLE_SECONDS, idle_before * (1 - part)
    while True:
        state, step = observed(state, idle)
        if (state := decided(state, step, 16, MEMBERS, dict.fromkeys(MEMBERS, 0))).all_back:
            break
        seconds, idle = seconds + pace(state, step, idle) * SAMPLE_SECONDS, 0
    assert seconds < 0.95


@pytest.mark.parametrize("name", STEADY)
def test_under_a_steady_load_no_quota_is_written_after_the_first_ten_seconds(name):
    assert [period for own in replay(STEADY[name], Elastic).writes for period in own if period > 100] == []


@pytest.mark.parametrize("name", RANDOM)
def test_beside_a_random_load_a_quota_is_written_at_most_six_times_in_any_minute(name):
    assert max(replay(RANDOM[name], Elastic, seed).most_writes_a_minute for seed in range(2)) <= 6


def test_it_loses_no_more_periods_than_koordinators_law_on_any_trace_and_at_most_half_in_all():
    lost = {name: [replay(trace, law).lost for law in (Elastic, Koordinator)] for name, trace in TRACES.items()}
    assert {name: pair for name, pair in lost.items() if pair[0] > pair[1]} == {}
    ours, theirs = map(sum, zip(*lost.values(), strict=True))
    assert ours <= theirs / 2
