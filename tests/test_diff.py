"""`marey diff`, on real profiles and on runs with given step times."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from clusters import Cluster

import marey

JOBS = Path(__file__).resolve().parents[2] / "shared/data/kineto/jobs"


def command(*words):
    return subprocess.run([sys.executable, "-m", "marey", "diff", *map(str, words)], capture_output=True, text=True)


@pytest.fixture(scope="module")
def slowing(tmp_path_factory):
    """Ten steps of 10 ms, then ten of 12 ms with the same operator of 10 ms."""
    events, now = [], 1_000_000
    for step, length in enumerate([10_000] * 10 + [12_000] * 10):
        event = {"ph": "X", "pid": 1, "tid": 1, "ts": now}
        events.append(event | {"cat": "user_annotation", "name": f"ProfilerStep#{step}", "dur": length})
        events.append(event | {"cat": "cpu_op", "name": "aten::mm", "dur": 10_000})
        now += length
    path = tmp_path_factory.mktemp("diff") / "profile.json"
    path.write_text(json.dumps({"schemaVersion": 1, "traceEvents": events}))
    return path


@pytest.mark.parametrize(
    ("after", "threshold", "code", "gate"),
    [("10:", 5, 1, "failed"), ("10:", 25, 0, "passed"), ("18:", 25, 2, "inconclusive")],
)
def test_the_exit_code_is_the_gates_and_python_agrees(slowing, after, threshold, code, gate):
    done = command(slowing, slowing, "--steps", ":10", "--after-steps", after, "--fail-over", threshold, "--json")
    result = marey.diff(slowing, marey.open(slowing), steps=":10", after_steps=after, fail_over=threshold)
    assert (done.returncode, result.to_dict()["gate"], result.passed) == (code, gate, code == 0)
    assert json.loads(done.stdout) == result.to_dict()
    assert ("each run needs 5" in done.stderr) == (code == 2)


def test_without_a_gate_a_slowdown_is_only_reported(slowing):
    done = command(slowing, slowing, "--before-steps", ":10", "--after-steps", "10:")
    assert (done.returncode, done.stdout[:56]) == (0, "Slower. The median step went from 10 to 12 ms, +20.0% (9")
    result = marey.diff(slowing, slowing, before_steps=":10", after_steps="10:")
    assert [bars.y[:2] for bars in result.plot().data] == [(10, 10), (12, 12)]
    with pytest.raises(marey.Error, match="no gate"):
        _ = result.passed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fail_over": float("nan")}, "at least 0"),
        ({"fail_over": "5%"}, "must be a percentage"),
        ({"also_after": "runs/b"}, "must be a list"),
        ({"after_steps": "50:60"}, "the run after: the trace has none of the steps"),
    ],
)
def test_a_mistake_is_named(slowing, options, message):
    with pytest.raises(marey.Error, match=message):
        marey.diff(slowing, slowing, **options)


def test_every_block_of_a_long_run_is_compared(tmp_path):
    """Loading takes a fifth of a step longer from step 200 on, and the run is too long for one block."""
    Cluster(8, 13_000, layers=1, kernels=2, is_light=True, slower_from=200).write(tmp_path)
    result = marey.diff(tmp_path, tmp_path, before_steps=":100", fail_over=5).to_dict()
    assert (result["after_steps"], result["gate"]) == (12_999, "failed")
    assert result["mean_change_percent"] == pytest.approx(20, abs=1)
    loading = next(kind for kind in result["kinds"] if kind["name"] == "data_loading")
    assert loading["change_ns"] == pytest.approx(result["before_step_ns"] / 5, rel=0.05)


def test_further_runs_are_counted(slowing):
    done = command(slowing, slowing, "--also-before", slowing, "--also-before", slowing, "--json")
    assert json.loads(done.stdout) == marey.diff(slowing, slowing, also_before=[slowing] * 2).to_dict()
    assert [json.loads(done.stdout)[key] for key in ("before_runs", "after_runs", "before_steps")] == [3, 1, 57]


def test_each_side_takes_its_own_attempt(tmp_path):
    for steps in 3, 4:
        job = f"import marey\nwith marey.record({str(tmp_path)!r}):\n    for _ in range({steps}): marey.step()"
        subprocess.run([sys.executable, "-c", job], check=True)
    done = command(tmp_path, tmp_path, "--steps", "3:", "--before-attempt", 1, "--after-attempt", 0)
    assert done.returncode == 2
    assert "the run after: the trace has none of the steps asked for; its steps are from 0 to 2" in done.stderr


@pytest.mark.skipif(not JOBS.exists(), reason="the public traces are not beside this checkout")
def test_loader_workers_show_as_data_loading():
    result = marey.diff(JOBS / "resnet50-workers-0", JOBS / "resnet50-workers-4")
    first = result.to_dict()["kinds"][0]
    assert (first["name"], first["significant"], first["change_ns"] < 0) == ("data_loading", True, True)
    assert "largest change is in data loading" in " ".join(str(result).split())
