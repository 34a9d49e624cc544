"""Kubernetes quantities, percentages and durations."""

import math
import re
from decimal import ROUND_CEILING, Context
from fractions import Fraction

from msgspec import Struct

from runtimehook.model.errors import InvalidValue, quote

UNLIMITED = 2**63 - 1  # compares above every real limit; becomes -1 or "max" at the edges
_MAX_BYTES = 2**60
_MAX_MILLICORES = 8192 * 1000

_NUMBER = r"\+?([0-9]{1,24}(?:\.[0-9]{0,24})?|\.[0-9]{1,12})"
_QUANTITY = re.compile(_NUMBER + r"(?:[eE]([+-]?[0-9]{1,2})|\s*([a-zA-Z]{0,3}))")
# The API server stores any number of digits and any exponent, such as 100e198.
_API_QUANTITY = re.compile(r"(\+?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+))(?:([eE][+-]?[0-9]{1,12})|\s*([a-zA-Z]{0,3}))")
_PERCENT = re.compile(_NUMBER + r"\s*%")
_DURATION = re.compile(_NUMBER + r"\s*(us|µs|ms|s)")
_BINARY = {prefix + "i": 1024**power for power, prefix in enumerate("KMGTPE", 1)}
_SUFFIXES: dict[str, Fraction | int] = {
    "": 1,
    **{prefix: Fraction(1, 1000**power) for power, prefix in enumerate("mun", 1)},
    **{prefix: 1000**power for power, prefix in enumerate("kMGTPE", 1)},
    **_BINARY,
}


class Percent(Struct, frozen=True):
    value: Fraction

    def of(self, whole: int) -> int:
        return whole * self.value.numerator // (100 * self.value.denominator)


Amount = int | Percent


def amount_of(amount: Amount, whole: int) -> int:
    return amount.of(whole) if isinstance(amount, Percent) else amount


def _quantity(text: str, example: str) -> Fraction:
    match = _QUANTITY.fullmatch(text.strip())
    if not match or (match[3] and match[3] not in _SUFFIXES):
        raise InvalidValue(f"{quote(text)} is not a quantity such as {example}")
    return Fraction(match[1]) * (Fraction(10) ** int(match[2]) if match[2] else _SUFFIXES[match[3]])


def parse_millicores(text: str) -> int:
    millicores = math.ceil(_quantity(text, "1500m or 2") * 1000)
    if millicores > _MAX_MILLICORES:
        raise InvalidValue(f"{quote(text)} is more CPUs than any machine has; millicores end in a small m, as in 1500m")
    return millicores


def parse_bytes(text: str) -> int:
    size = _quantity(text, "512Mi or 2Gi")
    if text.strip().endswith("m"):
        raise InvalidValue(f"{quote(text)} means thousandths of a byte; write {text.strip()[:-1].strip()}Mi")
    if size > _MAX_BYTES:
        raise InvalidValue(f"{quote(text)} is more memory than any machine has")
    return math.ceil(size)


def parse_percent(text: str, least: int = 0, most: int = 100) -> Percent:
    match = _PERCENT.fullmatch(text.strip())
    if not match or not least <= Fraction(match[1]) <= most:
        raise InvalidValue(f"{quote(text)} is not a percentage from {least}% to {most}%")
    return Percent(Fraction(match[1]))


def parse_memory(text: str) -> Amount:
    return parse_percent(text) if "%" in text else parse_bytes(text)


def parse_microseconds(text: str) -> int:
    match = _DURATION.fullmatch(text.strip())
    if not match:
        raise InvalidValue(f"{quote(text)} is not a duration such as 10ms")
    return int(Fraction(match[1]) * {"s": 1_000_000, "ms": 1000}.get(match[2], 1))


def show_bytes(size: int) -> str:
    if size >= UNLIMITED:
        return "max"
    for suffix, unit in reversed(_BINARY.items()):
        if size >= unit and (size % unit == 0 or unit <= 1024**2):
            return f"{size / unit:.1f}".removesuffix(".0") + suffix
    return str(size)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def parse_api_quantity(text: str, scale: int = 1) -> int:
    """A quantity that a program wrote, times `scale`, rounded up as Kubernetes does. Nothing is below 0."""
    if text.startswith("-"):
        return 0
    match = _API_QUANTITY.fullmatch(text.strip())
    if not match or (match[3] or "") not in _SUFFIXES:
        raise InvalidValue(f"{quote(text)} is not a quantity such as 512Mi")
    # The bounds keep the arithmetic quick. They lie far beyond the smallest result and the largest.
    bounded = Context(prec=60, rounding=ROUND_CEILING, Emin=-40, Emax=40, traps=[])
    number = bounded.create_decimal(match[1] + (match[2] or ""))
    unit = _SUFFIXES[match[3] or ""] * scale
    return min(math.ceil(Fraction(number) * unit), UNLIMITED) if number.is_finite() else UNLIMITED
