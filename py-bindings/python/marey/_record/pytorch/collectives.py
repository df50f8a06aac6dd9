"""Every call into a process group, seen at the dispatcher, through which DDP's reducer and FSDP pass too."""

from __future__ import annotations

import functools
from typing import Any, Literal

import torch
import torch.distributed as dist

from marey import _native
from marey._record.pytorch.cuda import GpuSource
from marey._record.pytorch.groups import Group, Groups
from marey._record.session import Session
from marey._record.tracers import hide_from_compiler

# Where the recorder will see a collective run: on a Gloo worker, on the device, in a CUDA graph, in the call itself, or
# nowhere.
Carrier = Literal["gloo", "device", "captured", "call", "unseen"]

# The format's name for each c10d operator, and the position of the argument whose bytes count.
_OPERATORS: dict[str, tuple[str, int | None]] = {
    "allreduce_": ("all_reduce", 0),
    "allreduce_coalesced_": ("all_reduce", 0),
    "allgather_": ("all_gather", 1),
    "_allgather_base_": ("all_gather", 1),
    "allgather_coalesced_": ("all_gather", 1),
    "allgather_into_tensor_coalesced_": ("all_gather", 1),
    "reduce_scatter_": ("reduce_scatter", 1),
    "_reduce_scatter_base_": ("reduce_scatter", 1),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", 1),
    "alltoall_": ("all_to_all", 1),
    "alltoall_base_": ("all_to_all", 1),
    "broadcast_": ("broadcast", 0),
    "reduce_": ("reduce", 0),
    "gather_": ("gather", 1),
    "gather_into_tensor_": ("gather", 1),
    "scatter_": ("scatter", 0),
    "barrier": ("barrier", None),
    "monitored_barrier_": ("barrier", None),
    "send": ("send", 0),
    "recv_": ("recv", 0),
    "recv_any_source_": ("recv", 0),
}


_listener: _Listener | None = None


def attach(session: Session, gpu: GpuSource | None) -> None:
    global _listener
    if not dist.is_available():
        return
    groups = Groups(session)
    install_kernels()
    _listener = _Listener(session, groups, gpu)
    session.undo_at_end(_detach)


def _detach() -> None:
    global _listener
    _listener = None


@functools.cache
def install_kernels() -> torch.library.Library:
    """Puts a kernel in front of each c10d operator.

    The cache keeps the library, and so the kernels, for good: a thread may be inside a kernel, or waiting for the GIL
    to enter one, at any time.
    """
    library = torch.library.Library("c10d", "IMPL")
    for name in _OPERATORS:
        if hasattr(torch.ops.c10d, name):
            library.impl(name, _kernel_for(_Operator(name)), "BackendSelect", with_keyset=True)
    return library


def _kernel_for(operator: _Operator) -> Any:
    later_keys = torch._C._dispatch_keyset_full_after(torch.DispatchKey.BackendSelect)
    redispatch = operator.overload.redispatch

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        listener = _listener
        if listener is None or not listener.launch(operator, keys, args):
            return redispatch(keys & later_keys, *args, **kwargs)
        has_failed = True
        try:
            result = redispatch(keys & later_keys, *args, **kwargs)
            has_failed = False
        finally:
            _native.collective_returned(has_failed)
        return result

    return hide_from_compiler(kernel)


class _Operator:
    """A c10d operator, and the positions of its arguments."""

    def __init__(self, name: str) -> None:
        self.overload = getattr(torch.ops.c10d, name).default
        self.op, self.payload_at = _OPERATORS[name]
        self.blocks = name == "monitored_barrier_"
        positions = {argument.name: index for index, argument in enumerate(self.overload._schema.arguments)}
        self.group_at = positions["process_group"]
        self.peer_at = next((positions[key] for key in ("dst", "src", "root_rank") if key in positions), None)
        self.tag_at = positions.get("tag")


class _Listener:
    def __init__(self, session: Session, groups: Groups, gpu: GpuSource | None) -> None:
        self._session = session
        self._groups = groups
        self._gpu = gpu

    def launch(self, operator: _Operator, keys: Any, args: tuple[Any, ...]) -> bool:
        """Records the launch of a collective. False if the call is not recorded."""
        try:
            if keys.has(torch.DispatchKey.Meta):
                return False
            process_group = dist.ProcessGroup.unbox(args[operator.group_at])
            group = self._groups.look_up(process_group)
            payload = (0, "") if operator.payload_at is None else _measure(args[operator.payload_at])
            peer = None
            if operator.peer_at is not None and group.ranks:
                peer = group.ranks[args[operator.peer_at]]
            tag = 0 if operator.tag_at is None else args[operator.tag_at]
            backend = group.gpu_backend if keys.has(torch.DispatchKey.CUDA) else group.cpu_backend
            carrier = self._carrier(operator, group, backend)
            is_batched = carrier != "gloo" and process_group in dist.distributed_c10d._world.pg_coalesce_state
            _native.launch_collective(operator.op, group.name, payload, peer, tag, carrier, is_batched)
        except Exception as error:
            self._session.warn_of(error, f"some {operator.op} calls cannot be recorded")
            return False
        return True

    def _carrier(self, operator: _Operator, group: Group, backend: str) -> Carrier:
        if operator.blocks:
            return "call"
        if backend == "gloo":
            return "gloo"
        if len(group.ranks) == 1 and operator.op not in ("send", "recv"):
            return "call"
        if backend.startswith("nccl") and self._gpu is not None:
            return self._gpu.carrier_of_collective()
        self._session.warn(f"collectives on the {backend} backend are recorded without their durations")
        return "unseen"


def _measure(payload: Any) -> tuple[int, str]:
    """The bytes in a tensor or in nested lists of them, or -1 where that is not known, and their dtype."""
    if isinstance(payload, torch.Tensor):
        size = payload.nbytes if payload.layout is torch.strided else -1
        return size, str(payload.dtype).removeprefix("torch.")
    if len(payload) == 1:
        return _measure(payload[0])
    if not payload:
        return 0, ""
    sizes, dtypes = zip(*map(_measure, payload), strict=True)
    return -1 if min(sizes) < 0 else sum(sizes), dtypes[0]
