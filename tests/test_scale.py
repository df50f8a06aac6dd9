"""Long runs in blocks, reading only what is needed, and the Ray engine."""

import json
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet
import pytest
from clusters import Cluster
from commands import command, own_network

import marey


@pytest.mark.parametrize("shape", [{}, {"tensor": 4}, {"stages": 4}, {"tensor": 2, "stages": 2}])
def test_the_slow_gpu_is_named_under_each_parallelism(tmp_path, shape):
    Cluster(16, 8, slow=5, **shape).write(tmp_path)
    findings = marey.open(tmp_path).stragglers().to_dict()["findings"]
    assert [(finding["ranks"], finding["cause"]) for finding in findings] == [([5], "slow_device")]


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    Cluster(8, 30_000, layers=1, is_light=True, slow=3, slower_from=9000).write(folder)
    return folder


def test_a_long_run_is_diagnosed_in_blocks_with_the_figures_of_one(long_run):
    trace = marey.open(long_run)
    whole, part = trace.stragglers().to_dict(), trace.stragglers(steps="100:1100").to_dict()
    (finding,) = whole["findings"]
    assert (finding["ranks"], finding["persistence"], finding["from_step"]) == ([3], "persistent", None)
    assert finding["steps"] == list(range(1, 30_000))
    assert finding["gain_ns"] == pytest.approx(part["findings"][0]["gain_ns"], rel=0.02)
    assert [rank["blame_ns"] for rank in whole["ranks"]] == pytest.approx(
        [it["blame_ns"] for it in part["ranks"]], rel=0.02
    )
    assert [kind["count"] for kind in whole["collectives"]] == [29_999]
    assert trace.what_if(fix_rank=3).to_dict()["gain_ns"] == pytest.approx(finding["gain_ns"], rel=0.001)


def test_analyze_judges_every_block_of_a_long_run(long_run):
    analysis = marey.open(long_run).analyze().to_dict()
    assert [(change["step"], change["cause"]) for change in analysis["changes"]] == [(9000, "data_loading")]
    assert analysis["findings"][0]["steps"] == list(range(1, 30_000))


def test_a_straggler_that_has_gone_by_the_last_block_is_still_named_and_drawn(tmp_path):
    Cluster(8, 13_000, layers=1, is_light=True, slow=3, slow_until=6000).write(tmp_path)
    trace = marey.open(tmp_path)
    (finding,) = trace.analyze().to_dict()["findings"]
    assert (finding["ranks"], finding["steps"][-1]) == ([3], 5999)
    report = command("report", tmp_path, "-o", tmp_path / "report.html", "--json")
    assert any("The rest is of steps 0 to 6499" in line for line in json.loads(report.stdout)["left_out"])


def test_analyze_replays_only_the_edges_of_a_long_stretch_and_gives_the_figures_of_all(tmp_path):
    # Eight blocks, of which the first three have the straggler.
    Cluster(8, 100_000, layers=1, is_light=True, slow=3, slow_until=37_500).write(tmp_path)
    trace = marey.open(tmp_path)
    analysis = trace.analyze().to_dict()
    (finding,) = analysis["findings"]
    assert (finding["ranks"], finding["steps"][-1]) == ([3], 37_499)
    (while_slow,) = trace.stragglers(steps="100:1100").to_dict()["findings"]
    assert finding["gain_ns"] == pytest.approx(while_slow["gain_ns"] * 3 / 8, rel=0.02)
    assert any(line.startswith("49999 of 99999 steady steps were replayed") for line in analysis["warnings"])


def test_chosen_steps_and_ranks_read_no_other_row_groups(tmp_path):
    Cluster(4, 200, slow=1).write(tmp_path)
    for file in tmp_path.glob("kernels/*"):
        table = pyarrow.parquet.read_table(file)
        pyarrow.parquet.write_table(table, file, row_group_size=len(table) // 4, use_dictionary=False)
    asked = [("stragglers", {}), ("summary", {}), ("critical_path", {}), ("summary", {"ranks": [0]})]

    def results():
        return [getattr(marey.open(tmp_path), verb)(steps="160:180", **more).to_dict() for verb, more in asked]

    before = results()
    for file in tmp_path.glob("kernels/*"):
        content, end = (
            bytearray(file.read_bytes()),
            pyarrow.parquet.read_metadata(file).row_group(3).column(0).data_page_offset,
        )
        content[4:end] = bytes(end - 4)
        file.write_bytes(content)
    assert results() == before
    assert any("rows are missing" in warning for warning in marey.open(tmp_path).stragglers().warnings)
    (tmp_path / "spans/rank3-0.parquet").write_text("junk")
    assert marey.open(tmp_path).summary(steps="160:180", ranks=[0]).to_dict() == before[3]


def test_two_ray_nodes_give_the_same_results_though_workers_are_killed(tmp_path):
    Cluster(24, 6, tensor=2, stages=2, slow=5).write(tmp_path / "generated")
    for rank in range(24):
        marey.open(tmp_path / "generated").export(tmp_path / f"rank{rank}.json", ranks=rank)
    script = Path(__file__).parent / "jobs/on_ray.py"
    done = subprocess.run(
        [*own_network(), sys.executable, script, tmp_path], capture_output=True, text=True, timeout=280
    )
    assert done.returncode == 0, done.stderr
    outcome, local = json.loads((tmp_path / "outcome").read_text()), marey.open(tmp_path / "rank*.json")
    assert (outcome["killed"], outcome["nodes"]) == (["import", "reduction"], 2)
    assert outcome["stragglers"]["findings"][0]["ranks"] == [5]
    assert outcome["stragglers"] == outcome["by_address"] == local.stragglers().to_dict()
    assert outcome["analyze"] == local.analyze().to_dict()
    assert outcome["what_if"] == local.what_if(scale={"gemm": 0.5}).to_dict()
    assert marey.open(tmp_path / "imported").kernels == local.kernels
    assert "cannot see" in outcome["error"]


def test_a_local_ray_cluster_is_started_where_none_is_given(tmp_path):
    Cluster(4, 6, slow=1).write(tmp_path / "trace")
    done = command("stragglers", tmp_path / "trace", "--engine", "ray", "--json", before=own_network())
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == marey.open(tmp_path / "trace").stragglers().to_dict()


@pytest.mark.parametrize(("engine", "message"), [("spark", "there is no engine"), ("ray:127.0.0.1:9", "cannot join")])
def test_an_engine_that_is_not_there_is_refused(tmp_path, engine, message):
    Cluster(2, 2).write(tmp_path)
    done = command("stragglers", tmp_path, "--engine", engine, before=own_network())
    assert (done.returncode, message in done.stderr, done.stderr.count("\n")) == (2, True, 1), done.stderr
