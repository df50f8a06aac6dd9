"""How this torch numbers its dispatch keys, for the native kernels that pass calls on."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch

# No call has this key, so a kernel that is kept under it costs nothing.
UNUSED = "TESTING_ONLY_GenericMode"

_Key: Any = torch.DispatchKey
_Native: Any = torch._C


class Route(NamedTuple):
    """Where a call goes after marey's kernel."""

    key: int
    is_on_gpu: bool
    is_dense: bool
    is_meta: bool


class DispatchKeys(NamedTuple):
    backend_select: int
    unused: int
    # The bits of a set that are dispatched after BackendSelect.
    later: int
    # The lowest bits of a set stand for backends, and the others for kinds of tensor.
    backend_bits: int
    # By the length in bits of a set's kinds, and then by that of its backends.
    routes: list[list[Route]]


def describe() -> DispatchKeys:
    later = _Native._dispatch_keyset_full_after(_Key.BackendSelect).raw_repr()
    kinds = [0, *(1 << bit for bit in range(_backend_bits(), later.bit_length()))]
    backends = [0, *(1 << bit for bit in range(_backend_bits()))]
    return DispatchKeys(
        backend_select=int(_Key.BackendSelect),
        unused=int(_Native._parse_dispatch_key(UNUSED)),
        later=later,
        backend_bits=_backend_bits(),
        routes=[[route_of(_Native.DispatchKeySet.from_raw_repr(kind | it)) for it in backends] for kind in kinds],
    )


def route_of(keys: Any) -> Route:
    """Of a set's highest kind and its highest backend."""
    backends = keys.raw_repr() & ((1 << _backend_bits()) - 1)
    backend = 1 << backends.bit_length() >> 1
    return Route(
        key=int(keys.highestPriorityTypeId()),
        is_on_gpu=bool(backend & _bits_of(_Key.CUDA)),
        is_dense=keys.raw_repr() >> _backend_bits() == 1,
        is_meta=bool(backend & _bits_of(_Key.Meta)),
    )


def _backend_bits() -> int:
    # Dense tensors are the first kind.
    return _bits_of(_Key.CPU).bit_length() - 1


@functools.cache
def _bits_of(key: Any) -> int:
    return int(_Native.DispatchKeySet(key).raw_repr())
