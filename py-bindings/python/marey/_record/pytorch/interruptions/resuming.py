"""The frameworks' own step numbers, so that a job which has loaded a checkpoint counts on from there."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

from marey._record.pytorch.interruptions.hooks import LIGHTNING_PACKAGES, Hook
from marey._record.session import Session


def hooks(session: Session) -> Iterator[Hook]:
    around_train_begin = functools.partial(_around_trainer_begin, session)
    yield Hook("transformers.trainer_callback", "CallbackHandler.on_train_begin", around_train_begin)
    around_epoch = functools.partial(_around_lightning_epoch, session)
    for package in LIGHTNING_PACKAGES:
        yield Hook(f"{package}.loops.training_epoch_loop", "_TrainingEpochLoop.run", around_epoch)


def _around_trainer_begin(
    session: Session, original: Callable[..., Any], handler: Any, args: Any, state: Any, *rest: Any, **kwargs: Any
) -> Any:
    with session.sparing_the_job("the Trainer's step numbers"):
        session.resume_at(int(state.global_step))
    return original(handler, args, state, *rest, **kwargs)


def _around_lightning_epoch(
    session: Session, original: Callable[..., Any], loop: Any, *args: Any, **kwargs: Any
) -> Any:
    with session.sparing_the_job("Lightning's step numbers"):
        if not session.steps.has_finished_step:
            # `global_step` counts the steps of each of several optimizers.
            session.resume_at(int(loop.global_step) // max(1, len(loop.trainer.optimizers)))
    return original(loop, *args, **kwargs)
