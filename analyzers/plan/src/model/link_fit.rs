//! The links that recorded transfers show.

use std::ops::Range;

use marey_format::internal::Nanos;
use marey_graph::{JobTime, ProcessIndex};
use serde::Serialize;

use super::link::{Link, Sample, Traffic};
use crate::base::{Bytes, Rate, Strategy};
use crate::measure::{Collective, Reach, Run};

/// Transfers smaller than this show a link's latency and nothing else.
const TELLING_SIZE: Bytes = Bytes(65_536.0);

#[derive(Clone, Copy, Debug, Serialize)]
pub struct MeasuredLink {
    pub reach: Reach,
    pub latency_ns: Nanos,
    /// `None` if its transfers were too small to tell.
    pub bytes_per_second: Option<Rate>,
    #[serde(skip)]
    pub(crate) link: Link,
}

/// Each kind of link is taken from the first of the runs that shows its rate, or else from the first that used it.
pub(crate) fn measure_links(runs: &[&Run]) -> Vec<MeasuredLink> {
    let mut links = Vec::new();
    for reach in [Reach::WithinNode, Reach::BetweenNodes] {
        let mut shown = runs.iter().filter_map(|run| measure_link(run, reach));
        let with_rate = shown.clone().find(|link| link.bytes_per_second.is_some());
        links.extend(with_rate.or_else(|| shown.next()));
    }
    links
}

struct Transfer {
    leader: ProcessIndex,
    time: Range<JobTime>,
    traffic: Traffic,
    is_message: bool,
}

impl Transfer {
    fn new(collective: &Collective) -> Option<Self> {
        Some(Self {
            leader: collective.leader.process,
            time: collective.transfer.clone(),
            traffic: Traffic::new(&collective.op, collective.ranks, collective.size?, Strategy::Ring),
            is_message: collective.is_message,
        })
    }

    fn shows_rate(&self) -> bool {
        self.traffic.bytes >= TELLING_SIZE
    }
}

fn measure_link(run: &Run, reach: Reach) -> Option<MeasuredLink> {
    let used_link =
        |collective: &&Collective| collective.is_steady && collective.reach == reach && collective.ranks > 1;
    let mut transfers: Vec<_> = run.collectives.iter().filter(used_link).filter_map(Transfer::new).collect();
    // A message on the host may have arrived long before it was waited for.
    if !run.layout.is_on_gpus && transfers.iter().any(|transfer| !transfer.is_message && transfer.shows_rate()) {
        transfers.retain(|transfer| !transfer.is_message);
    }
    join_overlapping(&mut transfers);

    let sample = |transfer: &Transfer| Sample {
        traffic: transfer.traffic,
        length: (transfer.time.end - transfer.time.start).into(),
    };
    let samples: Vec<_> = transfers.iter().map(sample).collect();
    let link = Link::fit(&samples, Link::usual(run.layout.is_on_gpus, reach))?;
    let rate = transfers.iter().any(Transfer::shows_rate).then(|| Rate(link.per_byte.rate().0.round()));
    Some(MeasuredLink { reach, latency_ns: link.hop.rounded(), bytes_per_second: rate, link })
}

/// Transfers that overlap shared the link, and count as one.
fn join_overlapping(transfers: &mut Vec<Transfer>) {
    transfers.sort_by_key(|transfer| (transfer.leader, transfer.time.start));
    transfers.dedup_by(|later, kept| {
        let overlaps = later.leader == kept.leader && later.time.start < kept.time.end;
        if overlaps {
            kept.time.end = kept.time.end.max(later.time.end);
            kept.traffic.bytes += later.traffic.bytes;
        }
        overlaps
    });
}
