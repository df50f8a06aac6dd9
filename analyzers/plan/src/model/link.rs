//! What a collective costs: a latency for each hop, and a time for each byte on the busiest link.

use std::collections::BTreeMap;

use marey_graph::Price;

use crate::base::{Bytes, Strategy, Time, TimePerByte, median};
use crate::measure::Reach;

/// Sizes must differ by this ratio for latency to be told from bandwidth.
const DISTINCT: f64 = 4.0;
/// The most of the transfers' time that a fit puts down to latency.
const MOST_LATENCY_SHARE: f64 = 0.9;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Link {
    pub hop: Time,
    pub per_byte: TimePerByte,
    /// What starting a call costs, in hops.
    pub call_hops: f64,
}

/// What a collective asks of a link.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Traffic {
    pub hops: f64,
    /// In one direction.
    pub bytes: Bytes,
}

/// Some traffic, and the time that it took.
#[derive(Clone, Copy)]
pub(super) struct Sample {
    pub traffic: Traffic,
    pub length: Time,
}

impl Traffic {
    /// `size` is that of the whole buffer, gathered.
    pub(crate) fn new(op: &str, ranks: i64, size: Bytes, strategy: Strategy) -> Self {
        if ranks < 2 {
            return Self::default();
        }
        let ranks = ranks as f64;
        let others = ranks - 1.0;
        let tree_depth = ranks.log2().ceil();
        let (hops, copies) = match (op, strategy) {
            ("all_reduce", Strategy::Ring) => (2.0 * others, 2.0 * others / ranks),
            // Two trees take half each, and an inner rank sends its half up once and down twice.
            ("all_reduce", Strategy::Tree) => (2.0 * tree_depth, others.min(2.0)),
            ("all_reduce", Strategy::ParameterServer) => (2.0, 2.0 * others),
            ("barrier", _) => (tree_depth, 0.0),
            ("broadcast" | "reduce", _) => (tree_depth, 1.0),
            ("send" | "recv", _) => (1.0, 1.0),
            _ => (others, others / ranks),
        };
        Self { hops, bytes: size * copies }
    }
}

impl Link {
    /// The latencies of a kind of link, with no cost for bytes. Between the GPUs of a node, most of NCCL's is its
    /// start.
    pub(crate) fn usual(is_on_gpus: bool, reach: Reach) -> Self {
        let (hop, call_hops) = match (is_on_gpus, reach) {
            (true, Reach::WithinNode) => (Time(1.5e3), 10.0),
            (true, Reach::BetweenNodes) => (Time(1e4), 2.0),
            (false, _) => (Time(5e4), 0.0),
        };
        Self { hop, per_byte: TimePerByte::ZERO, call_hops }
    }

    pub(crate) fn price(self, traffic: Traffic) -> Price {
        let latency = self.hop * (self.call_hops + traffic.hops);
        Price { latency: latency.rounded(), wire: (traffic.bytes * self.per_byte).rounded() }
    }

    /// NCCL chooses a ring or a tree for each call, and Gloo takes a ring.
    pub(crate) fn usual_price(self, op: &str, ranks: i64, size: Bytes, is_on_gpus: bool) -> Price {
        let by = |strategy| self.price(Traffic::new(op, ranks, size, strategy));
        if is_on_gpus {
            std::cmp::min_by_key(by(Strategy::Ring), by(Strategy::Tree), |it| it.total())
        } else {
            by(Strategy::Ring)
        }
    }

    /// The link that keeps the total time of the usual transfers. `usual` gives what they cannot show. `None` if they
    /// moved no bytes.
    pub(super) fn fit(samples: &[Sample], usual: Self) -> Option<Self> {
        let points = Points::new(samples, usual.call_hops);
        let all_bytes = Bytes(points.sum(|point| point.bytes));
        if all_bytes <= Bytes::ZERO {
            return None;
        }
        let hop_ns = if points.have_distinct_sizes() {
            points.least_squares_hop_ns().max(0.0)
        } else {
            usual.hop.0.min(points.least(|point| point.ns / point.hops) / 2.0)
        };
        let longest_hop_ns = MOST_LATENCY_SHARE * points.sum(|point| point.ns) / points.sum(|point| point.hops);
        let hop_ns = hop_ns.min(longest_hop_ns);
        let on_the_wire = Time(points.sum(|point| point.ns - hop_ns * point.hops));
        Some(Self { hop: Time(hop_ns), per_byte: on_the_wire / all_bytes, ..usual })
    }
}

/// The samples of one traffic, with their median length. These are plain numbers, since the fit multiplies them freely.
struct Point {
    hops: f64,
    bytes: f64,
    ns: f64,
    count: f64,
}

struct Points(Vec<Point>);

impl Points {
    fn new(samples: &[Sample], call_hops: f64) -> Self {
        let mut alike = BTreeMap::<_, Vec<Time>>::new();
        for &Sample { traffic, length } in samples {
            if traffic.hops > 0.0 && length > Time::ZERO {
                alike.entry((traffic.hops as i64, traffic.bytes.whole())).or_default().push(length);
            }
        }
        let mut points = Vec::new();
        for ((hops, bytes), lengths) in alike {
            let count = lengths.len() as f64;
            points.push(Point { hops: call_hops + hops as f64, bytes: bytes as f64, ns: median(lengths).0, count });
        }
        Self(points)
    }

    /// Over all samples.
    fn sum(&self, value: impl Fn(&Point) -> f64) -> f64 {
        self.0.iter().map(|point| point.count * value(point)).sum()
    }

    fn least(&self, value: impl Fn(&Point) -> f64) -> f64 {
        self.0.iter().map(value).fold(f64::INFINITY, f64::min)
    }

    fn have_distinct_sizes(&self) -> bool {
        let bytes_a_hop = |point: &Point| point.bytes / point.hops;
        let largest = self.0.iter().map(bytes_a_hop).fold(f64::NEG_INFINITY, f64::max);
        largest > DISTINCT * self.least(bytes_a_hop)
    }

    /// Solves `ns = hop_ns * hops + byte_ns * bytes` on relative errors, so that small transfers decide the latency.
    fn least_squares_hop_ns(&self) -> f64 {
        let hops_hops = self.sum(|point| point.hops * point.hops / (point.ns * point.ns));
        let hops_bytes = self.sum(|point| point.hops * point.bytes / (point.ns * point.ns));
        let bytes_bytes = self.sum(|point| point.bytes * point.bytes / (point.ns * point.ns));
        let hops_time = self.sum(|point| point.hops / point.ns);
        let bytes_time = self.sum(|point| point.bytes / point.ns);
        (hops_time * bytes_bytes - bytes_time * hops_bytes) / (hops_hops * bytes_bytes - hops_bytes * hops_bytes)
    }
}
