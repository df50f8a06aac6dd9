//! Gives each sample of a stack its step.

use marey_format::internal::{NameId, Nanos, StackSample as Row, Table};

use super::steps::StepLog;
use crate::assemble::output::Output;
use crate::events::host::StackSample;

/// Bounds memory when a job's stacks never repeat. Past it, only stacks that were seen before are kept.
const MOST_BYTES: usize = 16 << 20;

#[derive(Default)]
pub(crate) struct StackSamples {
    interned_bytes: usize,
}

impl StackSamples {
    pub(crate) fn add(&mut self, sample: &StackSample, steps: &StepLog, output: &mut Output) {
        let Some(step) = steps.at(sample.time).step() else { return };
        let Some(stack) = self.intern(&sample.stack, output) else { return };
        let gil_holder = sample.gil_holder.as_ref().and_then(|stack| self.intern(stack, output));
        output.tables.stack_samples.push(Row {
            step: Some(step),
            start_ns: sample.time,
            duration_ns: Some(Nanos(sample.stands_for.as_nanos() as i64)),
            worker_pid: sample.worker_pid,
            stack,
            gil_holder,
        });
    }

    fn intern(&mut self, stack: &str, output: &mut Output) -> Option<NameId> {
        let names = &mut output.tables.names;
        if let Some(known) = names.find(stack) {
            return Some(known);
        }
        if self.interned_bytes >= MOST_BYTES {
            output.warnings.insert("the job has too many distinct Python stacks, so new ones are no longer kept");
            return None;
        }
        self.interned_bytes += stack.len();
        Some(names.intern(stack))
    }
}
