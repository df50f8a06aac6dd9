//! `debug_mode`: Anomaly detection or `CUDA_LAUNCH_BLOCKING` was left on. Turn it off.
//!
//! ```diff
//! -torch.autograd.set_detect_anomaly(True)
//! +torch.autograd.set_detect_anomaly(False)
//! ```
//!
//! marey recognises anomaly detection by its checks of each gradient, and blocking launches by calls that last as long
//! as their kernels.

use marey_format::internal::{Nanos, words};
use marey_graph::{Error, HostState, is_autograd_node, quantile, ratio};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::look::{Found, Sample, Step, Steps, Work};
use crate::rules::candidate::{Advice, Candidate, JobRule};
use crate::rules::context::Context;

pub(super) const RULE: JobRule = JobRule {
    kind: "debug_mode",
    takes_from: &["small_copies", "unfused_elementwise", "host_code", "synchronisation", "host_bound"],
    detect,
};

/// What anomaly detection runs on each gradient.
const CHECKS: [&str; 5] = ["aten::isnan", "aten::_is_any_true", "aten::any", "aten::item", "aten::is_nonzero"];
/// A shorter kernel may well end before an ordinary launch returns.
const SHORTEST_TELLING_KERNEL: Nanos = Nanos(20_000);
const FEWEST_SIGNS: usize = 4;

const FOR_ANOMALY_DETECTION: Advice = Advice {
    text: "Turn anomaly detection off once you have found what you were looking for.",
    example: "torch.autograd.set_detect_anomaly(False)",
};
const FOR_BLOCKING_LAUNCHES: Advice =
    Advice { text: "Run the job without blocking launches.", example: "unset CUDA_LAUNCH_BLOCKING" };

fn detect(context: &Context) -> Result<Option<Candidate>, Error> {
    if context.surveyor()?.tried_steps().any(checks_every_gradient) {
        let forward_factor = 1.0 - context.sample()?.map_or(0.0, share_of_tracebacks);
        let look = |step: &Step, found: &mut Found| remove_anomaly_detection(step, found, forward_factor);
        let Some(mut survey) = context.survey(Steps::WithOperators, look)? else { return Ok(None) };
        // The cost is in every operator, and the switch is in none of them.
        survey.places.clear();
        let evidence =
            format!("{:.0} gradients a step are checked for NaN, and each operator saves a traceback", survey.count);
        let claim = "autograd's anomaly detection is on; without it";
        return Ok(Some(Candidate::from_survey(survey, claim, FOR_ANOMALY_DETECTION).with_evidence([evidence])));
    }
    let Some(mut survey) = context.survey(Steps::WithOperators, remove_blocking)? else { return Ok(None) };
    survey.places.clear();
    let claim = "every launch waits for its kernel, as CUDA_LAUNCH_BLOCKING=1 makes it; without that";
    Ok(Some(Candidate::from_survey(survey, claim, FOR_BLOCKING_LAUNCHES)))
}

/// A job's own check looks at the loss or at the parameters' gradients, and so not inside most nodes of the pass.
fn checks_every_gradient(step: &Step) -> bool {
    let mut checks = 0;
    let mut products = 0;
    for work in step.work.iter().filter(|work| step.is_in_backward(work.asked_at)) {
        checks += usize::from(work.operator == CHECKS[0]);
        products += usize::from(work.by_name.is_arithmetic);
    }
    checks >= FEWEST_SIGNS && checks >= products
}

fn remove_anomaly_detection(step: &Step, found: &mut Found, forward_factor: f64) {
    for piece in step.host().filter(|piece| matches!(piece.state, HostState::Working | HostState::Waiting)) {
        let Some(operator) = piece.operator else { continue };
        if step.is_in_backward(piece.time.start) {
            if CHECKS.contains(&operator) {
                found.skip_waits(step.waits_in(&piece.time));
                found.shorten_host(piece.time, 0.0);
            }
        } else if !step.is_in_optimizer(piece.time.start) {
            found.shorten_host(piece.time, forward_factor);
        }
    }
    for check in step.work.iter().filter(|work| CHECKS.contains(&work.operator) && step.is_in_backward(work.asked_at)) {
        found.scale(check, 0.0);
        found.count += usize::from(check.operator == CHECKS[0]);
    }
}

/// Of the forward operators' time. Each node of the graph costs one traceback, and the operators that compute least
/// show how long that takes.
fn share_of_tracebacks(sample: &Sample) -> f64 {
    /// Tracebacks differ in length by up to this factor.
    const SPREAD: f64 = 1.5;
    let spans = &sample.tables.spans;
    let mut nodes = FxHashSet::default();
    let mut makers = FxHashMap::default();
    let mut forward_time = Nanos(0);
    for (index, span) in sample.tree.nodes.iter_enumerated() {
        if spans.kind.get(span.row) != words::OPERATOR || !sample.time.contains(&span.time.start) {
            continue;
        }
        let sequence = spans.sequence.get(span.row);
        let names_around = || sample.tree.outwards(index).map(|outer| sample.name(outer));
        if is_autograd_node(sample.name(index)) {
            nodes.extend(sequence);
        } else if !names_around().any(|name| is_autograd_node(name) || name.starts_with("Optimizer.")) {
            forward_time += span.self_time;
            // Of the operators with one number, the last is the one that made the node.
            makers.extend(sequence.map(|sequence| (sequence, span.self_time)));
        }
    }
    makers.retain(|sequence, _| nodes.contains(sequence));
    let longest = marey_graph::share(quantile(makers.values().copied(), 1, 5).unwrap_or_default(), SPREAD);
    ratio(makers.values().map(|&time| time.min(longest)).sum(), forward_time).min(1.0)
}

fn remove_blocking(step: &Step, found: &mut Found) {
    let is_telling = |work: &&Work| work.kernel.is_some() && !work.is_copy && work.length() >= SHORTEST_TELLING_KERNEL;
    let blocks = |work: &&Work| {
        let launch = step.detail.host_piece_at(work.asked_at);
        launch.is_api_call() && launch.time.end >= work.time.end
    };
    let telling = step.work.iter().filter(is_telling);
    let blocking = telling.clone().filter(blocks).count();
    if blocking >= FEWEST_SIGNS && blocking * 10 >= telling.count() * 9 {
        for work in step.work.iter().filter(blocks) {
            found.shorten_host(work.time.clone(), 0.0);
        }
    }
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use marey_format::internal::words;
    use marey_sketch::script::{self, Script};

    use crate::testing::bottleneck;

    fn debug_mode(write_step: impl Fn(&mut Script)) -> String {
        bottleneck("debug_mode", script::record(6, write_step))
    }

    #[test]
    fn a_check_in_every_node_is_anomaly_detection_and_one_after_the_pass_is_not() {
        let job = |job: &mut Script, is_in_nodes: bool| {
            for _ in 0..8 {
                job.backward(|job| {
                    job.call(words::OPERATOR, "aten::mm", 1.0);
                    if is_in_nodes {
                        job.call(words::OPERATOR, "aten::isnan", 1.0);
                    }
                });
            }
            (0..8).for_each(|_| job.call(words::OPERATOR, "aten::isnan", 0.5));
        };
        let expected = expect![[r#"
            autograd's anomaly detection is on; without it, the average step would go from 20 to 12 ms
            - 8 gradients a step are checked for NaN, and each operator saves a traceback
            try: Turn anomaly detection off once you have found what you were looking for."#]];
        expected.assert_eq(&debug_mode(|script| job(script, true)));
        assert_eq!(debug_mode(|script| job(script, false)), "none");
    }

    #[test]
    fn launches_that_outlast_their_kernels_are_blocking() {
        let job = |job: &mut Script, launch: fn(&mut Script, &str, f64)| {
            for _ in 0..20 {
                job.run(0.5);
                launch(job, "gemm", 0.5);
            }
            job.sync();
        };
        let expected = expect![[r#"
            every launch waits for its kernel, as CUDA_LAUNCH_BLOCKING=1 makes it; without that, the average step would go from 20 to 11 ms
            try: Run the job without blocking launches."#]];
        expected.assert_eq(&debug_mode(|script| job(script, Script::launch_blocking)));
        assert_eq!(debug_mode(|script| job(script, Script::launch)), "none");
    }
}
