"""The library that records a CUDA program without PyTorch, and how it is kept out of the way of Python's recorder."""

from __future__ import annotations

import os
import sys

# `marey.h` finds the library by this one.
_LIBRARY_VARIABLE = "MAREY_INJECTED_LIBRARY"
_CUDA_VARIABLE = "CUDA_INJECTION64_PATH"
_NVTX_VARIABLE = "NVTX_INJECTION64_PATH"
_NCCL_VARIABLE = "NCCL_PROFILER_PLUGIN"
# The library's soname. NCCL 2.27.3 ignores an absolute path.
_NCCL_NAME = "libnccl-profiler-marey-inject.so"

# The library may have been loaded before its variables were taken away.
_has_withdrawn = False


def get_include() -> str:
    """The folder of `marey.h`, with which a C or C++ program marks steps and spans."""
    return os.path.join(os.path.dirname(__file__), "include")


def variables() -> dict[str, str]:
    """What makes CUDA, NVTX and NCCL load the library. Another tool that has one of those places keeps it."""
    from marey._record.nccl_plugin import find_other_plugin

    library = os.path.join(os.path.dirname(os.path.dirname(__file__)), "libmarey_inject.so")
    wanted = {_LIBRARY_VARIABLE: library}
    wanted |= {name: library for name in (_CUDA_VARIABLE, _NVTX_VARIABLE) if not os.environ.get(name)}
    if _CUDA_VARIABLE in wanted and find_other_plugin() is None:
        wanted[_NCCL_VARIABLE] = _NCCL_NAME
    return wanted


def withdraw() -> None:
    """Keeps the library from being loaded, here and in the processes that this one starts."""
    global _has_withdrawn
    _has_withdrawn |= _LIBRARY_VARIABLE in os.environ
    ours = {os.environ.get(_LIBRARY_VARIABLE), _NCCL_NAME}
    for name in _LIBRARY_VARIABLE, _CUDA_VARIABLE, _NVTX_VARIABLE, _NCCL_VARIABLE:
        if name in os.environ and os.environ[name] in ours:
            del os.environ[name]


def take_over() -> bool:
    """Ends the library's recording of this process. Returns whether Python's must record the GPU in its place."""
    if _LIBRARY_VARIABLE not in os.environ and not _has_withdrawn:
        return False
    import ctypes

    withdraw()
    try:
        give_way = ctypes.CDLL(_NCCL_NAME, os.RTLD_NOLOAD).marey_injected_give_way
    except OSError:
        return False
    give_way.restype = ctypes.c_bool
    # With torch, the GPU is recorded once torch uses it.
    return bool(give_way()) and "torch" not in sys.modules
