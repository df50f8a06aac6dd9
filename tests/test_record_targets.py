"""`--step-on`, `--span`, and recording that a variable turns on."""

import asyncio
import os
import subprocess
import sys

import pytest
from commands import command
from forked import Training, column, processes, rows, run

import marey

LIBRARY = """
class Reader:
    def __next__(self): return 1
    @staticmethod
    def score(): return 2
@__import__("functools").cache
def cached(): return 3
def batches():
    received = yield 1
    yield received
    return "end"
"""
SCRIPT = """
import sys
from library import Reader, batches

def serve(depth=1):
    assert (next(Reader()), Reader().score()) == (1, 2)
    return serve(0) if depth else "served"

if __name__ == "__main__":
    for _ in range(3):
        assert serve() == "served"
        source = batches()
        assert (next(source), source.send(7), list(source)) == (1, 7, [])
    assert sys.gettrace() is None
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "library.py").write_text(LIBRARY)
    (tmp_path / "server.py").write_text(SCRIPT)
    return tmp_path / "server.py"


@pytest.mark.parametrize("target", ["__main__:serve", "server:serve"])
def test_a_loop_with_no_optimizer_and_no_loader_gets_steps_and_spans(tmp_path, script, target):
    spans = ["data_loading=library:Reader.__next__", "evaluation=library:Reader.score", "data_loading=library:batches"]
    options = [f"--step-on={target}", "--first-step=100", *(f"--span={span}" for span in spans)]
    done = command("record", "-o", tmp_path / "trace", *options, "--", sys.executable, script)
    assert (done.returncode, done.stderr) == (0, "")
    steps = rows(tmp_path / "trace", "steps")
    assert column("step", steps) == [100, 101, 102]
    assert all(row["data_loading_ns"] and row["evaluation_ns"] for row in steps)
    assert column("step", rows(tmp_path / "trace", "spans", name="library:batches"))[:6] == [101] * 3 + [102] * 3


def test_a_variable_turns_recording_on_where_nobody_owns_the_command(tmp_path, script):
    env = {"MAREY_RECORD": str(tmp_path / "trace"), "MAREY_STEP_ON": "__main__:serve", "MAREY_BATCH_SIZE": "8"}
    done = subprocess.run([sys.executable, script], env=os.environ | env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert column("detail", rows(tmp_path / "trace", "steps")) == ["full"] * 3
    assert column("batch_size", processes(tmp_path / "trace")) == [8]

    env |= {"MAREY_MAX_SIZE": "lots"}
    done = subprocess.run([sys.executable, script], env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0
    assert done.stderr.count("'lots' is not a size") == 1


def test_a_target_that_is_never_reached_is_named(tmp_path, script):
    options = ["--step-on=__main__:serve", "--span=checkpoint=library:save", "--span=evaluation=__main__:validate"]
    done = command("record", "-o", tmp_path / "trace", *options, "--", sys.executable, script)
    assert done.returncode == 0, done.stderr
    assert "library:save cannot be followed" in done.stderr
    assert any("__main__:validate was never reached" in line for line in marey.open(tmp_path / "trace").warnings)


def test_a_step_that_is_never_reached_is_named(tmp_path, script):
    done = command("record", "-o", tmp_path / "trace", "--step-on=library:cached", "--", sys.executable, script)
    assert done.returncode == 0, done.stderr
    assert "not a plain function" in done.stderr
    assert "library:cached was never reached" in done.stderr


async def respond():
    await asyncio.sleep(0.001)


def overlapping(folder):
    async def serve():
        await asyncio.gather(*(respond() for _ in range(4)))

    with marey.record(folder, step_on=f"{__name__}:respond"):
        asyncio.run(serve())


def test_overlapping_tasks_each_end_a_step(tmp_path):
    assert run(overlapping, tmp_path).said == []
    assert column("step", rows(tmp_path, "steps")) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--span=loading=a:b", "no kind of span"),
        ("--span=a:b", "no kind with a target"),
        ("--step-on=", "names nothing"),
        ("--max-size=1kB", "4MB or more"),
        ("--first-step=5 --steps=0:5", "none before 5"),
        ("--first-step=-1", "at least 0"),
        ("--spool=/dev/null/spool", "another folder with --spool"),
    ],
)
def test_a_bad_option_is_refused_before_the_job_starts(tmp_path, option, message):
    done = command("record", "-o", tmp_path, *option.split(), "--", "echo", "started")
    assert (done.returncode, done.stdout, message in done.stderr) == (2, "", True), done.stderr


def annotated(folder):
    import torch
    from torch.profiler import record_function

    training, enter = Training(), record_function.__enter__
    with marey.record(folder, step_on="round", span={"data_loading": ["fetch", "forked:Training.backward"]}):
        for _ in range(3):
            with record_function("round"):
                with marey.span("fetch"):
                    torch.ones(3)
                training.steps(2)
    return record_function.__enter__ is enter and not hasattr(Training.backward, "__wrapped__")


def test_an_annotation_ends_steps_in_place_of_the_optimizer(tmp_path):
    outcome = run(annotated, tmp_path)
    assert (outcome.value, outcome.said) == (True, [])
    assert column("step", rows(tmp_path, "spans", name="Optimizer.step#SGD.step")) == [0, 0, 1, 1, 2, 2]
    assert (
        column("name", rows(tmp_path, "spans", kind="data_loading", step=1))
        == ["fetch"] + ["forked:Training.backward"] * 2
    )


def lacking(folder, steps):
    training = Training()
    with marey.record(folder):
        training.backward()
        training.steps(steps)


@pytest.mark.parametrize(("steps", "remedy"), [(0, "--step-on"), (3, "--span data_loading=")])
def test_no_steps_or_no_loader_gives_the_remedy(tmp_path, steps, remedy):
    run(lacking, tmp_path, steps)
    assert sum(remedy in warning for warning in marey.open(tmp_path).analyze().warnings) == 1
