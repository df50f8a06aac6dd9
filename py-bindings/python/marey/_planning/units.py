"""Quantities as people write them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from numbers import Real
from typing import TypeVar

from marey._native import Error

T = TypeVar("T")
Quantity = float | str

_NUMBER_AND_UNIT = re.compile(r"\s*([0-9]+\.?[0-9]*(?:e[-+]?[0-9]+)?|\.[0-9]+)\s*(\S*)\s*", re.IGNORECASE)
_DATA_UNIT = re.compile(r"([kKmMgGtT]?)(i?)((?i:bits?|bytes?)|b|B)((?i:/s|ps))?")
_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0}


def whole(name: str, value: object) -> int:
    if isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,18}\s*", value):
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < 2**62 or float(value) % 1:
        raise Error(f"{name} is {value!r}; it must be a whole number, at least 1")
    return int(float(value))


def number(name: str, value: object) -> float:
    return _quantity(name, value, {"": 1.0, "x": 1.0}.get, "1.5", 1e-9)


def size_bytes(name: str, value: object) -> int:
    return round(_quantity(name, value, _bytes_in_size, "25MiB or 80GB", 1))


def bytes_per_second(name: str, value: object) -> float:
    return _quantity(name, value, _bytes_in_rate, "100Gbit or 25GB/s", 1)


def nanoseconds(name: str, value: object) -> int:
    """A plain number is seconds."""
    return round(1e9 * _quantity(name, value, lambda unit: _SECONDS.get(unit.lower()), "5us or 90s", 0, 1e9))


def several(name: str, values: object, read: Callable[[str, object], T]) -> list[T]:
    """One value, a list of them, or text with commas between them. None is an empty list."""
    if values is None:
        return []
    if isinstance(values, str):
        values = values.split(",")
    listed = list(values) if isinstance(values, Iterable) else [values]
    if not listed:
        raise Error(f"{name} is an empty list; give a value, or None")
    return [read(name, value) for value in listed]


def _quantity(
    name: str, value: object, unit_of: Callable[[str], float | None], example: str, least: float, most: float = 1e18
) -> float:
    found = None
    if isinstance(value, Real) and not isinstance(value, bool):
        found = float(value)
    elif isinstance(value, str) and (match := _NUMBER_AND_UNIT.fullmatch(value)):
        unit = unit_of(match[2]) if float(match[1]) else 1
        found = None if unit is None else float(match[1]) * unit
    if found is None:
        raise Error(f"{name} is {value!r}; give a number{' with a unit' * (unit_of('') is None)}, such as {example}")
    if not least <= found <= most:
        raise Error(f"{name} is {value!r}, which is out of range; give something like {example}")
    return found


def _prefix(match: re.Match[str]) -> float:
    return (1024.0 if match[2] else 1000.0) ** " kmgt".index(match[1].lower() or " ")


def _bytes_in_size(unit: str) -> float | None:
    match = _DATA_UNIT.fullmatch(unit.lower())
    return None if match is None or match[4] or match[3].startswith("bit") else _prefix(match)


def _bytes_in_rate(unit: str) -> float | None:
    if (match := _DATA_UNIT.fullmatch(unit)) is None:
        return None
    if match[3] == "b" and match[1].islower() and match[4] != "ps":
        return None  # `gb/s` is written for both
    return _prefix(match) / (8 if match[3] == "b" or match[3].lower().startswith("bit") else 1)
