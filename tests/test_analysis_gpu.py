"""The diagnosis of real GPU traces: one of marey's own, and the shared ones where they are present."""

import gzip
import itertools
import json
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet
import pytest

import marey

ROOT = Path(__file__).parents[1]
RECORDED, DATA = ROOT / "trace-format/tests/fixtures/version-1-gpu", ROOT.parent / "shared/data"
needs_data = pytest.mark.skipif(not DATA.exists(), reason="the shared traces are not beside this checkout")
ANSWERS = json.loads((DATA / "answers.json").read_text()) if DATA.exists() else {"totals": {}, "stragglers": {}}


def run(*arguments):
    return subprocess.run([sys.executable, "-m", "marey", *map(str, arguments)], capture_output=True, text=True)


def tiled_path(trace):
    path = trace.critical_path().to_dict()
    for step in path["steps"]:
        segments = step["segments"]
        assert all(a["end_ns"] == b["start_ns"] for a, b in itertools.pairwise(segments))
        assert segments[-1]["end_ns"] - segments[0]["start_ns"] == step["duration_ns"]
    return path


def test_a_recording_from_a_gpu_has_its_collectives_matched():
    trace = marey.open(RECORDED)
    assert {"transfer", "launch"} <= {kind["kind"] for kind in tiled_path(trace)["kinds"]}
    result = trace.stragglers().to_dict()
    assert not any("matched" in warning for warning in result["warnings"])
    assert sum(rank["wait_ns"] for rank in result["ranks"]) > 0
    assert {kind["group_size"] for kind in result["collectives"]} == {2}


def test_what_if_takes_its_changes_from_the_command_line():
    asked = run("what-if", RECORDED, "--scale", "nccl*=0.5", "--remove", "gc", "--transfer-speed", "2", "--json")
    result = json.loads(asked.stdout)
    assert result == marey.open(RECORDED).what_if(scale={"nccl*": 0.5}, remove="gc", transfer_speed=2).to_dict()
    assert result["predicted_step_ns"] < result["measured_step_ns"]
    for option, value, reason in (
        ("--scale", "nccl*", "no pattern with a factor"),
        ("--scale", "nccl*=-1", "must be a number from 0"),
        ("--scale", "nothing*=2", "is named like nothing*"),
        ("--remove", "compute", "cannot be removed"),
        ("--transfer-speed", "nan", "must be a number"),
    ):
        refusal = run("what-if", RECORDED, option, value)
        assert (refusal.returncode, reason in refusal.stderr) == (2, True), refusal.stderr


def test_results_are_exported_as_tables(tmp_path):
    trace = marey.open(RECORDED)
    assert run("export", RECORDED, "-o", tmp_path / "waits.parquet", "--table", "collectives").returncode == 0
    waits = pyarrow.parquet.read_table(tmp_path / "waits.parquet").to_pylist()
    assert len(waits) == sum(step is not None for step in trace.collectives["step"].to_pylist())
    assert all(row["wait_ns"] + row["transfer_ns"] == row["duration_ns"] for row in waits)
    assert all(row["wait_ns"] == 0 for row in waits if row["rank"] == row["last_rank"])
    trace.export(tmp_path / "path.parquet", table="critical-path")
    lengths = pyarrow.parquet.read_table(tmp_path / "path.parquet")["duration_ns"].to_pylist()
    assert sum(lengths) == sum(step["duration_ns"] for step in tiled_path(trace)["steps"])
    with pytest.raises(marey.Error, match="needs a table"):
        trace.export(tmp_path / "other.parquet")


@needs_data
@pytest.mark.parametrize("name", ANSWERS["totals"])
def test_every_real_profile_has_a_path_and_an_analysis(name):
    trace = marey.open(DATA / name)
    assert tiled_path(trace)["steps"]
    assert trace.analyze().to_dict()["measured_step_ns"] > 0


@needs_data
@pytest.mark.parametrize("name", ANSWERS["stragglers"])
def test_the_late_ranks_are_blamed_though_a_clock_is_off(name, tmp_path):
    for file in (DATA / "kineto/jobs" / name).iterdir():
        text = gzip.decompress(file.read_bytes())
        shift = b'{"baseTimeNanoseconds": 20000000,' if file.name.endswith("1.json.gz") else b"{"
        (tmp_path / file.stem).write_bytes(text.replace(b"{", shift, 1))
    ranks, culprits = marey.open(tmp_path).stragglers().to_dict()["ranks"], ANSWERS["stragglers"][name]["culprits"]
    assert abs(ranks[1]["clock_offset_ns"] - 20_000_000) < 100_000
    ranks.sort(key=lambda rank: -rank["blame_ns"])
    assert sorted(rank["rank"] for rank in ranks[: len(culprits)]) == culprits


@needs_data
@pytest.mark.parametrize(
    ("job", "cause", "slowdown"),
    [("AR", "slow_device", 1.9730), ("ST", "stage_imbalance", 1.1787), ("SE", "more_work", 1.5374)],
)
def test_pipeline_jobs_get_their_published_cause_and_slowdown(job, cause, slowdown):
    result = marey.open(DATA / f"pipeline-jobs/trace-{job}.parquet").stragglers().to_dict()
    assert result["findings"][0]["cause"] == cause
    assert result["slowdown"] == pytest.approx(slowdown, rel=0.01)
