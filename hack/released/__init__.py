"""Lists the names that users depend on, and checks the product against the listing of the released ones."""

from pathlib import Path

from released import interfaces, python

LISTING = Path(__file__).with_name("listing.txt")


def listed() -> set[str]:
    return set(LISTING.read_text().splitlines())


def current() -> set[str]:
    """The lines that the importable `runtimehook` would give if it were released now."""
    return {*python.lines(), *interfaces.lines()}


def broken(lines: set[str]) -> list[str]:
    """The lines that no longer hold. A name that is new, and so is not listed, is no fault."""
    offered = set(interfaces.lines())
    faults = (
        (line, python.fault(line) if line.startswith("python ") else "" if line in offered else "it is gone")
        for line in sorted(lines)
    )
    return [f"{line}: {why}" for line, why in faults if why]
