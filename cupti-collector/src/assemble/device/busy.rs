//! What a `light` step keeps of the work between its communication kernels: one row for each run on a stream.

use marey_format::internal::{Kernel, Nanos, RankTime, Table, words};

use crate::assemble::output::Output;

#[derive(Default)]
pub(crate) struct BusyRuns {
    runs: Vec<Kernel>,
    /// A run lies within one step, and after one wait of the host's.
    step: Option<i64>,
    last_wait: Option<RankTime>,
}

impl BusyRuns {
    /// Kernels must come in the order of its launches.
    #[inline]
    pub(crate) fn add(
        &mut self,
        kernel: &Kernel,
        start: RankTime,
        duration: Nanos,
        last_wait: Option<RankTime>,
        output: &mut Output,
    ) {
        if self.step != kernel.step || self.last_wait != last_wait {
            self.end_all(output);
            self.step = kernel.step;
            self.last_wait = last_wait;
        }
        let run = self.run_on_stream_of(kernel, start);
        let first = run.start_ns.unwrap_or(start);
        let last = first + run.duration_ns.unwrap_or_default();
        let end = start + duration;
        // A kernel may begin a little before the one ahead of it on its stream has ended.
        let added = if start < last && last < end { end - last } else { duration };
        let first = first.min(start);
        let last = last.max(end);
        run.start_ns = Some(first);
        run.duration_ns = Some(last - first);
        run.busy_ns = Some((run.busy_ns.unwrap_or_default() + added).min(last - first));
        run.kernel_count = Some(run.kernel_count.unwrap_or(0) + i32::from(kernel.kind == words::KERNEL));
    }

    /// Begins a run at `start` if the stream has none.
    #[inline]
    fn run_on_stream_of(&mut self, kernel: &Kernel, start: RankTime) -> &mut Kernel {
        let &Kernel { step, device, stream, correlation, .. } = kernel;
        let known = self.runs.iter().position(|run| run.device == device && run.stream == stream);
        let index = known.unwrap_or(self.runs.len());
        if known.is_none() {
            self.runs.push(Kernel {
                step,
                start_ns: Some(start),
                device,
                stream,
                name: words::BUSY,
                kind: words::BUSY,
                correlation,
                ..Kernel::default()
            });
        }
        &mut self.runs[index]
    }

    pub(crate) fn end_all(&mut self, output: &mut Output) {
        for run in self.runs.drain(..) {
            output.tables.kernels.push(run);
        }
    }
}
