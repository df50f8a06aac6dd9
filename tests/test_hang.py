"""`marey hang` on real Gloo jobs that go wrong, from their recordings and from their Flight Recorder dumps."""

import contextlib
import datetime
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from forked import Job, Training, run, wait_until

import marey

SHARED = Path(__file__).resolve().parents[2] / "shared/data"


def stuck_on_host(dist, rank, tensor):
    if rank == 1:
        time.sleep(600)
    dist.all_reduce(tensor)


def passed_on(dist, rank, tensor):
    """Rank 0 waits for rank 1, which waits for rank 2."""
    if rank == 2:
        time.sleep(600)
    dist.recv(tensor, rank + 1)


def mismatch(dist, rank, tensor):
    if rank == 2:
        dist.broadcast(tensor, 0)
    dist.all_reduce(tensor)


def deadlock(dist, rank, tensor):
    if rank < 2:
        dist.recv(tensor, 1 - rank)
    dist.barrier()


def times_out(dist, rank, tensor):
    group = dist.new_group(timeout=datetime.timedelta(seconds=3))
    if rank == 0:
        time.sleep(600)
    dist.all_reduce(tensor, group=group)


def killed(dist, rank, tensor):
    if rank == 1:
        time.sleep(1.5)
        os.kill(os.getpid(), signal.SIGKILL)
    dist.all_reduce(tensor)


def raises(dist, rank, tensor):
    if rank == 1:
        raise RuntimeError("out of memory")
    dist.all_reduce(tensor)


def goes_on(dist, rank, tensor):
    while True:
        time.sleep(0.1)
        dist.all_reduce(tensor)


def ends_well(dist, rank, tensor):
    dist.all_reduce(tensor)
    dist.barrier()


FAULTS = {stuck_on_host: 3, passed_on: 3, mismatch: 3, deadlock: 3, times_out: 2, killed: 2, raises: 2, goes_on: 2}


def train(folder, fault):
    import torch
    import torch.distributed as dist

    def dump_when_asked():
        while not (folder / "pickles").exists():
            time.sleep(0.2)
        c10d = torch._C._distributed_c10d
        (folder / f"json/trace_{rank}.json").write_bytes(c10d._dump_fr_trace_json(onlyActive=True))
        (folder / f"{rank}.tmp").write_bytes(c10d._dump_fr_trace())
        (folder / f"{rank}.tmp").rename(folder / f"pickles/nccl_trace_rank_{rank}")

    rank = dist.get_rank()
    threading.Thread(target=dump_when_asked, daemon=True).start()
    training = Training(torch.nn.parallel.DistributedDataParallel)
    training.steps(1)
    with contextlib.suppress(RuntimeError), marey.record(folder / "recording"):
        training.steps(3)
        (folder / f"{rank}.ready").touch()
        fault(dist, rank, torch.ones(4))
    if fault in (raises, killed):
        os._exit(1)


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """All at once, since each must stand still for seconds. They stay as they are while the tests look."""
    folders = {fault: tmp_path_factory.mktemp(fault.__name__) for fault in FAULTS}
    with contextlib.ExitStack() as running:
        for fault, ranks in FAULTS.items():
            running.enter_context(Job(train, folders[fault], fault, ranks=ranks, env={"TORCH_FR_BUFFER_SIZE": "100"}))
            wait_until(lambda fault=fault, ranks=ranks: len(list(folders[fault].glob("*.ready"))) == ranks)
        yield folders


def hang(source, **options):
    return marey.open(source, **options).hang().to_dict()


def settled(folder, verdict="hung"):
    return wait_until(lambda: (found := hang(folder / "recording"))["verdict"] == verdict and found)


def dumps(jobs, fault):
    folder = jobs[fault]
    settled(folder)
    for name in "json", "pickles":
        (folder / name).mkdir(exist_ok=True)
    wait_until(lambda: len(os.listdir(folder / "pickles")) == FAULTS[fault])
    return folder


def states(found):
    return [rank["state"] for rank in found["ranks"]]


@pytest.mark.parametrize(
    ("fault", "culprits", "expected"),
    [
        (stuck_on_host, [1], ["waiting", "stuck_on_host", "waiting"]),
        (passed_on, [2], ["waiting", "waiting", "stuck_on_host"]),
        (mismatch, [2], ["waiting", "waiting", "mismatch"]),
        (deadlock, [0, 1], ["deadlock", "deadlock", "waiting"]),
    ],
)
def test_a_stuck_job_and_its_dumps_name_the_same_ranks(jobs, fault, culprits, expected):
    found = settled(jobs[fault])
    assert (found["culprits"], found["suspects"], states(found)) == (culprits, [], expected)
    assert found["waited_ns"] >= 5e9

    # A dump has no heartbeat.
    expected = [state.replace("stuck_on_host", "never_called") for state in expected]
    for form in "pickles", "json":
        found = hang(dumps(jobs, fault) / form)
        assert (found["verdict"], found["culprits"], found["suspects"]) == ("hung", culprits, []), form
        assert states(found) == expected


def test_the_result_says_which_collective_who_waits_and_what_the_culprit_last_did(jobs):
    found = settled(jobs[stuck_on_host])
    [pending] = found["collectives"]
    assert (pending["op"], pending["waiting"], pending["absent"]) == ("all_reduce", [0, 2], [1])
    assert found["ranks"][1]["last"].startswith("had ended step 2; last called all_reduce")

    dumped = hang(dumps(jobs, mismatch) / "pickles")
    assert "broadcast" in dumped["ranks"][2]["text"]
    assert "mismatch at test_hang.py:" in dumped["ranks"][2]["text"]


def test_a_rank_with_no_dump_is_blamed_only_if_nothing_else_explains_the_wait(jobs, tmp_path):
    pickles = dumps(jobs, stuck_on_host) / "pickles"
    found = hang([pickles / "nccl_trace_rank_0", pickles / "nccl_trace_rank_2"])
    assert (found["culprits"], states(found)) == ([1], ["waiting", "no_record", "waiting"])
    assert "rank 1 of 3 left no recording" in found["warnings"]

    shutil.copytree(pickles, tmp_path / "cut")
    os.truncate(tmp_path / "cut/nccl_trace_rank_2", 900)
    found = hang(tmp_path / "cut")
    assert (found["culprits"], found["suspects"]) == ([1], [2])
    assert any("nccl_trace_rank_2 was skipped, because it is a dump that is damaged" in w for w in found["warnings"])

    found = hang(pickles / "nccl_trace_rank_0")
    assert (found["culprits"], found["suspects"]) == ([], [1, 2])


def test_real_dumps_hold_the_calls_that_were_made(jobs):
    rows = marey.open(dumps(jobs, passed_on) / "pickles").collectives.to_pylist()
    unfinished = [(row["rank"], row["op"], row["peer"], row["bytes"]) for row in rows if row["duration_ns"] is None]
    assert unfinished == [(0, "recv", 1, 16), (1, "recv", 2, 16)]
    gradient_bytes = 4 * (4 * 8 + 8 + 8 * 4 + 4)
    assert sum(row["op"] == "all_reduce" and row["bytes"] == gradient_bytes for row in rows) == 3 * 4


def test_a_collective_that_timed_out_still_counts_as_waiting(jobs):
    found = settled(jobs[times_out])
    assert (found["culprits"], states(found)) == ([0], ["stuck_on_host", "waiting"])


@pytest.mark.parametrize(("fault", "state"), [(killed, "dead"), (raises, "exited")])
def test_a_rank_that_goes_away_is_told_from_those_that_it_takes_down(jobs, fault, state):
    found = settled(jobs[fault], "crashed")
    assert (found["culprits"], states(found)) == ([1], ["waiting", state])


def test_repairing_a_recording_does_not_hide_who_died(jobs, tmp_path):
    before = settled(jobs[killed], "crashed")
    marey.check(shutil.copytree(jobs[killed] / "recording", tmp_path / "copy"), repair=True)
    assert hang(tmp_path / "copy")["ranks"] == before["ranks"]


def test_a_job_that_is_moving_is_not_hung(jobs):
    settled(jobs[stuck_on_host])
    found = hang(jobs[goes_on] / "recording")
    assert (found["verdict"], found["culprits"], found["suspects"], found["collectives"]) == ("not_hung", [], [], [])


def test_the_latest_attempt_that_went_badly_is_taken(jobs, tmp_path):
    settled(jobs[killed], "crashed")
    shutil.copytree(jobs[killed] / "recording", tmp_path / "recording")
    run(train, tmp_path, ends_well, ranks=2)
    found = hang(tmp_path / "recording")
    assert found["culprits"] == [1]
    assert "this is attempt 0, the latest that went badly" in found["warnings"][-1]
    assert hang(tmp_path / "recording", attempt=1)["verdict"] == "not_hung"


def test_the_command_prints_the_result(jobs):
    pickles = dumps(jobs, stuck_on_host) / "pickles"
    command = [sys.executable, "-m", "marey", "hang", pickles]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert text.startswith("Hung. The waiting begins at rank 1.")
    result = marey.open(pickles).hang()
    assert json.loads(subprocess.run([*command, "--json"], capture_output=True, check=True).stdout) == result.to_dict()
    assert {series.name: list(series.x) for series in result.plot().data}["culprit"] == [1]


@pytest.mark.skipif(not SHARED.is_dir(), reason="the public dumps are not in the repository")
@pytest.mark.parametrize(("job", "culprits"), [("gpu_error_1st", [12, 14]), ("lock_gil_1st", [9, 14])])
def test_faults_injected_into_real_nccl_jobs_are_found(job, culprits):
    found = hang(SHARED / "flight-recorder" / job)
    assert (found["culprits"], found["suspects"]) == (culprits, [])
