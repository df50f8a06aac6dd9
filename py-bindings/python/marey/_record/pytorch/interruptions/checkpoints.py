"""Spans for the saving of checkpoints."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable, Iterator
from typing import Any

from marey._record.pytorch.interruptions.hooks import LIGHTNING_PACKAGES, Hook, span_hook
from marey._record.spans import Span

# Each is a module, and a function in it.
_SAVING_FUNCTIONS = [
    ("torch.distributed.checkpoint", "async_save"),
    ("torch.distributed.checkpoint.state_dict_saver", "_save_state_dict"),
    ("torch.distributed.checkpoint.staging", "DefaultStager.stage"),
    ("safetensors.torch", "save_file"),
    ("accelerate.accelerator", "Accelerator.save_state"),
    ("transformers.trainer", "Trainer._save_checkpoint"),
    *((f"{package}.trainer.trainer", "Trainer.save_checkpoint") for package in LIGHTNING_PACKAGES),
]


def hooks() -> Iterator[Hook]:
    yield Hook("torch.serialization", "_open_zipfile_writer", _around_opening_writer)
    for module, path in _SAVING_FUNCTIONS:
        yield span_hook(module, path, "checkpoint")


def _around_opening_writer(open_writer: Callable[..., Any], target: object, *args: Any, **kwargs: Any) -> Any:
    # Saving into memory is how tensors get copied and sent, and is no checkpoint.
    if isinstance(target, io.BytesIO):
        return open_writer(target, *args, **kwargs)

    @contextlib.contextmanager
    def saving() -> Iterator[Any]:
        with Span("torch.save", "checkpoint"), open_writer(target, *args, **kwargs) as writer:
            yield writer

    return saving()
