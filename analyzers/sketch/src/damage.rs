//! Jobs with values that no recorder would write.

use marey_format::Trace;
use marey_format::internal::{Kernel, Nanos, RankTime, Recording, Table, words};

use crate::{Random, change_rows, gpu, random_job};

pub fn damaged_job(seed: u64) -> Trace {
    let mut vandal = Vandal { random: Random(seed), one_in: [2, 10, 100][seed as usize % 3] };
    let mut recordings = if seed % 10 < 7 { random_job(seed) } else { gpu::random_job(seed) };
    recordings.iter_mut().for_each(|recording| vandal.damage(recording));
    Trace::from_recordings(recordings)
}

struct Vandal {
    random: Random,
    one_in: usize,
}

impl Vandal {
    fn number(&mut self, value: i64) -> i64 {
        if self.random.below(self.one_in) > 0 {
            return value;
        }
        let near = value.saturating_add((self.random.below(80) as i64 - 40) * 1_000_000);
        let choices = [0, 1, -1, 3, i64::MAX, i64::MIN + 1, (1 << 62) - 1, 1 - (1 << 62), 1 << 52, near, near, near];
        choices[self.random.below(choices.len())]
    }

    fn maybe(&mut self, value: Option<i64>) -> Option<i64> {
        value.map(|value| self.number(value)).filter(|_| self.random.below(self.one_in * 4) > 0)
    }

    fn time(&mut self, time: Option<RankTime>) -> Option<RankTime> {
        self.maybe(time.map(|time| time.0)).map(RankTime)
    }

    fn length(&mut self, length: Option<Nanos>) -> Option<Nanos> {
        self.maybe(length.map(|length| length.0)).map(Nanos)
    }

    fn damage(&mut self, Recording { process, tables, .. }: &mut Recording) {
        process.clock_origin_ns = self.maybe(process.clock_origin_ns);
        process.world_size = self.maybe(process.world_size.map(i64::from)).map(|size| size as i32);
        process.rank = self.number(process.rank.into()) as i32;
        change_rows(&mut tables.steps, |mut row| {
            (row.step, row.start_ns.0) = (self.maybe(row.step), self.number(row.start_ns.0));
            row.duration_ns = self.length(row.duration_ns);
            row
        });
        change_rows(&mut tables.spans, |mut row| {
            (row.start_ns.0, row.duration_ns) = (self.number(row.start_ns.0), self.length(row.duration_ns));
            row.input_elements = self.maybe(row.input_elements);
            row
        });
        change_rows(&mut tables.collectives, |mut row| {
            (row.start_ns, row.launch_ns) = (self.time(row.start_ns), self.time(row.launch_ns));
            (row.duration_ns, row.sequence) = (self.length(row.duration_ns), self.maybe(row.sequence));
            (row.thread, row.peer) = (self.maybe(row.thread), row.peer.map(|peer| self.number(peer.into()) as i32));
            row
        });
        change_rows(&mut tables.thread_times, |mut row| {
            (row.start_ns.0, row.cpu_ns.0) = (self.number(row.start_ns.0), self.number(row.cpu_ns.0));
            row.run_queue_ns = self.length(row.run_queue_ns);
            row
        });
        change_rows(&mut tables.kernels, |mut row| {
            (row.start_ns, row.duration_ns) = (self.time(row.start_ns), self.length(row.duration_ns));
            (row.step, row.correlation) = (self.maybe(row.step), self.maybe(row.correlation));
            row.busy_ns = self.length(row.busy_ns);
            row.kernel_count = self.maybe(row.kernel_count.map(i64::from)).map(|count| count as i32);
            row
        });
        if self.random.below(20) == 0 {
            for step in tables.steps.rows() {
                let (start_ns, duration_ns) = (self.time(Some(step.start_ns)), self.length(step.duration_ns));
                tables.kernels.push(Kernel {
                    step: step.step,
                    start_ns,
                    duration_ns,
                    kind: words::KERNEL,
                    ..Kernel::default()
                });
            }
        }
    }
}
