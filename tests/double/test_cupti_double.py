"""The CUPTI source and the NCCL plugin, end to end against the double. Each test's body runs in a new process."""

import ctypes
import gzip
import json
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from decimal import Decimal
from pathlib import Path

import pytest
import rig
from rig import Communicator, Machine, span, torch_call

import marey
from marey import _native

DATA = Path(__file__).parents[3] / "shared/data"
ALL_REDUCE = "_Z39ncclDevKernel_AllReduce_Sum_f32_RING_LLv"


@pytest.fixture(scope="module")
def doubles(tmp_path_factory):
    folder = tmp_path_factory.mktemp("doubles")
    return {version: rig.build(version, folder) for version in rig.WHEELS}


def _on_machine(play, library, *args):
    return play(Machine(library), *args)


@pytest.fixture
def play(doubles, tmp_path):
    def run(function, *args, version="newest"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(_on_machine, function, doubles[version], tmp_path, *args).result()

    return run


def select(folder, table, columns, order="correlation"):
    import duckdb

    return duckdb.sql(
        f"select {columns} from read_parquet(?) order by {order}", params=[f"{folder}/{table}/*.parquet"]
    ).fetchall()


def every_kind_of_record(machine, folder, real_cupti):
    if real_cupti:
        walker = ctypes.cast(ctypes.CDLL(real_cupti).cuptiActivityGetNextRecord, ctypes.c_void_p)
        ctypes.c_void_p.in_dll(machine.c, "double_real_next_record").value = walker.value
    with machine.recording(folder):
        with span("net.0", "module"), span("mm"):
            machine.kernel(machine.call(), "_Z4gemmIfEvPT_", duration=1234)
        machine.c.double_unasked()
        machine.call(17)  # cudaGetDevice, which is not on the list
        now = time.time_ns()
        machine.c.double_memcpy(machine.call(41), 8, now, now + 20, 4096)
        machine.c.double_memset(machine.call(51), 8, now, now + 30, 64)
        for use in 1, 2:
            machine.c.double_event(record := machine.call(135), 7 + use, 5, use)
        machine.c.double_stream_wait(machine.call(147), 7, time.time_ns(), 5, 2)
        ctypes.c_size_t.in_dll(machine.c, "double_dropped").value = 3
        machine.step()
    return record, machine.c.double_held()


@pytest.mark.parametrize(
    ("version", "is_real"), [*((v, False) for v in rig.WHEELS), ("12.1", True), ("12.8", True), ("13.0", True)]
)
def test_each_version_of_each_record_is_read_by_field(play, tmp_path, version, is_real):
    record, held = play(every_kind_of_record, is_real and rig.real_cupti(version), version=version)
    assert held == 0
    assert select(tmp_path, "kernels", "step, name, stream, duration_ns, bytes, operator, module") == [
        (0, "void gemm<float>(float*)", 7, 1234, None, "mm", "net.0"),
        (0, "Memcpy HtoD (Pinned -> Device)", 8, 20, 4096, None, None),
        (0, "Memset", 8, 30, 64, None, None),
    ]
    assert select(tmp_path, "kernels", "grid, block, registers, shared_bytes")[0] == ("[1,2,3]", "[4,5,6]", 40, 780)
    assert select(tmp_path, "syncs", "kind, stream, awaited_stream, awaited_correlation")[-1] == (
        "stream_wait",
        7,
        9,
        record,
    )
    calls = [name for name, kind in select(tmp_path, "spans", "name, kind") if kind == "api"]
    assert calls == [
        "cudaLaunchKernel",
        "cudaMemcpyAsync",
        "cudaMemsetAsync",
        *["cudaEventRecord"] * 2,
        "cudaStreamWaitEvent",
    ]
    assert marey.check(tmp_path)["warnings"] == ["rank 0: 3 gpu records dropped by cupti"]


def collectives(machine, folder, abi):
    def launch(name, *operations):
        machine.kernel(machine.call(652, is_driver=True), name, stream=20, duration=500)
        if communicator:
            communicator.report(*operations)

    communicator = abi and Communicator(abi)
    with machine.recording(folder):
        with torch_call("all_reduce", 400):
            launch(ALL_REDUCE, ("AllReduce", 100))
        for op in "send", "recv":
            with torch_call(op, 40, peer=1, is_batched=True):
                pass
        launch("ncclDevKernel_SendRecv", ("Send", 10), ("Recv", 10))
        launch(ALL_REDUCE, ("AllReduce", 7))  # not through PyTorch
        machine.step()
    if communicator:
        communicator.close()


@pytest.mark.parametrize("abi", [3, 4, 5])
def test_a_collective_is_one_row_joined_to_its_kernel(play, tmp_path, abi):
    play(collectives, abi)
    first, fused, last = (correlation for (correlation,) in select(tmp_path, "kernels", "correlation"))
    communicator = f"{Communicator.ID:016x}"
    columns = "op, group_name, sequence, bytes, correlation, duration_ns, algorithm, protocol, communicator"
    assert select(tmp_path, "collectives", columns, "launch_id") == [
        ("all_reduce", "0", 0, 400, first, 500, "RING", "LL", communicator),
        ("send", "0", 0, 40, fused, 500, None, None, communicator),
        ("recv", "0", 0, 40, fused, 500, None, None, communicator),
        ("all_reduce", communicator, 0, 28, last, 500, "RING", "LL", communicator),
    ]
    assert not marey.check(tmp_path)["warnings"]


def test_without_the_plugin_rows_come_from_launches_and_kernels(play, tmp_path):
    play(collectives, None)
    assert select(tmp_path, "collectives", "op, source, duration_ns", "launch_id") == [
        ("all_reduce", "torch", 500),
        ("send", "torch", 500),
        ("recv", "torch", 500),
        ("all_reduce", "kernel", 500),
    ]
    [warning] = marey.check(tmp_path)["warnings"]
    assert "plugin did not report" in warning


def light_steps(machine, folder):
    """The device begins only after the host has enqueued all three steps, across a wrap of the correlation ids."""
    ctypes.c_uint32.in_dll(machine.c, "double_correlation").value = 2**32 - 8
    communicator, start = Communicator(5), time.time_ns() + 10**9
    with machine.recording(folder, "light"):
        machine.gpu.watch_communication()
        for step in range(3):
            for index in range(step + 2):
                machine.kernel(machine.call(), "gemm", start=(start := start + 150), duration=100)
                if index == 0:
                    with torch_call("all_reduce", 4):
                        machine.kernel(machine.call(652, is_driver=True), ALL_REDUCE, stream=20, start=start)
                        communicator.report(("AllReduce", 1))
            machine.step("light")


@pytest.mark.parametrize("version", ["12.1", "newest"])
def test_light_keeps_communication_and_the_busy_time_between(play, tmp_path, version):
    play(light_steps, version=version)
    expected = []
    for step in range(3):
        expected += [(step, "busy", 1, 100), (step, "kernel", None, None), (step, "busy", step + 1, 100 * (step + 1))]
    assert select(tmp_path, "kernels", "step, kind, kernel_count, busy_ns") == expected
    assert select(tmp_path, "collectives", "step, duration_ns") == [(step, 1000) for step in range(3)]
    assert not select(tmp_path, "spans", "name")


def replays(machine, folder):
    communicator = Communicator(5)
    with machine.recording(folder, "off"):
        machine.gpu.set_detail("full")
        _native.graph_event(1, "began")
        with span("mm"):
            machine.call()
        machine.kernel(machine.call(), "beside the capture", stream=9)
        with span("reduce"), torch_call("all_reduce", 8, carrier="captured"):
            machine.call(652, is_driver=True)
            communicator.report(("AllReduce", 2))
        _native.graph_event(1, "ending")
        for _ in range(2):
            machine.step()
            _native.graph_event(1, "replaying")
            launch = machine.call(311)
            machine.kernel(launch, ALL_REDUCE, node=(2 << 32) + 4)
            machine.kernel(launch, "gemm", node=2 << 32)
        machine.step()


def test_each_replay_of_a_graph_has_its_operators_and_its_own_collectives(play, tmp_path):
    play(replays)
    assert select(tmp_path, "kernels", "step, operator", "step, graph_node") == [
        (1, "mm"),
        (1, "reduce"),
        (2, "mm"),
        (2, "reduce"),
    ]
    assert select(tmp_path, "collectives", "step, sequence, bytes, duration_ns, algorithm") == [
        (1, 0, 8, 1000, "RING"),
        (2, 1, 8, 1000, "RING"),
    ]


def last_wanted_step(machine, folder):
    with machine.recording(folder):
        launch = machine.call()
        machine.step("off")
        machine.kernel(launch, "wanted")
        machine.kernel(machine.call(), "unwanted")


def test_cupti_stays_on_for_the_work_of_the_last_wanted_step(play, tmp_path):
    play(last_wanted_step)
    assert select(tmp_path, "kernels", "step, name") == [(0, "wanted")]


def hang(machine, folder):
    with machine.recording(folder, hang_seconds=0.5):
        for start, duration in (None, 1000), (None, None), (0, None):
            with torch_call("all_reduce", 4):
                machine.kernel(machine.call(652, is_driver=True), ALL_REDUCE, start=start, duration=duration)
        deadline = time.monotonic() + 30
        while marey.open(folder).kernels.num_rows < 3 and time.monotonic() < deadline:
            time.sleep(0.2)
        machine.recorder.history(1)
        rows = sorted(marey.open(folder).collectives.to_pylist(), key=lambda row: row["sequence"])
    return [(row["start_ns"] is not None, row["duration_ns"] is not None) for row in rows]


def test_while_hung_the_journal_tells_finished_started_and_enqueued_apart(play):
    assert play(hang) == [(True, True), (True, False), (False, False)]


def second_client(machine, folder):
    assert machine.c.cuptiSubscribe(ctypes.byref(ctypes.c_void_p()), None, None) == 0
    with pytest.raises(marey.Error, match="holds CUPTI"), machine.recording(folder):
        pass
    return machine.c.double_held()


def test_a_client_that_holds_cupti_is_left_alone(play):
    assert play(second_client) == 1


def floods(machine, folder):
    for turn in range(3):
        with machine.recording(folder / str(turn)):
            threads = [
                threading.Thread(target=machine.c.double_flood, args=(10_000, time.time_ns(), b"gemm"))
                for _ in range(8)
            ]
            for thread in threads:
                thread.start()
            if (child := os.fork()) == 0:
                machine.gpu.release()
                machine.recorder.close(False)
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
            for thread in threads:
                thread.join()
            machine.step()
        machine.c.double_flood(100, time.time_ns(), b"unrecorded")
        assert machine.c.double_held() == 0


def test_threads_forks_and_restarts_lose_nothing(play, tmp_path):
    play(floods)
    for turn in range(3):
        assert select(tmp_path / str(turn), "kernels", "count(distinct correlation), count(step), count(*)", "1") == [
            (80_000,) * 3
        ]
        assert not marey.check(tmp_path / str(turn))["warnings"]


def kineto_file(machine, folder, file):
    trace = json.loads(gzip.decompress(file.read_bytes()), parse_float=Decimal)
    work = [event for event in trace["traceEvents"] if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]
    communicator = Communicator(5, ranks=8)
    with machine.recording(folder):
        machine.recorder.set_rank(trace["distributedInfo"]["rank"], 8)
        shift = time.time_ns() - int(min(event["ts"] for event in work) * 1000)
        for event in sorted(work, key=lambda event: event["args"]["correlation"]):
            start, duration, stream = int(event["ts"] * 1000) + shift, int(event["dur"] * 1000), event["args"]["stream"]
            if event["cat"] != "kernel":
                machine.c.double_memcpy(machine.call(41), stream, start, start + duration, 0)
            elif event["name"].startswith("nccl"):
                with torch_call("all_reduce", 4):
                    machine.kernel(machine.call(652, is_driver=True), event["name"], stream, start, duration)
                    communicator.report(("AllReduce", 1))
            else:
                machine.kernel(machine.call(), event["name"], stream, start, duration)
        machine.step()


@pytest.mark.skipif(not DATA.exists(), reason="the public traces are not beside this checkout")
def test_a_real_job_played_through_the_double_gives_its_known_totals(play, tmp_path):
    job = "kineto/jobs/megatron-tp8-a100"
    files = sorted((DATA / job).iterdir())
    threads = [threading.Thread(target=play, args=(kineto_file, file)) for file in files]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    expected = json.loads((DATA / "answers.json").read_text())["totals"][job]
    attempts = range(marey.check(tmp_path)["attempts"])
    ranks = [
        rank for attempt in attempts for rank in marey.open(tmp_path, attempt=attempt).summary().to_dict()["ranks"]
    ]
    assert {str(rank["rank"]): {key: rank[key] for key in expected["0"]} for rank in ranks} == expected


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


def real_nccl(machine, folder, library):
    os.environ["NCCL_PROFILER_PLUGIN"] = "libnccl-profiler-marey.so"
    symbols = subprocess.run(["nm", library], capture_output=True, text=True, check=True).stdout.splitlines()
    offsets = {line.split()[-1]: int(line.split()[0], 16) for line in symbols if line[0] != " "}
    base = ctypes.cast(ctypes.CDLL(library).ncclGetVersion, ctypes.c_void_p).value - offsets["ncclGetVersion"]
    load_plugin = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(
        base + offsets["_Z22ncclProfilerPluginInitP8ncclComm"]
    )
    return load_plugin(ctypes.create_string_buffer(16 << 20)), _native.plugin_communicators()


def test_the_loader_of_the_real_nccl_initialises_the_plugin(play):
    # It calls a private function on a zeroed communicator, which is known to work only in this release.
    library = next(rig.unpacked("nccl").glob("nvidia/nccl/lib/libnccl.so.2"))
    assert play(real_nccl, library) == (0, 1)
