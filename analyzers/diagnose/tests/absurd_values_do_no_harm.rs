//! A file may hold anything. Every analysis must still end, with a result or an error.

use marey_diagnose::{Changes, Selection, analyze, critical_path, summary, what_if};
use marey_graph::sketch::damage::damaged_job;

#[test]
fn no_analysis_panics_and_every_path_is_joined_up() {
    let mut analysed = 0;
    for seed in 0..300 {
        let (trace, all) = (damaged_job(seed), Selection::default());
        let texts = [
            summary(&trace, &all).map(|result| result.to_string()),
            analyze(&trace, &all).map(|result| result.to_string()),
            what_if(&trace, &all, &Changes { fixed_ranks: vec![1], ..Changes::default() })
                .map(|result| result.to_string()),
        ];
        assert!(texts.iter().flatten().all(|text| !text.is_empty()), "seed {seed}");
        for step in critical_path(&trace, &all).into_iter().flat_map(|path| path.steps) {
            assert!(step.segments.windows(2).all(|pair| pair[0].end_ns == pair[1].start_ns), "seed {seed}: {step:?}");
            assert_eq!(
                step.segments.last().unwrap().end_ns - step.segments[0].start_ns,
                step.duration_ns,
                "seed {seed}"
            );
            analysed += 1;
        }
    }
    assert!(analysed > 1500, "only {analysed} steps were left to analyse");
}
