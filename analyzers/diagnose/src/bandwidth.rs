//! How fast communications moved their bytes, with the waiting left out. The definitions are those of nccl-tests.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use marey_format::internal::Nanos;
use marey_graph::{Communication, Job, median};
use serde::Serialize;

use crate::mean;

pub(crate) const MOST_KINDS: usize = 64;

/// The operation, the group with its size, and the bytes.
type Kind<'a> = (&'a str, Option<&'a str>, usize, Option<i64>);

/// The steady communications of one operation, size and group.
#[derive(Debug, Serialize)]
pub struct CollectiveKind {
    pub op: String,
    pub group_name: Option<String>,
    pub group_size: usize,
    pub bytes: Option<i64>,
    pub count: usize,
    /// The median.
    pub transfer_ns: Nanos,
    /// The mean over its members.
    pub wait_ns: Nanos,
    pub algorithm_bytes_per_second: Option<f64>,
    pub bus_bytes_per_second: Option<f64>,
}

/// Those that took the most time, first. Waiting cannot be told from transfer in one that was not matched.
pub(crate) fn collective_kinds(job: &Job) -> Vec<CollectiveKind> {
    let mut alike = BTreeMap::<_, Vec<(Nanos, Nanos)>>::new();
    for communication in job.communications().filter(|it| it.is_steady && it.is_matched) {
        let call = communication.members[0].call;
        let op = if call.pattern.is_message() { "send" } else { &*call.op };
        let wait = mean(communication.members.iter().map(|member| member.wait));
        let key = (op, call.group.as_deref(), group_size(job, &communication), call.bytes);
        alike.entry(key).or_default().push((communication.transfer, wait));
    }
    let describe = |((op, group, group_size, bytes), times): (Kind, Vec<(Nanos, Nanos)>)| {
        let transfer_ns = median(times.iter().map(|it| it.0)).unwrap_or_default();
        let rates = rates(op, bytes, group_size, transfer_ns);
        CollectiveKind {
            op: op.to_owned(),
            group_name: group.map(str::to_owned),
            group_size,
            bytes,
            count: times.len(),
            transfer_ns,
            wait_ns: mean(times.iter().map(|it| it.1)),
            algorithm_bytes_per_second: rates.map(|it| it.0),
            bus_bytes_per_second: rates.map(|it| it.1),
        }
    };
    let mut kinds: Vec<_> = alike.into_iter().map(describe).collect();
    kinds.sort_by_key(|kind| Reverse(kind.transfer_ns.0.saturating_mul(kind.count as i64)));
    kinds.truncate(MOST_KINDS);
    kinds
}

/// Members that were not recorded count too.
pub fn group_size(job: &Job, Communication { members, .. }: &Communication) -> usize {
    let (groups, call) = (&job.trace.processes()[job.parts[members[0].part].process].groups, members[0].call);
    let group = call.group.as_deref().and_then(|name| groups.get(name)).filter(|_| !call.pattern.is_message());
    group.map_or(0, |group| group.ranks.len()).max(members.len())
}

/// In bytes a second: the size over the time, and what each link carried for that.
pub(crate) fn rates(op: &str, input_bytes: Option<i64>, group_size: usize, transfer: Nanos) -> Option<(f64, f64)> {
    let (bytes, ranks) = (input_bytes.filter(|&bytes| bytes > 0 && transfer > Nanos(0))? as f64, group_size as f64);
    let to_others = (ranks - 1.0) / ranks;
    let (size, on_bus) = match op {
        "all_reduce" => (bytes, 2.0 * to_others),
        "all_gather" | "gather" => (bytes * ranks, to_others),
        "reduce_scatter" | "all_to_all" | "scatter" => (bytes, to_others),
        "broadcast" | "reduce" | "send" | "recv" => (bytes, 1.0),
        _ => return None,
    };
    let rate = size * 1e9 / transfer.0 as f64;
    Some((rate.round(), (rate * on_bus).round()))
}
