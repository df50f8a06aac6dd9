"""The commands and the Python API, on the demo's real recording."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pyarrow
import pytest
from traitlets.config import Config

import marey
from marey._analysis.results import Stragglers

pytestmark = pytest.mark.alone

VERBS = ["analyze", "stragglers", "critical-path", "what-if", "summary"]


def command(*words):
    return subprocess.run([sys.executable, "-m", "marey", *map(str, words)], capture_output=True, text=True)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo") / "trace"
    done = command("demo", "-o", folder)
    assert done.returncode == 0, done.stderr
    return folder, done.stdout


@pytest.fixture
def folder(demo):
    return demo[0]


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


def files_of_rank(folder, rank):
    [name] = [file.stem for file in folder.glob("processes/*.json") if json.loads(file.read_text())["rank"] == rank]
    return list(folder.glob(f"*/{name}*"))


def test_the_demo_names_its_planted_straggler(demo):
    folder, printed = demo
    first = marey.open(folder).stragglers().to_dict()["findings"][0]
    assert (first["ranks"], first["cause"]) == ([1], "data_loading")
    assert printed.startswith("Straggler: rank 1 spends")
    *diagnosis, last = printed.splitlines()
    assert max(map(len, diagnosis)) <= 80
    assert last.endswith(str(folder / "report.html"))
    assert (folder / "report.html").read_text().startswith("<!doctype html>")


def test_the_notebook_runs_on_the_demo(folder, tmp_path, monkeypatch):
    notebook = nbformat.read(Path(__file__).parents[1] / "examples/straggler.ipynb", as_version=4)
    monkeypatch.setenv("TRACE", str(folder))
    # Sockets in the folder, so that the kernel listens on no port.
    sockets = Config({"KernelManager": {"transport": "ipc", "ip": str(tmp_path / "kernel")}})
    nbclient.NotebookClient(notebook, config=sockets, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]
    shown = [output["text/html"] for output in outputs if "text/html" in output]
    assert any("Straggler: rank 1 spends" in html for html in shown)
    assert any(html.startswith('<iframe title="marey report"') for html in shown)
    assert any("application/vnd.plotly.v1+json" in output for output in outputs)
    assert (tmp_path / "report.html").exists()


@pytest.mark.parametrize("verb", VERBS)
def test_python_and_the_command_line_agree(folder, verb):
    result = getattr(marey.open(folder), verb.replace("-", "_"))(steps=range(5, 20))
    assert json.loads(command(verb, folder, "--steps", "5:20", "--json").stdout) == result.to_dict()
    assert command(verb, folder, "--steps", "5:20").stdout.rstrip() == str(result).split("\nwarning: ")[0]
    assert result.plot().data


def test_the_path_tiles_every_step_and_runs_through_the_slow_loader(folder):
    steps = marey.open(folder).critical_path().to_dict()["steps"]
    assert [step["step"] for step in steps] == list(range(30))
    edge = 0
    for step in steps:
        for segment in step["segments"]:
            assert segment["start_ns"] == edge
            edge = segment["end_ns"]
        assert edge - step["segments"][0]["start_ns"] == step["duration_ns"]
    loading = [s for step in steps for s in step["segments"] if (s["kind"], s["rank"]) == ("data_loading", 1)]
    assert sum(s["end_ns"] - s["start_ns"] for s in loading) / len(steps) > 35e6


def test_fixing_the_straggler_gains_more_than_fixing_its_victim(folder):
    victim, straggler = (json.loads(command("what-if", folder, "--fix-rank", rank, "--json").stdout) for rank in (0, 1))
    assert straggler["gain_ns"] > victim["gain_ns"]
    assert straggler["predicted_step_ns"] < straggler["measured_step_ns"]


def test_tables_are_arrow(folder):
    trace = marey.open(folder)
    assert isinstance(trace.steps, pyarrow.Table)
    assert trace.steps.num_rows == 60
    assert "aten::embedding" in trace.spans["name"].to_pylist()
    assert "all_reduce" in trace.collectives["op"].to_pylist()
    assert (trace.kernels.num_rows, trace.kernels.column_names[:2]) == (0, ["rank", "process"])


def test_a_missing_rank_gives_a_warning_and_an_analysis_of_the_rest(copy):
    for file in files_of_rank(copy, 0):
        file.unlink()
    done = command("analyze", copy, "--json")
    assert "rank 0 of 2 left no recording" in done.stderr
    result = json.loads(done.stdout)
    assert (result["verdict"], [rank["rank"] for rank in result["ranks"]]) == ("inconclusive", [1])


def test_damaged_rows_reach_every_result_and_prevent_a_verdict(copy):
    for file in files_of_rank(copy, 1):
        if file.parent.name == "spans":
            file.write_bytes(file.read_bytes()[:100])
    trace = marey.open(copy)
    for verb in VERBS:
        assert any("rank 1: rows are missing" in line for line in getattr(trace, verb.replace("-", "_"))().warnings)
    assert trace.stragglers().to_dict()["verdict"] == "inconclusive"
    with pytest.warns(UserWarning, match="rows are missing"):
        assert set(trace.spans["rank"].to_pylist()) == {0}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--ranks", "5"], "no rank 5"),
        (["--ranks", "1-0"], "no list of ranks"),
        (["--steps", "90:99"], "its steps are from 0 to 29"),
        (["--steps", "seven"], "give A:B"),
        (["--attempt", "3"], "no attempt 3"),
        (["--attempt", "-1"], "no attempt -1"),
        (["--fix-rank", "9"], "rank 9 has no steady step"),
    ],
)
def test_bad_usage_exits_with_one_message(folder, options, message):
    done = command("what-if", folder, *options)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert message in done.stderr


def test_a_folder_that_is_no_trace_is_named(tmp_path):
    with pytest.raises(marey.Error, match=f"{tmp_path} is not a trace: marey reads its own folders"):
        marey.open(tmp_path)


def test_text_from_a_trace_stays_text(copy):
    [described] = [file for file in files_of_rank(copy, 1) if file.suffix == ".json"]
    hostile = {"host": "<b>\x1b[2J", "warnings": ["<script>\x1b[2J"]}
    described.write_text(json.dumps(json.loads(described.read_text()) | hostile))
    page = marey.open(copy).summary()._repr_html_()
    assert ("&lt;b&gt;" in page, "&lt;script&gt;" in page, "<b>" in page, "<script>" in page) == (
        True,
        True,
        False,
        False,
    )
    done = command("summary", copy)
    assert "\x1b" not in done.stdout + done.stderr


def test_an_unreadable_history_gives_no_verdict():
    result = Stragglers(*marey._native.stragglers_of_excerpts([b"noise"], [3]))
    assert result.to_dict()["verdict"] == "inconclusive"
    assert "rank 3 did not send" in str(result)
    assert "damaged" in result.warnings[0]
