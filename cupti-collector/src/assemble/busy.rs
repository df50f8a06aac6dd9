//! What a `light` step keeps of the work between its communication kernels: one row for each run on a stream.

use marey_format::internal::{Kernel, Nanos, RankTime, Table, words};

use super::Output;

#[derive(Default)]
pub(super) struct BusyRuns {
    runs: Vec<Kernel>,
    /// The step, and the host's last wait before the work.
    stretch: (Option<i64>, Option<RankTime>),
}

impl BusyRuns {
    /// Work must come in the order of its launches.
    #[inline]
    pub(super) fn add(
        &mut self,
        work: &Kernel,
        start: RankTime,
        duration: Nanos,
        last_wait: Option<RankTime>,
        output: &mut Output,
    ) {
        if self.stretch != (work.step, last_wait) {
            self.end_all(output);
            self.stretch = (work.step, last_wait);
        }
        let &Kernel { step, device, stream, correlation, .. } = work;
        let index =
            self.runs.iter().position(|run| (run.device, run.stream) == (device, stream)).unwrap_or_else(|| {
                let (name, kind) = (words::BUSY, words::BUSY);
                self.runs.push(Kernel {
                    step,
                    start_ns: Some(start),
                    device,
                    stream,
                    name,
                    kind,
                    correlation,
                    ..Kernel::default()
                });
                self.runs.len() - 1
            });
        let run = &mut self.runs[index];
        let first = run.start_ns.unwrap_or(start);
        let (last, end) = (first + run.duration_ns.unwrap_or_default(), start + duration);
        // A kernel may begin a little before the one ahead of it on its stream has ended.
        let added = if start < last && last < end { end - last } else { duration };
        let (first, last) = (first.min(start), last.max(end));
        (run.start_ns, run.duration_ns) = (Some(first), Some(last - first));
        run.busy_ns = Some((run.busy_ns.unwrap_or_default() + added).min(last - first));
        run.kernel_count = Some(run.kernel_count.unwrap_or(0) + i32::from(work.kind == words::KERNEL));
    }

    pub(super) fn end_all(&mut self, output: &mut Output) {
        self.runs.drain(..).for_each(|run| output.tables.kernels.push(run));
    }
}
