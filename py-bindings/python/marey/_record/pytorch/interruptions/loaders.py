"""A span for the start of a DataLoader's workers, and one worker's id for the sampler of stacks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from marey._record.pytorch.interruptions.hooks import Hook
from marey._record.session import Session
from marey._record.spans import Span

_STARTING = "_MultiProcessingDataLoaderIter.__init__"


def hooks(session: Session) -> Iterator[Hook]:
    def around_start(start_workers: Callable[..., None], iterator: Any, /, *args: Any, **kwargs: Any) -> None:
        with Span(_STARTING, "data_loading"):
            start_workers(iterator, *args, **kwargs)
        with session.sparing_the_job("the stacks of a loader's workers"):
            if session.loader_workers is not None:
                session.loader_workers.add(iterator._workers[0].pid)

    yield Hook("torch.utils.data.dataloader", _STARTING, around_start)
