"""NVIDIA's own libraries, as far as they run without a device."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import pytest
import rig

from marey import _native


@pytest.mark.parametrize("version", [*rig.WHEELS, "torch's"])
def test_beside_a_real_cupti_with_no_driver_the_source_switches_itself_off(version):
    if Path("/dev/nvidiactl").exists():
        pytest.skip("this machine has a driver")
    load = "import torch" if version == "torch's" else f"import ctypes; ctypes.CDLL({str(rig.real_cupti(version))!r})"
    code = f"{load}\nfrom marey import _native\ntry: _native.probe_cupti()\nexcept _native.Error as error: print(error)"
    assert (
        "NVIDIA driver"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    )


def real_nccl(machine, folder, library, has_early_communicator):
    symbols = subprocess.run(["nm", library], capture_output=True, text=True, check=True).stdout.splitlines()
    offsets = {line.split()[-1]: int(line.split()[0], 16) for line in symbols if line[0] != " "}
    base = ctypes.cast(ctypes.CDLL(library).ncclGetVersion, ctypes.c_void_p).value - offsets["ncclGetVersion"]
    load_plugin = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(
        base + offsets["_Z22ncclProfilerPluginInitP8ncclComm"]
    )
    if has_early_communicator:
        load_plugin(ctypes.create_string_buffer(16 << 20))
    os.environ["NCCL_PROFILER_PLUGIN"] = "libnccl-profiler-marey.so"
    return load_plugin(ctypes.create_string_buffer(16 << 20)), _native.plugin_communicators()


@pytest.mark.parametrize(("has_early_communicator", "communicators"), [(False, 1), (True, 0)])
def test_the_real_nccl_initialises_the_plugin_unless_it_has_looked_before(play, has_early_communicator, communicators):
    # It calls a private function on a zeroed communicator, which is known to work only in this release.
    library = next(rig.unpacked("nccl").glob("nvidia/nccl/lib/libnccl.so.2"))
    assert play(real_nccl, library, has_early_communicator) == (0, communicators)
