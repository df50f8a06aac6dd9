//! A file may hold anything. Every analysis must still give a result, unless no finished work is left.

use marey_diagnose::{Changes, Error, Gate, Selection, Side, analyze, critical_path, diff, summary, what_if};
use marey_graph::{Error as GraphError, Job};
use marey_sketch::damage::damaged_job;

const SEEDS: u64 = 300;
/// A comparison costs as much as all the other analyses together.
const COMPARED_SEEDS: u64 = 60;

#[test]
fn every_analysis_answers_and_every_path_is_joined_up() {
    let all = Selection::default();
    let mut analysed_steps = 0;
    let mut fixed_jobs = 0;
    for seed in 0..SEEDS {
        let trace = damaged_job(seed);
        assert!(!summary(&trace, &all).unwrap().to_string().is_empty(), "seed {seed}");

        let analysis = analyze(&trace, &all);
        if matches!(Job::new(&trace, &all), Err(GraphError::Empty)) {
            assert!(matches!(analysis, Err(Error::Graph(GraphError::Empty))), "seed {seed}");
            continue;
        }
        assert!(analysis.unwrap().to_string().contains("median step"), "seed {seed}");
        if seed < COMPARED_SEEDS {
            let side = Side { traces: &[&trace], selection: &all };
            let comparison = diff(side, side, Some(5.0)).unwrap();
            assert_eq!((comparison.change_percent, comparison.mean_change_percent), (0.0, 0.0), "seed {seed}");
            assert_ne!(comparison.gate, Some(Gate::Failed), "seed {seed}: {comparison}");
        }

        match what_if(&trace, &all, &Changes { fixed_ranks: vec![1], ..Changes::default() }) {
            Ok(result) => {
                assert!(!result.to_string().is_empty(), "seed {seed}");
                fixed_jobs += 1;
            }
            // The damage may have renumbered the rank, or taken its steady steps.
            Err(Error::NothingToFix(marey_graph::RankNumber(1))) => {}
            Err(error) => panic!("seed {seed}: {error}"),
        }

        for step in critical_path(&trace, &all).unwrap().steps {
            assert!(step.segments.windows(2).all(|pair| pair[0].end_ns == pair[1].start_ns), "seed {seed}: {step:?}");
            let length = step.segments.last().unwrap().end_ns - step.segments[0].start_ns;
            assert_eq!(length, step.duration_ns, "seed {seed}");
            analysed_steps += 1;
        }
    }
    assert!(analysed_steps > 1500, "only {analysed_steps} steps were left to analyse");
    assert!(fixed_jobs > SEEDS / 2, "rank 1 could be fixed in only {fixed_jobs} jobs");
}
