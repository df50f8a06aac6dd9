"""What can be recorded on this machine."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from marey import _native
from marey._record.settings import is_disabled

_FIRST_NCCL_WITH_PLUGIN = (2, 26)
_NOT_RUN_ON_A_GPU = (
    "timing light steps by CUDA events",
    "the native hook on NCCL's collectives",
    "turning CUPTI off and on between steps, and detaching it",
    "tracking a GPU's allocations, and those that fail",
    "recording a CUDA program without PyTorch",
)


def doctor() -> dict[str, Any]:
    """What `marey doctor --json` prints. It imports torch and starts CUDA."""
    probes = {"operators": _operators, "collectives": _collectives, "events": _events, "cupti": _cupti, "nccl": _nccl}
    warnings = ["MAREY_DISABLE is set, so nothing will be recorded"] if is_disabled() else []
    sources = {name: _run(probe) for name, probe in probes.items()}
    return {"sources": sources, "not_run_on_a_gpu": list(_NOT_RUN_ON_A_GPU), "warnings": warnings}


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

    from marey._record.pytorch.collectives import prepare

    if not dist.is_available():
        raise _native.Error("this torch was built without torch.distributed")
    prepare()
    return "with group, sequence, bytes and peer"


def _require_cuda() -> None:
    import torch

    if torch.version.cuda is None:
        raise _native.Error("this torch was built without CUDA")


def _events() -> str:
    _require_cuda()
    _native.probe_events()
    return "the GPU's times in light steps"


def _cupti() -> str:
    _require_cuda()
    version, is_detached = _native.probe_cupti()
    afterwards = "is detached after them" if is_detached else "stays attached after them, which slows every CUDA call"
    return f"kernels, copies and stream waits in full steps, from CUPTI {version}. It {afterwards}"


def _nccl() -> str:
    import torch

    from marey._record.nccl_plugin import find_other_plugin

    _cupti()
    version = torch.cuda.nccl.version()
    name = f"NCCL {'.'.join(map(str, version))}"
    fallback = "collectives are recorded without algorithm and protocol"
    if version[:2] < _FIRST_NCCL_WITH_PLUGIN:
        raise _native.Error(f"{name} is older than 2.26 and has no usable profiler plugin; {fallback}")
    if (other := find_other_plugin()) is not None:
        raise _native.Error(f"{other} keeps NCCL's one place for a profiler plugin; {fallback}")
    return f"algorithm and protocol, through the profiler plugin of {name}"
