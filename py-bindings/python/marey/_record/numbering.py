"""Which number each step gets. It reads no clock, calls no recorder and knows nothing of PyTorch."""

from __future__ import annotations

from typing import NamedTuple

# Leaves room to count on in the format's 64 bits.
STEP_LIMIT = 2**62


class Mark(NamedTuple):
    """The moment at which a step begins."""

    # False if the work before the mark was set-up, and not a step.
    ends_step: bool
    # The number that the job asks for. None counts on.
    number: int | None


END_OF_STEP = Mark(ends_step=True, number=None)


class StepCounter:
    def __init__(self, first_step: int, *, is_stepped_by_hand: bool) -> None:
        self.current = first_step
        self.has_finished_step = False
        # Whether `marey.step` or `--step-on` ends the steps, so that optimizers do not.
        self.is_stepped_by_hand = is_stepped_by_hand
        self._last_number_given: int | None = None

    def number_after(self, mark: Mark) -> int:
        """The number of the step that begins at this mark. Numbers never go back."""
        if mark.number is None:
            return self.current + 1
        least = self.current + 1 if mark.ends_step else self.current
        return max(mark.number, least)

    def is_resumption(self, mark: Mark) -> bool:
        """Whether the mark skips ahead before any step has finished, as a job does that has loaded a checkpoint."""
        return not mark.ends_step and not self.has_finished_step and self.number_after(mark) > self.current

    def advance(self, number: int, ends_step: bool) -> None:
        self.current = number
        self.has_finished_step |= ends_step

    def mark_for_framework(self, number: int) -> Mark | None:
        """The mark, if any, for a framework that gives its own number for the step that is beginning."""
        if self.current < number < STEP_LIMIT:
            return Mark(ends_step=False, number=number)
        return None

    def mark_by_hand(self, number: int | None) -> Mark | None:
        """The mark, if any, that a call of `marey.step(number)` makes."""
        is_first_call = not self.is_stepped_by_hand
        is_repeated = number is not None and number == self._last_number_given
        is_usable = number is not None and self._is_usable(number)
        self.is_stepped_by_hand = True
        self._last_number_given = number
        if is_repeated:
            return None
        if is_usable:
            # Before the first numbered step there is only set-up.
            return Mark(ends_step=not is_first_call, number=number)
        if is_first_call and self.has_finished_step:
            # An optimizer has just ended the step that this call means to end.
            return None
        return END_OF_STEP

    def would_ignore(self, number: int) -> bool:
        """Whether `mark_by_hand` would count on, and not take this number."""
        return number != self._last_number_given and not self._is_usable(number)

    def _is_usable(self, number: int) -> bool:
        least = self.current + 1 if self.is_stepped_by_hand else self.current
        return least <= number < STEP_LIMIT
