"""Whatever goes wrong with the recording, the job goes on; whatever ends the job, the trace opens."""

import gc
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
from forked import Job, Training, column, processes, rows, run, wait_until

import marey
from marey._record.session import Session


def train_through(mishap, folder):
    training = Training()
    with marey.record(folder):
        losses = training.steps(3)
        mishap(folder)
        for _ in range(30):
            losses += training.steps(20)
            time.sleep(0.04)
    return losses


def train_unrecorded():
    return Training().steps(603)


def nothing(folder):
    pass


def limit_file_size(folder):
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))


def replace_folder_by_file(folder):
    folder.rename(folder.with_name("moved"))
    folder.touch()


def remove_folder(folder):
    shutil.rmtree(folder)


def block(folder):
    """Opening a pipe that nobody reads never returns, and the process's file is rewritten through this name."""
    [description] = folder.glob("processes/*.json")
    wait_until(lambda: subprocess.run(["mkfifo", description.with_suffix(".tmp")]).returncode == 0)
    Session.current.native.add_version("anything", "new")


@pytest.mark.parametrize(
    ("mishap", "warning"),
    [
        (limit_file_size, "File too large"),
        (replace_folder_by_file, "Not a directory"),
        (remove_folder, "No such file"),
        (block, "has not answered"),
    ],
)
def test_a_folder_that_fails_in_mid_run_gives_one_warning(tmp_path, mishap, warning):
    outcome = run(train_through, mishap, tmp_path / "trace")
    assert outcome.value == run(train_unrecorded).value
    [said] = outcome.said
    assert warning in said


def test_a_full_disk_gives_one_warning_and_a_trace_that_opens(tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=300k", "tmpfs", tmp_path]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode != 0:
        pytest.skip("mounting a small file system needs root")
    try:
        [said] = run(train_through, nothing, tmp_path).said
        assert "No space left" in said
        assert "cut short" in str(marey.open(tmp_path).warnings)
    finally:
        subprocess.run(["umount", tmp_path], check=True)


def test_a_folder_that_cannot_be_made_gives_one_warning(tmp_path):
    (tmp_path / "file").touch()
    [said] = run(train_through, nothing, tmp_path / "file" / "trace").said
    assert "runs unrecorded" in said


def use_everything(folder):
    with marey.record(folder, detail="nonsense") as recording, marey.span("a"):
        marey.step(3)
        return recording.stragglers().to_dict()["verdict"], len(os.listdir("/proc/self/task"))


def count_threads():
    return len(os.listdir("/proc/self/task"))


def test_marey_disable_makes_every_call_do_nothing(tmp_path):
    outcome = run(use_everything, tmp_path / "trace", env={"MAREY_DISABLE": "1"})
    assert (outcome.value, outcome.stderr) == (("inconclusive", run(count_threads).value), "")
    assert not (tmp_path / "trace").exists()


def raise_error(folder):
    with marey.record(folder):
        Training().steps(3)
        raise KeyError("the job's own")


def test_an_exception_passes_through_and_leaves_a_closed_trace(tmp_path):
    assert 'KeyError: "the job\'s own"' in run(raise_error, tmp_path, code=1).stderr
    assert (marey.open(tmp_path).steps.num_rows, marey.open(tmp_path).warnings) == (3, [])


def train_then_stand_still(folder):
    with marey.record(folder):
        Training().steps(5)
        (folder / "trained").touch()
        time.sleep(600)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_kills_as_ever_and_leaves_all_but_the_last_moments(tmp_path, number):
    with Job(train_then_stand_still, tmp_path) as job:
        wait_until((tmp_path / "trained").exists)
        wait_until(lambda: len(rows(tmp_path, "steps")) == 5)
        os.kill(job.processes[0].pid, number)
        assert job.outcomes()[0].code == -number
    assert "cut short" in str(marey.open(tmp_path).warnings)
    assert marey.check(tmp_path, repair=True)["valid"]
    assert column("step", rows(tmp_path, "spans", name="aten::relu")) == [0, 1, 2, 3, 4]


def fork_beside_a_busy_thread(folder):
    training, done = Training(), threading.Event()

    def annotate():
        while not done.wait(0.0001):
            with marey.span("beside"):
                marey.step()

    with marey.record(folder / "parent", detail="light", full_every=2) as recording:
        threading.Thread(target=annotate).start()
        for index in range(10):
            if (child := os.fork()) == 0:
                with marey.span("in the child"):
                    marey.step()
                recording.__exit__(None, None, None)
                with marey.record(folder / f"child {index}"):
                    training.steps(2)
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
        done.set()


def test_a_forked_child_stays_out_of_the_trace_and_can_record_its_own(tmp_path):
    assert run(fork_beside_a_busy_thread, tmp_path).said == []
    assert column("closed", processes(tmp_path / "parent")) == [True]
    assert rows(tmp_path / "parent", "spans", name="in the child") == []
    for index in range(10):
        assert column("step", rows(tmp_path / f"child {index}", "spans", name="aten::relu")) == [0, 1]


def mark_from_everywhere(folder):
    handled = []

    def handle(number, frame):
        handled.append(number)
        marey.step()

    def mark():
        for _ in range(500):
            marey.step()

    sys.setswitchinterval(1e-5)
    signal.signal(signal.SIGALRM, handle)
    with marey.record(folder, detail="light", full_every=3):
        marey.step()
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        threads = [threading.Thread(target=mark) for _ in range(3)]
        for thread in threads:
            thread.start()
        mark()
        for thread in threads:
            thread.join()
        signal.setitimer(signal.ITIMER_REAL, 0)
    return 1 + 2000 + len(handled)


def test_marks_from_threads_and_signal_handlers_each_end_one_step(tmp_path):
    outcome = run(mark_from_everywhere, tmp_path)
    assert outcome.said == []
    assert column("step", rows(tmp_path, "steps")) == list(range(outcome.value))


def close_from_signal_handlers(folder):
    from torch.nn.modules.module import _global_forward_hooks

    training, callbacks = Training(), len(gc.callbacks)
    for turn in range(40):
        with marey.record(folder, detail="light", full_every=2) as recording:
            signal.signal(signal.SIGALRM, lambda *_: recording.__exit__(None, None, None))
            signal.setitimer(signal.ITIMER_REAL, 0.001 + turn * 1e-5)
            while Session.current is not None:
                training.optimizer.step()
        assert (len(_global_forward_hooks), len(gc.callbacks)) == (0, callbacks)


def test_a_signal_handler_can_end_the_recording_at_any_point(tmp_path):
    assert run(close_from_signal_handlers, tmp_path).stderr == ""
    assert column("closed", processes(tmp_path)) == [True] * 40


class Preempted(Exception):
    pass


def get_preempted(folder):
    def handle(number, frame):
        raise Preempted

    signal.signal(signal.SIGALRM, handle)
    caught = 0
    with marey.record(folder, detail="light"):
        for work in [marey.step] * 100 + [gc.collect] * 3:
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.001)
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    work()
                time.sleep(0.1)
            except Preempted:
                caught += 1
    return caught


def test_what_a_signal_handler_raises_inside_marey_reaches_the_job(tmp_path):
    outcome = run(get_preempted, tmp_path)
    assert (outcome.value, outcome.stderr) == (103, "")
    assert marey.check(tmp_path)["valid"]


def test_the_recorders_threads_take_no_signal_that_the_job_waits_for(tmp_path):
    script = f"""
import marey, os, signal, time
with marey.record({str(tmp_path)!r}):
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(0.1)
    signal.sigwait([signal.SIGTERM])
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_only_listed_variables_are_stored(tmp_path):
    run(raise_error, tmp_path, code=1, env={"WANDB_API_KEY": "hunter2", "NCCL_SECRET": "hunter2", "NCCL_ALGO": "Ring"})
    assert processes(tmp_path)[0]["environment"]["NCCL_ALGO"] == "Ring"
    assert not [file for file in tmp_path.rglob("*.*") if b"hunter2" in file.read_bytes()]


def flood(folder):
    x = torch.ones(1)
    gc.disable()
    with marey.record(folder):
        for _ in range(3):
            for _ in range(10_000):
                x.mul_(x)
            marey.step()


def test_a_full_ring_drops_operators_counts_them_and_keeps_the_steps(tmp_path):
    run(flood, tmp_path, env={"MAREY_RING_RECORDS": "256"})
    lost = 30_000 - len(rows(tmp_path, "spans", name="aten::mul_"))
    trace = marey.open(tmp_path)
    assert trace.steps.num_rows == 3
    assert f"rank 0: {lost} events dropped because a ring was full" in trace.summary().warnings


def train_on_unknown_torch(folder, is_hookless):
    """The self-test looks for this number, and so finds nothing where it expects it."""
    torch.autograd._get_sequence_nr = lambda: 123_456_789
    if is_hookless:
        del torch.autograd._get_sequence_nr, torch.nn.modules.module.register_module_forward_pre_hook
    training = Training(torch.nn.parallel.DistributedDataParallel)
    with marey.record(folder):
        training.steps(3)


def test_a_torch_with_another_layout_loses_shapes_with_a_warning(tmp_path):
    [said] = run(train_on_unknown_torch, tmp_path, False, ranks=2)[0].said
    assert "lacks shapes" in said
    assert column("shapes", rows(tmp_path, "spans", rank=0, name="aten::relu")) == [None] * 3
    assert all(column("duration_ns", rows(tmp_path, "collectives")))


def test_a_torch_without_the_hooks_loses_operators_with_a_warning_and_keeps_steps(tmp_path):
    said = run(train_on_unknown_torch, tmp_path, True, ranks=2)[0].said
    assert "operators cannot be recorded" in said[0]
    assert column("step", rows(tmp_path, "steps", rank=0)) == [0, 1, 2]
    assert column("step", rows(tmp_path, "collectives", rank=0, op="all_reduce")) == [0, 1, 2]


def test_importing_marey_loads_only_the_standard_library():
    script = "import sys; before = set(sys.modules); import marey; print(*set(sys.modules) - before)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert {name.split(".")[0] for name in loaded} - sys.stdlib_module_names == {"marey"}


def count_finders(folder):
    before = len(sys.meta_path)
    with marey.record(folder):
        during = len(sys.meta_path)
    return during - before, len(sys.meta_path) - before


def test_the_jobs_imports_pass_few_finders_and_none_afterwards(tmp_path):
    during, after = run(count_finders, tmp_path).value
    assert 0 < during <= 4
    assert after == 0
