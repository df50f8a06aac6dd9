"""Following a running job, asking it for full steps, and its stacks when it stands still."""

import ctypes
import json
import sys
import threading
import time

import pytest
from commands import command
from forked import Job, Training, column, processes, rows, wait_until

import marey

pytestmark = pytest.mark.alone


def stuck_in_python():
    threading.Event().wait()


def stuck_with_the_gil():
    # Calls through PyDLL keep the GIL.
    ctypes.PyDLL(None).sleep(600)


def obedient(folder, orders):
    """Rank 0 reads its orders from a file, and rank 1 carries them out."""
    import torch.distributed as dist

    training = Training()
    with marey.record(folder, detail="light", full_every=0):
        while True:
            order = [orders.read_text() if orders.exists() else ""]
            dist.broadcast_object_list(order)
            if order == ["end"]:
                return
            if dist.get_rank() == 1 and order[0].startswith("stuck"):
                globals()[order[0]]()
            with marey.span("load", "data_loading"):
                time.sleep(0.1 if (order[0], dist.get_rank()) == ("slow", 1) else 0.03)
            dist.barrier()
            training.steps(1)


def has_pace(folder):
    return [bool((process["progress"] or {}).get("step_ns")) for process in processes(folder)] == [True, True]


def test_a_running_job_records_its_next_steps_in_full_on_all_ranks(tmp_path):
    folder, orders = tmp_path / "trace", tmp_path / "orders"
    with Job(obedient, folder, orders, ranks=2) as job:
        wait_until(lambda: has_pace(folder))
        asked = json.loads(command("capture", folder, "-n", 3, "--json").stdout)
        wait_until(lambda: max(marey.open(folder).steps["step"].to_pylist()) > asked["end_step"])
        orders.write_text("end")
        assert [outcome.code for outcome in job.outcomes()] == [0, 0]
    wanted = list(range(asked["first_step"], asked["first_step"] + 3))
    for rank in 0, 1:
        assert column("step", rows(folder, "steps", rank=rank, detail="full")) == wanted
        assert column("step", rows(folder, "spans", rank=rank, name="aten::relu")) == wanted
    with pytest.raises(marey.Error, match="no job is recording"):
        marey.capture(folder)


def test_watch_reports_a_change_a_straggler_and_a_hang_as_they_appear(tmp_path):
    folder, orders, seen = tmp_path / "trace", tmp_path / "orders", {}
    with Job(obedient, folder, orders, ranks=2):
        for event in marey.watch(folder):
            if event["kind"] != "progress":
                seen.setdefault(event["kind"], []).append(event)
            if event["kind"] == "hang":
                break
            if {"change", "straggler"} <= seen.keys():
                orders.write_text("stuck_in_python")
            elif (event["step"] or 0) > 40:
                orders.write_text("slow")
    assert [(event["cause"], event["ranks"]) for event in seen["change"] + seen["straggler"]] == [
        ("data_loading", [1])
    ] * 2
    assert seen["hang"][0]["culprits"] == [1]
    assert "stuck_in_python (" in seen["hang"][0]["text"]
    done = command("watch", folder, "--wait", 0)
    assert (done.returncode, done.stdout.splitlines()[-1][9:]) == (0, "The job was killed.")


def test_stacks_are_saved_while_a_thread_holds_the_gil(tmp_path):
    folder, orders = tmp_path / "trace", tmp_path / "orders"
    with Job(obedient, folder, orders, ranks=2):
        wait_until(lambda: has_pace(folder))
        orders.write_text("stuck_with_the_gil")
        wait_until(lambda: all(process["stall"] for process in processes(folder)))
        wait_until(lambda: marey.open(folder).hang().to_dict()["culprits"])
    hang = marey.open(folder).hang()
    waiting, culprit = hang.to_dict()["ranks"]
    assert (waiting["is_gil_held"], culprit["is_gil_held"]) == (False, True)
    assert [frame.split()[0] for frame in culprit["stacks"][0]["frames"][:2]] == ["stuck_with_the_gil", "obedient"]
    assert waiting["stacks"][0]["frames"][0].startswith("barrier (")
    assert "Python on rank 1, with the GIL held" in str(hang)


def pause_then_go_on(folder):
    with marey.record(folder):
        wait_until(lambda: processes(folder)[0]["stall"])
        marey.step()
        wait_until(lambda: processes(folder)[0]["stall"] is None)


def test_stacks_go_when_the_job_moves_again(tmp_path):
    with Job(pause_then_go_on, tmp_path) as job:
        assert [(outcome.code, outcome.stderr) for outcome in job.outcomes()] == [(0, "")]


def recurse_without_letting_go(folder):
    def dive(depth):
        return dive(depth - 1) + 1 if depth else 0

    sys.setswitchinterval(100)
    with marey.record(folder):
        end = time.monotonic() + 6
        while time.monotonic() < end:
            dive(500)
        return processes(folder)[0]["stall"]["is_gil_held"]


def test_frames_that_change_while_they_are_walked_do_no_harm(tmp_path):
    with Job(recurse_without_letting_go, tmp_path) as job:
        assert [(outcome.code, outcome.value) for outcome in job.outcomes()] == [(0, True)]


def test_watch_gives_up_on_a_folder_with_no_job(tmp_path):
    done = command("watch", tmp_path, "--wait", 0)
    assert (done.returncode, "is not a marey trace" in done.stderr) == (2, True)
