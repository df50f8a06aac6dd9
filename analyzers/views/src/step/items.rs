//! What one rank did in a step, each piece with a key that the same piece has on its peers.

use std::collections::BTreeMap;
use std::ops::Range;

use marey_format::internal::Nanos;
use marey_graph::{Bar, CollectiveIndex, Error, JobStepIndex, JobTime, StepMember, TimeKind, length, query};
use rustc_hash::FxHashMap;

use super::alignment::{Reference, Slot};
use crate::scene::{Call, Member, Scene, host_activity};

const MOST_IN_A_ROW: usize = 20_000;
const MOST_IN_ALL_ROWS: usize = 160_000;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Key<'a> {
    pub stage: usize,
    pub kind: TimeKind,
    pub module: Option<&'a str>,
    /// The operator, since other sizes choose other kernels.
    pub label: &'a str,
    /// Tells it from the other pieces of its name.
    identity: Identity,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Identity {
    /// Its place in the sequence of its stage's operations.
    Aligned(Slot),
    /// A piece with no name of its own goes by how many collectives came before it, and how many like it since.
    InPhase { phase: usize, occurrence: usize },
    /// How many pieces before it have the same key otherwise.
    Counted(usize),
    /// A stretch of a GPU's host, which is in no band.
    OnHost,
}

/// What operations are lined up by: their kind, their module and their operator.
type Name<'a> = (TimeKind, Option<&'a str>, &'a str);

pub(super) struct Item<'a> {
    pub key: Key<'a>,
    pub name: &'a str,
    pub module: Option<&'a str>,
    pub asked_at: JobTime,
    pub time: Range<JobTime>,
    pub call: Option<Call<'a>>,
}

impl<'a> Item<'a> {
    pub(super) fn of_host(stage: usize, kind: TimeKind, label: &'a str, time: Range<JobTime>) -> Self {
        let key = Key { stage, kind, module: None, label, identity: Identity::OnHost };
        Self { key, name: label, module: None, asked_at: time.start, time, call: None }
    }

    pub(super) fn is_of_host(&self) -> bool {
        self.key.identity == Identity::OnHost
    }
}

pub(super) struct Itemizer<'a> {
    scene: &'a Scene<'a>,
    time: Range<JobTime>,
    /// All members of a collective have the key that the first of them gave it.
    collective_keys: FxHashMap<CollectiveIndex, Key<'a>>,
    /// By stage, the operations of its first rank.
    references: BTreeMap<usize, Reference<Name<'a>>>,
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
        let time = scene.job.baseline().step_time(step);
        let mut itemizer = Self { scene, time, collective_keys, references: BTreeMap::new(), stride: 1 };
        let room = MOST_IN_A_ROW.min(MOST_IN_ALL_ROWS / rows.len()).max(1);
        for row in rows {
            let bars = itemizer.bars(&row[0])?;
            itemizer.stride = itemizer.stride.max(bars.len().div_ceil(room));
            itemizer.references.entry(row[0].stage).or_insert_with(|| Reference::new(&operations(&bars).1));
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
        let mut counts = FxHashMap::<(TimeKind, &str, usize), usize>::default();
        let bars = self.bars(member)?;
        let slots = self.slots(member, &bars);
        for (bar, slot) in bars.into_iter().zip(slots) {
            let (kind, module, label) = name_of(&bar);
            let mut key =
                Key { stage: member.stage, kind, module, label, identity: Identity::Aligned(slot.unwrap_or_default()) };
            if slot.is_none() {
                let phase = launches.partition_point(|&launch| launch <= bar.asked_at);
                let count = counts.entry((kind, label, phase)).or_default();
                key = Key { module: None, identity: Identity::InPhase { phase, occurrence: *count }, ..key };
                *count += 1;
            }
            if let Some(slot) = slot.filter(|_| self.joins_short_work() && length(&bar.time) < short) {
                let identity = Identity::Counted(slot.position / self.stride);
                key = Key { kind: TimeKind::Compute, module: None, label: "short operations", identity, ..key };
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

    /// One for each bar. It is `None` for one that is no operation.
    fn slots(&self, member: &Member, bars: &[Bar<'a>]) -> Vec<Option<Slot>> {
        let (positions, names) = operations(bars);
        let mut slots = vec![None; bars.len()];
        for (position, slot) in positions.into_iter().zip(self.references[&member.stage].slots(&names)) {
            slots[position] = Some(slot);
        }
        slots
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
        let mut bars = host_activity(self.scene, member.process, marked)?;
        bars.retain(|bar| match bar.kind {
            TimeKind::Waiting => false,
            TimeKind::Host | TimeKind::Launch | TimeKind::Untraced => length(&bar.time) >= shortest,
            _ => true,
        });
        Ok(bars)
    }

    fn step_over(&self, parts: i64) -> Nanos {
        Nanos(length(&self.time).0 / parts)
    }
}

fn name_of<'a>(bar: &Bar<'a>) -> Name<'a> {
    (bar.kind, bar.module, bar.operator.unwrap_or(bar.name))
}

/// The positions and the names of the bars that are operations. They are in the order in which the host asked for them,
/// since streams may run them in another order on each rank.
fn operations<'a>(bars: &[Bar<'a>]) -> (Vec<usize>, Vec<Name<'a>>) {
    // The rest of an operator that a garbage collection cut in two must not count as its next call.
    let is_rest = |position: usize| match &bars[..=position] {
        [.., before, pause, bar] => {
            pause.kind == TimeKind::Gc
                && (before.time.end, pause.time.end) == (pause.time.start, bar.time.start)
                && name_of(before) == name_of(bar)
        }
        _ => false,
    };
    let mut positions: Vec<_> =
        (0..bars.len()).filter(|&position| bars[position].is_named && !is_rest(position)).collect();
    positions.sort_by_key(|&position| bars[position].asked_at);
    let names = positions.iter().map(|&position| name_of(&bars[position])).collect();
    (positions, names)
}

/// A rank's calls, each with the key that this rank would give it.
fn keyed_calls<'a>(scene: &'a Scene<'a>, member: &Member) -> Vec<(Call<'a>, Key<'a>)> {
    let mut counts = FxHashMap::<&str, usize>::default();
    let mut keyed = Vec::new();
    for call in scene.calls(member.process, member.step) {
        let label = call.own.call.label();
        let count = counts.entry(label).or_default();
        let key = Key {
            stage: member.stage,
            kind: TimeKind::Transfer,
            module: None,
            label,
            identity: Identity::Counted(*count),
        };
        keyed.push((call, key));
        *count += 1;
    }
    keyed
}
