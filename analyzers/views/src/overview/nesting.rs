//! Which operators call which. A step's view has only the outermost, and the tables have all.

use std::collections::BTreeSet;

use marey_format::internal::{NameId, words};
use marey_graph::{Error, JobStepIndex, Marks, SpanIndex, finished_kernels, span_tree};
use rustc_hash::FxHashSet;

use crate::data::{InnerOperator, shortened};
use crate::scene::{Member, Scene};

const MOST: usize = 5000;

/// Those of each stage's first rank in one step, which should be one with operators.
pub(super) fn inner_operators(scene: &Scene, step: JobStepIndex) -> Result<Vec<InnerOperator>, Error> {
    let mut found = BTreeSet::new();
    for stage in scene.members(step).chunk_by(|a, b| a.stage == b.stage) {
        found.extend(of_member(scene, &stage[0], scene.job.step(step).number.0)?);
    }
    Ok(found.into_iter().take(MOST).collect())
}

fn of_member(scene: &Scene, member: &Member, step: i64) -> Result<Vec<InnerOperator>, Error> {
    let process = scene.job.process(member.process);
    let trace = scene.job.trace().within(step..step.saturating_add(1));
    let tables = if process.is_marked() { &trace } else { scene.job.trace() }.read(process.index_in_trace)?.tables;
    let kernels = finished_kernels(&tables);
    let tree = span_tree(&tables, Marks::read(&tables).main_thread, &kernels);
    // Innermost first.
    let operators_around = |span: SpanIndex| -> Vec<NameId> {
        let rows = tree.outwards(span).map(|span| tree[span].row);
        let names =
            rows.filter(|&row| tables.spans.kind.get(row) == words::OPERATOR).map(|row| tables.spans.name.get(row));
        names.filter(|&name| !tables.names[name].starts_with("autograd::")).collect()
    };

    let mut found = FxHashSet::default();
    if process.has_kernels() {
        for (kernel, origin) in kernels.iter().zip(&tree.origins) {
            let name = tables.kernels.name.get(kernel.row);
            let operators = origin.owner.map(operators_around).unwrap_or_default();
            for (depth, &inner) in operators.iter().enumerate() {
                found.extend(operators[depth + 1..].iter().map(|&outer| [inner, outer, name]));
            }
        }
    } else {
        for span in tree.nodes.keys() {
            if let [inner, callers @ ..] = &operators_around(span)[..] {
                found.extend(callers.iter().map(|&outer| [*inner, outer, outer]));
            }
        }
    }
    let in_words = |names: [NameId; 3]| {
        let [inner, outer, work] = names.map(|name| shortened(&tables.names[name]).to_owned());
        InnerOperator { inner, outer, work }
    };
    Ok(found.into_iter().filter(|[inner, outer, _]| inner != outer).map(in_words).collect())
}
