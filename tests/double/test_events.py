"""Light steps, which are timed by events, and the changes between them and CUPTI's. Each body runs in a new process."""

import json
import os
import time

import pytest
import rig
from nccl_driver import MASK, Nccl
from rig import select, torch_call

import marey
from marey import _native

MAIN, SIDE = 0, 20
MS = 10**6
# Of the fit between the clocks, in a process that may lose its CPU at any moment.
CLOCK_ERROR_NS = 25 * MS


def details(folder):
    return [detail for (detail,) in select(folder, "steps", "device_detail", "step")]


def all_reduce(machine, stream, end):
    with torch_call("all_reduce", 4):
        machine.torch.torch_all_reduce(stream, end)


def far_ahead(machine, folder, torch, is_non_blocking):
    """The device begins only after the host has enqueued three steps."""
    machine.use_torch(torch)
    machine.variable("is_non_blocking").value = is_non_blocking
    with machine.recording(folder, "light"):
        start = end = time.time_ns() + 300 * MS
        for _ in range(3):
            machine.c.double_busy_until(MAIN, end := end + 10 * MS)
            machine.c.double_busy_until(SIDE, end)
            all_reduce(machine, SIDE, end + 9 * MS)
            machine.c.double_busy_until(MAIN, end + 4 * MS)
            machine.torch.torch_wait(MAIN, end := end + 9 * MS)
            machine.c.double_busy_until(MAIN, end := end + 2 * MS)
            machine.step()
    return start, {name: machine.variable(name).value for name in ("cupti_calls", "synchronisations")}


@pytest.mark.parametrize(("binding", "is_non_blocking"), [("now", False), ("lazy", False), ("now", True)])
def test_light_has_transfers_and_the_work_between_them_with_no_cupti_and_no_wait(
    play, doubles, tmp_path, binding, is_non_blocking
):
    torch = rig.build_torch(doubles["newest"], tmp_path / "torch.so", binding)
    start, counts = play(far_ahead, torch, is_non_blocking)
    assert counts == {"cupti_calls": 0, "synchronisations": 0}
    assert details(tmp_path) == ["events"] * 3
    found = select(tmp_path, "kernels", "step, name, round(duration_ns / 1e6)", "step, stream, start_ns")
    for step in 1, 2:
        expected = [("busy", 10), ("busy", 4), ("busy", 2), ("nccl all_reduce between events", 9)]
        assert [row[1:] for row in found if row[0] == step] == expected
    transfers = select(tmp_path, "collectives", "stream, start_ns", "sequence")
    assert transfers == [(SIDE, pytest.approx(start + (10 + 21 * step) * MS, abs=CLOCK_ERROR_NS)) for step in range(3)]
    assert not marey.check(tmp_path)["warnings"]


def counted_calls(machine, folder):
    def calls_in(work):
        before = machine.variable("calls_by_job").value, machine.variable("records").value
        work()
        return machine.variable("calls_by_job").value - before[0], machine.variable("records").value - before[1]

    kinds = {
        "step": machine.step,
        "collective": lambda: all_reduce(machine, MAIN, 0),
        "collective on its own stream": lambda: all_reduce(machine, SIDE, 0),
        "wait for that": lambda: machine.torch.torch_wait(MAIN, 0),
        "wait of the host": lambda: machine.torch.torch_synchronize(MAIN),
    }
    nccl = Nccl(machine)
    with machine.recording(folder, "light"):
        for _ in range(3):
            counts = {name: calls_in(work) for name, work in kinds.items()}
            machine.recorder.flush_gpu()
        mask = MASK.value
    deadline = time.monotonic() + 30
    while machine.variable("events").value and time.monotonic() < deadline:
        time.sleep(0.01)
    by_poller = machine.variable("calls_by_poller").value
    del kinds["step"]
    afterwards = {calls_in(work) for work in kinds.values()}
    time.sleep(0.1)
    nccl.close()
    return (
        counts,
        mask,
        afterwards,
        machine.variable("events").value,
        machine.variable("calls_by_poller").value - by_poller,
    )


def test_the_drivers_calls_are_few_and_end_with_the_recording(play):
    counts, nccl_events, afterwards, live_events, polls_afterwards = play(counted_calls)
    # All calls, and those that record an event. The others only read the thread's context or a stream's state.
    assert counts == {
        "step": (4, 1),
        "collective": (6, 2),
        "collective on its own stream": (9, 3),
        "wait for that": (6, 2),
        "wait of the host": (3, 1),
    }
    assert (nccl_events, afterwards, live_events, polls_afterwards) == (0, {(0, 0)}, 0, 0)


def batch_of_sends(machine, folder):
    with machine.recording(folder, "light"):
        start = time.time_ns() + 100 * MS
        machine.c.double_busy_until(SIDE, start)
        machine.torch.torch_begin_batch()
        for peer in 1, 2:
            with torch_call("send", 4, peer, is_batched=True):
                machine.torch.torch_send(SIDE, start + 7 * MS)
        machine.torch.torch_end_batch()
        with torch_call("send", 4, 3, is_batched=True):
            machine.torch.torch_send(SIDE, start + 10 * MS)
        machine.step()


def test_a_batch_of_sends_is_one_transfer(play, tmp_path):
    play(batch_of_sends)
    assert select(tmp_path, "collectives", "peer, round(duration_ns / 1e6)", "peer") == [(1, 7), (2, 7), (3, 3)]
    assert select(tmp_path, "kernels", "name") == [("nccl send between events",)] * 2


def replayed_collectives(machine, folder, is_announced):
    with machine.recording(folder, "light"):
        machine.step()
        machine.recorder.flush_gpu()
        before = machine.variable("records").value
        # The double ends the process if an event is recorded meanwhile. Another library's capture is not announced.
        with machine.capturing(1) if is_announced else rig.span("capture"):
            machine.variable("is_capturing").value = True
            for stream in MAIN, SIDE:
                machine.torch.torch_all_reduce(stream, 0)
            if is_announced:
                all_reduce(machine, SIDE, 0)
            machine.torch.torch_wait(MAIN, 0)
            machine.variable("is_capturing").value = False
        recorded = machine.variable("records").value - before
        end = time.time_ns() + 100 * MS
        machine.c.double_busy_until(MAIN, end)
        for _ in range(2):
            machine.step()
            _native.graph_event(1, "replaying")
            machine.torch.torch_replay(MAIN, end := end + 30 * MS)
        machine.step()
    return recorded, machine.variable("cupti_calls").value


@pytest.mark.parametrize("is_announced", [True, False])
def test_nothing_is_recorded_under_capture_and_a_replay_is_timed_whole(play, tmp_path, is_announced):
    assert play(replayed_collectives, is_announced) == (0, 0)
    found = select(tmp_path, "collectives", "step, sequence, round(duration_ns / 1e6)", "step")
    assert found == ([(2, 0, 30), (3, 1, 30)] if is_announced else [])
    assert details(tmp_path)[2:] == ["coarse" if is_announced else "events"] * 2


def waiting_in_other_kernels(machine, folder):
    with machine.recording(folder, "auto"):
        machine.kernel(machine.call(), "void deep_ep::internode::dispatch<false, 8>(int4*)")
        for _ in range(70):
            machine.recorder.flush_gpu()
            machine.recorder.history(1)
            machine.step()


def test_light_steps_that_may_hide_waiting_in_other_libraries_kernels_are_left_out(play, tmp_path):
    play(waiting_in_other_kernels)
    assert details(tmp_path) == ["kernels"] * 64 + ["coarse"] * 6
    result = marey.open(tmp_path).critical_path().to_dict()
    assert result["steps"][-1]["step"] == 63
    assert any("not timed closely" in warning for warning in result["warnings"])


def hung(machine, folder):
    with machine.recording(folder, "light"):
        now = time.time_ns()
        for end in now, now + 3600 * 10**9, now + 3601 * 10**9:
            all_reduce(machine, SIDE, end)
        machine.recorder.flush_gpu()
        machine.recorder.history(1)
        rows = sorted(marey.open(folder).collectives.to_pylist(), key=lambda row: row["sequence"])
        (folder / "found").write_text(
            json.dumps([[row[it] is not None for it in ("start_ns", "duration_ns")] for row in rows])
        )
        os._exit(0)


def test_while_hung_the_journal_tells_finished_started_and_enqueued_apart(play, tmp_path):
    with pytest.raises(Exception, match="terminated abruptly"):
        play(hung)
    assert json.loads((tmp_path / "found").read_text()) == [[True, True], [True, False], [False, False]]


def many_collectives(machine, folder):
    with machine.recording(folder, "light"):
        deadline = time.monotonic() + 60
        while machine.variable("records").value < 20_000 and time.monotonic() < deadline:
            for _ in range(200):
                all_reduce(machine, MAIN, 0)
            time.sleep(0.01)
            machine.step()


def test_past_the_rate_limit_whole_steps_are_timed_by_their_numbers(play, tmp_path):
    play(many_collectives)
    found = details(tmp_path)
    bursts = [set(found[first : first + 8]) for first in range(0, len(found), 8)]
    assert {"none"} in bursts
    assert all(len(burst) == 1 for burst in bursts)
    assert all(burst == {"events"} for burst in bursts[::64])
    timed = select(tmp_path, "collectives", "distinct step, source, duration_ns is not null", "step")
    expected = {"events": ("torch", True), "none": ("launch", False)}
    assert timed == [(step, *expected[detail]) for step, detail in enumerate(found)]
    assert marey.open(tmp_path).hang().to_dict()["culprits"] == []


def without_events(machine, folder, trouble):
    if trouble == "refused":
        machine.variable("refuses_events").value = True
    elif trouble == "no stream":
        machine.callers = ["libm.so.6"]
    with machine.recording(folder, "light"):
        for _ in range(3):
            all_reduce(machine, SIDE, 0)
            machine.step()


@pytest.mark.parametrize(
    ("trouble", "reason"),
    [("refused", "cuEventCreate gave error 2"), ("no stream", "libm.so.6 lacks aoti_torch_get_current_cuda_stream")],
)
def test_without_events_there_is_one_warning_and_the_hosts_times(play, tmp_path, trouble, reason):
    play(without_events, trouble)
    assert marey.check(tmp_path)["warnings"] == [
        f"rank 0: light steps have only the host's times, because CUDA events cannot be used: {reason}"
    ]
    assert details(tmp_path) == ["none"] * 3
    assert select(tmp_path, "collectives", "count(launch_ns)", "1") == [(3,)]
    assert marey.open(tmp_path).stragglers().to_dict()["verdict"] == "inconclusive"


def late_context(machine, folder):
    machine.variable("has_context").value = False
    with machine.recording(folder, "light"):
        machine.step()
        machine.variable("has_context").value = True
        for _ in range(2):
            machine.step()


def test_no_context_is_made_before_the_job_has_one(play, tmp_path):
    play(late_context)
    assert details(tmp_path) == [None, None, "events"]


def step_with_kernel(machine):
    machine.kernel(machine.call(), "gemm")
    machine.step()


def captured_later(machine, folder, detail, detaches):
    def step_until(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)
            step_with_kernel(machine)

    def is_off():
        return machine.c.double_held() <= (0 if detaches else 1)

    nccl, states = Nccl(machine), []
    with machine.recording(folder, detail, detaches=detaches):
        step_until(lambda: machine.recorder.detail() != "full" and is_off())
        states.append((machine.variable("is_attached").value, MASK.value))
        first = machine.steps_done + 300
        (folder / "capture.json").write_text(json.dumps({"first_step": first, "end_step": first + 3}))
        records = machine.variable("records").value
        step_until(lambda: machine.steps_done == first)
        states.append((machine.variable("records").value > records, MASK.value))
        step_until(lambda: machine.recorder.detail() != "full" and is_off())
        states.append((machine.variable("is_attached").value, MASK.value))
    nccl.close()
    return first, states


@pytest.mark.parametrize(("detail", "detaches"), [("auto", False), ("auto", True), ("off", True)])
def test_cupti_is_on_for_full_steps_only_and_can_be_detached_between_them(play, tmp_path, detail, detaches):
    first, states = play(captured_later, detail, detaches)
    assert states == [(not detaches, 0), (detail == "auto", 0xF07), (not detaches, 0)]
    full = [*(range(64) if detail == "auto" else []), first, first + 1, first + 2]
    work = select(tmp_path, "kernels", "step, kind", "correlation")
    assert [step for step, kind in work if kind != "busy"] == full
    assert select(tmp_path, "spans", "distinct thread", "1") == select(tmp_path, "steps", "distinct thread", "1")
    steps = select(tmp_path, "steps", "step, device_detail", "step")
    assert [step for step, found in steps if found == "kernels"] == full
    assert {found for _, found in steps} == ({"kernels", "events"} if detail == "auto" else {"kernels"})
    assert not marey.check(tmp_path)["warnings"]


def still_working(machine, folder):
    with machine.recording(folder, steps=(0, 1), detaches=True):
        launch = machine.call()
        machine.c.double_busy_until(MAIN, time.time_ns() + 500 * MS)
        for _ in range(5):
            machine.step()
            time.sleep(0.03)
        machine.kernel(launch, "queued for long")
    return machine.variable("is_attached").value


def test_cupti_is_not_detached_before_the_device_has_finished_its_steps(play, tmp_path):
    assert not play(still_working)
    assert select(tmp_path, "kernels", "step, name") == [(0, "queued for long")]
