//! The time in which no stream of a device works, by what its next work was waiting for.

use marey_format::internal::{Nanos, RankTime};

use super::Spec;
use super::cover::{Claims, Cover, common, length};
use super::groups::{Groups, Key, Labels, Measure, Rows, Sample};
use super::host::{claim_pauses, waits_for_device};
use super::output::{Column, Unit, Value, values};
use super::view::View;

/// Work that is already launched takes no longer than this to begin, unless something holds it.
const USUAL_GAP: Nanos = Nanos(30_000);

pub(super) const SPEC: Spec = Spec {
    name: "idle",
    keys: &[Key::Start, Key::Device, Key::Stream, Key::Cause, Key::Name, Key::Operator, Key::Module, Key::Annotation],
    default_keys: &[Key::Rank, Key::Cause],
    needed_keys: &[],
    needs: "device work with gaps in it",
    build: |request| request.build(measure),
};

#[derive(Default)]
pub(crate) struct Gaps(pub Sample);

pub(crate) fn measure(view: &View, by: &[Key]) -> Rows<Gaps> {
    let (mut groups, frames, tree) = (Groups::<Gaps>::new(view, by), view.device_frames(), view.tree());
    let waits: Cover = waits_for_device(view).into_iter().collect();
    for (device, mut indices) in view.work_by_device() {
        view.note_if_light("`light` steps have no launches, so the cause of most idle time is unknown there");
        indices.retain(|&index| !view.work[index].time.is_empty());
        let work = || indices.iter().map(|&index| &view.work[index]);
        let busy: Cover = work().map(|work| work.time.clone()).collect();
        // A merged run says how long it was idle, but not when.
        let unplaced = || work().map(|work| work.time.end..work.end);
        let (in_runs, mut claims) = (unplaced().collect::<Cover>(), Claims::default());
        claims.add("unknown", unplaced());
        claim_pauses(view, &mut claims);

        for frame in &frames {
            for gap in busy.gaps_in(&frame.time) {
                let next = indices.get(indices.partition_point(|&index| view.work[index].time.start < gap.end));
                let launch = next.and_then(|&next| tree.origins[next].launch).map(|node| &tree.nodes[node].time);
                let launch = launch.filter(|_| in_runs.within(&gap).next().is_none());
                let drained = waits.within(&(gap.start..gap.start + USUAL_GAP)).next().is_some();
                let mut parts = Vec::new();
                match launch {
                    _ if view.has_unseen_work(frame.step) => {}
                    Some(launch) => {
                        let host = if drained { "after_sync" } else { "host" };
                        parts.extend(claims.divide(&common(&gap, &(gap.start..launch.start)), host));
                        let due = launch.end.max(gap.start) + USUAL_GAP;
                        let usual = if launch.end > gap.start { "launch" } else { "between_kernels" };
                        parts.push((usual, length(&common(&gap, &(launch.start..due)))));
                        parts.push(("queued", length(&common(&gap, &(due..RankTime(i64::MAX))))));
                    }
                    None => parts.extend(claims.divide(&gap, if next.is_some() { "unknown" } else { "host" })),
                }
                let labels = next.map(|&next| view.work_labels(next)).unwrap_or_default();
                let mut labels = Labels { step: frame.step, start: Some(gap.start), device, ..labels };
                for (cause, time) in parts.into_iter().filter(|part| part.1.0 > 0) {
                    labels.kind = Some(cause);
                    if let Some(Gaps(gaps)) = groups.at(&labels) {
                        gaps.0.push(time);
                    }
                }
            }
        }
    }
    groups.finish()
}

impl Measure for Gaps {
    const COLUMNS: &[Column] = &[
        Column::new("count", Unit::Count, "gaps"),
        Column::new("idle_ns", Unit::Time, "idle"),
        Column::new("median_ns", Unit::Time, "median"),
        Column::new("max_ns", Unit::Time, "longest"),
    ];
    const WEIGHT: Option<usize> = Some(1);

    fn merge(&mut self, other: Self) {
        self.0.merge(other.0);
    }

    fn values(self) -> Vec<Value> {
        values![self.0.0.len(), self.0.total(), self.0.median(), self.0.most()]
    }
}
