//! The training thread's time in each step, divided by what it was doing.

use marey_format::internal::{Nanos, SUMMARISED_KINDS, Table, words};

use super::Spec;
use super::cover::{Claims, Stretch, stretch};
use super::groups::{Groups, Key, Labels, Measure, Rows};
use super::output::{Column, Unit, Value, values};
use super::tree::AUTOGRAD_NODE;
use super::view::{Frame, View};

pub(super) const SPEC: Spec = Spec {
    name: "host",
    keys: &[Key::Kind],
    default_keys: &[Key::Rank, Key::Kind],
    needed_keys: &[],
    needs: "steps or host spans",
    build: |request| request.build(measure),
};

#[derive(Default)]
pub(crate) struct Spent(pub Nanos);

pub(crate) fn measure(view: &View, by: &[Key]) -> Rows<Spent> {
    view.note_if_light("`light` steps have no operators, so their time counts as `other` or `communication`");
    let (main, mut claims) = (view.main_thread(), Claims::default());
    claim_pauses(view, &mut claims);
    claims.add("synchronization", waits_for_device(view));
    // Other operators, such as `wait_tensor` and autograd's nodes, may be asleep for a communication.
    claims.add("operators", view.span_times(words::OPERATOR, |on, name| on == main && name.starts_with("aten::")));
    let on_host = view.tables.collectives.rows().filter(|row| row.device.is_none());
    claims.add("communication", on_host.filter_map(|row| stretch(row.start_ns?, row.duration_ns)));
    claims.add("operators", view.span_times(words::OPERATOR, |on, name| on == main || name.starts_with(AUTOGRAD_NODE)));

    let mut frames = view.step_frames(|_| None);
    if view.tables.steps.is_empty() {
        let spans = view.tables.spans.rows().filter_map(|row| stretch(row.start_ns, row.duration_ns));
        let whole = spans.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
        frames.extend(whole.map(|time| Frame { step: None, time }));
    }
    let mut groups = Groups::<Spent>::new(view, by);
    for frame in &frames {
        for (kind, time) in claims.divide(&frame.time, "other") {
            if let Some(spent) = groups.at(&Labels { step: frame.step, kind: Some(kind), ..Labels::default() }) {
                spent.0 += time;
            }
        }
    }
    groups.finish()
}

/// What keeps the training thread from training. A collection on any thread holds the GIL.
pub(super) fn claim_pauses(view: &View, claims: &mut Claims) {
    let main = view.main_thread();
    // In the order of the columns of `steps`, so that the tables and the wall time agree.
    for kind in SUMMARISED_KINDS {
        claims.add(words::ALL[kind.index()], view.span_times(kind, |thread, _| thread == main || kind == words::GC));
    }
}

/// The calls in which the training thread waits for a device.
pub(super) fn waits_for_device(view: &View) -> Vec<Stretch> {
    let main = view.main_thread();
    let mut waits = view.span_times(words::API, |thread, name| thread == main && name.contains("Synchronize"));
    // A `light` step has its waits only here, with no thread.
    if view.tables.steps.detail.iter().any(|detail| detail == Some(words::LIGHT)) {
        let syncs = view.tables.syncs.rows();
        let blocking =
            syncs.filter(|row| matches!(row.kind, words::EVENT_SYNC | words::STREAM_SYNC | words::DEVICE_SYNC));
        waits.extend(blocking.filter_map(|row| stretch(row.start_ns, row.duration_ns)));
    }
    waits
}

impl Measure for Spent {
    const COLUMNS: &[Column] = &[Column::new("total_ns", Unit::Time, "time")];
    const WEIGHT: Option<usize> = Some(0);

    fn merge(&mut self, other: Self) {
        self.0 += other.0;
    }

    fn values(self) -> Vec<Value> {
        values![self.0]
    }
}
