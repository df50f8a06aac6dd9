"""The memory of tensors. The collector sees blocks come and go, and is told here which of them are the model's."""

from __future__ import annotations

import contextlib
import functools
import sys
import time
import traceback
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from marey import _native
from marey._record.pytorch.modules import ModuleNames
from marey._record.session import Detail, Session

# A job may run out of memory on purpose, again and again.
_FAILURE_LISTING_INTERVAL_SECONDS = 1.0
# Of the lists and dictionaries in an optimizer's state, and of tensors inside tensors.
_DEEPEST = 4

_current: TensorLister | None = None


class _Held(NamedTuple):
    value: object
    category: str
    module: str


class TensorLister:
    """Lists parameters, gradients and optimizer state when the recorder asks for that, and when a GPU runs out."""

    def __init__(
        self, session: Session, names: ModuleNames | None, optimizers: Iterable[torch.optim.Optimizer]
    ) -> None:
        global _current
        self._session = session
        self._names = names
        self._optimizers = optimizers
        self._next_failure_listing = 0.0
        if not _can_read_frames():
            session.warn("this Python's frames are laid out in an unknown way, so allocations have no lines of code")
        session.native.watch_allocators(has_cuda=False)
        session.on_detail.append(self._set_detail)
        session.undo_at_end(self._finish)
        _current = self

    def _set_detail(self, detail: Detail) -> None:
        """A light step is spared even the question whether a listing is due."""
        after_mark = self._session.after_mark
        if detail == "full" and self._list_if_due not in after_mark:
            after_mark.append(self._list_if_due)
        elif detail != "full" and self._list_if_due in after_mark:
            after_mark.remove(self._list_if_due)
            self._list_if_due()

    def _finish(self) -> None:
        global _current
        _current = None
        self._list_if_due(is_at_end=True)

    def _list_if_due(self, is_at_end: bool = False) -> None:
        if self._session.is_recording and self._session.native.is_listing_due(is_at_end):
            self._list()

    def note_device_failure(self, device: int, requested: int, capacity: int, free: int) -> None:
        with self._session.sparing_the_job("a GPU's failed allocations"):
            allocated, _, reserved = read_device(device)
            _native.note_failed_allocation(device, requested, allocated, reserved, free, capacity)
            if time.monotonic() >= self._next_failure_listing:
                self._list()
                self._next_failure_listing = time.monotonic() + _FAILURE_LISTING_INTERVAL_SECONDS

    def _list(self) -> None:
        listed = set()
        # A tensor subclass or a mode of the job's must not see these calls.
        with self._session.sparing_the_job("the model's tensors"), torch._C.DisableTorchFunction():
            for value, category, module in self._held():
                for device, address, size in _storages(value, _DEEPEST):
                    if size > 0 and (device, address) not in listed:
                        listed.add((device, address))
                        _native.note_live_block(device, address, size, category, module)

    def _held(self) -> Iterator[_Held]:
        """Each dictionary is copied before it is gone through, since another thread may change it."""
        parameters: dict[int, tuple[torch.Tensor, str]] = {}
        for path, module in self._names.all_named() if self._names is not None else []:
            for parameter in list(module._parameters.values()):
                if parameter is not None:
                    parameters.setdefault(id(parameter), (parameter, path))
            yield _Held(list(module._buffers.values()), "parameters", path)
        optimizers = list(self._optimizers)
        for group in (group for optimizer in optimizers for group in optimizer.param_groups):
            for parameter in group["params"]:
                parameters.setdefault(id(parameter), (parameter, ""))

        for tensor, path in parameters.values():
            yield _Held(tensor, "parameters", path)
            if tensor.is_leaf:
                yield _Held(tensor.grad, "gradients", path)
        for optimizer in optimizers:
            for key, state in list(optimizer.state.items()):
                _, path = parameters.get(id(key), (None, ""))
                yield _Held(state, "optimizer_state", path)


def _storages(value: Any, depth: int) -> Iterator[tuple[int | None, int, int]]:
    """The device, the address and the size of each storage in `value`."""
    if isinstance(value, dict):
        inner = list(value.values())
    elif isinstance(value, list | tuple):
        inner = list(value)
    elif not isinstance(value, torch.Tensor):
        return
    elif hasattr(value, "__tensor_flatten__"):  # as a DTensor has, around its shard
        inner = [getattr(value, name) for name in value.__tensor_flatten__()[0]]
    else:
        inner = []
        if type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and (value.is_cpu or value.is_cuda):
            with contextlib.suppress(RuntimeError, NotImplementedError):  # a sparse tensor has no storage
                storage = value.untyped_storage()
                yield (value.get_device() if value.is_cuda else None), storage.data_ptr(), storage.nbytes()
    for item in inner if depth > 0 else []:
        yield from _storages(item, depth - 1)


def read_device(device: int) -> tuple[int, int, int]:
    """The bytes in tensors, their peak, and those that the allocator holds."""
    statistics = torch._C._cuda_memoryStats(device)
    allocated = statistics["allocated_bytes"]["all"]
    return allocated["current"], allocated["peak"], statistics["reserved_bytes"]["all"]["current"]


@functools.cache
def watch_for_device_failures() -> None:
    """PyTorch cannot take an observer off again. It calls one only just before it raises, with no lock held."""

    def observe(device: int, requested: int, capacity: int, free: int) -> None:
        lister = _current
        if lister is not None:
            lister.note_device_failure(device, requested, capacity, free)

    torch._C._cuda_attach_out_of_memory_observer(observe)  # type: ignore[attr-defined]


@functools.cache
def _can_read_frames() -> bool:
    """Describes this thread's stack, for the collector to find in the interpreter's memory."""

    def describe() -> bool:
        frames = [(id(frame.f_code), frame.f_lasti) for frame, _ in traceback.walk_stack(sys._getframe())]
        code = describe.__code__
        name = getattr(code, "co_qualname", code.co_name)
        return _native.find_frames(frames, id(code.co_filename), id(name), id(types.CodeType), type(code).__basicsize__)

    return describe()
