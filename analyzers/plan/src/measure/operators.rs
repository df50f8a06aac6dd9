//! What a recording's spans say about how its work would change: which is arithmetic, and which ignores the batch.

use std::cmp::Reverse;
use std::ops::Range;

use marey_diagnose::Arithmetic;
use marey_format::internal::{NameId, RankTime, Span, Table, Tables, words};
use rustc_hash::FxHashMap;

pub(crate) type Stretch = Range<RankTime>;

/// Disjoint, and in order.
#[derive(Default)]
pub(crate) struct Stretches(pub Vec<Stretch>);

impl Stretches {
    /// They must be added in the order of their starts.
    fn add(&mut self, time: Stretch) {
        match self.0.last_mut().filter(|last| time.start <= last.end) {
            Some(last) => last.end = last.end.max(time.end),
            None => self.0.push(time),
        }
    }

    pub(crate) fn index_at(&self, time: RankTime) -> Option<usize> {
        let index = self.0.partition_point(|stretch| stretch.end < time);
        self.0.get(index).filter(|stretch| stretch.start <= time).map(|_| index)
    }
}

pub(crate) struct Gradient {
    pub ready: RankTime,
    pub elements: i64,
}

#[derive(Default)]
pub(crate) struct Operators {
    /// Work on parameters and gradients, which is the same for any batch.
    pub fixed: Stretches,
    /// The optimizer's share of that.
    pub updates: Stretches,
    /// Matrix products, convolutions and attention on a GPU, and for each what its inputs say.
    pub products: Stretches,
    pub arithmetic: Vec<Arithmetic>,
    /// In order.
    pub gradients: Vec<Gradient>,
    /// When `torch.distributed.pipelining` began each microbatch.
    pub forwards: Vec<RankTime>,
    /// When each model, or wrapper's model, was called.
    pub model_calls: FxHashMap<String, Vec<RankTime>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Use {
    Update,
    Gradient,
    Fixed,
    Product,
    Forward,
    Other,
}

impl Use {
    fn of(name: &str) -> Self {
        const FIXED: [&str; 11] = [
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
        match name {
            "torch::autograd::AccumulateGrad" => Self::Gradient,
            _ if name.starts_with("Optimizer.step#") => Self::Update,
            _ if FIXED.iter().any(|start| name.starts_with(start)) => Self::Fixed,
            _ if Arithmetic::is_done_by(name) => Self::Product,
            _ if name.strip_prefix("Forward ").is_some_and(|number| number.parse::<u32>().is_ok()) => Self::Forward,
            _ => Self::Other,
        }
    }
}

/// From shapes such as `[[8,64],[8,64]]`.
fn elements_of_first(shapes: &str) -> Option<i64> {
    let sizes = shapes.strip_prefix("[[")?.split(']').next()?.split(',');
    sizes.map(|size| size.trim().parse::<i64>().ok()).try_fold(1_i64, |count, size| count.checked_mul(size?))
}

impl Operators {
    pub(crate) fn of(tables: &Tables) -> Self {
        let is_named = |row: &Span| matches!(row.kind, words::OPERATOR | words::ANNOTATION);
        let timed = |row: Span| Some((row.start_ns..row.start_ns + row.duration_ns.filter(|it| it.0 >= 0)?, row));
        let mut rows: Vec<_> = tables.spans.rows().filter(is_named).filter_map(timed).collect();
        rows.sort_by_key(|(time, _)| (time.start, Reverse(time.end)));
        let text = |name: Option<NameId>| name.map(|name| &tables.names[name]);
        let (mut found, mut uses, mut counts) = (Self::default(), FxHashMap::default(), FxHashMap::default());
        for (index, (time, row)) in rows.iter().enumerate() {
            let inside =
                rows[index..].iter().take_while(|it| it.0.start < time.end).filter(|it| it.1.thread == row.thread);
            match *uses.entry(row.name).or_insert_with(|| Use::of(&tables.names[row.name])) {
                Use::Update => {
                    found.updates.add(time.clone());
                    found.fixed.add(time.clone());
                }
                Use::Gradient => {
                    // A recording has no shapes for an autograd node, but has for the operators that it calls. Those of
                    // a DTensor are the whole tensor's, with this rank's smaller ones inside.
                    let elements = inside.filter_map(|it| elements_of_first(text(it.1.shapes)?)).min();
                    found.gradients.extend(elements.map(|elements| Gradient { ready: time.end, elements }));
                    found.fixed.add(time.clone());
                }
                Use::Fixed => found.fixed.add(time.clone()),
                Use::Product if !tables.kernels.is_empty() && found.products.index_at(time.start).is_none() => {
                    // Autocast calls the operator again, with the types that run.
                    let Span { name, shapes, args, .. } =
                        inside.filter(|it| it.1.name == row.name).last().map_or(*row, |it| it.1);
                    let count = || Arithmetic::of(&tables.names[name], text(shapes), text(args));
                    if let Some(arithmetic) = counts.entry((name, shapes, args)).or_insert_with(count) {
                        found.products.0.push(time.clone());
                        found.arithmetic.push(arithmetic.clone());
                    }
                }
                Use::Forward => found.forwards.push(time.start),
                Use::Product | Use::Other => {}
            }
        }
        let mut is_model = FxHashMap::default();
        for row in tables.spans.rows().filter(|row| row.kind == words::MODULE) {
            let name = &tables.names[row.name];
            if *is_model.entry(row.name).or_insert_with(|| !name.trim_end_matches(".module").contains('.')) {
                found.model_calls.entry(name.to_owned()).or_default().push(row.start_ns);
            }
        }
        found.gradients.sort_by_key(|gradient| gradient.ready);
        found
    }
}
