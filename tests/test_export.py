"""`marey export`: the protobuf as Perfetto's own messages decode it, and the JSON as marey reads it back."""

import gzip
import json
import resource
import shutil
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

import pyarrow
import pytest
from perfetto.protos.perfetto.trace import perfetto_trace_pb2 as perfetto

import marey

ROOT = Path(__file__).parents[1]
GLOO, NCCL = (ROOT / "trace-format/tests/fixtures" / name for name in ["version-1", "version-1-gpu"])
PUBLIC = ROOT.parent / "shared/data/kineto"
PUBLIC_TRACES = [
    "jobs/partial-2of128",
    "single/a100-alexnet-syncs.json.gz",
    "single/h100-vgg13-memory.json.gz",
    "single/mi210-gpu-only.json.gz",
    "single/mi300-sglang-graph.json.gz",
    "single/no-rank-no-kernels.json.gz",
]
TABLES = [
    "steps",
    "spans",
    "kernels",
    "collectives",
    "syncs",
    "thread_times",
    "device_samples",
    "allocations",
    "stack_samples",
    "live_blocks",
]


def command(*words, **options):
    return subprocess.run([sys.executable, "-m", "marey", *map(str, words)], capture_output=True, text=True, **options)


def public(name):
    if not (PUBLIC / name).exists():
        pytest.skip("the public Kineto traces are not beside this checkout")
    return PUBLIC / name


def rows(trace, table):
    """Each row of a table, apart from the name of its process, which an import chooses."""
    found = pyarrow.table(trace._opened.table(table)[0]).drop_columns("process").to_pylist()
    for row in found:
        if row.get("args"):
            row["args"] = json.dumps(json.loads(row["args"]), sort_keys=True)
    return Counter(tuple(row.items()) for row in found)


def assert_same(again, original):
    assert again.summary().to_dict()["ranks"] == original.summary().to_dict()["ranks"]
    for table in TABLES:
        assert rows(again, table) == rows(original, table), table


class Timeline:
    """What Perfetto makes of a file: it sorts events by time, and an end closes the innermost slice of its track."""

    def __init__(self, path):
        trace = perfetto.Trace.FromString(path.read_bytes())
        size = trace.ByteSize()
        trace.DiscardUnknownFields()
        assert trace.ByteSize() == size, "a field has a number or a type that Perfetto does not know"
        self.tracks, self.slices, self.flows, self.counters = {}, [], [], defaultdict(list)
        events, interned = [], {}
        for packet in trace.packet:
            sequence = packet.trusted_packet_sequence_id
            if packet.sequence_flags & packet.SEQ_INCREMENTAL_STATE_CLEARED:
                interned[sequence] = {}
            for field, strings in packet.interned_data.ListFields():
                for string in strings:
                    text = string.name if hasattr(string, "name") else string.str.decode()
                    interned[sequence][field.name, string.iid] = text
            if packet.HasField("track_descriptor"):
                assert packet.track_descriptor.uuid not in self.tracks
                self.tracks[packet.track_descriptor.uuid] = packet.track_descriptor
            else:
                events.append((packet.timestamp, packet.track_event, interned[sequence]))
        stacks, begun = defaultdict(list), {}
        for time, event, strings in sorted(events, key=lambda item: item[0]):
            track = self.tracks[event.track_uuid]
            rank = self.tracks[track.parent_uuid].process.pid - 1
            assert track.HasField("counter") == (event.type == event.TYPE_COUNTER)
            if event.type == event.TYPE_COUNTER:
                self.counters[rank, track.name].append((time, event.counter_value))
                continue
            if event.type == event.TYPE_SLICE_END:
                found = stacks[event.track_uuid].pop()
                found["duration_ns"] = time - found["start_ns"]
            else:
                found = {"rank": rank, "track": track.name, "start_ns": time, "duration_ns": None}
                found["name"] = strings["event_names", event.name_iid]
                found["kind"] = strings["event_categories", event.category_iids[0]]
                found |= self.annotations(event.debug_annotations, strings)
                self.slices.append(found)
                if event.type == event.TYPE_SLICE_BEGIN:
                    stacks[event.track_uuid].append(found)
            begun |= dict.fromkeys(event.flow_ids, found)
            self.flows += [(begun.pop(flow), found) for flow in event.terminating_flow_ids]
        assert not begun

    def annotations(self, annotations, strings):
        def value(annotation):
            field = annotation.WhichOneof("value")
            if field == "string_value_iid":
                return strings["debug_annotation_string_values", annotation.string_value_iid]
            return getattr(annotation, field) if field else self.annotations(annotation.dict_entries, strings)

        return {strings["debug_annotation_names", each.name_iid]: value(each) for each in annotations}

    def on(self, prefix):
        return [found for found in self.slices if found["track"].startswith(prefix)]


def timeline(source, folder, as_recorded=True, **selection):
    marey.open(source).export(folder / "job.pftrace", as_recorded=as_recorded, **selection)
    return Timeline(folder / "job.pftrace")


def columns(found, *names):
    return Counter(tuple(row.get(name) for name in ["rank", "step", "duration_ns", *names]) for row in found)


@pytest.mark.parametrize("source", [GLOO, NCCL, "jobs/partial-2of128", "single/h100-vgg13-memory.json.gz"], ids=str)
def test_perfetto_sees_every_row_with_its_exact_times(source, tmp_path):
    source = source if isinstance(source, Path) else public(source)
    trace, shown = marey.open(source), timeline(source, tmp_path)
    for prefix, table, names in [
        ("Steps", trace.steps, ["start_ns", "detail"]),
        ("Thread", trace.spans, ["start_ns", "name", "kind", "thread", "shapes", "module"]),
        ("GPU", trace.kernels, ["start_ns", "name", "kind", "stream", "correlation", "grid"]),
        ("Collectives", trace.collectives, ["launch_ns", "group_name", "sequence", "bytes", "peer"]),
    ]:
        assert columns(shown.on(prefix), *names) == columns(table.to_pylist(), *names), prefix
    assert shown.on("Thread")


def test_the_analysis_aligns_clocks_and_adds_the_path_and_flows_between_ranks(tmp_path):
    skewed = tmp_path / "skewed"
    shutil.copytree(NCCL, skewed)
    file = sorted(skewed.glob("processes/*.json"), key=lambda file: json.loads(file.read_text())["rank"])[1]
    process = json.loads(file.read_text())
    file.write_text(json.dumps(process | {"clock_origin_ns": process["clock_origin_ns"] + 1000}))
    plain, shifted = (timeline(source, tmp_path, as_recorded=False) for source in (NCCL, skewed))
    starts = [
        [min(it["start_ns"] for it in shown.on("GPU") if it["rank"] == rank) for rank in (0, 1)]
        for shown in (plain, shifted)
    ]
    assert [after - before for before, after in zip(*starts, strict=True)] == [0, -1000]
    steps = marey.open(NCCL).critical_path().to_dict()["steps"]
    assert sum(it["duration_ns"] for it in plain.on("Critical path")) == sum(step["duration_ns"] for step in steps)
    between_ranks = [(a, b) for a, b in plain.flows if a["rank"] != b["rank"]]
    assert len(between_ranks) == len([it for it in plain.on("Collectives") if it["rank"] == 0 and "step" in it])
    assert all(a["sequence"] == b["sequence"] for a, b in between_ranks)


def test_each_rank_is_a_process_in_rank_order(tmp_path):
    tracks = timeline(NCCL, tmp_path).tracks
    assert tracks[0].process_ordering == perfetto.TrackDescriptor.PROCESS_ORDERING_EXPLICIT
    processes = [track for track in tracks.values() if track.HasField("process")]
    named = [(track.sibling_order_rank, track.process.process_name) for track in processes]
    assert named == [(0, "Rank 0 on vm"), (1, "Rank 1 on vm")]
    names = [track.name for track in tracks.values() if track.parent_uuid == processes[0].uuid]
    assert names[:2] == ["Steps", "Thread 820 (main)"]
    assert {"Collectives of group 0 (default_pg, nccl)", "GPU 0 stream 7", "Synchronisation"} <= set(names)


def test_every_kernel_has_a_flow_from_its_launch(tmp_path):
    shown = timeline(NCCL, tmp_path)
    assert len(shown.flows) == marey.open(NCCL).kernels.num_rows == 70
    for launch, kernel in shown.flows:
        assert (launch["kind"], kernel["track"][:3]) == ("api", "GPU")
        assert (launch["rank"], launch["correlation"]) == (kernel["rank"], kernel["correlation"])


def test_memory_is_a_counter(tmp_path):
    step = next(row for row in marey.open(NCCL).steps.to_pylist() if row["rank"] == 1)
    readings = timeline(NCCL, tmp_path).counters[1, "GPU memory at step ends allocated_bytes"]
    assert readings[0] == (step["start_ns"] + step["duration_ns"], step["memory_allocated_bytes"])


def test_imported_allocations_are_counters_and_further_arguments_are_kept(tmp_path):
    memory = {"Device Type": 1, "Device Id": 2, "Addr": 64, "Bytes": 8, "Total Allocated": 8, "Total Reserved": 512}
    further = {"count": -3, "ratio": 0.5, "flag": True, "type": ["float"], "note": "é"}
    events = [
        {"ph": "X", "cat": "cpu_op", "name": "aten::mm", "pid": 1, "tid": 1, "ts": 5, "dur": 4, "args": further},
        {"ph": "i", "name": "[memory]", "pid": 1, "tid": 1, "ts": 6, "args": memory},
    ]
    (tmp_path / "profile.json").write_text(json.dumps({"traceEvents": events}))
    shown = timeline(tmp_path / "profile.json", tmp_path)
    assert shown.slices[0]["args"] == further | {"type": '["float"]'}
    assert shown.counters == {
        (0, "GPU 2 memory allocated_bytes"): [(6000, 8)],
        (0, "GPU 2 memory reserved_bytes"): [(6000, 512)],
    }
    units = {track.counter.unit for track in shown.tracks.values() if track.HasField("counter")}
    assert units == {perfetto.CounterDescriptor.UNIT_SIZE_BYTES}


@pytest.mark.parametrize("source", [GLOO, NCCL, *PUBLIC_TRACES], ids=lambda source: Path(source).name)
def test_json_imports_back_to_the_same_rows(source, tmp_path):
    original = marey.open(source if isinstance(source, Path) else public(source))
    original.export(tmp_path / "job.json.gz")
    again = marey.open(tmp_path / "job.json.gz")
    assert_same(again, original)
    # The import is sealed, so the advice to repair it has gone.
    assert again.warnings == [line.partition(" (`marey check --repair`")[0] for line in original.warnings]


def test_the_diagnosis_survives_the_round_trip(tmp_path):
    marey.open(GLOO).export(tmp_path / "job.json")
    before, after = (marey.open(source).critical_path().to_dict()["steps"] for source in [GLOO, tmp_path / "job.json"])
    assert before
    assert after == before


@pytest.mark.parametrize("source", [GLOO, NCCL], ids=lambda source: source.name)
def test_reformatting_the_json_changes_nothing(source, tmp_path):
    original, file = marey.open(source), tmp_path / "job.json"
    original.export(file)
    # As JavaScript would read it, with every number a float.
    content = json.loads(file.read_text(), parse_int=lambda digits: int(float(digits)))
    backwards = dict(reversed(content.items())) | {"traceEvents": content["traceEvents"][::-1]}
    for text in json.dumps(content, indent=2, sort_keys=True), json.dumps(backwards):
        file.write_text(text)
        assert_same(marey.open(file), original)


def test_a_file_cut_short_keeps_its_first_events_and_says_so(tmp_path):
    file = tmp_path / "job.json"
    marey.open(NCCL).export(file)
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 3 // 4])
    cut, whole = marey.open(file), marey.open(NCCL)
    assert cut.summary(ranks=0).to_dict()["ranks"] == whole.summary(ranks=0).to_dict()["ranks"]
    assert cut.warnings == ["ranks 0, 1: its file is cut short, so its later events are missing"]


def test_an_export_beside_its_source_is_not_read_twice(tmp_path):
    event = {"ph": "X", "cat": "cpu_op", "name": "aten::mm", "pid": 1, "tid": 1, "ts": 5, "dur": 4}
    (tmp_path / "profile.json").write_text(json.dumps({"traceEvents": [event]}))
    for name in "job.json", "job.pftrace":
        marey.open(tmp_path).export(tmp_path / name)
    trace = marey.open(tmp_path)
    assert trace.spans.num_rows == 1
    assert trace.warnings == ["rank 0: job.json was skipped, because it is an export of marey's; give it alone"]


def test_the_command_selects_ranks_and_steps(tmp_path):
    file = tmp_path / "new" / "job.json"
    done = command("export", GLOO, "-o", file, "--ranks", "1", "--steps", "1:3", "--attempt", "0", "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {"ranks": [1], "warnings": marey.open(GLOO).warnings}
    expected = marey.open(GLOO).spans.to_pylist()
    expected = [row for row in expected if row["rank"] == 1 and row["step"] in (1, 2)]
    assert expected
    assert columns(marey.open(file).spans.to_pylist(), "start_ns") == columns(expected, "start_ns")


@pytest.mark.parametrize("name", ["a.pftrace", "a.perfetto-trace", "a.pb", "A.JSON"])
def test_the_ending_chooses_the_format_and_gz_only_compresses(name, tmp_path):
    trace = marey.open(NCCL)
    trace.export(tmp_path / name)
    trace.export(tmp_path / f"{name}.gz")
    plain = (tmp_path / name).read_bytes()
    assert gzip.decompress((tmp_path / f"{name}.gz").read_bytes()) == plain
    assert json.loads(plain)["traceEvents"] if name == "A.JSON" else perfetto.Trace.FromString(plain).packet


def test_an_unknown_ending_is_refused_before_the_trace_is_opened(tmp_path):
    done = command("export", tmp_path / "absent", "-o", tmp_path / "job.txt")
    assert (done.returncode, done.stdout) == (2, "")
    assert "job.txt was not written: its ending names no format; use .pftrace" in done.stderr


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        ({"ranks": [0, 7]}, "rank 7 was not recorded; the trace's ranks run from 0 to 1"),
        ({"ranks": []}, "no rank was chosen"),
        ({"steps": "50:60"}, "none of those steps was recorded; the steps are 0 to"),
    ],
)
def test_a_selection_of_nothing_is_an_error(selection, message, tmp_path):
    with pytest.raises(marey.Error, match=message):
        marey.open(NCCL).export(tmp_path / "new" / "job.json", **selection)
    assert not list(tmp_path.iterdir())


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    file = tmp_path / "job.json"
    file.write_text("old")
    done = command("export", NCCL, "-o", file, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (99, 99)))
    assert done.returncode == 2
    assert f"{file}: File too large" in done.stderr
    assert (list(tmp_path.iterdir()), file.read_text()) == ([file], "old")


def test_a_file_is_replaced_through_its_link_and_keeps_its_mode(tmp_path):
    file, link = tmp_path / "job.json", tmp_path / "latest.json"
    file.write_text("old")
    file.chmod(0o640)
    link.symlink_to(file)
    marey.open(NCCL).export(link)
    assert (link.is_symlink(), file.stat().st_mode & 0o777) == (True, 0o640)
    assert json.loads(file.read_text())["traceEvents"]


def test_the_traces_own_files_are_never_replaced(tmp_path):
    file, folder = tmp_path / "job.json", shutil.copytree(NCCL, tmp_path / "run")
    marey.open(folder).export(file)
    with pytest.raises(marey.Error, match="one of the inputs"):
        marey.open(file).export(file, ranks=0)
    marey.open(file).save(tmp_path / "imported")
    with pytest.raises(marey.Error, match="imported from a file of that name"):
        marey.open(tmp_path / "imported").export(file, ranks=0)
    with pytest.raises(marey.Error, match="part of a trace"):
        marey.open(folder).export(next(folder.glob("processes/*.json")))
    assert_same(marey.open(file), marey.open(folder))


def test_damage_is_reported_and_stays_with_the_file(tmp_path):
    folder = shutil.copytree(NCCL, tmp_path / "run")
    next(folder.glob("kernels/vm_824*")).unlink()
    missing = "rank 1: 1 part(s) of `kernels` are missing"
    with pytest.warns(UserWarning, match="are missing") as caught:
        marey.open(folder).export(tmp_path / "job.json")
    assert [str(warning.message) for warning in caught] == marey.open(tmp_path / "job.json").warnings == [missing]
