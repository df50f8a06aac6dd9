"""The JSON of JAX's profiler and of rocprofv3."""

import gzip
import json
import shutil
from pathlib import Path

import pytest
from forked import column, rows

import marey

# JAX 0.10.2 wrote it on a CPU, for six jitted steps. Each first calls `load` in train.py, which sleeps 10 ms.
JAX = Path(__file__).parent / "fixtures/jax-cpu.trace.json.gz"
ROCPROF = Path(__file__).parent.parent.parent / "shared/data/rocprof/results.json.gz"


def test_jax_on_a_cpu_has_its_steps_its_operations_and_its_slow_function(tmp_path):
    run = tmp_path / "plugins/profile/2026_01_01"
    run.mkdir(parents=True)
    for name in "host.trace.json.gz", "perfetto_trace.json.gz":
        shutil.copy(JAX, run / name)
    trace = marey.open(tmp_path)
    assert (trace.warnings, trace.steps["step"].to_pylist()) == ([], list(range(6)))
    events = json.loads(gzip.decompress(JAX.read_bytes()))["traceEvents"]
    operations = [event for event in events if "hlo_op" in event.get("args", {})]
    kernels = trace.kernels.to_pylist()
    assert sorted(column("name", kernels)) == sorted(column("name", operations))
    assert sum(column("duration_ns", kernels)) == pytest.approx(1000 * sum(column("dur", operations)), rel=1e-4)
    assert {(row["step"], row["operator"]) for row in kernels} == {(it, "PjitFunction(update)") for it in range(6)}
    first = trace.analyze().to_dict()["bottlenecks"][0]
    assert (first["kind"], first["where"][0]["name"], first["where"][0]["line"]) == ("host_code", "load", 5)
    assert first["gain_ns"] == pytest.approx(10e6, rel=0.1)


def test_jax_on_a_gpu_has_the_kernels_of_its_streams_and_not_their_summaries(tmp_path):
    def named(what, name, **ids):
        return {"ph": "M", "name": what, "args": {"name": name}, **ids}

    def event(pid, tid, name, start, **args):
        return {"ph": "X", "pid": pid, "tid": tid, "name": name, "ts": start, "dur": 5, "args": args}

    events = [
        named("process_name", "/device:GPU:1", pid=2),
        named("thread_name", "Stream #13(Compute)", pid=2, tid=13),
        named("thread_name", "XLA Modules", pid=2, tid=99),
        named("process_name", "/host:CPU", pid=701),
        event(2, 13, "gemm", 20, correlation_id="7", hlo_op="dot"),
        event(2, 99, "jit_update", 20),
        event(701, 1, "cuLaunchKernel", 10, correlation_id="7"),
        {},
    ]
    (tmp_path / "a.json").write_text(json.dumps({"traceEvents": events}))
    [kernel] = rows(tmp_path / "a.json", "kernels")
    [launch] = rows(tmp_path / "a.json", "spans", kind="api")
    assert (kernel["name"], kernel["device"], kernel["correlation"], launch["correlation"]) == ("gemm", 1, 7, 7)


def rocprof_job():
    records = {"kernel_dispatch": [], "hip_api": [], "marker_api": [], "memory_copy": []}
    markers = []

    def add(table, start, length, correlation, **more):
        times = {"start_timestamp": 10**12 + start, "end_timestamp": 10**12 + start + length}
        records[table].append({"thread_id": 5, "correlation_id": {"internal": correlation}, **times, **more})

    sizes = {"workgroup_size": {"x": 64, "y": 1, "z": 1}, "grid_size": {"x": 640, "y": 2, "z": 1}}
    dispatch = {"agent_id": {"handle": 12}, "queue_id": {"handle": 3}, "kernel_id": 8, **sizes}
    for step in range(4):
        start = step * 1000
        markers.append({"key": 100 + step, "value": f"step {step}"})
        add("marker_api", start, 1000, 100 + step)
        add("hip_api", start + 10, 20, step + 1, kind=0, operation=1)
        add("kernel_dispatch", start + 50, 700, step + 1, dispatch_info=dispatch)
    add("memory_copy", 800, 50, 9, src_agent_id={"handle": 10}, dst_agent_id={"handle": 12}, bytes=4096)
    process = {
        "agents": [{"id": {"handle": 10 + at}, "type": 2 if at else 1, "product_name": "MI"} for at in range(3)],
        "strings": {"buffer_records": [{"operations": ["hipMalloc", "hipLaunchKernel"]}], "marker_api": markers},
        "kernel_symbols": [{"kernel_id": 8, "kernel_name": "_Z4gemm", "formatted_kernel_name": "gemm"}],
        "buffer_records": records,
    }
    return json.dumps({"rocprofiler-sdk-tool": [process]}, indent=1)


def test_rocprof_has_its_kernels_in_the_steps_of_their_launches(tmp_path):
    (tmp_path / "a.json").write_text(rocprof_job())
    kernels = rows(tmp_path / "a.json", "kernels", kind="kernel")
    assert [(row["step"], row["name"], row["device"], row["grid"]) for row in kernels] == [
        (step, "gemm", 1, "[10,2,1]") for step in range(4)
    ]
    [copy] = rows(tmp_path / "a.json", "kernels", kind="memcpy")
    assert (copy["name"], copy["bytes"], copy["device"]) == ("Memcpy HtoD", 4096, 1)


def test_a_rocprof_file_that_is_cut_short_says_so(tmp_path):
    (tmp_path / "a.json").write_text(rocprof_job()[:-300])
    with pytest.raises(marey.Error, match="rocprofv3's JSON, but damaged or cut short"):
        marey.open(tmp_path / "a.json")


@pytest.mark.skipif(not ROCPROF.exists(), reason="the public traces are not here")
def test_a_real_rocprof_file_has_the_totals_of_its_records():
    [rank] = marey.open(ROCPROF).summary().to_dict()["ranks"]
    assert (rank["kernel_count"], rank["kernel_ns"]) == (43_915, 4_441_741_378)
