"""What can be recorded on this machine."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from marey import _native
from marey._record.settings import is_disabled

_FIRST_NCCL_WITH_PLUGIN = (2, 26)


def doctor() -> dict[str, Any]:
    """What `marey doctor --json` prints. It imports torch and starts CUDA."""
    probes = {"operators": _operators, "collectives": _collectives, "cupti": _cupti, "nccl": _nccl}
    warnings = ["MAREY_DISABLE is set, so nothing will be recorded"] if is_disabled() else []
    return {"sources": {name: _run(probe) for name, probe in probes.items()}, "warnings": warnings}


def _run(probe: Callable[[], str]) -> dict[str, Any]:
    try:
        if sys.platform != "linux":
            raise _native.Error("recording needs Linux")
        return {"available": True, "reason": probe()}
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "torch":
            return {"available": False, "reason": "torch is not installed in this Python"}
        return {"available": False, "reason": str(error)}


def _operators() -> str:
    import torch

    from marey._record.pytorch.operators import describe_limits

    return describe_limits() or f"with shapes, from torch {torch.__version__}"


def _collectives() -> str:
    import torch.distributed as dist

    from marey._record.pytorch.collectives import install_kernels

    if not dist.is_available():
        raise _native.Error("this torch was built without torch.distributed")
    install_kernels()
    return "with group, sequence, bytes and peer"


def _cupti() -> str:
    import torch

    if torch.version.cuda is None:
        raise _native.Error("this torch was built without CUDA")
    return f"kernels, copies and stream waits, from CUPTI {_native.probe_cupti()}"


def _nccl() -> str:
    import torch

    from marey._record.pytorch.nccl_plugin import find_other_plugin

    _cupti()
    version = torch.cuda.nccl.version()
    name = f"NCCL {'.'.join(map(str, version))}"
    fallback = "collectives are recorded without algorithm and protocol"
    if version[:2] < _FIRST_NCCL_WITH_PLUGIN:
        raise _native.Error(f"{name} is older than 2.26 and has no usable profiler plugin; {fallback}")
    if (other := find_other_plugin()) is not None:
        raise _native.Error(f"{other} keeps NCCL's one place for a profiler plugin; {fallback}")
    return f"algorithm and protocol, through the profiler plugin of {name}"
