"""`marey.record` beside a torch whose CUDA entry points are stand-ins that launch into the double."""

import contextlib
import ctypes
import importlib
import os
import subprocess
import sys
import types
from pathlib import Path

import forked
import pytest
import rig
import torch

import marey
from marey._record import nccl_plugin
from marey._record.pytorch.cuda import CALLERS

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

        CALLERS[:0] = self.machine.callers
        torch.cuda.CUDAGraph = Graph
        torch.cuda._lazy_call = self._at_start.append
        torch.cuda.is_current_stream_capturing = lambda: self.captured is not None
        torch._C._cuda_getDevice = lambda: 0
        torch._C._cuda_memoryStats = lambda device: {
            "allocated_bytes": {"all": {"current": 512, "peak": 2048}},
            "reserved_bytes": {"all": {"current": 4096}},
        }
        self.oom_observers = []
        torch._C._cuda_attach_out_of_memory_observer = self.oom_observers.append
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


def device_details(folder):
    return forked.column("device_detail", forked.rows(folder, "steps"))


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


def after_recordings_without_cuda(library, folder):
    cuda = Cuda(library)
    for earlier in range(3):
        with marey.record(folder / f"earlier-{earlier}"):
            pass
    with marey.record(folder / "last"):
        queued_calls = len(cuda._at_start)
        cuda.start()
        cuda.launch("gemm")
        marey.step()
    return queued_calls


def test_recordings_that_never_saw_cuda_leave_no_calls_behind_in_torch(library, tmp_path):
    assert forked.run(after_recordings_without_cuda, library, tmp_path).value == 1
    assert kernels(tmp_path / "last") == [(0, "gemm", "launching gemm")]


def test_a_users_own_nccl_plugin_keeps_its_place(library, tmp_path):
    outcome = forked.run(late_start, library, tmp_path, env={"NCCL_PROFILER_PLUGIN": "theirs.so"})
    assert outcome.value[2:] == ("theirs.so", "theirs.so")


def places_of_plugins(library, folder):
    def build(name, symbol):
        # Loading it would leave a file behind that is named after the process.
        trace = f'void __attribute__((constructor)) f(void) {{ char n[999]; sprintf(n, "{folder}/%d", getpid()); '
        source = f'#include <stdio.h>\n#include <unistd.h>\nint {symbol}; {trace} fclose(fopen(n, "w")); }}'
        subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / name], input=source.encode(), check=True)
        return str(folder / name)

    def plugin_under(**environment):
        os.environ.update(environment)
        with marey.record(folder / "trace"):
            plugin = os.environ.get("NCCL_PROFILER_PLUGIN")
        for name in environment:
            del os.environ[name]
        return plugin

    Cuda(library)
    with_profiler, without = build("with.so", "ncclProfiler_v4"), build("without.so", "ncclNetPlugin_v10")
    (folder / ".nccl.conf").write_text("NCCL_DEBUG=WARN\r\nNCCL_PROFILER_PLUGIN=inspector\r\n")
    (folder / "commented.conf").write_text("#NCCL_PROFILER_PLUGIN=inspector\n")
    (folder / "network.conf").write_text(f"NCCL_NET_PLUGIN=absent,{with_profiler}\n")
    return {
        "the user's file": plugin_under(HOME=str(folder)),
        "a comment": plugin_under(NCCL_CONF_FILE=str(folder / "commented.conf")),
        "a network plugin": plugin_under(NCCL_CONF_FILE=str(folder / "network.conf")),
        "a network plugin with no profiler": plugin_under(NCCL_NET_PLUGIN=without),
        "loaded into the job": (folder / str(os.getpid())).exists(),
    }


def test_a_profiler_that_nccl_would_find_by_itself_keeps_its_place(library, tmp_path):
    assert forked.run(places_of_plugins, library, tmp_path).value == {
        "the user's file": None,
        "a comment": "libnccl-profiler-marey.so",
        "a network plugin": None,
        "a network plugin with no profiler": "libnccl-profiler-marey.so",
        "loaded into the job": False,
    }


def test_a_profiler_under_nccls_default_name_keeps_its_place(tmp_path):
    build = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libnccl-profiler.so"]
    subprocess.run(build, input=b"int ncclProfiler_v5;", check=True)
    # The loader reads its path when a process starts. The module is run alone, to spare the import of torch.
    code = "import runpy, sys; print(runpy.run_path(sys.argv[1])['find_other_plugin']())"
    command = [sys.executable, "-c", code, nccl_plugin.__file__]
    found = subprocess.check_output(command, env={**os.environ, "LD_LIBRARY_PATH": str(tmp_path)}, text=True)
    assert found == "the profiler in libnccl-profiler.so\n"


def beside_the_straggler_detector(library, folder, comes_first):
    def make_detector():
        importlib.import_module("nvrx_cupti_module")
        held = cuda.machine.c.double_held()
        cuda.machine.c.double_rival_takes_over()
        return held

    cuda = Cuda(library)
    (folder / "nvrx_cupti_module.py").touch()
    sys.path.append(str(folder))
    held = make_detector() if comes_first else None
    with marey.record(folder / "trace"):
        cuda.start()
        cuda.launch("before")
        held = held if comes_first else make_detector()
        cuda.launch("after")
        marey.step()
    return held, cuda.machine.c.double_rival_is_recording()


@pytest.mark.parametrize("comes_first", [True, False])
def test_nvidias_straggler_detector_has_cupti_to_itself(library, tmp_path, comes_first):
    outcome = forked.run(beside_the_straggler_detector, library, tmp_path, comes_first)
    assert outcome.value == (0, 1)
    assert [name for _, name, _ in kernels(tmp_path / "trace")] == ([] if comes_first else ["before"])
    [warning] = outcome.said
    assert "nvidia-resiliency-ext" in warning
    assert device_details(tmp_path / "trace") == ["events" if comes_first else "none"]


def beside_cuspy(library, folder):
    """It is torch's own Cuspy that subscribes. Only NVIDIA's Python package is a stand-in."""
    cuda = Cuda(library)

    class AnyMember(type):
        def __getattr__(cls, name):
            return cls.numbers.setdefault(name, len(cls.numbers))

    package = sys.modules["cupti"] = sys.modules["cupti.cupti"] = types.ModuleType("cupti")
    package.__getattr__ = lambda name: AnyMember(name, (int,), {"numbers": {}}) if name[0].isupper() else None
    with marey.record(folder):
        cuda.start()
        cuda.launch("before")
        from torch.profiler._cuspy import core

        held_after_import = cuda.machine.c.double_held()
        held = []
        subscriber = object.__new__(core.cupti_python._PyLibCupti)
        subscriber._lib = types.SimpleNamespace(
            cuptiSubscribe_v2=lambda *_: held.append(cuda.machine.c.double_held()) or 0
        )
        with contextlib.suppress(core.cupti_python.CuptiError):
            subscriber.subscribe()
        cuda.launch("after")
        marey.step()
    return held_after_import > 0, held


@pytest.mark.skipif(not (Path(torch.__file__).parent / "profiler/_cuspy").exists(), reason="this torch has no Cuspy")
def test_cuspy_finds_cupti_free(library, tmp_path):
    outcome = forked.run(beside_cuspy, library, tmp_path)
    assert outcome.value == (True, [0])
    assert [name for _, name, _ in kernels(tmp_path)] == ["before"]
    [warning] = outcome.said
    assert "Cuspy" in warning


def torn_down(library, folder):
    cuda, held = Cuda(library), []
    with marey.record(folder / "first"):
        cuda.start()
        torch.autograd.profiler._prepare_profiler(None, {torch.profiler.ProfilerActivity.CUDA})
        torch.autograd.profiler._disable_profiler()
        marey.step()
        held.append(cuda.machine.c.double_held())
    with marey.record(folder / "second"):
        cuda.start()
        held.append(cuda.machine.c.double_held())
    return held


def test_cupti_is_not_taken_back_from_a_torch_profiler_that_is_about_to_finalize_it(library, tmp_path):
    outcome = forked.run(torn_down, library, tmp_path, env={"TEARDOWN_CUPTI": "1"})
    assert outcome.value == [0, 0]
    assert sum("TEARDOWN_CUPTI" in warning for warning in outcome.said) == 2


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
    assert device_details(tmp_path) == ["none"]
    assert "unseen_device_work" in {it["kind"] for it in marey.open(tmp_path).analyze().to_dict()["warning_details"]}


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


def light_beside_torch_profiler(library, folder):
    cuda = Cuda(library)
    with marey.record(folder, detail="light", full_every=2):
        cuda.start()
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        graph.capture_end()
        for _ in range(4):
            torch.autograd.profiler._prepare_profiler(None, {torch.profiler.ProfilerActivity.CUDA})
            torch.autograd.profiler._disable_profiler()
            marey.step()
        nvtx = os.environ.get("NVTX_INJECTION64_PATH")
    return cuda.machine.variable("cupti_calls").value, nvtx


def test_light_leaves_cupti_alone_in_its_full_steps_and_captures_too(library, tmp_path):
    outcome = forked.run(light_beside_torch_profiler, library, tmp_path)
    assert (outcome.value, outcome.said) == ((0, None), [])
    assert forked.column("detail", forked.rows(tmp_path, "steps")) == ["full", "light"] * 2
    assert device_details(tmp_path) == ["events"] * 4


def real_imports(library, folder):
    """The libraries that the real libtorch_cuda would call for some functions: during a recording, and after it."""
    path = Path(torch.__file__).parent / "lib/libtorch_cuda.so"
    maps = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    base = min(int(words[0].split("-")[0], 16) for words in maps if words[-1] == str(path.resolve()))
    relocations = subprocess.check_output(f"readelf -rW {path} | grep JUMP_SLO", shell=True, text=True)
    entries = {words[4].split("@")[0]: base + int(words[0], 16) for words in map(str.split, relocations.splitlines())}

    def callee(name):
        found = (ctypes.c_char_p * 4)()
        ctypes.CDLL(None).dladdr(ctypes.c_void_p.from_address(entries[name]), found)
        return Path(found[0].decode()).name.split(".")[0]

    cuda, names = Cuda(library), ["ncclAllReduce", "ncclGroupEnd", "cudaStreamWaitEvent", "cudaGraphLaunch"]
    CALLERS.insert(1, CALLERS.pop(0))
    with marey.record(folder, detail="light"):
        cuda.start()
        during = {callee(name) for name in names}
    return during, [callee(name) for name in names]


def test_the_real_torchs_calls_are_hooked_and_then_go_to_their_own_libraries_again(library, tmp_path):
    outcome = forked.run(real_imports, library, tmp_path)
    assert outcome.value == ({"_native"}, ["libnccl", "libnccl", "libcudart", "libcudart"])


def report_of_the_allocator():
    """Calls the function to which the real CUDA allocator reports its blocks, through its own import of it."""
    import torch

    file = os.path.realpath(Path(torch.__file__).parent / "lib/libc10_cuda.so")
    imports = subprocess.run(["readelf", "-rW", file], capture_output=True, text=True, check=True).stdout
    offset = next(int(line.split()[0], 16) for line in imports.splitlines() if "reportMemoryUsageToProfiler" in line)
    maps = Path("/proc/self/maps").read_text().splitlines()
    base = next(int(line.split("-")[0], 16) for line in maps if file in line)
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4, ctypes.c_uint16)
    cuda_0 = 1
    return lambda *numbers: signature(ctypes.c_void_p.from_address(base + offset).value)(*numbers, cuda_0)


def running_out(library, folder, allowed, free):
    import torch

    cuda, report, gb = Cuda(library), report_of_the_allocator(), 10**9
    totals = {"allocated_bytes": {"all": {"current": 40 * gb, "peak": 40 * gb}}}
    torch._C._cuda_memoryStats = lambda _: totals | {"reserved_bytes": {"all": {"current": 41 * gb}}}

    def forward():
        report(4096, 30 * gb, 40 * gb, 41 * gb)
        [observe] = cuda.oom_observers
        observe(0, 5 * gb, allowed * gb, free * gb)

    with marey.record(folder):
        cuda.start()
        forward()
    report(8192, gb, 41 * gb, 41 * gb)


@pytest.mark.parametrize(("allowed", "free", "cause"), [(44, 30, "capped"), (80, 1, "taken_by_others")])
def test_a_gpus_blocks_and_its_failure_are_recorded_with_their_lines(library, tmp_path, allowed, free, cause):
    forked.run(running_out, library, tmp_path, allowed, free)
    [block] = forked.rows(tmp_path, "allocations", device=0)
    assert (block["address"], block["bytes"], block["reserved_bytes"]) == (4096, 30 * 10**9, 41 * 10**9)
    assert "forward (test_torch_cuda.py:" in block["stack"]
    failure = marey.open(tmp_path).analyze().to_dict()["memory"]["out_of_memory"]
    assert (failure["cause"], failure["step"], failure["where"][0]["name"]) == (cause, 0, "forward")
    assert failure["held"] == [
        {"category": "activations", "bytes": 30 * 10**9},
        {"category": "other", "bytes": 10 * 10**9},
    ]
