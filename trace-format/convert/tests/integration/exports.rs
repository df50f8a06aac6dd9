//! What no fixture has: overlays, and rows that are odd. `tests/test_export.py` decodes with Perfetto's own messages.

use std::fs;
use std::ops::Range;

use marey_convert::{
    ClockMap, CollectiveId, Error, Excerpt, ExtraFlow, ExtraSlice, ExtraTrack, Overlay, Progress, export,
};
use marey_format::Trace;
use marey_format::internal::{
    Allocation, Collective, DeviceSample, Group, Kernel, LiveBlock, Names, Nanos, Process, RankTime, Recording, Span,
    StackSample, Step, Table, ThreadTime, words,
};
use prost::Message;
use serde_json::{Value, json};

/// A whole second, so the file's times count from it.
const EPOCH: i64 = 1_800_000_000_000_000_000;

fn at(nanos: i64) -> RankTime {
    RankTime(EPOCH + nanos)
}

fn lasting(nanos: i64) -> Option<Nanos> {
    Some(Nanos(nanos))
}

/// Step 0 from 0 to 9 us, with one all-reduce.
fn recording(rank: i32, all_reduce: Range<i64>) -> Recording {
    let process = Process { closed: true, ..Process::new(format!("p{rank}"), rank) };
    let mut recording = Recording { process, ..Recording::default() };
    recording.tables.steps.push(Step { step: Some(0), start_ns: at(0), duration_ns: lasting(9000), ..Step::default() });
    recording.tables.collectives.push(Collective {
        step: Some(0),
        start_ns: Some(at(all_reduce.start)),
        duration_ns: lasting(all_reduce.end - all_reduce.start),
        launch_ns: Some(at(all_reduce.start - 100)),
        launch_id: Some(1),
        op: words::ALL_REDUCE,
        ..Collective::default()
    });
    recording
}

fn written(recordings: &[Recording], name: &str, excerpt: &Excerpt, overlay: &Overlay) -> Vec<u8> {
    let (folder, trace) = (tempfile::tempdir().unwrap(), Trace::from_recordings(recordings.to_vec()));
    export(&trace, &folder.path().join(name), excerpt, overlay, &Progress::default()).unwrap();
    fs::read(folder.path().join(name)).unwrap()
}

/// Each slice and flow of the JSON, as `pid track phase name time+duration`.
fn drawn(recordings: &[Recording], excerpt: &Excerpt, overlay: &Overlay) -> Vec<String> {
    let file: Value = serde_json::from_slice(&written(recordings, "a.json", excerpt, overlay)).unwrap();
    let events = file["traceEvents"].as_array().unwrap();
    let line = |event: &Value| {
        let names_it = |other: &&Value| other["name"] == "thread_name" && other["tid"] == event["tid"];
        let track = &events.iter().find(names_it).unwrap()["args"]["name"];
        let [track, phase, name] = [track, &event["ph"], &event["name"]].map(|text| text.as_str().unwrap());
        let duration = event.get("dur").map_or(String::new(), |duration| format!("+{duration}"));
        format!("{} [{track}] {phase} {name} {}{duration}", event["pid"], event["ts"])
    };
    events.iter().filter(|event| event["ph"] != "M" && event["ph"] != "C").map(line).collect()
}

fn import(json: &[u8]) -> Result<(Vec<Recording>, Vec<String>), Error> {
    let folder = tempfile::tempdir().unwrap();
    let [file, imported] = ["a.json", "imported"].map(|name| folder.path().join(name));
    fs::write(&file, json).unwrap();
    marey_convert::import(&[file], &imported, &Progress::default())?;
    let trace = Trace::open(imported)?;
    Ok(((0..trace.processes().len()).map(|index| trace.read(index).unwrap()).collect(), trace.warnings().to_vec()))
}

/// All rows in a fixed order, and the texts that they use.
fn contents(recording: &Recording, names: &mut Names) -> Vec<String> {
    fn list<T: Table<Row: std::fmt::Debug> + Clone>(table: &T, from: &Names, to: &mut Names) -> Vec<String> {
        let mut table = table.clone();
        table.rename(&mut |name| to.intern(&from[name]));
        table.rows().map(|row| format!("{row:?}")).collect()
    }
    let tables = &recording.tables;
    let mut rows = [
        list(&tables.steps, &tables.names, names),
        list(&tables.spans, &tables.names, names),
        list(&tables.kernels, &tables.names, names),
        list(&tables.collectives, &tables.names, names),
        list(&tables.syncs, &tables.names, names),
        list(&tables.thread_times, &tables.names, names),
        list(&tables.device_samples, &tables.names, names),
        list(&tables.allocations, &tables.names, names),
        list(&tables.stack_samples, &tables.names, names),
        list(&tables.live_blocks, &tables.names, names),
    ]
    .concat();
    rows.sort();
    rows
}

fn round_trip(recordings: &[Recording]) -> (Vec<Recording>, Vec<String>) {
    let (again, warnings) = import(&written(recordings, "a.json", &Excerpt::default(), &Overlay::default())).unwrap();
    let mut names = Names::default();
    let mut all = |recordings: &[Recording]| -> Vec<_> {
        recordings.iter().map(|recording| (recording.process.rank, contents(recording, &mut names))).collect()
    };
    assert_eq!(all(&again), all(recordings));
    (again, warnings)
}

#[test]
fn light_unfinished_and_unstarted_rows_come_back_as_they_were() {
    let mut recording = recording(3, 1000..2000);
    let tables = &mut recording.tables;
    let kernel = Kernel { kind: words::KERNEL, name: tables.names.intern("gemm"), ..Kernel::default() };
    let (start_ns, duration_ns) = (Some(at(1)), lasting(5001));
    let (busy_ns, kernel_count) = (lasting(4003), Some(17));
    tables.kernels.push(Kernel { kind: words::BUSY, start_ns, duration_ns, busy_ns, kernel_count, ..kernel });
    tables.kernels.push(Kernel { start_ns, graph_node: Some(i64::MAX - 1), ..kernel });
    tables.kernels.push(kernel);
    let send = Collective { op: words::SEND, peer: Some(0), bytes: Some(0), tag: Some(-1), ..Collective::default() };
    tables.collectives.push(Collective { launch_id: Some(2), launch_ns: Some(at(7)), ..send });
    tables.collectives.push(Collective { launch_id: Some(3), launch_ns: Some(at(8)), duration_ns, ..send });
    tables.collectives.push(Collective { launch_id: Some(4), ..send });
    for &kind in &[words::GC, words::CHECKPOINT, words::MODULE, words::KERNEL, tables.names.intern("a later kind")] {
        let name = tables.names.intern("ProfilerStep#7");
        (0..10).for_each(|_| tables.spans.push(Span { start_ns: at(3), kind, name, ..Span::default() }));
    }
    let stack = tables.names.intern("main (a.py:9)\nload (a.py:2)");
    let sample = StackSample { start_ns: at(4), duration_ns: lasting(10), stack, ..StackSample::default() };
    tables.stack_samples.push(StackSample { gil_holder: Some(stack), ..sample });
    tables.stack_samples.push(StackSample { worker_pid: Some(7), ..sample });
    tables.thread_times.push(ThreadTime { start_ns: at(4), thread: 5, cpu_ns: Nanos(6), ..ThreadTime::default() });
    tables.device_samples.push(DeviceSample { start_ns: at(5), sm_clock_mhz: Some(9), ..DeviceSample::default() });
    tables.allocations.push(Allocation { start_ns: at(6), bytes: -8, address: Some(-2), ..Allocation::default() });
    tables.allocations.push(Allocation { start_ns: at(6), bytes: 8, stack: Some(stack), ..Allocation::default() });
    tables.live_blocks.push(LiveBlock { start_ns: at(7), bytes: 8, category: Some(stack), ..LiveBlock::default() });
    assert_eq!(round_trip(&[recording]).1, [""; 0]);
}

#[test]
fn text_stays_text() {
    let mut recording = recording(0, 1000..2000);
    let too_deep = format!("{{\"a\":{}{}}}", "[".repeat(64), "]".repeat(64));
    let texts =
        ["", "null", "\"},{\"ph\":\"X\"", "a\nb.py(3): f", "C:\\new\\x.py(1)", "\0\u{1b}é🦀", "{\"a\":", "{} {}"];
    for text in texts.into_iter().chain([too_deep.as_str(), "{\"k\":[1,\"\\\"\"]}"]) {
        let name = recording.tables.names.intern(text);
        let (args, module) = (Some(name), Some(name));
        recording.tables.spans.push(Span { start_ns: at(1), name, kind: name, args, module, ..Span::default() });
    }
    assert_eq!(round_trip(&[recording]).1, [""; 0]);
}

#[test]
fn the_windows_of_a_rank_are_one_process_and_come_back_apart() {
    let mut recordings = [recording(0, 1000..2000), recording(0, 3000..4000), recording(1, 1000..2000)];
    let group = Group { ranks: vec![0, 1].into(), backend: Some("gloo".to_owned()), description: None };
    for Recording { process, .. } in &mut recordings {
        (process.host, process.clock_origin_ns) = (Some("node".to_owned()), Some(EPOCH + 1));
        process.groups.insert("0".to_owned(), group.clone());
    }
    recordings[2].process.losses.insert("spans_were_dropped".to_owned(), 4);
    let (again, warnings) = round_trip(&recordings);
    assert_eq!(warnings, ["rank 1: 4 spans were dropped"]);
    let facts = |process: &Process| (process.host.clone(), process.clock_origin_ns, process.groups.clone());
    assert!(again.iter().all(|again| facts(&again.process) == facts(&recordings[0].process)));

    let json = String::from_utf8(written(&recordings, "a.json", &Excerpt::default(), &Overlay::default())).unwrap();
    assert_eq!((json.matches("process_name").count(), json.matches("\"backend\"").count()), (2, 1));
}

#[test]
fn a_file_that_lost_its_manifest_keeps_its_ranks_and_a_later_one_is_refused() {
    let recordings = [recording(2, 1000..2000), recording(5, 1000..2000)];
    let json = written(&recordings, "a.json", &Excerpt::default(), &Overlay::default());
    let mut file: Value = serde_json::from_slice(&json).unwrap();
    file["mareyExport"] = json!(null);
    let (again, warnings) = import(file.to_string().as_bytes()).unwrap();
    assert_eq!(again.iter().map(|again| again.process.rank).collect::<Vec<_>>(), [2, 5]);
    assert!(warnings[0].starts_with("ranks 2, 5: its file has lost the description"), "{warnings:?}");

    file["mareyExport"] = json!({"version": 2});
    let error = import(file.to_string().as_bytes()).unwrap_err().to_string();
    assert!(error.ends_with("a later marey exported it, as version 2; upgrade marey"), "{error}");
}

#[test]
fn overlapping_and_hung_collectives_get_lanes() {
    let mut recording = recording(0, 1000..3000);
    let first = recording.tables.collectives.row(0);
    for (start, duration_ns) in [(2000, lasting(500)), (3000, lasting(1000)), (3500, None)] {
        recording.tables.collectives.push(Collective { start_ns: Some(at(start)), duration_ns, ..first });
    }
    let called = Collective { start_ns: None, duration_ns: None, launch_ns: Some(at(5000)), ..first };
    recording.tables.collectives.push(called);
    assert_eq!(
        drawn(&[recording], &Excerpt::default(), &Overlay::default())[1..],
        [
            "1 [Collectives] X all_reduce 1.0+2.0",
            "1 [Collectives] X all_reduce 3.0+1.0",
            "1 [Collectives] B all_reduce 5.0",
            "1 [Collectives, lane 2] X all_reduce 2.0+0.5",
            "1 [Collectives, lane 2] B all_reduce 3.5",
        ]
    );
}

#[test]
fn a_graph_launch_has_a_flow_to_each_kernel_and_a_shared_id_has_none() {
    let mut recording = recording(0, 1000..2000);
    let tables = &mut recording.tables;
    for (name, correlation, start, length) in
        [("graph", 7, 10, 9), ("driver", 7, 12, 2), ("a", 0, 30, 1), ("b", 0, 40, 1)]
    {
        let (name, correlation) = (tables.names.intern(name), Some(correlation));
        let (start_ns, duration_ns) = (at(start * 100), lasting(length * 100));
        tables.spans.push(Span { kind: words::API, name, correlation, start_ns, duration_ns, ..Span::default() });
    }
    for (correlation, start) in [(7, 5000), (7, 6000), (0, 7000)] {
        let (correlation, start_ns) = (Some(correlation), Some(at(start)));
        tables.kernels.push(Kernel { correlation, start_ns, duration_ns: lasting(1), ..Kernel::default() });
    }
    let mut flows = drawn(&[recording], &Excerpt::default(), &Overlay::default());
    flows.retain(|line| line.contains("launch"));
    let [from, to] = ["1 [Thread] s launch", "1 [GPU stream] f launch"];
    assert_eq!(flows, [format!("{from} 1.0"), format!("{from} 1.0"), format!("{to} 5.0"), format!("{to} 6.0")]);
}

/// Rank 1's clock is 1 us ahead and runs at half speed. It reaches the all-reduce last, and the flow says so.
fn analysed() -> ([Recording; 2], Overlay) {
    let slice = |step, start: i64| ExtraSlice {
        name: "load".to_owned(),
        category: "host".to_owned(),
        step: Some(step),
        start_ns: EPOCH + start,
        end_ns: EPOCH + start + 500,
    };
    let [to, from] = [0, 1].map(|process| CollectiveId { process, launch_id: 1 });
    let overlay = Overlay {
        clocks: [(1, ClockMap { anchor: at(-1000), offset: Nanos(-1000), rate: 2.0 })].into(),
        tracks: vec![ExtraTrack {
            rank: 1,
            name: "Critical path".to_owned(),
            slices: vec![slice(0, 0), slice(1, 600)],
        }],
        flows: vec![ExtraFlow { from, to }, ExtraFlow { from, to: CollectiveId { process: 0, launch_id: 99 } }],
    };
    ([recording(0, 1000..6000), recording(1, 2000..3000)], overlay)
}

#[test]
fn an_overlay_moves_clocks_and_adds_tracks_and_flows() {
    let (recordings, overlay) = analysed();
    assert_eq!(
        drawn(&recordings, &Excerpt::default(), &overlay),
        [
            "1 [Steps] X Step 0 0.0+9.0",
            "1 [Collectives] X all_reduce 1.0+5.0",
            "1 [Collectives] f collective 4.001",
            "2 [Steps] X Step 0 0.0+18.0",
            "2 [Critical path] X load 0.0+0.5",
            "2 [Critical path] X load 0.6+0.5",
            "2 [Collectives] X all_reduce 4.0+2.0",
            "2 [Collectives] s collective 4.0",
        ]
    );
    let (again, warnings) = import(&written(&recordings, "a.json", &Excerpt::default(), &overlay)).unwrap();
    assert_eq!((again[1].tables.row_count(), warnings.len()), (2, 0));
    assert_eq!(again[1].tables.collectives.launch_ns.get(0), Some(at(3800)));
}

#[test]
fn an_overlay_follows_the_selection() {
    let (recordings, overlay) = analysed();
    assert_eq!(
        drawn(&recordings, &Excerpt { ranks: Some([1].into()), steps: Some(0..1) }, &overlay),
        ["2 [Steps] X Step 0 0.0+18.0", "2 [Critical path] X load 0.0+0.5", "2 [Collectives] X all_reduce 4.0+2.0"]
    );
}

#[derive(Message)]
struct Packets {
    #[prost(message, repeated, tag = "1")]
    packets: Vec<TracePacket>,
}

/// The fields of Perfetto's messages that these tests read.
#[derive(Message)]
struct TracePacket {
    #[prost(uint64, optional, tag = "8")]
    timestamp: Option<u64>,
    #[prost(message, optional, tag = "11")]
    track_event: Option<TrackEvent>,
}

#[derive(Message)]
struct TrackEvent {
    #[prost(int32, tag = "9")]
    kind: i32,
    #[prost(fixed64, repeated, packed = "false", tag = "47")]
    flow_ids: Vec<u64>,
    #[prost(fixed64, repeated, packed = "false", tag = "48")]
    terminating_flow_ids: Vec<u64>,
}

const SLICE_END: i32 = 2;

fn packets(recordings: &[Recording], overlay: &Overlay) -> Vec<TracePacket> {
    Packets::decode(&written(recordings, "a.pftrace", &Excerpt::default(), overlay)[..]).unwrap().packets
}

#[test]
fn in_the_protobuf_a_flow_reaches_a_slice_that_began_earlier_at_its_end() {
    let (recordings, overlay) = analysed();
    let flows = packets(&recordings, &overlay).into_iter().filter_map(|packet| {
        let (time, event) = (packet.timestamp?.cast_signed() - EPOCH, packet.track_event?);
        let ids = (event.flow_ids, event.terminating_flow_ids);
        (ids != (vec![], vec![])).then_some((time, event.kind == SLICE_END, ids))
    });
    assert_eq!(flows.collect::<Vec<_>>(), [(6000, true, (vec![], vec![1])), (4000, false, (vec![1], vec![]))]);
}

#[test]
fn times_before_zero_are_shifted_for_perfetto_and_exact_in_json() {
    let mut early = recording(0, -EPOCH - 500..-EPOCH + 500);
    early.tables.steps.start_ns.set(0, RankTime(-700));
    let times: Vec<_> =
        packets(std::slice::from_ref(&early), &Overlay::default()).iter().filter_map(|it| it.timestamp).collect();
    assert_eq!(times, [0, 9000, 200, 1200]);
    round_trip(&[early]);
}

#[test]
fn impossible_times_are_left_out_and_counted() {
    let mut recording = recording(0, 1000..2000);
    for (start_ns, duration) in [(RankTime(i64::MAX), 1), (RankTime(i64::MIN + 1), 1), (at(5), -1), (at(5), i64::MAX)] {
        recording.tables.spans.push(Span { start_ns, duration_ns: lasting(duration), ..Span::default() });
    }
    let (again, warnings) = import(&written(&[recording], "a.json", &Excerpt::default(), &Overlay::default())).unwrap();
    assert_eq!(again[0].tables.row_count(), 2);
    assert_eq!(warnings, ["rank 0: 4 row(s) with an impossible time were not exported"]);
}

#[test]
fn a_bad_clock_or_an_interruption_writes_nothing() {
    let (folder, trace) = (tempfile::tempdir().unwrap(), Trace::from_recordings(vec![recording(0, 1000..2000)]));
    let (path, interrupt) = (folder.path().join("a.json"), marey_format::internal::Interrupt::default());
    let progress = Progress::stopped_by(interrupt.clone());
    let overlay =
        Overlay { clocks: [(0, ClockMap { rate: -1.0, ..ClockMap::default() })].into(), ..Overlay::default() };
    let error = export(&trace, &path, &Excerpt::default(), &overlay, &progress).unwrap_err();
    assert!(error.to_string().ends_with("the clock of process 0 has the rate -1"), "{error}");
    interrupt.raise();
    assert!(matches!(
        export(&trace, &path, &Excerpt::default(), &Overlay::default(), &progress),
        Err(Error::Cancelled)
    ));
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}
