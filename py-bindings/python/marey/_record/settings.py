"""What to record, checked once, and the detail that it gives each step."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from marey._common.files import local_path
from marey._native import Error

Detail = Literal["off", "light", "full"]
SpanKind = Literal["annotation", "data_loading", "compilation", "recompilation", "checkpoint", "evaluation"]
SPAN_KINDS: tuple[SpanKind, ...] = get_args(SpanKind)
FOLDER_VARIABLE = "MAREY_RECORD"

# Late enough to be past most warm-up, early enough for a short run to have one.
FIRST_FULL_STEP = 10
DEFAULT_FULL_EVERY = 101
DEFAULT_FULL_BUDGET_BYTES = 1 << 30
# Below this, single batches of rows would pass it.
LEAST_MAX_SIZE_BYTES = 4_000_000


def is_disabled() -> bool:
    return os.environ.get("MAREY_DISABLE", "").strip().lower() not in ("", "0", "false", "no")


@dataclass(frozen=True)
class Settings:
    folder: str
    detail: Literal["light", "full"] = "full"
    first_step: int = 0
    end_step: int | None = None
    batch_size: int | None = None
    full_every: int = DEFAULT_FULL_EVERY
    full_budget_bytes: int | None = DEFAULT_FULL_BUDGET_BYTES
    graph: bool = False
    max_size_bytes: int | None = None
    spool: str | None = None
    step_on: str | None = None
    spans: Sequence[tuple[SpanKind, str]] = ()
    counts_from: int = 0

    @classmethod
    def checked(
        cls,
        folder: str | os.PathLike[str],
        detail: str,
        steps: str | range | tuple[int, int] | None,
        batch_size: int | None,
        full_every: int,
        full_budget_bytes: int,
        graph: bool,
    ) -> Settings:
        if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
            raise Error(f"the folder is {folder!r}; it must be a path, such as 'runs/a'")
        if detail not in ("full", "light"):
            raise Error(f"detail is {detail!r}; it must be 'full' or 'light'")
        if graph and detail != "full":
            raise Error("a graph takes its times from full steps; leave the detail at 'full'")
        for name, value, least in (
            ("the batch size", 1 if batch_size is None else batch_size, 1),
            ("the interval between full steps", full_every, 0),
            ("the budget for full steps", full_budget_bytes, 0),
        ):
            if not isinstance(value, int) or not least <= value < 2**63:
                raise Error(f"{name} is {value!r}; it must be a whole number, at least {least}")
        first, end = (0, None) if steps is None else parse_steps(steps)
        # Steps that were asked for by number are recorded as asked, whatever their size.
        budget = full_budget_bytes if end is None else None
        level: Literal["light", "full"] = "full" if detail == "full" else "light"
        return cls(os.path.abspath(local_path(folder)), level, first, end, batch_size, full_every, budget, bool(graph))

    @classmethod
    def from_variables(cls) -> Settings:
        """For a process whose command cannot be changed. Each option of `marey record` has a variable."""

        def text(name: str) -> str | None:
            return os.environ.get(f"MAREY_{name}", "").strip() or None

        def number(name: str, default: Any) -> Any:
            given = text(name)
            return default if given is None else int(given) if given.isdecimal() and len(given) < 30 else given

        folder, detail, budget = os.environ[FOLDER_VARIABLE], text("DETAIL") or "light", text("FULL_BUDGET") or "1GiB"
        every = number("FULL_EVERY", DEFAULT_FULL_EVERY)
        settings = cls.checked(
            folder, detail, text("STEPS"), number("BATCH_SIZE", None), every, parse_size(budget), False
        )
        spans = parse_spans(filter(None, (text("SPAN") or "").split(",")))
        settings = settings.with_storage(text("MAX_SIZE"), text("SPOOL"))
        return settings.with_steps_and_spans(text("STEP_ON"), spans, number("FIRST_STEP", 0))

    def with_storage(self, max_size: int | str | None, spool: str | os.PathLike[str] | None) -> Settings:
        size = parse_size(max_size) if isinstance(max_size, str) else max_size
        if size is not None and (not isinstance(size, int) or not LEAST_MAX_SIZE_BYTES <= size < 2**63):
            raise Error(f"the maximum size is {max_size!r}; it must be 4MB or more, such as 500MB")
        if spool is not None and (not isinstance(spool, str | os.PathLike) or not os.fspath(spool)):
            raise Error(f"the spool is {spool!r}; it must be a folder on this machine, such as '/scratch/marey'")
        spool = None if spool is None else local_path(spool)
        if spool is not None and os.path.commonpath([os.path.abspath(spool), self.folder]) == self.folder:
            raise Error(f"the spool {spool} lies in the trace's folder; choose one on a local disk")
        return replace(self, max_size_bytes=size, spool=None if spool is None else os.path.abspath(spool))

    def with_steps_and_spans(self, step_on: str | None, spans: Mapping[Any, Any] | None, first_step: int) -> Settings:
        if not isinstance(first_step, int) or not 0 <= first_step < 2**62:
            raise Error(f"the first step is {first_step!r}; it must be a whole number, at least 0")
        if self.end_step is not None and first_step >= self.end_step:
            raise Error(
                f"steps count from {first_step}, so none before {self.end_step} would be recorded; ask for later ones"
            )
        if spans is not None and not isinstance(spans, Mapping):
            raise Error(f"span is {spans!r}; give targets by kind, such as {{'data_loading': 'data:next_batch'}}")
        pairs = []
        for kind, targets in (spans or {}).items():
            if kind not in SPAN_KINDS:
                raise Error(f"{kind!r} is no kind of span; choose from {', '.join(SPAN_KINDS)}")
            several = targets if isinstance(targets, Iterable) and not isinstance(targets, str) else [targets]
            pairs += [(kind, _target(target)) for target in several]
        return replace(self, step_on=None if step_on is None else _target(step_on), spans=pairs, counts_from=first_step)

    def detail_of(self, step: int, is_over_budget: bool) -> Detail:
        """It follows from the step's number, so that all ranks sample the same steps without a word between them."""
        if step < self.first_step or (self.end_step is not None and step >= self.end_step):
            return "off"
        is_sampled = self.full_every > 0 and (step - self.first_step - FIRST_FULL_STEP) % self.full_every == 0
        return "full" if is_sampled or (self.detail == "full" and not is_over_budget) else "light"


def _target(target: object) -> str:
    if not isinstance(target, str) or not target.strip():
        raise Error(f"{target!r} names nothing; give an annotation's name, or a function as 'module:function'")
    return target.strip()


def parse_spans(texts: Iterable[str]) -> dict[str, list[str]]:
    spans: dict[str, list[str]] = {}
    for text in texts:
        kind, has_sign, target = text.partition("=")
        if not has_sign:
            raise Error(f"{text!r} is no kind with a target; write it like data_loading=data:next_batch")
        spans.setdefault(kind.strip().replace("-", "_"), []).append(target)
    return spans


def parse_size(text: str) -> int:
    match = re.fullmatch(r"\s*([0-9]{1,18}(?:\.[0-9]+)?)\s*(?:([kmgt])(i?))?b?\s*", text.lower())
    if match is None:
        raise Error(f"{text!r} is not a size; write it like 500MB or 2GiB")
    power = " kmgt".index(match[2] or " ")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def parse_steps(steps: object) -> tuple[int, int | None]:
    text = steps
    if isinstance(steps, range) and steps.step == 1:
        text = f"{steps.start}:{steps.stop}"
    elif isinstance(steps, tuple | list) and len(steps) == 2:
        text = f"{steps[0]}:{steps[1]}"
    match = re.fullmatch(r"\s*([0-9]{0,18})\s*:\s*([0-9]{0,18})\s*", text) if isinstance(text, str) else None
    if match:
        first, end = int(match[1] or 0), int(match[2]) if match[2] else None
        if end is None or first < end:
            return first, end
    raise Error(f"steps is {steps!r}; give A:B with A below B, such as 10:20 for steps 10 to 19")
