"""A real job, played through the double and the plugin with one process a rank, comes out as it went in."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import rig
from playback import CALLS, Source, play_rank, play_rank_lightly

import marey

DATA = rig.HERE.parents[2] / "shared/data"
JOB = "kineto/jobs/megatron-tp8-a100"
KEPT_CALLS = ("Launch", "Memcpy", "Memset", "Synchronize", "EventRecord", "StreamWaitEvent")

pytestmark = pytest.mark.skipif(not DATA.exists(), reason="the public traces are not beside this checkout")


@pytest.fixture(scope="module")
def played(doubles, tmp_path_factory):
    scratch, files = tmp_path_factory.mktemp("playback"), sorted((DATA / JOB).iterdir())
    clock, folder = rig.build_clock(scratch), scratch / "trace"
    # One shift for all keeps the ranks' times relative to each other. The job then ended a moment ago.
    shift = time.time_ns() - Source(files[0], 0).step["end"] - 10**9
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(2) as threads:
        patch.setenv("LD_PRELOAD", str(clock))
        list(threads.map(lambda file: rig.play(doubles["newest"], play_rank, folder, file, shift), files))
    return marey.open(folder), [Source(file, shift) for file in files]


def rows(table, source):
    return [row for row in table.to_pylist() if row["rank"] == source.rank]


def times(row):
    return row["start_ns"], row["start_ns"] + row["duration_ns"]


def test_the_summary_gives_the_known_totals(played):
    expected = json.loads((DATA / "answers.json").read_text())["totals"][JOB]
    ranks = played[0].summary().to_dict()["ranks"]
    assert {str(rank["rank"]): {key: rank[key] for key in expected["0"]} for rank in ranks} == expected
    assert not played[0].warnings


def test_device_work_keeps_its_name_stream_size_and_times(played):
    trace, sources = played
    for source in sources:
        found = {
            row["correlation"]: (row["step"], row["name"], row["stream"], row["bytes"], *times(row))
            for row in rows(trace.kernels, source)
        }
        expected = {}
        for correlation, event in source.work.items():
            name, args = "Memset" if event["cat"] == "gpu_memset" else event["name"], event["args"]
            expected[correlation] = (0, name, args["stream"], args.get("bytes"), event["start"], event["end"])
        assert found == expected


def test_launches_and_waits_keep_their_times_and_threads(played):
    trace, sources = played
    spans = [row for row in trace.spans.to_pylist() if row["kind"] == "api"]
    for source in sources:
        calls = [event for event in source.of(*CALLS) if any(part in event["name"] for part in KEPT_CALLS)]
        expected = {event["args"]["correlation"]: (event["name"], event["start"], event["end"]) for event in calls}
        found = {row["correlation"]: row for row in spans if row["rank"] == source.rank}
        assert {correlation: (row["name"], *times(row)) for correlation, row in found.items()} == expected
        pairs = {(event["tid"], found[event["args"]["correlation"]]["thread"]) for event in calls}
        assert len(pairs) == len(dict(pairs)) == len({thread for _, thread in pairs})


def test_each_collective_keeps_its_size_its_launch_time_and_its_kernel(played):
    trace, sources = played
    for source in sources:
        kernels = (event for event in source.of("kernel") if event["name"].startswith("nccl"))
        expected = []
        for call, count, (dtype, _, width), ranks in source.collectives():
            work, origin = (next(kernels), "nccl") if ranks > 1 else (call, "torch")
            expected.append((call["start"], count * width, dtype, origin, work["start"], work["end"]))
        found = rows(trace.collectives, source)
        found = sorted((row["launch_ns"], row["bytes"], row["dtype"], row["source"], *times(row)) for row in found)
        assert found == expected


def test_the_diagnosis_is_that_of_the_imported_files(played):
    traces = played[0], marey.open(DATA / JOB)
    ours, theirs = (trace.analyze().to_dict() for trace in traces)
    assert (ours["verdict"], ours["findings"]) == (theirs["verdict"], theirs["findings"])
    assert "ranks 0 and 6" in ours["reason"]
    assert ours["reason"] == theirs["reason"]
    assert ours["bottlenecks"][0]["kind"] == theirs["bottlenecks"][0]["kind"] == "host_bound"
    for figure in "wait_ns", "blame_ns":
        expected = [rank[figure] for rank in theirs["ranks"]]
        assert [rank[figure] for rank in ours["ranks"]] == pytest.approx(expected, rel=0.02, abs=2e6)


def test_timed_by_events_the_same_ranks_are_blamed(doubles, tmp_path, monkeypatch):
    files = sorted((DATA / JOB).iterdir())
    shift = time.time_ns() - Source(files[0], 0).step["end"] - 10**9
    monkeypatch.setenv("LD_PRELOAD", str(rig.build_clock(tmp_path)))
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda file: rig.play(doubles["newest"], play_rank_lightly, tmp_path, file, shift), files))
    monkeypatch.delenv("LD_PRELOAD")
    ours, theirs = (marey.open(trace).stragglers().to_dict() for trace in (tmp_path, DATA / JOB))
    assert set(marey.open(tmp_path).steps["device_detail"].to_pylist()) == {"events"}
    assert "ranks 0 and 6" in ours["reason"]
    for figure in "wait_ns", "blame_ns":
        expected = [rank[figure] for rank in theirs["ranks"]]
        assert [rank[figure] for rank in ours["ranks"]] == pytest.approx(expected, rel=0.05, abs=5e6)
