//! The operators of a recording whose floating-point operations can be counted.

use std::rc::Rc;

use marey_format::internal::{NameId, Tables};
use rustc_hash::FxHashMap;

use super::formula::Formula;
use super::inputs::Inputs;
use crate::base::PerName;
use crate::rank::spans::{SpanIndex, SpanTree};

pub struct CountedOperator {
    pub span: SpanIndex,
    /// `None` if the trace lacks what the formula needs.
    pub flops: Option<f64>,
    formula: Formula,
    inputs: Rc<Inputs>,
}

impl CountedOperator {
    /// `matmul`, `convolution` or `attention`.
    pub fn kind(&self) -> &'static str {
        self.formula.kind()
    }

    /// As a model's FLOPs are counted: without the scores that attention's backward pass computes again.
    pub fn model_flops(&self) -> Option<f64> {
        Some(self.flops? * self.formula.model_share(&self.inputs))
    }

    pub fn dtype(&self) -> Option<&str> {
        self.formula.dtype(&self.inputs)
    }

    /// How many elements it reads and writes at least.
    pub fn elements_moved(&self) -> Option<f64> {
        self.formula.elements_moved(&self.inputs, self.flops)
    }
}

/// In the tree's order. Of operators inside each other only the outermost is counted, so no operation counts twice.
pub fn counted_operators(tables: &Tables, tree: &SpanTree) -> Vec<CountedOperator> {
    let Tables { spans, names, .. } = tables;
    let text = |name: Option<NameId>| name.map(|name| &names[name]);
    let mut formulas = PerName::new(names);
    let mut parsed_inputs = FxHashMap::<_, Rc<Inputs>>::default();

    let mut counted = Vec::new();
    let mut first_uncounted = SpanIndex::FIRST;
    for (index, span) in tree.nodes.iter_enumerated() {
        if index < first_uncounted {
            continue;
        }
        let name = spans.name.get(span.row);
        let Some(formula) = formulas.get_or_compute(name, Formula::for_operator) else { continue };
        let names_inside = || tree.nodes[span.inside.clone()].iter().map(|inner| spans.name.get(inner.row));
        // Autocast and DTensor call the operator again, and only the inner call has the types and shapes that run.
        if names_inside().any(|inner| inner == name) {
            continue;
        }
        let shapes = spans.shapes.get(span.row);
        let args = spans.args.get(span.row);
        let parse = || Rc::new(Inputs::parse(text(shapes), text(args)));
        let inputs = parsed_inputs.entry((shapes, args)).or_insert_with(parse).clone();
        let flops = formula.flops(&inputs, names_inside().map(|inner| &names[inner]));
        counted.push(CountedOperator { span: index, flops, formula, inputs });
        first_uncounted = span.inside.end;
    }
    counted
}
