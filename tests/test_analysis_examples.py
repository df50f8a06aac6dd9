"""The examples, run as real Gloo jobs with and without planted faults."""

import gzip
import json
import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import forked
import pytest
from commands import ON_LOOPBACK

import marey

pytestmark = pytest.mark.alone

TESTS = Path(__file__).parent


def script(example, folder, options):
    words = [TESTS / "jobs/example_with_fault.py", TESTS.parent / f"examples/{example}.py", folder, *options]
    return [str(word) for word in words]


def run_as_a_rank(words):
    import torch.distributed as dist

    os.environ["RANK"] = str(dist.get_rank())
    # This process has already joined the group that the example asks for.
    dist.init_process_group = lambda backend: None
    sys.argv = words
    runpy.run_path(words[0], run_name="__main__")


def run(example, folder, *options, ranks=2):
    forked.run(run_as_a_rank, script(example, folder, options), ranks=ranks)
    return marey.open(folder)


def run_under_torchrun(example, folder, *options):
    """As a user would start it. Most of its time goes to importing torch, once for each rank and once for torchrun."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, *torchrun, *script(example, folder, options)]
    done = subprocess.run(command, env=os.environ | ON_LOOPBACK, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return marey.open(folder)


def first_finding(trace):
    result = trace.stragglers()
    assert result.to_dict()["verdict"] == "stragglers", result
    return result.to_dict()["findings"][0]


def pauses(trace):
    """Other programs on the machine can really slow a rank's CPU, but they cannot make it pause."""
    findings = trace.stragglers().to_dict()["findings"]
    return [finding for finding in findings if finding["cause"] not in ("cpu_contention", "slow_device", "unknown")]


STRATEGIES = {"ddp": "data", "fsdp2": "sharded data", "tensor_parallel": "tensor", "pipeline_1f1b": "pipeline"}


def assert_the_report_shows_how_it_trains(trace, example):
    full = max(row["step"] for row in trace.steps.to_pylist() if row["detail"] == "full")
    parts = trace.report()._parts
    run, step = (json.loads(gzip.decompress(parts[name])) for name in ("run", f"step-{full}"))
    assert [strategy["name"] for strategy in run["strategies"]] == [f"{STRATEGIES[example]} parallel"]
    if example in ("fsdp2", "tensor_parallel"):
        passes = [node["label"] for node in step["flow"][0]["nodes"] if "ward" in node["label"].split("::")[0]]
        assert passes == ["forward", "backward"]


@pytest.mark.parametrize("example", STRATEGIES)
def test_a_stall_is_found_and_light_steps_see_the_same_waits_as_full_ones(example, tmp_path):
    # Every second step is full, so both levels see the same machine.
    trace = run(example, tmp_path, "--fault=host_stall", "--detail=light", "--full-every=2")
    finding = first_finding(trace)
    assert (finding["ranks"], finding["cause"]) == ([1], "host_stall")
    assert [found["ranks"] for found in pauses(trace)] == [[1]]
    assert trace.analyze().warnings == []
    assert_the_report_shows_how_it_trains(trace, example)

    def median_wait(steps):
        waits = [trace.stragglers(steps=(step, step + 1)).to_dict()["ranks"][0]["wait_ns"] for step in steps]
        return sorted(waits)[len(waits) // 2]

    details = {row["step"]: row["detail"] for row in trace.steps.to_pylist() if row["step"] >= 4}
    full, light = (median_wait([step for step in details if details[step] == level]) for level in ("full", "light"))
    assert light == pytest.approx(full, rel=0.25)
    assert full > 100e6


def assert_healthy(example, folder, *options):
    """Another program may really slow a rank in one run. A false alarm comes back in every run."""
    for turn in range(3):
        trace = run(example, folder / str(turn), *options)
        assert pauses(trace) == []
        result = trace.stragglers()
        if result.to_dict()["verdict"] == "healthy":
            break
    assert (result.to_dict()["verdict"], result.to_dict()["findings"]) == ("healthy", []), result


def test_a_healthy_pipeline_is_not_blamed(tmp_path):
    assert_healthy("pipeline_1f1b", tmp_path)


def test_ranks_that_all_stall_alike_are_not_blamed(tmp_path):
    assert_healthy("ddp", tmp_path, "--fault=host_stall", "--culprits=0,1")


def test_a_collection_in_every_fifth_step_of_a_window_is_found(tmp_path):
    trace = run_under_torchrun("ddp", tmp_path, "--fault=gc", "--culprits=0", "--every=5", "--steps=3:18")
    [finding] = pauses(trace)
    assert (finding["ranks"], finding["cause"], finding["steps"]) == ([0], "gc", [4, 9, 14])


def test_each_attempt_gets_its_own_diagnosis(tmp_path):
    run("ddp", tmp_path, "--fault=host_stall", "--culprits=2", "--seconds=0.3", ranks=3)
    latest = run("ddp", tmp_path, ranks=1).stragglers()
    assert latest.to_dict()["verdict"] == "healthy"
    assert "this is attempt 1" in latest.warnings[0]
    finding = first_finding(marey.open(tmp_path, attempt=0))
    assert (finding["ranks"], finding["cause"]) == ([2], "host_stall")
