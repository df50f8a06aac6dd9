"""The CUPTI source, end to end against the double. Each test's body runs in a new process."""

import ctypes
import os
import shutil
import threading
import time

import pytest
import rig
from nccl_driver import ALL_REDUCE, Nccl
from rig import select, span, torch_call

import marey
from marey import _native

CONCURRENT_KERNEL = 10
TAKEOVER = "rank 0: another tool has taken over CUPTI, so GPU work is missing; host recording goes on"


def every_kind_of_record(machine, folder, real_cupti):
    if real_cupti:
        walker = ctypes.cast(ctypes.CDLL(real_cupti).cuptiActivityGetNextRecord, ctypes.c_void_p)
        ctypes.c_void_p.in_dll(machine.c, "double_real_next_record").value = walker.value
    with machine.recording(folder):
        with span("net.0", "module"), span("mm"):
            machine.kernel(machine.call(), "_Z4gemmIfEvPT_", duration=1234)
        machine.c.double_unasked()
        if not real_cupti:
            machine.c.double_unknown(False)
        machine.call(17)  # cudaGetDevice, which is not on the list
        now = time.time_ns()
        machine.c.double_memcpy(machine.call(41), 8, now, now + 20, 4096)
        machine.c.double_memset(machine.call(51), 8, now, now + 30, 64)
        machine.c.double_peer_copy(machine.call(161), 9, now, now + 40, 512)
        machine.c.double_range(5, now, now + 50, b"produce")
        machine.c.double_overhead(True, now + 1, now + 61)
        machine.c.double_overhead(False, now + 2, now + 72)
        for use in 1, 2:
            machine.c.double_event(record := machine.call(135), 7 + use, 5, use)
        machine.c.double_stream_wait(machine.call(147), 7, time.time_ns(), 5, 2)
        ctypes.c_size_t.in_dll(machine.c, "double_dropped").value = 3
        machine.step()
    return record, threading.get_native_id(), machine.c.double_held()


@pytest.mark.parametrize(
    ("version", "is_real"), [*((v, False) for v in rig.WHEELS), ("12.1", True), ("12.8", True), ("13.0", True)]
)
def test_each_version_of_each_record_is_read_by_field(play, tmp_path, version, is_real):
    record, thread, held = play(every_kind_of_record, is_real and rig.real_cupti(version), version=version)
    assert held == 0
    assert select(tmp_path, "kernels", "step, name, stream, duration_ns, bytes, operator, module") == [
        (0, "void gemm<float>(float*)", 7, 1234, None, "mm", "net.0"),
        (0, "Memcpy HtoD (Pinned -> Device)", 8, 20, 4096, None, None),
        (0, "Memset", 8, 30, 64, None, None),
        (0, "Memcpy PtoP (Device -> Device)", 9, 40, 512, None, None),
    ]
    spans = select(tmp_path, "spans", "name, kind, duration_ns, thread", "start_ns")
    assert [row for row in spans if row[1] == "overhead" or row[0] == "produce"] == [
        ("produce", "annotation", 50, thread),
        ("driver compiler", "overhead", 60, thread),
        ("CUPTI instrumentation", "overhead", 70, None),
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
        "cudaMemcpyPeerAsync",
        *["cudaEventRecord"] * 2,
        "cudaStreamWaitEvent",
    ]
    assert marey.check(tmp_path)["warnings"] == ["rank 0: 3 gpu records dropped by cupti"]


def corrupt_buffer(machine, folder):
    with machine.recording(folder):
        machine.kernel(machine.call(), "before")
        machine.c.double_unknown(True)
        machine.recorder.flush_gpu()
        machine.kernel(machine.call(), "in the next buffer")
        machine.step()


def test_a_record_that_cupti_cannot_step_over_costs_only_the_rest_of_its_buffer(play, tmp_path):
    play(corrupt_buffer)
    assert select(tmp_path, "kernels", "name") == [("before",), ("in the next buffer",)]
    assert marey.check(tmp_path)["warnings"] == ["rank 0: 1 gpu buffers could not be read to their end"]


def one_kernel(machine, folder):
    with machine.recording(folder):
        machine.call(17)
        machine.kernel(machine.call(), "gemm")
        machine.step()


def test_the_functions_that_newer_versions_added_are_optional(tmp_path):
    newer = ["cuptiActivityEnableDriverApi", "cuptiActivityEnableAllSyncRecords"]
    rig.play(rig.build("newest", tmp_path, without=newer), one_kernel, folder := tmp_path / "trace")
    assert select(folder, "kernels", "step, name") == [(0, "gemm")]
    assert select(folder, "spans", "name") == [("cudaLaunchKernel",)]
    assert not marey.check(folder)["warnings"]


def refused(machine, folder):
    """The reason, and what is still held. The step is timed by events instead."""
    one_kernel(machine, folder)
    [warning] = marey.check(folder)["warnings"]
    assert select(folder, "steps", "device_detail", "step") == [("events",)]
    start = "rank 0: kernels are not recorded, so the GPU is timed as in light steps: "
    assert warning.startswith(start)
    return warning.removeprefix(start), machine.c.double_held()


def test_a_library_that_lacks_a_needed_function_is_refused_by_name(tmp_path):
    library = rig.build("newest", tmp_path, without=["cuptiActivityFlushAll"])
    message, held = rig.play(library, refused, tmp_path / "trace")
    assert "is not a usable CUPTI" in message
    assert "cuptiActivityFlushAll" in message
    assert held == 0


def long_silence(machine, folder):
    """The job makes three billion calls in the half hour for which CUPTI is lent."""
    with machine.recording(folder):
        machine.kernel(machine.call(), "before")
        machine.lend_cupti()
        ctypes.c_uint32.in_dll(machine.c, "double_correlation").value += 3 * 10**9
        later = time.time_ns() + 1800 * 10**9
        with machine.dropping():
            machine.take_cupti_back()
        machine.kernel(machine.c.double_call(False, 211, later, later + 10), "after", start=later + 20)


def test_correlation_ids_go_on_rising_after_a_long_silence(play, tmp_path):
    play(long_silence)
    (_, before), (_, after) = select(tmp_path, "kernels", "name, correlation", "start_ns")
    assert after - before == 3 * 10**9 + 2
    assert select(tmp_path, "spans", "correlation") == [(before,), (after,)]


def on_the_cycle_counter(machine, folder):
    with machine.recording(folder):
        times, ticks = [], []
        for _ in range(2):
            time.sleep(0.05)
            before = time.time_ns()
            ticks.append(machine.c.double_cycles())
            times.append((before, time.time_ns()))
        machine.c.double_kernel(machine.call(), 7, *ticks, b"gemm", 0)
        machine.step()
    return times


def test_times_on_the_processors_counter_which_torch_profiler_leaves_behind_are_converted(play, tmp_path):
    times = play(on_the_cycle_counter)
    [found] = select(tmp_path, "kernels", "start_ns, start_ns + duration_ns")
    for (before, after), converted in zip(times, found, strict=True):
        assert before - 100_000 < converted < after + 100_000


def first_release_of_13_0(machine, folder):
    ctypes.c_uint32.in_dll(machine.c, "double_version").value = 130_000
    del os.environ["MAREY_CUPTI_LIBRARY"]
    return refused(machine, folder)


def test_the_cupti_that_can_crash_or_deadlock_the_job_is_left_alone(doubles, tmp_path):
    library = shutil.copy(doubles["13.0"], tmp_path / "libcupti.so.13")
    shutil.copy(rig.torch_beside(doubles["13.0"]), tmp_path)
    message, held = rig.play(library, first_release_of_13_0, tmp_path / "trace")
    assert "nvidia-cuda-cupti==13.0.85" in message
    assert held == 0


def replays_after_a_loan(machine, folder, are_ids_stale):
    def replay(stale=None):
        _native.graph_event(1, "replaying")
        launch = machine.call(311)
        machine.kernel(stale or launch, "gemm", node=2 << 32)
        machine.step()
        return launch

    with machine.recording(folder):
        _native.graph_event(1, "began")
        with span("mm"):
            machine.call()
        _native.graph_event(1, "ending")
        replay()
        machine.lend_cupti()
        machine.take_cupti_back()
        first = replay()
        for _ in range(2):
            machine.recorder.flush_gpu()
        machine.recorder.history(1)
        for _ in range(2):
            replay(first if are_ids_stale else None)


@pytest.mark.parametrize(("version", "are_ids_stale"), [("newest", False), ("13.0", False), ("13.0", True)])
def test_replays_after_a_loan_keep_their_steps_even_if_an_old_cupti_mislabels_them(
    play, tmp_path, version, are_ids_stale
):
    play(replays_after_a_loan, are_ids_stale, version=version)
    later = None if are_ids_stale else "mm"
    assert select(tmp_path, "kernels", "step, operator", "start_ns") == [(0, "mm"), (1, "mm"), (2, later), (3, later)]
    warnings = marey.check(tmp_path)["warnings"]
    assert ["before 13.1 Update 1" in warning for warning in warnings] == ([True] if are_ids_stale else [])


def replays(machine, folder):
    nccl = Nccl(machine)
    with machine.recording(folder, steps=(1, None)):
        assert machine.recorder.begin_graph_capture()
        _native.graph_event(1, "began")
        with span("mm"):
            machine.call()
        machine.kernel(machine.call(), "beside the capture", stream=9)
        with span("reduce"), torch_call("all_reduce", 8):
            nccl.run(nccl.call("AllReduce", 2), name=None)
        _native.graph_event(1, "ending")
        machine.recorder.end_graph_capture()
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
    with machine.recording(folder, steps=(0, 1)):
        launch = machine.call()
        machine.step()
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
    reason, held = refused(machine, folder)
    assert "holds CUPTI" in reason
    return held


def test_a_client_that_holds_cupti_is_left_alone(play):
    assert play(second_client) == 1


def client_that_came_first(machine, folder, library):
    rival = ctypes.CDLL(library)
    rival.double_rival_takes_over()
    machine.kernel(machine.call(), "theirs")
    held_before = machine.c.double_held()
    message, held_after = refused(machine, folder)
    machine.kernel(machine.call(), "theirs")
    rival.double_rival_stops()
    return message, held_after - held_before, ctypes.c_size_t.in_dll(rival, "double_rival_received_bytes").value


def test_a_client_that_came_first_without_subscribing_keeps_its_buffers(play, doubles, tmp_path):
    library = rig.build_rival(doubles["newest"], tmp_path / "librival.so")
    message, newly_held, received_bytes = play(client_that_came_first, library)
    assert message == "another tool, librival.so, seems to be using CUPTI; run the job without it"
    assert newly_held == 0
    assert received_bytes > 0


def beside_an_idle_client(machine, folder, library, is_loaded_first):
    if is_loaded_first:
        ctypes.CDLL(library)
    one_kernel(machine, folder / "first")
    ctypes.CDLL(library)
    one_kernel(machine, folder / "second")


@pytest.mark.parametrize(
    ("name", "is_loaded_first"), [("librival.so", True), ("libtorch_cpu.so", False), ("libproton.so", False)]
)
def test_a_library_that_only_could_use_cupti_is_in_nobodys_way(play, doubles, tmp_path, name, is_loaded_first):
    play(beside_an_idle_client, rig.build_rival(doubles["newest"], tmp_path / name), is_loaded_first)
    for recording in "first", "second":
        assert select(tmp_path / recording, "kernels", "name") == [("gemm",)]
        assert not marey.check(tmp_path / recording)["warnings"]


def takeover(machine, folder, hang_seconds, holds_our_buffer):
    with machine.recording(folder / "taken", hang_seconds=hang_seconds):
        machine.kernel(machine.call(), "ours")
        for _ in range(2):
            machine.recorder.flush_gpu()
        if holds_our_buffer:
            machine.call()
        machine.c.double_rival_takes_over()
        for _ in range(3):
            machine.kernel(machine.call(), "theirs")
            with span("host work"):
                machine.step()
        deadline = time.monotonic() + 30
        while hang_seconds < 1 and TAKEOVER not in marey.check(folder / "taken")["warnings"]:
            assert time.monotonic() < deadline, "nothing was said while the job ran"
            time.sleep(0.1)
    is_rival_recording, began = machine.c.double_rival_is_recording(), time.monotonic()
    machine.c.double_rival_stops()
    one_kernel(machine, folder / "next")
    return is_rival_recording, time.monotonic() - began


@pytest.mark.parametrize(("hang_seconds", "holds_our_buffer"), [(0.3, True), (0.3, False), (1000, False)])
def test_a_client_that_takes_over_is_reported_and_left_alone(play, tmp_path, hang_seconds, holds_our_buffer):
    is_rival_recording, next_recording_seconds = play(takeover, hang_seconds, holds_our_buffer)
    assert marey.check(tmp_path / "taken")["warnings"] == [TAKEOVER]
    assert select(tmp_path / "taken", "kernels", "name") == [("ours",)]
    assert select(tmp_path / "taken", "spans", "name").count(("host work",)) == 3
    assert "unseen_device_work" in rig.warning_kinds(tmp_path / "taken")
    assert is_rival_recording
    assert next_recording_seconds < 5, "it waited for buffers that the rival had taken"
    assert select(tmp_path / "next", "kernels", "name") == [("gemm",)]
    assert not marey.check(tmp_path / "next")["warnings"]


def kernel_records_turned_off(machine, folder):
    with machine.recording(folder):
        for step in range(5):
            if step == 2:
                machine.c.cuptiActivityDisable(CONCURRENT_KERNEL)
            machine.kernel(machine.call(), "gemm")
            machine.step()


def test_a_client_that_only_turns_kernel_records_off_is_reported(play, tmp_path):
    play(kernel_records_turned_off)
    [warning] = marey.check(tmp_path)["warnings"]
    assert "several steps in a row lack kernels" in warning
    assert "unseen_device_work" in rig.warning_kinds(tmp_path)


def after_an_untidy_client(machine, folder):
    machine.c.double_rival_takes_over()
    machine.kernel(machine.call(), "theirs")
    with machine.recording(folder):
        machine.kernel(machine.call(), "ours, in their buffer")
        machine.recorder.flush_gpu()
        machine.kernel(machine.call(), "ours")
        machine.step()


def test_records_that_come_in_another_clients_buffer_are_counted_as_lost(play, tmp_path):
    play(after_an_untidy_client)
    assert select(tmp_path, "kernels", "name") == [("ours",)]
    assert marey.check(tmp_path)["warnings"] == [
        "rank 0: 2 gpu records dropped because they came in a buffer of another tool"
    ]


def steps_behind_a_long_kernel(machine, folder):
    with machine.recording(folder, hang_seconds=0.3):
        machine.kernel(machine.call(), "long", duration=None)
        for _ in range(10):
            machine.step()
            time.sleep(0.1)


def test_a_buffer_that_is_held_back_is_no_takeover(play, tmp_path):
    play(steps_behind_a_long_kernel)
    assert marey.check(tmp_path)["warnings"] == ["rank 0: 1 kernels or copies were not seen to finish"]
