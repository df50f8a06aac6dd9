use expect_test::expect;
use marey_diagnose::{Selection, summary};
use marey_format::Trace;
use marey_format::internal::{Kernel, Nanos, RankTime, Table, words};
use marey_sketch::record;

fn trace() -> Trace {
    let mut recordings = record(2, 3, true, |_, _| "work 5, all_reduce 1".to_owned());
    let tables = &mut recordings[0].tables;
    let rows = [
        (0, "gemm", words::KERNEL, 0, 100),
        (0, "softmax", words::KERNEL, 50, 100),
        (0, "ncclDevKernel_AllReduce", words::KERNEL, 120, 80),
        (0, "HtoD", words::MEMCPY, 190, 30),
        (1, "", words::BUSY, 1000, 900),
    ];
    for (step, name, kind, start, duration) in rows {
        let (start_ns, duration_ns, merged) = (Some(RankTime(start)), Some(Nanos(duration)), kind == words::BUSY);
        let (busy_ns, kernel_count) = (merged.then_some(Nanos(600)), merged.then_some(40));
        let (step, name) = (Some(step), tables.names.intern(name));
        tables.kernels.push(Kernel {
            step,
            start_ns,
            duration_ns,
            name,
            kind,
            busy_ns,
            kernel_count,
            ..Kernel::default()
        });
    }
    Trace::from_recordings(recordings)
}

#[test]
fn overlapping_and_merged_kernels_are_totalled() {
    let text = summary(&trace(), &Selection::default()).unwrap().to_string();
    // An expectation loses the indent that all its lines share, so one line must have none.
    expect![[r#"
        summary
          rank  host  steps  its median step  collectives
             0  node      3           6.0 ms            3
             1  node      3           6.0 ms            3

          rank  kernels  kernel time  GPU busy  compute  communication  overlap
             0       43       880 ns    820 ns   750 ns          80 ns    30 ns
             1        0            0         0        0              0        0

          rank  GPU time  compute  exposed comm  memory  idle  comm hidden
             0     18 ms       0%            0%      0%  100%          38%
    "#]]
    .assert_eq(&format!("summary\n{text}"));
}

#[test]
fn ranks_and_steps_select() {
    let select = |rank, steps| summary(&trace(), &Selection { ranks: Some([rank].into()), steps: Some(steps) });
    expect![[r#"{"ranks":[{"rank":0,"host":"node","steps":1,"median_step_ns":6000000,"collective_count":1,"kernel_count":3,"kernel_ns":280,"gpu_busy_ns":220,"compute_ns":150,"comm_ns":80,"overlap_ns":30,"time_split":{"total_ns":6000000,"compute_ns":0,"exposed_comm_ns":0,"memory_ns":0,"idle_ns":6000000,"unknown_ns":0,"overlap_ns":0}}],"warnings":[],"warning_details":[]}"#]].assert_eq(&serde_json::to_string(&select(0, 0..1).unwrap()).unwrap());
    expect!["the trace has no rank 2; its ranks are from 0 to 1"].assert_eq(&select(2, 0..1).unwrap_err().to_string());
    expect!["the trace has none of the steps asked for; its steps are from 0 to 2"]
        .assert_eq(&select(0, 7..9).unwrap_err().to_string());
}
