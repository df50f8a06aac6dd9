//! The rules about a whole job, one in each file. To add one, declare its module here and put it in the list.

mod allocator;
mod autotuning;
mod barriers;
mod blocking_copies;
mod checkpoint;
mod cpu_contention;
mod cpu_optimizer;
mod debug_mode;
mod drift;
mod evaluation;
mod exposed_communication;
mod full_precision;
mod gc;
mod gil_contention;
mod graph_breaks;
mod host_bound;
mod host_code;
mod input_pipeline;
mod layout_conversion;
mod misaligned_sizes;
mod pipeline_bubble;
mod recompilation;
mod recomputation;
mod redundant_communication;
mod small_collectives;
mod small_copies;
mod small_fsdp_units;
mod start_up;
mod synchronisation;
mod unfused_attention;
mod unfused_elementwise;
mod unfused_optimizer;

use super::candidate::JobRule;

/// A rule comes before the broader ones that it takes time from.
pub(crate) const JOB_RULES: &[JobRule] = &[
    // What holds up the host.
    start_up::RULE,
    recompilation::RULE,
    checkpoint::RULE,
    evaluation::RULE,
    drift::RULE,
    debug_mode::RULE,
    autotuning::RULE,
    allocator::RULE,
    input_pipeline::RULE,
    gc::RULE,
    cpu_contention::RULE,
    gil_contention::RULE,
    cpu_optimizer::RULE,
    unfused_optimizer::RULE,
    graph_breaks::RULE,
    small_copies::RULE,
    blocking_copies::RULE,
    // Communication.
    redundant_communication::RULE,
    small_collectives::RULE,
    small_fsdp_units::RULE,
    barriers::RULE,
    exposed_communication::RULE,
    pipeline_bubble::RULE,
    // Kernels.
    recomputation::RULE,
    unfused_attention::RULE,
    layout_conversion::RULE,
    full_precision::RULE,
    misaligned_sizes::RULE,
    unfused_elementwise::RULE,
    // What is left of the host's time.
    host_code::RULE,
    synchronisation::RULE,
    host_bound::RULE,
];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_rule_comes_before_those_that_it_takes_from() {
        for (position, rule) in JOB_RULES.iter().enumerate() {
            for broader in rule.takes_from {
                assert!(
                    JOB_RULES[position + 1..].iter().any(|later| later.kind == *broader),
                    "{}: {broader}",
                    rule.kind
                );
            }
        }
    }
}
