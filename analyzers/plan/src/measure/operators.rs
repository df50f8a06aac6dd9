//! What a recording's spans say about how its work would change: which is arithmetic, and which ignores the batch.

use std::ops::Range;

use marey_format::internal::{RankTime, Table, Tables, words};
use marey_graph::{Intervals, Marks, SpanNode, SpanTree, TiVec, counted_operators, span_tree};
use rustc_hash::FxHashMap;

use super::work::WorkKind;

/// How the names of spans that work on parameters and gradients begin.
const FIXED_WORK: [&str; 11] = [
    "Optimizer.",
    "FSDP::",
    "fsdp::",
    "c10d::",
    "_c10d_functional::",
    "torch::distributed::reducer",
    "torch.distributed.ddp.reducer",
    "aten::_foreach_",
    "aten::_fused_adam",
    "aten::_fused_sgd",
    "autograd::engine::evaluate_function: torch::autograd::AccumulateGrad",
];

#[derive(Default)]
pub(crate) struct Operators {
    /// Work on parameters and gradients, which is the same for any batch.
    pub fixed: Intervals,
    /// The optimizer's share of that.
    pub updates: Intervals,
    /// Disjoint, and in order.
    pub products: Vec<Product>,
    /// In the order in which they became ready.
    pub gradients: Vec<Gradient>,
    /// When `torch.distributed.pipelining` began each microbatch.
    pub microbatch_starts: Vec<RankTime>,
    /// When each model, or wrapper's model, was called.
    pub model_calls: FxHashMap<String, Vec<RankTime>>,
}

/// A matrix product, a convolution or attention, with what its inputs say of it.
pub(crate) struct Product {
    pub time: Range<RankTime>,
    pub kind: WorkKind,
    pub flops: Option<f64>,
    pub elements_moved: Option<f64>,
    pub dtype: Option<String>,
}

pub(crate) struct Gradient {
    pub ready: RankTime,
    pub elements: i64,
}

/// What a span's name says that it does.
#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Update,
    Gradient,
    OtherFixedWork,
    Microbatch,
    Other,
}

impl Purpose {
    fn from_name(name: &str) -> Self {
        if name == "torch::autograd::AccumulateGrad" {
            Self::Gradient
        } else if name.starts_with("Optimizer.step#") {
            Self::Update
        } else if FIXED_WORK.iter().any(|start| name.starts_with(start)) {
            Self::OtherFixedWork
        } else if name.strip_prefix("Forward ").is_some_and(|number| number.parse::<u32>().is_ok()) {
            Self::Microbatch
        } else {
            Self::Other
        }
    }
}

impl Operators {
    pub(super) fn measure(tables: &Tables) -> Self {
        // No question here is about the kernels' origins.
        let tree = span_tree(tables, Marks::read(tables).main_thread, &TiVec::new());
        let mut found = Self { model_calls: model_calls(tables), products: products(tables, &tree), ..Self::default() };
        for (span, purpose) in spans_with_a_purpose(tables, &tree) {
            if purpose == Purpose::Microbatch {
                found.microbatch_starts.push(span.time.start);
                continue;
            }
            found.fixed.push(span.time.clone());
            if purpose == Purpose::Update {
                found.updates.push(span.time.clone());
            }
            if purpose == Purpose::Gradient
                && let Some(elements) = gradient_elements(tables, &tree, span)
            {
                found.gradients.push(Gradient { ready: span.time.end, elements });
            }
        }
        found.gradients.sort_by_key(|gradient| gradient.ready);
        found
    }

    /// The position among `products` of the one that is running at this moment.
    pub(crate) fn product_at(&self, moment: RankTime) -> Option<usize> {
        let position = self.products.partition_point(|product| product.time.end < moment);
        (self.products.get(position)?.time.start <= moment).then_some(position)
    }
}

/// On all threads, in the order of their starts.
fn spans_with_a_purpose<'a>(tables: &Tables, tree: &'a SpanTree) -> Vec<(&'a SpanNode, Purpose)> {
    let mut purposes = FxHashMap::default();
    let mut found = Vec::new();
    for span in &tree.nodes {
        if !matches!(tables.spans.kind.get(span.row), words::OPERATOR | words::ANNOTATION) {
            continue;
        }
        let name = tables.spans.name.get(span.row);
        let purpose = *purposes.entry(name).or_insert_with(|| Purpose::from_name(&tables.names[name]));
        if purpose != Purpose::Other {
            found.push((span, purpose));
        }
    }
    found.sort_by_key(|(span, _)| span.time.start);
    found
}

fn products(tables: &Tables, tree: &SpanTree) -> Vec<Product> {
    let name_of = |span| tables.spans.name.get(tree[span].row);
    let mut products = Vec::new();
    for counted in counted_operators(tables, tree) {
        // Autocast calls the operator again with the types that run, and its casts are part of the product.
        let same_calls = tree.outwards(counted.span).filter(|&outer| name_of(outer) == name_of(counted.span));
        let is_batched = tables.names[name_of(counted.span)].contains("bmm");
        let has_weights = counted.kind() != "attention" && !is_batched;
        products.push(Product {
            kind: if has_weights { WorkKind::WeightProducts } else { WorkKind::OtherProducts },
            time: tree[same_calls.last().unwrap_or(counted.span)].time.clone(),
            flops: counted.flops,
            elements_moved: counted.elements_moved(),
            dtype: counted.dtype().map(str::to_owned),
        });
    }
    products.sort_by_key(|product| product.time.start);
    products.dedup_by(|later, kept| later.time.start <= kept.time.end);
    products
}

/// A recording has no shapes for an autograd node, but has for the operators that it calls. Those of a DTensor are the
/// whole tensor's, with this rank's smaller ones inside.
fn gradient_elements(tables: &Tables, tree: &SpanTree, accumulation: &SpanNode) -> Option<i64> {
    let spans = std::iter::once(accumulation).chain(&tree.nodes[accumulation.inside.clone()]);
    let shapes = spans.filter_map(|span| tables.spans.shapes.get(span.row));
    shapes.filter_map(|shapes| elements_of_first_input(&tables.names[shapes])).min()
}

/// From shapes such as `[[8,64],[8,64]]`.
fn elements_of_first_input(shapes: &str) -> Option<i64> {
    let (first, _) = shapes.strip_prefix("[[")?.split_once(']')?;
    let mut elements = 1_i64;
    for size in first.split(',') {
        elements = elements.checked_mul(size.trim().parse().ok()?)?;
    }
    Some(elements)
}

/// A model is a module whose path has one part, apart from the `.module` of each wrapper.
fn model_calls(tables: &Tables) -> FxHashMap<String, Vec<RankTime>> {
    let mut is_model = FxHashMap::default();
    let mut calls = FxHashMap::<_, Vec<_>>::default();
    for module in tables.spans.rows().filter(|span| span.kind == words::MODULE) {
        let path = &tables.names[module.name];
        if *is_model.entry(module.name).or_insert_with(|| !path.trim_end_matches(".module").contains('.')) {
            calls.entry(path.to_owned()).or_default().push(module.start_ns);
        }
    }
    calls
}
