//! One process's rows that are to be exported, and where in time each is drawn.

use marey_format::internal::{Collective, Nanos, Process, RankTime, Recording, Table, Tables, Warning, WarningKind};

use super::canvas::{End, Extent};
use super::job::{Excerpt, Job};
use super::overlay::ClockMap;
use crate::base::error::Error;
use crate::round_trip::columns::Row;

/// No clock gives a time or a duration this far from zero. It is 146 years.
const ABSURD_NS: u64 = 1 << 62;

pub(super) struct Loaded {
    /// Index into `Trace::processes`.
    pub index: usize,
    pub process: Process,
    pub tables: Tables,
    pub clock: ClockMap,
    pub damage: Vec<Warning>,
    /// The lowest and highest of all its steps, exported or not.
    pub step_numbers: Option<(i64, i64)>,
    /// The first and last moment of its rows.
    pub bounds: Option<(RankTime, RankTime)>,
}

impl Loaded {
    pub(super) fn read(job: &Job, index: usize) -> Result<Self, Error> {
        job.progress.check()?;
        let Recording { process, mut tables, mut damage } = job.trace.read(index)?;
        let numbers = || tables.steps.step.iter().flatten();
        let step_numbers = numbers().min().zip(numbers().max());

        let mut sieve = Sieve { excerpt: job.excerpt, bounds: None, impossible: 0 };
        sieve.pass(&mut tables.steps);
        sieve.pass(&mut tables.spans);
        sieve.pass(&mut tables.kernels);
        sieve.pass(&mut tables.collectives);
        sieve.pass(&mut tables.syncs);
        sieve.pass(&mut tables.thread_times);
        sieve.pass(&mut tables.device_samples);
        sieve.pass(&mut tables.allocations);
        sieve.pass(&mut tables.stack_samples);
        sieve.pass(&mut tables.live_blocks);
        for launch in tables.collectives.launch_ns.iter().flatten().filter(is_possible) {
            sieve.widen(launch, launch);
        }
        if sieve.impossible > 0 {
            let text =
                format!("rank {}: {} row(s) with an impossible time were not exported", process.rank, sieve.impossible);
            damage.push(Warning::new(WarningKind::DroppedEvents, text));
        }
        let clock = job.overlay.clocks.get(&index).copied().unwrap_or_default();
        Ok(Self { index, process, tables, clock, damage, step_numbers, bounds: sieve.bounds })
    }

    /// `None` for a row with no start.
    pub(super) fn extent(&self, row: &impl Row) -> Option<Extent> {
        let start = row.start()?;
        let end = row.duration().map_or(End::Never, |duration| End::At(self.clock.apply(start + duration)));
        Some(Extent { start: self.clock.apply(start), end })
    }

    /// A hung job's last collective is often only known to have been called, so it is drawn from there.
    pub(super) fn extent_of_collective(&self, row: &Collective) -> Option<Extent> {
        self.extent(row).or_else(|| {
            let start = self.clock.apply(row.launch_ns.filter(is_possible)?);
            Some(Extent { start, end: if row.duration_ns.is_none() { End::Never } else { End::Instant } })
        })
    }
}

fn is_possible(time: &RankTime) -> bool {
    time.0.unsigned_abs() < ABSURD_NS
}

/// Keeps the rows that were asked for and have possible times, and notes their bounds.
struct Sieve<'a> {
    excerpt: &'a Excerpt,
    bounds: Option<(RankTime, RankTime)>,
    impossible: usize,
}

impl Sieve<'_> {
    fn pass<T: Table<Row: Row>>(&mut self, table: &mut T) {
        let mut kept = Vec::new();
        for (at, row) in table.rows().enumerate().filter(|(_, row)| self.excerpt.has_step(row.step())) {
            let duration = row.duration().unwrap_or(Nanos(0));
            if duration.0.cast_unsigned() >= ABSURD_NS || row.start().is_some_and(|start| !is_possible(&start)) {
                self.impossible += 1;
                continue;
            }
            if let Some(start) = row.start() {
                self.widen(start, start + duration);
            }
            kept.push(at);
        }
        if kept.len() < table.len() {
            table.reorder(&kept);
        }
    }

    fn widen(&mut self, start: RankTime, end: RankTime) {
        let (first, last) = self.bounds.unwrap_or((start, end));
        self.bounds = Some((first.min(start), last.max(end)));
    }
}
