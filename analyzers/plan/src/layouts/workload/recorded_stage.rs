//! The part of the model that one recorded rank holds, as units with their times.

use std::collections::{BTreeMap, BTreeSet};

use marey_format::internal::{ModelGraph, ModuleCall};

use super::blocks::find_blocks;
use super::dataflow::{Dataflow, Facts, Role, weights_of};
use super::model_unit::{Loss, Unit, Weights};
use crate::base::{Bytes, Error, refuse};
use crate::measure::ModuleTimes;

/// Cross entropy holds its input, the log-probabilities and a gradient of each, in single precision.
const COPIES_IN_A_LOSS: f64 = 4.0;
const FLOAT: Bytes = Bytes(4.0);

pub(super) struct RecordedStage {
    pub before: Unit,
    pub blocks: Vec<Unit>,
    pub after: Unit,
    pub loss: Loss,
    /// What both `before` and `after` read.
    pub tied: Weights,
    pub block_names: Vec<String>,
    pub facts: Facts,
}

impl RecordedStage {
    pub(super) fn read(graph: &ModelGraph, times: &ModuleTimes) -> Result<Self, Error> {
        if graph.operators.iter().all(|operator| operator.shapes.is_empty()) {
            refuse!(
                "the trace's graph has no shapes, since an earlier release captured it; record it again with --graph"
            );
        }
        let calls = find_blocks(graph);
        let (Some(first), Some(last)) = (calls.first(), calls.last()) else {
            refuse!(
                "{} has no blocks to lay out; they are the items of a ModuleList or a Sequential that have parameters",
                graph.root
            );
        };
        if let Some(repeated) = first_called_twice(&calls) {
            refuse!("{} is called more than once in a pass, and blocks that share weights are not modelled", repeated);
        }

        let mut flow = Dataflow::new(graph);
        let (before, read_before) = flow.walk(0..first.first, Role::Edge, "");
        let mut units = vec![before];
        for (position, call) in calls.iter().enumerate() {
            // What lies between two blocks goes with the earlier one.
            let end = calls.get(position + 1).map_or(call.end, |next| next.first);
            units.push(flow.walk(call.first..end, Role::Block, &format!("block {}", call.path)).0);
        }
        let (after, read_after) = flow.walk(last.end..graph.operators.len(), Role::Edge, "");
        let loss = Loss {
            forward: times.outside.forward,
            backward: times.outside.backward,
            input: after.output,
            peak: after.matrices.last().map_or(after.output, |head| FLOAT * head.rows * head.columns)
                * COPIES_IN_A_LOSS,
        };
        units.push(after);
        add_times(&mut units, graph, &calls, times);

        let mut tied = Weights::default();
        for &parameter in read_before.intersection(&read_after) {
            tied += weights_of(&graph.parameters[parameter]);
        }
        Ok(Self {
            loss,
            after: units.pop().unwrap_or_default(),
            before: units.remove(0),
            blocks: units,
            tied,
            block_names: calls.iter().map(|call| call.path.clone()).collect(),
            facts: flow.facts,
        })
    }
}

fn first_called_twice<'a>(calls: &[&'a ModuleCall]) -> Option<&'a str> {
    let mut seen = BTreeSet::new();
    calls.iter().map(|call| call.path.as_str()).find(|&path| !seen.insert(path))
}

/// A module's time goes to the units in which it was called. The units are the one before the blocks, the blocks, and
/// the one after them.
fn add_times(units: &mut [Unit], graph: &ModelGraph, blocks: &[&ModuleCall], times: &ModuleTimes) {
    let last = units.len() - 1;
    let unit_at = |operator: usize| {
        let is_after = blocks.last().is_some_and(|block| operator >= block.end);
        if is_after { last } else { blocks.partition_point(|block| block.first <= operator) }
    };
    let mut units_of = BTreeMap::<&str, Vec<usize>>::new();
    for call in &graph.modules {
        let first = unit_at(call.first);
        // A container's own work is mostly what it does to the blocks' result.
        let spans_units = call.end > call.first && unit_at(call.end - 1) != first;
        units_of.entry(&call.path).or_default().push(if spans_units { last } else { first });
    }
    for (path, times) in &times.modules {
        let called_in = units_of.get(path.as_str()).map_or(std::slice::from_ref(&last), Vec::as_slice);
        let share = 1.0 / called_in.len() as f64;
        for &unit in called_in {
            units[unit].forward += times.forward * share;
            units[unit].backward += times.backward * share;
            units[unit].forward_flops += times.forward_flops * share;
        }
    }
}
