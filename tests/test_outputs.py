"""Every output spares the inputs, keeps the permissions of what it replaces, and appears whole or not at all."""

import io
import json
import os
import shutil
import stat
import subprocess
import sys
import threading
from pathlib import Path

import pyarrow.parquet
import pytest
from commands import in_process

import marey

RECORDED = Path(__file__).parents[1] / "trace-format/tests/fixtures/version-1-gpu"
PROFILE = '{"traceEvents": [{"ph": "X", "cat": "cpu_op", "name": "aten::mm", "pid": 1, "tid": 1, "ts": 10, "dur": 5}]}'
SPEEDS = "job,partner,speed\na,b,0.5\nb,a,0.6\n"
# Each takes the source next, and then the output.
WRITERS = {
    "out.html": ["report"],
    "out.json": ["export"],
    "out.pftrace": ["export"],
    "out.parquet": ["export", "--table", "critical-path"],
}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("logs").mkdir()
    Path("logs/rank0.json").write_text(PROFILE)
    Path("speeds.csv").write_text(SPEEDS)
    umask = os.umask(0o022)
    yield
    os.umask(umask)


def contents():
    return {path: path.read_bytes() if path.is_file() else None for path in Path().rglob("*")}


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def assert_refused(reason, *words):
    before = contents()
    with pytest.raises(marey.Error, match=reason):
        in_process(*words)
    assert contents() == before


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize("source", ["logs/rank0.json", "logs", "logs/*.json"])
def test_no_link_leads_an_output_onto_its_source(name, link, source):
    link("logs/rank0.json", name)
    assert_refused("would be lost", *WRITERS[name], source, "-o", name)


@pytest.mark.parametrize("name", WRITERS)
def test_a_source_with_the_name_of_an_output_is_spared(name):
    source = Path("logs/rank0.json").rename(f"logs/{name}")
    assert_refused("would be lost", *WRITERS[name], source, "-o", f"./logs/../logs/{name}")
    assert_refused("would be lost", *WRITERS[name], "logs", "-o", source.absolute())


def test_an_export_is_spared_when_it_is_the_source_and_replaced_when_it_is_not():
    for _ in range(2):
        in_process("export", "logs", "-o", "logs/job.json")
    Path("logs/rank0.json").unlink()
    assert_refused("would be lost", "export", "logs", "-o", "logs/job.json")


def test_a_plot_spares_its_tables():
    os.symlink("speeds.csv", "plot.html")
    assert_refused("would be lost", "colocate", "speeds.csv", "--plot", "plot.html")
    Path("other.csv").write_text(SPEEDS)
    assert_refused("would be lost", "colocate", "other.csv", "--jobs", "speeds.csv", "--plot", "plot.html")


def test_python_spares_a_source_after_a_change_of_folder():
    marey.open("logs").export("job.json")
    os.link("job.json", "logs/page.html")
    report = marey.open("job.json").report()
    os.chdir("logs")
    with pytest.raises(marey.Error, match="one of the inputs"):
        report.save("page.html")


def test_outputs_may_lie_beside_a_traces_tables_but_not_in_them():
    shutil.copytree(RECORDED, "run")
    table = WRITERS["out.parquet"]
    for _ in range(2):
        in_process(*table, "run", "-o", "run/results/path.parquet")
    assert_refused("part of a trace", *table, "run", "-o", "run/spans/new.parquet")
    assert_refused("part of a trace", "export", "run", "-o", "run/capture.json")
    assert_refused("part of a trace", "import", "logs", "-o", "run/processes/more")
    part = next(Path("run/spans").iterdir())
    part.symlink_to(part.rename("stored.parquet").absolute())
    assert_refused("one of the inputs", *table, "run", "-o", "stored.parquet")


def test_a_replaced_file_keeps_its_mode_and_its_links():
    commands = {name: [*words, "logs", "-o"] for name, words in WRITERS.items()}
    commands["plot.html"] = ["colocate", "speeds.csv", "--plot"]
    for name, words in commands.items():
        in_process(*words, name)
        assert mode(name) == 0o644
        os.symlink(name, f"latest-{name}")
        for wanted in 0o600, 0o666:
            Path(name).write_text("old")
            os.chmod(name, wanted)
            in_process(*words, f"latest-{name}")
            assert (mode(name), os.path.islink(f"latest-{name}")) == (wanted, True)
            assert Path(name).read_bytes() != b"old"
    assert not list(Path().glob(".*"))


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_replaced_file_keeps_its_owner():
    Path("out.json").write_text("old")
    os.chown("out.json", 1234, 5678)
    in_process("export", "logs", "-o", "out.json")
    assert (os.stat("out.json").st_uid, os.stat("out.json").st_gid) == (1234, 5678)


@pytest.mark.parametrize("source", ["../logs", RECORDED])
def test_an_import_fills_the_folder_that_is_there(source):
    os.mkdir("private", 0o700)
    os.chdir("private")
    in_process("import", source, "-o", ".")
    assert mode(".") == 0o700
    assert os.path.samefile(".", "../private")
    assert marey.check(".")["valid"]
    assert not list(Path().glob(".*"))


def test_a_failed_import_leaves_an_empty_folder_empty():
    os.mkdir("empty")
    assert_refused("is not a trace", "import", "speeds.csv", "-o", "empty")


def test_a_copy_of_a_private_trace_is_private_even_inside_it():
    shutil.copytree(RECORDED, "run")
    os.chmod("run", 0o700)
    files = sorted(os.listdir("run"))
    marey.open("run").save("run/copy")
    assert (mode("run/copy"), sorted(os.listdir("run/copy"))) == (0o700, files)


def test_a_repair_keeps_modes():
    shutil.copytree(RECORDED.with_name("version-1"), "run")
    for file in Path("run").glob("*/*"):
        file.chmod(0o600)
    assert marey.check("run", repair=True)["repaired"]
    assert {mode(file) for file in Path("run").glob("*/*")} == {0o600}


def test_a_pipe_gets_the_bytes_and_stays_a_pipe():
    os.mkfifo("pipe")
    received = []
    reader = threading.Thread(target=lambda: received.append(Path("pipe").read_bytes()), daemon=True)
    reader.start()
    marey.open(RECORDED).export("pipe", table="collectives")
    reader.join()
    assert pyarrow.parquet.read_table(io.BytesIO(received[0]), page_checksum_verification=True).num_rows > 0
    assert Path("pipe").is_fifo()


def test_standard_output_gets_only_the_file_and_is_appended_to():
    Path("log").write_text("earlier\n")
    with open("log", "a") as log:
        words = [sys.executable, "-m", "marey", "export", "logs", "-o", "/dev/stdout"]
        done = subprocess.run(words, stdout=log, stderr=subprocess.PIPE, text=True)
    earlier, _, exported = Path("log").read_text().partition("\n")
    assert (earlier, "Exported 1 rank" in done.stderr) == ("earlier", True)
    assert json.loads(exported)["traceEvents"]


@pytest.mark.parametrize("url", ["hdfs://127.0.0.1/run", "file:/run", "simplecache::https://127.0.0.1/run"])
def test_a_url_of_no_bucket_is_refused_as_any_input_or_output(url):
    commands = [
        ["import", "logs", "-o", url],
        ["import", url, "-o", "out"],
        ["export", "logs", "-o", f"{url}.json"],
        ["export", "logs", "-o", f"{url}.parquet", "--table", "collectives"],
        ["report", "logs", "-o", f"{url}.html"],
        ["demo", "-o", url],
        ["diff", "logs", url],
        ["predict", f"{url}.csv"],
        ["layouts", url, "--world-size", "8"],
        ["elastic", url, "--global-batch", "8"],
        ["colocate", f"job={url}"],
        ["colocate", f"{url}/day=1"],
        ["colocate", "speeds.csv", "--jobs", f"{url}.csv"],
        ["colocate", "speeds.csv", "--plot", f"{url}.html"],
        ["predict", RECORDED, "--configs", f"{url}.csv"],
        ["predict", RECORDED, "--gpu-table", f"{url}.csv"],
        *([name, url] for name in ["analyze", "hang", "check", "place", "watch", "capture"]),
    ]
    for words in commands:
        assert_refused("is a URL", *words)
    trace = marey.open("logs")
    for call in marey.open, marey.check, marey.watch, marey.capture, trace.save, trace.export, trace.report:
        with pytest.raises(marey.Error, match="is a URL"):
            call(Path(f"{url}.html"))
