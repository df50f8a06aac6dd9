"""Every call into a process group, seen at the dispatcher, through which DDP's reducer and FSDP pass too."""

from __future__ import annotations

import os
import weakref
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from marey import _native
from marey._record.pytorch.cuda import GpuSource
from marey._record.session import Session
from marey._record.tracers import hide_from_compiler

# The format's name for each c10d operator, and the position of the argument whose bytes count.
OPERATORS: dict[str, tuple[str, int | None]] = {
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


def attach(session: Session, gpu: GpuSource | None) -> None:
    if not dist.is_available():
        return
    groups = _Groups(session)
    groups.learn_rank()
    session.before_mark.append(groups.learn_rank)
    if hasattr(dist.ProcessGroup, "reconfigure"):
        session.wrap(dist.ProcessGroup, "reconfigure", groups.around_reconfigure)
    Interposer.install()
    Interposer.listener = _Listener(session, groups, gpu)
    session.undo_at_end(lambda: setattr(Interposer, "listener", None))


def _rendezvous() -> str | None:
    """A digest of where the job's store is, since traces get shared."""
    store: Any = dist.distributed_c10d._get_default_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    place = os.path.realpath(store.path) if hasattr(store, "path") else getattr(store, "port", None)
    return None if place is None else f"{zlib.crc32(os.fsencode(str(place))):08x}"


@dataclass(frozen=True)
class _Group:
    name: str
    ranks: list[int]
    # By whether the tensors are on a GPU.
    backends: dict[bool, str]


class _Groups:
    # The name and members of each group that has been reconfigured. They outlast a recording, as the group does.
    _reconfigured: ClassVar[weakref.WeakKeyDictionary[dist.ProcessGroup, tuple[str, list[int]]]] = (
        weakref.WeakKeyDictionary()
    )

    def __init__(self, session: Session) -> None:
        self._session = session
        self._known: dict[int, tuple[weakref.ref[dist.ProcessGroup], _Group]] = {}
        self._has_rank = False

    def learn_rank(self) -> None:
        if not self._has_rank and dist.is_initialized():
            self._session.native.set_rank(dist.get_rank(), dist.get_world_size(), _rendezvous())
            self._has_rank = True

    def of(self, group: dist.ProcessGroup) -> _Group:
        known = self._known.get(id(group))
        if known is None or known[0]() is not group:
            known = self._known[id(group)] = weakref.ref(group), self._describe(group)
        return known[1]

    def around_reconfigure(self, reconfigure: Callable[..., Any], group: Any, opts: Any) -> Any:
        """It changes the members in place, and torch.distributed goes on listing the old ones. Some of the new ones
        may have made other calls than the rest, so in the trace it is a new group that counts from 0.
        """
        members: list[int] = []
        with self._session.sparing_the_job("the members of a reconfigured group"):
            members = _members_after(self.of(group).ranks, group.get_reconfigure_handle(), opts.handles)
        work = reconfigure(group, opts)
        with self._session.sparing_the_job("the members of a reconfigured group"):
            self._known.pop(id(group), None)
            self._reconfigured[group] = f"{group.group_name}#{opts.uuid}", members
        return work

    def _describe(self, group: dist.ProcessGroup) -> _Group:
        self.learn_rank()
        try:
            ranks, config = dist.get_process_group_ranks(group), dist.get_backend_config(group)
        except (KeyError, ValueError, RuntimeError):  # made without torch.distributed's knowledge
            ranks, config = [], group.name()
        name, ranks = self._reconfigured.get(group, (group.group_name, ranks))
        if len(ranks) != group.size():  # reconfigured while nothing was recording
            ranks = []
        by_device = dict(entry.split(":", 1) for entry in str(config).split(",") if ":" in entry)
        backends = {is_gpu: by_device.get("cuda" if is_gpu else "cpu", str(config)) for is_gpu in (False, True)}
        backend = ",".join(sorted(set(by_device.values()))) or str(config)
        self._session.native.add_group(name, ranks, backend, group.group_desc or None)
        return _Group(name, ranks, backends)


def _members_after(members: list[int], own_handle: str, handles: list[str] | set[str]) -> list[int]:
    """The global ranks behind the handles of a reconfiguration, or none if some are not known.

    A handle is `backend:place in the group:uuid of the last reconfiguration:...`, and Gloo's goes on with its rank.
    """
    own_uuid, ranks = own_handle.split(":")[2], []
    for handle in sorted(handles) if isinstance(handles, set) else handles:
        backend, place, uuid, rest = handle.split(":")[:4]
        if backend == "gloo":
            ranks.append(int(rest))
        elif uuid == own_uuid and 0 <= int(place) < len(members):
            ranks.append(members[int(place)])
        else:
            return []
    return ranks if len(set(ranks)) == len(ranks) else []


class _Operator:
    def __init__(self, name: str) -> None:
        self.overload = getattr(torch.ops.c10d, name).default
        self.op, self.payload = OPERATORS[name]
        self.blocks = name == "monitored_barrier_"
        positions = {argument.name: index for index, argument in enumerate(self.overload._schema.arguments)}
        self.group = positions["process_group"]
        self.peer = next((positions[key] for key in ("dst", "src", "root_rank") if key in positions), None)
        self.tag = positions.get("tag")


class _Listener:
    def __init__(self, session: Session, groups: _Groups, gpu: GpuSource | None) -> None:
        self._session, self._groups, self._gpu = session, groups, gpu

    def launch(self, operator: _Operator, keys: Any, args: tuple[Any, ...]) -> bool:
        """False if the call is not recorded."""
        try:
            if keys.has(torch.DispatchKey.Meta):
                return False
            process_group = dist.ProcessGroup.unbox(args[operator.group])
            group = self._groups.of(process_group)
            payload = (0, "") if operator.payload is None else _measure(args[operator.payload])
            peer = group.ranks[args[operator.peer]] if operator.peer is not None and group.ranks else None
            tag = 0 if operator.tag is None else args[operator.tag]
            carrier = self._carrier(operator, group, group.backends[keys.has(torch.DispatchKey.CUDA)])
            is_batched = carrier != "gloo" and process_group in dist.distributed_c10d._world.pg_coalesce_state
            _native.launch_collective(operator.op, group.name, payload, peer, tag, carrier, is_batched)
        except Exception as error:
            self._session.warn_of(error, f"some {operator.op} calls cannot be recorded")
            return False
        return True

    def _carrier(self, operator: _Operator, group: _Group, backend: str) -> str:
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
    """The bytes in a tensor or in nested lists of them, or -1 where that is not known, and their type."""
    if isinstance(payload, torch.Tensor):
        return payload.nbytes if payload.layout is torch.strided else -1, str(payload.dtype)[len("torch.") :]
    if len(payload) == 1:
        return _measure(payload[0])
    parts = [_measure(part) for part in payload]
    size = -1 if any(size < 0 for size, _ in parts) else sum(size for size, _ in parts)
    return size, parts[0][1] if parts else ""


class Interposer:
    """It stays installed for good: a thread may be inside a kernel, or waiting for the GIL at its door, at any time."""

    listener: _Listener | None = None
    _library: torch.library.Library | None = None

    @classmethod
    def install(cls) -> None:
        if cls._library is None:
            cls._library = torch.library.Library("c10d", "IMPL")
            for name in OPERATORS:
                if hasattr(torch.ops.c10d, name):
                    cls._library.impl(name, cls._kernel(_Operator(name)), "BackendSelect", with_keyset=True)

    @classmethod
    def _kernel(cls, operator: _Operator) -> Any:
        below = torch._C._dispatch_keyset_full_after(torch.DispatchKey.BackendSelect)
        redispatch = operator.overload.redispatch

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            listener = cls.listener
            if listener is None or not listener.launch(operator, keys, args):
                return redispatch(keys & below, *args, **kwargs)
            failed = True
            try:
                result = redispatch(keys & below, *args, **kwargs)
                failed = False
            finally:
                _native.collective_returned(failed)
            return result

        return hide_from_compiler(kernel)
