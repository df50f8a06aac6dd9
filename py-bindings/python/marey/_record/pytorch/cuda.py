"""GPU work: when its recording starts, and when CUPTI is lent or left to another tool."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import torch

from marey import _native
from marey._record import nccl_plugin
from marey._record.pytorch import memory
from marey._record.pytorch.cuda_graphs import CudaGraphs
from marey._record.session import Session
from marey._record.settings import hang_seconds, tuning_variable
from marey._record.tracers import is_compiling

# The libraries whose calls into CUDA light steps are timed at. The first also calls NCCL.
CALLERS = ["libtorch_cuda.so", "libc10_cuda.so", "libtorch_python.so"]
DETACH_VARIABLE = "MAREY_DETACH_CUPTI"

_NVTX_VARIABLE = "NVTX_INJECTION64_PATH"
# The allocator's statistics come as a large dictionary, so light steps read them at most this often.
_MEMORY_INTERVAL_SECONDS = 0.1

# This module is imported when the detector is made. The detector takes CUPTI's buffers with no subscription, turns
# kernel records off after each of its sections, and finalizes CUPTI at its end.
_STRAGGLER_DETECTOR_MODULE = "nvrx_cupti_module"
_LOST_TO_STRAGGLER_DETECTOR = "the straggler detector of nvidia-resiliency-ext needs CUPTI for itself"
# Cuspy subscribes outside `_prepare_profiler`, and CUPTI cannot go back from Cuspy's kind of records to ours.
_CUSPY_MODULE = "torch.profiler._cuspy.core"
_LOST_TO_CUSPY = "torch.profiler's Cuspy backend needs CUPTI for itself"
# Kineto finalizes CUPTI from a thread of its own, some time after it has stopped. Nothing says when that is over.
_LOST_TO_TEARDOWN = "torch.profiler shuts CUPTI down when it stops, since TEARDOWN_CUPTI=1 is set"

# The kernels of these wait for other ranks, and are not launched through NCCL.
_WAITING_MODULES = "deep_ep", "pplx_kernels", "nvshmem.core"
_SYMMETRIC_MEMORY_MODULE = "torch.distributed._symmetric_memory"


def attach(session: Session) -> GpuSource | None:
    return GpuSource(session) if torch.version.cuda is not None else None


class GpuSource:
    """Has the GPU recorded from the moment that the job starts CUDA, and says when CUPTI is another tool's."""

    _has_kineto_run: ClassVar[bool] = False
    # Why no recording in this process may use CUPTI any more.
    _why_cupti_is_gone: ClassVar[str | None] = None
    # The latest source that was made before the job started CUDA.
    _waiting: ClassVar[GpuSource | None] = None

    def __init__(self, session: Session) -> None:
        self._session = session
        self._has_started = False
        self._is_lent = False
        # The key of the span that shows when CUPTI was lent.
        self._lending_span = 0
        self._next_memory_reading = 0.0
        if nccl_plugin.find_other_plugin() is None:
            self._set_variable(nccl_plugin.VARIABLE, nccl_plugin.NAME)
        session.when_each_imported([_STRAGGLER_DETECTOR_MODULE, _CUSPY_MODULE], self._make_way_for)
        session.when_each_imported(_WAITING_MODULES, lambda _: _native.note_hidden_waiting())
        session.when_imported(_SYMMETRIC_MEMORY_MODULE, self._watch_symmetric_memory)
        session.wrap(torch.autograd.profiler, "_prepare_profiler", self._before_kineto)
        session.wrap(torch.autograd.profiler, "_disable_profiler", self._after_kineto)
        session.on_detail.append(lambda _: self._warn_if_kernels_are_missed())
        self.graphs = CudaGraphs(session)
        self._start_with_cuda()

    def _start_with_cuda(self) -> None:
        """marey must not start CUDA itself: a process that has started it cannot fork children that use it.

        PyTorch keeps each queued call for good, so all of a process's recordings share one.
        """
        is_queued = GpuSource._waiting is not None
        GpuSource._waiting = self
        if not is_queued:
            torch.cuda._lazy_call(GpuSource._start_waiting_source)

    @staticmethod
    def _start_waiting_source() -> None:
        source = GpuSource._waiting
        GpuSource._waiting = None
        if source is not None:
            source._start()

    def _set_variable(self, name: str, value: str) -> None:
        """A user's own plugin or tool keeps its place."""
        if name not in os.environ:
            os.environ[name] = value
            self._session.undo_at_end(lambda: os.environ.pop(name, None))

    def _start(self) -> None:
        session = self._session
        if not session.is_recording:
            return
        self._has_started = True
        with session.sparing_the_job("GPU work"):
            if torch.autograd.profiler._is_profiler_enabled:
                self._lend()
            elif torch.autograd.profiler.KinetoStepTracker._step_dict:
                GpuSource._has_kineto_run = True
            if self._has_kineto_run and _does_kineto_tear_down():
                GpuSource._why_cupti_is_gone = _LOST_TO_TEARDOWN
            always_detaches = bool(tuning_variable(DETACH_VARIABLE))
            library = session.native.attach_gpu(CALLERS, self._cupti_access(), hang_seconds(), always_detaches)
            session.native.add_version("cuda", str(torch.version.cuda))
            if library is not None:
                self._set_variable(_NVTX_VARIABLE, str(library))
            session.read_memory = self._read_memory
            self._warn_if_kernels_are_missed()
        with session.sparing_the_job("a GPU's allocations"):
            session.native.watch_allocators(has_cuda=True)
            memory.watch_for_device_failures()

    def _read_memory(self) -> tuple[int, int, int] | None:
        now = time.monotonic()
        if self._session.detail != "full" and now < self._next_memory_reading:
            return None
        self._next_memory_reading = now + _MEMORY_INTERVAL_SECONDS
        try:
            return memory.read_device(torch._C._cuda_getDevice())
        except (KeyError, RuntimeError):  # a pluggable allocator keeps no statistics
            return None

    def _watch_symmetric_memory(self) -> None:
        """PyTorch imports that module by itself, so only its use shows that the job has such kernels."""

        def note_use(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if not is_compiling():
                _native.note_hidden_waiting()
            return original(*args, **kwargs)

        for name in "rendezvous", "get_symm_mem_workspace":
            self._session.wrap(sys.modules[_SYMMETRIC_MEMORY_MODULE], name, note_use)

    # Other clients of CUPTI

    def _cupti_access(self) -> Literal["free", "after_kineto", "taken"]:
        if self._is_lent or self._why_cupti_is_gone is not None:
            return "taken"
        return "after_kineto" if self._has_kineto_run else "free"

    def _pass_on_access(self) -> None:
        if self._session.is_recording:
            self._session.native.set_cupti_access(self._cupti_access())
            self._warn_if_kernels_are_missed()

    def _warn_if_kernels_are_missed(self) -> None:
        """A light recording never wants CUPTI, so it loses nothing to another tool."""
        session = self._session
        if not self._has_started or not session.is_recording or not session.native.wants_kernels():
            return
        if self._why_cupti_is_gone is not None:
            session.warn(f"kernels are not recorded, so the GPU is timed as in light steps: {self._why_cupti_is_gone}")
        elif self._is_lent:
            session.warn("kernels are not recorded while torch.profiler runs, since it needs CUPTI for itself")

    def _make_way_for(self, module: str) -> None:
        if module == _STRAGGLER_DETECTOR_MODULE:
            self._give_up_cupti(_LOST_TO_STRAGGLER_DETECTOR)
            return
        cuspy = sys.modules[_CUSPY_MODULE]
        if cuspy.has_live_subscription():
            self._give_up_cupti(_LOST_TO_CUSPY)
        else:
            self._session.wrap(cuspy.cupti_python._PyLibCupti, "subscribe", self._before_cuspy)

    def _before_cuspy(self, subscribe: Callable[..., int], *args: Any, **kwargs: Any) -> int:
        with self._session.sparing_the_job("GPU work"):
            self._give_up_cupti(_LOST_TO_CUSPY)
        return subscribe(*args, **kwargs)

    def _give_up_cupti(self, reason: str) -> None:
        GpuSource._why_cupti_is_gone = reason
        self._pass_on_access()

    def _lend(self) -> None:
        self._is_lent = True
        GpuSource._has_kineto_run = True
        self._pass_on_access()
        self._lending_span = _native.begin_span("CUPTI lent to torch.profiler", "annotation")

    def _before_kineto(
        self, prepare: Callable[..., Any], config: Any, activities: Any, *args: Any, **kwargs: Any
    ) -> Any:
        with self._session.sparing_the_job("GPU work"):
            needs_cupti = torch.profiler.ProfilerActivity.CUDA in activities
            if needs_cupti and not self._is_lent and self._why_cupti_is_gone is None:
                self._lend()
        return prepare(config, activities, *args, **kwargs)

    def _after_kineto(self, disable: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = disable(*args, **kwargs)
        if self._is_lent:
            self._is_lent = False
            _native.end_span(self._lending_span, "annotation")
            with self._session.sparing_the_job("GPU work"):
                if _does_kineto_tear_down():
                    GpuSource._why_cupti_is_gone = _LOST_TO_TEARDOWN
                self._pass_on_access()
        return result


def _does_kineto_tear_down() -> bool:
    return os.environ.get("TEARDOWN_CUPTI") == "1"
