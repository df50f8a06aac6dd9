"""Other profilers' files, from the command line and from Python. The readers' own tests are in Rust."""

import contextlib
import gc
import json
import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import forked
import pyarrow
import pyarrow.parquet
import pytest

import marey

DATA = Path(__file__).parents[2] / "shared/data"
needs_data = pytest.mark.skipif(not DATA.exists(), reason="the shared traces are not beside this checkout")
TOTALS = json.loads((DATA / "answers.json").read_text())["totals"] if DATA.exists() else {}


def run(*arguments, **options):
    command = [sys.executable, "-m", "marey", *map(str, arguments)]
    return subprocess.run(command, **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options)


def write_profile(path, rank=0, kernels=2):
    event = '{{"ph": "X", "cat": "kernel", "name": "k{0}", "pid": 0, "tid": 7, "ts": {0}0, "dur": 1.5}}'
    events = ",".join(event.format(index + 1) for index in range(kernels))
    path.write_text(f'{{"distributedInfo": {{"rank": {rank}}}, "traceEvents": [{events}]}}')
    return path


def kernel_counts(trace):
    return [rank["kernel_count"] for rank in trace.summary().to_dict()["ranks"]]


def test_files_folders_patterns_and_lists_all_open(tmp_path):
    files = [write_profile(tmp_path / f"[{rank}].json", rank, rank + 1) for rank in (0, 1)]
    for source in tmp_path, f"{tmp_path}/*.json", files:
        assert kernel_counts(marey.open(source)) == [1, 2]
    assert kernel_counts(marey.open(files[1])) == [2]
    assert len(json.loads(run("summary", *files, "--json").stdout)["ranks"]) == 2


def test_the_versions_of_kinetos_libraries_are_kept_and_the_jobs_own_are_not(tmp_path):
    profile = json.loads(write_profile(tmp_path / "a.json").read_text())
    versions = {"rocprofiler-sdk_version": 1.1, "xpupti_version": "0.12", "private_model_version": "7"}
    (tmp_path / "a.json").write_text(json.dumps(versions | profile))
    marey.open(tmp_path / "a.json").save(tmp_path / "out")
    [process] = forked.processes(tmp_path / "out")
    assert process["versions"] == {"rocprofiler-sdk": "1.1", "xpupti": "0.12"}


def test_a_temporary_import_goes_with_its_trace_and_can_be_saved(tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temporary"))
    trace = marey.open(write_profile(tmp_path / "a.json"))
    trace.save(tmp_path / "runs/kept")
    assert list((tmp_path / "temporary").iterdir())
    del trace
    gc.collect()
    assert not list((tmp_path / "temporary").iterdir())
    assert kernel_counts(marey.open(tmp_path / "runs/kept")) == [2]


def test_an_import_overwrites_nothing_and_a_failed_one_leaves_nothing(tmp_path):
    source, output = write_profile(tmp_path / "a.json"), tmp_path / "out"
    assert run("import", source, "-o", output).stdout == f"Imported 1 rank into {output}.\n"
    (tmp_path / "notes.txt").write_text("no trace")
    before = sorted(tmp_path.rglob("*"))
    for arguments, reason in (
        ((source, "-o", output), "already exists"),
        ((source, "-o", source), "already exists"),
        ((tmp_path / "notes.txt", "-o", tmp_path / "new/out"), "notes.txt is not a trace"),
        ((tmp_path / "*.gz", "-o", tmp_path / "new"), "matches no file"),
    ):
        refusal = run("import", *arguments)
        assert (refusal.returncode, len(refusal.stderr.splitlines())) == (2, 1)
        assert reason in refusal.stderr
    assert sorted(tmp_path.rglob("*")) == before


def test_a_terminal_shows_progress_and_ctrl_c_leaves_nothing(tmp_path):
    (tmp_path / "in").mkdir()
    for rank in range(12):
        write_profile(tmp_path / f"in/{rank}.json", rank, 100_000)
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "marey", "import", tmp_path / "in", "-o", tmp_path / "out"]
    environment = os.environ | {"TERM": "xterm", "RAYON_NUM_THREADS": "1"}

    def hear_ctrl_c():  # a shell starts a background job deaf to it
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(command, stderr=terminal, env=environment, preexec_fn=hear_ctrl_c) as job:
        os.close(terminal)
        shown = b""
        while b"Importing" not in shown:
            shown += os.read(screen, 1 << 16)
        job.send_signal(signal.SIGINT)
        with contextlib.suppress(OSError):  # the terminal's end
            while os.read(screen, 1 << 16):
                pass
    os.close(screen)
    assert job.returncode == 130
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def profiled_training(folder):
    import torch
    import torch.distributed as dist

    class Batches(torch.utils.data.Dataset):
        def __len__(self):
            return 10

        def __getitem__(self, index):
            time.sleep(0.05 * dist.get_rank())
            return index

    training, rank = forked.Training(torch.nn.parallel.DistributedDataParallel), dist.get_rank()
    schedule = torch.profiler.schedule(wait=0, warmup=2, active=8, repeat=1)
    with torch.profiler.profile(schedule=schedule, record_shapes=True, with_stack=True, profile_memory=True) as profile:
        for _ in torch.utils.data.DataLoader(Batches()):
            training.steps(1)
            profile.step()
    profile.export_chrome_trace(f"{folder}/{rank}.json.gz", use_python_export=rank == 1)


def test_both_exporters_of_this_torch_give_the_same_tables_and_the_straggler(tmp_path):
    forked.run(profiled_training, tmp_path, ranks=2)
    trace = marey.open(tmp_path)
    for rank in 0, 1:
        assert forked.column("step", forked.rows(tmp_path, "steps", rank=rank)) == list(range(2, 10))
        reductions = forked.rows(tmp_path, "collectives", rank=rank, op="all_reduce")
        assert [(row["step"], row["bytes"], row["group_name"]) for row in reductions] == [
            (step, 304, "0") for step in range(2, 10)
        ]
        assert all(row["launch_ns"] <= row["start_ns"] for row in reductions)
        backward = forked.rows(tmp_path, "spans", rank=rank, name="aten::threshold_backward")
        assert {row["module"].rpartition(".")[2] for row in backward} == {"ReLU_0"}
    assert set(trace.allocations["rank"].to_pylist()) == {0, 1}
    finding = trace.stragglers().to_dict()["findings"][0]
    assert (finding["ranks"], finding["cause"]) == ([1], "data_loading")


def test_a_pipeline_trace_becomes_kernels_and_collectives(tmp_path):
    columns = "stage", "optype", "start_ts", "duration"
    operations = [
        (0, "forward-compute", 0.0, 0.25),
        (0, "forward-send", 0.25, 0.75),
        (0, "backward-recv", 0.25, 0.75),
        (1, "forward-recv", 0.0, 0.5),
        (1, "forward-compute", 0.5, 0.25),
        (1, "backward-send", 0.75, 0.25),
        (1, "optimizer", None, 0.25),
    ]
    rows = [
        dict(zip(columns, operation, strict=True), step=step, dp_rank=0, rank=operation[0])
        for step in (3, 4)
        for operation in operations
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "job")
    pyarrow.parquet.write_table(pyarrow.table({"loss": [1.0]}), tmp_path / "metrics.parquet")
    found = forked.rows(tmp_path, "collectives", step=4, rank=0)
    assert sorted((row["op"], row["peer"], row["start_ns"]) for row in found) == [
        ("recv", 1, 2_250_000_000),
        ("send", 1, 2_250_000_000),
    ]
    totals = marey.open(tmp_path).summary().to_dict()
    assert [(rank["compute_ns"], rank["comm_ns"]) for rank in totals["ranks"]] == [(500_000_000, 1_500_000_000)] * 2
    [warning] = totals["warnings"]
    assert "2 events were left out" in warning


@needs_data
@pytest.mark.parametrize("name", TOTALS)
def test_real_profiles_give_their_exact_totals(name):
    ranks = {str(rank["rank"]): rank for rank in marey.open(DATA / name).summary().to_dict()["ranks"]}
    assert {rank: {key: ranks[rank][key] for key in totals} for rank, totals in TOTALS[name].items()} == TOTALS[name]
