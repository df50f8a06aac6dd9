"""`marey.record` beside a torch whose CUDA entry points are stand-ins that launch into the double."""

import ctypes
import os

import forked
import pytest
import rig
import torch

import marey

pytestmark = pytest.mark.skipif(torch.version.cuda is None, reason="this torch was built without CUDA")

GRAPH_LAUNCH = 311


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return rig.build("newest", tmp_path_factory.mktemp("double"))


class Cuda:
    """Puts itself in the places of torch that need a device."""

    def __init__(self, library):
        self.machine, self._at_start, self.captured = rig.Machine(library), [], None
        cuda = self

        class Graph:
            def capture_begin(self):
                cuda.captured = self.names = []

            def capture_end(self):
                cuda.captured = None

            def replay(self):
                launch = cuda.machine.call(GRAPH_LAUNCH)
                for node, name in enumerate(self.names):
                    cuda.machine.kernel(launch, name, node=(2 << 32) + node)

        torch.cuda.CUDAGraph = Graph
        torch.cuda._lazy_call = self._at_start.append
        torch.cuda.is_current_stream_capturing = lambda: self.captured is not None
        torch._C._cuda_getDevice = lambda: 0
        torch._C._cuda_memoryStats = lambda device: {"allocated_bytes": {"all": {"current": 512, "peak": 2048}}}
        torch.autograd.profiler._prepare_profiler = lambda *_: self.machine.c.double_held()
        torch.autograd.profiler._disable_profiler = lambda: "torch.profiler's events"

    def start(self):
        while self._at_start:
            self._at_start.pop()()

    def launch(self, name):
        with marey.span(f"launching {name}"):
            correlation = self.machine.call()
        if self.captured is None:
            self.machine.kernel(correlation, name)
        else:
            self.captured.append(name)


def kernels(folder):
    return [(row["step"], row["name"], row["operator"]) for row in forked.rows(folder, "kernels")]


def late_start(library, folder):
    cuda = Cuda(library)
    with marey.record(folder):
        held_before = cuda.machine.c.double_held()
        cuda.start()
        cuda.launch("gemm")
        marey.step()
        plugin = os.environ["NCCL_PROFILER_PLUGIN"]
    return held_before, cuda.machine.c.double_held(), plugin, os.environ.get("NCCL_PROFILER_PLUGIN")


def test_cupti_is_held_from_the_start_of_cuda_to_the_end_of_recording(library, tmp_path):
    assert forked.run(late_start, library, tmp_path).value == (0, 0, "libnccl-profiler-marey.so", None)
    assert kernels(tmp_path) == [(0, "gemm", "launching gemm")]
    [step] = forked.rows(tmp_path, "steps")
    assert (step["memory_allocated_bytes"], step["memory_peak_bytes"]) == (512, 2048)


def test_a_users_own_nccl_plugin_keeps_its_place(library, tmp_path):
    outcome = forked.run(late_start, library, tmp_path, env={"NCCL_PROFILER_PLUGIN": "theirs.so"})
    assert outcome.value[2:] == ("theirs.so", "theirs.so")


def beside_torch_profiler(library, folder):
    cuda = Cuda(library)
    with marey.record(folder):
        cuda.start()
        cuda.launch("before")
        held = torch.autograd.profiler._prepare_profiler(None, {torch.profiler.ProfilerActivity.CUDA})
        events = torch.autograd.profiler._disable_profiler()
        cuda.launch("after")
        marey.step()
    return held, events


def test_torch_profiler_finds_cupti_free_and_marey_resumes_after_it(library, tmp_path):
    outcome = forked.run(beside_torch_profiler, library, tmp_path)
    assert outcome.value == (0, "torch.profiler's events")
    assert [name for _, name, _ in kernels(tmp_path)] == ["before", "after"]
    assert forked.rows(tmp_path, "spans", name="CUPTI lent to torch.profiler")
    [warning] = outcome.said
    assert "torch.profiler" in warning


def under_another_client(library, folder):
    cuda = Cuda(library)
    assert cuda.machine.c.cuptiSubscribe(ctypes.byref(ctypes.c_void_p()), None, None) == 0
    with marey.record(folder):
        cuda.start()
        for _ in range(2):
            with marey.span("host work"):
                pass
            marey.step()


def test_another_client_costs_one_warning_and_the_host_is_recorded(library, tmp_path):
    [warning] = forked.run(under_another_client, library, tmp_path).said
    assert "holds CUPTI" in warning
    assert forked.column("step", forked.rows(tmp_path, "spans", name="host work")) == [0, 1]


def single_launch_steps(library, folder):
    cuda, optimizer = Cuda(library), torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1)
    optimizer._accelerator_graph_capture_health_check = optimizer._cuda_graph_capture_health_check = lambda: None
    with marey.record(folder, steps="2:4"):
        cuda.start()
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        cuda.launch("gemm")
        cuda.launch("update")
        optimizer.step()
        graph.capture_end()
        for _ in range(5):
            graph.replay()


def test_a_graph_that_holds_the_optimizer_makes_a_step_of_each_replay(library, tmp_path):
    forked.run(single_launch_steps, library, tmp_path)
    assert kernels(tmp_path) == [(step, name, f"launching {name}") for step in (2, 3) for name in ("gemm", "update")]
