//! Files of several megabytes are parsed in blocks, which start anywhere.

use marey_convert::{ImportOptions, Progress, import_with};
use marey_format::Trace;
use marey_format::internal::{TABLES, check};

use super::common::import_one;

const EVENTS: i64 = 24_000;

fn file(event: impl Fn(i64) -> String) -> String {
    let events: Vec<_> = (0..EVENTS).map(event).collect();
    format!(r#"{{"schemaVersion": 1, "traceEvents": [{}], "traceName": "t"}}"#, events.join(",\n"))
}

fn event(category: &str, name: &str, micros: i64, args: &str) -> String {
    let time = 5_000_000_000 + micros;
    format!(
        r#"{{"ph": "X", "cat": "{category}", "name": "{name}", "pid": 1, "tid": 1, "ts": {time}, "dur": 1, "args": {{{args}}}}}"#
    )
}

#[test]
fn what_only_looks_like_an_event_is_never_taken_for_one() {
    // Most blocks then start inside an argument, and just before a well-formed list of events.
    let decoys = vec![event("cpu_op", "decoy", 0, ""); 3].join(",");
    let imported = import_one(file(|at| event("cpu_op", "real", at, &format!(r#""inner": [{decoys}]"#))));
    assert_eq!(imported.names(), vec!["real"; EVENTS as usize]);
    assert_eq!(imported.warnings, [""; 0]);
}

#[test]
fn faults_are_mended_and_counted_in_whichever_block() {
    let name = |at: i64| if at % 5003 == 7 { format!(r#"say "{at}" now"#) } else { format!("op{at}") };
    let imported = import_one(file(|at| event("cpu_op", &name(at), at, "")));
    assert_eq!(imported.names(), (0..EVENTS).map(name).collect::<Vec<_>>());
    assert_eq!(imported.warnings, ["rank 0: 5 faults in the JSON were mended"]);
}

#[test]
fn events_of_one_moment_keep_their_order_across_blocks() {
    let imported = import_one(file(|at| event("cpu_op", &format!("op{at}"), 0, "")));
    assert_eq!(imported.names(), (0..EVENTS).map(|at| format!("op{at}")).collect::<Vec<_>>());
}

#[test]
fn rows_read_the_same_from_memory_and_from_parts() {
    let scratch = tempfile::tempdir().unwrap();
    let source = [scratch.path().join("trace.json")];
    let text = file(|at| match at % 3 {
        _ if at % 6000 == 0 => event("user_annotation", &format!("ProfilerStep#{}", at / 6000), at, ""),
        0 => event("cpu_op", &format!("op{}", at % 50), at, r#""Input Dims": [[2, 3]]"#),
        1 => event("cuda_runtime", "cudaLaunchKernel", at, &format!(r#""correlation": {at}"#)),
        _ => event("kernel", "gemm", at, &format!(r#""correlation": {}, "stream": {}"#, at - 1, at % 2)),
    });
    std::fs::write(&source[0], text).unwrap();
    let import = |name: &str, memory_bytes| {
        let folder = scratch.path().join(name);
        let options = ImportOptions { engine: None, memory_bytes };
        (import_with(options, &source, &folder, &Progress::default()).unwrap(), folder)
    };
    let contents = |trace: Trace| {
        let all: Vec<_> = TABLES.iter().map(|table| trace.batches(table.name).unwrap().0).collect();
        (all, trace.within(1..3).read(0).unwrap().tables.batch("kernels", 0, ""), trace.warnings().to_vec())
    };
    let has_parts = |folder: &std::path::Path| folder.join("spans").read_dir().unwrap().next().is_some();
    let expected = contents(Trace::open(import("saved", 0).1).unwrap());

    let (held, folder) = import("held", 1 << 30);
    assert!(!has_parts(&folder));
    assert_eq!(contents(Trace::open_holding(&folder, None, held.clone()).unwrap()), expected);
    held.write(&folder).unwrap();
    assert_eq!(check(&folder).unwrap().problems, [""; 0]);
    assert_eq!(contents(Trace::open(&folder).unwrap()), expected);

    let (held, folder) = import("past the budget", 1 << 20);
    assert!(has_parts(&folder));
    assert_eq!(contents(Trace::open_holding(&folder, None, held).unwrap()), expected);
}
