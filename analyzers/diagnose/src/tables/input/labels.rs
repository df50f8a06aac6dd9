//! Where a kernel or a span belongs: its step, its name, and the operator, module and annotation around it.

use marey_format::internal::{NameId, RankTime, Table, words};
use marey_graph::{FinishedIndex, KernelKind, SpanIndex};

use super::recording::Input;

/// All that is known of where one fact belongs. A table is summed by some of these.
#[derive(Clone, Default)]
pub(crate) struct Labels<'a> {
    /// As the fact's row has it.
    pub step: Option<i64>,
    pub start: Option<RankTime>,
    pub device: Option<i32>,
    pub stream: Option<i64>,
    pub thread: Option<i64>,
    pub size: Option<i64>,
    pub name: Option<&'a str>,
    /// Also the cause of idle time, and a collective's operation.
    pub kind: Option<&'a str>,
    pub group: Option<&'a str>,
    pub operator: Option<&'a str>,
    pub shapes: Option<&'a str>,
    pub dtype: Option<&'a str>,
    pub module: Option<&'a str>,
    pub annotation: Option<&'a str>,
    pub kernels: Vec<&'a str>,
    pub file: Option<&'a str>,
    pub line: Option<u32>,
    /// The names of Python's frames, outermost first.
    pub stack: Vec<&'a str>,
}

pub(crate) fn kernel_labels<'a>(input: &Input<'a>, index: FinishedIndex) -> Labels<'a> {
    let kernel = &input.kernels[index];
    let row = input.tables.kernels.row(kernel.row);
    let owner = input.tree().origins[index].owner;
    let around = owner.map(|span| span_labels(input, span)).unwrap_or_default();
    // A replayed graph's kernel names the operator that was captured, which is not the one around this launch.
    let operator = input.text(row.operator).or(around.operator);
    Labels {
        step: row.step,
        start: Some(kernel.time.start),
        device: row.device,
        stream: row.stream,
        size: row.bytes,
        name: input.text(row.name),
        kind: match kernel.kind {
            KernelKind::Compute => Some("compute"),
            KernelKind::Communication => Some("communication"),
            KernelKind::Memory | KernelKind::Merged => input.text(row.kind),
        },
        operator,
        shapes: if operator == around.operator { around.shapes } else { None },
        module: input.text(row.module).or(around.module),
        annotation: around.annotation,
        ..Labels::default()
    }
}

/// A span may be its own operator and its own annotation.
pub(crate) fn span_labels<'a>(input: &Input<'a>, span: SpanIndex) -> Labels<'a> {
    let spans = &input.tables.spans;
    let row = input.tree()[span].row;
    let operator_row = innermost_row(input, span, &[words::OPERATOR, words::ANNOTATION]);
    let annotation_row = innermost_row(input, span, &[words::ANNOTATION]);
    Labels {
        step: spans.step.get(row),
        start: Some(spans.start_ns.get(row)),
        thread: spans.thread.get(row),
        name: input.text(spans.name.get(row)),
        kind: input.text(spans.kind.get(row)),
        operator: input.text(operator_row.map(|row| spans.name.get(row))),
        shapes: input.text(operator_row.and_then(|row| spans.shapes.get(row))),
        module: input.text(spans.module.get(row)),
        annotation: input.text(annotation_row.map(|row| spans.name.get(row))),
        ..Labels::default()
    }
}

/// The row of the first span of these kinds, from this span outwards.
fn innermost_row(input: &Input, span: SpanIndex, kinds: &[NameId]) -> Option<usize> {
    let tree = input.tree();
    tree.outwards(span).map(|span| tree[span].row).find(|&row| kinds.contains(&input.tables.spans.kind.get(row)))
}
