"""`marey record` and `marey doctor`, as they are typed."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from forked import column, processes, rows

import marey

JOB = Path(__file__).parent / "jobs" / "unchanged.py"
MAREY = [sys.executable, "-m", "marey"]
# Steps with no torch, which takes seconds to import.
THREE_STEPS = "import marey\nfor _ in range(4): marey.step()"


def record(folder, *command, options=(), **env):
    words = [*MAREY, "record", "-o", folder, *options, "--", *command]
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", **env}
    return subprocess.run(words, env=env, capture_output=True, text=True, timeout=200)


def record_python(folder, script, **more):
    return record(folder, sys.executable, "-c", script, **more)


@pytest.mark.parametrize("launcher", ["torchrun", "spawn", "fork"])
def test_ranks_are_recorded_and_launchers_workers_and_helpers_are_not(tmp_path, launcher):
    folder, job = tmp_path / "trace", [JOB, tmp_path / "store"]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    words = [*torchrun, *job] if launcher == "torchrun" else [*job, launcher]
    done = record(folder, sys.executable, *words, options=["--batch-size", "7"])
    assert (done.returncode, "marey:" in done.stderr) == (0, False), done.stderr
    described = [(p["rank"], p["world_size"], p["batch_size"], p["closed"]) for p in processes(folder)]
    assert described == [(0, 2, 7, True), (1, 2, 7, True)]
    assert marey.open(folder).warnings == []
    for rank in 0, 1:
        assert column("step", rows(folder, "spans", rank=rank, name="aten::addmm")) == [0, 1, 2]
        assert column("step", rows(folder, "collectives", rank=rank, op="all_reduce")) == [0, 1, 2]


def test_slurms_variables_give_the_rank_and_the_job(tmp_path):
    record_python(tmp_path, THREE_STEPS, SLURM_PROCID="2", SLURM_STEP_NUM_TASKS="4", SLURM_JOB_ID="77")
    assert [(p["rank"], p["world_size"], p["job_id"]) for p in processes(tmp_path)] == [(2, 4, "77")]


def test_plain_python_is_rank_0_and_keeps_its_output_and_exit_code(tmp_path):
    done = record_python(tmp_path, f"{THREE_STEPS}\nprint('out'); raise SystemExit(42)", options=["--steps", "1:"])
    assert (done.returncode, done.stdout, done.stderr) == (42, "out\n", "")
    assert [(row["rank"], row["step"]) for row in rows(tmp_path, "steps")] == [(0, 1), (0, 2)]
    assert marey.open(tmp_path).warnings == []


def test_a_resumed_job_starts_at_its_own_number(tmp_path):
    record_python(tmp_path, "import marey\nfor number in range(900, 903): marey.step(number)")
    assert column("step", rows(tmp_path, "steps")) == [900, 901]


@pytest.mark.parametrize(("number", "code"), [(signal.SIGUSR1, 9), (signal.SIGTERM, -signal.SIGTERM)])
def test_a_signal_reaches_the_command(tmp_path, number, code):
    script = f"import signal, sys, time\n{THREE_STEPS}\nsignal.signal(signal.SIGUSR1, lambda *_: sys.exit(9))"
    words = [*MAREY, "record", "-o", tmp_path, "--", sys.executable, "-uc", f"{script}\nprint()\ntime.sleep(60)"]
    with subprocess.Popen(words, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait() == code
    assert marey.check(tmp_path, repair=True)["valid"]


def test_an_existing_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("VALUE = 'theirs'")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    script = f"import sitecustomize; print(sitecustomize.VALUE)\n{THREE_STEPS}"
    assert record_python(tmp_path / "trace", script, PYTHONPATH=path).stdout == "theirs\n"
    assert len(rows(tmp_path / "trace", "steps")) == 3


@pytest.mark.parametrize("command", [[sys.executable, "-c", "exit(3)"], ["sh", "-c", "exit 3"]])
def test_a_command_that_records_nothing_says_so_even_in_a_used_folder(tmp_path, command):
    record_python(tmp_path, THREE_STEPS)
    done = record(tmp_path, *command)
    assert done.returncode == 3
    assert done.stderr.startswith("marey: nothing was recorded")


def test_a_run_in_which_no_step_ends_says_what_to_do(tmp_path):
    assert "call marey.step()" in record_python(tmp_path, "import marey; marey.step()").stderr


@pytest.mark.parametrize("before", ["", "marey.step()"])
def test_a_script_that_records_itself_keeps_its_own_folder(tmp_path, before):
    own = str(tmp_path / "own")
    script = f"import marey\n{before}\nwith marey.record({own!r}):\n marey.step()\nmarey.step()"
    done = record_python(tmp_path / "outer", f"{script}\nprint(marey.open({own!r}).steps.num_rows)")
    assert done.stdout == "1\n"
    assert own in done.stderr
    assert list((tmp_path / "outer").rglob("*.*")) == []


def test_marey_disable_runs_the_command_untouched(tmp_path):
    done = record_python(tmp_path / "trace", "import sys; print('marey' in sys.modules)", MAREY_DISABLE="1")
    assert (done.stdout, done.stderr, (tmp_path / "trace").exists()) == ("False\n", "", False)


@pytest.mark.parametrize(
    ("folder", "options", "command", "message"),
    [
        ("trace", [], "no-such-program", "cannot run"),
        ("file/trace", [], "true", "choose another folder"),
        ("trace", ["--steps", "9:3"], "true", "A below B"),
        ("trace", ["--full-budget", "lots"], "true", "not a size"),
    ],
)
def test_bad_usage_gives_one_message(tmp_path, folder, options, command, message):
    (tmp_path / "file").touch()
    done = record(tmp_path / folder, command, options=options)
    [line] = done.stderr.splitlines()
    assert (done.returncode, message in line) == (2, True)


def test_doctor_finds_operators_and_collectives_and_explains_the_rest():
    sources = json.loads(subprocess.run([*MAREY, "doctor", "--json"], capture_output=True).stdout)["sources"]
    assert "with shapes" in sources["operators"]["reason"]
    assert sources["collectives"]["available"]
    assert all(sources[name]["reason"] for name in ("cupti", "nccl"))
