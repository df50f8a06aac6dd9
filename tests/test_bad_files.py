"""Archives, odd names, absurd numbers and changed bytes get a clear answer."""

import gzip
import json
import os
import shutil
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from commands import in_process

import marey

FIXTURES = Path(__file__).parents[1] / "trace-format/tests/fixtures"
EVENT = {"ph": "X", "cat": "cpu_op", "name": "aten::mm", "pid": 1, "tid": 1, "ts": 10, "dur": 5}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("logs").mkdir()


def write_profile(path, events=(EVENT,), **distributed):
    Path(path).write_text(json.dumps({"distributedInfo": distributed, "traceEvents": list(events)}))
    return path


@pytest.mark.parametrize("kind", ["tar", "gztar", "bztar", "xztar", "zip"])
def test_an_archive_is_to_be_unpacked(kind):
    write_profile("logs/rank0.json")
    archive = shutil.make_archive("download/run", kind, ".", "logs")
    for source in archive, "download":
        with pytest.raises(marey.Error, match="archive; unpack it with"):
            marey.open(source)
    assert "unpack it" in marey.open(["logs", archive]).warnings[0]


def test_a_checkpoint_beside_a_trace_needs_no_mention():
    write_profile("logs/rank0.json")
    os.rename(shutil.make_archive("model", "zip", ".", "logs"), "logs/model.pt")
    assert marey.open("logs").warnings == []


def test_a_file_that_was_compressed_twice_is_named():
    Path("a.json.gz").write_bytes(gzip.compress(gzip.compress(json.dumps([EVENT]).encode())))
    with pytest.raises(marey.Error, match="compressed twice"):
        marey.open("a.json.gz")


def test_check_takes_every_source(capsys):
    files = [write_profile(f"logs/{rank}.json", rank=rank) for rank in range(2)]
    for sources in ["logs"], ["logs/*.json"], files:
        in_process("check", *sources, "--repair", "--json")
        report = json.loads(capsys.readouterr().out)
        assert (report["valid"], report["processes"], report["repaired"]) == (True, 2, [])


NAMES = [
    b"\xff\xfe",
    "rankİ3 é",
    "rank" + "9" * 40,
    "worker-\N{ARABIC-INDIC DIGIT THREE}",
    "a\nb",
    "[a",
    "%41?",
    "x" * 240,
]


@pytest.mark.parametrize("name", [os.fsdecode(name) for name in NAMES], ids=range(len(NAMES)))
def test_any_name_will_do_for_a_source_or_an_output(name):
    os.mkdir(name)
    write_profile(f"{name}/{name}.json")
    write_profile(f"{name}/other.json", [EVENT | {"pid": 2}])
    marey.open(name).save(f"{name}.run")
    trace = marey.open(f"{name}.run")
    assert len(trace.summary().to_dict()["ranks"]) == 2
    trace.export(f"{name}.json")
    with pytest.raises(marey.Error, match="would be lost"):
        trace.export(f"{name}/{name}.json")
    assert marey.check(f"{name}.json")["valid"]


@pytest.mark.parametrize("field", ["rank", "world_size"])
def test_a_number_of_ranks_past_the_limit_is_refused_or_left_out(field):
    reason = f"its {field.replace('_', ' ')} 2147483647 is past the limit"
    with pytest.raises(marey.Error, match=f"a.json cannot be imported: {reason}"):
        marey.open(write_profile("a.json", **{field: 2**31 - 1}))
    description = sorted(Path(shutil.copytree(FIXTURES / "version-1-gpu", "run")).glob("processes/*"))[1]
    description.write_text(json.dumps(json.loads(description.read_text()) | {field: 2**31 - 1}))
    trace = marey.open("run")
    assert [rank["rank"] for rank in trace.summary().to_dict()["ranks"]] == [0]
    assert reason in trace.warnings[0]


def test_a_few_bytes_cannot_ask_for_millions_of_group_members():
    groups = [{"pg_name": str(name), "pg_size": 2**20, "ranks": []} for name in range(5000)]
    with pytest.raises(marey.Error, match=r"groups have over \d+ members"):
        marey.open(write_profile("a.json", rank=0, world_size=2**20, pg_config=groups))


def test_a_tiny_part_cannot_hold_millions_of_rows():
    part = sorted(Path(shutil.copytree(FIXTURES / "version-1-gpu", "run")).glob("kernels/*"))[0]
    name = pyarrow.DictionaryArray.from_arrays(pyarrow.repeat(pyarrow.scalar(0, "int8"), 5_000_000), ["kernel"])
    pyarrow.parquet.write_table(pyarrow.table({"name": name, "kind": name}), part)
    assert "rows, the limit for its size" in marey.check("run")["problems"][0]


def test_pyarrow_verifies_the_checksums_of_pages():
    events = [EVENT | {"ts": 10 * at, "name": f"op{at % 100}"} for at in range(1, 50_000)]
    marey.open(write_profile("a.json", events)).save("run")
    for part in Path("run").glob("*/*.parquet"):
        pyarrow.parquet.read_table(part, page_checksum_verification=True)
    part = next(Path("run/spans").iterdir())
    assert pyarrow.parquet.read_table(part)["name"].to_pylist() == [event["name"] for event in events]

    spoil_last_byte(part, "start_ns")
    with pytest.raises(OSError, match="CRC"):
        pyarrow.parquet.read_table(part, page_checksum_verification=True)
    assert "do not match their checksum" in marey.check("run")["problems"][0]


def test_a_part_that_another_tool_rewrote_opens_and_its_checksums_count():
    marey.open(write_profile("a.json")).save("run")
    part = next(Path("run/spans").iterdir())
    pyarrow.parquet.write_table(pyarrow.parquet.read_table(part), part, write_page_checksum=True)
    assert marey.check("run")["valid"]
    spoil_last_byte(part, "start_ns")
    assert "CRC" in marey.check("run")["problems"][0]


def spoil_last_byte(part, column):
    footer = pyarrow.parquet.read_metadata(part)
    chunk = footer.row_group(0).column(footer.schema.names.index(column))
    content = bytearray(part.read_bytes())
    content[(chunk.dictionary_page_offset or chunk.data_page_offset) + chunk.total_compressed_size - 1] ^= 1
    part.write_bytes(content)
