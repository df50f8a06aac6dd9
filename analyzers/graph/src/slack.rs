//! How near each rank is to the critical path.

use marey_format::internal::Nanos;

use crate::clocks::JobTime;
use crate::job::Job;

impl Job<'_> {
    /// For each part and each of its steps, how much later it could have reached any one of its communications, or its
    /// own end, before some step would have ended later.
    pub fn slack(&self) -> Vec<Vec<Nanos>> {
        let replay = &self.recorded;
        let mut latest = vec![JobTime(i64::MAX); replay.times.len()];
        for (step, replayed) in self.steps.iter().zip(&replay.steps) {
            for &(part, step) in &step.members {
                latest[replay.firsts[part] + self.parts[part].skeleton.step_nodes[step].end] = replayed.time.end;
            }
        }
        for &node in replay.order.iter().rev() {
            let inward = &replay.edges[replay.edges.partition_point(|edge| edge.to < node)..];
            for edge in inward.iter().take_while(|edge| edge.to == node) {
                latest[edge.from] = latest[edge.from].min(latest[node] + (Nanos(0) - edge.length));
            }
        }
        let of_part = |(part, &first): (&crate::Part, &usize)| {
            let float = |node: usize| (latest[first + node] - replay.times[first + node]).max(Nanos(0));
            // All ranks leave their last communication together, so their ends say little where there is one.
            let mut least: Vec<_> = part.skeleton.step_nodes.iter().map(|_| None::<Nanos>).collect();
            for (call, nodes) in part.calls.iter().zip(&part.skeleton.call_nodes) {
                least[call.step] =
                    Some(least[call.step].map_or(float(nodes.start), |least| least.min(float(nodes.start))));
            }
            let ends = part.skeleton.step_nodes.iter().map(|step| float(step.end));
            least.into_iter().zip(ends).map(|(least, end)| least.unwrap_or(end)).collect()
        };
        self.parts.iter().zip(&replay.firsts).map(of_part).collect()
    }
}
