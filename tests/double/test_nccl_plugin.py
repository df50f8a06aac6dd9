"""The NCCL plugin, and the join of its operations to PyTorch's calls and CUPTI's kernels."""

import subprocess
import sys
import threading
import time

import pytest
from nccl_driver import ALL_REDUCE, COMMUNICATOR, LAUNCH_KERNEL_EX, SEND_RECV, Nccl, on_new_thread
from rig import select, torch_call

import marey
from marey import _native

NAME = f"{COMMUNICATOR:016x}"
NO_PLUGIN, UNREPORTED, TWO_ROWS = "looks for a plugin only once", "plugin did not report some", "has two rows"
every_abi = pytest.mark.parametrize("abi", [3, 4, 5])


def rows(folder, columns):
    return select(folder, "collectives", columns, "launch_id")


def assert_warned(folder, *phrases):
    warnings = marey.check(folder)["warnings"]
    assert len(warnings) == len(phrases), warnings
    assert all(any(phrase in warning for warning in warnings) for phrase in phrases), warnings


def batch(nccl):
    tasks = []
    for op in "send", "recv":
        with torch_call(op, 40, peer=1, is_batched=True):
            tasks.append(nccl.call(op.title(), 10))
    return tasks


def usual_order(machine, folder, abi):
    nccl = Nccl(machine, abi)
    with machine.recording(folder):
        with torch_call("all_reduce", 400):
            first = nccl.run(nccl.call("AllReduce", 100))
        fused = nccl.run(*batch(nccl), name=SEND_RECV)
        not_through_torch = nccl.run(nccl.call("AllReduce", 7))
        machine.step()
    nccl.close()
    return first, fused, not_through_torch


@every_abi
def test_a_collective_is_one_row_joined_to_its_kernel(play, tmp_path, abi):
    first, fused, last = play(usual_order, abi)
    columns = "op, group_name, sequence, bytes, correlation, duration_ns, algorithm, protocol, communicator"
    assert rows(tmp_path, columns) == [
        ("all_reduce", "0", 0, 400, first, 500, "RING", "LL", NAME),
        ("send", "0", 0, 40, fused, 500, None, None, NAME),
        ("recv", "0", 0, 40, fused, 500, None, None, NAME),
        ("all_reduce", NAME, 1, 28, last, 500, "RING", "LL", NAME),
    ]
    assert_warned(tmp_path)


def no_plugin(machine, folder):
    def launch(name):
        machine.kernel(machine.call(LAUNCH_KERNEL_EX, is_driver=True), name, stream=20, duration=500)

    with machine.recording(folder):
        with torch_call("all_reduce", 400):
            launch(ALL_REDUCE)
        for op in "send", "recv":
            with torch_call(op, 40, peer=1, is_batched=True):
                pass
        launch(SEND_RECV)
        launch(ALL_REDUCE)
        machine.step()


def test_without_the_plugin_rows_come_from_launches_and_kernels(play, tmp_path):
    play(no_plugin)
    assert rows(tmp_path, "op, source, duration_ns") == [
        ("all_reduce", "torch", 500),
        ("send", "torch", 500),
        ("recv", "torch", 500),
        ("all_reduce", "kernel", 500),
    ]
    assert_warned(tmp_path, NO_PLUGIN)


def split_batch(machine, folder):
    nccl = Nccl(machine)
    with machine.recording(folder):
        send, recv = batch(nccl)
        kernels = [nccl.launch(recv, name=SEND_RECV)]
        nccl.report(recv)
        kernels.append(nccl.run(send, name=SEND_RECV))
        machine.step()
    return kernels


def test_each_call_of_a_split_batch_gets_the_kernel_that_carried_it(play, tmp_path):
    first, second = play(split_batch)
    assert rows(tmp_path, "op, group_name, correlation") == [("send", "0", second), ("recv", "0", first)]
    assert_warned(tmp_path)


def non_blocking(machine, folder, abi):
    def launch_and_report(*tasks, **kernel):
        correlation = nccl.launch(*tasks, **kernel)
        nccl.report(*tasks)
        return correlation

    def end_group(*tasks, **kernel):
        nccl.end_group()
        return on_new_thread(launch_and_report, *tasks, **kernel)

    nccl = Nccl(machine, abi)
    with machine.recording(folder):
        with torch_call("all_reduce", 400):
            first = end_group(nccl.call("AllReduce", 100, "TREE"))
        fused = end_group(*batch(nccl), name=SEND_RECV)
        machine.step()
    return first, fused, threading.get_native_id()


@every_abi
def test_a_non_blocking_communicators_kernels_are_joined_to_calls_on_another_thread(play, tmp_path, abi):
    first, fused, thread = play(non_blocking, abi)
    assert rows(tmp_path, "op, group_name, correlation, duration_ns, algorithm, thread") == [
        ("all_reduce", "0", first, 500, "TREE", thread),
        ("send", "0", fused, 500, None, thread),
        ("recv", "0", fused, 500, None, thread),
    ]
    assert_warned(tmp_path)


def two_threads_waiting(machine, folder):
    def second_caller():
        with torch_call("all_reduce", 400):
            return on_new_thread(nccl.run, nccl.call("AllReduce", 100))

    nccl = Nccl(machine, 4)
    with machine.recording(folder):
        with torch_call("all_reduce", 400):
            kernel = on_new_thread(second_caller)
        machine.step()
    return kernel


def test_before_version_5_a_kernel_that_two_threads_wait_for_stays_apart_and_the_trace_says_so(play, tmp_path):
    kernel = play(two_threads_waiting)
    assert rows(tmp_path, "source, correlation") == [("torch", None), ("torch", None), ("nccl", kernel)]
    assert_warned(tmp_path, TWO_ROWS)


def callback_thread(machine, folder, abi):
    """One group of four plans on two communicators. Only the second plan is reported after its launch."""
    nccl = Nccl(machine, abi, communicators=(COMMUNICATOR, 2))
    with machine.recording(folder):
        other = nccl.call("AllReduce", 1, "NVLS", communicator=2)
        early, inline, late = (nccl.call("AllReduce", *call) for call in [(2, "TREE"), (3, "RING"), (4, "PAT")])
        on_new_thread(nccl.report, early)
        kernels = [nccl.launch(other, name=None), nccl.launch(early, name=None), nccl.launch(inline, name=None)]
        nccl.report(inline)
        kernels.append(nccl.launch(late, name=None))
        nccl.end_group()
        on_new_thread(lambda: (nccl.report(late), nccl.report(other)))
        for correlation in kernels:
            machine.kernel(correlation, ALL_REDUCE)
        machine.step()


def test_a_plan_reported_from_the_callback_thread_is_joined_by_its_group_and_order(play, tmp_path):
    play(callback_thread, 5)
    expected = [(4, "NVLS"), (8, "TREE"), (12, "RING"), (16, "PAT")]
    assert select(tmp_path, "collectives", "bytes, algorithm") == expected
    assert_warned(tmp_path)


@pytest.mark.parametrize("abi", [3, 4])
def test_before_version_5_such_a_kernel_does_not_take_the_plan_of_the_next(play, tmp_path, abi):
    play(callback_thread, abi)
    expected = [(None, None), (None, None), (12, "RING"), (None, None)]
    assert select(tmp_path, "collectives", "bytes, algorithm") == expected
    assert_warned(tmp_path, UNREPORTED)


def graph_over_the_network(machine, folder, abi):
    nccl, tasks = Nccl(machine, abi), []
    with machine.recording(folder):
        _native.graph_event(1, "began")
        nccl.is_capturing = True
        for count, algorithm in (1, "TREE"), (2, "RING"):
            with torch_call("all_reduce", 4 * count):
                tasks.append(nccl.call("AllReduce", count, algorithm))
                nccl.launch(tasks[-1], name=None)
                nccl.end_group()
        _native.graph_event(1, "ending")
        for _ in range(2):
            _native.graph_event(1, "replaying")
            launch = machine.call(311)
            # The two are on parallel branches of the graph.
            on_new_thread(lambda: [nccl.report(task) for task in reversed(tasks)])
            for node in range(2):
                machine.kernel(launch, ALL_REDUCE, node=(2 << 32) + node)
            machine.step()


@every_abi
def test_plans_that_are_reported_at_each_replay_are_joined_from_version_5_on(play, tmp_path, abi):
    play(graph_over_the_network, abi)
    first, second = ("TREE", "RING") if abi == 5 else (None, None)
    assert rows(tmp_path, "step, sequence, bytes, duration_ns, algorithm") == [
        (0, 0, 4, 1000, first),
        (0, 1, 8, 1000, second),
        (1, 2, 4, 1000, first),
        (1, 3, 8, 1000, second),
    ]
    assert_warned(tmp_path, *[] if abi == 5 else [UNREPORTED])


def blind_broadcasts(machine, folder):
    """NCCL 2.29 to 2.31 report a broadcast's call and nothing more."""

    def broadcast(name):
        nccl.launch(nccl.call("Broadcast", 8), name=name, is_blind=True)
        nccl.end_group()

    nccl = Nccl(machine)
    with machine.recording(folder):
        with torch_call("broadcast", 32):
            broadcast("ncclDevKernel_Broadcast_RING_LL")
        nccl.run(nccl.call("AllReduce", 1))
        broadcast("ncclDevKernel_AllGatherV_RING")
        nccl.run(nccl.call("AllReduce", 2))
        machine.step()


def test_a_broadcast_that_nccl_does_not_report_keeps_its_kernel_and_takes_no_other_plan(play, tmp_path):
    play(blind_broadcasts)
    assert select(tmp_path, "collectives", "op, source, bytes, duration_ns, algorithm") == [
        ("broadcast", "torch", 32, 500, None),
        ("all_reduce", "nccl", 4, 500, "RING"),
        ("broadcast", "kernel", None, 500, None),
        ("all_reduce", "nccl", 8, 500, "RING"),
    ]
    assert_warned(tmp_path, UNREPORTED)


def symmetric_kernel(machine, folder):
    nccl = Nccl(machine)
    with machine.recording(folder):
        with torch_call("all_reduce", 400):
            nccl.launch(nccl.call("AllReduce", 100), name="ncclSymkDevKernel_AllReduce_AGxLL_R_sum_f32", is_blind=True)
            nccl.end_group()
        machine.step()


def test_a_kernel_for_symmetric_memory_times_its_call_and_the_warning_names_the_cause(play, tmp_path):
    play(symmetric_kernel)
    assert rows(tmp_path, "op, duration_ns, algorithm") == [("all_reduce", 500, None)]
    assert_warned(tmp_path, "symmetric memory")


def copy_engines(machine, folder):
    nccl, start = Nccl(machine), time.time_ns() + 10**9
    with machine.recording(folder):
        machine.step()
        machine.kernel(machine.call(), "gemm", stream=20, start=start, duration=100)
        with torch_call("all_gather", 4096):
            nccl.call("AllGather", 1024)
            nccl.run_on_copy_engines(start + 100)
        # PyTorch's own copy, inside a collective that has a kernel.
        with torch_call("all_reduce", 4):
            nccl.run(nccl.call("AllReduce", 1), start=start + 7000)
            machine.c.double_memcpy(machine.call(41), 20, start + 8000, start + 8020, 64)
        # The double hands over the work first, and the calls at the next flush.
        machine.recorder.flush_gpu()
        time.sleep(0.05)
        machine.step()
    return start


def test_a_collective_on_the_copy_engines_lasts_from_its_first_copy_to_its_last(play, tmp_path):
    start = play(copy_engines)
    assert rows(tmp_path, "op, start_ns, duration_ns, stream") == [
        ("all_gather", start + 100, 6000, 20),
        ("all_reduce", start + 7000, 500, 20),
    ]
    assert select(tmp_path, "kernels", "name, duration_ns", "start_ns") == [
        ("gemm", 100),
        ("nccl all_gather on copy engines", 6000),
        ("ncclDevKernel_AllReduce_Sum_f32_RING_LL()", 500),
        ("Memcpy HtoD (Pinned -> Device)", 20),
    ]
    assert_warned(tmp_path)


def copy_engines_in_a_graph(machine, folder):
    nccl = Nccl(machine)
    with machine.recording(folder):
        _native.graph_event(1, "began")
        with torch_call("all_gather", 4096):
            for function, is_driver in (41, False), (667, True), (41, False), (41, False), (667, True):
                machine.call(function, is_driver)
        _native.graph_event(1, "ending")
        for _ in range(2):
            _native.graph_event(1, "replaying")
            launch, start = machine.call(311), time.time_ns()
            # The driver may run a graph's copies as kernels of its own.
            for node in range(3):
                machine.kernel(launch, "memcpy", start=start + 2000 * node, node=(2 << 32) + node)
            machine.step()
    nccl.close()


def test_each_replay_of_a_collective_on_the_copy_engines_has_its_own_times(play, tmp_path):
    play(copy_engines_in_a_graph)
    assert rows(tmp_path, "step, sequence, duration_ns") == [(0, 0, 5000), (1, 1, 5000)]
    assert_warned(tmp_path)


def without_kernels(machine, folder):
    nccl = Nccl(machine)
    with machine.recording(folder):
        for op, size in ("all_reduce", 0), ("all_gather", 0), ("all_gather", 8):
            with torch_call(op, size):
                pass
        with torch_call("all_reduce", 4):
            nccl.run(nccl.call("AllReduce", 1))
        machine.step()
        machine.recorder.history(1)
        return [row["duration_ns"] for row in marey.open(folder).collectives.to_pylist() if row["sequence"] == 0]


def test_an_empty_collective_ends_with_its_call_and_one_whose_work_was_missed_is_reported(play, tmp_path):
    [duration_while_recording] = play(without_kernels)
    assert duration_while_recording is not None
    assert rows(tmp_path, "bytes, duration_ns is not null") == [(0, True), (0, True), (8, False), (4, True)]
    assert_warned(tmp_path, "finished without any kernel or copy")


def empty_all_reduces(machine, folder):
    with machine.recording(folder):
        machine.recorder.add_group("0", [0, 1], "nccl", None)
        for _ in range(3):
            with torch_call("all_reduce", 0):
                time.sleep(0.001)
            machine.kernel(machine.call(), "gemm")
            machine.step()


def test_an_empty_collective_is_no_transfer_on_the_critical_path(play, tmp_path):
    play(empty_all_reduces)
    steps = marey.open(tmp_path).critical_path().to_dict()["steps"]
    names = {segment["name"] for step in steps for segment in step["segments"]}
    assert names
    assert not [name for name in names if name and "all_reduce" in name]


def outside_torch(machine, folder, abi):
    def run(*functions):
        for function in functions:
            nccl.run(nccl.call(function, 1))

    nccl = Nccl(machine, abi)
    run("AllReduce", "AllGather", "Send")
    with machine.recording(folder):
        run("AllReduce", "Send")
        machine.lend_cupti()
        run("AllGather", "AllReduce", "Send")
        machine.take_cupti_back()
        run("AllGather", "Send", "Recv")
        machine.step()


@every_abi
def test_collectives_outside_torch_keep_nccls_numbers_whatever_this_rank_missed(play, tmp_path, abi):
    play(outside_torch, abi)
    expected = [("all_reduce", 1), ("send", 0), ("all_gather", 5), ("send", 2), ("recv", 0)]
    assert rows(tmp_path, "op, sequence") == expected


def captured_outside_torch(machine, folder):
    nccl = Nccl(machine)
    with machine.recording(folder):
        nccl.run(nccl.call("AllReduce", 1))
        _native.graph_event(1, "began")
        nccl.is_capturing = True
        nccl.run(nccl.call("AllReduce", 2), name=None)
        nccl.is_capturing = False
        _native.graph_event(1, "ending")
        _native.graph_event(1, "replaying")
        machine.kernel(machine.call(311), ALL_REDUCE, node=2 << 32)
        nccl.run(nccl.call("AllGather", 3))
        machine.step()


def test_replays_outside_torch_have_no_numbers_and_take_none(play, tmp_path):
    play(captured_outside_torch)
    assert select(tmp_path, "collectives", "bytes, sequence") == [(4, 0), (8, None), (12, 1)]


def reloads(machine, folder):
    with machine.recording(folder):
        for abi in 5, 4, 3, 5:
            nccl = Nccl(machine, abi, communicators=[abi])
            nccl.run(nccl.call("AllReduce", 1, communicator=abi))
            nccl.close()
        machine.step()


def test_the_plugin_works_again_after_nccl_has_closed_it(play, tmp_path):
    play(reloads)
    expected = [(f"{abi:016x}", sequence) for abi, sequence in [(5, 0), (4, 0), (3, 0), (5, 0)]]
    assert rows(tmp_path, "communicator, sequence") == expected
    assert_warned(tmp_path)


def test_the_library_stays_mapped_when_its_last_handle_is_closed():
    code = "import _ctypes, sys; _ctypes.dlclose(_ctypes.dlopen(sys.argv[1])); print(open('/proc/self/maps').read())"
    maps = subprocess.run([sys.executable, "-c", code, _native.__file__], capture_output=True, text=True, check=True)
    assert "/marey/_native" in maps.stdout
