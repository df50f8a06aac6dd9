//! The totals of one recording's kernels. Unlike the table `time`, they take all devices as one, and cut no kernel at
//! the edge of a step.

use marey_format::internal::Nanos;
use marey_graph::{Intervals, KernelKind, length};

use crate::tables::input::Input;

#[derive(Default)]
pub(super) struct Totals {
    /// Copies and memsets are no kernels here.
    pub kernel_count: i64,
    /// The sum of the kernels' lengths. The other times count each moment once.
    pub in_kernels: Nanos,
    pub busy: Nanos,
    pub compute: Nanos,
    pub communication: Nanos,
    pub overlap: Nanos,
    pub has_merged_kernels: bool,
}

pub(super) fn measure(input: &Input) -> Totals {
    let rows = &input.tables.kernels;
    let mut totals = Totals::default();
    let mut busy = Intervals::default();
    let mut computing = Intervals::default();
    let mut communicating = Intervals::default();
    let mut computing_or_communicating = Intervals::default();
    for kernel in input.kernels.iter().filter(|kernel| input.selects(rows.step.get(kernel.row))) {
        let time = &kernel.time;
        busy.push(time.clone());
        match kernel.kind {
            KernelKind::Memory => continue,
            KernelKind::Communication => communicating.push(time.clone()),
            KernelKind::Compute | KernelKind::Merged => computing.push(time.clone()),
        }
        computing_or_communicating.push(time.clone());
        totals.in_kernels += length(time);
        if kernel.kind == KernelKind::Merged {
            totals.kernel_count += i64::from(rows.kernel_count.get(kernel.row).unwrap_or(0));
            totals.has_merged_kernels = true;
        } else {
            totals.kernel_count += 1;
        }
    }
    totals.busy = busy.total_length();
    totals.compute = computing.total_length();
    totals.communication = communicating.total_length();
    totals.overlap = totals.compute + totals.communication - computing_or_communicating.total_length();
    totals
}
