"""The changes that `what_if` is asked about, checked."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Real
from typing import NamedTuple

from marey._common.selection import Ranks, checked_ranks
from marey._common.words import Words, clean_word, split_words
from marey._native import Error

_REMOVABLE = "data_loading", "gc", "synchronisation", "recompilation", "compilation", "checkpoint", "evaluation"
_LARGEST_FACTOR = 1e6


class Changes(NamedTuple):
    fixed_ranks: list[int]
    fixed_kinds: list[str]
    scales: list[tuple[str, float]]
    removed: list[str]
    transfer_speed: float | None


def checked(
    fix_rank: Ranks, fix: Words, scale: Mapping[str, float] | None, remove: Words, transfer_speed: float | None
) -> Changes:
    scales = _checked_scales(scale)
    removed = _checked_removals(remove)
    if transfer_speed is not None:
        transfer_speed = _factor("the transfer speed", transfer_speed, least=1 / _LARGEST_FACTOR)
    kinds = [] if fix is None else [_as_kind(word) for word in split_words(fix)]
    return Changes(checked_ranks(fix_rank) or [], kinds, scales, removed, transfer_speed)


def _checked_scales(scale: Mapping[str, float] | None) -> list[tuple[str, float]]:
    """Each pattern, with its factor."""
    if scale is None:
        return []
    if not isinstance(scale, Mapping):
        raise Error(f"scale is {scale!r}; give factors by pattern, such as {{'*gemm*': 0.5}}")
    return [(clean_word(name), _factor(f"the factor for {name}", factor, least=0)) for name, factor in scale.items()]


def _checked_removals(remove: Words) -> list[str]:
    removed = []
    for word in [] if remove is None else split_words(remove):
        kind = _as_kind(word)
        if kind not in _REMOVABLE:
            raise Error(f"{kind!r} cannot be removed; choose from {', '.join(_REMOVABLE)}")
        removed.append(kind)
    return removed


def _as_kind(word: str) -> str:
    return word.replace("-", "_").replace("ization", "isation")


def _factor(name: str, factor: object, least: float) -> float:
    if not isinstance(factor, Real) or not least <= float(factor) <= _LARGEST_FACTOR:
        raise Error(f"{name} is {factor!r}; it must be a number from {least:g} to {_LARGEST_FACTOR:,.0f}")
    return float(factor)
