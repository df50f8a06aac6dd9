//! All that is said of one process's memory.

use std::collections::BTreeMap;

use marey_format::Trace;
use marey_format::internal::{FailedAllocation, Process, RankTime, Table, Tables, Warning};
use marey_graph::{Error, Selection};

use super::categories::categories;
use super::failures::{CONTEXT_BYTES, explain_failure, explain_kill};
use super::growth::Run;
use super::leaks::{find_leaks, telling_steps};
use super::origins::{Spans, Traced};
use super::peak::{Judged, parts};
use super::result::{Category, Growth, Leak, Part, Pool, RankMemory};
use super::savings::{Room, find_savings};
use super::timeline::{Marks, Timeline, timelines};

/// A job that makes more allocations than this after a failure has got over it.
const MOST_LATER_ALLOCATIONS: usize = 100;
/// Memory in untracked steps counts as more than the tracked peak from this share of it on.
const LEAST_EXCESS: f64 = 0.02;
/// Of what is left for tensors, this share is taken to be lost to fragmentation.
const FRAGMENTATION: f64 = 0.05;

pub(super) fn measure(trace: &Trace, index: usize, selection: &Selection) -> Result<(RankMemory, Vec<Warning>), Error> {
    let recording = trace.read_tables(index, &["allocations", "live_blocks"])?;
    let (process, tables) = (&recording.process, &recording.tables);
    let marks = Marks::read(tables);
    let failure = process.failed_allocations.last().filter(|failure| is_final(failure, tables, &marks));
    let mut measurer = Measurer {
        trace,
        index,
        process,
        tables,
        selection,
        run: Run::new(tables.steps.rows().filter(|row| row.step.is_some_and(|step| selection.has_step(step)))),
        failure: failure.filter(|failure| selection.has_step(marks.step_at(failure.time_ns))),
        marks,
    };
    let mut memory = measurer.measure()?;
    memory.survived_failures = process.failed_allocations.len() - usize::from(failure.is_some());
    Ok((memory, recording.damage))
}

fn is_final(failure: &FailedAllocation, tables: &Tables, marks: &Marks) -> bool {
    let later = tables.allocations.rows().filter(|row| row.start_ns > failure.time_ns && row.bytes > 0);
    !marks.has_one_after(failure.time_ns) && later.count() <= MOST_LATER_ALLOCATIONS
}

struct Measurer<'a> {
    trace: &'a Trace,
    index: usize,
    process: &'a Process,
    tables: &'a Tables,
    selection: &'a Selection,
    marks: Marks,
    run: Run,
    /// The one that ended the job.
    failure: Option<&'a FailedAllocation>,
}

impl Measurer<'_> {
    fn measure(&mut self) -> Result<RankMemory, Error> {
        let process = self.process;
        let device = self.main_device();
        let timelines = self.timelines(device);
        let pool = if device.is_some() { Pool::DeviceTensors } else { Pool::HostTensors };
        self.run.fill_in(pool, || levels_at_step_ends(&timelines));

        let reserved = self.tables.allocations.rows().filter(|row| device.is_some() && row.device == device);
        let mut memory = RankMemory {
            rank: process.rank,
            device,
            peak_bytes: device.and(self.run.device_peak_bytes),
            reserved_bytes: reserved.filter_map(|row| row.reserved_bytes).chain(self.run.reserved_bytes).max(),
            capacity_bytes: process.devices.iter().find(|it| Some(it.index) == device).and_then(|it| it.memory_bytes),
            growth: self.run.growth(process),
            host: process.host_memory,
            was_killed: process.was_killed(),
            over_run: self.run.curves(),
            ..RankMemory::default()
        };
        let mut held = None;
        if let Some(fullest) = timelines.iter().rev().max_by_key(|timeline| timeline.peak().1) {
            let spans = self.spans_of(fullest)?;
            let judged = self.judge(fullest, &spans);
            self.describe_peak(&judged, pool, &mut memory);
            held = self.held_at_failure(&judged);
        }
        memory.unused_bytes =
            memory.reserved_bytes.zip(memory.peak_bytes).map(|(held, peak)| held.saturating_sub(peak).max(0));

        if let Some(&growth) = memory.growth.first() {
            memory.growth_bytes_per_step = growth.bytes_per_step;
            memory.growing = self.leaks(&growth, device)?;
        }
        let step_at = |time| (!self.marks.is_empty() || process.source.is_none()).then(|| self.marks.step_at(time));
        memory.out_of_memory = match self.failure {
            Some(failure) => {
                let held = held.unwrap_or_else(|| self.held_by_last_listing(failure));
                Some(explain_failure(process, failure, step_at(failure.time_ns), held))
            }
            None => explain_kill(process, self.trace.processes(), step_at(RankTime(i64::MAX))),
        };
        Ok(memory)
    }

    /// The GPU that ran out, else the fullest. `None` for the host, in a job that has no GPU.
    fn main_device(&self) -> Option<i32> {
        if let Some(device) = self.failure.and_then(|failure| failure.device) {
            return Some(device);
        }
        let devices = crate::model::sorted(self.tables.allocations.device.iter().flatten());
        let peak_of = |&device: &i32| self.timelines(Some(device)).iter().map(|timeline| timeline.peak().1).max();
        match devices[..] {
            [] => self.run.device_peak_bytes.map(|_| self.process.devices.first().map_or(0, |device| device.index)),
            [only] => Some(only),
            _ => devices.into_iter().rev().max_by_key(peak_of),
        }
    }

    /// What is freed as a failure's exception unwinds is left out.
    fn timelines(&self, device: Option<i32>) -> Vec<Timeline> {
        let until = self.failure.map_or(RankTime(i64::MAX), |failure| failure.time_ns);
        timelines(self.tables, &self.marks, device, until, self.selection)
    }

    fn spans_of(&self, timeline: &Timeline) -> Result<Spans, Error> {
        let recording = self.trace.within(timeline.steps()).read_times(self.index)?;
        Ok(Spans::new(std::sync::Arc::unwrap_or_clone(recording).tables))
    }

    fn judge<'a>(&'a self, timeline: &'a Timeline, spans: &'a Spans) -> Judged<'a> {
        let traced = Traced::new(timeline, &self.tables.names, spans);
        Judged { categories: categories(&traced), traced }
    }

    fn describe_peak(&self, judged: &Judged, pool: Pool, memory: &mut RankMemory) {
        let timeline = judged.traced.timeline;
        let (moment, tracked) = timeline.peak();
        // A device's allocator knows its own peak. On the host, later steps are taken to add to the tracked one.
        let highest = memory
            .peak_bytes
            .unwrap_or_else(|| tracked.saturating_add(self.run.rise_after(pool, timeline.events[moment].step)));
        let excess =
            Some(highest.saturating_sub(tracked)).filter(|&excess| excess as f64 > tracked as f64 * LEAST_EXCESS);
        let peak = tracked.saturating_add(excess.unwrap_or(0));
        let held = judged.parts_at(moment).into_iter().map(|part| (part.category, part.bytes));
        memory.peak_bytes = Some(peak);
        memory.at_peak = parts(held.chain(excess.map(|excess| (Category::Untracked, excess))));
        memory.peak_at = judged.describe(moment, !self.marks.is_empty());
        memory.by_module = judged.by_module(moment);
        memory.by_line = judged.by_line(moment);
        memory.over_step = Some(judged.over_step(moment));

        let for_tensors = memory
            .capacity_bytes
            .map(|capacity| (capacity.saturating_sub(CONTEXT_BYTES) as f64 * (1.0 - FRAGMENTATION)) as i64);
        let room = Room {
            for_tensors: for_tensors.filter(|_| memory.growth.is_empty()).map(|most| most - excess.unwrap_or(0)),
            unused: memory.reserved_bytes.map(|reserved| reserved.saturating_sub(peak)),
            has_run_out: self.failure.is_some(),
        };
        memory.savings = find_savings(judged, self.process, &room);
    }

    /// `None` unless the failure is at the end of the judged timeline.
    fn held_at_failure(&self, judged: &Judged) -> Option<Vec<Part>> {
        let timeline = judged.traced.timeline;
        let is_tracked = timeline.steps().contains(&self.marks.step_at(self.failure?.time_ns));
        is_tracked.then(|| judged.parts_at(timeline.events.len() - 1))
    }

    fn held_by_last_listing(&self, failure: &FailedAllocation) -> Vec<Part> {
        let listed = || self.tables.live_blocks.rows().filter(|row| row.device == failure.device);
        let last_step = listed().map(|row| self.marks.step_at(row.start_ns)).max();
        let mut by_address = BTreeMap::new();
        for row in listed().filter(|row| Some(self.marks.step_at(row.start_ns)) == last_step) {
            let category = row.category.and_then(|word| Category::listed_as(&self.tables.names[word]));
            by_address.insert(row.address, (category.unwrap_or(Category::Other), row.bytes));
        }
        let known = by_address.values().map(|&(_, bytes)| bytes).fold(0, i64::saturating_add);
        let rest = failure.allocated_bytes.map(|allocated| (Category::Untracked, allocated.saturating_sub(known)));
        parts(by_address.into_values().chain(rest))
    }

    /// They are looked for where the most steps in a row were tracked while the memory grew.
    fn leaks(&self, growth: &Growth, device: Option<i32>) -> Result<Vec<Leak>, Error> {
        let timelines = match growth.pool {
            Pool::DeviceTensors => self.timelines(device),
            Pool::HostTensors => self.timelines(None),
            Pool::Process | Pool::Workers => Vec::new(),
        };
        let with_steps = |timeline| (timeline, telling_steps(timeline, growth.first_step, self.marks.first_step()));
        let longest = timelines.iter().map(with_steps).max_by_key(|(_, steps)| steps.end.saturating_sub(steps.start));
        let Some((timeline, steps)) = longest.filter(|(_, steps)| !steps.is_empty()) else { return Ok(Vec::new()) };
        let spans = self.spans_of(timeline)?;
        Ok(find_leaks(&Traced::new(timeline, &self.tables.names, &spans), steps, growth.bytes_per_step))
    }
}

fn levels_at_step_ends(timelines: &[Timeline]) -> Vec<(i64, i64)> {
    let mut by_step = BTreeMap::new();
    for timeline in timelines.iter().filter(|timeline| timeline.steps().nth(1).is_some()) {
        by_step.extend(timeline.events.iter().map(|event| event.step).zip(timeline.levels()));
    }
    by_step.into_iter().collect()
}
