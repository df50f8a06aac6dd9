//! What one rank did in a step, each piece with a key that the same piece has on its peers.

use std::ops::Range;

use marey_format::internal::Nanos;
use marey_graph::{Attendance, Bar, BarKind, JobTime};
use rustc_hash::FxHashMap;

use crate::scene::{Member, Scene};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Key<'a> {
    pub stage: usize,
    pub kind: BarKind,
    pub module: Option<&'a str>,
    /// The operator, since other sizes choose other kernels.
    pub label: &'a str,
    /// For what has no name of its own to go by: how many communications came before it.
    pub phase: usize,
    pub occurrence: usize,
}

pub(crate) struct Item<'a> {
    pub key: Key<'a>,
    pub name: &'a str,
    pub module: Option<&'a str>,
    pub asked_at: JobTime,
    pub time: Range<JobTime>,
    /// With the index of its communication.
    pub call: Option<(usize, &'a Attendance<'a>)>,
}

impl Item<'_> {
    pub(crate) fn length(&self) -> Nanos {
        self.time.end - self.time.start
    }
}

pub(crate) struct Itemizer<'a> {
    scene: &'a Scene<'a>,
    time: Range<JobTime>,
    /// All members of a collective have the key that its first one gave it.
    keys: FxHashMap<usize, Key<'a>>,
    /// So many pieces of work in a row are one item.
    pub stride: usize,
}

impl<'a> Itemizer<'a> {
    pub(crate) fn new(scene: &'a Scene<'a>, step: usize, rows: &[Vec<Member>]) -> Self {
        const MOST_IN_A_ROW: usize = 20_000;
        const MOST_IN_ALL: usize = 160_000;
        let mut itemizer = Self { scene, time: scene.job.recorded.step_time(step), keys: <_>::default(), stride: 1 };
        for member in rows.iter().flatten() {
            for (index, key, _) in itemizer.own_keys(member).collect::<Vec<_>>() {
                itemizer.keys.entry(index).or_insert(key);
            }
        }
        let most = rows.iter().map(|row| itemizer.bars(&row[0]).len()).max().unwrap_or(0);
        itemizer.stride = most.div_ceil(MOST_IN_A_ROW.min(MOST_IN_ALL / rows.len()).max(1)).max(1);
        itemizer
    }

    /// Its work in order of time, then its communications in order of their launches.
    pub(crate) fn items(&self, member: &Member) -> Vec<Item<'a>> {
        let launches: Vec<_> = self.scene.calls(member).map(|(_, call)| call.launch).collect();
        let (mut items, mut counts) = (Vec::<Item>::new(), FxHashMap::<Key, usize>::default());
        let (long, mut pieces) = (Nanos((self.time.end - self.time.start).0 / 500), 0);
        for Bar { kind, name, operator, module, asked_at, time, is_named, .. } in self.bars(member) {
            let mut key =
                Key { stage: member.stage, kind, module, label: operator.unwrap_or(name), phase: 0, occurrence: 0 };
            if !is_named {
                (key.module, key.phase) = (None, launches.partition_point(|&launch| launch <= asked_at));
            }
            // The rest of an operator that a collection cut in two must not count as its next call.
            if let [.., before, pause] = &items[..]
                && pause.key.kind == BarKind::Gc
                && (before.time.end, pause.time.end) == (pause.time.start, time.start)
                && (before.key.label, before.key.module) == (key.label, key.module)
            {
                key.phase = usize::MAX;
            }
            let count = counts.entry(key).or_default();
            (key.occurrence, *count) = (*count, *count + 1);
            if self.stride > 1 && is_named {
                pieces += 1;
                if time.end - time.start < long {
                    let occurrence = pieces / self.stride;
                    let label = "short operations";
                    key = Key { kind: BarKind::Compute, module: None, label, phase: 0, occurrence, ..key };
                    if let Some(last) =
                        items.last_mut().filter(|last| last.key == key && time.start - last.time.end < long)
                    {
                        last.time.end = last.time.end.max(time.end);
                        continue;
                    }
                }
            }
            items.push(Item { key, name, module, asked_at, time, call: None });
        }
        items.extend(self.own_keys(member).map(|(index, key, call)| Item {
            key: if call.call.pattern.is_message() { key } else { self.keys[&index] },
            name: call.call.kernel.as_deref().unwrap_or(&call.call.op),
            module: self.scene.job.parts[call.part].module_of(call.call),
            asked_at: call.launch,
            time: call.start..call.end,
            call: Some((index, call)),
        }));
        items
    }

    fn own_keys(&self, member: &Member) -> impl Iterator<Item = (usize, Key<'a>, &'a Attendance<'a>)> {
        let (mut counts, stage) = (FxHashMap::<&str, usize>::default(), member.stage);
        self.scene.calls(member).map(move |(index, call)| {
            let label = call.call.label();
            let occurrence = *counts.entry(label).and_modify(|count| *count += 1).or_default();
            (index, Key { stage, kind: BarKind::Transfer, module: None, label, phase: 0, occurrence }, call)
        })
    }

    /// The device's work if there is any, else the host's.
    fn bars(&self, member: &Member) -> Vec<Bar<'a>> {
        let (job, marks) = (self.scene.job, self.scene.job.marked_time(member.part, member.step));
        if job.parts[member.part].has_device_work() {
            let bars = job.device_bars(member.part, marks.start.min(self.time.start)..self.time.end);
            return bars.filter(|bar| bar.step == Some(member.step)).collect();
        }
        // Python runs between any two operators, and shows well enough as the gap between them.
        let shortest = Nanos((self.time.end - self.time.start).0 / 200);
        let mut bars = job.host_bars(member.part, marks);
        bars.retain(|bar| match bar.kind {
            BarKind::Waiting => false,
            BarKind::Host | BarKind::Untraced => bar.time.end - bar.time.start >= shortest,
            _ => true,
        });
        bars
    }
}
