"""The planners' numbers, which users give as numbers or as text with a unit.

Each reader takes the argument's name, for messages, and its value.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any, NamedTuple, TypeVar

from marey._common.units import Kind, split_quantity
from marey._native import Error

T = TypeVar("T")
Quantity = float | str
Quantities = Quantity | Iterable[Quantity] | None
Counts = int | str | Iterable[int] | None

_MOST_LISTED = 100_000


class Setting(NamedTuple):
    """Something that an argument or a table's column may give."""

    # Its key in the request.
    key: str
    read: Callable[[str, object], Any]


def whole(name: str, value: object) -> int:
    if isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,18}\s*", value):
        value = int(value)
    amount = _as_float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if math.isnan(amount) or amount < 1 or amount % 1 > 0:
        raise Error(f"{name} is {value!r}; it must be a whole number, at least 1")
    if amount > 2**53:
        raise Error(f"{name} is {amount:g}, which is out of range")
    return int(amount)


def number(name: str, value: object) -> float:
    return _quantity(name, value, "ratio", example="1.5", least=1e-9)


def size_bytes(name: str, value: object) -> int:
    return round(_quantity(name, value, "size", example="25MiB or 80GB", least=1))


def bytes_per_second(name: str, value: object) -> float:
    return _quantity(name, value, "link_rate", example="100Gbit or 25GB/s", least=1)


def nanoseconds(name: str, value: object) -> int:
    """A plain number is seconds."""
    return round(1e9 * _quantity(name, value, "time", example="5us or 90s", least=0, most=1e9))


def optional(name: str, value: object, read: Callable[[str, object], T]) -> T | None:
    return None if value is None else read(name, value)


def several(name: str, values: object, read: Callable[[str, object], T]) -> list[T]:
    """One value, a list of them, or text with commas between them. None is an empty list."""
    if values is None:
        return []
    if isinstance(values, str):
        values = values.split(",")
    listed = list(itertools.islice(values, _MOST_LISTED + 1)) if isinstance(values, Iterable) else [values]
    if len(listed) > _MOST_LISTED:
        raise Error(f"{name} is over the limit of {_MOST_LISTED:,} values")
    if not listed:
        raise Error(f"{name} is an empty list; give a value, or None")
    return [read(name, value) for value in listed]


def _quantity(name: str, value: object, kind: Kind, *, example: str, least: float, most: float = 1e18) -> float:
    amount = None
    if isinstance(value, Real) and not isinstance(value, bool):
        # Messages show it as a float too, since Python refuses to print the largest integers.
        amount = value = _as_float(value)
    elif isinstance(value, str):
        amount = _parse(value, kind)
    if amount is None:
        wanted = "a number" if kind == "ratio" else "a number with a unit"
        raise Error(f"{name} is {value!r}; give {wanted}, such as {example}")
    if not least <= amount <= most:
        raise Error(f"{name} is {value!r}, which is out of range; give something like {example}")
    return amount


def _parse(text: str, kind: Kind) -> float | None:
    written = split_quantity(text)
    if written is None:
        return None
    needs_no_unit = written.amount == 0 or (kind == "ratio" and not written.unit)
    return written.amount if needs_no_unit else written.in_base_units(kind)


def _as_float(value: Real) -> float:
    try:
        return float(value)
    except OverflowError:
        return math.inf
