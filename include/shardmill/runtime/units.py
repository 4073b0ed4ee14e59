"""Sizes, durations and counts as people write them."""

import re

from shardmill.errors import SpecError

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def parse_size(value: int | str) -> int:
    from pydantic import ByteSize, TypeAdapter, ValidationError  # late, so that `--help` need not wait for it

    try:
        return int(TypeAdapter(ByteSize).validate_python(_whole(value, r"\d+(\.\d+)? ?[A-Za-z]*")))
    except (ValidationError, ValueError):
        raise SpecError(f"expected a size such as 500MB, 1.5GB or 64MiB, found {value!r}") from None


def parse_duration(value: int | str) -> int:
    try:
        text = _whole(value, r"\d+|\d+(\.\d+)?[smhd]")
    except ValueError:
        raise SpecError(f"expected a duration such as 90s, 30m, 6h or 7d, found {value!r}") from None
    return int(text) if text.isdigit() else round(float(text[:-1]) * _SECONDS[text[-1]])


def _whole(value: object, pattern: str) -> str:
    if not re.fullmatch(pattern, str(value)):
        raise ValueError(value)
    return str(value)


def human_size(size: float) -> str:
    return _scaled(size, [" B", " kB", " MB", " GB", " TB", " PB"])


def human_count(count: float) -> str:
    return _scaled(count, ["", "K", "M", "B", "T"])


def human_duration(seconds: float) -> str:
    """Return a duration in its two largest units, such as "2d 3h"."""
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    if days:
        return f"{days}d {hour}h"
    if hours:
        return f"{hours}h {minute}m"
    return f"{minutes}m {second}s" if minutes else f"{second}s"


def _scaled(value: float, units: list[str]) -> str:
    while abs(value) >= 999.5 and len(units) > 1:
        value, units = value / 1000, units[1:]
    return f"{value:.3g}{units[0]}" if abs(value) < 999.5 else f"{value:,.0f}{units[0]}"


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 shard" or "1,200 shards"."""
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def list_some(names: list[str], most: int = 5, separator: str = ", ") -> str:
    """The first few of `names`, and how many more there are."""
    rest = len(names) - most
    return separator.join(names[:most]) + (f" and {rest:,} more" if rest > 0 else "")
