"""The learned placer's moves, each of which gives a run of groups another device, and what it sees of them."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

FEATURE_COUNT = 16
# A move takes up to 2^5 groups.
_LENGTHS = 6


class Moves(NamedTuple):
    first: Tensor
    end: Tensor
    target: Tensor
    # A row for each move.
    features: Tensor

    def applied(self, index: int, placement: Tensor) -> Tensor:
        moved = placement.clone()
        moved[self.first[index] : self.end[index]] = self.target[index]
        return moved


class Graph:
    """Sums over runs of groups are differences of running totals, so a long run costs no more to describe."""

    def __init__(self, features: dict[str, Any]) -> None:
        groups = torch.tensor(features["groups"], dtype=torch.float64)
        is_cpu, speed, self._room = torch.tensor(features["devices"], dtype=torch.float64).T
        self.group_count, self.device_count = len(groups), len(speed)
        self._memory = groups[:, 2 + is_cpu.long()].clamp(max=2 * self._room)
        self._memory_before = _running_totals(self._memory)
        self._time_before = _running_totals(groups[:, is_cpu.long()] / speed)

        edges = torch.tensor(features["edges"], dtype=torch.float64).reshape(-1, 3)
        lower, higher = edges[:, :2].long().T
        self._ends, self._other_ends = torch.cat([lower, higher]), torch.cat([higher, lower])
        self._transfers = edges[:, 2].repeat(2)
        changes = torch.zeros(self.group_count + 1, dtype=torch.float64)
        # The transfers between the groups before each position and the others.
        self._crossing = changes.index_add(0, lower + 1, edges[:, 2]).index_add(0, higher + 1, -edges[:, 2]).cumsum(0)
        self._can_begin = None if features["can_begin"] is None else torch.tensor([*features["can_begin"], True])

    def draw_moves(self, placement: Tensor, loads: Tensor, count: int) -> Moves:
        """Up to `count` moves at random. There are none only if the placement cannot be changed."""
        first, end, target = self._draw(placement, count)
        return Moves(first, end, target, self._describe(placement, loads, first, end, target))

    def _draw(self, placement: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
        # A stretch is a longest run of groups that are on one device.
        _, stretch_of, lengths = placement.unique_consecutive(return_inverse=True, return_counts=True)
        ends = lengths.cumsum(0)
        anchor = torch.randint(self.group_count, [count])
        stretch_end = ends[stretch_of[anchor]]
        stretch_first = stretch_end - lengths[stretch_of[anchor]]
        length = (2 ** (torch.rand(count) ** 2 * _LENGTHS)).long()

        # Kinds 0 and 1 hand a stretch's start or end to its neighbour. The others take a run from anywhere.
        kind = torch.randint(2 if self._can_begin is not None else 5, [count])
        first = torch.where(
            kind == 0, stretch_first, torch.where(kind == 1, (stretch_end - length).maximum(stretch_first), anchor)
        )
        end = (first + length).minimum(stretch_end)
        neighbour = placement[torch.where(kind == 0, first - 1, end).clamp(0, self.group_count - 1)]
        target = torch.where(kind < 2, neighbour, torch.randint(self.device_count, [count]))

        is_allowed = target != placement[first]
        if self._can_begin is not None:
            is_allowed &= self._can_begin[first] & self._can_begin[end]
        return first[is_allowed], end[is_allowed], target[is_allowed]

    def _describe(self, placement: Tensor, loads: Tensor, first: Tensor, end: Tensor, target: Tensor) -> Tensor:
        source = placement[first]
        ties = torch.zeros(self.group_count * self.device_count, dtype=torch.float64)
        ties.index_add_(0, self._ends * self.device_count + placement[self._other_ends], self._transfers)
        ties_before = _running_totals(ties.view(self.group_count, -1))
        all_ties = ties_before.sum(1)
        held = torch.zeros_like(self._room).index_add(0, placement, self._memory.gather(1, placement[:, None])[:, 0])

        def in_run(totals: Tensor, device: Tensor) -> Tensor:
            return totals[end, device] - totals[first, device]

        busiest = loads.max().clamp(min=1)
        leaving, arriving = in_run(self._time_before, source), in_run(self._time_before, target)
        times = [
            busiest - loads[source],
            busiest - loads[target],
            loads[source] - loads[target],
            loads[source] - loads[target] - arriving,
            leaving,
            arriving,
            arriving - leaving,
            in_run(ties_before, source),
            in_run(ties_before, target),
            all_ties[end] - all_ties[first],
            self._crossing[first],
            self._crossing[end],
        ]
        others = [
            (held[source] / self._room[source]).clamp(max=2),
            ((held[target] + in_run(self._memory_before, target)) / self._room[target] > 1).double(),
            (end - first).double().log() / 2,
            (placement[(first - 1).clamp(min=0)] == target).double()
            + (placement[end.clamp(max=self.group_count - 1)] == target),
        ]
        # Differences of a thousandth of the step matter at the end, and of the whole step at the start.
        return torch.cat([(torch.stack(times, 1) / busiest * 300).asinh() / 3, torch.stack(others, 1)], 1).float()


def _running_totals(values: Tensor) -> Tensor:
    return torch.cat([torch.zeros_like(values[:1]), values.cumsum(0)])
