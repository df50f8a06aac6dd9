"""Scenarios on one GPU. Each takes a folder, asserts, and returns its figures."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import time

import torch
from workloads import Training, assert_same, kernels_per_step, profile_with_torch, rows, warnings_of

import marey

LAUNCH = "name", "grid", "block", "registers", "shared_bytes"
CYCLES_PER_SECOND = 1_700_000_000
LARGE = {"width": 2048, "batch": 8, "length": 1024}


def time_ratio(ours, theirs):
    ratio = sum(row["duration_ns"] for row in ours) / sum(row["duration_ns"] for row in theirs)
    assert 0.9 < ratio < 1.1, f"kernel time is {ratio:.3f} of torch.profiler's"
    return {"kernels": len(ours), "kernel_time_over_torch_profiler": round(ratio, 4)}


def eager(out):
    training = Training(**LARGE)
    training.run(5)
    with marey.record(out / "trace"):
        training.run(3)
        time.sleep(1.2)  # for one reading from NVML
    ours, theirs = rows(out / "trace", "kernels", kind="kernel"), profile_with_torch(lambda: training.run(3), out)
    assert_same(ours, theirs, *LAUNCH, "operator")
    assert kernels_per_step(out / "trace") == dict.fromkeys(range(3), len(ours) // 3)
    launches = {row["correlation"]: row for row in rows(out / "trace", "spans", kind="api")}
    lead_ns = min(row["start_ns"] - launches[row["correlation"]]["start_ns"] for row in ours)
    assert lead_ns > -20_000, f"a kernel began {-lead_ns} ns before its launch"
    backward = [row for row in ours if row["operator"] == "aten::gelu_backward"]
    assert {row["module"] for row in backward} == {"Sequential.0", "Sequential.1"}
    assert all(0 < step["memory_allocated_bytes"] <= step["memory_peak_bytes"] for step in rows(out / "trace", "steps"))
    [process] = (json.loads(path.read_text()) for path in (out / "trace/processes").glob("*.json"))
    assert process["devices"][0]["uuid"] == f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    assert rows(out / "trace", "device_samples")[0]["sm_clock_mhz"] > 0
    assert not warnings_of(out / "trace")
    return time_ratio(ours, theirs) | {"versions": process["versions"], "gpu": process["devices"][0]["name"]}


def compiled(out):
    training = Training(**LARGE, wrap=lambda model: torch.compile(model, fullgraph=True))
    training.run(5)
    with torch.compiler.set_stance("fail_on_recompile"), marey.record(out / "trace"):
        training.run(3)
    ours, theirs = rows(out / "trace", "kernels", kind="kernel"), profile_with_torch(lambda: training.run(3), out)
    assert_same(ours, theirs, *LAUNCH)
    assert any(row["name"].startswith("triton_") for row in ours)
    assert all(row["operator"] for row in ours)
    assert not warnings_of(out / "trace")
    return time_ratio(ours, theirs)


def graph(out):
    """Steps 3 to 5 are each a single graph launch, of a graph that was captured before the recorded steps."""
    training = Training(**LARGE)
    training.warm_up_aside()
    with marey.record(out / "eager"):
        training.warm_up_aside(1)

    def replay(times):
        for _ in range(times):
            captured.replay()
        torch.cuda.synchronize()

    with marey.record(out / "trace", steps="3:6"):
        captured = training.capture()
        replay(7)
    ours = rows(out / "trace", "kernels", kind="kernel")
    assert [row["step"] for row in rows(out / "trace", "steps")] == [3, 4, 5]
    theirs = profile_with_torch(lambda: replay(3), out)
    assert_same(ours, theirs, *LAUNCH)
    replayed = [row for row in ours if row["step"] == 4 and row["graph_node"] and not row["name"].startswith("mem")]
    assert_same(replayed, rows(out / "eager", "kernels", kind="kernel"), "name", "operator", "module")
    assert not warnings_of(out / "trace")
    return time_ratio(ours, theirs)


def graph_after_lending(out):
    """A graph is replayed before and after torch.profiler. Its kernels keep their steps, or the trace says why not."""
    training = Training(**LARGE)
    training.warm_up_aside()

    def replay(times):
        for _ in range(times):
            captured.replay()
            torch.cuda.synchronize()

    with marey.record(out / "trace"):
        captured = training.capture()
        replay(3)
        profile_with_torch(lambda: replay(1), out)
        replay(3)
    replayed = [row for row in rows(out / "trace", "kernels", kind="kernel") if row["graph_node"]]
    assert len(replayed) == 6 * len({row["graph_node"] for row in replayed})
    is_mislabelled = any("wrong launch" in warning for warning in warnings_of(out / "trace"))
    assert is_mislabelled or sorted({row["step"] for row in replayed}) == [0, 1, 2, 4, 5, 6]
    return {"cupti_gave_wrong_correlation_ids": is_mislabelled}


def light(out):
    """Events time the steps of a host that runs far ahead as CUPTI does, and are on the same clock."""
    training = Training(**LARGE)
    training.run(3)
    for detail in "light", "full":
        with marey.record(out / detail, detail=detail):
            torch.cuda._sleep(CYCLES_PER_SECOND // 4)
            training.run(14)
            # The host is back within microseconds of the device's end.
            (out / f"{detail}.ended").write_text(str(time.time_ns()))
        assert not warnings_of(out / detail)
    assert {row["device_detail"] for row in rows(out / "light", "steps")} == {"events"}
    assert {row["kind"] for row in rows(out / "light", "kernels")} == {"busy"}
    ratio = marey.open(out / "light").what_if().to_dict()["measured_step_ns"]
    ratio /= marey.open(out / "full").what_if().to_dict()["measured_step_ns"]
    assert 0.85 < ratio < 1.05, ratio
    end = max(row["start_ns"] + row["duration_ns"] for row in rows(out / "light", "kernels"))
    clock_error_us = (end - int((out / "light.ended").read_text())) / 1000
    assert abs(clock_error_us) < 500, clock_error_us
    return {"step_over_full_step": round(ratio, 4), "clock_error_us": clock_error_us}


def detaching(out):
    """Whether this CUPTI may be listed as safe to detach: it records again, and so does torch.profiler."""
    os.environ["MAREY_DETACH_CUPTI"] = "1"
    training = Training()
    training.warm_up_aside()
    captured = training.capture()
    for turn in range(3):
        with marey.record(out / f"trace-{turn}", steps="0:2"):
            training.run(2)
            for _ in range(200):
                captured.replay()
                training.run(1)
        assert not warnings_of(out / f"trace-{turn}")
    with marey.record(out / "replays"):
        captured.replay()
        marey.step()
    assert rows(out / "replays", "kernels", kind="kernel")
    theirs = profile_with_torch(lambda: training.run(2), out)
    for turn in range(3):
        assert_same(rows(out / f"trace-{turn}", "kernels", kind="kernel"), theirs, *LAUNCH, "operator")
    [process] = (out / "replays/processes").iterdir()
    return {"cupti": json.loads(process.read_text())["versions"]["cupti"]}


def streams(out):
    """It also starts CUDA only after recording has begun."""
    with marey.record(out / "trace"):
        producer, consumer, event = torch.cuda.Stream(), torch.cuda.Stream(), torch.cuda.Event()
        host = torch.ones(1 << 20).pin_memory()
        for _ in range(3):
            with torch.cuda.stream(producer), torch.cuda.nvtx.range("produce"):
                torch.cuda._sleep(CYCLES_PER_SECOND // 100)
                x = host.to("cuda", non_blocking=True)
                event.record()
            with torch.cuda.stream(consumer):
                consumer.wait_event(event)
                x.neg_()
            consumer.synchronize()
            marey.step()
    trace = out / "trace"
    for step in range(3):
        [copy] = rows(trace, "kernels", step=step, kind="memcpy")
        [negation] = rows(trace, "kernels", step=step, operator="aten::neg_")
        [wait] = rows(trace, "syncs", step=step, kind="stream_wait")
        [record] = rows(trace, "syncs", correlation=wait["awaited_correlation"])
        assert (copy["name"], copy["bytes"]) == ("Memcpy HtoD (Pinned -> Device)", 4 << 20)
        assert (wait["stream"], wait["awaited_stream"]) == (negation["stream"], copy["stream"])
        assert (record["kind"], record["step"]) == ("event_record", step)
        assert copy["correlation"] < record["correlation"] < negation["correlation"]
        assert rows(trace, "syncs", step=step, kind="stream_sync")[-1]["stream"] == negation["stream"]
    assert len(rows(trace, "spans", name="produce")) == 3
    assert not warnings_of(trace)


def takeover(out):
    """torch.profiler runs in the middle of a recording, and then before another."""
    training = Training()
    training.run(3)
    with marey.record(out / "trace"):
        training.run(2)
        theirs = profile_with_torch(lambda: training.run(2), out)
        training.run(2)
    with marey.record(out / "after"):
        training.run(2)
    assert_same(theirs, profile_with_torch(lambda: training.run(2), out), *LAUNCH, "operator")
    assert kernels_per_step(out / "trace") == dict.fromkeys([0, 1, 4, 5], len(theirs) // 2), kernels_per_step(
        out / "trace"
    )
    for resumed in (
        [row for row in rows(out / "trace", "kernels", kind="kernel") if row["step"] >= 4],
        rows(out / "after", "kernels", kind="kernel"),
    ):
        assert_same(resumed, theirs, *LAUNCH, "operator")
    steps = rows(out / "after", "steps")
    assert all(0 < row["start_ns"] - steps[row["step"]]["start_ns"] < 1e9 for row in rows(out / "after", "kernels"))
    [gap] = warnings_of(out / "trace")
    assert "torch.profiler" in gap


def other_client(out):
    training = Training()
    with open("/proc/self/maps") as maps:
        cupti = ctypes.CDLL(next(line.split()[-1] for line in maps if "libcupti" in line))
    callback = ctypes.CFUNCTYPE(None)(lambda: None)
    assert cupti.cuptiSubscribe(ctypes.byref(ctypes.c_void_p()), callback, None) == 0
    with marey.record(out / "trace"):
        training.run(2)
    [warning] = warnings_of(out / "trace")
    assert "holds CUPTI" in warning
    assert len(rows(out / "trace", "steps")) == 2
    assert not rows(out / "trace", "kernels", kind="kernel")


def restart(out):
    """Nothing from between two recordings leaks into the second, and work still queued at the end is kept."""
    training = Training()
    training.run(2)
    for turn in range(5):
        with marey.record(out / f"trace-{turn}"):
            torch.cuda._sleep(CYCLES_PER_SECOND // 10)
            training.step()
        training.run(3)
    counts = [kernels_per_step(out / f"trace-{turn}") for turn in range(5)]
    assert counts[0][0] > 1
    assert counts == [{0: counts[0][0]}] * 5, counts
    assert not any(warnings_of(out / f"trace-{turn}") for turn in range(5))


def under_marey_record(out, code, **environment):
    script = f"import os, signal, time, torch\nfrom workloads import Training\n{code}"
    command = [sys.executable, "-m", "marey", "record", "-o", out / "trace", "--", sys.executable, "-c", script]
    return subprocess.run(command, cwd=os.path.dirname(__file__), env=os.environ | environment, timeout=90).returncode


def fork_and_exit(out):
    """Loader workers are forked beside CUPTI, and the script ends with an exception and work in the queue."""
    code = """
training = Training()
for _ in torch.utils.data.DataLoader(range(6), num_workers=2, pin_memory=True, multiprocessing_context="fork"):
    training.step()
raise SystemExit(3)
"""
    assert under_marey_record(out, code) == 3
    counts = kernels_per_step(out / "trace")
    assert counts[1] > 0
    assert [counts[step] for step in range(1, 6)] == [counts[1]] * 5, counts
    assert len(list((out / "trace/processes").glob("*.json"))) == 1
    assert not warnings_of(out / "trace")


def killed(out):
    """The GPU is never idle, and its kernels are long, so CUPTI's buffers fill slowly."""
    code = """
training, began = Training(layers=1), time.time()
while time.time() - began < 8:
    torch.cuda._sleep(170_000_000)
    done = torch.cuda.Event()
    done.record()
    torch.cuda._sleep(85_000_000)
    training.step()
    done.synchronize()
open(os.environ["KILLED_AT"], "w").write(str(time.time_ns()))
os.kill(os.getpid(), signal.SIGKILL)
"""
    assert under_marey_record(out, code, KILLED_AT=str(out / "killed_at")) == -signal.SIGKILL
    assert marey.check(out / "trace", repair=True)["valid"]
    lost_s = (int((out / "killed_at").read_text()) - rows(out / "trace", "kernels")[-1]["start_ns"]) / 1e9
    assert lost_s <= 2, f"the last {lost_s:.1f} s of kernels were lost"
    return {"seconds_of_kernels_lost": round(lost_s, 2)}


def stuck_kernel(out):
    """A kernel outlasts the limit on progress: the journal shows it while it runs, and the end does not wait for it."""
    os.environ["MAREY_HANG_SECONDS"] = "1"
    x = torch.ones(4, device="cuda").neg_().abs_()
    torch.cuda._sleep(1)
    with marey.record(out / "trace"):
        x.neg_()
        torch.cuda._sleep(CYCLES_PER_SECOND * 12)
        x.abs_()
        marey.step()
        time.sleep(4)
        during = marey.check(out / "trace")["warnings"]
    assert not torch.cuda.current_stream().query(), "the end of recording waited for the kernel"
    assert any("not seen to finish" in warning for warning in during), during
    kernels = sorted(rows(out / "trace", "kernels"), key=lambda row: row["correlation"])
    assert [row["duration_ns"] is not None for row in kernels] == [True, False, False], kernels
    return {"stuck_kernel_has_a_start": kernels[1]["start_ns"] is not None}
