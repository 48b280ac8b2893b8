"""Amounts of memory, as people write and read them."""

import re
from typing import NamedTuple

_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgtpe", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024), ("", 1024))
}
_AMOUNT = re.compile(r"(\d{1,20}(?:\.\d*)?|\.\d+)\s*(%|[a-z]*)")


class Share(NamedTuple):
    """A fraction of a device's memory, such as "50%"."""

    fraction: float


def parse_size(text: str) -> int | Share | None:
    """Read "512", "1.5 GiB", "200MB" or "50%"; None for anything else."""
    match = _AMOUNT.fullmatch(text.strip().lower())
    if match is None:
        return None
    number, unit = float(match[1]), match[2]
    if unit == "%":
        return Share(number / 100) if number <= 100 else None
    return int(number * _UNITS[unit]) if unit in _UNITS else None


def format_size(nbytes: int) -> str:
    for power, unit in ((50, "PiB"), (40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if nbytes >> power:
            return f"{nbytes / 2**power:,.1f} {unit}"
    return f"{nbytes} bytes"


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple
