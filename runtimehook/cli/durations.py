"""Callbacks for the options that take a duration."""

import re

import click

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def seconds_or_number(context: click.Context, option: click.Parameter, text: str | None) -> int | None:
    """Also takes a bare number of seconds, as the other commands' --timeout does."""
    return seconds(context, option, f"{text}s" if text and text.isdigit() else text)


def seconds(_context: click.Context, _option: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    if not re.fullmatch(r"([0-9]{1,9}[smhd])+", text):
        raise click.BadParameter(f"{text[:64]!r} is not a duration such as 90m, 24h or 7d")
    return sum(int(count) * _UNITS[unit] for count, unit in re.findall(r"(\d+)(\w)", text))
