"""Sets up the native kernels that see every call into a process group. Python runs only at a group's first call."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from marey import _native
from marey._record.pytorch import dispatch_keys
from marey._record.pytorch.groups import Groups
from marey._record.pytorch.self_tests import on_fresh_thread
from marey._record.session import Detail, Session
from marey._record.tracers import hide_from_compiler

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

_groups: Groups | None = None


class _Operator(NamedTuple):
    """A c10d operator, and the positions of its arguments."""

    name: str
    op: str
    argument_count: int
    group_at: int
    payload_at: int | None
    peer_at: int | None
    tag_at: int | None
    blocks: bool


def attach(session: Session, has_gpu: bool) -> None:
    global _groups
    if not dist.is_available():
        return
    groups = Groups(session, has_gpu)
    operators, _ = prepare()
    _groups = groups
    session.undo_at_end(_detach)

    def hook_while_recorded(detail: Detail) -> None:
        with session.sparing_the_job("collectives"):
            if detail == "off":
                _native.unhook_collectives()
            else:
                _native.hook_collectives(operators)

    if session.settings.detail == "off":
        session.on_detail.append(hook_while_recorded)
    else:
        # Collectives outside the recorded steps are counted too.
        _native.hook_collectives(operators)


def _detach() -> None:
    global _groups
    _native.unhook_collectives()
    _groups = None


@functools.cache
def prepare() -> tuple[list[_Operator], torch.library.Library]:
    """Raises if collectives cannot be recorded. The cache keeps the library, and so its kernels, for good."""
    on_fresh_thread(_self_test)
    operators = [_describe(name) for name in _OPERATORS if hasattr(torch.ops.c10d, name)]
    library = torch.library.Library("c10d", "IMPL")
    for operator in operators:
        if torch._C._dispatch_has_kernel_for_dispatch_key(f"c10d::{operator.name}", "BackendSelect"):
            raise _native.Error(f"another tool has a kernel in front of c10d::{operator.name}")
        library.impl(operator.name, _first_call_kernel(operator), dispatch_keys.UNUSED, with_keyset=True)
    return operators, library


def _describe(name: str) -> _Operator:
    arguments = getattr(torch.ops.c10d, name).default._schema.arguments
    positions = {argument.name: index for index, argument in enumerate(arguments)}
    op, payload_at = _OPERATORS[name]
    return _Operator(
        name=name,
        op=op,
        argument_count=len(arguments),
        group_at=positions["process_group"],
        payload_at=payload_at,
        peer_at=next((positions[key] for key in ("dst", "src", "root_rank") if key in positions), None),
        tag_at=positions.get("tag"),
        blocks=name == "monitored_barrier_",
    )


def _first_call_kernel(operator: _Operator) -> Any:
    """The native kernel hands this a call whose group it does not know, and gets the call back."""
    redispatch = getattr(torch.ops.c10d, operator.name).default.redispatch

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        groups = _groups
        if groups is not None:
            groups.introduce(args[operator.group_at], dispatch_keys.route_of(keys).is_on_gpu)
        return redispatch(keys, *args, **kwargs)

    return hide_from_compiler(kernel)


def _self_test() -> None:
    """Sends tensors and a group through a native kernel, for the collector to find in what PyTorch hands it."""
    tensors = [torch.empty(105, dtype=dtype, device="cpu") for dtype in (torch.float32, torch.float64)]
    group: Any = dist.ProcessGroup(0, 1)
    arrivals: list[bool] = []

    def call_probe() -> bool:
        torch.ops.marey.probe(tensors, group.boxed())
        return bool(arrivals)

    with torch.library._scoped_library("marey", "FRAGMENT") as library:
        library.define("probe(Tensor[] tensors, __torch__.torch.classes.c10d.ProcessGroup group) -> ()")
        library.impl("probe", lambda *_: arrivals.append(True), "CPU")
        addresses = [tensor._cdata for tensor in tensors]
        _native.test_collective_hook(addresses, group._id(), dispatch_keys.describe(), call_probe)
