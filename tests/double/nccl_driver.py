"""Calls the profiler plugin as NCCL does, in each version of its interface, and launches into the double."""

import _ctypes
import collections
import ctypes
import dataclasses
import threading
import time
from ctypes import byref, c_bool, c_char_p, c_int, c_size_t, c_uint8, c_uint64, c_void_p

ALL_REDUCE = "_Z39ncclDevKernel_AllReduce_Sum_f32_RING_LLv"
SEND_RECV = "ncclDevKernel_SendRecv"
COMMUNICATOR = 0xC0FFEE
# The events that the plugin asks for. NCCL has one such word for all communicators.
MASK = c_int()

GROUP, COLL, P2P, GROUP_API, COLL_API, P2P_API, KERNEL_LAUNCH = 1, 2, 4, 256, 512, 1024, 2048
GROUP_START_API_STOP, GROUP_END_API_START = 23, 24
LAUNCH_KERNEL_EX, STREAM_BATCH_MEM_OP, MEMCPY_ASYNC, MEMCPY_BATCH_ASYNC = 652, 667, 41, 509

_CALL = [("func", c_char_p), ("count", c_size_t), ("datatype", c_char_p)]
_MEMBERS = {
    GROUP: [],
    COLL: [
        *[("seq", c_uint64), ("func", c_char_p), ("send", c_void_p), ("recv", c_void_p), ("count", c_size_t)],
        *[("peer", c_int), ("datatype", c_char_p), ("channels", c_uint8), ("warps", c_uint8)],
        *[("algo", c_char_p), ("proto", c_char_p)],
    ],
    P2P: [("func", c_char_p), ("buff", c_void_p), ("datatype", c_char_p), ("count", c_size_t), ("peer", c_int)],
    GROUP_API: [("captured", c_bool), ("depth", c_int)],
    COLL_API: [*_CALL, ("peer", c_int), ("stream", c_void_p), ("captured", c_bool)],
    P2P_API: [*_CALL, ("stream", c_void_p), ("captured", c_bool)],
    KERNEL_LAUNCH: [("stream", c_void_p)],
}


def _descriptor(abi, kind):
    """Member by member, so that the C rules for layout give the offsets."""
    head = [("type", c_uint64 if abi == 5 else c_uint8), ("parent", c_void_p), ("rank", c_int)]
    communicator = [("name", c_char_p), ("comm", c_uint64)] if abi == 3 else [("_union_starts_here", c_void_p * 0)]
    return type("Descriptor", (ctypes.Structure,), {"_fields_": head + communicator + _MEMBERS[kind]})


@dataclasses.dataclass
class Task:
    communicator: int
    members: dict
    group: c_void_p | None
    is_captured: bool
    call: c_void_p | None = None

    @property
    def is_message(self):
        return self.members["func"] in (b"Send", b"Recv")


class Nccl:
    """Finds the plugin by its soname. A group is some `call`s, `launch` and `report` for each plan, and `end_group`."""

    def __init__(self, machine, abi=5, ranks=2, communicators=(COMMUNICATOR,)):
        self._machine, self._abi, self._library = machine, abi, ctypes.CDLL("libnccl-profiler-marey.so")
        table = (c_void_p * 6).in_dll(self._library, f"ncclProfiler_v{abi}")
        functions = (ctypes.CFUNCTYPE(c_int)(address) for address in table[1:])
        init, self._start, self._stop, self._record_state, self._finalize = functions
        self._descriptors = {kind: _descriptor(abi, kind) for kind in _MEMBERS}
        self._contexts, self._group, self._is_ending, mask = {}, None, False, MASK
        self._counts, self.is_capturing = collections.Counter(), False
        for communicator in communicators:
            context, identity, rest = c_void_p(), c_uint64(communicator), (1, ranks, 0, None)
            arguments = {
                3: (byref(mask),),
                4: (byref(mask), None, identity, *rest),
                5: (identity, byref(mask), None, *rest),
            }
            assert init(byref(context), *arguments[abi]) == 0
            assert context, "NCCL finalizes no null context"
            self._contexts[communicator] = context
        assert ctypes.string_at(table[0]) == b"marey"

    def call(self, function, count, algorithm="RING", datatype="ncclFloat32", communicator=COMMUNICATOR):
        members = {"func": function.encode(), "count": count, "datatype": datatype.encode(), "peer": 1}
        if self._abi == 5 and not self._group:
            self._group, self._is_ending = self._begin(GROUP_API, communicator, None), False
            assert not self._group or self._record_state(self._group, GROUP_START_API_STOP, None) == 0
        task = Task(
            communicator, {**members, "algo": algorithm.encode(), "proto": b"LL"}, self._group, self.is_capturing
        )
        if self._abi == 5:
            kind = P2P_API if task.is_message else COLL_API
            task.call = self._begin(kind, communicator, self._group, captured=task.is_captured, **members)
            self._end(task.call)
        return task

    def launch(self, *tasks, name=ALL_REDUCE, is_blind=False, **times):
        """With no `name` the kernel is captured, and does not run. `is_blind` leaves the plugin out."""
        if self._group and not self._is_ending:
            self._is_ending = True
            assert self._record_state(self._group, GROUP_END_API_START, None) == 0
        handle = self.begin_launch(tasks[0]) if self._abi == 5 and not is_blind else None
        correlation = self._machine.call(LAUNCH_KERNEL_EX, is_driver=True)
        self.end_launch(handle)
        if name:
            self._machine.kernel(correlation, name, **{"stream": 20, "duration": 500, **times})
        return correlation

    def begin_launch(self, task):
        return self._begin(KERNEL_LAUNCH, task.communicator, task.group)

    def end_launch(self, handle):
        self._end(handle)

    def report(self, *tasks):
        group, handles = self._begin(GROUP, tasks[0].communicator, None), []
        for task in sorted(tasks, key=lambda task: task.is_message):
            kind, parent = P2P if task.is_message else COLL, task.call if self._abi == 5 else group
            # NCCL counts each function of each communicator by itself, and leaves out what is captured.
            counter = task.communicator, task.members["func"]
            members = {"comm": task.communicator, "seq": self._counts[counter], **task.members}
            self._counts[counter] += not task.is_captured
            handles.append(self._begin(kind, task.communicator, parent, **members))
        for handle in *handles, group:
            self._end(handle)

    def end_group(self):
        self._end(self._group)
        self._group = None

    def run(self, *tasks, **kernel):
        """The usual end of a group: one plan, launched and reported on the caller's thread."""
        correlation = self.launch(*tasks, **kernel)
        self.report(*tasks)
        self.end_group()
        return correlation

    def run_on_copy_engines(self, start=None, waiting=5000):
        """Copies between two barriers, with no kernel and no report. A barrier's waiting leaves no record."""
        machine, start = self._machine, start or time.time_ns()

        def barrier(at):
            machine.c.double_copy(machine.call(MEMCPY_ASYNC), 20, at, at + 10, 4, b"Device", b"Device")
            machine.call(STREAM_BATCH_MEM_OP, is_driver=True)

        barrier(start)
        batch = machine.call(MEMCPY_BATCH_ASYNC)
        for _peer in range(2):
            machine.c.double_peer_copy(batch, 20, start + waiting, start + waiting + 990, 4096)
        barrier(start + waiting + 990)
        self.end_group()

    def close(self):
        assert not any(self._finalize(context) for context in self._contexts.values())
        _ctypes.dlclose(self._library._handle)

    def _begin(self, kind, communicator, parent, **members):
        # Any other event instruments kernels or fires for each channel.
        assert MASK.value in (0, 0xF07 if self._abi == 5 else 7)
        if not MASK.value & kind:
            return None
        # NCCL's shims between versions leave padding and unused members as they find them.
        descriptor, handle = self._descriptors[kind](), c_void_p()
        ctypes.memset(byref(descriptor), 0xAB, ctypes.sizeof(descriptor))
        for name, value in {"type": kind, "parent": parent, **members}.items():
            setattr(descriptor, name, value)
        assert self._start(self._contexts[communicator], byref(handle), byref(descriptor)) == 0
        return handle

    def _end(self, handle):
        assert not handle or self._stop(handle) == 0


def on_new_thread(function, *args, **keywords):
    results = []
    thread = threading.Thread(target=lambda: results.append(function(*args, **keywords)))
    thread.start()
    thread.join()
    [result] = results
    return result
