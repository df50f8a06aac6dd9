"""A program that speaks to CUDA's driver itself. It is this file, so that the machine needs no compiler."""

import collections
import ctypes
import os
import subprocess
import sys
import time

STEPS, LAUNCHES = 8, 5
IDLE_KERNEL = b".version 7.0\n.target sm_52\n.address_size 64\n.visible .entry idle() { ret; }"


def program_without_torch(out):
    from workloads import rows, warnings_of

    trace = out / "trace"
    subprocess.run([sys.executable, "-m", "marey", "record", "-o", trace, "--", sys.executable, __file__], check=True)
    kernels = collections.Counter(row["step"] for row in rows(trace, "kernels", name="idle"))
    assert kernels == dict.fromkeys(range(STEPS), LAUNCHES)
    assert len(rows(trace, "spans", kind="data_loading")) == STEPS
    assert not warnings_of(trace)
    return {"kernels": kernels.total()}


def program():
    cuda = ctypes.CDLL("libcuda.so.1")
    context, module, kernel = (ctypes.c_void_p() for _ in range(3))
    assert cuda.cuInit(0) == 0
    assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert cuda.cuCtxSetCurrent(context) == 0
    assert cuda.cuModuleLoadData(ctypes.byref(module), IDLE_KERNEL) == 0
    assert cuda.cuModuleGetFunction(ctypes.byref(kernel), module, b"idle") == 0

    # These are the calls that marey.h makes.
    library = ctypes.CDLL(os.environ["MAREY_INJECTED_LIBRARY"])
    library.marey_injected_begin.restype = ctypes.c_uint64
    for _ in range(STEPS):
        span = library.marey_injected_begin(b"next batch", b"data_loading")
        time.sleep(0.01)
        library.marey_injected_end(ctypes.c_uint64(span))
        for _ in range(LAUNCHES):
            assert cuda.cuLaunchKernel(kernel, 1, 1, 1, 32, 1, 1, 0, None, None, None) == 0
        assert cuda.cuCtxSynchronize() == 0
        library.marey_injected_step()


if __name__ == "__main__":
    program()
