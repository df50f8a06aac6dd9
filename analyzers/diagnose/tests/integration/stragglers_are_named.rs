//! Small jobs, and what is said of them.

use expect_test::{Expect, expect};
use marey_diagnose::{Changes, Selection, analyze, critical_path, stragglers, stragglers_so_far, what_if};
use marey_format::Trace;
use marey_format::internal::{Collective, Nanos, Recording, Span, Table, ThreadTime, words};
use marey_graph::StepNumber;
use marey_sketch::{change_rows, move_to_another_host, record, repeat};

const SOUND: &str = "load 1, work 20, launch 3, work 20, launch 3, wait, work 5";

/// The verdict, then each finding's ranks, cause and gain.
fn check(recordings: Vec<Recording>, expected: Expect) {
    let result = stragglers(&Trace::from_recordings(recordings), &Selection::default()).unwrap();
    let findings = result.findings.iter().map(|found| {
        format!(
            "\n{:?} {} {} us",
            found.ranks.iter().map(|rank| rank.0).collect::<Vec<_>>(),
            found.cause,
            found.gain_ns.0 / 1000
        )
    });
    expected.assert_eq(&format!("{:?}: {}{}\n", result.verdict, result.reason, findings.collect::<String>()));
}

fn job(programs: &[&str]) -> Vec<Recording> {
    record(programs.len(), 11, true, |rank, _| programs[rank].to_owned())
}

fn with(fault: &str) -> String {
    format!("{fault}, {SOUND}")
}

#[test]
fn the_analysis_puts_the_verdict_first() {
    let analysis = analyze(&repeat(&[SOUND, &with("load 50")], 11), &Selection::default()).unwrap();
    expect![[r#"
        Straggler: rank 1 spends 50 ms a step loading data while the others wait; fixing
        it takes the average step from 99 to 49 ms.
          At: DataLoader, 51 ms
          - rank 1: 51 ms loading data, against 1.0 ms on rank 0
          - behind in steps 1-10, of 10 steady steps
          Try: Give its DataLoader more workers or more prefetching, and check the
               storage and the shard that it reads.

        The median step takes 99 ms, over 10 steps (left out as warm-up: step 0). Their
        mean is 99 ms, and the 99th percentile 99 ms. The critical path, averaged over
        the steady steps:
            time  share  kind
           51 ms    52%  data loading
           45 ms    45%  compute
          3.0 ms     3%  transfer

        Waiting in an average step:
          rank  waits for others  keeps others waiting
             0             47 ms                     0
             1                 0                 47 ms

        More: marey explain data_loading
    "#]]
    .assert_eq(&analysis.to_string());
}

#[test]
fn the_path_runs_through_the_late_rank() {
    let path = critical_path(&repeat(&[&with("gc 30"), SOUND], 11), &Selection::default()).unwrap();
    expect![[r#"
        The critical path takes 79 ms a step, on average over 10 steps. Left out as
        warm-up: step 0.

          kind            time  share
          compute        45 ms    57%
          gc             30 ms    38%
          transfer      3.0 ms     4%
          data loading  1.0 ms     1%

          rank    time  share  slack
             0   71 ms    90%      0
             1  8.0 ms    10%  30 ms

          rank    time  kind          largest parts
             0   40 ms  compute       aten::mm
             0   30 ms  gc            generation 2
             1  5.0 ms  compute       aten::mm
             1  3.0 ms  transfer      all_reduce
             0  1.0 ms  data loading  DataLoader
    "#]]
    .assert_eq(&path.to_string());
}

#[test]
fn fixing_the_late_rank_gains_only_until_the_next_is_reached() {
    let trace = repeat(&[SOUND, &with("sleep 50"), &with("sleep 30"), SOUND], 11);
    let fix = |ranks: &[i32]| {
        what_if(&trace, &Selection::default(), &Changes { fixed_ranks: ranks.to_vec(), ..Changes::default() })
            .unwrap()
            .to_string()
    };
    expect![[r#"
        Fixing rank 1 takes the median step from 99 to 79 ms, and gains 20 ms a step on
        average.
          - rank 1 no longer loses time stalled off the CPU
        Fixing ranks 1 and 2 takes the median step from 99 to 49 ms, and gains 50 ms a
        step on average.
          - rank 1 no longer loses time stalled off the CPU
          - rank 2 no longer loses time stalled off the CPU
        Fixing rank 0 gains nothing. The median step takes 99 ms.
          - rank 0 shows no fault, and only gives up what it costs beyond its peers
    "#]]
    .assert_eq(&[fix(&[1]), fix(&[1, 2]), fix(&[0])].concat());
}

#[test]
fn each_cause_is_told_from_the_others() {
    let faulty = |program: &str| job(&[SOUND, program]);
    check(
        faulty(&with("gc 30")),
        expect![[r#"
            Stragglers: rank 1 spends 30 ms a step collecting garbage while the others wait; fixing it takes the average step from 79 to 49 ms
            [1] gc 30000 us
        "#]],
    );
    check(
        faulty(&with("sleep 30")),
        expect![[r#"
            Stragglers: rank 1 spends 30 ms a step stalled off the CPU while the others wait; fixing it takes the average step from 79 to 49 ms
            [1] host_stall 30000 us
        "#]],
    );
    check(
        faulty(&with("python 30")),
        expect![[r#"
            Stragglers: rank 1 spends 30 ms a step in code outside PyTorch's operators while the others wait; fixing it takes the average step from 79 to 49 ms
            [1] host_stall 30000 us
        "#]],
    );
    check(
        faulty(&SOUND.replace("work 20", "heavy 60")),
        expect![[r#"
            Stragglers: rank 1 spends 80 ms a step on extra work while the others wait; spreading the work takes the average step from 129 to 89 ms
            [1] more_work 40000 us
        "#]],
    );
    check(
        faulty(&SOUND.replace("work 20", "work 40")),
        expect![[r#"
            Stragglers: rank 1 spends 40 ms a step more on the same work while the others wait; fixing it takes the average step from 89 to 49 ms
            [1] slow_device 40000 us
        "#]],
    );
    check(
        faulty(&SOUND.replace("work", "contended")),
        expect![[r#"
            Stragglers: rank 1 spends 45 ms a step queueing for a CPU while the others wait; fixing it takes the average step from 94 to 49 ms
            [1] cpu_contention 45000 us
        "#]],
    );
}

#[test]
fn light_steps_name_pauses_but_cannot_say_why_work_is_slow() {
    let light = |program: &str| record(2, 11, false, |rank, _| [SOUND, program][rank].to_owned());
    check(
        light(&with("sleep 30")),
        expect![[r#"
            Stragglers: rank 1 spends 30 ms a step stalled off the CPU while the others wait; fixing it takes the average step from 79 to 49 ms
            [1] host_stall 30000 us
        "#]],
    );
    check(
        light(&SOUND.replace("work 20", "heavy 60")),
        expect![[r#"
            Stragglers: rank 1 spends 80 ms a step more at work while the others wait; fixing it takes the average step from 129 to 49 ms
            [1] unknown 80000 us
        "#]],
    );
}

#[test]
fn a_stall_is_not_named_without_run_queue_times() {
    let mut recordings = job(&[SOUND, &with("sleep 30")]);
    change_rows(&mut recordings[1].tables.thread_times, |row| ThreadTime { run_queue_ns: None, ..row });
    check(
        recordings,
        expect![[r#"
            Stragglers: rank 1 spends 30 ms a step stalled off the CPU while the others wait; fixing it takes the average step from 79 to 49 ms
            [1] unknown 30000 us
        "#]],
    );
}

#[test]
fn equally_slow_ranks_are_healthy() {
    check(
        job(&[&with("load 50"), &with("load 50")]),
        expect![[r#"
            Healthy: no rank holds up the others, over 10 steady steps on 2 ranks
        "#]],
    );
}

#[test]
fn a_pause_in_every_tenth_step_counts_and_a_single_one_does_not() {
    let pausing = |steps| {
        record(2, steps, true, |rank, step| if (rank, step % 10) == (0, 9) { with("gc 60") } else { SOUND.to_owned() })
    };
    check(
        pausing(41),
        expect![[r#"
            Stragglers: rank 0 spends 60 ms in 4 of 40 steps collecting garbage while the others wait; fixing it takes the average step from 55 to 49 ms
            [0] gc 6000 us
        "#]],
    );
    check(
        pausing(15),
        expect![[r#"
        Healthy: no rank holds up the others, over 14 steady steps on 2 ranks. In step 9, rank 0 spent 60 ms collecting garbage
    "#]],
    );
}

#[test]
fn a_pause_that_moves_between_ranks_is_found() {
    check(
        record(3, 13, true, |rank, step| if step % 3 == rank as i64 { with("gc 30") } else { SOUND.to_owned() }),
        expect![[r#"
            Stragglers: ranks 0-2 take turns to spend 30 ms in 4 of 12 steps collecting garbage and wait for each other; fixing it takes the average step from 79 to 49 ms
            [0, 1, 2] gc 30000 us
        "#]],
    );
}

#[test]
fn work_that_moves_between_ranks_is_not_called_healthy() {
    let program = |rank, step| if step % 2 == rank as i64 { with("heavy 60") } else { SOUND.to_owned() };
    check(
        record(2, 13, false, program),
        expect![[r#"
        Inconclusive: steps take 38% longer than with even ranks, but no rank is behind for one cause often enough to be named
    "#]],
    );
    check(
        record(2, 13, true, program),
        expect![[r#"
            Stragglers: ranks 0 and 1 take turns to have the most work, and the others wait; spreading the work takes the average step from 109 to 79 ms
            [0, 1] more_work 30000 us
        "#]],
    );
}

#[test]
fn most_ranks_may_be_at_fault() {
    check(
        job(&[&with("load 30"), &with("load 30"), SOUND, &with("load 30")]),
        expect![[r#"
            Stragglers: ranks 0, 1 and 3 spend up to 30 ms a step loading data while the others wait; fixing it takes the average step from 79 to 49 ms
            [0, 1, 3] data_loading 30000 us
        "#]],
    );
}

#[test]
fn two_faults_that_hide_each_other_are_both_found() {
    check(
        job(&[&with("load 30"), &with("gc 30"), SOUND]),
        expect![[r#"
            Stragglers: rank 0 spends 30 ms a step loading data while the others wait; another fault hides it, and fixing them all takes the average step from 79 to 49 ms
            [0] data_loading 0 us
            [1] gc 0 us
        "#]],
    );
}

#[test]
fn waiting_that_is_stamped_late_is_no_stall() {
    let mut recordings =
        record(2, 11, true, |rank, _| ["", "load 50, "][rank].to_owned() + "work 20, all_reduce 2, work 5");
    let later =
        |row: Collective| Collective { duration_ns: row.duration_ns.map(|time| time + Nanos::from_millis(3)), ..row };
    change_rows(&mut recordings[0].tables.collectives, later);
    let waiting = stragglers(&Trace::from_recordings(recordings.clone()), &Selection::default()).unwrap().ranks;
    assert_eq!(waiting[0].wait_ns, Nanos::from_millis(50));
    check(
        recordings,
        expect![[r#"
            Stragglers: rank 1 spends 50 ms a step loading data while the others wait; fixing it takes the average step from 77 to 27 ms
            [1] data_loading 50000 us
        "#]],
    );
}

#[test]
fn queue_time_that_is_read_late_is_no_stall() {
    let mut recordings = job(&["work 20, launch 1, wait", "contended 20, launch 1, wait"]);
    // The reading at each launch misses the last 15 ms of queueing, and the one at the mark catches up.
    let mut readings = 0;
    change_rows(&mut recordings[1].tables.thread_times, |row| {
        readings += 1;
        let missed = Nanos::from_millis(if readings % 2 == 0 { 15 } else { 0 });
        ThreadTime { run_queue_ns: row.run_queue_ns.map(|queued| queued - missed), ..row }
    });
    check(
        recordings,
        expect![[r#"
        Stragglers: rank 1 spends 20 ms a step queueing for a CPU while the others wait; fixing it takes the average step from 41 to 22 ms
        [1] cpu_contention 19000 us
    "#]],
    );
}

#[test]
fn short_sleeps_on_both_ranks_are_no_finding() {
    let program = |rank, step| with(if (step % 3 == 0) == (rank == 0) { "sleep 3" } else { "sleep 0" });
    check(
        record(2, 31, true, program),
        expect![[r#"
        Healthy: no rank holds up the others, over 30 steady steps on 2 ranks
    "#]],
    );
}

#[test]
fn slow_steps_are_warm_up_only_when_the_job_begins() {
    let warm_up = |first: i64| {
        let mut recordings = record(1, 12, true, |_, step| with(if step < 3 { "gc 60" } else { "gc 1" }));
        change_rows(&mut recordings[0].tables.steps, |mut row| {
            row.step = row.step.map(|step| step + first);
            row
        });
        analyze(&Trace::from_recordings(recordings), &Selection::default()).unwrap().warm_up_steps
    };
    assert_eq!(warm_up(0), [0, 1, 2].map(StepNumber));
    assert_eq!(warm_up(100), [StepNumber(100)]);
}

const FIRST_STAGE: &str = "load 1, work 10, send 1, work 10, send 1, recv 1, work 20, recv 1, work 20";
const LAST_STAGE: &str = "recv 0, work 12, recv 0, work 36, send 0, work 24, send 0";

#[test]
fn stages_of_a_pipeline_are_not_peers() {
    check(
        job(&[FIRST_STAGE, LAST_STAGE]),
        expect![[r#"
            Healthy: no rank holds up the others, over 10 steady steps on 2 ranks. Ranks whose work differs, such as a pipeline's stages, were compared only in their pauses and in operators that they share
        "#]],
    );
    check(
        job(&[FIRST_STAGE, &LAST_STAGE.replace("work 36", "work 200")]),
        expect![[r#"
        Inconclusive: rank 1 works 236 ms a step against 60 ms on the others, and has no peer to show whether it has more to do or is slow
    "#]],
    );
    check(
        job(&[FIRST_STAGE, &LAST_STAGE.replace("work 36", "sleep 40, work 36")]),
        expect![[r#"
            Stragglers: rank 1 spends 40 ms a step stalled off the CPU while the others wait; fixing it takes the average step from 147 to 107 ms
            [1] host_stall 40000 us
        "#]],
    );
}

#[test]
fn operators_tell_a_heavy_stage_from_a_slow_one() {
    let first = "work 10, send 1, work 10, send 1, recv 1, work 20, recv 1, work 20";
    let last = |work: &str| format!("recv 0, {work} 30, recv 0, {work} 30, {work} 60, send 0, {work} 60, send 0");
    check(
        job(&[first, &last("heavy")]),
        expect![[r#"
        Stragglers: stage 1 (rank 1) has 60 ms more work a step than the stages' mean, and the others wait; evening out the stages takes the average step from 214 to 184 ms
        [1] stage_imbalance 30000 us
    "#]],
    );
    check(
        job(&[first, &last("work")]),
        expect![[r#"
        Stragglers: rank 1 spends 120 ms a step more on the same work while the others wait; fixing it takes the average step from 214 to 94 ms
        [1] slow_device 120000 us
    "#]],
    );
}

#[test]
fn blame_goes_to_where_the_waiting_began() {
    let trace = repeat(&["sleep 50, work 1, send 1", "recv 0, work 1, send 2", "recv 1, work 1"], 11);
    expect![[r#"
        Straggler: rank 0 spends 50 ms a step stalled off the CPU while the others wait;
        fixing it takes the average step from 52 to 3.0 ms.
          - rank 0: 50 ms stalled off the CPU, against 0 on ranks 1 and 2, whose work
            differs
          - it sleeps outside any recorded span, and not for a communication
          - behind in steps 1-10, of 10 steady steps
          Try: Look for logging, file or network access, locks or Python code that only
               this rank runs. Do it less often, or in the background.

        Waiting in an average step:
          rank  waits for others  keeps others waiting, summed over them
             0                 0                                   98 ms
             1             49 ms                                  1.0 ms
             2             50 ms                                       0

        The collectives that take the most time, each:
          operation  ranks    size  count  pending  transfer  bus bandwidth
          send           2  1.0 kB     20    25 ms    1.0 ms       1.0 MB/s

        Steps take 2.27 times as long as with all costs spread evenly.
    "#]]
    .assert_eq(&stragglers(&trace, &Selection::default()).unwrap().to_string());
}

#[test]
fn a_skewed_clock_does_not_move_the_blame() {
    let mut recordings = job(&[SOUND, &with("load 10")]);
    move_to_another_host(&mut recordings[0], Nanos::from_millis(20));
    let result = stragglers(&Trace::from_recordings(recordings), &Selection::default()).unwrap();
    expect![[r#"[{"rank":0,"wait_ns":10000000,"blame_ns":0,"clock_offset_ns":0,"clock_error_ns":0},{"rank":1,"wait_ns":0,"blame_ns":10000000,"clock_offset_ns":-20000000,"clock_error_ns":0}]"#]].assert_eq(&serde_json::to_string(&result.ranks).unwrap());
}

#[test]
fn a_send_that_is_noted_after_it_was_received_is_still_matched() {
    let mut recordings = job(&["work 20, send 1, work 9", "recv 0, work 5"]);
    let late = Nanos::from_millis(5);
    change_rows(&mut recordings[0].tables.collectives, |row| Collective {
        start_ns: row.start_ns.map(|start| start + late),
        ..row
    });
    let result = stragglers(&Trace::from_recordings(recordings), &Selection::default()).unwrap();
    assert!(result.warnings.is_empty(), "{:?}", result.warnings);
}

#[test]
fn messages_in_both_directions_place_a_clock_and_in_one_do_not() {
    let apart = |programs: &[&str]| {
        let mut recordings = job(programs);
        move_to_another_host(&mut recordings[1], Nanos::from_millis(20));
        stragglers(&Trace::from_recordings(recordings), &Selection::default()).unwrap()
    };
    let fit = &apart(&[FIRST_STAGE, LAST_STAGE]).ranks[1];
    assert_eq!((fit.clock_offset_ns, fit.clock_error_ns), (Some(Nanos::from_millis(20)), Some(Nanos::from_millis(1))));
    expect!["the clock of rank 1 could not be fitted: it shares too few barriers or messages with others; 20 of 20 communications could not be matched with another rank's"].assert_eq(&apart(&["work 5, send 1", "recv 0, work 5"]).reason);
}

#[test]
fn a_missing_rank_leaves_findings_but_no_verdict() {
    let mut recordings = job(&[SOUND, &with("load 50"), SOUND]);
    recordings.pop();
    check(
        recordings.clone(),
        expect![[r#"
            Inconclusive: only 2 of 3 ranks are in the analysis, so waiting for the others cannot be told from transfer
            [1] data_loading 50000 us
        "#]],
    );
    expect!["rank 2 did not send a history in time"]
        .assert_eq(&stragglers_so_far(recordings, &[2], Default::default()).reason);
    expect![[r#"
        Inconclusive: no rank has finished a recorded step.
    "#]]
    .assert_eq(&stragglers_so_far(Vec::new(), &[], Default::default()).to_string());
}

#[test]
fn one_rank_is_no_straggler_and_few_steps_prove_nothing() {
    check(
        job(&[&with("load 50")]),
        expect![[r#"
        Healthy: the job has one rank, so nobody waits for another
    "#]],
    );
    check(
        record(2, 3, true, |rank, _| with(["gc 1", "gc 50"][rank])),
        expect![[r#"
            Inconclusive: 2 steady steps cannot tell a straggler from chance; it takes 4. Most waiting begins with rank 1
        "#]],
    );
}

#[test]
fn steps_of_unlike_detail_are_not_compared() {
    let slower_while_full = |rank, step| if rank == 1 && step < 10 { with("python 20") } else { SOUND.to_owned() };
    let mut recordings = record(2, 20, false, slower_while_full);
    change_rows(&mut recordings[1].tables.steps, |mut row| {
        row.detail = row.detail.filter(|_| row.step >= Some(10)).or(Some(words::FULL));
        row
    });
    check(
        recordings,
        expect![[r#"
        Healthy: no rank holds up the others, over 10 steady steps on 2 ranks
    "#]],
    );
}

#[test]
fn a_trace_without_marks_is_one_step() {
    let mut recordings = job(&[SOUND, SOUND]);
    recordings.iter_mut().for_each(|recording| recording.tables.steps.truncate(0));
    let path = critical_path(&Trace::from_recordings(recordings), &Selection::default()).unwrap();
    let steps: Vec<_> = path.steps.iter().map(|step| (step.step, step.duration_ns)).collect();
    assert_eq!(steps, [(StepNumber(0), Nanos::from_millis(11 * 49))]);
}

#[test]
fn names_cannot_drive_the_terminal() {
    let mut recordings = job(&[SOUND]);
    let name = recordings[0].tables.names.intern("aten::\u{1b}[2Jmm");
    change_rows(&mut recordings[0].tables.spans, |row| Span { name, ..row });
    let text = critical_path(&Trace::from_recordings(recordings), &Selection::default()).unwrap().to_string();
    assert!(text.contains(r"aten::\u{1b}[2Jmm") && !text.contains('\u{1b}'), "{text}");
}
