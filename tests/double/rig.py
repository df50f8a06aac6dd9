"""Builds the double against NVIDIA's headers, which come from their wheels, and plays the part of CUDA and torch."""

import contextlib
import ctypes
import fcntl
import json
import multiprocessing
import os
import subprocess
import sys
import time
import types
from concurrent.futures import ProcessPoolExecutor
from ctypes import c_char_p, c_int, c_uint32, c_uint64
from pathlib import Path

import marey
from marey import _native

HERE = Path(__file__).parent
CACHE = HERE.parent.parent / "target/nvidia"
WHEELS = {
    "12.1": ["nvidia-cuda-cupti-cu12==12.1.105", "nvidia-cuda-runtime-cu12==12.9.79"],
    "12.8": ["nvidia-cuda-cupti-cu12==12.8.90", "nvidia-cuda-runtime-cu12==12.9.79"],
    "13.0": ["nvidia-cuda-cupti==13.0.85", "nvidia-cuda-runtime==13.5.76"],
    "newest": ["nvidia-cuda-cupti==13.5.76", "nvidia-cuda-runtime==13.5.76", "nvidia-cuda-crt==13.5.79"],
}
OTHER_WHEELS = {"nccl": ["nvidia-nccl-cu13==2.32.3"], "nvtx": ["nvidia-nvtx==13.2.86"]}


def unpacked(version):
    wheels = (WHEELS | OTHER_WHEELS)[version]
    folder = CACHE / version
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", folder, *wheels]
            subprocess.run(install, check=True)
    return folder


def real_cupti(version):
    return next(unpacked(version).glob("nvidia/*/lib/libcupti.so.*"))


def compiler(version):
    # Only the newest set has crt/, which compiles with all the others.
    includes = [f"-I{path}" for name in (version, "newest") for path in unpacked(name).glob("nvidia/*/include")]
    return ["cc", "-O2", "-Wall", "-Werror", "-Wno-deprecated-declarations", f"-I{HERE}", *includes]


def build(version, folder, without=()):
    """`without` names functions that the library does not export."""
    library, exports = folder / f"double-{version}.so", folder / "exports.map"
    exports.write_text(f"{{ global: *; local: {'; '.join(without)}; }};" if without else "{ global: *; };")
    flags = ["-shared", "-fPIC", f"-Wl,-soname,libcuda.so.1,-Bsymbolic,--version-script={exports}"]
    sources = [HERE / name for name in ("cupti.c", "work.c", "rival.c", "streams.c")]
    subprocess.run([*compiler(version), *flags, *sources, "-o", library], check=True)
    build_torch(library, torch_beside(library), "now")
    return library


def torch_beside(double):
    return Path(double).with_name("libtorch_double.so")


def build_torch(double, library, binding):
    """The stand-in for libtorch_cuda. Its imports are bound `now` and read-only, or `lazy` as in torch's wheels."""
    if not library.exists():
        flags = ["-shared", "-fPIC", f"-Wl,-z,relro,-z,{binding}"]
        subprocess.run(["cc", "-O2", "-Wall", "-Werror", *flags, HERE / "torch.c", double, "-o", library], check=True)
    return library


def build_program(double):
    """Beside it, the double has the driver's name."""
    program = double.with_name("program") / "program"
    program.parent.mkdir()
    program.with_name("libcuda.so.1").symlink_to(double)
    includes = [f"-I{path}" for path in (marey.get_include(), *unpacked("nvtx").glob("nvidia/*/include"))]
    subprocess.run([*compiler("newest"), *includes, HERE / "program.c", double, "-o", program], check=True)
    return program


def build_clock(folder):
    library = folder / "clock.so"
    subprocess.run([*compiler("newest"), "-shared", "-fPIC", HERE / "clock.c", "-o", library], check=True)
    return library


def build_rival(double, library):
    """The rival as a library of its own, which imports CUPTI's functions. The double's own copy imports nothing."""
    flags = ["-shared", "-fPIC", "-Wl,-Bsymbolic"]
    subprocess.run([*compiler("newest"), *flags, HERE / "rival.c", double, "-o", library], check=True)
    return library


def play(library, function, *args):
    """Calls `function(machine, *args)` in a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_on_machine, library, function, *args).result()


def _on_machine(library, function, *args):
    return function(Machine(library), *args)


def select(folder, table, columns, order="correlation"):
    import duckdb

    query = f"select {columns} from read_parquet(?) order by {order}"
    return duckdb.sql(query, params=[f"{folder}/{table}/*.parquet"]).fetchall()


def warning_kinds(folder):
    return {warning["kind"] for warning in marey.open(folder).summary().to_dict()["warning_details"]}


def losses(folder):
    [process] = folder.glob("processes/*.json")
    return json.loads(process.read_text())["losses"]


class Machine:
    """A process can load one, since marey keeps the first CUPTI that it finds."""

    def __init__(self, library):
        os.environ["MAREY_CUPTI_LIBRARY"] = str(library)
        self.c = ctypes.CDLL(library)
        work = [c_uint32, c_uint32, c_uint64, c_uint64]
        self.c.double_call.argtypes, self.c.double_call.restype = [c_int, c_uint32, c_uint64, c_uint64], c_uint32
        self.c.double_kernel.argtypes = [*work, c_char_p, c_uint64]
        self.c.double_memcpy.argtypes = self.c.double_memset.argtypes = [*work, c_uint64]
        self.c.double_copy.argtypes = [*work, c_uint64, c_char_p, c_char_p]
        self.c.double_peer_copy.argtypes = [*work, c_uint64]
        self.c.double_range.argtypes = [c_uint32, c_uint64, c_uint64, c_char_p]
        self.c.double_overhead.argtypes = [c_int, c_uint64, c_uint64]
        self.c.double_event.argtypes = [c_uint32, c_uint32, c_uint32, c_uint64]
        self.c.double_stream_wait.argtypes = [c_uint32, c_uint32, c_uint64, c_uint32, c_uint64]
        self.c.double_flood.argtypes = [c_uint32, c_uint64, c_char_p]
        self.c.double_cycles.restype = c_uint64
        self.c.double_busy_until.argtypes = [c_uint64, c_uint64]
        self._names = {}
        self.use_torch(torch_beside(library))

    def use_torch(self, library):
        # A process that has imported torch has the real runtime and NCCL too.
        self.torch = ctypes.PyDLL(library, os.RTLD_LAZY | os.RTLD_DEEPBIND * ("torch" in sys.modules))
        self.callers = [str(library)]
        for name in "all_reduce", "send", "wait", "replay":
            getattr(self.torch, f"torch_{name}").argtypes = [c_uint64, c_uint64]

    def variable(self, name):
        return c_int.in_dll(self.c, f"double_{name}")

    @contextlib.contextmanager
    def dropping(self):
        switch = c_int.in_dll(self.c, "double_is_dropping")
        switch.value = True
        yield
        switch.value = False

    @contextlib.contextmanager
    def stalled_writer(self):
        """It is caught reading a buffer, whose one record makes no row."""
        switch = c_int.in_dll(self.c, "double_is_stalled")
        switch.value = True
        try:
            self.c.double_unasked()
            self.recorder.flush_gpu()
            while not c_int.in_dll(self.c, "double_stalled_threads").value:
                time.sleep(0.005)
            yield
        finally:
            switch.value = False

    def call(self, function=211, is_driver=False):
        now = time.time_ns()
        time.sleep(0.0001)
        return self.c.double_call(is_driver, function, now, time.time_ns())

    def kernel(self, correlation, name, stream=7, start=None, duration=1000, node=0):
        start = time.time_ns() if start is None else start
        name = self._names.setdefault(name, name.encode())
        self.c.double_kernel(correlation, stream, start, 0 if duration is None else start + duration, name, node)

    @contextlib.contextmanager
    def recording(self, folder, detail="full", hang_seconds=30, steps=(0, None), detaches=False):
        settings = {"folder": folder, "detail": detail, "steps": steps, "full_every": 0, "full_budget_bytes": 2**40}
        self.recorder = _native.Recorder(
            types.SimpleNamespace(**settings, max_size_bytes=None, spool=None, spool_seconds=600), 0, None
        )
        self.steps_done = 0
        try:
            self.recorder.attach_gpu(self.callers, "free", hang_seconds, detaches)
            yield
        finally:
            self.recorder.close(False)

    def step(self):
        self.steps_done += 1
        self.recorder.mark(True, self.steps_done, None)

    def lend_cupti(self):
        self.recorder.set_cupti_access("taken")

    def take_cupti_back(self):
        self.recorder.set_cupti_access("after_kineto")

    @contextlib.contextmanager
    def capturing(self, graph):
        is_traced = self.recorder.begin_graph_capture()
        _native.graph_event(graph, "began" if is_traced else "began_untraced")
        yield
        _native.graph_event(graph, "ending")
        self.recorder.end_graph_capture()


@contextlib.contextmanager
def span(name, kind="annotation"):
    key = _native.begin_span(name, kind)
    yield
    _native.end_span(key, kind)


@contextlib.contextmanager
def torch_call(op, size, peer=None, is_batched=False):
    _native.launch_collective(op, "0", (size, "float32"), peer, "device", is_batched)
    yield
    _native.collective_returned()
