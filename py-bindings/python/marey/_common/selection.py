"""The ranks, steps and attempt that a user asks for."""

from __future__ import annotations

import re
from collections.abc import Iterable
from numbers import Integral
from typing import NamedTuple

from marey._native import Error

Ranks = int | Iterable[int] | None
Steps = str | range | tuple[int, int] | None

_LAST_STEP = 2**63 - 1


class StepRange(NamedTuple):
    first: int
    # The first step that is left out. None if the range is open.
    end: int | None


class Selection(NamedTuple):
    """Ranks and steps as the native module takes them. None selects all."""

    ranks: list[int] | None
    # The first step and the end.
    steps: tuple[int, int] | None


def select(ranks: Ranks, steps: Steps) -> Selection:
    return Selection(checked_ranks(ranks), checked_steps(steps))


def parse_steps(steps: object) -> StepRange:
    """From `A:B`, a range or a pair."""
    text = steps
    if isinstance(steps, range) and steps.step == 1:
        text = f"{steps.start}:{steps.stop}"
    elif isinstance(steps, tuple | list) and len(steps) == 2:
        text = f"{steps[0]}:{steps[1]}"
    match = re.fullmatch(r"\s*([0-9]{0,18})\s*:\s*([0-9]{0,18})\s*", text) if isinstance(text, str) else None
    if match:
        first = int(match[1] or 0)
        end = int(match[2]) if match[2] else None
        if end is None or first < end:
            return StepRange(first, end)
    raise Error(f"steps is {steps!r}; give A:B with A below B, such as 10:20 for steps 10 to 19")


def checked_steps(steps: Steps) -> tuple[int, int] | None:
    if steps is None:
        return None
    first, end = parse_steps(steps)
    return first, _LAST_STEP if end is None else end


def parse_ranks(text: str | None) -> list[int] | None:
    """From a list such as `0,4-7`."""
    if text is None:
        return None
    ranks: set[int] = set()
    for item in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,6})(?:-([0-9]{1,6}))?\s*", item)
        listed = range(0) if match is None else range(int(match[1]), int(match[2] or match[1]) + 1)
        if not listed:
            raise Error(f"{text!r} is no list of ranks; write it like 0,4-7")
        ranks.update(listed)
    return sorted(ranks)


def checked_ranks(ranks: Ranks) -> list[int] | None:
    if ranks is None:
        return None
    listed = list(ranks) if isinstance(ranks, Iterable) else [ranks]
    for rank in listed:
        if not isinstance(rank, Integral) or not 0 <= rank < 2**31:
            raise Error(f"there is no rank {rank!r}; ranks are whole numbers from 0")
    return listed


def check_attempt(attempt: int | None) -> None:
    """Checks only the number. Which attempt is read when none is named is decided in the format crate."""
    if attempt is not None and (not isinstance(attempt, Integral) or not 0 <= attempt < 2**31):
        raise Error(f"there is no attempt {attempt}; attempts count from 0")
