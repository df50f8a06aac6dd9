//! How long the operators take whose floating-point operations are counted.

use marey_format::internal::Nanos;
use marey_graph::{SpanNode, length};

use super::recording::Input;

/// The time of an operator's kernels, or in a job on CPUs its own. `None` if it launched no kernel on a GPU.
pub(crate) fn operator_time(span: &SpanNode, uses_a_gpu: bool) -> Option<Nanos> {
    if !uses_a_gpu {
        return Some(length(&span.time));
    }
    (span.kernel_count > 0).then_some(span.device_time)
}

/// A profile of the host alone may still show that the job has a GPU.
pub(crate) fn uses_a_gpu(input: &Input) -> bool {
    input.has_kernels()
        || input.tables.allocations.device.iter().any(|device| device.is_some())
        || input.process.groups.values().any(|group| group.backend.as_deref() == Some("nccl"))
}
