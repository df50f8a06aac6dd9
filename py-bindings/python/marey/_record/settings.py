"""What to record: the options of `marey.record`, of `marey record` and of the MAREY_ variables, checked once."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args

from marey._common.bucket_urls import bucket_address
from marey._common.paths import local_path
from marey._common.selection import StepRange, Steps, parse_steps
from marey._common.units import parse_file_size
from marey._native import Error
from marey._record.failures import tell
from marey._record.numbering import STEP_LIMIT

SpanKind = Literal["annotation", "data_loading", "compilation", "recompilation", "checkpoint", "evaluation"]
SPAN_KINDS: tuple[SpanKind, ...] = get_args(SpanKind)
Level = Literal["auto", "full", "light", "off"]
LEVELS: tuple[Level, ...] = get_args(Level)
FOLDER_VARIABLE = "MAREY_RECORD"

DEFAULT_FULL_EVERY = 101
DEFAULT_FULL_BUDGET = "1GiB"
# Single batches of rows would pass a smaller limit.
_LEAST_MAX_SIZE_BYTES = 4_000_000
_HANG_SECONDS = 30
_SPOOL_SECONDS = 600
# A machine that vanishes takes its spool along. Parts are sealed after at most one and a half times this.
_UPLOAD_SECONDS = 30


class SpanTarget(NamedTuple):
    kind: SpanKind
    # An annotation's name, or `module:function`.
    target: str


@dataclasses.dataclass(frozen=True)
class Settings:
    # An absolute path, or a bucket's URL.
    folder: str
    detail: Level
    # The steps that are recorded.
    steps: StepRange
    batch_size: int | None
    full_every: int
    full_budget_bytes: int
    graph: bool
    max_size_bytes: int | None
    spool: str | None
    # How long rows stay in the spool's journals.
    spool_seconds: int
    step_on: str | None
    spans: Sequence[SpanTarget]
    # The number of the job's first step.
    counts_from: int

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Settings:
        fields = json.loads(text)
        fields["steps"] = StepRange(*fields["steps"])
        fields["spans"] = [SpanTarget(*span) for span in fields["spans"]]
        return cls(**fields)


def checked_settings(
    folder: str | os.PathLike[str],
    *,
    detail: str,
    steps: Steps,
    batch_size: int | None,
    full_every: int,
    full_budget: int | str | None,
    graph: bool,
    max_size: int | str | None,
    spool: str | os.PathLike[str] | None,
    step_on: str | None,
    spans: Mapping[Any, Any] | None,
    first_step: int,
) -> Settings:
    """Takes the arguments of `marey.record`, and raises `Error` for the first that is wrong."""
    budget_bytes = _in_bytes(DEFAULT_FULL_BUDGET if full_budget is None else full_budget)
    if not _is_path(folder):
        raise Error(f"the folder is {folder!r}; it must be a path, such as 'runs/a'")
    if detail not in LEVELS:
        raise Error(f"detail is {detail!r}; it must be 'auto', 'full', 'light' or 'off'")
    if graph and detail not in ("auto", "full"):
        raise Error("a graph takes its times from full steps; leave the detail at 'auto', or choose 'full'")
    if batch_size is not None:
        _check_whole("the batch size", batch_size, least=1)
    _check_whole("the interval between full steps", full_every, least=0)
    _check_whole("the budget for full steps", budget_bytes, least=0)
    recorded_steps = StepRange(0, None) if steps is None else parse_steps(steps)
    address = bucket_address(folder)
    if address is not None:
        address.require_library()
    folder = os.path.abspath(local_path(folder)) if address is None else str(address)
    return Settings(
        folder=folder,
        detail=detail,
        steps=recorded_steps,
        batch_size=batch_size,
        full_every=full_every,
        full_budget_bytes=budget_bytes,
        graph=bool(graph),
        max_size_bytes=None if max_size is None else _checked_max_size(max_size),
        spool=None if spool is None else _checked_spool(spool, folder),
        spool_seconds=_SPOOL_SECONDS if address is None else tuning_variable("MAREY_UPLOAD_SECONDS") or _UPLOAD_SECONDS,
        counts_from=_checked_first_step(first_step, recorded_steps),
        spans=[] if spans is None else _checked_spans(spans),
        step_on=None if step_on is None else _checked_target(step_on),
    )


def settings_from_variables() -> Settings:
    """For a process whose command cannot be changed. Each option of `marey record` has a variable."""
    spans = [text for text in (_text_variable("MAREY_SPAN") or "").split(",") if text]
    return checked_settings(
        os.environ[FOLDER_VARIABLE],
        detail=_text_variable("MAREY_DETAIL") or "auto",
        steps=_text_variable("MAREY_STEPS"),
        batch_size=_number_variable("MAREY_BATCH_SIZE", None),
        full_every=_number_variable("MAREY_FULL_EVERY", DEFAULT_FULL_EVERY),
        full_budget=_text_variable("MAREY_FULL_BUDGET"),
        graph=False,
        max_size=_text_variable("MAREY_MAX_SIZE"),
        spool=_text_variable("MAREY_SPOOL"),
        step_on=_text_variable("MAREY_STEP_ON"),
        spans=parse_spans(spans),
        first_step=_number_variable("MAREY_FIRST_STEP", 0),
    )


def parse_spans(texts: Iterable[str]) -> dict[str, list[str]]:
    """The targets of each kind, from texts like `KIND=TARGET`."""
    spans: dict[str, list[str]] = {}
    for text in texts:
        kind, has_sign, target = text.partition("=")
        if not has_sign:
            raise Error(f"{text!r} is no kind with a target; write it like data_loading=data:next_batch")
        spans.setdefault(kind.strip().replace("-", "_"), []).append(target)
    return spans


def is_disabled() -> bool:
    return os.environ.get("MAREY_DISABLE", "").strip().lower() not in ("", "0", "false", "no")


def tuning_variable(name: str) -> int | None:
    """The number in a variable that only tunes the recorder, so that a bad value is ignored with a message."""
    text = _text_variable(name)
    if text is None:
        return None
    if text.isascii() and text.isdigit() and len(text) < 10:
        return int(text)
    tell(f"{name} is ignored: {text!r} is not a whole number below a billion")
    return None


def hang_seconds() -> int:
    """After this long without progress, CUPTI is made to hand over what it has of unfinished work."""
    return tuning_variable("MAREY_HANG_SECONDS") or _HANG_SECONDS


def _text_variable(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def _number_variable(name: str, default: int | None) -> Any:
    """Text that is no number is returned as it is, for `checked_settings` to refuse."""
    text = _text_variable(name)
    if text is None:
        return default
    return int(text) if text.isdecimal() and len(text) < 30 else text


def _is_path(path: object) -> bool:
    return isinstance(path, str | os.PathLike) and bool(os.fspath(path))


def _in_bytes(size: int | str) -> int:
    return parse_file_size(size) if isinstance(size, str) else size


def _check_whole(name: str, value: object, *, least: int, limit: int = 2**63) -> None:
    if not isinstance(value, int) or not least <= value < limit:
        raise Error(f"{name} is {value!r}; it must be a whole number, at least {least}")


def _checked_max_size(max_size: int | str) -> int:
    size = _in_bytes(max_size)
    if not isinstance(size, int) or not _LEAST_MAX_SIZE_BYTES <= size < 2**63:
        raise Error(f"the maximum size is {max_size!r}; it must be 4MB or more, such as 500MB")
    return size


def _checked_spool(spool: str | os.PathLike[str], folder: str) -> str:
    if not _is_path(spool):
        raise Error(f"the spool is {spool!r}; it must be a folder on this machine, such as '/scratch/marey'")
    given = local_path(spool)
    absolute = os.path.abspath(given)
    if os.path.isabs(folder) and os.path.commonpath([absolute, folder]) == folder:
        raise Error(f"the spool {given} lies in the trace's folder; choose one on a local disk")
    return absolute


def _checked_first_step(first_step: int, recorded: StepRange) -> int:
    _check_whole("the first step", first_step, least=0, limit=STEP_LIMIT)
    if recorded.end is not None and first_step >= recorded.end:
        raise Error(
            f"steps count from {first_step}, so none before {recorded.end} would be recorded; ask for later ones"
        )
    return first_step


def _checked_spans(spans: Mapping[Any, Any]) -> list[SpanTarget]:
    if not isinstance(spans, Mapping):
        raise Error(f"span is {spans!r}; give targets by kind, such as {{'data_loading': 'data:next_batch'}}")
    checked = []
    for kind, targets in spans.items():
        if kind not in SPAN_KINDS:
            raise Error(f"{kind!r} is no kind of span; choose from {', '.join(SPAN_KINDS)}")
        is_list = isinstance(targets, Iterable) and not isinstance(targets, str)
        for target in targets if is_list else [targets]:
            checked.append(SpanTarget(kind, _checked_target(target)))
    return checked


def _checked_target(target: object) -> str:
    if not isinstance(target, str) or not target.strip():
        raise Error(f"{target!r} names nothing; give an annotation's name, or a function as 'module:function'")
    return target.strip()
