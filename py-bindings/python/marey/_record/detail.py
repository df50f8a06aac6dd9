"""How much of each step is recorded. It reads no clock, calls no recorder and knows nothing of PyTorch."""

from __future__ import annotations

from typing import Literal

from marey._record.settings import Settings

Detail = Literal["off", "light", "full"]

# Late enough to be past most warm-up, early enough for a short run to have one.
_FIRST_SAMPLED_STEP = 10


class DetailPolicy:
    """A step's detail follows from its number, so all ranks sample the same steps without talking to each other."""

    def __init__(self, settings: Settings) -> None:
        self._steps = settings.steps
        self._full_every = settings.full_every
        self._usual: Detail = settings.detail
        self._budget_bytes = settings.full_budget_bytes if settings.detail == "full" else None

    def choose(self, step: int, is_requested: bool = False, has_failed: bool = False) -> Detail:
        """`is_requested` says that `marey capture` asks for this step, and `has_failed` that the folder has failed."""
        if has_failed:
            # The job should not go on paying for events that are thrown away.
            return "off"
        if is_requested:
            return "full"
        first, end = self._steps
        if step < first or (end is not None and step >= end):
            return "off"
        if self._full_every > 0 and (step - first - _FIRST_SAMPLED_STEP) % self._full_every == 0:
            return "full"
        return self._usual

    def note_size(self, size_bytes: int) -> str | None:
        """Takes the size of this process's files. Returns a warning, once, when they pass the budget for full steps."""
        budget = self._budget_bytes
        if budget is None or size_bytes <= budget:
            return None
        self._usual = "light"
        self._budget_bytes = None
        return (
            f"the trace passed its budget of {budget / 2**20:g} MiB a rank, so later steps are recorded lightly; "
            "choose steps with --steps A:B, or raise --full-budget"
        )
