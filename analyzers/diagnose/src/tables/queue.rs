//! How many launches wait on each stream: how far the host is ahead of its device.

use marey_format::internal::Nanos;
use rustc_hash::FxHashMap;

use super::Spec;
use super::cover::length;
use super::groups::{Groups, Key, Labels, Measure, Rows, Sample};
use super::launches::{NEEDS, first_work};
use super::output::{Column, Unit, Value, values};
use super::view::View;

/// CUDA blocks a launch at about 1,024, and other commands, which no trace shows here, take some of those places.
const NEARLY_FULL: i64 = 1000;

pub(super) const SPEC: Spec = Spec {
    name: "queue",
    keys: &[Key::Start, Key::Device, Key::Stream],
    default_keys: &[Key::Rank, Key::Stream],
    needed_keys: &[],
    needs: NEEDS,
    build: |request| request.build(measure),
};

#[derive(Default)]
struct Queue {
    depths: Sample<i64>,
    blocked: Nanos,
}

fn measure(view: &View, by: &[Key]) -> Rows<Queue> {
    let (mut groups, tree, kernels) = (Groups::<Queue>::new(view, by), view.tree(), &view.tables.kernels);
    let mut streams = FxHashMap::<_, Vec<_>>::default();
    for (call, index) in first_work(view) {
        let (work, call) = (&view.work[index], &tree.nodes[call].time);
        let place = (kernels.device.get(work.row), kernels.stream.get(work.row));
        streams.entry(place).or_default().push((call, work.time.start.max(call.start), kernels.step.get(work.row)));
    }
    for ((device, stream), mut launches) in streams {
        launches.sort_by_key(|launch| launch.0.start);
        let mut starts: Vec<_> = launches.iter().map(|launch| launch.1).collect();
        starts.sort_unstable();
        for (earlier, (call, _, step)) in launches.into_iter().enumerate() {
            let labels = Labels { step, start: Some(call.start), device, stream, ..Labels::default() };
            let Some(queue) = groups.at(&labels) else { continue };
            let begun = starts.partition_point(|&start| start <= call.start).min(earlier);
            let depth = (earlier + 1 - begun) as i64;
            queue.depths.0.push(depth);
            if depth >= NEARLY_FULL {
                queue.blocked += length(call);
            }
        }
    }
    groups.finish()
}

impl Measure for Queue {
    const COLUMNS: &[Column] = &[
        Column::new("count", Unit::Count, "launches"),
        Column::new("mean_depth", Unit::Real, "mean depth"),
        Column::new("median_depth", Unit::Count, "median"),
        Column::new("max_depth", Unit::Count, "deepest"),
        Column::new("blocked_ns", Unit::Time, "queue full"),
    ];
    const WEIGHT: Option<usize> = None;

    fn merge(&mut self, other: Self) {
        self.depths.merge(other.depths);
        self.blocked += other.blocked;
    }

    fn values(self) -> Vec<Value> {
        let (depths, count) = (&self.depths, self.depths.0.len());
        values![count, depths.0.iter().sum::<i64>() as f64 / count as f64, depths.median(), depths.most(), self.blocked]
    }
}
