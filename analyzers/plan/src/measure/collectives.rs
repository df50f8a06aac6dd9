//! A job's communications, the links that they show, and their prices in another job.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use marey_format::internal::Nanos;
use marey_graph::{Edits, Job, JobTime, Price};
use marey_text::{rate, time};
use serde::Serialize;

use crate::base::config::{Config, Strategy};
use crate::measure::layout::{Cluster, Layout, Role};
use crate::measure::run::Run;
use crate::model::link::{Link, Traffic};
use crate::{Error, Notes, nanos, refuse};

/// The share of a link's rate that carries payload: over a network, and between the GPUs of a node.
const EFFICIENCY: f64 = 0.94;
const EFFICIENCY_BETWEEN_GPUS: f64 = 0.78;
/// Transfers smaller than this show a link's latency and nothing else.
const TELLING_BYTES: f64 = 65_536.0;

/// At the index that it has in [`Job::communications`].
pub(crate) struct Exchange {
    pub op: Arc<str>,
    pub ranks: i64,
    pub role: Role,
    pub reach: Reach,
    /// Of the whole buffer.
    pub size: Option<f64>,
    /// Its lowest rank's part, and the index there of its step.
    pub part: usize,
    pub step: usize,
    pub parts: Vec<usize>,
    pub is_steady: bool,
    pub is_message: bool,
    pub transfer: Range<JobTime>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reach {
    WithinNode,
    BetweenNodes,
}

impl Reach {
    fn in_words(self) -> &'static str {
        if self == Self::WithinNode { "within a node" } else { "between nodes" }
    }

    fn usual(self, is_on_gpus: bool) -> Link {
        Link::usual(is_on_gpus, self == Self::WithinNode)
    }
}

impl Exchange {
    pub(crate) fn all(job: &Job, layout: &Layout) -> Vec<Self> {
        let mut groups = BTreeMap::new();
        let exchange = |communication: marey_graph::Communication| {
            let members = &communication.members;
            let lowest = members.iter().min_by_key(|member| member.rank).unwrap_or(&members[0]);
            let (call, is_message) = (lowest.call, lowest.call.pattern.is_message());
            let describe = || {
                let named = call
                    .group
                    .as_deref()
                    .and_then(|name| job.trace.processes()[job.parts[lowest.part].process].groups.get(name));
                let mut ranks: Vec<_> = match named.filter(|group| !group.ranks.is_empty()) {
                    _ if is_message => {
                        [lowest.rank].into_iter().chain(call.peer.or(members.iter().map(|it| it.rank).max())).collect()
                    }
                    Some(group) => group.ranks.to_vec(),
                    None if members.len() == job.ranks().len() => (0..layout.cluster.ranks as i32).collect(),
                    None => members.iter().map(|member| member.rank).collect(),
                };
                ranks.sort_unstable();
                let reach = if layout.spans_nodes(&ranks) { Reach::BetweenNodes } else { Reach::WithinNode };
                (ranks.len() as i64, if is_message { Role::Model } else { layout.role_of(&ranks) }, reach)
            };
            let key = (lowest.part, call.group.clone(), call.peer.filter(|_| is_message), members.len());
            let (ranks, role, reach) = *groups.entry(key).or_insert_with(describe);
            let copies = if matches!(&*call.op, "all_gather" | "gather") { ranks } else { 1 };
            let bytes =
                members.iter().filter_map(|member| member.call.bytes).max().or((&*call.op == "barrier").then_some(0));
            let start = members.iter().map(|member| member.transfer_start).max().unwrap_or(lowest.start);
            Self {
                op: call.op.clone(),
                size: bytes.map(|bytes| bytes.max(0) as f64 * copies as f64),
                part: lowest.part,
                step: call.step,
                parts: members.iter().map(|member| member.part).collect(),
                is_steady: communication.is_steady,
                transfer: start..start + communication.transfer,
                ranks,
                role,
                reach,
                is_message,
            }
        };
        job.communications().map(exchange).collect()
    }

    pub(crate) fn length(&self) -> Nanos {
        self.transfer.end - self.transfer.start
    }
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct MeasuredLink {
    pub reach: Reach,
    pub latency_ns: Nanos,
    /// `None` if its transfers were too small to tell.
    pub bytes_per_second: Option<f64>,
    #[serde(skip)]
    link: Link,
}

impl MeasuredLink {
    pub(crate) fn link(&self) -> Link {
        self.link
    }
}

/// Each kind of link is taken from the first of the runs that used it.
pub(crate) fn measure_links(runs: &[&Run]) -> Vec<MeasuredLink> {
    let of_reach = |reach| {
        let mut found = runs.iter().filter_map(|run| measure_link(run, reach));
        found.clone().find(|link| link.bytes_per_second.is_some()).or_else(|| found.next())
    };
    [Reach::WithinNode, Reach::BetweenNodes].into_iter().filter_map(of_reach).collect()
}

fn measure_link(run: &Run, reach: Reach) -> Option<MeasuredLink> {
    let used = run.exchanges.iter().filter(|it| it.is_steady && it.reach == reach && it.ranks > 1);
    let mut used: Vec<_> =
        used.filter_map(|it| Some((it, Traffic::of(&it.op, it.ranks, it.size?, Strategy::Ring)))).collect();
    // A message on the host may have arrived long before it was waited for.
    if !run.layout.is_on_gpus && used.iter().any(|(it, traffic)| !it.is_message && traffic.bytes >= TELLING_BYTES) {
        used.retain(|(it, _)| !it.is_message);
    }
    used.sort_by_key(|(it, _)| (it.part, it.transfer.start));
    // Transfers that overlap shared the link, and count as one.
    let mut bursts = Vec::<(usize, Range<JobTime>, Traffic)>::new();
    for (exchange, traffic) in used {
        match bursts.last_mut().filter(|(part, time, _)| *part == exchange.part && exchange.transfer.start < time.end) {
            Some((_, time, all)) => {
                (time.end, all.bytes) = (time.end.max(exchange.transfer.end), all.bytes + traffic.bytes)
            }
            None => bursts.push((exchange.part, exchange.transfer.clone(), traffic)),
        }
    }
    let samples: Vec<_> =
        bursts.into_iter().map(|(_, time, traffic)| (traffic, (time.end - time.start).0 as f64)).collect();
    let link = Link::fit(&samples, reach.usual(run.layout.is_on_gpus))?;
    let is_telling = samples.iter().any(|(traffic, _)| traffic.bytes >= TELLING_BYTES);
    Some(MeasuredLink {
        reach,
        latency_ns: nanos(link.hop_ns),
        bytes_per_second: is_telling.then(|| (1e9 / link.byte_ns).round()),
        link,
    })
}

/// The communication of the job that is asked about.
pub(crate) struct Network<'a> {
    pub layout: &'a Layout,
    pub measured: &'a [MeasuredLink],
    pub asked: &'a Config,
    pub cluster: Cluster,
    /// A factor on the sizes of activations.
    pub batch_ratio: f64,
    /// The link that a bandwidth or a latency is given for.
    pub rated: Reach,
}

impl Network<'_> {
    pub(crate) fn outermost(&self) -> Reach {
        if self.cluster.nodes > 1 { Reach::BetweenNodes } else { Reach::WithinNode }
    }

    fn overrides(&self, reach: Reach) -> bool {
        reach == self.rated && (self.asked.bandwidth_bytes_per_second.is_some() || self.asked.latency_ns.is_some())
    }

    /// Its ranks, its reach and the factor on its size.
    pub(crate) fn reshape(&self, exchange: &Exchange) -> (i64, Reach, f64) {
        let (before, after) = (self.layout.cluster, self.cluster);
        let grows = exchange.role == Role::Replicas;
        let ranks = if grows { (exchange.ranks * after.ranks / before.ranks).max(1) } else { exchange.ranks };
        let reach = match after.nodes {
            _ if after == before => exchange.reach,
            1 => Reach::WithinNode,
            _ if grows || ranks > after.ranks_in_a_node() => Reach::BetweenNodes,
            _ => exchange.reach,
        };
        let carries_activations = exchange.role == Role::Model || &*exchange.op == "all_to_all";
        (ranks, reach, if carries_activations { self.batch_ratio } else { 1.0 })
    }

    /// Prices whatever would differ from the recording, and leaves the rest as it was measured.
    pub(crate) fn reprice(&self, run: &Run, edits: &mut Edits, notes: &mut Notes) -> Result<(), Error> {
        let mut links = BTreeMap::new();
        for (index, exchange) in run.exchanges.iter().enumerate().filter(|(_, it)| it.ranks > 1) {
            let (ranks, reach, ratio) = self.reshape(exchange);
            let is_rerouted =
                self.asked.strategy.is_some() && &*exchange.op == "all_reduce" && exchange.role == Role::Replicas;
            let keeps_route =
                (ranks, reach) == (exchange.ranks, exchange.reach) && !self.overrides(reach) && !is_rerouted;
            if edits.dropped.contains(&index) || (keeps_route && ratio == 1.0) {
                continue;
            }
            if ranks == 1 {
                edits.dropped.insert(index);
                continue;
            }
            let price = match exchange.size {
                // Its own time says more than a link that was fitted to all.
                _ if keeps_route => {
                    let empty = Traffic::of(&exchange.op, ranks, 0.0, Strategy::Ring);
                    let latency = self.measured_at(reach).map_or(Nanos(0), |it| it.link.price(empty).latency);
                    let latency = latency.min(exchange.length());
                    Price { latency, wire: nanos((exchange.length() - latency).0 as f64 * ratio) }
                }
                Some(size) => {
                    let link = match links.get(&reach) {
                        Some(&link) => link,
                        None => *links.entry(reach).or_insert(self.link(reach, notes)?),
                    };
                    self.adjusted(exchange, size, self.price(link, &exchange.op, ranks, size * ratio, exchange.role))
                }
                None if !exchange.is_steady => continue,
                None => refuse!(
                    "the trace does not give the size of its {} calls, so they cannot be priced; record with marey, or with \
                     record_shapes=True in torch.profiler",
                    exchange.op
                ),
            };
            edits.prices.insert(index, price);
        }
        Ok(())
    }

    /// What the fitted link misses of an exchange's own time stays with it, so that no change is no gain.
    fn adjusted(&self, exchange: &Exchange, size: f64, price: Price) -> Price {
        let Some(measured) = self.measured_at(exchange.reach) else { return price };
        let fitted = self.price(measured.link, &exchange.op, exchange.ranks, size, Role::Other).total();
        let shrinking = (price.total().0 as f64 / fitted.0.max(1) as f64).min(1.0);
        let total = (price.total() + nanos((exchange.length() - fitted).0 as f64 * shrinking)).max(Nanos(0));
        let wire = price.wire.min(total);
        Price { latency: total - wire, wire }
    }

    pub(crate) fn price(&self, link: Link, op: &str, ranks: i64, size: f64, role: Role) -> Price {
        let by = |strategy| link.price(Traffic::of(op, ranks, size, strategy));
        match self.asked.strategy.filter(|_| role == Role::Replicas) {
            Some(strategy) => by(strategy),
            // NCCL chooses for each call.
            None if self.layout.is_on_gpus => {
                std::cmp::min_by_key(by(Strategy::Ring), by(Strategy::Tree), |it| it.total())
            }
            None => by(Strategy::Ring),
        }
    }

    fn measured_at(&self, reach: Reach) -> Option<&MeasuredLink> {
        self.measured.iter().find(|link| link.reach == reach)
    }

    pub(crate) fn link(&self, reach: Reach, notes: &mut Notes) -> Result<Link, Error> {
        let (measured, place, is_on_gpus) = (self.measured_at(reach), reach.in_words(), self.layout.is_on_gpus);
        let asked = Some(self.asked).filter(|_| reach == self.rated);
        let hop_ns = match (asked.and_then(|it| it.latency_ns), measured) {
            (Some(latency), _) => latency.0 as f64,
            (None, Some(measured)) => measured.link.hop_ns,
            (None, None) => {
                let usual = reach.usual(is_on_gpus).hop_ns;
                notes.assume(format!("a hop {place} takes {}, which --latency changes", time(nanos(usual))));
                usual
            }
        };
        let measured_rate = measured.and_then(|it| it.bytes_per_second);
        let bytes_per_second = match (asked.and_then(|it| it.bandwidth_bytes_per_second), measured_rate) {
            (Some(nominal), _) => {
                let efficiency =
                    if is_on_gpus && reach == Reach::WithinNode { EFFICIENCY_BETWEEN_GPUS } else { EFFICIENCY };
                notes.assume(format!("payload gets {:.0}% of the link {place}", efficiency * 100.0));
                let sharing = if reach == Reach::BetweenNodes {
                    self.layout.unit().min(self.cluster.ranks_in_a_node())
                } else {
                    1
                };
                if sharing > 1 {
                    notes.assume(format!("{sharing} groups share each node's link"));
                }
                if let Some(measured) = measured_rate.filter(|&measured| nominal > 4.0 * measured) {
                    notes.warn(format!(
                        "the trace moved {} {place}; if something other than the link limited that, a faster one gains less",
                        rate(measured)
                    ));
                }
                nominal * efficiency / sharing as f64
            }
            (None, Some(measured)) => {
                notes.assume(format!(
                    "links {place} move {} with {} a hop, as measured",
                    rate(measured),
                    time(nanos(hop_ns))
                ));
                measured
            }
            (None, None) => {
                let remedy = match (reach, asked) {
                    (Reach::BetweenNodes, _) => {
                        "give its rate, as in --bandwidth 100Gbit, or add a trace from two nodes"
                    }
                    (Reach::WithinNode, Some(_)) => {
                        "give its rate, as in --bandwidth 300GB/s, or add a trace that uses one"
                    }
                    (Reach::WithinNode, None) => "add a trace that uses one",
                };
                refuse!("no trace shows how fast a link {place} is; {remedy}")
            }
        };
        Ok(Link { hop_ns, byte_ns: 1e9 / bytes_per_second, ..reach.usual(is_on_gpus) })
    }
}
