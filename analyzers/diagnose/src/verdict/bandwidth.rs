//! How fast collectives moved their bytes, with the waiting left out. The definitions are those of nccl-tests.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use marey_format::internal::Nanos;
use marey_graph::{Job, mean, median, query, share};

use crate::model::CollectiveKind;

const MOST_KINDS: usize = 64;

/// In bytes a second.
#[derive(Clone, Copy)]
pub struct Bandwidth {
    /// The size over the time.
    pub algorithm: f64,
    /// What each link carried for that.
    pub bus: f64,
}

impl Bandwidth {
    /// `None` if the size, the time or the operation's traffic is not known.
    pub(crate) fn new(op: &str, input_bytes: Option<i64>, group_size: usize, transfer: Nanos) -> Option<Self> {
        let bytes = input_bytes? as f64;
        if bytes <= 0.0 || transfer <= Nanos(0) {
            return None;
        }
        let ranks = group_size as f64;
        let to_others = (ranks - 1.0) / ranks;
        let (size, share_on_bus) = match op {
            "all_reduce" => (bytes, 2.0 * to_others),
            "all_gather" | "gather" => (bytes * ranks, to_others),
            "reduce_scatter" | "all_to_all" | "scatter" => (bytes, to_others),
            "broadcast" | "reduce" | "send" | "recv" => (bytes, 1.0),
            _ => return None,
        };
        let rate = size * 1e9 / transfer.0 as f64;
        Some(Self { algorithm: rate.round(), bus: (rate * share_on_bus).round() })
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Kind<'a> {
    op: &'a str,
    group_name: Option<&'a str>,
    group_size: usize,
    bytes: Option<i64>,
}

#[derive(Default)]
struct Times {
    transfers: Vec<Nanos>,
    waits: Vec<Nanos>,
}

/// The kinds that took the most time, first. Collectives that were not matched are left out, since their waiting cannot
/// be told from their transfer.
pub(super) fn collective_kinds(job: &Job) -> Vec<CollectiveKind> {
    let mut by_kind = BTreeMap::<Kind, Times>::new();
    for collective in query::collectives(job).filter(|collective| collective.is_steady && collective.is_matched) {
        let call = collective.first_call();
        let group_size = collective.group_size(job);
        let kind = Kind { op: collective.op(), group_name: call.group.as_deref(), group_size, bytes: call.bytes };
        let times = by_kind.entry(kind).or_default();
        times.transfers.push(collective.transfer);
        times.waits.push(mean(collective.members.iter().map(|member| member.wait)));
    }
    let mut kinds = Vec::new();
    for (Kind { op, group_name, group_size, bytes }, Times { transfers, waits }) in by_kind {
        let count = transfers.len();
        let transfer_ns = median(transfers).unwrap_or_default();
        let bandwidth = Bandwidth::new(op, bytes, group_size, transfer_ns);
        kinds.push(CollectiveKind {
            op: op.to_owned(),
            group_name: group_name.map(str::to_owned),
            group_size,
            bytes,
            count,
            transfer_ns,
            wait_ns: mean(waits),
            algorithm_bytes_per_second: bandwidth.map(|bandwidth| bandwidth.algorithm),
            bus_bytes_per_second: bandwidth.map(|bandwidth| bandwidth.bus),
        });
    }
    costliest(kinds)
}

/// Joins the kinds of several blocks of a run. A kind's transfer is the median of its blocks'.
pub(super) fn merge_kinds(of_blocks: impl Iterator<Item = CollectiveKind>) -> Vec<CollectiveKind> {
    let mut alike = BTreeMap::<_, Vec<CollectiveKind>>::new();
    for kind in of_blocks {
        alike.entry((kind.op.clone(), kind.group_name.clone(), kind.group_size, kind.bytes)).or_default().push(kind);
    }
    let mut merged = Vec::new();
    for mut kinds in alike.into_values() {
        let count = kinds.iter().map(|kind| kind.count).sum();
        let wait_ns = kinds.iter().map(|kind| share(kind.wait_ns, kind.count as f64 / count as f64)).sum();
        kinds.sort_by_key(|kind| kind.transfer_ns);
        merged.push(CollectiveKind { count, wait_ns, ..kinds.swap_remove((kinds.len() - 1) / 2) });
    }
    costliest(merged)
}

fn costliest(mut kinds: Vec<CollectiveKind>) -> Vec<CollectiveKind> {
    kinds.sort_by_key(|kind| Reverse(kind.transfer_ns.0.saturating_mul(kind.count as i64)));
    kinds.truncate(MOST_KINDS);
    kinds
}
