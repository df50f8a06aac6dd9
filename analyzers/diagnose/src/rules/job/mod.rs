//! The rules about a whole job, one in each file. To add one, declare its module here and put it in the list.

mod cpu_contention;
mod exposed_communication;
mod gc;
mod host_bound;
mod input_pipeline;
mod pipeline_bubble;
mod synchronisation;

use super::candidate::JobRule;

/// Bottlenecks with equal gains are reported in this order.
pub(crate) const JOB_RULES: &[JobRule] = &[
    input_pipeline::RULE,
    gc::RULE,
    cpu_contention::RULE,
    host_bound::RULE,
    synchronisation::RULE,
    exposed_communication::RULE,
    pipeline_bubble::RULE,
];
