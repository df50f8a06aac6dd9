"""The recorder touches none of the job's descriptors, and puts none of the machine's paths into a trace."""

import ctypes
import faulthandler
import json
import os
import resource
import signal
import subprocess
import sys
import threading
import time

import pyarrow.parquet as pq
import pytest
from commands import command
from forked import Job, Training, column, processes, rows, run, wait_until

import marey

LAST_DESCRIPTOR = 60

# It needs no torch. Each way of taking the recorder's descriptors is followed by steps, a stall and the end.
TAKES_DESCRIPTORS = f"""
import glob, json, os, sys, threading, time, marey
folder, way = sys.argv[1:]

def train():
    for _ in range(5):
        with marey.span("work"):
            time.sleep(0.001)
        marey.step()

def wait_for(condition):
    while not condition():
        time.sleep(0.02)

def read(path):
    with open(path) as file:
        return json.load(file)

def annotate_before_and_after():
    with marey.span("beside"):
        ready.set()
        taken.wait()

ready, taken = threading.Event(), threading.Event()
with marey.record(folder + "/trace"):
    (beside := threading.Thread(target=annotate_before_and_after)).start()
    ready.wait()
    train()
    wait_for(lambda: glob.glob(folder + "/trace/journals/*.steps.arrows"))
    if way == "close":
        os.closerange(3, {LAST_DESCRIPTOR})
    for number in range(3, {LAST_DESCRIPTOR}):
        opened = os.open(f"{{folder}}/own{{number}}", os.O_RDWR | os.O_CREAT)
        if opened != number:
            os.dup2(opened, number)
            os.close(opened)
        os.pwrite(number, b"the job's", 0)
    taken.set()
    beside.join()
    train()
    wait_for(lambda: read(*glob.glob(folder + "/trace/processes/*.json"))["stall"])
for number in range(3, {LAST_DESCRIPTOR}):
    assert os.readlink(f"/proc/self/fd/{{number}}").endswith(f"/own{{number}}")
    assert os.read(number, 100) == b"the job's"
"""


def test_a_job_that_takes_the_recorders_descriptors_keeps_its_files_and_its_recording(tmp_path):
    jobs = {}
    for way in "close", "dup2":
        (tmp_path / way).mkdir()
        words = [sys.executable, "-c", TAKES_DESCRIPTORS, tmp_path / way, way]
        env = {**os.environ, "MAREY_TAPE": str(tmp_path / way)}
        jobs[way] = subprocess.Popen(words, env=env, stderr=subprocess.PIPE, text=True)
    for way, job in jobs.items():
        assert (job.communicate(timeout=100)[1], job.returncode) == ("", 0)
        folder = tmp_path / way / "trace"
        assert marey.open(folder).warnings == []
        steps = rows(folder, "steps")
        assert column("step", steps) == list(range(10))
        assert (steps[-1]["run_queue_ns"] is None) == (steps[1]["run_queue_ns"] is None)
        assert processes(folder)[0]["stall"]["stacks"][0]["is_training"]


def test_a_warning_does_not_go_into_a_file_that_has_the_number_of_standard_error(tmp_path):
    script = f"""
import os, marey
with marey.record({str(tmp_path / "trace")!r}):
    os.close(2)
    with open({str(tmp_path / "own")!r}, "w") as own:
        assert own.fileno() == 2
        marey.step("no number")
        with marey.record({str(tmp_path / "second")!r}):
            pass
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert (tmp_path / "own").read_text() == ""
    assert "not whole" in str(marey.open(tmp_path / "trace").warnings)


def test_the_recorder_keeps_no_pipe_of_the_jobs_open(tmp_path):
    script = f"""
import os, marey
reading, writing = os.pipe()
with marey.record({str(tmp_path)!r}):
    os.close(writing)
    assert os.read(reading, 1) == b""
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=100)


def spoil_a_frame_then_dump(folder):
    def hold_the_gil():
        # A frame's file is set to an address that nothing is mapped at, for as long as the GIL is held.
        code = sys._getframe().f_code
        fields = (ctypes.c_size_t * 24).from_address(id(code))
        place, sleep = list(fields).index(id(code.co_filename)), ctypes.PyDLL(None).sleep
        file, fields[place] = fields[place], 8
        while not processes(folder)[0]["stall"]:
            sleep(6)
        fields[place] = file

    with marey.record(folder), open(folder / "dump", "w") as dump:
        faulthandler.register(signal.SIGUSR1, dump)
        hold_the_gil()
        signal.raise_signal(signal.SIGUSR1)


@pytest.mark.alone
def test_a_frame_that_cannot_be_read_harms_neither_the_job_nor_its_faulthandler(tmp_path):
    run(spoil_a_frame_then_dump, tmp_path)
    assert "spoil_a_frame_then_dump" in (tmp_path / "dump").read_text()


LEAKY = """
import json, glob, os, sys, time, torch, marey
from package import waiting

here = os.path.dirname(__file__)
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(2):
    with marey.span(f"load {here}/data/shard.bin"), torch.profiler.record_function(f"read '{sys.argv[1]}/a b.bin'"):
        model(torch.ones(2)).sum().backward()
    optimizer.step()
torch.save(model, f"{here}/saved")
torch.compile(model, backend="eager")(torch.ones(2))
marey.span("odd", kind=sys.argv[1] + "/kind").__enter__()
marey.step()
waiting.until(lambda: b"(package/" in open(*glob.glob(sys.argv[1] + "/trace/processes/*.json"), "rb").read())
"""


def test_a_trace_holds_no_absolute_path_and_its_sources_are_relative(tmp_path):
    project = tmp_path / "secret projèct"
    (project / "package").mkdir(parents=True)
    (project / "package/waiting.py").write_text("import time\ndef until(done):\n while not done(): time.sleep(0.02)")
    (project / "train.py").write_text(LEAKY)
    folder, job = tmp_path / "trace", [sys.executable, project / "train.py", tmp_path]
    done = command("record", "-o", folder, "--graph", "--spool", tmp_path / "spool", "--", *job)
    assert done.returncode == 0, done.stderr
    assert f"{tmp_path}/kind" in done.stderr

    stored = [json.loads(file.read_text()) for file in folder.glob("*/*.json")]
    assert len(stored) == 2
    stored += [pq.read_table(file).to_pylist() for file in folder.glob("*/*.parquet")]
    for machine_path in tmp_path, tmp_path.name, "secret", sys.prefix, sys.base_prefix:
        assert str(machine_path) not in str(stored)
    assert {"load data/shard.bin", "read 'a b.bin'"} <= set(column("name", rows(folder, "spans", kind="annotation")))
    frames = processes(folder)[0]["stall"]["stacks"][0]["frames"]
    assert frames[-2:] == ["until (package/waiting.py:3)", "<module> (train.py:16)"]


def fill_the_disk(folder):
    with marey.record(folder):
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        Training().steps(50)


def test_a_failure_is_printed_with_its_path_and_stored_without(tmp_path):
    [said] = run(fill_the_disk, tmp_path).said
    [stored] = processes(tmp_path)[0]["warnings"]
    assert f"because of {tmp_path}/journals/" in said
    assert "because of journals/" in stored


def train_beside_the_thread_that_began(folder):
    def train_then_stand_still():
        marey.step()
        time.sleep(600)

    with marey.record(folder):
        threading.Thread(target=train_then_stand_still).start()
        time.sleep(600)


def test_the_training_stack_is_that_of_the_thread_which_ends_steps(tmp_path):
    with Job(train_beside_the_thread_that_began, tmp_path):
        stall = wait_until(lambda: processes(tmp_path) and processes(tmp_path)[0]["stall"])
    assert [stack["is_training"] for stack in stall["stacks"]] == [True, False]
    assert (
        stall["stacks"][0]["frames"][0]
        .rpartition("<locals>.")[2]
        .startswith("train_then_stand_still (test_record_apart.py:")
    )


@pytest.mark.parametrize("url", ["hdfs://127.0.0.1/run", "file:///run"])
def test_a_url_of_no_bucket_is_refused_as_folder_and_as_spool(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    for folder, spool in (url, None), ("trace", url):
        with pytest.raises(marey.Error, match="is a URL"):
            marey.record(folder, spool=spool)
    assert list(tmp_path.iterdir()) == []


def test_a_url_stops_the_command_before_its_job_and_makes_no_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for options in ["-o", "file:///run"], ["-o", "trace", "--spool", "file:///run"]:
        done = command("record", *options, "--", "touch", "ran")
        assert (done.returncode, "'file:///run' is a URL" in done.stderr) == (2, True)
    words = [sys.executable, "-c", "import marey; marey.step(); marey.step()"]
    done = subprocess.run(words, env={**os.environ, "MAREY_RECORD": "file:///run"}, capture_output=True, text=True)
    assert (done.returncode, "runs unrecorded" in done.stderr, "is a URL" in done.stderr) == (0, True, True)
    assert list(tmp_path.iterdir()) == []
