"""Builds the double against NVIDIA's headers, which come from their wheels, and plays the part of CUDA and NCCL."""

import contextlib
import ctypes
import os
import subprocess
import sys
import time
from ctypes import c_char_p, c_int, c_size_t, c_uint8, c_uint32, c_uint64, c_void_p
from pathlib import Path

from marey import _native

HERE = Path(__file__).parent
CACHE = HERE.parent.parent / "target/nvidia"
WHEELS = {
    "12.1": ["nvidia-cuda-cupti-cu12==12.1.105", "nvidia-cuda-runtime-cu12==12.9.79"],
    "12.8": ["nvidia-cuda-cupti-cu12==12.8.90", "nvidia-cuda-runtime-cu12==12.9.79"],
    "13.0": ["nvidia-cuda-cupti==13.0.85", "nvidia-cuda-runtime==13.5.76"],
    "newest": ["nvidia-cuda-cupti==13.5.76", "nvidia-cuda-runtime==13.5.76", "nvidia-cuda-crt==13.5.79"],
}
NCCL_WHEEL = "nvidia-nccl-cu13==2.32.3"


def unpacked(version):
    wheels = [NCCL_WHEEL] if version == "nccl" else WHEELS[version]
    folder = CACHE / version
    if not folder.exists():
        subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", folder, *wheels], check=True)
    return folder


def real_cupti(version):
    return next(unpacked(version).glob("nvidia/*/lib/libcupti.so.*"))


def build(version, folder):
    # Only the newest set has crt/, which compiles with all the others.
    includes = [f"-I{path}" for name in (version, "newest") for path in unpacked(name).glob("nvidia/*/include")]
    library = folder / f"double-{version}.so"
    flags = [
        "-shared",
        "-fPIC",
        "-O2",
        "-Wall",
        "-Werror",
        "-Wno-deprecated-declarations",
        "-Wl,-soname,libcuda.so.1,-Bsymbolic",
    ]
    subprocess.run(["cc", *flags, *includes, HERE / "double.c", "-o", library], check=True)
    return library


class Machine:
    """A process can load one, since marey keeps the first CUPTI that it finds."""

    def __init__(self, library):
        os.environ["MAREY_CUPTI_LIBRARY"] = str(library)
        self.c = ctypes.CDLL(library)
        work = [c_uint32, c_uint32, c_uint64, c_uint64]
        self.c.double_call.argtypes, self.c.double_call.restype = [c_int, c_uint32, c_uint64, c_uint64], c_uint32
        self.c.double_kernel.argtypes = [*work, c_char_p, c_uint64]
        self.c.double_memcpy.argtypes = self.c.double_memset.argtypes = [*work, c_uint64]
        self.c.double_event.argtypes = [c_uint32, c_uint32, c_uint32, c_uint64]
        self.c.double_stream_wait.argtypes = [c_uint32, c_uint32, c_uint64, c_uint32, c_uint64]
        self.c.double_flood.argtypes = [c_uint32, c_uint64, c_char_p]
        self._names = {}

    def call(self, function=211, is_driver=False):
        now = time.time_ns()
        time.sleep(0.0001)
        return self.c.double_call(is_driver, function, now, time.time_ns())

    def kernel(self, correlation, name, stream=7, start=None, duration=1000, node=0):
        start = time.time_ns() if start is None else start
        name = self._names.setdefault(name, name.encode())
        self.c.double_kernel(correlation, stream, start, 0 if duration is None else start + duration, name, node)

    @contextlib.contextmanager
    def recording(self, folder, detail="full", hang_seconds=30):
        self.recorder, self._step = _native.Recorder(str(folder), 0, detail, None), 0
        try:
            self.gpu = _native.Gpu(self.recorder, False, hang_seconds)
            self.gpu.set_detail(detail)
            yield
            self.gpu.release()
        finally:
            self.recorder.close(False)

    def step(self, detail="full"):
        self._step += 1
        self.recorder.mark(True, self._step, detail, None)
        self.gpu.set_detail(detail)


@contextlib.contextmanager
def span(name, kind="annotation"):
    key = _native.begin_span(name, kind)
    yield
    _native.end_span(key, kind)


@contextlib.contextmanager
def torch_call(op, size, peer=None, carrier="device", is_batched=False):
    _native.launch_collective(op, "0", (size, "float32"), peer, 0, carrier, is_batched)
    yield
    _native.collective_returned(False)


def _descriptor(version, is_collective):
    """NCCL's event descriptor, member by member, so that the C rules for layout give the offsets."""
    head = [("type", c_uint64 if version == 5 else c_uint8), ("parent", c_void_p), ("rank", c_int)]
    communicator = [("name", c_char_p), ("comm", c_uint64)] if version == 3 else [("_union_starts_here", c_void_p * 0)]
    collective = [("seq", c_uint64), ("func", c_char_p), ("send", c_void_p), ("recv", c_void_p), ("count", c_size_t)]
    collective += [("peer", c_int), ("datatype", c_char_p), ("channels", c_uint8), ("warps", c_uint8)]
    collective += [("algo", c_char_p), ("proto", c_char_p)]
    message = [("func", c_char_p), ("buff", c_void_p), ("datatype", c_char_p), ("count", c_size_t), ("peer", c_int)]
    fields = head + communicator + (collective if is_collective else message)
    return type("Descriptor", (ctypes.Structure,), {"_fields_": fields})


class Communicator:
    """Finds the plugin by its soname and calls it, as NCCL does."""

    ID = 0xC0FFEE

    def __init__(self, version, ranks=2):
        table = (c_void_p * 6).in_dll(ctypes.CDLL("libnccl-profiler-marey.so"), f"ncclProfiler_v{version}")
        init, self._start, self._stop, _, self._finalize = (ctypes.CFUNCTYPE(c_int)(address) for address in table[1:])
        self._version, self._context, mask = version, c_void_p(), c_int()
        context, identity, rest = ctypes.byref(self._context), c_uint64(self.ID), (1, ranks, 0, None)
        arguments = {
            3: (context, ctypes.byref(mask)),
            4: (context, ctypes.byref(mask), None, identity, *rest),
            5: (context, identity, ctypes.byref(mask), None, *rest),
        }
        assert init(*arguments[version]) == 0
        assert (ctypes.string_at(table[0]), mask.value) == (b"marey", 7)

    def report(self, *operations):
        """What NCCL does straight after launching the kernel that carries these (function, count) pairs."""
        handles = [self._begin(1)]
        for function, count in operations:
            kind = 4 if function in ("Send", "Recv") else 2
            members = {"func": function.encode(), "count": count, "datatype": b"ncclFloat32", "peer": 1}
            handles.append(self._begin(kind, comm=self.ID, algo=b"RING", proto=b"LL", **members))
        assert not any(self._stop(handle) for handle in reversed(handles))

    def close(self):
        assert self._finalize(self._context) == 0

    def _begin(self, kind, **members):
        descriptor, handle = _descriptor(self._version, kind == 2)(), c_void_p()
        ctypes.memset(ctypes.byref(descriptor), 0xAB, ctypes.sizeof(descriptor))
        for name, value in {"type": kind, **members}.items():
            setattr(descriptor, name, value)
        assert self._start(self._context, ctypes.byref(handle), ctypes.byref(descriptor)) == 0
        return handle
