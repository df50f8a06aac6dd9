"""Plays one rank of a torch.profiler trace through marey, the double and the plugin, each event at its own time.

It needs clock.c to be preloaded. Times are moved by a constant, since CUPTI's must be near the present.
"""

import collections
import ctypes
import gzip
import itertools
import json
import math
import re
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

from nccl_driver import Nccl

from marey import _native

CALLS, WORK = ("cuda_runtime", "cuda_driver"), ("kernel", "gpu_memcpy", "gpu_memset")
# PyTorch's name, NCCL's name and the width.
TYPES = {"c10::Half": ("float16", "ncclFloat16", 2), "float": ("float32", "ncclFloat32", 4)}


class Source:
    """A trace's events, with `start` and `end` in nanoseconds."""

    def __init__(self, file, shift):
        trace = json.loads(gzip.decompress(file.read_bytes()), parse_float=Decimal)
        self.rank, self.world_size = (trace["distributedInfo"][key] for key in ("rank", "world_size"))
        self.events = [event for event in trace["traceEvents"] if event["ph"] == "X"]
        for event in self.events:
            event["start"] = int(event["ts"] * 1000) + shift
            event["end"] = event["start"] + int(event["dur"] * 1000)
        self.events.sort(key=lambda event: (event["start"], -event["end"], event["args"].get("Ev Idx", math.inf)))
        self.work = {event["args"]["correlation"]: event for event in self.of(*WORK)}
        [self.step] = (event for event in self.events if event["name"].startswith("ProfilerStep#"))

    def of(self, *categories):
        return [event for event in self.events if event["cat"] in categories]

    def collectives(self):
        """Each call, with its number of elements, their type and the size of its group."""
        details = (event["args"] for event in self.events if event["name"] == "record_param_comms")
        sizes = [int(args["Concrete Inputs"][-1]) for args in details if args["Input type"][0] == "TensorList"]
        calls = [event for event in self.events if event["name"] == "nccl:all_reduce"]
        for call, ranks in zip(calls, sizes, strict=True):
            yield call, math.prod(call["args"]["Input Dims"][0]), TYPES[call["args"]["Input type"][0]], ranks


class Player:
    def __init__(self, machine, source):
        self._machine, self._source, self._nccl = machine, source, Nccl(machine, ranks=source.world_size)
        self._set_time = ctypes.CDLL(None).set_thread_time
        self._set_time.argtypes = [ctypes.c_int64]
        self._correlation = ctypes.c_uint32.in_dll(machine.c, "double_correlation")
        self._task = None

    def play(self, folder):
        source, machine = self._source, self._machine
        # Each event is a generator that does one thing at its start and one at its end. At equal times, ends come
        # first, inner before outer, unless the event has no length.
        moments = []
        for order, (event, action) in enumerate(self._actions()):
            end = (event["end"], 0, -order) if event["end"] > event["start"] else (event["end"], 1, order)
            moments += [((event["start"], 1, order), event["tid"], action), (end, event["tid"], action)]
        moments.sort(key=lambda moment: moment[0])
        threads = {thread: ThreadPoolExecutor(1) for thread in {moment[1] for moment in moments}}
        self._correlation.value = min(event["args"]["correlation"] for event in source.of(*CALLS)) - 1
        self._set_time(source.step["start"])
        with machine.recording(folder):
            self._set_time(0)
            machine.recorder.set_rank(source.rank, source.world_size, None)
            machine.recorder.add_group("0", list(range(source.world_size)), "nccl", None)
            machine.recorder.add_group(f"alone {source.rank}", [source.rank], "nccl", None)
            # The writer takes it that all which is stamped before the present has happened, so it must not look yet.
            with machine.stalled_writer():
                for thread, run in itertools.groupby(moments, key=lambda moment: moment[1]):
                    threads[thread].submit(self._perform, list(run)).result()
            self._correlation.value = max(event["args"]["correlation"] for event in source.of(*CALLS)) + 1
            self._set_time(moments[-1][0][0] + 1)
            machine.step()
            self._set_time(0)

    def _perform(self, moments):
        for (time, *_), _, action in moments:
            self._set_time(time)
            next(action, None)
        self._set_time(0)

    def _actions(self):
        collectives = {id(call): details for call, *details in self._source.collectives()}
        for event in self._source.of("cpu_op", "user_annotation", *CALLS):
            if id(event) in collectives:
                yield event, self._collective(*collectives[id(event)])
            elif event is not self._source.step:
                yield event, self._call(event) if event["cat"] in CALLS else self._span(event["name"])

    def _span(self, name):
        kind = "data_loading" if name.startswith("enumerate(DataLoader)") else "annotation"
        key = _native.begin_span(name, kind)
        yield
        _native.end_span(key, kind)

    def _collective(self, count, element, ranks):
        dtype, nccl_type, width = element
        group, carrier = ("0", "device") if ranks > 1 else (f"alone {self._source.rank}", "call")
        _native.launch_collective("all_reduce", group, (count * width, dtype), None, carrier, False)
        if ranks > 1:
            self._task = self._nccl.call("AllReduce", count, datatype=nccl_type)
        yield
        self._nccl.end_group()
        _native.collective_returned()

    def _call(self, event):
        c, correlation = self._machine.c, event["args"]["correlation"]
        work = self._source.work.get(correlation)
        launch = work and work["name"].startswith("nccl") and self._nccl.begin_launch(self._task)
        yield
        self._correlation.value = correlation
        c.double_call(event["cat"] == "cuda_driver", event["args"]["cbid"], event["start"], event["end"])
        if launch:
            self._nccl.end_launch(launch)
            self._nccl.report(self._task)
        if work:
            self._run(correlation, work)

    def _run(self, correlation, work):
        c, args, start, end = self._machine.c, work["args"], work["start"], work["end"]
        if work["cat"] == "kernel":
            self._machine.kernel(correlation, work["name"], args["stream"], start, end - start)
        elif work["cat"] == "gpu_memset":
            c.double_memset(correlation, args["stream"], start, end, args["bytes"])
        else:
            memory = re.search(rb"(\w+) -> (\w+)", work["name"].encode()).groups()
            c.double_copy(correlation, args["stream"], start, end, args["bytes"], *memory)


def play_rank(machine, folder, file, shift):
    Player(machine, Source(file, shift)).play(folder)


def play_rank_lightly(machine, folder, file, shift):
    """On one thread, and with only what a light step sees: where the streams have got to, and the calls into NCCL."""
    source, clock = Source(file, shift), ctypes.CDLL(None)
    clock.set_thread_time.argtypes = clock.set_thread_cpu_time.argtypes = [ctypes.c_int64]

    def set_time(now):
        clock.set_thread_time(now)
        # The job's thread never slept, and the player's own use of the CPU says nothing of it.
        clock.set_thread_cpu_time(now)

    [(main, _)] = collections.Counter(work["args"]["stream"] for work in source.work.values()).most_common(1)
    machine.variable("current_stream").value = main
    communication = iter(work for work in source.of("kernel") if work["name"].startswith("nccl"))
    calls = {id(call): (count * width, dtype) for call, count, (dtype, _, width), n in source.collectives() if n > 1}
    set_time(source.step["start"])
    with machine.recording(folder, "light"):
        machine.recorder.set_rank(source.rank, source.world_size, None)
        machine.recorder.add_group("0", list(range(source.world_size)), "nccl", None)
        transfer = None
        for event in source.events:
            work = source.work.get(event["args"].get("correlation")) if event["cat"] in CALLS else None
            if id(event) in calls:
                set_time(event["start"])
                transfer = next(communication)
                _native.launch_collective("all_reduce", "0", calls[id(event)], None, "device", False)
                machine.c.double_busy_until(transfer["args"]["stream"], transfer["start"])
                machine.torch.torch_all_reduce(transfer["args"]["stream"], transfer["end"])
                _native.collective_returned()
                # Each of this job's collectives is waited for at once.
                machine.torch.torch_wait(main, transfer["end"])
            elif work is not None and work is not transfer:
                machine.c.double_busy_until(work["args"]["stream"], work["end"])
            elif event["cat"] in CALLS and "Synchronize" in event["name"]:
                set_time(event["start"])
                machine.torch.torch_synchronize(main)
        set_time(source.step["end"])
        machine.step()
        set_time(0)
