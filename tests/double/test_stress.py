"""Under load every record is written or counted as lost, and valgrind finds nothing."""

import contextlib
import os
import shutil
import subprocess
import sys
import threading
import time
from xml.etree import ElementTree

import pytest
import rig
from rig import losses, select

import marey
from marey import _native

THREADS = 8
BEHIND = "gpu_records_dropped_because_the_writer_was_behind"
DROPS = {BEHIND, "gpu_records_dropped_by_cupti", "rows_dropped_because_the_disk_was_too_slow"}


def flood(machine, pairs, meanwhile=lambda: None):
    """Returns how many records were sent."""
    arguments = (pairs, time.time_ns(), b"gemm")
    threads = [threading.Thread(target=machine.c.double_flood, args=arguments) for _ in range(THREADS)]
    for thread in threads:
        thread.start()
    meanwhile()
    for thread in threads:
        thread.join()
    return 2 * pairs * THREADS


def fork(machine):
    if (child := os.fork()) == 0:
        try:
            machine.lend_cupti()
            machine.recorder.close(False)
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def restarts(machine, folder):
    threads_before = len(os.listdir("/proc/self/task"))
    for turn in range(3):
        with machine.recording(folder / str(turn)):
            flood(machine, 10_000, lambda: fork(machine))
            machine.step()
        machine.c.double_flood(100, time.time_ns(), b"unrecorded")
        assert machine.c.double_held() == 0
    deadline = time.monotonic() + 10
    while len(os.listdir("/proc/self/task")) > threads_before:
        assert time.monotonic() < deadline, "a recording left a thread behind"
        time.sleep(0.05)


def test_threads_forks_and_restarts_lose_nothing_and_leave_nothing(play, tmp_path):
    play(restarts)
    for folder in (tmp_path / str(turn) for turn in range(3)):
        for table in "kernels", "spans":
            assert select(folder, table, "count(distinct correlation), count(step), count(*)", "1") == [(80_000,) * 3]
        assert not marey.check(folder)["warnings"]


def stalls(machine, folder):
    sent = []
    for turn, is_stalled in enumerate([True, False, True]):
        with machine.recording(folder / str(turn)):
            with machine.dropping():
                count = flood(machine, 10 + turn)
            with machine.stalled_writer() if is_stalled else contextlib.nullcontext():
                count += flood(machine, 35_000 if is_stalled else 1000, lambda: fork(machine))
            # Once there is room again, so that the dropped records are the flood's alone and none is marey's own.
            machine.recorder.history(0)
            machine.step()
        sent.append(count)
    return sent


def test_with_a_stalled_writer_written_plus_dropped_equals_sent(play, tmp_path):
    for turn, sent in enumerate(play(stalls)):
        folder = tmp_path / str(turn)
        lost, written = losses(folder), 0
        for table in "kernels", "spans":
            [(rows, distinct)] = select(folder, table, "count(*), count(distinct correlation)", "1")
            assert rows == distinct
            written += rows
        assert set(lost) <= DROPS
        assert (BEHIND in lost) == (turn != 1)
        assert lost["gpu_records_dropped_by_cupti"] == 2 * THREADS * (10 + turn)
        assert written + sum(lost.values()) == sent


@pytest.mark.skipif(not shutil.which("valgrind"), reason="valgrind is not installed")
@pytest.mark.parametrize("version", ["12.1", "newest"])
def test_valgrind_finds_nothing(doubles, tmp_path, version):
    report = tmp_path / "report.xml"
    options = [
        "--leak-check=full",
        "--show-leak-kinds=definite",
        "--num-callers=30",
        "--xml=yes",
        f"--xml-file={report}",
    ]
    command = ["valgrind", *options, sys.executable, rig.HERE / "memcheck_job.py", doubles[version], tmp_path]
    subprocess.run(command, env={**os.environ, "PYTHONMALLOC": "malloc"}, check=True)
    # CPython has findings of its own, which differ by build.
    ours = {os.path.realpath(library) for library in (_native.__file__, doubles[version])}
    errors = ElementTree.parse(report).iter("error")
    errors = [error for error in errors if ours & {library.text for library in error.iter("obj")}]
    assert [[error.findtext("kind"), *(name.text for name in error.iter("fn"))] for error in errors] == []
    assert select(tmp_path / "0", "kernels", "count(*)", "1") == [(1500 + 4 + 6,)]
    assert select(tmp_path / "1", "collectives", "count(duration_ns)", "1") == [(1,)]
