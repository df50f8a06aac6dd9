//! The blocks of one device with their lifetimes, through a run of steps in which no allocation was missed.

use std::ops::Range;

use marey_format::internal::{Allocation, LiveBlock, NameId, RankTime, Table, Tables};
use marey_graph::Selection;
use rustc_hash::FxHashMap;

/// A size is cut to this, so that no sum overflows.
const LARGEST_BYTES: i64 = 1 << 40;

/// A moment is a position in a timeline's `events`, and stands for the state just after that event.
#[derive(Clone)]
pub(super) struct Block {
    pub bytes: i64,
    /// It starts at 0 if the block is older than the timeline, and ends with the timeline if it is never freed.
    pub life: Range<usize>,
    pub stack: Option<NameId>,
    /// These two are set if the block was listed as one of the model's.
    pub category: Option<NameId>,
    pub module: Option<NameId>,
}

#[derive(Clone, Copy)]
pub(super) struct Event {
    pub time: RankTime,
    pub thread: Option<i64>,
    /// What follows the last mark has the number of the step that never ended.
    pub step: i64,
    /// What the allocator's total has beyond the known blocks.
    pub unexplained: i64,
}

pub(super) struct Timeline {
    /// The first stands for the state before any allocation.
    pub events: Vec<Event>,
    pub blocks: Vec<Block>,
    /// The moments of the steps that were asked for. The others only tell where older blocks came from.
    selected: Range<usize>,
}

/// A process's marks, in order.
pub(super) struct Marks(Vec<Mark>);

struct Mark {
    step: i64,
    time: RankTime,
    host_tensor_bytes: Option<i64>,
}

impl Marks {
    pub(super) fn read(tables: &Tables) -> Self {
        let mark = |row: marey_format::internal::Step| {
            Some(Mark {
                step: row.step?,
                time: row.start_ns + row.duration_ns?,
                host_tensor_bytes: row.host_tensor_bytes,
            })
        };
        let mut marks: Vec<_> = tables.steps.rows().filter_map(mark).collect();
        marks.sort_by_key(|mark| mark.time);
        Self(marks)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn has_one_after(&self, time: RankTime) -> bool {
        self.0.last().is_some_and(|last| last.time > time)
    }

    pub(super) fn first_step(&self) -> i64 {
        self.0.first().map_or(0, |first| first.step)
    }

    /// Also for the step that never ended.
    pub(super) fn step_at(&self, time: RankTime) -> i64 {
        match (self.0.get(self.0.partition_point(|mark| mark.time < time)), self.0.last()) {
            (Some(next), _) => next.step,
            (None, last) => last.map_or(0, |last| last.step.saturating_add(1)),
        }
    }
}

/// The timelines of a device, or of the host. `until` leaves out the allocations after it.
pub(super) fn timelines(
    tables: &Tables,
    marks: &Marks,
    device: Option<i32>,
    until: RankTime,
    selection: &Selection,
) -> Vec<Timeline> {
    let allocations = &tables.allocations;
    let is_wanted = |&row: &usize| allocations.device.get(row) == device && allocations.start_ns.get(row) <= until;
    let mut rows: Vec<_> = (0..allocations.len()).filter(is_wanted).collect();
    rows.sort_by_key(|&row| (allocations.start_ns.get(row), allocations.event_index.get(row)));
    let mut listed: Vec<_> = tables.live_blocks.rows().filter(|row| row.device == device).collect();
    listed.sort_by_key(|row| row.start_ns);

    let step_of = |row: usize| marks.step_at(allocations.start_ns.get(row));
    let mut timelines = Vec::new();
    // The count of host tensors leaves out those that were there before the recording.
    let mut uncounted_bytes = 0;
    for rows in rows.chunk_by(|&a, &b| step_of(b).saturating_sub(step_of(a)) <= 1) {
        let steps = step_of(rows[0])..=step_of(rows[rows.len() - 1]).saturating_add(1);
        let mut listed = listed.iter().filter(|row| steps.contains(&marks.step_at(row.start_ns))).peekable();
        let mut builder = Builder::new(&allocations.row(rows[0]), *steps.start());
        for &row in rows {
            let allocation = allocations.row(row);
            while let Some(earlier) = listed.next_if(|listed| listed.start_ns < allocation.start_ns) {
                builder.add_listed(earlier);
            }
            builder.add(&allocation, step_of(row));
        }
        listed.for_each(|later| builder.add_listed(later));

        let Builder { mut timeline, mut totals, .. } = builder;
        for block in &mut timeline.blocks {
            block.life.end = block.life.end.min(timeline.events.len());
        }
        if device.is_none() {
            if *steps.start() == marks.first_step() {
                uncounted_bytes =
                    timeline.blocks.iter().filter(|block| block.is_older()).map(|block| block.bytes).sum();
            }
            timeline.add_totals_at_marks(marks, uncounted_bytes, &mut totals);
        }
        timeline.explain(&totals);
        let is_selected = |event: &Event| selection.has_step(event.step);
        if let Some((first, last)) =
            timeline.events.iter().position(is_selected).zip(timeline.events.iter().rposition(is_selected))
        {
            timelines.push(Timeline { selected: first..last + 1, ..timeline });
        }
    }
    timelines
}

struct Builder {
    timeline: Timeline,
    /// The positions of the blocks that are in use, by their addresses.
    live: FxHashMap<i64, usize>,
    /// The allocator's total, at the moments where it is known.
    totals: Vec<Option<i64>>,
}

impl Builder {
    fn new(first: &Allocation, step: i64) -> Self {
        let before = Event { time: first.start_ns, thread: first.thread, step, unexplained: 0 };
        Self {
            timeline: Timeline { events: vec![before], blocks: Vec::new(), selected: 0..0 },
            live: FxHashMap::default(),
            totals: vec![None],
        }
    }

    fn add(&mut self, row: &Allocation, step: i64) {
        let Timeline { events, blocks, .. } = &mut self.timeline;
        let now = events.len();
        events.push(Event { time: row.start_ns, thread: row.thread, step, unexplained: 0 });
        self.totals.push(row.allocated_bytes.map(|total| total.clamp(0, LARGEST_BYTES << 10)));
        let (Some(address), bytes @ 1..) = (row.address, row.bytes.saturating_abs().min(LARGEST_BYTES)) else { return };
        let block = Block { bytes, life: now..usize::MAX, stack: row.stack, category: None, module: None };
        // A block that is given out again has been freed, also if that was not seen.
        let ended = if row.bytes > 0 { self.live.insert(address, blocks.len()) } else { self.live.remove(&address) };
        if let Some(ended) = ended {
            blocks[ended].life.end = now;
        }
        if row.bytes > 0 {
            blocks.push(block);
        } else if ended.is_none() {
            blocks.push(Block { life: 0..now, ..block });
        }
    }

    fn add_listed(&mut self, row: &LiveBlock) {
        let blocks = &mut self.timeline.blocks;
        let position = *self.live.entry(row.address).or_insert_with(|| {
            let bytes = row.bytes.clamp(0, LARGEST_BYTES);
            blocks.push(Block { bytes, life: 0..usize::MAX, stack: row.stack, category: None, module: None });
            blocks.len() - 1
        });
        blocks[position].category = row.category;
        blocks[position].module = row.module;
    }
}

impl Block {
    /// It was there before its timeline began.
    pub(super) fn is_older(&self) -> bool {
        self.life.start == 0
    }
}

impl Timeline {
    pub(super) fn steps(&self) -> Range<i64> {
        self.events[0].step..self.events[self.events.len() - 1].step.saturating_add(1)
    }

    pub(super) fn is_never_freed(&self, block: &Block) -> bool {
        block.life.end == self.events.len()
    }

    /// The last moment that is not after `time`.
    pub(super) fn moment_at(&self, time: RankTime) -> usize {
        self.events.partition_point(|event| event.time <= time).saturating_sub(1)
    }

    /// The bytes in use at each moment, if these were the blocks.
    fn levels_with(&self, blocks: impl Iterator<Item = (Range<usize>, i64)>) -> Vec<i64> {
        let mut levels = vec![0_i64; self.events.len() + 1];
        for (life, bytes) in blocks.filter(|(life, _)| !life.is_empty()) {
            levels[life.start] = levels[life.start].saturating_add(bytes);
            levels[life.end] = levels[life.end].saturating_sub(bytes);
        }
        levels.pop();
        let mut in_blocks = 0_i64;
        for (level, event) in levels.iter_mut().zip(&self.events) {
            in_blocks = in_blocks.saturating_add(*level);
            *level = in_blocks.saturating_add(event.unexplained);
        }
        levels
    }

    pub(super) fn levels(&self) -> Vec<i64> {
        self.levels_with(self.blocks.iter().map(|block| (block.life.clone(), block.bytes)))
    }

    /// The first of the fullest moments, and its bytes.
    pub(super) fn peak(&self) -> (usize, i64) {
        self.peak_with(self.blocks.iter().map(|block| (block.life.clone(), block.bytes)))
    }

    /// The same, if these were the blocks.
    pub(super) fn peak_with(&self, blocks: impl Iterator<Item = (Range<usize>, i64)>) -> (usize, i64) {
        let levels = self.levels_with(blocks);
        self.selected
            .clone()
            .rev()
            .map(|moment| (moment, levels[moment]))
            .max_by_key(|&(_, level)| level)
            .unwrap_or_default()
    }

    fn add_totals_at_marks(&self, marks: &Marks, uncounted_bytes: i64, totals: &mut [Option<i64>]) {
        let steps = self.steps();
        for mark in marks.0.iter().filter(|mark| steps.contains(&mark.step.saturating_add(1))) {
            let total = mark.host_tensor_bytes.map(|bytes| bytes.saturating_add(uncounted_bytes));
            totals[self.moment_at(mark.time)] = total;
        }
    }

    /// What a total shows to be missing is taken to stay so until the next.
    fn explain(&mut self, totals: &[Option<i64>]) {
        let in_blocks = self.levels();
        let missing = |moment: usize| Some(totals[moment]?.saturating_sub(in_blocks[moment]).max(0));
        let mut unexplained = (0..totals.len()).find_map(missing).unwrap_or(0);
        for (moment, event) in self.events.iter_mut().enumerate() {
            unexplained = missing(moment).unwrap_or(unexplained);
            event.unexplained = unexplained;
        }
    }
}
