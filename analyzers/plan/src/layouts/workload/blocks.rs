//! Which of a model's modules are its blocks: the items of a list that repeat, such as `layers.0` and `layers.1`.

use std::collections::{BTreeMap, BTreeSet};

use marey_format::internal::{ModelGraph, ModuleCall};

/// In the order in which they ran.
pub(super) fn find_blocks(graph: &ModelGraph) -> Vec<&ModuleCall> {
    let items: Vec<_> = graph.modules.iter().filter(|call| is_list_item(call) && call.first < call.end).collect();
    let outer = outermost(&items);
    if let Some(blocks) = repeated_run(graph, &outer) {
        return blocks;
    }
    // A `Sequential` may hold the list of blocks as one of its own items.
    let is_inner = |item: &&ModuleCall| !outer.iter().any(|it| it.path == item.path) && has_children(graph, item);
    let inner: Vec<_> = items.iter().copied().filter(is_inner).collect();
    repeated_run(graph, &outermost(&inner)).unwrap_or_else(|| with_weights(graph, &outer))
}

fn is_list_item(call: &ModuleCall) -> bool {
    call.path.rsplit('.').next().is_some_and(|name| name.parse::<usize>().is_ok())
}

fn has_children(graph: &ModelGraph, call: &ModuleCall) -> bool {
    let prefix = format!("{}.", call.path);
    graph.modules.iter().any(|inner| inner.path.starts_with(&prefix))
}

/// Outer calls come before those inside them.
fn outermost<'a>(calls: &[&'a ModuleCall]) -> Vec<&'a ModuleCall> {
    let mut kept = calls.to_vec();
    kept.dedup_by(|later, earlier| later.first < earlier.end);
    kept
}

/// From the first item that has a twin to the last. Twins read parameters of the same sizes.
fn repeated_run<'a>(graph: &ModelGraph, items: &[&'a ModuleCall]) -> Option<Vec<&'a ModuleCall>> {
    let items = with_weights(graph, items);
    let sizes: Vec<_> = items.iter().map(|item| parameter_sizes(graph, item)).collect();
    let mut counts = BTreeMap::<_, usize>::new();
    for of_one in &sizes {
        *counts.entry(of_one).or_default() += 1;
    }
    // An embedding and a head may be of one size too, and are no blocks.
    let has_deep_twins = (0..items.len()).any(|at| counts[&sizes[at]] > 1 && has_children(graph, items[at]));
    let has_twin = |&at: &usize| counts[&sizes[at]] > 1 && (!has_deep_twins || has_children(graph, items[at]));
    let first = (0..items.len()).find(has_twin)?;
    let last = (0..items.len()).rfind(has_twin)?;
    Some(items[first..=last].to_vec())
}

fn with_weights<'a>(graph: &ModelGraph, items: &[&'a ModuleCall]) -> Vec<&'a ModuleCall> {
    items.iter().copied().filter(|item| !parameter_sizes(graph, item).is_empty()).collect()
}

fn parameter_sizes(graph: &ModelGraph, call: &ModuleCall) -> Vec<u64> {
    let operators = &graph.operators[call.first..call.end];
    let read: BTreeSet<_> = operators.iter().flat_map(|operator| &operator.parameters).collect();
    read.into_iter().map(|&parameter| graph.parameters[parameter].bytes).collect()
}
