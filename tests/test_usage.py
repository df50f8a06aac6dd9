"""What all commands share: finding the command, refusing bad usage, and Ctrl-C."""

import os
import subprocess
import sys

import pytest
from commands import command, in_process


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Everyday:"),
        (["analyse"], "No such command 'analyse'. Did you mean 'analyze'?"),
        (["analyze"], "Missing argument 'TRACE...'"),
        (["analyze", ""], "'' is not a trace"),
        (["analyze", "run", "--jsno"], "--json"),
        (["analyze", "run", "--tokens", "many"], "'many' is not a valid integer"),
        (["report", "run"], "Missing option '--output'"),
    ],
)
def test_bad_usage_exits_with_2_and_says_why(words, message):
    done = command(*words)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


def test_ctrl_c_exits_with_130_in_silence(monkeypatch, capsys):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    monkeypatch.setattr("marey._cli.analysing.open_trace", interrupt)
    assert in_process("analyze", "run") == 130
    assert capsys.readouterr() == ("", "")


def test_a_command_imports_neither_the_others_nor_the_report():
    script = "import atexit, sys\nfrom marey._cli import main\natexit.register(lambda: print(*sys.modules))\nmain()"
    done = subprocess.run([sys.executable, "-c", script, "analyze", ""], capture_output=True, text=True)
    loaded = set(done.stdout.split())
    assert "marey._cli.analysing" in loaded
    assert loaded & {"marey._cli.recording", "marey._plan", "marey._live", "marey._analysis.report"} == set()


def test_a_reader_that_stops_early_does_not_look_like_a_failed_gate():
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([sys.executable, "-u", "-m", "marey", "explain"], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")
