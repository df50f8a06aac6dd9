//! What one rank did in a step, each piece with a key that the same piece has on its peers.

use std::ops::Range;

use marey_format::internal::Nanos;
use marey_graph::{Bar, CollectiveIndex, Error, JobStepIndex, JobTime, StepMember, TimeKind, length, query};
use rustc_hash::FxHashMap;

use crate::scene::{Call, Member, Scene};

const MOST_IN_A_ROW: usize = 20_000;
const MOST_IN_ALL_ROWS: usize = 160_000;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Key<'a> {
    pub stage: usize,
    pub kind: TimeKind,
    pub module: Option<&'a str>,
    /// The operator, since other sizes choose other kernels.
    pub label: &'a str,
    /// For a piece with no name of its own to go by, how many collectives came before it.
    phase: usize,
    /// How many pieces before it have the same key otherwise.
    occurrence: usize,
}

pub(super) struct Item<'a> {
    pub key: Key<'a>,
    pub name: &'a str,
    pub module: Option<&'a str>,
    pub asked_at: JobTime,
    pub time: Range<JobTime>,
    pub call: Option<Call<'a>>,
}

pub(super) struct Itemizer<'a> {
    scene: &'a Scene<'a>,
    time: Range<JobTime>,
    /// All members of a collective have the key that the first of them gave it.
    collective_keys: FxHashMap<CollectiveIndex, Key<'a>>,
    /// This many short pieces of work in a row are one item.
    stride: usize,
}

impl<'a> Itemizer<'a> {
    pub(super) fn new(scene: &'a Scene<'a>, step: JobStepIndex, rows: &[Vec<Member>]) -> Result<Self, Error> {
        let mut collective_keys = FxHashMap::default();
        for member in rows.iter().flatten() {
            for (call, key) in keyed_calls(scene, member) {
                collective_keys.entry(call.collective.index).or_insert(key);
            }
        }
        let mut itemizer = Self { scene, time: scene.job.baseline().step_time(step), collective_keys, stride: 1 };
        let room = MOST_IN_A_ROW.min(MOST_IN_ALL_ROWS / rows.len()).max(1);
        for row in rows {
            itemizer.stride = itemizer.stride.max(itemizer.bars(&row[0])?.len().div_ceil(room));
        }
        Ok(itemizer)
    }

    pub(super) fn joins_short_work(&self) -> bool {
        self.stride > 1
    }

    /// A rank's work in order of time, and then its calls in the order of their launches.
    pub(super) fn items(&self, member: &Member) -> Result<Vec<Item<'a>>, Error> {
        let mut items = self.work_items(member)?;
        let timeline = query::load_timeline(self.scene.job, member.process)?;
        for (call, own_key) in keyed_calls(self.scene, member) {
            let recorded = call.own.call;
            items.push(Item {
                key: if recorded.pattern.is_message() { own_key } else { self.collective_keys[&call.collective.index] },
                name: recorded.kernel_name.as_deref().unwrap_or(&recorded.op),
                module: timeline.module_of(recorded),
                asked_at: call.own.launch,
                time: call.own.start..call.own.end,
                call: Some(call),
            });
        }
        Ok(items)
    }

    fn work_items(&self, member: &Member) -> Result<Vec<Item<'a>>, Error> {
        let launches: Vec<_> = self.scene.calls(member.process, member.step).map(|call| call.own.launch).collect();
        let short = self.step_over(500);
        let mut items = Vec::<Item>::new();
        let mut counts = FxHashMap::<Key, usize>::default();
        let mut named_count = 0;
        for bar in self.bars(member)? {
            let mut key = work_key(&bar, member.stage, &launches, &items);
            let count = counts.entry(key).or_default();
            key.occurrence = *count;
            *count += 1;

            named_count += usize::from(bar.is_named);
            if self.joins_short_work() && bar.is_named && length(&bar.time) < short {
                let occurrence = named_count / self.stride;
                key = Key {
                    kind: TimeKind::Compute,
                    module: None,
                    label: "short operations",
                    phase: 0,
                    occurrence,
                    ..key
                };
                if let Some(last) = items.last_mut()
                    && last.key == key
                    && bar.time.start - last.time.end < short
                {
                    last.time.end = last.time.end.max(bar.time.end);
                    continue;
                }
            }
            let Bar { name, module, asked_at, time, .. } = bar;
            items.push(Item { key, name, module, asked_at, time, call: None });
        }
        Ok(items)
    }

    /// The device's work if there is any, and else the host's.
    fn bars(&self, member: &Member) -> Result<Vec<Bar<'a>>, Error> {
        let job = self.scene.job;
        let timeline = query::load_timeline(job, member.process)?;
        let marked = query::marked_time(job, StepMember { process: member.process, step: member.step });
        if job.process(member.process).has_kernels() {
            let bars = timeline.device_bars(marked.start.min(self.time.start)..self.time.end);
            return Ok(bars.filter(|bar| bar.step == Some(member.step)).collect());
        }
        // Python runs between any two operators, and shows well enough as the gap between them.
        let shortest = self.step_over(200);
        let mut bars = timeline.host_bars(marked);
        bars.retain(|bar| match bar.kind {
            TimeKind::Waiting => false,
            TimeKind::Host | TimeKind::Untraced => length(&bar.time) >= shortest,
            _ => true,
        });
        Ok(bars)
    }

    fn step_over(&self, parts: i64) -> Nanos {
        Nanos(length(&self.time).0 / parts)
    }
}

/// The key of a piece of work, with no occurrence yet.
fn work_key<'a>(bar: &Bar<'a>, stage: usize, launches: &[JobTime], earlier: &[Item]) -> Key<'a> {
    let label = bar.operator.unwrap_or(bar.name);
    let mut key = Key { stage, kind: bar.kind, module: bar.module, label, phase: 0, occurrence: 0 };
    if !bar.is_named {
        key.module = None;
        key.phase = launches.partition_point(|&launch| launch <= bar.asked_at);
    }
    // The rest of an operator that a garbage collection cut in two must not count as its next call.
    if let [.., before, pause] = earlier
        && pause.key.kind == TimeKind::Gc
        && (before.time.end, pause.time.end) == (pause.time.start, bar.time.start)
        && (before.key.label, before.key.module) == (key.label, key.module)
    {
        key.phase = usize::MAX;
    }
    key
}

/// A rank's calls, each with the key that this rank would give it.
fn keyed_calls<'a>(scene: &'a Scene<'a>, member: &Member) -> Vec<(Call<'a>, Key<'a>)> {
    let mut counts = FxHashMap::<&str, usize>::default();
    let mut keyed = Vec::new();
    for call in scene.calls(member.process, member.step) {
        let label = call.own.call.label();
        let count = counts.entry(label).or_default();
        let key =
            Key { stage: member.stage, kind: TimeKind::Transfer, module: None, label, phase: 0, occurrence: *count };
        keyed.push((call, key));
        *count += 1;
    }
    keyed
}
