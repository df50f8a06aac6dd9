//! The critical path: the chain that decided when a step ended, walked back from its end and clipped at its start.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use rayon::prelude::*;
use serde::Serialize;

use crate::clocks::JobTime;
use crate::job::{Error, Job};
use crate::rank_graph::{Lane, Observed};
use crate::timeline::Activity;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum SegmentKind {
    Compute,
    Transfer,
    Launch,
    Host,
    DataLoading,
    Gc,
    Untraced,
}

#[derive(Clone, Debug, Serialize)]
pub struct Segment {
    pub rank: i32,
    /// `None` on the host.
    pub device: Option<i32>,
    pub kind: SegmentKind,
    pub name: Arc<str>,
    pub start_ns: JobTime,
    pub end_ns: JobTime,
}

/// A stretch of the path on one lane.
struct Leg {
    step: usize,
    time: Range<JobTime>,
    lane: Lane,
    call: Option<usize>,
}

impl Job<'_> {
    /// The segments that tile each of these steps, given as indices into [`Job::steps`].
    pub fn critical_paths(&self, steps: &[usize]) -> Result<Vec<Vec<Segment>>, Error> {
        let mut legs = BTreeMap::<usize, Vec<Leg>>::new();
        for (position, &step) in steps.iter().enumerate() {
            self.walk(step, |part, time, lane, call| {
                legs.entry(part).or_default().push(Leg { step: position, time, lane, call });
            });
        }
        let expanded = legs.into_par_iter().map(|(part, legs)| self.expand(part, &legs));
        let mut paths = vec![Vec::<Segment>::new(); steps.len()];
        for (step, segment) in expanded.collect::<Result<Vec<_>, _>>()?.into_iter().flatten() {
            paths[step].push(segment);
        }
        for path in &mut paths {
            path.sort_by_key(|segment| segment.start_ns);
            path.dedup_by(|next, kept| {
                let same = (next.rank, next.kind, &next.name) == (kept.rank, kept.kind, &kept.name);
                if same {
                    kept.end_ns = next.end_ns;
                }
                same
            });
        }
        Ok(paths)
    }

    fn walk(&self, step: usize, mut visit: impl FnMut(usize, Range<JobTime>, Lane, Option<usize>)) {
        let (replay, step) = (&self.recorded, &self.recorded.steps[step]);
        let ((mut node, mut part), mut cursor) = (step.last, step.time.end);
        while let Some(edge) = replay.causes[node].map(|edge| replay.edges[edge]).filter(|_| cursor > step.time.start) {
            let start = replay.times[edge.from].max(step.time.start);
            if start < cursor {
                visit(edge.part, start..cursor, edge.lane, edge.call);
                cursor = start;
            }
            (node, part) = (edge.from, edge.part);
        }
        // The rank that holds the path began recording after another. A step of no length still gets a segment.
        if cursor > step.time.start || step.time.is_empty() {
            visit(part, step.time.start..cursor, Lane::Order, None);
        }
    }

    /// Names the legs that one part holds, from its rows.
    fn expand(&self, part: usize, legs: &[Leg]) -> Result<Vec<(usize, Segment)>, Error> {
        let tables = self.trace.read(self.parts[part].process)?.tables;
        let Observed { timeline, marks, .. } = Observed::of(&tables);
        let [off_cpu, handover, device, unrecorded] =
            ["off CPU", "hand-over to a communication thread", "device work", "before recording"].map(Arc::<str>::from);
        let (rank, mut segments) = (self.parts[part].rank, Vec::new());
        for leg in legs {
            let mut add = |kind, name, time: Range<JobTime>| {
                segments.push((
                    leg.step,
                    Segment { rank, device: None, kind, name, start_ns: time.start, end_ns: time.end },
                ));
            };
            match (leg.lane, leg.call) {
                (_, Some(call)) => {
                    add(SegmentKind::Transfer, self.parts[part].skeleton.calls[call].op.clone(), leg.time.clone());
                }
                (Lane::Thread, _) => {
                    let local = self.clocks.local(part, leg.time.start)..self.clocks.local(part, leg.time.end);
                    let (mut pieces, mut start) = (timeline.within(local).peekable(), leg.time.start);
                    while let Some((time, piece)) = pieces.next() {
                        let detailed = || marks.step_at(time.start).is_some_and(|step| marks.steps[step].has_operators);
                        let kind = match piece.activity {
                            Activity::Compute => SegmentKind::Compute,
                            Activity::Launch => SegmentKind::Launch,
                            Activity::Loading => SegmentKind::DataLoading,
                            Activity::Gc => SegmentKind::Gc,
                            Activity::Stall | Activity::Wait => SegmentKind::Host,
                            Activity::Host if detailed() => SegmentKind::Host,
                            Activity::Host | Activity::Untraced => SegmentKind::Untraced,
                        };
                        let asleep = matches!(piece.activity, Activity::Stall | Activity::Wait);
                        let name = if asleep { off_cpu.clone() } else { tables.names.share(piece.name) };
                        let end = pieces.peek().map_or(leg.time.end, |_| start + (time.end - time.start));
                        add(kind, name, start..end);
                        start = end;
                    }
                    if start < leg.time.end {
                        add(SegmentKind::Untraced, unrecorded.clone(), start..leg.time.end);
                    }
                }
                (Lane::Worker, _) => add(SegmentKind::Launch, handover.clone(), leg.time.clone()),
                (Lane::Stream, _) => add(SegmentKind::Untraced, device.clone(), leg.time.clone()),
                (Lane::Order | Lane::Link, _) => add(SegmentKind::Untraced, unrecorded.clone(), leg.time.clone()),
            }
        }
        Ok(segments)
    }
}
