//! Properties of the graph and its replay, on generated jobs.

use marey_format::Trace;
use marey_format::internal::{Nanos, Recording, Span, Table, words};
use marey_graph::{Cost, Edits, Job, ProcessIndex, RankNumber, Selection, Skeleton, StepNumber, query};
use marey_sketch::{self as sketch, Random, move_to_a_drifting_host, move_to_another_host};

const SEEDS: std::ops::Range<u64> = 0..60;

/// On Gloo for one seed in three, and otherwise on GPUs.
fn random_job(seed: u64) -> Vec<Recording> {
    if seed.is_multiple_of(3) { sketch::random_job(seed) } else { sketch::gpu::random_job(seed) }
}

fn job(trace: &Trace) -> Job<'_> {
    Job::new(trace, &Selection::default()).unwrap()
}

fn random_edits(job: &Job, seed: u64, largest_percent: usize) -> Edits {
    let (mut random, mut edits) = (Random(seed), Edits::default());
    for _ in 0..60 {
        let edit = edits.process(random.below(job.processes().len()).into());
        edit.scale(
            StepNumber(random.below(8) as i64),
            Cost::ALL[random.below(6)],
            random.below(largest_percent) as f64 / 100.0,
        );
    }
    edits.scales.push(("*mm".to_owned(), random.below(largest_percent) as f64 / 100.0));
    edits.transfer_factor = Some(random.below(largest_percent) as f64 / 100.0);
    edits.without_synchronisation = random.below(2) == 0;
    edits
}

#[test]
fn an_unedited_replay_gives_back_the_recording() {
    for seed in SEEDS {
        let recordings = random_job(seed);
        let latest_mark = |step: usize| {
            let rows = recordings.iter().map(|recording| recording.tables.steps.row(step));
            let kernels = recordings.iter().flat_map(|recording| recording.tables.kernels.rows());
            let ends = kernels
                .filter(|row| row.step == Some(step as i64))
                .map(|row| row.start_ns.unwrap() + row.duration_ns.unwrap());
            rows.map(|row| row.start_ns + row.duration_ns.unwrap()).chain(ends).max().unwrap()
        };
        let start = recordings[0].tables.steps.row(0).start_ns;
        let edges: Vec<_> = [start].into_iter().chain((0..8).map(latest_mark)).collect();
        let recorded: Vec<_> = edges.windows(2).map(|pair| pair[1] - pair[0]).collect();
        let trace = Trace::from_recordings(recordings);
        let job = job(&trace);
        assert_eq!(job.doubts().texts(), [""; 0], "seed {seed}");
        assert_eq!(job.replay(&Edits::default()).unwrap().durations().collect::<Vec<_>>(), recorded, "seed {seed}");
    }
}

#[test]
fn replaying_skeletons_equals_replaying_whole_graphs() {
    for seed in SEEDS {
        let trace = Trace::from_recordings(random_job(seed));
        let job = job(&trace);
        let edits = random_edits(&job, seed, 400);
        let reduced: Vec<_> = job.replay(&edits).unwrap().durations().collect();
        assert_eq!(reduced, job.replay_unreduced(&edits).unwrap().durations().collect::<Vec<_>>(), "seed {seed}");
        assert_ne!(reduced, job.baseline().durations().collect::<Vec<_>>(), "seed {seed}: the edits did nothing");
    }
}

#[test]
fn a_job_that_keeps_no_graph_gives_the_same_replays_and_paths() {
    for seed in SEEDS.take(50) {
        let trace = Trace::from_recordings(random_job(seed));
        let (whole, lean) = (job(&trace), Job::within_budget(&trace, &Selection::default(), 0).unwrap());
        let edits = random_edits(&whole, seed, 300);
        assert!(whole.replay(&edits).unwrap().durations().eq(lean.replay(&edits).unwrap().durations()), "seed {seed}");
        assert_eq!(
            format!("{:?}", query::critical_path(&whole, 3.into()).unwrap()),
            format!("{:?}", query::critical_path(&lean, 3.into()).unwrap()),
            "seed {seed}"
        );
    }
}

#[test]
fn cheaper_work_never_makes_a_replay_slower() {
    for seed in SEEDS {
        let trace = Trace::from_recordings(random_job(seed));
        let job = job(&trace);
        let edited: Nanos = job.replay(&random_edits(&job, seed, 100)).unwrap().durations().sum();
        assert!(edited <= job.baseline().durations().sum(), "seed {seed}");
    }
}

#[test]
fn the_path_tiles_each_step() {
    for seed in SEEDS {
        let trace = Trace::from_recordings(random_job(seed));
        let job = job(&trace);
        let paths = job.steps().keys().map(|step| query::critical_path(&job, step).unwrap()).collect::<Vec<_>>();
        let mut edge = paths[0][0].start;
        for (path, duration) in paths.iter().zip(job.baseline().durations()) {
            for segment in path {
                assert!(segment.start == edge && segment.end > edge, "seed {seed}: {segment:?} after {edge:?}");
                assert_ne!(segment.label.name, "unrecorded", "seed {seed}");
                edge = segment.end;
            }
            assert_eq!(edge - path[0].start, duration, "seed {seed}");
        }
    }
}

#[test]
fn all_waiting_is_blamed_on_someone() {
    for seed in SEEDS {
        let trace = Trace::from_recordings(random_job(seed));
        let waiting = query::waiting(&job(&trace));
        let waited: Nanos = waiting.iter().map(|rank| rank.wait).sum();
        assert!(waited > Nanos(0), "seed {seed}");
        assert_eq!(waiting.iter().map(|rank| rank.blame).sum::<Nanos>(), waited, "seed {seed}");
    }
}

#[test]
fn another_hosts_clock_is_fitted_and_changes_no_step() {
    for seed in SEEDS {
        let mut recordings = random_job(seed);
        let together = Trace::from_recordings(recordings.clone());
        move_to_another_host(&mut recordings[1], Nanos::from_millis(-20_000));
        let apart = Trace::from_recordings(recordings);
        assert_eq!(job(&apart).clock_offset(RankNumber(1)), Some(Nanos::from_millis(-20_000)), "seed {seed}");
        assert!(job(&apart).baseline().durations().eq(job(&together).baseline().durations()), "seed {seed}");
    }
}

#[test]
fn a_drifting_clock_is_fitted_too() {
    for seed in SEEDS.filter(|seed| !seed.is_multiple_of(3)) {
        let mut recordings = random_job(seed);
        let together = Trace::from_recordings(recordings.clone());
        move_to_a_drifting_host(&mut recordings[1], Nanos::from_millis(20), 2e-4);
        let apart = Trace::from_recordings(recordings);
        let (together, apart) = (job(&together), job(&apart));
        let fit = apart.clock(1.into()).unwrap();
        assert!((fit.drift - 2e-4).abs() < 1e-6 && fit.error < Nanos(100), "seed {seed}: {fit:?}");
        assert!((apart.clock_offset(RankNumber(1)).unwrap().0 - 20_000_000).abs() < 100, "seed {seed}: {fit:?}");
        let mut lengths = apart.baseline().durations().zip(together.baseline().durations());
        assert!(lengths.all(|(a, b)| (a - b).0.abs() < 200), "seed {seed}");
    }
}

#[test]
fn a_skeleton_is_far_smaller_than_its_kernels() {
    let program =
        |_, _| "kernels 300 0.1, all_reduce 2, kernels 300 0.001, all_reduce 2, wait, kernels 1 1, sync".to_owned();
    let trace = Trace::from_recordings(sketch::gpu::record(2, 4, sketch::gpu::Witness::Full, program));
    let nodes = job(&trace).process(ProcessIndex::FIRST).skeleton.node_count();
    assert!(nodes < 4 * 12, "{nodes}");

    let program = |_, _| "kernels 99 0.1, all_reduce 2, wait, ".repeat(3) + "kernels 1 1, sync";
    let trace = Trace::from_recordings(sketch::gpu::record(2, 20, sketch::gpu::Witness::Full, program));
    let nodes = job(&trace).process(ProcessIndex::FIRST).skeleton.node_count();
    assert!(nodes < 20 * 12, "{nodes}");
}

#[test]
fn a_skeleton_survives_serialisation() {
    let trace = Trace::from_recordings(random_job(1));
    let job = job(&trace);
    let skeleton = &job.process(ProcessIndex::FIRST).skeleton;
    assert_eq!(&serde_json::from_str::<Skeleton>(&serde_json::to_string(skeleton).unwrap()).unwrap(), skeleton);
}

fn total_time(job: &Job, edits: &Edits) -> Nanos {
    job.replay(edits).unwrap().durations().sum()
}

#[test]
fn an_edit_can_aim_at_one_kernel() {
    let program = |_, _| "kernels 1 10, kernels 1 4, sync".to_owned();
    let trace = Trace::from_recordings(sketch::gpu::record(1, 3, sketch::gpu::Witness::Full, program));
    let job = job(&trace);
    let second = job.process(ProcessIndex::FIRST).load_detail().unwrap().kernels().nth(1).unwrap();
    let mut edits = Edits::default();
    edits.process(ProcessIndex::FIRST).scale_kernel(second.index, 0.5);
    assert_eq!(total_time(&job, &Edits::default()) - total_time(&job, &edits), Nanos::from_millis(2));
}

#[test]
fn an_edit_can_aim_at_one_synchronising_call() {
    let program = |_, _| "kernels 1 10, sync, python 4, kernels 1 10, sync, python 3, kernels 1 10, sync".to_owned();
    let trace = Trace::from_recordings(sketch::gpu::record(1, 1, sketch::gpu::Witness::Full, program));
    let job = job(&trace);
    let calls: Vec<_> = job.process(ProcessIndex::FIRST).load_detail().unwrap().synchronisations().collect();
    let milliseconds_gained = |call: usize| {
        let mut edits = Edits::default();
        edits.process(ProcessIndex::FIRST).skipped_waits.insert(calls[call].index);
        (total_time(&job, &Edits::default()) - total_time(&job, &edits)).0 / 1_000_000
    };
    assert_eq!([0, 1].map(milliseconds_gained), [4, 3]);
}

#[test]
fn an_operator_is_not_charged_for_a_collective_that_it_waits_for() {
    let mut recordings = sketch::record(2, 4, true, |rank, _| format!("work {}, all_reduce 1", 10 + 30 * rank));
    let tables = &mut recordings[0].tables;
    for call in tables.collectives.rows().collect::<Vec<_>>() {
        for (name, margin) in [("aten::linear", Nanos(0)), ("_c10d_functional::wait_tensor", Nanos(1000))] {
            tables.spans.push(Span {
                step: call.step,
                start_ns: call.start_ns.unwrap() + margin,
                duration_ns: call.duration_ns.map(|duration| duration - margin),
                thread: call.thread,
                kind: words::OPERATOR,
                name: tables.names.intern(name),
                ..Span::default()
            });
        }
    }
    let trace = Trace::from_recordings(recordings);
    let job = job(&trace);
    let step = job.processes().first().unwrap().profile.last().unwrap();
    let (_, linear) = step.operators.iter().find(|(name, _)| &**name == "aten::linear").unwrap();
    assert_eq!(linear.time, Nanos(1000));
}
