"""The job's process groups: their names, members and backends."""

from __future__ import annotations

import contextlib
import os
import weakref
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist

from marey import _native
from marey._record.session import Session

# Where the recorder will see a collective run: on a Gloo worker, on the device, in the call itself, or nowhere.
Carrier = Literal["gloo", "device", "call", "unseen"]


@dataclass(frozen=True)
class Group:
    name: str
    # Global ranks. Empty where they are not known.
    ranks: list[int]
    cpu_backend: str
    gpu_backend: str


class _Membership(NamedTuple):
    name: str
    ranks: list[int]


# The groups that have been reconfigured. This outlasts a recording, as a group does.
_reconfigured: weakref.WeakKeyDictionary[dist.ProcessGroup, _Membership] = weakref.WeakKeyDictionary()


class Groups:
    """Tells the recorder of this process's rank, and of each group when it is first used."""

    def __init__(self, session: Session, has_gpu: bool) -> None:
        self._session = session
        self._has_gpu = has_gpu
        # By the address of PyTorch's group. Each is forgotten before another group can have that address.
        self._known: dict[int, tuple[weakref.ref[dist.ProcessGroup], Group]] = {}
        session.undo_at_end(self._forget_all)
        self._has_rank = False
        self._learn_rank()
        session.before_mark.append(self._learn_rank)
        if hasattr(dist.ProcessGroup, "reconfigure"):
            session.wrap(dist.ProcessGroup, "reconfigure", self._around_reconfigure)

    def introduce(self, boxed_group: Any, is_on_gpu: bool) -> None:
        """Describes a group to the native kernels, as it is for tensors on a GPU or for the others."""
        with self._session.sparing_the_job("some collectives"):
            process_group = dist.ProcessGroup.unbox(boxed_group)
            group = self._look_up(process_group)
            backend = group.gpu_backend if is_on_gpu else group.cpu_backend
            # Alone in a group, a collective has nobody to wait for. Only Gloo hands it to a worker all the same.
            is_alone = len(group.ranks) == 1 and backend != "gloo"
            of_messages = self._carrier(backend)
            if of_messages == "unseen" and not is_alone:
                self._session.warn(f"collectives on the {backend} backend are recorded without their durations")
            carriers = ["call" if is_alone else of_messages, of_messages]
            _native.meet_group(_address_of(process_group), is_on_gpu, group.name, group.ranks, carriers)

    def _carrier(self, backend: str) -> Carrier:
        if backend == "gloo":
            return "gloo"
        if not backend.startswith("nccl") or not self._has_gpu:
            return "unseen"
        with contextlib.suppress(Exception):
            self._session.native.add_version("nccl", ".".join(map(str, torch.cuda.nccl.version())))
        return "device"

    def _look_up(self, process_group: dist.ProcessGroup) -> Group:
        address = _address_of(process_group)
        if address not in self._known:
            reference = weakref.ref(process_group, lambda _: self._forget(address))
            self._known[address] = reference, self._describe(process_group)
        _, group = self._known[address]
        return group

    def _forget(self, address: int) -> None:
        _native.forget_group(address)
        self._known.pop(address, None)

    def _forget_all(self) -> None:
        for address in list(self._known):
            self._forget(address)

    def _learn_rank(self) -> None:
        if not self._has_rank and dist.is_initialized():
            self._session.native.set_rank(dist.get_rank(), dist.get_world_size(), _rendezvous())
            self._has_rank = True

    def _describe(self, process_group: dist.ProcessGroup) -> Group:
        self._learn_rank()
        try:
            ranks = dist.get_process_group_ranks(process_group)
            config = str(dist.get_backend_config(process_group))
        except (KeyError, ValueError, RuntimeError):  # made without torch.distributed's knowledge
            ranks = []
            config = str(process_group.name())
        name, ranks = _reconfigured.get(process_group, _Membership(process_group.group_name, ranks))
        if len(ranks) != process_group.size():  # reconfigured while nothing was recording
            ranks = []
        # The config is one backend's name, or a list such as `cpu:gloo,cuda:nccl`.
        by_device = dict(entry.split(":", 1) for entry in config.split(",") if ":" in entry)
        backends = ",".join(sorted(set(by_device.values()))) or config
        self._session.native.add_group(name, ranks, backends, process_group.group_desc or None)
        return Group(name, ranks, cpu_backend=by_device.get("cpu", config), gpu_backend=by_device.get("cuda", config))

    def _around_reconfigure(self, reconfigure: Callable[..., Any], process_group: Any, opts: Any) -> Any:
        """`reconfigure` changes the members in place, and torch.distributed goes on listing the old ones.

        Some of the new members may have made other calls than the rest, so the trace has a new group, whose
        collectives count from 0.
        """
        members: list[int] = []
        with self._session.sparing_the_job("the members of a reconfigured group"):
            old_members = self._look_up(process_group).ranks
            members = _members_after(old_members, process_group.get_reconfigure_handle(), opts.handles)
        work = reconfigure(process_group, opts)
        with self._session.sparing_the_job("the members of a reconfigured group"):
            self._forget(process_group._id())
            _reconfigured[process_group] = _Membership(f"{process_group.group_name}#{opts.uuid}", members)
        return work


def innermost_store(store: Any) -> Any:
    """The store under any that only add a prefix to its keys."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return store


def _rendezvous() -> str | None:
    """Where the job's store is. Only a digest is kept, since traces get shared."""
    store = innermost_store(dist.distributed_c10d._get_default_store())
    place = os.path.realpath(store.path) if hasattr(store, "path") else getattr(store, "port", None)
    return None if place is None else f"{zlib.crc32(os.fsencode(str(place))):08x}"


def _members_after(members: list[int], own_handle: str, handles: list[str] | set[str]) -> list[int]:
    """The global ranks behind the handles of a reconfiguration, or none if some are not known.

    A handle is `backend:place in the group:uuid of the last reconfiguration:...`, and Gloo's goes on with its rank.
    """
    own_uuid = own_handle.split(":")[2]
    ranks = []
    for handle in sorted(handles) if isinstance(handles, set) else handles:
        backend, place, uuid, rest = handle.split(":")[:4]
        if backend == "gloo":
            ranks.append(int(rest))
        elif uuid == own_uuid and 0 <= int(place) < len(members):
            ranks.append(members[int(place)])
        else:
            return []
    return ranks if len(set(ranks)) == len(ranks) else []


def _address_of(process_group: dist.ProcessGroup) -> int:
    """Of the C++ object, which is all that the native hook sees of a group."""
    address: int = process_group._id()  # type: ignore[attr-defined]
    return address
