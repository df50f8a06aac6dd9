"""What to record, checked once, and the detail that it gives each step."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from typing import Literal

from marey._native import Error

Detail = Literal["off", "light", "full"]

# Late enough to be past most warm-up, early enough for a short run to have one.
FIRST_FULL_STEP = 10
DEFAULT_FULL_EVERY = 101
DEFAULT_FULL_BUDGET_BYTES = 1 << 30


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
        return cls(os.path.abspath(folder), level, first, end, batch_size, full_every, budget, bool(graph))

    def detail_of(self, step: int, is_over_budget: bool) -> Detail:
        """It follows from the step's number, so that all ranks sample the same steps without a word between them."""
        if step < self.first_step or (self.end_step is not None and step >= self.end_step):
            return "off"
        is_sampled = self.full_every > 0 and (step - self.first_step - FIRST_FULL_STEP) % self.full_every == 0
        return "full" if is_sampled or (self.detail == "full" and not is_over_budget) else "light"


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
