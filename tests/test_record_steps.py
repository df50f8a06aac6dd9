"""Where steps end, how much of each is recorded, and what the host did in them."""

import contextlib
import gc
import time

import pytest
import torch
from forked import Training, column, rows, run
from torch import nn

import marey


def accumulating(training):
    for _ in range(4):
        for _ in range(3):
            training.backward()
        training.optimizer.step()


def two_optimizers(training):
    first, second = (torch.optim.SGD(training.model[index].parameters()) for index in (0, 2))
    for _ in range(4):
        training.backward()
        first.step()
        second.step()


def second_optimizer_sits_out(training):
    first, second = (torch.optim.SGD(training.model[index].parameters()) for index in (0, 2))
    for iteration in range(8):
        training.backward()
        first.step()
        if iteration < 3:
            second.step()


def nested_optimizers(training):
    class Outer(torch.optim.Optimizer):
        def step(self):
            training.optimizer.step()
            training.optimizer.step()

    outer = Outer(training.model[2].parameters(), {})
    for _ in range(4):
        training.backward()
        outer.step()


def replaced_optimizers(training):
    for optimizer in [torch.optim.SGD(training.model.parameters()) for _ in range(4)]:
        training.backward()
        optimizer.step()


def skipped_by_a_scaler(training):
    scaler = torch.amp.GradScaler("cpu")
    for factor in 1, torch.inf, torch.inf, 1:
        training.optimizer.zero_grad()
        scaler.scale(training.model(training.inputs).sum() * factor).backward()
        scaler.step(training.optimizer)
        scaler.update()


def after_a_failed_step(training):
    with contextlib.suppress(ZeroDivisionError):
        training.optimizer.step(lambda: 1 / 0)
    training.steps(3)


def by_hand(training):
    for _ in range(3):
        training.backward()
        marey.step()


def by_hand_and_by_optimizer(training):
    for _ in range(3):
        training.steps(1)
        marey.step()


def numbered(training):
    for number in 500, 501, 510, 511:
        marey.step(number)
        training.steps(2)


def numbered_in_each_microbatch(training):
    for microbatch in range(7):
        marey.step(microbatch // 2)
        training.backward()


def numbered_afresh_in_each_epoch(training):
    for number in 0, 1, 0, 1, 0:
        marey.step(number)
        training.backward()


def record_loop(loop, folder, options):
    training = Training()
    with marey.record(folder, **options):
        loop(training)


@pytest.mark.parametrize(
    ("loop", "forward_passes"),
    [
        (accumulating, {0: 3, 1: 3, 2: 3, 3: 3}),
        (two_optimizers, {0: 1, 1: 1, 2: 1, 3: 1}),
        (second_optimizer_sits_out, {0: 1, 1: 1, 2: 1, 3: 2, 4: 1, 5: 1, 6: 1}),
        (nested_optimizers, {0: 1, 1: 1, 2: 1, 3: 1}),
        (replaced_optimizers, {0: 1, 1: 1, 2: 1, 3: 1}),
        (skipped_by_a_scaler, {0: 1, 1: 1, 2: 1, 3: 1}),
        (after_a_failed_step, {0: 1, 1: 1, 2: 1}),
        (by_hand, {0: 1, 1: 1, 2: 1}),
        (by_hand_and_by_optimizer, {0: 1, 1: 1, 2: 1}),
        (numbered, {500: 2, 501: 2, 510: 2}),
        (numbered_in_each_microbatch, {0: 2, 1: 2, 2: 2}),
        (numbered_afresh_in_each_epoch, {0: 1, 1: 1, 2: 1, 3: 1}),
    ],
)
def test_a_step_is_an_iteration(tmp_path, loop, forward_passes):
    outcome = run(record_loop, loop, tmp_path, {})
    steps, passes = column("step", rows(tmp_path, "steps")), column("step", rows(tmp_path, "spans", name="aten::relu"))
    assert [(step, passes.count(step)) for step in steps] == list(forward_passes.items())
    assert len(outcome.said) == (loop is numbered_afresh_in_each_epoch)


def long_run(training):
    for _ in range(120):
        with marey.span("iteration"):
            training.steps(1)


@pytest.mark.parametrize(
    ("options", "recorded", "full"),
    [
        ({}, range(120), [*range(64), 111]),
        ({"detail": "full"}, range(120), list(range(120))),
        ({"detail": "off"}, [], []),
        ({"detail": "light"}, range(120), [10, 111]),
        ({"detail": "light", "full_every": 50}, range(120), [10, 60, 110]),
        ({"detail": "light", "full_every": 0}, range(120), []),
        ({"steps": "5:8"}, range(5, 8), [5, 6, 7]),
        ({"steps": range(5, 20), "detail": "light"}, range(5, 20), [15]),
        ({"steps": (0, 120), "full_budget": 1}, range(120), list(range(120))),
    ],
)
def test_the_options_choose_the_steps_and_which_have_operators(tmp_path, options, recorded, full):
    assert run(record_loop, long_run, tmp_path, options).said == []
    assert column("step", rows(tmp_path, "steps")) == list(recorded)
    assert column("step", rows(tmp_path, "spans", name="iteration")) == list(recorded)
    assert column("step", rows(tmp_path, "steps", detail="full")) == full
    assert column("step", rows(tmp_path, "spans", name="aten::relu")) == full


def test_steps_that_the_job_never_reached_give_a_warning(tmp_path):
    [warning] = run(record_loop, accumulating, tmp_path, {"steps": "10:20"}).said
    assert "before the steps that were asked for" in warning


def slow_run(training):
    for _ in range(60):
        training.steps(1)
        time.sleep(0.05)


def test_full_drops_to_light_past_its_budget_and_says_so(tmp_path):
    [warning] = run(record_loop, slow_run, tmp_path, {"full_budget": 20_000, "full_every": 0}).said
    assert "budget" in warning
    details = column("detail", rows(tmp_path, "steps"))
    assert (len(details), details[0], details[-1], details) == (60, "full", "light", sorted(details))
    assert "budget" in str(marey.open(tmp_path).warnings)


def record_twice(folder):
    training = Training()
    for _ in range(2):
        with marey.record(folder):
            training.steps(2)
        training.steps(5)


def test_recording_again_adds_steps_and_running_again_adds_an_attempt(tmp_path):
    run(record_twice, tmp_path)
    assert column("step", rows(tmp_path, "spans", name="aten::relu")) == [0, 1, 2, 3]
    assert marey.open(tmp_path).warnings == []
    run(record_loop, by_hand, tmp_path, {})
    assert (marey.open(tmp_path, attempt=0).steps.num_rows, marey.open(tmp_path).steps.num_rows) == (4, 3)
    assert marey.check(tmp_path)["valid"]


class SlowData(torch.utils.data.Dataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        time.sleep(0.02)
        return torch.ones(4).tanh()


def stall(training):
    @marey.span("save", kind="checkpoint")
    def save():
        time.sleep(0.02)

    for workers in 0, 1:
        context = "fork" if workers else None
        for _ in torch.utils.data.DataLoader(SlowData(), num_workers=workers, multiprocessing_context=context):
            gc.collect()
            save()
            training.steps(1)


@pytest.mark.parametrize("detail", ["full", "light"])
def test_loading_collection_and_annotations_are_in_every_step(tmp_path, detail):
    assert run(record_loop, stall, tmp_path, {"detail": detail}).said == []
    for step in rows(tmp_path, "steps"):
        spans = rows(tmp_path, "spans", step=step["step"])
        assert {"data_loading", "gc", "checkpoint"} <= set(column("kind", spans))
        assert "gc generation 2" in column("name", spans)
        assert 0 < step["cpu_ns"] < step["duration_ns"] - 15e6
    assert rows(tmp_path, "spans", kind="data_loading")[0]["duration_ns"] >= 20e6
    assert column("step", rows(tmp_path, "spans", name="aten::tanh")) == ([0, 1, 2] if detail == "full" else [])


def named_modules(training):
    model = nn.Sequential()
    model.add_module("body", training.model)
    model(training.inputs).sum().backward()


def test_operators_have_shapes_and_modules_forward_and_backward(tmp_path):
    run(record_loop, named_modules, tmp_path, {})
    forward, backward = (rows(tmp_path, "spans", name=name) for name in ("aten::addmm", "aten::mm"))
    assert column("module", forward) == ["Sequential.body.0", "Sequential.body.2"]
    assert column("shapes", forward) == ["[[8],[2,4],[4,8]]", "[[4],[2,8],[8,4]]"]
    assert column("module", backward) == ["Sequential.body.2", "Sequential.body.2", "Sequential.body.0"]


@pytest.mark.parametrize(
    "options",
    [{"detail": "all"}, {"steps": "5:5"}, {"steps": 3}, {"batch_size": 0}, {"full_every": -1}, {"folder": None}],
)
def test_a_bad_argument_is_refused_before_the_job_starts(tmp_path, options):
    with pytest.raises(marey.Error, match=r"must be|give A:B"):
        marey.record(**{"folder": tmp_path, **options})
