"""`marey.log_to`: callbacks that hand the recording's figures to a framework's own experiment trackers."""

from __future__ import annotations

import importlib
from typing import Any

from marey._native import Error
from marey._record.session import Session


def log_to(trainer: Any) -> None:
    """Have a Hugging Face or Lightning `Trainer` log `recording.metrics()` whenever it logs its own figures.

    It works under `marey record` too, and logs nothing while nothing is being recorded.
    """
    for kind in type(trainer).__mro__:
        package = kind.__module__.partition(".trainer")[0]
        if kind.__name__ == "Trainer" and package == "transformers":
            # The trackers are callbacks too, and see only what those before them have added.
            trainer.callback_handler.callbacks.insert(0, _for_transformers())
            return
        if kind.__name__ == "Trainer" and package in ("lightning.pytorch", "pytorch_lightning"):
            trainer.callbacks.append(_for_lightning(package))
            return
    raise Error(
        f"{type(trainer).__name__} is no Trainer of Hugging Face or Lightning; log recording.metrics() yourself"
    )


def _metrics() -> dict[str, float]:
    session = Session.current
    return {} if session is None else session.metrics()


def _for_transformers() -> object:
    def on_log(*_: object, logs: dict[str, float] | None = None, **__: object) -> None:
        if logs is not None and "loss" in logs:
            logs.update(_metrics())

    return _subclass(importlib.import_module("transformers").TrainerCallback, on_log=on_log)


def _for_lightning(package: str) -> object:
    logged_step = 0

    def on_train_batch_end(_: object, trainer: Any, *__: object, **___: object) -> None:
        nonlocal logged_step
        # With accumulation, several batches have one step.
        step, interval = trainer.global_step, trainer.log_every_n_steps
        if interval > 0 and step - logged_step >= interval and (metrics := _metrics()):
            logged_step = step
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step)

    return _subclass(importlib.import_module(package).Callback, on_train_batch_end=on_train_batch_end)


def _subclass(callback: type, **methods: object) -> object:
    """An instance of it. The class is made here, since its base must not be imported before the job asks."""
    return type("MareyCallback", (callback,), methods)()
