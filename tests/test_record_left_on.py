"""What runs in a job that is recorded lightly, is dormant, or has been recorded."""

import json
import sys
import time

import pytest
import torch
import torch.distributed as dist
from forked import Training, column, rows, run

import marey


def our_python_in(work):
    """The functions of marey's package that run during `work`."""
    seen = set()

    def note(frame, event, _):
        if frame.f_globals.get("__name__", "").startswith("marey."):
            seen.add(frame.f_code.co_name)

    sys.setprofile(note)
    work()
    sys.setprofile(None)
    return seen


def is_hooked():
    return torch._C._dispatch_has_kernel_for_dispatch_key("c10d::allreduce_", "BackendSelect")


def before_during_and_after(folder):
    training, scaler = Training(torch.nn.parallel.DistributedDataParallel), torch.amp.GradScaler("cpu", enabled=False)
    found = []
    for _ in range(2):
        with marey.record(folder, detail="light"):
            training.steps(2)
            found.append((is_hooked(), our_python_in(training.backward), our_python_in(dist.barrier)))
        found.append((is_hooked(), our_python_in(lambda: training.steps(2)), our_python_in(scaler.update)))
    return found


def test_no_python_runs_for_a_collective_and_nothing_at_all_after_the_recording(tmp_path):
    for outcome in run(before_during_and_after, tmp_path, ranks=2):
        assert outcome.value == [(True, set(), set()), (False, set(), set())] * 2
    assert len(rows(tmp_path, "collectives", rank=1, op="barrier")) == 2


def short_lived_groups(folder):
    with marey.record(folder, detail="light"):
        for size in range(1, 9):
            group = dist.new_group()
            dist.all_reduce(torch.ones(size, dtype=torch.int16).int(), group=group)
            dist.destroy_process_group(group)
            del group


def test_a_group_is_not_taken_for_an_earlier_one_at_its_address(tmp_path):
    run(short_lived_groups, tmp_path, ranks=2)
    found = rows(tmp_path, "collectives", rank=0, op="all_reduce")
    assert [(row["bytes"], row["dtype"], row["sequence"]) for row in found] == [
        (4 * n, "int32", 0) for n in range(1, 9)
    ]
    assert len(set(column("group_name", found))) == 8


def dormant(folder):
    training, hooked = Training(torch.nn.parallel.DistributedDataParallel), []
    with marey.record(folder, detail="off"):
        dist.barrier()
        (folder / f"{dist.get_rank()}.json").write_text(json.dumps({"first_step": 20, "end_step": 23}))
        (folder / f"{dist.get_rank()}.json").rename(folder / "capture.json")
        time.sleep(3)
        for step in range(30):
            hooked += [step] * is_hooked()
            training.steps(1)
    return hooked


def test_a_dormant_job_has_no_hook_but_in_the_steps_that_are_asked_for(tmp_path):
    assert [(outcome.value, outcome.said) for outcome in run(dormant, tmp_path, ranks=2)] == [([20, 21, 22], [])] * 2
    for rank in 0, 1:
        assert column("step", rows(tmp_path, "spans", rank=rank, name="aten::relu")) == [20, 21, 22]
        found = rows(tmp_path, "collectives", rank=rank)
        assert [(row["step"], row["sequence"]) for row in found] == [(20, 0), (21, 1), (22, 2)]


def tidy_up_results():
    deadline = time.perf_counter() + 0.03
    while time.perf_counter() < deadline:
        pass


def slowing_down(folder):
    training = Training()
    with marey.record(folder, full_every=0):
        for step in range(100_000):
            with marey.span("next batch", "data_loading"):
                time.sleep(0.01)
            training.backward()
            if step >= 200:
                tidy_up_results()
            training.optimizer.step()
            request = folder / "capture.json"
            is_over = torch.tensor(request.exists() and step > json.loads(request.read_text())["end_step"] + 20)
            dist.broadcast(is_over, 0)
            if is_over:
                return


@pytest.mark.alone
def test_a_job_that_slows_down_records_full_steps_by_itself_and_they_name_the_line(tmp_path):
    run(slowing_down, tmp_path, ranks=2)
    request = json.loads((tmp_path / "capture.json").read_text())
    assert request["first_step"] > 200
    for rank in 0, 1:
        full = column("step", rows(tmp_path, "steps", rank=rank, detail="full"))
        assert full == [*range(64), *range(request["first_step"], request["end_step"])]
    analysis = marey.open(tmp_path).analyze().to_dict()
    assert column("step", analysis["changes"]) == [pytest.approx(200, abs=2)]
    first = analysis["bottlenecks"][0]
    assert (first["kind"], first["where"][0]["name"]) == ("host_code", "tidy_up_results")
    assert analysis["recording_cost_ns"] is not None
