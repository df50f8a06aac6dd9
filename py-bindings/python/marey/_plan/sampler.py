"""Unequal batches for DDP, with the gradient of the even split."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any, TypeVar

from marey._native import Error

Batch = TypeVar("Batch")


@dataclasses.dataclass(frozen=True)
class Share:
    """What to do with one batch: multiply its mean loss by `weight`, and step the optimizer if it `ends_step`."""

    weight: float
    ends_step: bool

    def syncing(self, model: Any) -> contextlib.AbstractContextManager[object]:
        """For the forward and the backward pass. Every rank then sums its gradients once a step."""
        is_plain = self.ends_step or not hasattr(model, "no_sync")
        return contextlib.nullcontext() if is_plain else model.no_sync()


class ElasticSampler:
    """A `batch_sampler` that gives each rank its share of every global batch, and each sample once an epoch.

    A step's samples depend only on the seed, the epoch and the global batch, so neither a new split nor another world
    size changes the training. All ranks need the same arguments but `rank`, which defaults to the process group's.
    """

    def __init__(
        self,
        sample_count: int,
        batch_sizes: Sequence[int],
        accumulation: Sequence[int] | None = None,
        *,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
    ) -> None:
        if not _is_count(sample_count) or sample_count < 1:
            raise Error(f"sample_count is {sample_count!r}; give the length of the dataset")
        dist: Any = sys.modules.get("torch.distributed")
        has_group = rank is None and dist is not None and dist.is_available() and dist.is_initialized()
        if rank is None and not has_group and len(batch_sizes) > 1:
            raise Error("there is no process group yet; start one first, or give `rank`")
        self._rank: int = dist.get_rank() if has_group else rank or 0
        self._world: int = dist.get_world_size() if has_group else len(batch_sizes)
        if not 0 <= self._rank < self._world:
            raise Error(f"there is no batch size for rank {self._rank}; give one for each rank")
        self._count, self._shuffle, self._seed = sample_count, shuffle, seed
        self._epoch = self._done = 0
        self._has_finished = False
        self._shuffled: tuple[int, Any] | None = None
        self.rebalance(batch_sizes, accumulation)

    def rebalance(self, batch_sizes: Sequence[int], accumulation: Sequence[int] | None = None) -> None:
        """Use another split from the next step on. Call it on every rank, between the same two steps."""
        sizes, passes = list(batch_sizes), [1] * self._world if accumulation is None else list(accumulation)
        if len(sizes) != self._world or len(passes) != self._world:
            raise Error(f"the job has {self._world} rank(s); give a batch size and an accumulation count for each")
        if not all(map(_is_count, sizes + passes)) or not any(sizes):
            raise Error(f"{sizes} in {passes} passes is no split; give whole numbers from 0, and some samples")
        self._split = sizes, passes

    def set_epoch(self, epoch: int) -> None:
        """Begin this epoch. One that was restored, or left early, goes on where it was."""
        if epoch != self._epoch:
            self._epoch, self._done, self._has_finished = epoch, 0, False

    def state_dict(self) -> dict[str, int]:
        """The epoch, and the samples in its finished steps. It is the same on all ranks, and fits any world size."""
        return {"epoch": self._epoch, "samples_done": self._done}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        if not 0 <= state.get("samples_done", -1) <= self._count or "epoch" not in state:
            raise Error(f"{state!r} is not the state of a sampler over {self._count} samples")
        self._epoch, self._done, self._has_finished = state["epoch"], state["samples_done"], False

    def over(self, loader: Iterable[Batch]) -> Iterator[tuple[Batch, Share]]:
        """The rest of the epoch, or the next one, from a loader with this `batch_sampler`: each batch and `Share`."""
        if getattr(loader, "batch_sampler", self) is not self or not getattr(loader, "in_order", True):
            raise Error("the loader must keep its order and be made with this sampler as its `batch_sampler`")
        if self._has_finished:
            self.set_epoch(self._epoch + 1)
        while self._done < self._count:
            split = self._split
            for (_, share, end), batch in zip(self._passes(), loader, strict=True):
                if share.ends_step:
                    self._done, self._has_finished = end, end == self._count
                yield batch, share
                # The loader has fetched ahead by the old split, so it starts again.
                if share.ends_step and self._split != split:
                    break

    def __iter__(self) -> Iterator[list[int]]:
        order = self._order()
        return (list(map(int, order[first:end])) for (first, end), _, _ in self._passes())

    def __len__(self) -> int:
        """This rank's batches in the rest of the epoch."""
        steps, rest = divmod(self._count - self._done, sum(self._split[0]))
        whole, last = (len(_cut(self._rank, *self._split, size)) for size in (sum(self._split[0]), rest))
        return steps * whole + (last if rest else 0)

    def _order(self) -> Any:
        if not self._shuffle:
            return range(self._count)
        if self._shuffled is None or self._shuffled[0] != self._epoch:
            import torch

            generator = torch.Generator().manual_seed(self._seed + self._epoch)
            self._shuffled = self._epoch, torch.randperm(self._count, generator=generator, device="cpu").numpy()
        return self._shuffled[1]

    def _passes(self) -> Iterator[tuple[tuple[int, int], Share, int]]:
        """Each pass's place in the epoch's order, its share, and where its step ends."""
        split, batch = self._split, sum(self._split[0])
        cuts = {size: _cut(self._rank, *split, size) for size in (batch, (self._count - self._done) % batch)}
        steps = ((start, min(batch, self._count - start)) for start in range(self._done, self._count, batch))
        return (
            ((start + first, start + end), share, start + size)
            for start, size in steps
            for first, end, share in cuts[size]
        )


def _is_count(value: object) -> bool:
    return isinstance(value, Integral) and int(value) >= 0


def _cut(rank: int, sizes: list[int], passes: list[int], batch: int) -> list[tuple[int, int, Share]]:
    """A rank's passes within one global batch, which at the end of an epoch is smaller than planned."""
    first, end = (sum(sizes[:count]) * batch // sum(sizes) for count in (rank, rank + 1))
    if first == end:
        # Its peers wait for its gradients, so it makes some that are zero.
        return [(0, 1, Share(0.0, True))]
    count = min(max(passes[rank], 1), end - first)
    edges = [first + (end - first) * index // count for index in range(count + 1)]
    # DDP takes the mean over the ranks, which the weight undoes.
    return [(a, b, Share(len(sizes) * (b - a) / batch, b == end)) for a, b in itertools.pairwise(edges)]
