//! One steady step of one rank, read again with all its columns, for what takes the shapes and types of operators.

use std::ops::Range;

use marey_format::internal::{Device, RankTime, Table, Tables, words};
use marey_gpus::{Gpu, Precision, find_gpu};
use marey_graph::{
    Error, Job, Marks, Peer, PeerStep, Peers, ProcessIndex, SpanIndex, SpanTree, counted_operators, finished_kernels,
    is_autograd_node, span_tree,
};

use super::precisions::Precisions;

/// Operators that only a forward pass calls. Inside a backward pass they compute an activation again.
const FORWARD_OPERATORS: [&str; 8] = [
    "aten::linear",
    "aten::addmm",
    "aten::conv1d",
    "aten::conv2d",
    "aten::conv3d",
    "aten::layer_norm",
    "aten::batch_norm",
    "aten::scaled_dot_product_attention",
];

pub(crate) struct Sample {
    pub tables: Tables,
    pub tree: SpanTree,
    pub time: Range<RankTime>,
    /// In the order of their starts.
    pub products: Vec<Product>,
    /// The share of the time of arithmetic kernels that no counted operator launched.
    pub uncounted_share: f64,
    /// `None` if the rank has no GPU, or the table lacks it.
    pub gpu: Option<Gpu>,
    pub device_memory_bytes: Option<i64>,
}

/// A matrix product, a convolution or attention.
pub(crate) struct Product {
    pub start: RankTime,
    /// `None` if the trace lacks what the formula needs.
    pub model_flops: Option<f64>,
    pub precision: Option<Precision>,
    pub is_recomputed: bool,
}

/// The middle one of a rank's steady steps that have operators.
pub(super) fn typical_step<'a>(peer: &Peer<'a>) -> Option<PeerStep<'a>> {
    let full: Vec<_> = peer.steps.iter().filter(|step| step.profile.has_operators).collect();
    full.get(full.len() / 2).map(|step| **step)
}

/// The GPU that a process used, if the table has it. One that it lacks has no rating, so figures that need one are
/// null.
pub(crate) fn rated_gpu(job: &Job, process: ProcessIndex) -> Option<Gpu> {
    ratings_of(device_of(job, process)?)
}

pub(crate) fn ratings_of(device: &Device) -> Option<Gpu> {
    find_gpu(device.name.as_ref()?, device.memory_bytes, &[]).ok()
}

fn device_of<'a>(job: &Job<'a>, process: ProcessIndex) -> Option<&'a Device> {
    job.description(process).devices.iter().find(|device| job.process(process).devices.contains(&device.index))
}

impl Sample {
    /// It is the lowest rank's [`typical_step`].
    pub(crate) fn read(peers: &Peers) -> Result<Option<Self>, Error> {
        let Some(peer) = peers.ranks.first() else { return Ok(None) };
        let Some(chosen) = typical_step(peer) else { return Ok(None) };
        let job = peers.job;
        let process = job.process(chosen.process);
        let number = chosen.profile.number;
        let Some(step) = process.step_numbered(number) else { return Ok(None) };
        let time = process.step_time(step);

        let trace =
            if process.is_marked() { &job.trace().within(number.0..number.0.saturating_add(1)) } else { job.trace() };
        let tables = trace.read(process.index_in_trace)?.tables;
        let kernels = finished_kernels(&tables);
        let tree = span_tree(&tables, Marks::read(&tables).main_thread, &kernels);
        let counted: Vec<_> = counted_operators(&tables, &tree);

        let is_in_step = |row| !process.is_marked() || tables.kernels.step.get(row) == Some(number.0);
        let of_step = kernels.iter_enumerated().filter(|(_, kernel)| is_in_step(kernel.row));
        let precisions = Precisions::read(&tables, &tree, &counted, of_step);

        let mut products = Vec::new();
        for operator in counted.iter().filter(|operator| time.contains(&tree[operator.span].time.start)) {
            products.push(Product {
                start: tree[operator.span].time.start,
                model_flops: operator.model_flops(),
                precision: precisions.of(operator),
                is_recomputed: is_recomputed(&tables, &tree, operator.span),
            });
        }
        products.sort_by_key(|product| product.start);

        Ok(Some(Self {
            uncounted_share: precisions.uncounted_share,
            gpu: rated_gpu(job, chosen.process),
            device_memory_bytes: device_of(job, chosen.process).and_then(|device| device.memory_bytes),
            tables,
            tree,
            time,
            products,
        }))
    }

    pub(crate) fn name(&self, span: SpanIndex) -> &str {
        &self.tables.names[self.tables.spans.name.get(self.tree[span].row)]
    }

    /// The products that the host began during `time`.
    pub(crate) fn products_in(&self, time: &Range<RankTime>) -> &[Product] {
        let later = &self.products[self.products.partition_point(|product| product.start < time.start)..];
        &later[..later.partition_point(|product| product.start < time.end)]
    }

    /// The share of its GPU's memory that the rank's tensors took at their peak.
    pub(crate) fn memory_share(&self) -> Option<f64> {
        let tables = &self.tables;
        let on_device = tables.allocations.rows().filter(|allocation| allocation.device.is_some());
        let levels = on_device.filter_map(|allocation| allocation.allocated_bytes);
        let peak = tables.steps.memory_peak_bytes.iter().flatten().chain(levels).max()?;
        Some(peak as f64 / self.device_memory_bytes? as f64)
    }

    pub(crate) fn is_forward_operator(name: &str) -> bool {
        FORWARD_OPERATORS.contains(&name)
    }
}

/// A backward formula runs with gradients off, so only an operator that runs forwards again gets a sequence number
/// there.
fn is_recomputed(tables: &Tables, tree: &SpanTree, product: SpanIndex) -> bool {
    let spans = &tables.spans;
    let mut builds_graph = false;
    for span in tree.outwards(product) {
        let row = tree[span].row;
        if spans.kind.get(row) != words::OPERATOR {
            continue;
        }
        let name = &tables.names[spans.name.get(row)];
        if is_autograd_node(name) {
            return builds_graph;
        }
        let is_forward = Sample::is_forward_operator(name) || name == "aten::matmul";
        builds_graph |= is_forward && spans.sequence.get(row).is_some();
    }
    false
}
