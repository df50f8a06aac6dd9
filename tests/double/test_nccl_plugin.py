"""The NCCL plugin, and the join of its operations to PyTorch's calls and CUPTI's kernels."""

import subprocess
import sys
import threading

import pytest
from nccl_driver import ALL_REDUCE, COMMUNICATOR, LAUNCH_KERNEL_EX, SEND_RECV, Nccl, on_new_thread
from rig import select, torch_call

import marey
from marey import _native

NAME = f"{COMMUNICATOR:016x}"
UNREPORTED, TWO_ROWS = "plugin did not report", "has two rows"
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
        ("all_reduce", NAME, 0, 28, last, 500, "RING", "LL", NAME),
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
    assert_warned(tmp_path, UNREPORTED)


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


def test_a_non_blocking_communicators_kernels_are_joined_to_calls_on_another_thread(play, tmp_path):
    first, fused, thread = play(non_blocking, 5)
    assert rows(tmp_path, "op, group_name, correlation, duration_ns, algorithm, thread") == [
        ("all_reduce", "0", first, 500, "TREE", thread),
        ("send", "0", fused, 500, None, thread),
        ("recv", "0", fused, 500, None, thread),
    ]
    assert_warned(tmp_path)


@pytest.mark.parametrize("abi", [3, 4])
def test_before_version_5_a_non_blocking_communicators_calls_stay_apart_and_the_trace_says_so(play, tmp_path, abi):
    first, fused, _ = play(non_blocking, abi)
    assert select(tmp_path, "collectives", "op, source, bytes, correlation", "op, source") == [
        ("all_reduce", "nccl", 400, first),
        ("all_reduce", "torch", 400, None),
        ("recv", "nccl", 40, fused),
        ("recv", "torch", 40, None),
        ("send", "nccl", 40, fused),
        ("send", "torch", 40, None),
    ]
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
        for count, algorithm in (1, "TREE"), (2, "RING"):
            with torch_call("all_reduce", 4 * count, carrier="captured"):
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


def reloads(machine, folder):
    with machine.recording(folder):
        for abi in 5, 4, 3, 5:
            nccl = Nccl(machine, abi, communicators=[abi])
            nccl.run(nccl.call("AllReduce", 1, communicator=abi))
            nccl.close()
        machine.step()


def test_the_plugin_works_again_after_nccl_has_closed_it(play, tmp_path):
    play(reloads)
    expected = [(f"{abi:016x}", sequence) for abi, sequence in [(5, 0), (4, 0), (3, 0), (5, 1)]]
    assert rows(tmp_path, "communicator, sequence") == expected
    assert_warned(tmp_path)


def test_the_library_stays_mapped_when_its_last_handle_is_closed():
    code = "import _ctypes, sys; _ctypes.dlclose(_ctypes.dlopen(sys.argv[1])); print(open('/proc/self/maps').read())"
    maps = subprocess.run([sys.executable, "-c", code, _native.__file__], capture_output=True, text=True, check=True)
    assert "/marey/_native" in maps.stdout
