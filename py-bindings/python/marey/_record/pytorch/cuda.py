"""GPU work: when CUPTI is attached, when it is left to another tool, and what a CUDA graph holds."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from marey import _native
from marey._record.pytorch import nccl_plugin
from marey._record.session import Session, number_from_environment
from marey._record.settings import Detail

NVTX_VARIABLE = "NVTX_INJECTION64_PATH"
DEFAULT_HANG_SECONDS = 30

# It is imported when the detector is made. That takes CUPTI's buffers with no subscription, turns kernel records off
# after each of its sections, and finalizes CUPTI at its end.
STRAGGLER_DETECTOR_MODULE = "nvrx_cupti_module"
STRAGGLER_DETECTOR = "the straggler detector of nvidia-resiliency-ext needs CUPTI for itself"
# It subscribes outside `_prepare_profiler`, and CUPTI cannot go back from its kind of records to ours.
CUSPY_MODULE = "torch.profiler._cuspy.core"
CUSPY = "torch.profiler's Cuspy backend needs CUPTI for itself"
# Kineto finalizes CUPTI from a thread of its own, some time after it has stopped. Nothing says when that is over.
TEARDOWN = "torch.profiler shuts CUPTI down when it stops, since TEARDOWN_CUPTI=1 is set"

_graph_ids = itertools.count(1)


def attach(session: Session) -> GpuSource | None:
    return GpuSource(session) if torch.version.cuda is not None else None


class GpuSource:
    _has_kineto_run = False
    # Why no recording in this process may use CUPTI any more.
    _why_cupti_is_gone: ClassVar[str | None] = None

    def __init__(self, session: Session) -> None:
        self._session = session
        self._gpu: _native.Gpu | None = None
        self._detail: Detail = "off"
        self._is_lent = False
        self._gap = 0
        self._has_communicated = False
        self._capture: int | None = None
        self._graphs: weakref.WeakKeyDictionary[torch.cuda.CUDAGraph, int] = weakref.WeakKeyDictionary()
        self._graphs_that_step: set[int] = set()
        session.on_detail.append(self._set_detail)
        session.after_mark.append(lambda: self._set_detail(self._detail))
        session.undo_at_end(self._stop)
        if nccl_plugin.find_other_plugin() is None:
            self._set_variable(nccl_plugin.VARIABLE, nccl_plugin.NAME)
        session.when_each_imported([STRAGGLER_DETECTOR_MODULE, CUSPY_MODULE], self._make_way_for)
        session.wrap(torch.autograd.profiler, "_prepare_profiler", self._before_kineto)
        session.wrap(torch.autograd.profiler, "_disable_profiler", self._after_kineto)
        session.wrap(torch.cuda.CUDAGraph, "capture_begin", self._around_capture_begin)
        session.wrap(torch.cuda.CUDAGraph, "capture_end", self._around_capture_end)
        session.wrap(torch.cuda.CUDAGraph, "replay", self._around_replay)
        # Not before the job itself starts CUDA: a process that has cannot fork children that use it.
        torch.cuda._lazy_call(self._start)

    def carrier_of_collective(self) -> str:
        if self._gpu is None or self._is_lent:
            return "unseen"
        if not self._has_communicated:
            self._has_communicated = True
            self._gpu.watch_communication()
            with contextlib.suppress(Exception):
                self._session.native.add_version("nccl", ".".join(map(str, torch.cuda.nccl.version())))
        return "captured" if self._is_capturing() else "device"

    def defer_step_to_replays(self) -> bool:
        """An optimizer that is being captured does nothing now, and steps at each replay of its graph."""
        if self._capture is None or not self._is_capturing():
            return False
        self._graphs_that_step.add(self._capture)
        return True

    def _is_capturing(self) -> bool:
        return self._capture is not None and torch.cuda.is_current_stream_capturing()

    def _set_variable(self, name: str, value: str) -> None:
        """A user's own plugin or tool keeps its place."""
        if name not in os.environ:
            os.environ[name] = value
            self._session.undo_at_end(lambda: os.environ.pop(name, None))

    def _start(self) -> None:
        session = self._session
        if not session.is_recording or self._is_lent or self._gpu is not None:
            return
        with session.sparing_the_job("GPU work"):
            if self._why_cupti_is_gone is not None:
                self._give_up_cupti(self._why_cupti_is_gone)
                return
            if torch.autograd.profiler._is_profiler_enabled:
                self._lend()
                return
            has_kineto_run = self._has_kineto_run or bool(torch.autograd.profiler.KinetoStepTracker._step_dict)
            if has_kineto_run and _does_kineto_tear_down():
                self._give_up_cupti(TEARDOWN)
                return
            hang_seconds = number_from_environment("MAREY_HANG_SECONDS") or DEFAULT_HANG_SECONDS
            try:
                self._gpu = _native.Gpu(session.native, has_kineto_run, hang_seconds)
            except _native.Error as error:
                session.warn(f"GPU work is not recorded, and host recording goes on: {error}")
                return
            session.native.add_version("cuda", str(torch.version.cuda))
            if (library := self._gpu.library_path()) is not None:
                self._set_variable(NVTX_VARIABLE, str(library))
            session.read_memory = _read_memory
            session.before_reading.append(self._gpu.flush)
            self._gpu.set_detail(self._detail)

    def _stop(self) -> None:
        if self._gpu is not None and self._session.is_recording:
            self._gpu.release()
        self._gpu = None

    def _set_detail(self, detail: Detail) -> None:
        self._detail = detail
        if self._gpu is not None:
            self._gpu.set_detail(detail)

    def _make_way_for(self, module: str) -> None:
        if module == STRAGGLER_DETECTOR_MODULE:
            self._give_up_cupti(STRAGGLER_DETECTOR)
            return
        cuspy = sys.modules[CUSPY_MODULE]
        if cuspy.has_live_subscription():
            self._give_up_cupti(CUSPY)
        else:
            self._session.wrap(cuspy.cupti_python._PyLibCupti, "subscribe", self._before_cuspy)

    def _before_cuspy(self, subscribe: Callable[..., int], *args: Any, **kwargs: Any) -> int:
        with self._session.sparing_the_job("GPU work"):
            self._give_up_cupti(CUSPY)
        return subscribe(*args, **kwargs)

    def _give_up_cupti(self, reason: str) -> None:
        GpuSource._why_cupti_is_gone = reason
        # Readers know this sentence, and the one about lending, as a loss of data. Neither may be reworded.
        self._session.warn("GPU work is missing from when marey left CUPTI to another tool", aloud=False)
        self._session.warn(f"GPU work is not recorded from here on, and host recording goes on: {reason}")
        self._stop()

    def _lend(self) -> None:
        self._is_lent = GpuSource._has_kineto_run = True
        self._session.warn("GPU work is missing wherever torch.profiler was running, since it needs CUPTI for itself")
        if self._gpu is not None:
            self._gpu.release()
        self._gap = _native.begin_span("CUPTI lent to torch.profiler", "annotation")

    def _before_kineto(
        self, prepare: Callable[..., Any], config: Any, activities: Any, *args: Any, **kwargs: Any
    ) -> Any:
        with self._session.sparing_the_job("GPU work"):
            if (
                torch.profiler.ProfilerActivity.CUDA in activities
                and not self._is_lent
                and self._why_cupti_is_gone is None
            ):
                self._lend()
        return prepare(config, activities, *args, **kwargs)

    def _after_kineto(self, disable: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = disable(*args, **kwargs)
        if self._is_lent:
            self._is_lent = False
            _native.end_span(self._gap, "annotation")
            with self._session.sparing_the_job("GPU work"):
                if _does_kineto_tear_down():
                    self._give_up_cupti(TEARDOWN)
                elif self._gpu is not None:
                    self._gpu.resume()
                elif torch.cuda.is_initialized():
                    self._start()
        return result

    def _around_capture_begin(self, begin: Callable[..., None], graph: Any, *args: Any, **kwargs: Any) -> None:
        # A replay fires no operator, so the capture is the only chance to learn their names.
        self._session.announce("full")
        try:
            begin(graph, *args, **kwargs)
        except BaseException:
            self._session.announce(self._session.detail)
            raise
        self._capture = self._graphs[graph] = next(_graph_ids)
        weakref.finalize(graph, _native.graph_event, self._capture, "destroyed").atexit = False
        _native.graph_event(self._capture, "began")

    def _around_capture_end(self, end: Callable[..., None], graph: Any, *args: Any, **kwargs: Any) -> None:
        if self._capture is not None:
            _native.graph_event(self._capture, "ending")
            self._capture = None
        try:
            end(graph, *args, **kwargs)
        finally:
            self._session.announce(self._session.detail)

    def _around_replay(self, replay: Callable[..., None], graph: Any, *args: Any, **kwargs: Any) -> None:
        identity = self._graphs.get(graph, 0)
        _native.graph_event(identity, "replaying")
        replay(graph, *args, **kwargs)
        if identity in self._graphs_that_step and not self._session.is_stepped_by_hand:
            self._session.mark()


def _does_kineto_tear_down() -> bool:
    return os.environ.get("TEARDOWN_CUPTI") == "1"


def _read_memory() -> tuple[int, int] | None:
    try:
        allocated = torch._C._cuda_memoryStats(torch._C._cuda_getDevice())["allocated_bytes"]["all"]
        return allocated["current"], allocated["peak"]
    except (KeyError, RuntimeError):  # a pluggable allocator keeps no statistics
        return None
