"""The messages of HeldUp and Applied are stored formats: they open, keep their size, and let no text forge a field."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from runtimehook.advice.condition import UnknownFormat, condition_for, findings_in
from runtimehook.model.cluster import LONGEST_HELD_UP, Condition
from runtimehook.model.details import LONGEST_DETAILS, Asked, SettingRow, read_details, split_message, write_details
from runtimehook.model.errors import printable
from runtimehook.model.settings import Setting
from tests.support import PROJECT
from tests.support.standins.fleet import bursts

SAMPLES = PROJECT / "tests/samples/conditions-v1"
HELD_UP, APPLIED = ((SAMPLES / name).read_text().strip() for name in ("held-up.txt", "applied.txt"))
PIECES = [*HELD_UP.split("\n"), *APPLIED.split("\n"), "\n", "\r", "\x85", "\u2028", '"', "\\", '". ', "é", '", from "']
TEXTS = st.lists(st.sampled_from(PIECES), max_size=4).map(lambda parts: "".join(parts)[:190])


def read(message):
    return findings_in("shop", "web", Condition(True, "", message))


def test_the_sample_of_held_up_opens_and_is_what_this_release_writes():
    slow, cache = read(HELD_UP)
    assert (slow.container, slow.cause, slow.severity, slow.until) == ("main", "slow-start", 0.125, None)
    assert (slow.settings, slow.annotations) == ({"startupCpuQuota": "2", "startupDuration": "60s"}, {})
    assert cache.annotations == {"memory-min.runtimehook.io/cache": "100%"}
    assert (cache.until, cache.settings_changed, cache.cure) == ("2026-03-01T09:00:00Z", True, "memoryMin: 100%")
    assert condition_for([cache, slow]) == Condition(True, "SlowStart", HELD_UP)
    assert (condition_for([cache]).status, condition_for([cache]).reason) == (False, "Ended")


def test_the_sample_with_culprits_opens_and_is_what_this_release_writes():
    message = (SAMPLES / "held-up-culprits.txt").read_text().strip()
    main, log = read(message)
    named = [(one.kind, one.name, bool(one.uid)) for one in main.culprits]
    assert named == [("pod", "", True), ("unit", "backup.service", False), ("steal time", "", False)]
    assert (log.culprits[0].name, main.before[:16], log.after[:17]) == (
        "shop/export",
        "it was throttled",
        "it waited for I/O",
    )
    assert condition_for([log, main]).message == message


def test_a_later_release_can_add_lines_causes_and_settings_but_not_change_the_format_unseen():
    later = HELD_UP.replace("slow-start", "oom-kill").replace("startupDuration to", "ioWeight to")
    first, second = read(later.replace("\nCure", "\nIts likely culprit is the unit backup.service.\nCure"))
    assert (first.cause, first.settings, first.cure) == ("oom-kill", {}, read(HELD_UP)[0].cure)
    assert second == read(HELD_UP)[1]
    with pytest.raises(UnknownFormat):
        read(HELD_UP.replace("format 1", "format 2"))


@given(TEXTS, TEXTS)
def test_no_text_forges_a_field_of_held_up(evidence, cure):
    finding = bursts("web", evidence=evidence, cure=cure, settings={})
    assert read(condition_for([finding]).message) == [
        replace(finding, evidence=printable(evidence), cure=printable(cure))
    ]


def test_held_up_keeps_the_worst_containers_that_fit():
    findings = [bursts("web", n / 100, container=f"c{n}", evidence="é" * 5000, cure="\n" * 5000) for n in range(100)]
    message = condition_for(findings).message
    assert len(message.encode()) <= LONGEST_HELD_UP
    assert [one.container for one in read(message)] == ["c99", "c98", "c97", "c96"]
    assert "no room here for the pod's other containers" in message


def test_the_sample_of_applied_opens_and_is_what_this_release_writes():
    details = split_message(APPLIED)[1]
    (main, proxy), ids = read_details(details)
    assert main.settings[Setting.CPUSET] == SettingRow("ok", "exclusive", "2-3", "rule db", "", True)
    assert main.settings[Setting.CPU_QUOTA].reason == "it is above the container's CPU limit of 2000m"
    assert (proxy.notes, ids) == (["rule mesh ignores it"], {"main": "3f2a1b4c5d6e"})
    assert write_details([main, proxy], ids) == details


@given(TEXTS, TEXTS, TEXTS)
def test_no_text_forges_a_field_of_applied(asked, source, reason):
    containers = [Asked("main", {Setting.CPUSET: SettingRow("refused", asked, None, source, reason, False)}, [reason])]
    assert read_details(write_details(containers, {"main": "abc"})) == (containers, {"main": "abc"})


@pytest.mark.parametrize("count", [10, 500])
def test_applied_keeps_its_size_and_gives_up_settings_before_ids(count):
    rows = dict.fromkeys(list(Setting)[:3], SettingRow("ok", "x" * 900, "1", "rule r", "", False))
    ids = {f"c{n}": f"{n:012}" for n in range(count)}
    details = write_details([Asked(name, rows, []) for name in ids], ids)
    containers, kept = read_details(details)
    assert len(details.encode()) <= LONGEST_DETAILS
    assert len(kept) >= min(count, 30)
    assert "no room" in containers[-1].notes[0]
