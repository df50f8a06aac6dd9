//! Launches whose work the trace does not show. The device is not idle then, though it has no row.

use std::collections::BTreeSet;

use marey_format::internal::{RankTime, Span, Table, Tables, Warning, WarningKind, words};
use rustc_hash::FxHashSet;

pub struct UnseenWork {
    /// The steps that launched it, as the rows number them.
    pub steps: BTreeSet<Option<i64>>,
    pub warning: Warning,
}

#[derive(Clone, Copy, PartialEq)]
enum ApiCall {
    GraphLaunch,
    KernelLaunch,
    Other,
}

impl ApiCall {
    fn named(name: &str) -> Self {
        if name.contains("GraphLaunch") {
            Self::GraphLaunch
        } else if name.contains("Launch") && name.contains("Kernel") {
            Self::KernelLaunch
        } else {
            Self::Other
        }
    }
}

const NO_KERNELS: &str = "kernels were launched, but the trace has none, so the device's time is unknown; \
                          profile with the device's activity turned on";
const EMPTY_GRAPHS: &str = "graphs were launched whose kernels are not in the trace, so the device's time is unknown \
                            in those steps; profile with a newer PyTorch, or with graphs turned off";

pub fn unseen_work(tables: &Tables) -> Option<UnseenWork> {
    let (launches, text) = if tables.kernels.kind.iter().all(|kind| matches!(kind, words::MEMCPY | words::MEMSET)) {
        (calls(tables, |call| call != ApiCall::Other), NO_KERNELS)
    } else {
        (empty_graph_launches(tables), EMPTY_GRAPHS)
    };
    let steps: BTreeSet<_> = launches.iter().map(|launch| launch.step).collect();
    (!steps.is_empty()).then(|| UnseenWork { steps, warning: Warning::new(WarningKind::UnseenDeviceWork, text) })
}

fn calls(tables: &Tables, is_wanted: impl Fn(ApiCall) -> bool) -> Vec<Span> {
    let (spans, mut by_name) = (&tables.spans, vec![None; tables.names.count()]);
    let mut found = Vec::new();
    for row in (0..spans.len()).filter(|&row| spans.kind.get(row) == words::API) {
        let name = spans.name.get(row);
        let call = *by_name[name.index()].get_or_insert_with(|| ApiCall::named(&tables.names[name]));
        // Work after the last step belongs to none, and may not have run yet.
        if is_wanted(call) && (spans.step.get(row).is_some() || tables.steps.is_empty()) {
            found.push(spans.row(row));
        }
    }
    found
}

fn empty_graph_launches(tables: &Tables) -> Vec<Span> {
    let mut launches = calls(tables, |call| call == ApiCall::GraphLaunch);
    if launches.is_empty() {
        return launches;
    }
    let with_work: FxHashSet<_> = tables.kernels.correlation.iter().collect();
    let has_work = |launch: &Span| with_work.contains(&launch.correlation);
    // Where graphs do show their kernels, those launched after the last kernel were still queued when the trace ended.
    let last_seen = with_work.iter().copied().max().flatten();
    if launches.iter().any(has_work) {
        launches.retain(|launch| launch.correlation < last_seen);
    }
    launches.retain(|launch| !has_work(launch));
    let Some(first) = launches.iter().map(|launch| launch.start_ns).min() else { return launches };
    // Some versions of CUPTI give a graph's kernels the wrong id. They are there all the same.
    if kernels_without_launch(tables, first) >= launches.len() {
        launches.clear();
    }
    launches
}

/// Of those that began since this moment, and were not launched before the trace began.
fn kernels_without_launch(tables: &Tables, since: RankTime) -> usize {
    let launched: FxHashSet<_> = tables.spans.correlation.iter().flatten().collect();
    let first_launch = launched.iter().copied().min().unwrap_or(0);
    let is_stray = |id: i64| !launched.contains(&id) && !(1..first_launch).contains(&id);
    let later = tables.kernels.rows().filter(|kernel| kernel.kind == words::KERNEL && kernel.start_ns >= Some(since));
    later.filter(|kernel| kernel.correlation.is_none_or(is_stray)).count()
}
