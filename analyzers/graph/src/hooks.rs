//! Places in a recording's graph to which an edit can tie communications that the job never made.

use std::ops::Range;

use marey_format::internal::RankTime;
use serde::{Deserialize, Serialize};

use crate::observed::Observed;
use crate::rank_graph::{Edge, Lane, RankGraph};

/// A moment of the host's, for the model's work on either side of it. That work is on the device if there is one.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Hook {
    /// When all that was asked for until then is done.
    After(RankTime),
    /// What is asked for from then on.
    Before(RankTime),
}

pub(crate) struct Anchor {
    pub node: usize,
    /// The step, and the host's time between the node and the hook.
    pub rest: Option<(usize, Range<RankTime>)>,
}

impl RankGraph {
    pub(crate) fn anchor(&self, observed: &Observed, hooks: &[Hook]) -> Vec<Option<Anchor>> {
        if hooks.is_empty() {
            return Vec::new();
        }
        let works = &observed.device.works;
        let begun = |edge: &Edge| match edge.lane {
            Lane::Host { .. } if works.is_empty() => Some(self.times[edge.from as usize]),
            Lane::Run { work } => Some(&works[work as usize]).filter(|it| !it.is_background).map(|it| it.asked_at()),
            _ => None,
        };
        let mut lane: Vec<_> = self.edges.iter().filter_map(|edge| Some((begun(edge)?, edge))).collect();
        lane.sort_by_key(|&(time, _)| time);
        let find = |&hook: &Hook| {
            let (Hook::After(time) | Hook::Before(time)) = hook;
            let next = lane.partition_point(|&(begun, _)| begun <= time);
            let &(_, &Edge { from, to, lane: kind, .. }) = lane.get(next.checked_sub(1)?)?;
            let (from, to) = (from as usize, to as usize);
            Some(match (hook, kind) {
                (Hook::After(_), Lane::Host { step, .. }) => {
                    Anchor { node: from, rest: Some((step as usize, self.times[from]..time.min(self.times[to]))) }
                }
                (Hook::Before(_), Lane::Host { step, .. }) => {
                    Anchor { node: to, rest: Some((step as usize, time.min(self.times[to])..self.times[to])) }
                }
                (Hook::After(_), _) => Anchor { node: to, rest: None },
                (Hook::Before(_), _) => Anchor { node: lane.get(next)?.1.from as usize, rest: None },
            })
        };
        hooks.iter().map(find).collect()
    }
}
