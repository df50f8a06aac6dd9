"""GPU work: when CUPTI is attached, and when it is lent or left to another tool."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import torch

from marey import _native
from marey._record.detail import Detail
from marey._record.pytorch import nccl_plugin
from marey._record.pytorch.cuda_graphs import CudaGraphs
from marey._record.session import Session
from marey._record.settings import tuning_variable

_NVTX_VARIABLE = "NVTX_INJECTION64_PATH"
_DEFAULT_HANG_SECONDS = 30

# This module is imported when the detector is made. The detector takes CUPTI's buffers with no subscription, turns
# kernel records off after each of its sections, and finalizes CUPTI at its end.
_STRAGGLER_DETECTOR_MODULE = "nvrx_cupti_module"
_LOST_TO_STRAGGLER_DETECTOR = "the straggler detector of nvidia-resiliency-ext needs CUPTI for itself"
# Cuspy subscribes outside `_prepare_profiler`, and CUPTI cannot go back from Cuspy's kind of records to ours.
_CUSPY_MODULE = "torch.profiler._cuspy.core"
_LOST_TO_CUSPY = "torch.profiler's Cuspy backend needs CUPTI for itself"
# Kineto finalizes CUPTI from a thread of its own, some time after it has stopped. Nothing says when that is over.
_LOST_TO_TEARDOWN = "torch.profiler shuts CUPTI down when it stops, since TEARDOWN_CUPTI=1 is set"


def attach(session: Session) -> GpuSource | None:
    return GpuSource(session) if torch.version.cuda is not None else None


class GpuSource:
    """Holds CUPTI from the moment that the job starts CUDA, and lends it while torch.profiler (Kineto) runs."""

    _has_kineto_run: ClassVar[bool] = False
    # Why no recording in this process may use CUPTI any more.
    _why_cupti_is_gone: ClassVar[str | None] = None

    def __init__(self, session: Session) -> None:
        self._session = session
        self._gpu: _native.Gpu | None = None
        self._detail: Detail = "off"
        self._is_lent = False
        # The key of the span that shows when CUPTI was lent.
        self._lending_span = 0
        self._has_communicated = False
        session.on_detail.append(self._set_detail)
        session.after_mark.append(lambda: self._set_detail(self._detail))
        session.undo_at_end(self._stop)
        if nccl_plugin.find_other_plugin() is None:
            self._set_variable(nccl_plugin.VARIABLE, nccl_plugin.NAME)
        session.when_each_imported([_STRAGGLER_DETECTOR_MODULE, _CUSPY_MODULE], self._make_way_for)
        session.wrap(torch.autograd.profiler, "_prepare_profiler", self._before_kineto)
        session.wrap(torch.autograd.profiler, "_disable_profiler", self._after_kineto)
        self.graphs = CudaGraphs(session)
        # marey must not start CUDA before the job does: a process that has started it cannot fork children that use it.
        torch.cuda._lazy_call(self._start)

    def carrier_of_collective(self) -> Literal["device", "captured", "unseen"]:
        if self._gpu is None or self._is_lent:
            return "unseen"
        if not self._has_communicated:
            self._has_communicated = True
            self._gpu.watch_communication()
            with contextlib.suppress(Exception):
                self._session.native.add_version("nccl", ".".join(map(str, torch.cuda.nccl.version())))
        return "captured" if self.graphs.is_capturing() else "device"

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
                self._give_up_cupti(_LOST_TO_TEARDOWN)
                return
            self._attach_cupti(has_kineto_run)

    def _attach_cupti(self, has_kineto_run: bool) -> None:
        session = self._session
        hang_seconds = tuning_variable("MAREY_HANG_SECONDS") or _DEFAULT_HANG_SECONDS
        try:
            self._gpu = _native.Gpu(session.native, has_kineto_run, hang_seconds)
        except _native.Error as error:
            session.warn(f"GPU work is not recorded, and host recording goes on: {error}")
            return
        session.native.add_version("cuda", str(torch.version.cuda))
        library = self._gpu.library_path()
        if library is not None:
            self._set_variable(_NVTX_VARIABLE, str(library))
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
        # Readers know this sentence, and the one about lending, as a loss of data. Neither may be reworded.
        self._session.note("GPU work is missing from when marey left CUPTI to another tool")
        self._session.warn(f"GPU work is not recorded from here on, and host recording goes on: {reason}")
        self._stop()

    def _lend(self) -> None:
        self._is_lent = True
        GpuSource._has_kineto_run = True
        self._session.warn("GPU work is missing wherever torch.profiler was running, since it needs CUPTI for itself")
        if self._gpu is not None:
            self._gpu.release()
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
                    self._give_up_cupti(_LOST_TO_TEARDOWN)
                elif self._gpu is not None:
                    self._gpu.resume()
                elif torch.cuda.is_initialized():
                    self._start()
        return result


def _does_kineto_tear_down() -> bool:
    return os.environ.get("TEARDOWN_CUPTI") == "1"


def _read_memory() -> tuple[int, int] | None:
    try:
        allocated = torch._C._cuda_memoryStats(torch._C._cuda_getDevice())["allocated_bytes"]["all"]
        return allocated["current"], allocated["peak"]
    except (KeyError, RuntimeError):  # a pluggable allocator keeps no statistics
        return None
