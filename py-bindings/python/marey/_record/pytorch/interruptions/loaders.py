"""A span for the start of a DataLoader's workers, and their ids, for their stacks and their memory.

A DataLoader marks its own batches. Grain, which torchtitan loads with, does not.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from marey._record.pytorch.interruptions.hooks import Hook, span_hook
from marey._record.session import Session
from marey._record.spans import Span

_STARTING = "_MultiProcessingDataLoaderIter.__init__"
_GRAIN = "grain._src.python.dataset.transformations.prefetch"


def hooks(session: Session) -> Iterator[Hook]:
    def around_start(start_workers: Callable[..., None], iterator: Any, /, *args: Any, **kwargs: Any) -> None:
        with Span(_STARTING, "data_loading"):
            start_workers(iterator, *args, **kwargs)
        with session.sparing_the_job("a loader's workers"):
            session.native.add_workers([worker.pid for worker in iterator._workers])

    yield Hook("torch.utils.data.dataloader", _STARTING, around_start)
    yield span_hook(_GRAIN, "ThreadPrefetchDatasetIterator.__next__", "data_loading")
