"""The native module has an allocator of its own, which must leave the job's process as it was."""

import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

PRELUDE = """
import json, sys

def status(field):
    return int(open("/proc/self/status").read().partition(field + ":")[2].split()[0])
"""


def printed_by(script, *arguments, **variables):
    command = [sys.executable, "-c", PRELUDE + script, *arguments]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=True)
    return json.loads(result.stdout), result.stderr


def test_it_takes_few_addresses_and_leaves_huge_pages_and_the_jobs_variables_alone():
    script = """
def state():
    return status("VmSize") >> 10, status("THP_enabled"), open("/proc/self/smaps").read().count(" hg")

before = state()
import marey
print(json.dumps([before, state()]))
"""
    (before, after), errors = printed_by(script, MIMALLOC_ALLOW_THP="0", MIMALLOC_VERBOSE="1")
    if sys.version_info < (3, 13):  # later ones have a mimalloc of their own, which obeys
        assert errors == ""
    assert after[0] - before[0] < 256
    assert after[1:] == before[1:]


def test_a_trace_that_is_let_go_gives_its_memory_back(tmp_path):
    event = '{"ph":"X","cat":"cpu_op","name":"aten::mul","pid":1,"tid":1,"ts":%d,"dur":1,"args":{"Ev Idx":%d}}'
    events = ",".join(event % (2 * index, index) for index in range(600_000))
    (tmp_path / "trace.json").write_text(f'{{"traceEvents":[{events}]}}')
    script = """
import marey
marey.open
before = status("RssAnon")
trace = marey.open(sys.argv[1])
trace.summary()
held = status("RssAnon") - before
del trace
print(json.dumps([held, status("RssAnon") - before]))
"""
    (held, left), _ = printed_by(script, tmp_path / "trace.json")
    assert left < held / 3
