"""`--max-size`, `--spool`, and jobs that share a folder."""

import json
import os
import random
import shutil
import signal
import time

import pytest
from forked import Job, Training, column, processes, rows, run, wait_until

import marey

LIMIT = 4_000_000


def size(folder):
    total = 0
    for place, _, names in os.walk(folder):
        for name in names:
            try:
                total += os.path.getsize(os.path.join(place, name))
            except FileNotFoundError:
                continue
    return total


def fill(folder, is_killed):
    """Long random names make rows that do not compress. From step 100 on, loading takes longer."""
    names, largest = [random.randbytes(100).hex() for _ in range(20_000)], 0
    with marey.record(folder, detail="light", max_size="4MB"):
        for step in range(500):
            with marey.span("load", "data_loading"):
                time.sleep(0.002 if step < 100 else 0.012)
            for name in random.sample(names, 100):
                with marey.span(name):
                    pass
            marey.step()
            largest = max(largest, size(folder) if step % 10 == 0 else 0)
        if is_killed:
            time.sleep(1)
            os.kill(os.getpid(), signal.SIGKILL)
    return largest


@pytest.mark.alone
@pytest.mark.parametrize("is_killed", [False, True])
def test_a_bounded_trace_keeps_every_step_and_the_latest_detail(tmp_path, is_killed):
    outcome = run(fill, tmp_path, is_killed, code=-signal.SIGKILL if is_killed else 0)
    assert (outcome.value or size(tmp_path)) <= LIMIT
    assert marey.check(tmp_path, repair=is_killed)["valid"]
    trace, first = marey.open(tmp_path), processes(tmp_path)[0]["retired"]["first_whole_step"]
    assert 100 < first < 480
    assert f"the detail before step {first} was retired, to keep within --max-size" in trace.warnings
    assert trace.steps["step"].to_pylist() == list(range(500))
    assert [step["step"] for step in trace.critical_path().to_dict()["steps"]] == list(range(first, 500))
    assert len(rows(tmp_path, "spans", step=first, kind="annotation")) == 100
    with pytest.raises(marey.Error, match=f"before step {first} was retired"):
        trace.critical_path(step=5)
    changes = trace.analyze().to_dict()["changes"]
    assert any(abs(change["step"] - 100) <= 2 and change["cause"] == "data_loading" for change in changes)


def spooled(folder, spool, go):
    import torch.distributed as dist

    with marey.record(folder, spool=spool):
        while not go.exists():
            Training().steps(1)
            time.sleep(0.02)
        if go.read_text() == "hang":
            time.sleep(600) if dist.get_rank() == 1 else dist.barrier()


def steps_so_far(folder):
    try:
        return marey.open(folder).steps.num_rows
    except marey.Error:
        return 0


def test_a_spool_takes_the_journals_and_the_trace_gets_the_parts(tmp_path):
    folder, spool, go = tmp_path / "trace", tmp_path / "spool", tmp_path / "go"
    with Job(spooled, folder, spool, go) as job:
        wait_until(lambda: steps_so_far(folder) > 5)
        assert (list(folder.glob("journals/*")), bool(list(spool.iterdir()))) == ([], True)
        go.write_text("end")
        assert job.outcomes()[0].said == []
    assert list(spool.iterdir()) == list(folder.glob("journals/*")) == []
    assert marey.open(folder).warnings == []
    assert steps_so_far(folder) > 5


def as_seen_from_elsewhere(folder, copy):
    shutil.rmtree(copy, ignore_errors=True)
    shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("*.tmp", "*.copy"))
    for file in copy.glob("processes/*.json"):
        process = json.loads(file.read_text())
        process["spool"]["folder"] = str(copy / "absent")
        file.write_text(json.dumps(process))
    return marey.open(copy)


def test_a_hang_shows_from_a_machine_that_cannot_read_the_spool(tmp_path):
    folder, spool, go, copy = (tmp_path / name for name in ("trace", "spool", "go", "copy"))
    with Job(spooled, folder, spool, go, ranks=2):
        wait_until(lambda: steps_so_far(folder) > 10 and len(processes(folder)) == 2)
        moving = as_seen_from_elsewhere(folder, copy)
        assert moving.hang().to_dict()["verdict"] == "inconclusive"
        assert any("in a spool" in warning for warning in moving.warnings)
        (tmp_path / "next").write_text("hang")
        (tmp_path / "next").rename(go)
        wait_until(lambda: as_seen_from_elsewhere(folder, copy).hang().to_dict()["culprits"] == [1])
    steps = steps_so_far(folder)
    assert marey.check(folder, repair=True)["valid"]
    shutil.rmtree(spool)
    assert steps_so_far(folder) == steps


def one_of_two(folder, turns, seconds):
    import torch.distributed as dist

    def take_turn(name):
        wait_until(lambda: len(list(turns.iterdir())) == name)
        return turns / str(name)

    # Ranks start in an order that would pair each with the other job's.
    turn = take_turn({(0.01, 0): 0, (0.04, 0): 1, (0.01, 1): 2, (0.04, 1): 3}[seconds, dist.get_rank()])
    with marey.record(folder, detail="light", batch_size=int(seconds * 100)):
        turn.touch()
        take_turn(4)
        for _ in range(40):
            with marey.span("load", "data_loading"):
                time.sleep(seconds)
            dist.barrier()
            marey.step()


def test_two_jobs_write_to_one_folder_at_once(tmp_path):
    folder, turns = tmp_path / "trace", tmp_path / "turns"
    turns.mkdir()
    with Job(one_of_two, folder, turns, 0.01, ranks=2) as fast, Job(one_of_two, folder, turns, 0.04, ranks=2) as slow:
        assert [(outcome.code, outcome.said) for job in (fast, slow) for outcome in job.outcomes()] == [(0, [])] * 4
    report = marey.check(folder)
    assert (report["valid"], report["attempts"], report["processes"]) == (True, 2, 4)
    sizes = {file.stem: json.loads(file.read_text())["batch_size"] for file in folder.glob("processes/*.json")}
    for attempt, batch_size in enumerate([1, 4]):
        trace = marey.open(folder, attempt=attempt)
        assert [sizes[name] for name in column("process", trace.steps.to_pylist())] == [batch_size] * 80
        analysis = trace.analyze().to_dict()
        assert not any(change["step"] == 1 for change in analysis["changes"])
        assert analysis["wall_time"]["restarts"] == []
