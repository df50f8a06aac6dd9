//! The floating-point rate that matrix products, convolutions and attention achieve.

use std::rc::Rc;

use marey_format::internal::{NameId, Nanos};
use rustc_hash::FxHashMap;

use super::Spec;
use super::cover::length;
use super::flop_counts::{Formula, Inputs};
use super::groups::{Groups, Key, Labels, Measure, Rows, per_second};
use super::output::{Column, Unit, Value, values};
use super::view::View;

pub(super) const SPEC: Spec = Spec {
    name: "flops",
    keys: &[Key::Start, Key::Name, Key::Kind, Key::Shapes, Key::Dtype, Key::Module, Key::Annotation],
    default_keys: &[Key::Name, Key::Shapes],
    needed_keys: &[],
    needs: "PyTorch's operators for matrix products, convolutions or attention",
    build: |request| request.build(measure),
};

#[derive(Default)]
struct Arithmetic {
    count: i64,
    total: Option<Nanos>,
    flops: f64,
    unknown_count: i64,
    /// Of the calls that have both a count and a time.
    rated: (f64, Nanos),
}

/// An operator that has a formula.
pub(super) struct Call {
    /// Index into the view's tree.
    pub node: usize,
    formula: Formula,
    inputs: Rc<Inputs>,
    pub flops: Option<f64>,
    /// Its kernels' time, or on a CPU its own.
    pub total: Option<Nanos>,
}

fn measure(view: &View, by: &[Key]) -> Rows<Arithmetic> {
    view.note_if_light("`light` steps have no operators, so they are left out");
    let (calls, uses_a_gpu) = (calls(view), uses_a_gpu(view));
    let mut groups = Groups::<Arithmetic>::new(view, by);
    for &Call { node, formula, ref inputs, flops, total } in &calls {
        let labels = Labels { kind: Some(formula.kind()), dtype: formula.dtype(inputs), ..view.span_labels(node) };
        let Some(group) = groups.at(&labels) else { continue };
        if !uses_a_gpu {
            view.note(
                "with no device work in the trace, rates are over host time; they are wrong if a GPU went untraced",
            );
        }
        if flops.is_none() {
            view.note("FLOPs are null where the trace lacks an operator's shapes, or arguments such as a stride");
        }
        let rated = flops.zip(total.filter(|total| total.0 > 0)).unwrap_or_default();
        let unknown_count = flops.is_none().into();
        group.merge(Arithmetic { count: 1, total, flops: flops.unwrap_or(0.0), unknown_count, rated });
    }
    groups.finish()
}

fn uses_a_gpu(view: &View) -> bool {
    view.has_device_work()
        || view.tables.allocations.device.iter().any(|device| device.is_some())
        || view.process.groups.values().any(|group| group.backend.as_deref() == Some("nccl"))
}

pub(super) fn calls(view: &View) -> Vec<Call> {
    let (spans, tree, uses_a_gpu) = (&view.tables.spans, view.tree(), uses_a_gpu(view));
    let name_of = |node: usize| spans.name.get(tree.nodes[node].row);
    let arguments = |node: usize| (spans.shapes.get(tree.nodes[node].row), spans.args.get(tree.nodes[node].row));
    let mut formulas = FxHashMap::<NameId, Option<Formula>>::default();
    let (mut counted, mut inputs, mut next) = (Vec::new(), FxHashMap::default(), 0);
    for (index, node) in tree.nodes.iter().enumerate() {
        let name = name_of(index);
        let formula = *formulas.entry(name).or_insert_with(|| Formula::of(&view.tables.names[name]));
        // Autocast and DTensor call the operator again, and only the inner call has the types and shapes that run.
        if let Some(formula) = formula.filter(|_| index >= next && node.inside.clone().all(|at| name_of(at) != name)) {
            let (shapes, args) = arguments(index);
            let parse = || Rc::new(Inputs::parse(view.text(shapes), view.text(args)));
            let inputs = inputs.entry((shapes, args)).or_insert_with(parse).clone();
            let flops = formula.count(&inputs, node.inside.clone().filter_map(|at| view.text(name_of(at))));
            let total =
                if uses_a_gpu { (node.kernel_count > 0).then_some(node.device_time) } else { Some(length(&node.time)) };
            counted.push(Call { node: index, formula, inputs, flops, total });
            next = node.inside.end;
        }
    }
    counted
}

impl Measure for Arithmetic {
    const COLUMNS: &[Column] = &[
        Column::new("count", Unit::Count, "count"),
        Column::new("total_ns", Unit::Time, "time"),
        Column::new("flops", Unit::Real, ""),
        Column::new("flops_per_second", Unit::FlopRate, "rate"),
        Column::new("unknown_count", Unit::Count, ""),
    ];
    const WEIGHT: Option<usize> = Some(1);

    fn merge(&mut self, other: Self) {
        self.count += other.count;
        self.total = self.total.into_iter().chain(other.total).reduce(|a, b| a + b);
        self.flops += other.flops;
        self.unknown_count += other.unknown_count;
        self.rated = (self.rated.0 + other.rated.0, self.rated.1 + other.rated.1);
    }

    fn values(self) -> Vec<Value> {
        let flops = (self.unknown_count == 0).then_some(self.flops);
        values![self.count, self.total, flops, per_second(self.rated.0, self.rated.1), self.unknown_count]
    }
}
