"""Writes and reads the pod condition runtimehook.io/HeldUp.

Its message is a stored format. Each line is a sentence that begins with fixed words, and has free text only at its
end. That text cannot hold a line break, so it cannot pass for another field. A reader skips the lines that it does not
know, and takes a cause that it does not know as a word like any other.
"""

import re
from collections.abc import Iterable

from msgspec.structs import replace

from runtimehook.model.advice import Culprit, Finding, Problem
from runtimehook.model.cluster import LONGEST_HELD_UP, Condition
from runtimehook.model.errors import printable
from runtimehook.model.settings import SETTINGS, Setting
from runtimehook.model.workload.annotations import container_annotations

ENDED = "Ended"
_VERSION = "This report is in format 1."
_CUT = "There is no room here for the pod's other containers."
_LONGEST_TEXT = 400  # bytes
_TIME = r"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ)"
_HEAD = re.compile(
    rf"Container (\S+) (?:has been|was) held up for (\d{{1,3}}(?:\.\d)?)% of the time, (?:since|from) {_TIME}"
    rf"(?: until {_TIME}(, when its settings changed)?)?\. The cause (?:is|was) ([a-z-]+)\."
)
_FIELD = re.compile(r"(Evidence|Cure|Before|After)(?: its settings changed)?: (.*)\.")
_CULPRIT = re.compile(r"A likely culprit is (?:the (pod|host unit) (?:with UID (\S+)|(\S+))|steal time), which (.*)\.")
_SETTINGS = re.compile(r"A rule( or an annotation)? can set (\w+ to [\w%.]+(?: and \w+ to [\w%.]+)*)\.")


class UnknownFormat(Exception):
    """The message is not in a format that this release reads."""


def reason_for(cause: str) -> str:
    """A condition's reason is in CamelCase, so slow-start is SlowStart."""
    return cause.title().replace("-", "")


def condition_for(findings: Iterable[Finding]) -> Condition | None:
    """Writes the findings that fit: first those that go on, from the worst, and then the others, from the latest."""
    ranked = sorted(findings, key=lambda one: (one.rank(False), one.container, one.cause))
    ranked.sort(key=lambda one: one.until or "now", reverse=True)
    if not ranked:
        return None
    parts, room = [], LONGEST_HELD_UP - len(_VERSION) - len(_CUT) - 1
    for one in ranked:
        text = _paragraph(one)
        room -= len(text.encode()) + 1
        parts.append(text if room >= 0 else _CUT)
        if room < 0:
            break
    reason = ENDED if ranked[0].until else reason_for(ranked[0].cause)
    suffers = ranked[0].until is None and ranked[0].cause != Problem.IDLE_GRANT  # That is waste, and holds nobody up.
    return Condition(suffers, reason, "\n".join((*parts, _VERSION)))


def findings_in(namespace: str, pod: str, condition: Condition | None) -> list[Finding]:
    """Reads a pod's condition. Raises UnknownFormat."""
    if condition is None:
        return []
    lines, findings = condition.message.split("\n"), []
    for line in lines if _VERSION in lines else ():
        if found := _HEAD.fullmatch(line):
            name, percent, since, until, changed, cause = found.groups()
            severity = round(float(percent) / 100, 3)
            head = Finding(namespace, pod, name, cause, severity, "", "")
            findings.append(replace(head, since=since, until=until, settings_changed=bool(changed)))
        elif findings and (found := _FIELD.fullmatch(line)):
            findings[-1] = replace(findings[-1], **{found[1].lower(): found[2]})
        elif findings and (found := _CULPRIT.fullmatch(line)):
            kind = (found[1] or "steal time").removeprefix("host ")
            culprit = Culprit(kind, found[4], found[3] or "", found[2] or "")
            findings[-1] = replace(findings[-1], culprits=(*findings[-1].culprits, culprit))
        elif findings and (found := _SETTINGS.fullmatch(line)):
            findings[-1] = _with_settings(findings[-1], found[2], by_annotation=bool(found[1]))
    if not findings:
        raise UnknownFormat
    return findings


def _with_settings(finding: Finding, words: str, by_annotation: bool) -> Finding:
    """A cure with a setting of a later release gets no rule, because the other settings alone may not help."""
    pairs = [one.partition(" to ")[::2] for one in words.split(" and ")]
    if not all(key in SETTINGS for key, _ in pairs):
        return finding
    settings = {Setting(key): text for key, text in pairs}
    annotations = container_annotations(finding.container, settings) if by_annotation else {}
    return replace(finding, settings=settings, annotations=annotations)


def _paragraph(one: Finding) -> str:
    name, share = _word(one.container), f"{round(one.severity * 100, 1):g}% of the time"
    if one.until:
        when = f"from {one.since} until {one.until}{', when its settings changed' * one.settings_changed}"
        head = f"Container {name} was held up for {share}, {when}. The cause was {one.cause}."
    else:
        head = f"Container {name} has been held up for {share}, since {one.since}. The cause is {one.cause}."
    lines = [head, f"Evidence: {_text(one.evidence)}.", f"Cure: {_text(one.cure)}."]
    lines += [f"A likely culprit is {_shown(culprit, one.namespace)}." for culprit in one.culprits]
    sides = ("Before", one.before), ("After", one.after)
    lines += [f"{side} its settings changed: {_text(text)}." for side, text in sides if text]
    if one.settings:
        words = " and ".join(f"{key} to {_text(text)}" for key, text in one.settings.items())
        lines.append(f"A rule{' or an annotation' * bool(one.annotations)} can set {words}.")
    return "\n".join(lines)


def _shown(culprit: Culprit, namespace: str) -> Culprit:
    """Whoever reads the victim's pod may have no right to know the names of other namespaces' pods."""
    is_foreign = culprit.kind == "pod" and not culprit.name.startswith(f"{namespace}/")
    return Culprit(culprit.kind, _text(culprit.evidence), "" if is_foreign else _word(culprit.name), _word(culprit.uid))


def _word(text: str) -> str:
    return re.sub(r"\s", "?", _text(text))


def _text(text: str) -> str:
    return printable(text).encode()[:_LONGEST_TEXT].decode(errors="ignore")
