"""Which recordings in a folder make up the job."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from commands import command
from forked import Job, Training, column, processes, rows, wait_until

import marey

FAMILY = Path(__file__).parent / "jobs" / "family.py"


def start(folder, role, **env):
    env = {**os.environ, "MAREY_RECORD": str(folder), **env}
    return subprocess.Popen([sys.executable, FAMILY, role], env=env, stderr=subprocess.PIPE, text=True)


def finish(*jobs):
    """Standard error ends only when the last descendant has."""
    for job in jobs:
        assert (job.communicate(timeout=100)[1], job.returncode) == ("", 0)


@pytest.mark.parametrize(
    ("role", "first_step", "attempts"),
    [
        ("child_in_the_middle", 0, 2),
        ("child_at_the_start", 0, 2),
        ("child_at_the_end", 0, 2),
        ("child_left_behind", 0, 2),
        ("forked_child", 0, 2),
        ("launcher", 0, 2),
        ("replaces_itself", 0, 1),
        ("replaces_itself_with_its_own_environment", 0, 1),
        ("fails_to_replace_itself", 0, 1),
        ("does_its_steps_again", 0, 2),
        ("thread_in_forked_child", 0, 1),
        ("daemon", 30, 2),
    ],
)
def test_the_job_is_what_opens_and_has_all_its_steps(tmp_path, role, first_step, attempts):
    finish(start(tmp_path, role))
    steps = list(range(first_step, first_step + 20))
    assert column("step", rows(tmp_path, "steps")) == steps
    assert [row["step"] for row in rows(tmp_path, "spans", name="job") if row["step"] is not None] == steps
    report = marey.check(tmp_path)
    assert (report["valid"], report["attempts"], report["warnings"]) == (True, attempts, [])


def test_watch_hang_and_changes_pass_over_a_child_too(tmp_path):
    finish(start(tmp_path, "child_at_the_end"))
    assert {event["attempt"] for event in marey.watch(tmp_path, wait=0)} == {0}
    assert "this is attempt 0" in str(marey.open(tmp_path).hang().warnings)
    finish(start(tmp_path, "child_at_the_start"))
    assert "this is attempt 3" in str(marey.open(tmp_path).warnings)
    assert [change for change in marey.open(tmp_path).analyze().to_dict()["changes"] if change["step"] == 0] == []


def test_a_child_that_inherits_a_rank_does_not_take_its_place(tmp_path):
    other = start(tmp_path, "job", RANK="1", WORLD_SIZE="2")
    wait_until(lambda: processes(tmp_path))
    finish(other, start(tmp_path, "child_at_the_start", RANK="0", WORLD_SIZE="2"))
    for attempt in 0, 1:
        names = set(marey.open(tmp_path, attempt=attempt).spans["name"].to_pylist())
        assert not {"job", "probe"} <= names


def train_until_both_jobs_record(folder):
    with marey.record(folder):
        Training().steps(3)
        wait_until(lambda: len(processes(folder)) == 4)


def test_two_jobs_that_look_alike_on_all_their_hosts_are_told_apart(tmp_path):
    with Job(train_until_both_jobs_record, tmp_path, ranks=2) as one:
        with Job(train_until_both_jobs_record, tmp_path, ranks=2) as other:
            assert [outcome.code for outcome in one.outcomes() + other.outcomes()] == [0] * 4
        pids = [[process.pid for process in job.processes] for job in (one, other)]
    # As if each rank had a host of its own, both jobs had one port, and their ranks had started in the worst order.
    order = [pids[0][0], pids[1][0], pids[0][1], pids[1][1]]
    started = min(process["started_ns"] for process in processes(tmp_path))
    for file in tmp_path.glob("processes/*.json"):
        process = json.loads(file.read_text())
        pid = process["os_process"]["pid"]
        process.update(host=f"node{pid}", rendezvous="one port", started_ns=started + order.index(pid))
        file.write_text(json.dumps(process))
    for attempt in 0, 1:
        summary = marey.open(tmp_path, attempt=attempt).summary().to_dict()
        assert column("host", summary["ranks"]) == [f"node{pid}" for pid in pids[attempt]]
        assert "swapped" not in str(summary["warnings"])


# The second program trains in a thread, which begins only once the main one has ended.
RANK_THAT_BEGINS_AGAIN = """
import os, sys, threading, torch, torch._dynamo, torch.distributed as dist

def train(count):
    dist.init_process_group("gloo", f"file://{sys.argv[1]}/store{count}", rank=0, world_size=1)
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(count):
        model(torch.ones(2, 2)).sum().backward()
        dist.barrier()
        optimizer.step()

if len(sys.argv) == 2:
    train(3)
    os.execv(sys.executable, [*sys.orig_argv, "again"])
threading.Thread(target=lambda: (threading.main_thread().join(), train(4))).start()
"""


def test_a_rank_that_replaces_itself_and_outlives_its_main_thread_loses_nothing(tmp_path):
    folder = tmp_path / "trace"
    done = command("record", "-o", folder, "--graph", "--", sys.executable, "-c", RANK_THAT_BEGINS_AGAIN, tmp_path)
    assert (done.returncode, "marey:" in done.stderr) == (0, False), done.stderr
    assert marey.open(folder, attempt=0).steps["step"].to_pylist() == [0, 1, 2]
    assert column("step", rows(folder, "spans", name="AddmmBackward0", module="Linear")) == [0, 1, 2, 3]
    assert column("step", rows(folder, "collectives")) == [0, 1, 2, 3]
    assert column("closed", processes(folder)) == [True, True]
    assert len(list(folder.glob("graphs/*.json"))) == 2
