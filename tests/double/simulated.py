"""A job on several GPUs, worked out here and played through the double in light steps. It needs clock.c preloaded."""

import collections
import ctypes
import random
import time

from rig import torch_call

from marey import _native

MAIN, SIDE = 0, 20
LAUNCH_NS = 8_000
# CUDA holds the host back while so many launches are queued.
QUEUE = 1024
GRAPH = 1


class Rank:
    """Its `script` is what the host does, each with its time and its time on a CPU."""

    def __init__(self):
        self.host, self.asleep, self.script = 0, 0, []
        self.free_at = {MAIN: 0, SIDE: 0}
        self._queued = collections.deque(maxlen=QUEUE)

    def do(self, *action):
        self.script.append((self.host, self.host - self.asleep, action))
        self.host += 2_000

    def kernels(self, count, total_ns):
        for _ in range(count):
            self.host = max(self.host, self._queued[0] if len(self._queued) == QUEUE else 0) + LAUNCH_NS
            self.free_at[MAIN] = max(self.free_at[MAIN], self.host) + total_ns // count
            self._queued.append(self.free_at[MAIN])
        self.do("busy", MAIN, self.free_at[MAIN])

    def replay(self, total_ns):
        self.free_at[MAIN] = max(self.free_at[MAIN], self.host) + total_ns
        self.do("replay", self.free_at[MAIN])

    def sleep(self, length_ns):
        self.host += length_ns
        self.asleep += length_ns

    def load(self, length_ns):
        self.do("begin loading")
        self.sleep(length_ns)
        self.do("end loading")

    def wait_for_side(self):
        self.free_at[MAIN] = max(self.free_at.values())
        self.do("wait", self.free_at[MAIN])

    def synchronize(self):
        self.do("synchronize")
        self.host = max(self.host, self.free_at[MAIN])


def all_reduce(ranks, stream, length_ns):
    starts = [max(rank.host, rank.free_at[MAIN], rank.free_at[stream]) for rank in ranks]
    for rank, start in zip(ranks, starts, strict=True):
        rank.free_at[stream] = max(starts) + length_ns
        rank.do("all_reduce", stream, start, rank.free_at[stream])


def simulate(style, synchronizes, *, slow_gpu=1.0, stall_ms=0, loading_ms=0, kernels=50, steps=24):
    """Three ranks, of which the last has the faults. Returns their scripts, and the mean step."""
    ranks, noise = [Rank() for _ in range(3)], random.Random(0)
    for _ in range(steps):
        for rank in ranks:
            rank.load((1 + loading_ms * (rank is ranks[-1])) * 10**6)
        ranks[-1].sleep(stall_ms * 10**6)
        for _layer in range(4):
            for rank in ranks:
                total_ns = int(20e6 * noise.uniform(0.99, 1.01) * (slow_gpu if rank is ranks[-1] else 1))
                rank.replay(total_ns) if style == "graphs" else rank.kernels(kernels, total_ns)
            all_reduce(ranks, MAIN if style == "tensor" else SIDE, 2 * 10**6)
        for rank in ranks:
            rank.wait_for_side()
            rank.kernels(10, 4 * 10**6)
            rank.do("step")
            if synchronizes:
                rank.synchronize()
    end = max(rank.free_at[MAIN] for rank in ranks)
    return [rank.script for rank in ranks], end / steps


def play_script(machine, folder, number, scripts, origin):
    """`origin` is the time at which the job began. It must have ended by now."""
    clock = ctypes.CDLL(None)
    clock.set_thread_time.argtypes = clock.set_thread_cpu_time.argtypes = [ctypes.c_int64]
    clock.set_thread_time(origin)
    clock.set_thread_cpu_time(1)
    with machine.recording(folder, "light"):
        machine.recorder.set_rank(number, len(scripts), None)
        machine.recorder.add_group("0", list(range(len(scripts))), "nccl", None)
        with machine.capturing(GRAPH):
            pass
        loading = None
        for host, on_cpu, action in scripts[number]:
            clock.set_thread_time(origin + host)
            clock.set_thread_cpu_time(1 + on_cpu)
            match action:
                case "busy", stream, end:
                    machine.c.double_busy_until(stream, origin + end)
                case "all_reduce", stream, start, end:
                    with torch_call("all_reduce", 2**24):
                        machine.c.double_busy_until(stream, origin + start)
                        machine.torch.torch_all_reduce(stream, origin + end)
                case "replay", end:
                    _native.graph_event(GRAPH, "replaying")
                    machine.torch.torch_replay(MAIN, origin + end)
                case "wait", until:
                    machine.torch.torch_wait(MAIN, origin + until)
                case ("synchronize",):
                    machine.torch.torch_synchronize(MAIN)
                case ("begin loading",):
                    loading = _native.begin_span("next batch", "data_loading")
                case ("end loading",):
                    _native.end_span(loading, "data_loading")
                case ("step",):
                    machine.step()
        clock.set_thread_time(0)
    assert origin + host < time.time_ns()
