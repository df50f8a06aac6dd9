"""Queries. The manual's own are run by test_docs.py."""

import json
import sys

import pytest
from clusters import Cluster
from commands import in_process

import marey


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sql") / "it's a run"
    Cluster(4, 12, slow=2).write(folder)
    return folder


def test_the_analysed_tables_agree_with_the_commands(folder):
    trace = marey.open(folder)
    [finding] = trace.stragglers().to_dict()["findings"]
    found = trace.sql("select ranks, gain_ns from FINDINGS where topic = 'straggler'").to_pylist()
    assert found == [{"ranks": [2], "gain_ns": finding["gain_ns"]}]
    [path] = trace.critical_path(step=5).to_dict()["steps"]
    assert trace.sql("select sum(duration_ns) from critical_path where step = 5")[0][0].as_py() == path["duration_ns"]
    last = trace.sql("select mode(last_rank) from aligned_collectives join collectives using (rank, step)")
    assert last[0][0].as_py() == 2


def test_a_running_job_and_an_import_can_be_queried(folder, tmp_path):
    marey.open(folder).export(tmp_path / "a.json")
    count = "select count(*) from kernels"
    assert marey.open(tmp_path / "a.json").sql(count)[0][0].as_py() == marey.open(folder).kernels.num_rows
    with marey.record(tmp_path / "live") as recording:
        for _ in range(3):
            marey.step()
        recording.stragglers()
        with pytest.warns(UserWarning, match="still"):
            assert marey.open(tmp_path / "live").sql("select max(step) from steps")[0][0].as_py() == 2


def test_the_command_prints_plain_json_and_keeps_text_text(folder, capsys):
    query = "select sum(step) as total, 'inf'::double as far, chr(27) || '[red]x' as name from steps where rank = 0"
    in_process("sql", folder, query, "--json")
    assert json.loads(capsys.readouterr().out) == {
        "rows": [{"total": 66, "far": None, "name": "\x1b[red]x"}],
        "warnings": [],
    }
    in_process("sql", folder, query)
    printed = capsys.readouterr().out
    assert ("\x1b" in printed, "[red]x" in printed, " 66 " in printed) == (False, True, True)
    in_process("sql", folder, "select start_ns from kernels")
    assert capsys.readouterr().out.endswith("more rows; --json gives all\n")


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("select * from kernel", "The tables are steps, spans, kernels"),
        ("select nothing from steps", "nothing"),
        ("selct 1", "syntax error"),
        ("select name::int from kernels", "Conversion Error"),
        (" ", "give one such as"),
    ],
)
def test_a_bad_query_gets_one_message(folder, query, message):
    with pytest.raises(marey.Error, match=message):
        marey.open(folder).sql(query)


def test_without_duckdb_the_message_says_how_to_get_it(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "duckdb", None)
    with pytest.raises(marey.Error, match=r"pip install 'marey\[sql\]'"):
        marey.open(folder).sql("select 1")
