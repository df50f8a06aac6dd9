"""Flight Recorder dumps, in the shapes that PyTorch's versions and backends give them."""

import gzip
import json
import os
import pickle

import pytest
from forked import processes

import marey

T = 1_760_000_000_000_000_001


def entry(number, name="nccl:all_reduce", state="completed", **fields):
    return {
        "record_id": number,
        "pg_id": 0,
        "process_group": ("0", "default_pg"),
        "collective_seq_id": number + 1,
        "p2p_seq_id": 0,
        "profiling_name": name,
        "time_created_ns": T + 1000 * number,
        "input_sizes": [[2, 3]],
        "input_dtypes": ["BFloat16"],
        "output_sizes": [[2, 3]],
        "output_dtypes": ["BFloat16"],
        "state": state,
        "time_discovered_started_ns": None,
        "time_discovered_completed_ns": T + 1000 * number + 500 if state == "completed" else None,
        "retired": state == "completed",
    } | fields


def dump(entries, groups=None, status=None):
    groups = {"0": [0, 1, 2, 3]} | (groups or {})
    config = {name: {"desc": "default_pg" if name == "0" else "", "ranks": str(it)} for name, it in groups.items()}
    counts = {
        str(key): {"last_enqueued_collective": launched, "last_completed_collective": finished}
        for key, (launched, finished) in (status or {}).items()
    }
    return {"version": "2.10", "pg_config": config, "pg_status": counts, "entries": entries}


def write(path, content):
    path.write_bytes(content if isinstance(content, bytes) else pickle.dumps(content, 2))
    return path


def read(path, *columns):
    return [tuple(row[column] for column in columns) for row in marey.open(path).collectives.to_pylist()]


def state_of(path):
    return [(op, json.loads(args)["state"]) for op, args in read(path, "op", "args")]


@pytest.mark.parametrize(
    "encode",
    [
        *(lambda it, protocol=protocol: pickle.dumps(it, protocol) for protocol in (2, 3, 4, 5)),
        lambda it: gzip.compress(pickle.dumps(it)),
        lambda it: json.dumps(it, sort_keys=True).replace("null", "0").encode(),
        lambda it: json.dumps(it, indent=2).replace("\n", "\r\n").encode("utf-16"),
    ],
)
def test_states_become_null_starts_and_durations(tmp_path, encode):
    entries = [
        entry(0),
        entry(1, time_discovered_started_ns=T + 1100, duration_ms=0.0003),
        entry(2, "nccl:_all_gather_base", "started", time_discovered_started_ns=T + 2100),
        entry(3, "nccl:all_reduce_barrier", "scheduled"),
    ]
    file = write(tmp_path / "trace_2", encode(dump(entries)))
    assert read(file, "rank", "op", "sequence", "launch_ns", "start_ns", "duration_ns", "bytes", "dtype") == [
        (2, "all_reduce", 1, T, T, 500, 12, "bfloat16"),
        (2, "all_reduce", 2, T + 1000, T + 1100, 300, 12, "bfloat16"),
        (2, "all_gather", 3, T + 2000, T + 2100, None, 12, "bfloat16"),
        (2, "barrier", 4, T + 3000, None, None, 12, "bfloat16"),
    ]


@pytest.mark.parametrize(
    ("name", "groups", "entries", "rank"),
    [
        ("nccl_trace_rank_3", {}, [], 3),
        ("job77_rank1_try2.pkl", {}, [], 1),
        ("dump_0", {"1": [0, 2], "2": [2, 3]}, [], 2),
        ("dump", {"1": [1, 3]}, [entry(0, "nccl:send 1->0", process_group=("1", ""))], 3),
    ],
)
def test_the_rank_comes_from_the_dump_or_else_its_name(tmp_path, name, groups, entries, rank):
    marey.open(write(tmp_path / name, dump(entries, groups))).save(tmp_path / "out")
    assert [(process["rank"], process["world_size"]) for process in processes(tmp_path / "out")] == [(rank, 4)]


def test_a_batch_takes_the_state_of_the_entry_that_ends_it(tmp_path):
    def batch(first, count, state):
        same = {"collective_seq_id": 0, "p2p_seq_id": count}
        messages = [
            entry(first + at, name, "scheduled", **same) for at, name in enumerate(["nccl:send 0->1", "nccl:recv 0<-3"])
        ]
        return [*messages, entry(first + 2, "nccl:coalesced", state, **same)]

    entries = [*batch(0, 1, "completed"), *batch(3, 2, "scheduled")]
    expected = [("send", "completed"), ("recv", "completed"), ("send", "scheduled"), ("recv", "scheduled")]
    whole = write(tmp_path / "whole_0", dump(entries))
    assert state_of(whole) == expected
    assert read(whole, "peer", "sequence") == [(1, 0), (3, 0), (1, 1), (3, 1)]

    only_active = [it for it in entries if it["state"] != "completed"]
    assert state_of(write(tmp_path / "active_0", dump(only_active, status={0: (2, 1)}))) == expected


def test_the_parts_of_a_coalesced_collective_are_one_row(tmp_path):
    parts = [entry(at, "nccl:_broadcast_oop", "scheduled", collective_seq_id=1) for at in range(2)]
    file = write(tmp_path / "dump_0", dump([*parts, entry(2, "nccl:ALLGATHER_coalesced", collective_seq_id=1)]))
    assert state_of(file) == [("all_gather", "completed")]


def test_older_gloo_dumps_say_only_that_work_was_retired(tmp_path):
    def old(count):
        entries = [entry(at, "gloo:all_reduce", "scheduled", retired=True) for at in range(count)]
        return {"version": "2.9", "pg_config": {"": {"name": "", "desc": "", "ranks": "[]"}}, "entries": entries}

    for rank, count in enumerate([3, 2, 3]):
        write(tmp_path / f"dump_{rank}", old(count))
    assert marey.open(tmp_path).hang().to_dict()["culprits"] == [1]
    write(tmp_path / "dump_1", old(3))
    assert marey.open(tmp_path).hang().to_dict()["verdict"] == "not_hung"


def test_an_empty_dump_stays_visible_with_how_far_its_rank_had_come(tmp_path):
    write(tmp_path / "dump_0", dump([entry(0)]))
    write(tmp_path / "dump_1", dump([], {"5": [0, 1], "12": [1, 3]}, {0: (7, 7), 2: (20, 20), 3: (30, 30)}))
    write(tmp_path / "dump_2", b"")
    marey.open(tmp_path).save(tmp_path / "out")
    assert processes(tmp_path / "out")[1]["last_sequences"] == {"0": 7, "5": 20, "12": 30}
    warnings = "\n".join(marey.open(tmp_path / "out").warnings)
    for expected in "rank 1: its dump lists no communication", "ranks 2, 3 of 4 left no", "dump_2 was skipped":
        assert expected in warnings


def test_a_damaged_entry_is_counted_and_its_rank_is_only_a_suspect(tmp_path):
    write(tmp_path / "dump_0", dump([entry(0), entry(1, state="scheduled")], {"0": [0, 1]}))
    write(tmp_path / "dump_1", dump([entry(0), entry(1, time_created_ns="soon")], {"0": [0, 1]}))
    found = marey.open(tmp_path).hang().to_dict()
    assert (found["culprits"], found["suspects"]) == ([], [1])
    assert "rank 1: 1 entries of its dump were left out because they were damaged" in found["warnings"]


def test_nothing_in_a_pickle_is_run(tmp_path):
    class Touch:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for protocol in 2, 5:
        file = write(tmp_path / "dump_0", pickle.dumps(dump([entry(0, frames=Touch())]), protocol))
        with pytest.raises(marey.Error, match="a pickle that would run code"):
            marey.open(file)
    assert not (tmp_path / "ran").exists()


def nested(depth):
    inner = []
    for _ in range(depth):
        inner = [inner, 0]
    return dump(inner)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (nested(100), "nest over 64 deep"),
        (json.dumps(nested(100)).encode(), "nest over 64 deep"),
        (dump([entry(0, input_sizes=[[1] * 3000] * 3000, input_dtypes=["Float"] * 3000)] * 3000), "references repeat"),
        (pickle.dumps(dump([entry(0)]))[:-9], "damaged or cut short"),
        (json.dumps(dump([entry(0)])).encode()[:-9], "damaged or cut short"),
        ({"pg_config": 1}, "neither the entries nor the groups"),
    ],
    ids=["deep pickle", "deep JSON", "shared references", "cut pickle", "cut JSON", "something else"],
)
def test_a_dump_that_cannot_be_used_gets_its_reason(tmp_path, content, message):
    with pytest.raises(marey.Error, match=f"dump_0 was skipped, because .*{message}"):
        marey.open(write(tmp_path / "dump_0", content))


def test_text_from_a_dump_cannot_drive_the_terminal(tmp_path):
    group = {"process_group": ("\x1b[2J", "")}
    frames = [{"name": "\x1b]0;x\x07", "filename": "train.py", "line": 3}]
    groups = {"0": [0, 1], "\x1b[2J": [0, 1]}
    write(tmp_path / "dump_0", dump([entry(0, **group), entry(1, state="scheduled", **group)], groups))
    write(tmp_path / "dump_1", dump([entry(0, frames=frames, **group)], groups))
    text = str(marey.open(tmp_path).hang())
    assert "train.py:3" in text
    assert "\x1b" not in text


@pytest.mark.parametrize("entries", [[], [entry(0), entry(1, state="scheduled")]])
def test_every_analysis_answers_or_says_why_not(tmp_path, entries):
    for rank in range(4):
        write(tmp_path / f"dump_{rank}", dump(entries))
    trace = marey.open(tmp_path)
    assert len(trace.summary().to_dict()["ranks"]) == 4
    for analysis in trace.analyze, trace.stragglers, trace.critical_path, trace.what_if:
        try:
            said = " ".join(analysis().warnings)
        except marey.Error as error:
            said = str(error)
        assert "marey hang" in said or "no finished work" in said
