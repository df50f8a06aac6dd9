"""A C program is recorded through the library that the double's `cuInit` loads, with NVIDIA's own NVTX headers."""

import collections
import json
import os
import subprocess
import sys

import pytest
import rig
from commands import command
from forked import processes, rows

import marey

# What the program ends with when all is well, so that its own code is seen to come through.
ITS_EXIT_CODE = 3
VARIABLES = "CUDA_INJECTION64_PATH", "NVTX_INJECTION64_PATH", "NCCL_PROFILER_PLUGIN", "MAREY_INJECTED_LIBRARY"


@pytest.fixture(scope="module")
def program(doubles):
    return rig.build_program(doubles["newest"])


@pytest.fixture
def record(doubles, program, tmp_path):
    def record(*words, options=(), **variables):
        variables |= {"MAREY_CUPTI_LIBRARY": str(doubles["newest"]), "LD_LIBRARY_PATH": str(program.parent)}
        return command("record", "-o", tmp_path, *options, "--", *words, **variables)

    return record


def assert_undisturbed(done, *warnings):
    assert (done.returncode, done.stdout) == (ITS_EXIT_CODE, "done\n"), done.stderr
    assert len(done.stderr.splitlines()) == len(warnings), done.stderr
    assert all(warning in done.stderr for warning in warnings)


def test_the_late_rank_of_a_c_program_is_named(record, program, tmp_path):
    assert_undisturbed(record(program, "header", 12, 2))
    trace = marey.open(tmp_path)
    assert trace.warnings == []
    first = trace.stragglers().to_dict()["findings"][0]
    assert (first["ranks"], first["cause"]) == ([1], "data_loading")
    kernels = collections.Counter(
        (row["rank"], row["step"]) for row in rows(tmp_path, "kernels", name="product(float*)")
    )
    assert kernels == {(rank, step): 1 for rank in range(2) for step in range(12)}
    calls = [(row["sequence"], row["bytes"], row["algorithm"]) for row in rows(tmp_path, "collectives", rank=1)]
    assert sorted(calls) == [(step, 4000, "RING") for step in range(12)]
    assert len(rows(tmp_path, "spans", name="forward é")) == 24
    assert [process["devices"][0]["name"] for process in processes(tmp_path)] == ["Double"] * 2


def test_steps_end_with_the_named_range_of_a_domain(record, program, tmp_path):
    options = "--step-on", "XlaModule:*train_step*", "--span", "checkpoint=outlast*", "--first-step", 100
    assert_undisturbed(record(program, "domain", 5, 1, options=options))
    steps = {row["step"]: row["start_ns"] + row["duration_ns"] for row in rows(tmp_path, "steps")}
    assert sorted(steps) == [100, 101, 102, 103, 104]
    outlasting = rows(tmp_path, "spans", kind="checkpoint")
    assert len(outlasting) == 5
    assert all(row["start_ns"] < steps[row["step"]] < row["start_ns"] + row["duration_ns"] for row in outlasting)


def test_a_range_may_end_a_step_on_another_thread(record, program, tmp_path):
    assert_undisturbed(record(program, "threads", 6, 1, options=("--steps", "2:4")))
    assert sorted(row["step"] for row in rows(tmp_path, "steps")) == [2, 3]
    assert sorted(row["step"] for row in rows(tmp_path, "kernels")) == [2, 2, 3, 3]


def test_light_steps_have_only_the_spans_that_were_asked_for(record, program, tmp_path):
    assert_undisturbed(record(program, "header", 6, 1, options=("--detail", "light")))
    assert {row["name"] for row in rows(tmp_path, "spans")} == {"next batch"}
    assert (len(rows(tmp_path, "steps")), rows(tmp_path, "kernels")) == (6, [])
    assert "cupti" not in processes(tmp_path)[0]["versions"]


def test_a_program_with_no_step_is_recorded_up_to_the_budget(record, program, tmp_path):
    assert_undisturbed(record(program, "nothing", 500, 1, options=("--full-budget", "100kB")), "--step-on")
    assert 0 < len(rows(tmp_path, "kernels")) < 500 * 200
    assert marey.check(tmp_path)["valid"]
    said = str(marey.open(tmp_path).analyze())
    assert ("launch" in said, "torch" in said, "light steps" in said) == (True, False, False)


def test_a_range_that_never_comes_is_warned_of(record, program):
    assert_undisturbed(record(program, "nothing", 2, 1, options=("--step-on", "iteration")), "called iteration")


def test_a_process_that_only_starts_cuda_leaves_no_trace(record, program, tmp_path):
    assert record(program, "nothing", 0, 1).returncode == ITS_EXIT_CODE
    assert processes(tmp_path) == []


def test_the_header_does_nothing_without_marey(program):
    environment = os.environ | {"LD_LIBRARY_PATH": str(program.parent)}
    assert_undisturbed(subprocess.run([program, "header", "2", "1"], env=environment, capture_output=True, text=True))


def test_the_header_is_c_plus_plus_too():
    check = ["c++", "-fsyntax-only", "-Wall", "-Wextra", "-Wpedantic", "-Werror", "-xc++", f"-I{marey.get_include()}"]
    subprocess.run([*check, "-"], input=b"#include <marey.h>\nint main() { marey_step(); }", check=True)


def test_the_library_has_no_python_in_it(record):
    library = record("printenv", "CUDA_INJECTION64_PATH").stdout.strip()
    symbols = subprocess.run(["nm", "-D", library], capture_output=True, text=True, check=True).stdout.split()
    assert "InitializeInjection" in symbols
    assert [symbol for symbol in symbols if symbol.lstrip("_").startswith("Py")] == []


def test_a_job_with_torch_is_left_to_python_and_other_tools_keep_their_places(record):
    job = f"import json, os, torch; print(json.dumps([os.environ.get(name) for name in {VARIABLES}]))"
    done = record(sys.executable, "-c", job, NVTX_INJECTION64_PATH="theirs.so")
    assert json.loads(done.stdout) == [None, "theirs.so", None, None]


def test_python_takes_over_from_the_library_at_its_own_first_step(record, tmp_path):
    job = (
        "import ctypes, time, marey\n"
        "cuda = ctypes.CDLL('libcuda.so.1')\n"
        "cuda.cuInit(0)\n"
        "for _ in range(4):\n"
        "    marey.step()\n"
        "    cuda.double_flood(3, ctypes.c_uint64(time.time_ns()), b'fusion')\n"
        "    time.sleep(0.01)\n"
        "marey.step()"
    )
    done = record(sys.executable, "-c", job)
    assert (done.returncode, done.stderr) == (0, "")
    assert len(processes(tmp_path)) == 1
    assert len(rows(tmp_path, "kernels", name="fusion")) == 12
