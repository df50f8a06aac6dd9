"""Where the self-tests run, by which the collector finds its way in this torch."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Outcome = TypeVar("Outcome")


def on_fresh_thread(test: Callable[[], Outcome]) -> Outcome:
    """A new thread has none of the job's modes (no_grad, autocast, fake tensors), and its own autograd counter."""
    outcome: Future[Outcome] = Future()

    def run() -> None:
        try:
            outcome.set_result(test())
        except BaseException as error:
            outcome.set_exception(error)

    # The thread is a plain one, because an executor takes no work once the main thread has ended.
    thread = threading.Thread(target=run, name="marey-self-test")
    thread.start()
    thread.join()
    return outcome.result()
