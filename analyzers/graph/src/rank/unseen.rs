//! Launches whose kernels the trace does not show. The device is not idle then, though it has no row.

use std::collections::BTreeSet;

use marey_format::internal::{RankTime, Span, Table, Tables, Warning, WarningKind, words};
use rustc_hash::FxHashSet;

use crate::base::PerName;

const NO_KERNELS: &str = "kernels were launched, but the trace has none, so the device's time is unknown; \
                          profile with the device's activity turned on";
const EMPTY_GRAPHS: &str = "graphs were launched whose kernels are not in the trace, so the device's time is unknown \
                            in those steps; profile with a newer PyTorch, or with graphs turned off";

pub struct UnseenKernels {
    /// The steps that launched them, as the rows number them.
    pub steps: BTreeSet<Option<i64>>,
    pub warning: Warning,
}

pub fn unseen_kernels(tables: &Tables) -> Option<UnseenKernels> {
    let has_only_copies = tables.kernels.kind.iter().all(|kind| matches!(kind, words::MEMCPY | words::MEMSET));
    let (launches, text) = if has_only_copies {
        (api_calls_named(tables, is_any_launch), NO_KERNELS)
    } else {
        (empty_graph_launches(tables), EMPTY_GRAPHS)
    };
    if launches.is_empty() {
        return None;
    }
    let steps = launches.iter().map(|launch| launch.step).collect();
    Some(UnseenKernels { steps, warning: Warning::new(WarningKind::UnseenDeviceWork, text) })
}

fn is_graph_launch(name: &str) -> bool {
    name.contains("GraphLaunch")
}

fn is_any_launch(name: &str) -> bool {
    is_graph_launch(name) || (name.contains("Launch") && name.contains("Kernel"))
}

fn api_calls_named(tables: &Tables, is_wanted: fn(&str) -> bool) -> Vec<Span> {
    let spans = &tables.spans;
    let mut wanted_names = PerName::new(&tables.names);
    let mut calls = Vec::new();
    for row in 0..spans.len() {
        if spans.kind.get(row) != words::API || !wanted_names.get_or_compute(spans.name.get(row), is_wanted) {
            continue;
        }
        // A launch after the last step belongs to none, and its kernel may not have run yet.
        if spans.step.get(row).is_some() || tables.steps.is_empty() {
            calls.push(spans.row(row));
        }
    }
    calls
}

fn empty_graph_launches(tables: &Tables) -> Vec<Span> {
    let mut launches = api_calls_named(tables, is_graph_launch);
    if launches.is_empty() {
        return launches;
    }
    let correlations: FxHashSet<_> = tables.kernels.correlation.iter().collect();
    let has_kernels = |launch: &Span| correlations.contains(&launch.correlation);
    // Where graphs do show their kernels, those launched after the last kernel were still queued when the trace ended.
    if launches.iter().any(has_kernels) {
        let last_seen = correlations.iter().copied().max().flatten();
        launches.retain(|launch| launch.correlation < last_seen);
    }
    launches.retain(|launch| !has_kernels(launch));
    let Some(first_start) = launches.iter().map(|launch| launch.start_ns).min() else { return launches };
    // Some versions of CUPTI give a graph's kernels the wrong id. They are there all the same.
    if count_kernels_without_launch(tables, first_start) >= launches.len() {
        launches.clear();
    }
    launches
}

/// Counts only kernels that began at `since` or later, and were not launched before the trace began.
fn count_kernels_without_launch(tables: &Tables, since: RankTime) -> usize {
    let launched: FxHashSet<_> = tables.spans.correlation.iter().flatten().collect();
    let first_launch = launched.iter().copied().min().unwrap_or(0);
    let is_stray = |id: i64| !launched.contains(&id) && !(1..first_launch).contains(&id);
    let later = tables.kernels.rows().filter(|kernel| kernel.kind == words::KERNEL && kernel.start_ns >= Some(since));
    later.filter(|kernel| kernel.correlation.is_none_or(is_stray)).count()
}
