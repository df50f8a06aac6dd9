//! Records a few steps of a Rust program and reads them back: `cargo run --example spans -- runs/rust`

use std::collections::BTreeMap;
use std::time::Duration;

use marey_collector::{Recorder, span};
use marey_format::Trace;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let folder = std::env::args_os().nth(1).ok_or("give a folder to record into")?;
    for (name, total_ns) in record_and_total(folder.as_ref())? {
        println!("{name}: {:.1} ms", total_ns as f64 / 1e6);
    }
    Ok(())
}

fn record_and_total(folder: &std::path::Path) -> Result<BTreeMap<String, i64>, Box<dyn std::error::Error>> {
    let recorder = Recorder::start(folder)?;
    for _ in 0..5 {
        for (name, millis) in [("load", 2), ("compute", 6)] {
            let _span = span(name);
            std::thread::sleep(Duration::from_millis(millis));
        }
        recorder.step();
    }
    recorder.finish()?;

    let mut totals = BTreeMap::new();
    for span in Trace::open(folder)?.events("spans")?.rows {
        *totals.entry(span.name.unwrap_or_default().to_string()).or_default() += span.duration_ns.unwrap_or(0);
    }
    Ok(totals)
}

#[test]
fn it_reads_back_the_time_that_it_slept() {
    let totals = record_and_total(tempfile::tempdir().unwrap().path()).unwrap();
    assert_eq!(totals.keys().collect::<Vec<_>>(), ["compute", "load"]);
    assert!(totals["load"] >= 10_000_000 && totals["compute"] >= 30_000_000);
}
