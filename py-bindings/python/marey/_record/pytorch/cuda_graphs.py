"""CUDA graphs: the names of what they capture, and the steps that their replays end."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from marey import _native
from marey._record.session import Session

# The id of a graph that was captured while nothing was recording.
_UNKNOWN_GRAPH = 0
_graph_ids = itertools.count(1)


class CudaGraphs:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._ids: weakref.WeakKeyDictionary[torch.cuda.CUDAGraph, int] = weakref.WeakKeyDictionary()
        self._id_in_capture: int | None = None
        self._ids_that_step: set[int] = set()
        session.wrap(torch.cuda.CUDAGraph, "capture_begin", self._around_capture_begin)
        session.wrap(torch.cuda.CUDAGraph, "capture_end", self._around_capture_end)
        session.wrap(torch.cuda.CUDAGraph, "replay", self._around_replay)

    def is_capturing(self) -> bool:
        return self._id_in_capture is not None and torch.cuda.is_current_stream_capturing()

    def defer_step_to_replays(self) -> bool:
        """An optimizer that is being captured does nothing now, and steps at each replay. False outside a capture."""
        if self._id_in_capture is None or not self.is_capturing():
            return False
        self._ids_that_step.add(self._id_in_capture)
        return True

    def _around_capture_begin(self, begin: Callable[..., None], graph: Any, *args: Any, **kwargs: Any) -> None:
        session = self._session
        is_traced = False
        with session.sparing_the_job("the kernels of a CUDA graph"):
            is_traced = session.is_recording and session.native.begin_graph_capture()
            if is_traced:
                session.announce("full")
        try:
            begin(graph, *args, **kwargs)
        except BaseException:
            self._after_capture()
            raise
        graph_id = next(_graph_ids)
        self._id_in_capture = graph_id
        self._ids[graph] = graph_id
        on_destruction = weakref.finalize(graph, _native.graph_event, graph_id, "destroyed")
        on_destruction.atexit = False
        _native.graph_event(graph_id, "began" if is_traced else "began_untraced")

    def _around_capture_end(self, end: Callable[..., None], graph: Any, *args: Any, **kwargs: Any) -> None:
        if self._id_in_capture is not None:
            _native.graph_event(self._id_in_capture, "ending")
            self._id_in_capture = None
        try:
            end(graph, *args, **kwargs)
        finally:
            self._after_capture()

    def _after_capture(self) -> None:
        session = self._session
        with session.sparing_the_job("the kernels of a CUDA graph"):
            if session.is_recording:
                session.native.end_graph_capture()
                session.announce(session.detail)

    def _around_replay(self, replay: Callable[..., None], graph: Any, *args: Any, **kwargs: Any) -> None:
        graph_id = self._ids.get(graph, _UNKNOWN_GRAPH)
        _native.graph_event(graph_id, "replaying")
        replay(graph, *args, **kwargs)
        if graph_id in self._ids_that_step and not self._session.steps.is_stepped_by_hand:
            self._session.mark()
