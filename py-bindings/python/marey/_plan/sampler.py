"""Unequal batches for DDP, with the gradient of the even split."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple, TypeVar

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
        self._world_size: int = dist.get_world_size() if has_group else len(batch_sizes)
        if not 0 <= self._rank < self._world_size:
            raise Error(f"there is no batch size for rank {self._rank}; give one for each rank")
        self._sample_count = sample_count
        self._shuffle = shuffle
        self._seed = seed
        self._epoch = 0
        self._samples_done = 0
        self._has_finished = False
        self._shuffled_epoch: int | None = None
        self._shuffled: Any = None
        self.rebalance(batch_sizes, accumulation)

    def rebalance(self, batch_sizes: Sequence[int], accumulation: Sequence[int] | None = None) -> None:
        """Use another split from the next step on. Call it on every rank, between the same two steps."""
        sizes = list(batch_sizes)
        passes = [1] * self._world_size if accumulation is None else list(accumulation)
        if len(sizes) != self._world_size or len(passes) != self._world_size:
            raise Error(f"the job has {self._world_size} rank(s); give a batch size and an accumulation count for each")
        if not all(map(_is_count, sizes + passes)) or not any(sizes):
            raise Error(f"{sizes} in {passes} passes is no split; give whole numbers from 0, and some samples")
        self._split = _Split(sizes, passes)

    def set_epoch(self, epoch: int) -> None:
        """Begin this epoch. One that was restored, or left early, goes on where it was."""
        if epoch != self._epoch:
            self._go_to(epoch, samples_done=0)

    def state_dict(self) -> dict[str, int]:
        """The epoch, and the samples in its finished steps. It is the same on all ranks, and fits any world size."""
        return {"epoch": self._epoch, "samples_done": self._samples_done}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        if not 0 <= state.get("samples_done", -1) <= self._sample_count or "epoch" not in state:
            raise Error(f"{state!r} is not the state of a sampler over {self._sample_count} samples")
        self._go_to(state["epoch"], state["samples_done"])

    def over(self, loader: Iterable[Batch]) -> Iterator[tuple[Batch, Share]]:
        """The rest of the epoch, or the next one, from a loader with this `batch_sampler`: each batch and `Share`."""
        if getattr(loader, "batch_sampler", self) is not self or not getattr(loader, "in_order", True):
            raise Error("the loader must keep its order and be made with this sampler as its `batch_sampler`")
        if self._has_finished:
            self.set_epoch(self._epoch + 1)
        while self._samples_done < self._sample_count:
            split = self._split
            for planned, batch in zip(self._remaining_passes(), loader, strict=True):
                share = planned.share
                if share.ends_step:
                    self._samples_done = planned.step_end
                    self._has_finished = planned.step_end == self._sample_count
                yield batch, share
                # The loader has fetched ahead by the old split, so it starts again.
                if share.ends_step and self._split != split:
                    break

    def __iter__(self) -> Iterator[list[int]]:
        order = self._order()
        return (list(map(int, order[planned.first : planned.end])) for planned in self._remaining_passes())

    def __len__(self) -> int:
        """This rank's batches in the rest of the epoch."""
        global_batch = sum(self._split.batch_sizes)
        whole_steps, rest = divmod(self._sample_count - self._samples_done, global_batch)
        count = whole_steps * len(_passes_of_step(self._split, self._rank, global_batch))
        if rest:
            count += len(_passes_of_step(self._split, self._rank, rest))
        return count

    def _go_to(self, epoch: int, samples_done: int) -> None:
        self._epoch = epoch
        self._samples_done = samples_done
        self._has_finished = False

    def _order(self) -> Any:
        if not self._shuffle:
            return range(self._sample_count)
        if self._shuffled_epoch != self._epoch:
            import torch

            generator = torch.Generator().manual_seed(self._seed + self._epoch)
            self._shuffled = torch.randperm(self._sample_count, generator=generator, device="cpu").numpy()
            self._shuffled_epoch = self._epoch
        return self._shuffled

    def _remaining_passes(self) -> Iterator[_Pass]:
        """They follow the split and the progress as those are now, whatever changes while they are read."""
        return _passes_of_epoch(self._split, self._rank, self._samples_done, self._sample_count)


class _Split(NamedTuple):
    """Both lists are by rank."""

    batch_sizes: list[int]
    accumulation: list[int]


class _Pass(NamedTuple):
    """One forward and backward pass. Its samples, and the end of its step, are positions in the epoch's order."""

    first: int
    end: int
    step_end: int
    share: Share


def _passes_of_epoch(split: _Split, rank: int, samples_done: int, sample_count: int) -> Iterator[_Pass]:
    global_batch = sum(split.batch_sizes)
    passes = _passes_of_step(split, rank, global_batch)
    for start in range(samples_done, sample_count, global_batch):
        if sample_count - start < global_batch:
            passes = _passes_of_step(split, rank, sample_count - start)
        for first, end, step_end, share in passes:
            yield _Pass(start + first, start + end, start + step_end, share)


def _passes_of_step(split: _Split, rank: int, samples: int) -> list[_Pass]:
    """A rank's passes in a step that starts at position 0. An epoch's last step has fewer samples than planned."""
    sizes = split.batch_sizes
    first = sum(sizes[:rank]) * samples // sum(sizes)
    end = sum(sizes[: rank + 1]) * samples // sum(sizes)
    if first == end:
        # The rank's peers wait for its gradients, so it makes some that are zero.
        return [_Pass(0, 1, samples, Share(weight=0.0, ends_step=True))]
    count = min(max(split.accumulation[rank], 1), end - first)
    edges = [first + (end - first) * index // count for index in range(count + 1)]
    passes = []
    for pass_first, pass_end in itertools.pairwise(edges):
        # DDP takes the mean over the ranks, which the weight undoes.
        weight = len(sizes) * (pass_end - pass_first) / samples
        passes.append(_Pass(pass_first, pass_end, samples, Share(weight, ends_step=pass_end == end)))
    return passes


def _is_count(value: object) -> bool:
    return isinstance(value, Integral) and int(value) >= 0
