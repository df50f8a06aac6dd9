"""Numbers with units, as people write them. The native module has the one table of units."""

from __future__ import annotations

import math
import re
from typing import Literal, NamedTuple

from marey._native import Error, unit_factor

# What a value measures, which decides the units that it may have.
Kind = Literal["text", "flag", "whole", "ratio", "time", "long_time", "size", "link_rate", "memory_rate", "flops"]

_NUMBER_AND_UNIT = re.compile(r"\s*([0-9]+\.?[0-9]*(?:e[-+]?[0-9]+)?|\.[0-9]+)\s*(\S*)\s*", re.IGNORECASE)


class Written(NamedTuple):
    """A quantity such as `25MiB`, split but not yet understood."""

    amount: float
    unit: str

    def in_base_units(self, kind: Kind) -> float | None:
        """Bytes, seconds or bytes a second. None if the unit is not one of this kind."""
        factor = unit_factor(kind, self.unit)
        return None if factor is None else self.amount * factor


def split_quantity(text: str) -> Written | None:
    # The native module takes only valid Unicode.
    match = _NUMBER_AND_UNIT.fullmatch(text.encode(errors="replace").decode())
    return None if match is None else Written(float(match[1]), match[2])


def parse_file_size(text: str) -> int:
    """Bytes. As with other tools for files, the `B` may be left out: `500M`, `2Gi`, `1000`."""
    has_whole_unit = text.rstrip().lower().endswith(("b", "byte", "bytes"))
    written = split_quantity(text if has_whole_unit else f"{text.rstrip()}B")
    size = None if written is None else written.in_base_units("size")
    if size is None or math.isinf(size):
        raise Error(f"{text!r} is not a size; write it like 500MB or 2GiB")
    return int(size)
