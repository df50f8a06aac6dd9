use marey_diagnose::{Change, Diff, Gate, Selection, Side, Trend, analyze, diff};
use marey_format::Trace;
use marey_format::internal::{Kernel, NameId, Nanos, Recording, Span, Step, Table, words};
use marey_sketch::gpu::{self, Witness};
use marey_sketch::{Random, change_rows, move_to_another_host, record};

fn job(steps: i64, program: impl Fn(usize, i64) -> String) -> Vec<Recording> {
    record(4, steps, true, program)
}

fn steady(program: &str) -> Vec<Recording> {
    job(13, |_, _| program.to_owned())
}

fn compare(before: Vec<Recording>, after: Vec<Recording>) -> Diff {
    compare_runs(vec![before], vec![after])
}

fn gate(before: &str, after: &str) -> Gate {
    compare(steady(before), steady(after)).gate.unwrap()
}

fn compare_runs(before: Vec<Vec<Recording>>, after: Vec<Vec<Recording>>) -> Diff {
    let [before, after] = [before, after].map(|side| side.into_iter().map(Trace::from_recordings).collect::<Vec<_>>());
    let ([before, after], all) = ([&before, &after].map(Vec::from_iter), Selection::default());
    diff(Side { traces: &before, selection: &all }, Side { traces: &after, selection: &all }, Some(5.0)).unwrap()
}

/// A run for each length of step.
fn runs(lengths: &[i64]) -> Vec<Vec<Recording>> {
    lengths.iter().map(|length| record(1, 7, true, |_, _| format!("work {length}"))).collect()
}

/// 41 steps of 20 ms. Every so many steps, a span of this kind takes 130 ms more.
fn pausing(every: i64, kind: NameId) -> Vec<Recording> {
    let mut recordings = job(41, |_, step| if step % every == 3 { "work 20, gc 130" } else { "work 20" }.to_owned());
    for recording in &mut recordings {
        let relabel = |row: Span| if row.kind == words::GC { Span { kind, ..row } } else { row };
        change_rows(&mut recording.tables.spans, relabel);
    }
    recordings
}

/// With each change in milliseconds.
fn significant(changes: &[Change]) -> Vec<(&str, i64)> {
    let changes = changes.iter().filter(|change| change.significant == Some(true));
    changes.map(|change| (change.name.as_str(), change.change_ns.0 / 1_000_000)).collect()
}

#[test]
fn one_ranks_loader_is_named_and_the_others_waiting_is_not() {
    let slow = job(13, |rank, _| format!("load {}, work 20, all_reduce 2", if rank == 2 { 13 } else { 3 }));
    let result = compare(steady("load 3, work 20, all_reduce 2"), slow);
    assert_eq!((result.verdict, result.gate, result.change_percent), (Trend::Slower, Some(Gate::Failed), 40.0));
    assert_eq!((significant(&result.kinds), result.kinds[0].rank), (vec![("data_loading", 10)], Some(2)));
    assert_eq!(significant(&result.collectives), []);
    let text = result.to_string();
    assert!(
        text.split_whitespace().collect::<Vec<_>>().join(" ").contains("in data loading on rank 2, from 3.0 to 13 ms")
    );
    assert!(text.lines().all(|line| line.len() <= 80), "{text}");
}

#[test]
fn operators_and_collectives_are_listed_with_their_calls_largest_first() {
    let result = compare(steady("work 20, work 20, all_reduce 2"), steady("work 20, all_reduce 7"));
    assert_eq!((result.verdict, result.gate), (Trend::Faster, Some(Gate::Passed)));
    assert_eq!(significant(&result.kinds), [("compute", -20), ("communication", 5)]);
    assert_eq!(significant(&result.collectives), [("all_reduce", 5)]);
    let Change { name, before_calls, after_calls, rank, .. } = &result.operators[0];
    assert_eq!((name.as_str(), *before_calls, *after_calls, *rank), ("aten::mm", Some(2.0), Some(1.0), None));
}

#[test]
fn a_replaced_kernel_shows_on_both_sides() {
    let with_kernel = |name: &str, length: i64| {
        let mut recordings = record(1, 13, true, |_, _| "work 20".to_owned());
        let tables = &mut recordings[0].tables;
        let (name, duration_ns) = (tables.names.intern(name), Some(Nanos::from_millis(length)));
        for Step { step, start_ns, .. } in tables.steps.rows() {
            let row = Kernel { step, start_ns: Some(start_ns), duration_ns, name, ..Kernel::default() };
            tables.kernels.push(Kernel { kind: words::KERNEL, device: Some(0), stream: Some(7), ..row });
        }
        recordings
    };
    let result = compare(with_kernel("flash", 4), with_kernel("naive", 9));
    assert_eq!(significant(&result.kernels), [("naive", 9), ("flash", -4)]);
    assert_eq!(significant(&result.kinds)[0], ("compute", 5));
    let untraced = compare(with_kernel("flash", 4), record(1, 13, true, |_, _| "work 20".to_owned()));
    assert_eq!((untraced.gate, untraced.kernels.len()), (Some(Gate::Inconclusive), 0));
}

#[test]
fn the_gate_passes_under_the_threshold_fails_over_it_and_cannot_decide_across_it() {
    let small = compare(steady("work 100"), steady("work 100, python 4"));
    assert_eq!((small.verdict, small.gate), (Trend::Slower, Some(Gate::Passed)));
    assert_eq!(gate("work 100", "work 100, python 6"), Gate::Failed);

    let drifting = |first: i64| job(13, move |_, step| format!("work 100, python {}", first + 2 * step));
    let unclear = compare(drifting(0), drifting(10));
    assert!(unclear.change_percent > 5.0);
    assert_eq!((unclear.verdict, unclear.gate), (Trend::WithinNoise, Some(Gate::Inconclusive)));
    assert!(unclear.reason.unwrap().contains("the steps vary so much"));
}

#[test]
fn one_run_a_side_fails_where_only_the_code_can_be_the_cause() {
    let before = "load 2, work 40, python 10, all_reduce 8";
    for after in [
        "load 2, work 40, work 40, python 10, all_reduce 8",
        "load 2, heavy 100, python 10, all_reduce 8",
        "load 2, work 80, python 10, all_reduce 8",
        "load 2, work 40, python 20, all_reduce 8",
        "load 12, work 40, python 10, all_reduce 8",
        "load 2, work 40, python 10, sleep 10, all_reduce 8",
        "load 2, work 40, python 10, all_reduce 8, all_reduce 8",
        // The machine is slower or busier too.
        "load 2, work 60, python 45, all_reduce 8",
        "load 2, contended 40, python 10, sleep 40, all_reduce 8",
    ] {
        assert_eq!(gate(before, after), Gate::Failed, "{after}");
    }
}

#[test]
fn one_run_a_side_cannot_decide_where_the_machine_can_be_the_cause() {
    let before = "load 2, work 40, python 10, all_reduce 8";
    for after in [
        "load 3, work 60, python 15, all_reduce 8",
        "load 2, work 60, python 13, all_reduce 8",
        "load 3, contended 40, python 10, all_reduce 8",
        "load 2, work 40, python 10, all_reduce 30",
    ] {
        let result = compare(steady(before), steady(after));
        assert_eq!((result.verdict, result.gate), (Trend::Slower, Some(Gate::Inconclusive)), "{after}");
        assert!(result.reason.unwrap().contains("a slower or busier machine would look the same; record three runs"));
    }
    let one_slow_host =
        job(13, |rank, _| if rank == 2 { before.replace("40, python 10", "60, python 15") } else { before.into() });
    assert_eq!(compare(steady(before), one_slow_host).gate, Some(Gate::Inconclusive));
}

#[test]
fn a_better_machine_does_not_get_slower_code_through_and_faster_code_passes() {
    assert_eq!(gate("contended 40, python 10", "work 40, python 30"), Gate::Inconclusive);
    assert_eq!(gate("work 80, python 20", "work 40, work 40, python 10"), Gate::Inconclusive);
    assert_eq!(gate("work 80, python 20", "work 40, python 10"), Gate::Passed);
    assert_eq!(gate("work 80, python 20", "work 30, python 20"), Gate::Passed);
}

#[test]
fn without_operators_further_computing_may_be_the_machines_and_a_sleep_is_not() {
    let light = |program: &str| record(1, 13, false, |_, _| program.to_owned());
    assert_eq!(compare(light("work 40"), light("work 40, python 20")).gate, Some(Gate::Inconclusive));
    assert_eq!(compare(light("work 40"), light("work 40, sleep 20")).gate, Some(Gate::Failed));
    let periodic = record(1, 41, false, |_, step| format!("work {}", if step % 5 == 0 { 300 } else { 40 }));
    assert_eq!(compare(light("work 40"), periodic).gate, Some(Gate::Failed));
}

#[test]
fn waiting_for_a_rank_that_is_not_in_the_trace_is_not_the_codes() {
    let first_rank = |program: &str| steady(program).into_iter().take(1).collect::<Vec<_>>();
    let gate = |after: &str| compare(first_rank("load 2, work 40, all_reduce 8"), first_rank(after)).gate.unwrap();
    assert_eq!(gate("load 2, work 40, all_reduce 28"), Gate::Inconclusive);
    assert_eq!(gate("load 22, work 40, all_reduce 8"), Gate::Failed);
}

#[test]
fn a_gpu_and_its_host_each_have_their_own_speed() {
    let on_gpus = |program: &str| gpu::record(2, 13, Witness::Full, |_, _| program.to_owned());
    let gate = |after: &str| compare(on_gpus("python 1, kernels 10 4, sync"), on_gpus(after)).gate.unwrap();
    assert_eq!(gate("python 1, kernels 10 6, sync"), Gate::Inconclusive);
    assert_eq!(gate("python 1, kernels 12 4, sync"), Gate::Failed);
    assert_eq!(gate("python 1, heavy 10 6, sync"), Gate::Failed);
}

#[test]
fn pauses_that_leave_the_median_alone_fail_the_gate_and_are_named() {
    for (kind, name) in [
        (words::GC, "gc"),
        (words::EVALUATION, "evaluation"),
        (words::CHECKPOINT, "checkpoint"),
        (words::RECOMPILATION, "recompilation"),
        (words::ANNOTATION, "host"),
    ] {
        let result = compare(job(41, |_, _| "work 20".to_owned()), pausing(5, kind));
        assert_eq!((result.change_percent, result.mean_change_percent), (0.0, 130.0), "{name}");
        assert_eq!((result.verdict, result.gate), (Trend::Slower, Some(Gate::Failed)), "{name}");
        assert!(result.gate_reason.as_ref().unwrap().starts_with("the mean step is over 5% slower"));
        assert!(result.to_string().starts_with("Slower in the mean step. "), "{result}");
        assert_eq!(significant(&result.kinds), [(name, 26)]);
    }
}

#[test]
fn pauses_that_both_sides_have_pass_and_more_frequent_ones_fail() {
    let evaluating = |every: i64| pausing(every, words::EVALUATION);
    assert_eq!(compare(evaluating(5), evaluating(5)).gate, Some(Gate::Passed));
    assert_eq!(compare(evaluating(20), evaluating(4)).gate, Some(Gate::Failed));
    // One pause may be the machine's.
    assert_eq!(compare(steady("work 20"), pausing(100, words::ANNOTATION)).gate, Some(Gate::Inconclusive));
}

#[test]
fn the_median_and_the_mean_are_those_of_analyze() {
    let result = compare(pausing(5, words::EVALUATION), steady("work 20"));
    let analysis = analyze(&Trace::from_recordings(pausing(5, words::EVALUATION)), &Selection::default()).unwrap();
    assert_eq!((result.before_step_ns, result.before_mean_step_ns), (Nanos::from_millis(20), Nanos::from_millis(46)));
    assert_eq!(result.before_step_ns, analysis.measured_step_ns);
    assert_eq!(result.before_mean_step_ns, analysis.wall_time.unwrap().mean_step_ns);
}

#[test]
fn no_interval_takes_away_more_time_than_there_was() {
    let erratic = job(7, |_, step| format!("work {}", [10, 10, 400, 30, 900, 60, 200][step as usize]));
    let result = compare(erratic, steady("work 20"));
    for (low, change) in
        [(result.low_percent, result.change_percent), (result.mean_low_percent, result.mean_change_percent)]
    {
        assert!(-100.0 < low.unwrap() && low.unwrap() < change, "{low:?}");
    }
    assert_eq!(result.kinds[0].low_ns, Some(Nanos(0) - result.kinds[0].before_ns));
}

#[test]
fn a_run_that_lost_rows_gets_no_verdict() {
    let mut lossy = steady("work 20, python 20");
    lossy[1].process.losses.insert("events_dropped_because_a_ring_was_full".to_owned(), 900);
    let result = compare(steady("work 20"), lossy);
    assert_eq!((result.verdict, result.gate), (Trend::Inconclusive, Some(Gate::Inconclusive)));
    assert_eq!(result.reason.as_deref(), Some("a run after lacks some of its rows"));
    assert_eq!(significant(&result.kinds), []);
}

#[test]
fn a_communicating_kernel_is_listed_once_whichever_library_it_is_from() {
    let with_kernel = |length: f64| {
        let program = |_, _| "kernels 2 4, pair_reduce 3, sync, python 9".to_owned();
        let mut recordings = gpu::record(2, 13, Witness::Full, program);
        for Recording { tables, .. } in &mut recordings {
            let name = tables.names.intern("deep_ep::intranode::dispatch");
            for Step { step, start_ns, .. } in tables.steps.rows() {
                let (start_ns, duration_ns) =
                    (Some(start_ns + Nanos::from_millis(12)), Some(Nanos((length * 1e6) as i64)));
                let row = Kernel { step, start_ns, duration_ns, name, ..Kernel::default() };
                tables.kernels.push(Kernel { kind: words::KERNEL, device: Some(0), stream: Some(99), ..row });
            }
        }
        recordings
    };
    let result = compare(with_kernel(1.0), with_kernel(5.0));
    let names: Vec<_> = result.collectives.iter().map(|change| change.name.as_str()).collect();
    assert_eq!(names, ["deep_ep::intranode::dispatch", "all_reduce"]);
    assert_eq!(significant(&result.kernels), []);
}

#[test]
fn wandering_runs_of_one_job_seldom_differ_and_a_real_slowdown_is_still_found() {
    // Each step keeps nine tenths of the last one's deviation, which has a spread of about 4%.
    let wandering = |seed: u64, further: f64| {
        let (mut random, mut deviation) = (Random(seed), 0.0);
        let mut next = || {
            deviation = 0.9 * deviation + random.below(601) as f64 / 100.0 - 3.0;
            100.0 + deviation
        };
        let lengths: Vec<f64> = (0..61).map(|_| next()).collect();
        record(1, 31, true, |_, step| format!("work {}, python {further}", lengths[30 + step as usize]))
    };
    let pairs =
        |after: f64| (0..100).map(move |seed| compare(wandering(2 * seed, 0.0), wandering(2 * seed + 1, after)));
    let same: Vec<_> = pairs(0.0).collect();
    assert!(same.iter().filter(|result| result.change_percent > 5.0).count() >= 5);
    assert!(same.iter().filter(|result| result.low_percent > Some(5.0)).count() <= 1);
    assert!(same.iter().all(|result| result.gate != Some(Gate::Failed)));
    assert!(pairs(30.0).filter(|result| result.gate == Some(Gate::Failed)).count() >= 95);
}

#[test]
fn further_runs_show_how_runs_differ() {
    let gate = |before: &[i64], after: &[i64]| {
        let result = compare_runs(runs(before), runs(after));
        (result.gate.unwrap(), result.kinds[0].change_ns.0 / 1_000_000, result.kinds[0].significant.unwrap())
    };
    assert_eq!(gate(&[100], &[120]), (Gate::Inconclusive, 20, true));
    assert_eq!(gate(&[100, 118, 97], &[120]), (Gate::Inconclusive, 15, false));
    assert_eq!(gate(&[100, 118, 97], &[120, 99, 123]), (Gate::Inconclusive, 9, false));
    assert_eq!(gate(&[100, 103, 97], &[120, 117, 123]), (Gate::Failed, 20, true));
    assert_eq!(gate(&[100, 101, 99], &[101, 100, 102]), (Gate::Passed, 1, false));
    let crowded = (0..3).map(|_| record(1, 7, true, |_, _| "contended 100".to_owned())).collect();
    assert_eq!(compare_runs(runs(&[100, 101, 99]), crowded).gate, Some(Gate::Inconclusive));
}

#[test]
fn further_runs_show_nothing_of_a_machine_that_only_one_side_met() {
    let reason = |change: fn(&mut Recording)| {
        let mut after = runs(&[120, 117, 123]);
        after.iter_mut().flatten().for_each(change);
        let result = compare_runs(runs(&[100, 103, 97]), after);
        assert_eq!(result.gate, Some(Gate::Inconclusive));
        result.reason.unwrap()
    };
    assert!(reason(|run| move_to_another_host(run, Nanos::from_millis(3_600_000))).ends_with("record them in turn"));
    assert!(reason(|run| run.process.host = Some("other".to_owned())).ends_with("record both on the same one"));
}

#[test]
fn a_regular_pause_is_a_change_and_a_single_one_is_not() {
    let pausing =
        |every: i64| job(31, move |_, step| format!("work 20, gc {}", if step % every == 3 { 50 } else { 0 }));
    assert_eq!(significant(&compare(steady("work 20"), pausing(5)).kinds), [("gc", 10)]);
    assert_eq!(significant(&compare(steady("work 20"), pausing(100)).kinds), []);
}

#[test]
fn few_steps_and_unlike_recordings_do_not_pass() {
    let work = |_, _| "work 20".to_owned();
    for (after, reason) in [
        (job(5, work), "there are 12 steady step(s) before and 4 after, and each run needs 5"),
        (record(4, 13, false, work), "the runs differ in detail (full before, light after)"),
        (record(2, 13, true, work), "world size (4 before, 2 after)"),
    ] {
        let result = compare(steady("work 20"), after);
        assert_eq!((result.verdict, result.gate), (Trend::Inconclusive, Some(Gate::Inconclusive)));
        assert!(result.reason.as_ref().unwrap().contains(reason), "{:?}", result.reason);
        assert_eq!(significant(&result.operators), []);
    }
}

#[test]
fn the_full_steps_of_a_light_recording_are_not_taken_for_a_change_of_code() {
    let sampled = |full: i64| {
        let mut recordings = record(1, 13, false, |_, step| format!("work {}", if step == full { 90 } else { 20 }));
        let mark =
            |row: Step| Step { detail: if row.step == Some(full) { Some(words::FULL) } else { row.detail }, ..row };
        change_rows(&mut recordings[0].tables.steps, mark);
        recordings
    };
    let result = compare(sampled(99), sampled(10));
    assert_eq!((result.change_percent, result.gate), (0.0, Some(Gate::Inconclusive)));
    assert_eq!(result.kinds.iter().map(|kind| kind.change_ns.0).collect::<Vec<_>>(), [0]);
}

#[test]
fn changed_hosts_and_versions_are_listed_as_plain_text() {
    let mut moved = steady("work 20");
    moved[3].process.host = Some("spare\u{1b}[2J".to_owned());
    moved.iter_mut().for_each(|it| it.process.versions.extend([("torch".to_owned(), "2.9".to_owned())]));
    let result = compare(steady("work 20"), moved);
    let listed = "  - hosts (1 in common before, spare\\u{1b}[2J and 1 more after)\n  - torch version (not given before, 2.9 after)\n";
    assert!(result.to_string().ends_with(listed), "{result}");
    assert_eq!(result.gate, Some(Gate::Passed));
}
