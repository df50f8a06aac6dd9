"""Quantities as people write them."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Iterable
from numbers import Real
from typing import TypeVar

from marey._native import Error, unit_factor
from marey._plan.tables import Kind

T = TypeVar("T")
Quantity = float | str

_NUMBER_AND_UNIT = re.compile(r"\s*([0-9]+\.?[0-9]*(?:e[-+]?[0-9]+)?|\.[0-9]+)\s*(\S*)\s*", re.IGNORECASE)
_MOST_LISTED = 100_000


def whole(name: str, value: object) -> int:
    if isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,18}\s*", value):
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, Real) or not _as_float(value) >= 1 or _as_float(value) % 1 > 0:
        raise Error(f"{name} is {value!r}; it must be a whole number, at least 1")
    if _as_float(value) > 2**53:
        raise Error(f"{name} is {_as_float(value):g}, which is out of range")
    return int(float(value))


def number(name: str, value: object) -> float:
    return _quantity(name, value, "ratio", "1.5", 1e-9)


def size_bytes(name: str, value: object) -> int:
    return round(_quantity(name, value, "size", "25MiB or 80GB", 1))


def bytes_per_second(name: str, value: object) -> float:
    return _quantity(name, value, "link_rate", "100Gbit or 25GB/s", 1)


def nanoseconds(name: str, value: object) -> int:
    """A plain number is seconds."""
    return round(1e9 * _quantity(name, value, "time", "5us or 90s", 0, 1e9))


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


def _quantity(name: str, value: object, kind: Kind, example: str, least: float, most: float = 1e18) -> float:
    found = None
    if isinstance(value, Real) and not isinstance(value, bool):
        found = value = _as_float(value)
    elif isinstance(value, str) and (match := _NUMBER_AND_UNIT.fullmatch(value.encode(errors="replace").decode())):
        amount, unit = float(match[1]), match[2]
        needs_no_unit = amount == 0 or (kind == "ratio" and not unit)
        factor = 1.0 if needs_no_unit else unit_factor(kind, unit)
        found = None if factor is None else amount * factor
    if found is None:
        wanted = "a number" if kind == "ratio" else "a number with a unit"
        raise Error(f"{name} is {value!r}; give {wanted}, such as {example}")
    if not least <= found <= most:
        raise Error(f"{name} is {value!r}, which is out of range; give something like {example}")
    return found


def _as_float(value: Real) -> float:
    try:
        return float(value)
    except OverflowError:
        return math.inf
