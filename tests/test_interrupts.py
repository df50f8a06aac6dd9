"""Ctrl-C ends a call even while Rust is stuck, as on a network disk that has stopped answering."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

RECORDED = Path(__file__).parents[1] / "trace-format/tests/fixtures/version-1-gpu"

# A pipe that nobody writes to never opens, so a call that does not hear the signal never returns.
CALLS = """
import signal, marey

trace = marey.open("run")
calls = {
    "analyze": trace.analyze,
    "summary": trace.summary,
    "table": lambda: trace.summary_table("kernels"),
    "critical_path": trace.critical_path,
    "what_if": lambda: trace.what_if(fix_rank=0),
    "hang": trace.hang,
    "rows": lambda: trace.kernels,
    "report": lambda: trace.report("out/page.html"),
    "export": lambda: trace.export("out/job.json"),
    "check": lambda: marey.check("run"),
    "diff": lambda: marey.diff(trace, trace),
    "predict": lambda: marey.predict(trace, world_size=4),
    "sheet": lambda: marey.colocate("speeds.csv"),
}
import pyarrow
signal.signal(signal.SIGALRM, signal.default_int_handler)
for name, call in calls.items():
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        call()
        print(name, "returned")
    except KeyboardInterrupt:
        pass
print(marey.open("sound").summary().to_dict()["ranks"][1]["rank"])
"""


def test_every_call_raises_keyboard_interrupt_and_the_next_one_works(tmp_path):
    shutil.copytree(RECORDED, tmp_path / "sound")
    part = next(shutil.copytree(RECORDED, tmp_path / "run").glob("kernels/*"))
    part.unlink()
    os.mkfifo(part)
    os.mkfifo(tmp_path / "speeds.csv")
    done = subprocess.run([sys.executable, "-c", CALLS], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, "1\n", "")
    assert sorted(os.listdir(tmp_path)) == ["run", "sound", "speeds.csv"]
