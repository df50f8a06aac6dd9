use marey_diagnose::{Change, Diff, Gate, Selection, Trend, diff};
use marey_format::Trace;
use marey_format::internal::{Kernel, Nanos, Recording, Step, Table, words};
use marey_graph::sketch::{Random, change_rows, record};

fn job(steps: i64, program: impl Fn(usize, i64) -> String) -> Vec<Recording> {
    record(4, steps, true, program)
}

fn steady(program: &str) -> Vec<Recording> {
    job(13, |_, _| program.to_owned())
}

fn compare(before: Vec<Recording>, after: Vec<Recording>) -> Diff {
    let (before, after, all) = (Trace::from_recordings(before), Trace::from_recordings(after), Selection::default());
    diff((&[&before], &all), (&[&after], &all), Some(5.0)).unwrap()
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
fn the_gate_fails_only_when_the_whole_interval_is_over_the_threshold() {
    let small = compare(steady("work 100"), steady("work 104"));
    assert_eq!((small.verdict, small.gate), (Trend::Slower, Some(Gate::Passed)));
    assert_eq!(compare(steady("work 100"), steady("work 106")).gate, Some(Gate::Failed));

    let drifting = |first: i64| job(13, move |_, step| format!("work {}", first + 2 * step));
    let unclear = compare(drifting(100), drifting(110));
    assert!(unclear.change_percent > 5.0);
    assert_eq!((unclear.verdict, unclear.gate), (Trend::WithinNoise, Some(Gate::Passed)));
    assert!(unclear.warnings.iter().any(|warning| warning.contains("not ruled out")));
}

#[test]
fn wandering_runs_of_one_job_seldom_differ_and_a_real_slowdown_is_still_found() {
    // Each step keeps nine tenths of the last one's deviation, which has a spread of about 4%.
    let wandering = |seed: u64, usual: f64| {
        let (mut random, mut deviation) = (Random(seed), 0.0);
        let mut next = || {
            deviation = 0.9 * deviation + random.below(601) as f64 / 100.0 - 3.0;
            usual + deviation
        };
        let lengths: Vec<f64> = (0..61).map(|_| next()).collect();
        record(1, 31, true, |_, step| format!("work {}", lengths[30 + step as usize]))
    };
    let pairs =
        |after: f64| (0..100).map(move |seed| compare(wandering(2 * seed, 100.0), wandering(2 * seed + 1, after)));
    let same: Vec<_> = pairs(100.0).collect();
    assert!(same.iter().filter(|result| result.change_percent > 5.0).count() >= 5);
    assert!(same.iter().filter(|result| result.gate == Some(Gate::Failed)).count() <= 1);
    assert!(pairs(130.0).filter(|result| result.gate == Some(Gate::Failed)).count() >= 95);
}

#[test]
fn further_runs_show_how_runs_differ() {
    let gate = |before: &[i64], after: &[i64]| {
        let run = |length: &i64| Trace::from_recordings(record(1, 7, true, |_, _| format!("work {length}")));
        let [before, after] = [before, after].map(|side| side.iter().map(run).collect::<Vec<_>>());
        let ([before, after], all) = ([&before, &after].map(Vec::from_iter), Selection::default());
        let result = diff((&before, &all), (&after, &all), Some(5.0)).unwrap();
        (result.gate.unwrap(), result.kinds[0].change_ns.0 / 1_000_000, result.kinds[0].significant.unwrap())
    };
    assert_eq!(gate(&[100], &[120]), (Gate::Failed, 20, true));
    assert_eq!(gate(&[100, 118, 97], &[120]), (Gate::Passed, 15, false));
    assert_eq!(gate(&[100, 118, 97], &[120, 99, 123]), (Gate::Passed, 9, false));
    assert_eq!(gate(&[100, 103, 97], &[120, 117, 123]), (Gate::Failed, 20, true));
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
fn the_full_steps_of_a_light_recording_are_left_out() {
    let sampled = |full: i64| {
        let mut recordings = record(1, 13, false, |_, step| format!("work {}", if step == full { 90 } else { 20 }));
        let mark =
            |row: Step| Step { detail: if row.step == Some(full) { Some(words::FULL) } else { row.detail }, ..row };
        change_rows(&mut recordings[0].tables.steps, mark);
        recordings
    };
    let result = compare(sampled(10), sampled(99));
    assert_eq!((result.before_steps, result.after_steps, result.high_percent), (11, 12, Some(0.0)));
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
