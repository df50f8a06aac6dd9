//! What a communication costs: a latency for each hop, and a time for each byte on the busiest link.

use std::collections::BTreeMap;

use marey_graph::Price;
use serde::{Deserialize, Serialize};

use crate::base::config::Strategy;
use crate::{middle, nanos};

/// Sizes must differ this much for latency to be told from bandwidth.
const DISTINCT: f64 = 4.0;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Traffic {
    pub hops: f64,
    /// In one direction.
    pub bytes: f64,
}

impl Traffic {
    /// `size` is that of the whole buffer, gathered.
    pub fn of(op: &str, ranks: i64, size: f64, strategy: Strategy) -> Self {
        let (others, depth) = (ranks as f64 - 1.0, (ranks as f64).log2().ceil());
        let (hops, copies) = match (op, strategy) {
            _ if ranks < 2 => (0.0, 0.0),
            ("all_reduce", Strategy::Ring) => (2.0 * others, 2.0 * others / ranks as f64),
            // Two trees take half each, and an inner rank sends its half up once and down twice.
            ("all_reduce", Strategy::Tree) => (2.0 * depth, others.min(2.0)),
            ("all_reduce", Strategy::ParameterServer) => (2.0, 2.0 * others),
            ("barrier", _) => (depth, 0.0),
            ("broadcast" | "reduce", _) => (depth, 1.0),
            ("send" | "recv", _) => (1.0, 1.0),
            _ => (others, others / ranks as f64),
        };
        Self { hops, bytes: copies * size }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Link {
    pub hop_ns: f64,
    pub byte_ns: f64,
    /// What starting a call costs, in hops.
    pub call_hops: f64,
}

impl Link {
    /// The latencies of a kind of link, with no cost for bytes. Between the GPUs of a node, most of NCCL's is its start.
    pub fn usual(is_on_gpus: bool, is_within_node: bool) -> Self {
        let (hop_ns, call_hops) = match (is_on_gpus, is_within_node) {
            (true, true) => (1.5e3, 10.0),
            (true, false) => (1e4, 2.0),
            (false, _) => (5e4, 0.0),
        };
        Self { hop_ns, byte_ns: 0.0, call_hops }
    }

    pub fn price(self, traffic: Traffic) -> Price {
        Price {
            latency: nanos(self.hop_ns * (self.call_hops + traffic.hops)),
            wire: nanos(self.byte_ns * traffic.bytes),
        }
    }

    /// From traffic and the nanoseconds that it took. The total time of the usual transfers is kept.
    /// `usual` gives what they cannot show.
    pub fn fit(samples: &[(Traffic, f64)], usual: Self) -> Option<Self> {
        let mut alike = BTreeMap::<_, Vec<f64>>::new();
        for (traffic, length) in samples.iter().filter(|(traffic, length)| traffic.hops > 0.0 && *length > 0.0) {
            alike.entry((traffic.hops as i64, traffic.bytes as i64)).or_default().push(*length);
        }
        let point = |((hops, bytes), lengths): ((i64, i64), Vec<f64>)| {
            [usual.call_hops + hops as f64, bytes as f64, lengths.len() as f64, middle(lengths)]
        };
        let points: Vec<_> = alike.into_iter().map(point).collect();
        let least = |value: fn(&[f64; 4]) -> f64| points.iter().map(value).fold(f64::INFINITY, f64::min);
        let sum = |value: &dyn Fn(f64, f64, f64) -> f64| {
            points.iter().map(|&[hops, bytes, count, length]| count * value(hops, bytes, length)).sum::<f64>()
        };
        let all_bytes = Some(sum(&|_, bytes, _| bytes)).filter(|&bytes| bytes > 0.0)?;
        let quickest_hop = least(|point| point[3] / point[0]);
        let hop_ns = if -least(|point| -point[1] / point[0]) > DISTINCT * least(|point| point[1] / point[0]) {
            // Least squares on relative errors, so that small transfers decide the latency.
            let product = |a: fn(f64, f64) -> f64| sum(&|hops, bytes, length| a(hops, bytes) / (length * length));
            let (hh, hb, bb) = (product(|h, _| h * h), product(|h, b| h * b), product(|_, b| b * b));
            let (ht, bt) = (sum(&|hops, _, length| hops / length), sum(&|_, bytes, length| bytes / length));
            ((ht * bb - bt * hb) / (hh * bb - hb * hb)).max(0.0)
        } else {
            usual.hop_ns.min(quickest_hop / 2.0)
        };
        let all_time = sum(&|_, _, length| length);
        let hop_ns = hop_ns.min(0.9 * all_time / sum(&|hops, _, _| hops));
        Some(Self { hop_ns, byte_ns: sum(&|hops, _, length| length - hop_ns * hops) / all_bytes, ..usual })
    }
}
