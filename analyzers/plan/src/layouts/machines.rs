//! The devices that a job is to run on, and the link that each group of its ranks gets.

use marey_text::count;

use super::candidate::Degrees;
use super::request::LayoutsRequest;
use super::workload::Workload;
use crate::base::{Bytes, Error, Notes, Rate, Time};
use crate::measure::{Cluster, Reach, Run};
use crate::model::{Link, StatedLink, allocatable, choose_link, measure_links};

/// Gloo's all-gather uses only part of a link. Between two ranks, those of 2 to 8 MiB take about this many times as long
/// as their bytes explain.
const SLOWNESS_OF_GLOOS_GATHER: f64 = 1.5;

#[derive(Clone, Copy)]
pub(super) struct Machines {
    pub cluster: Cluster,
    /// What tensors and the gaps between them may fill of one device.
    pub capacity: Bytes,
    is_on_gpus: bool,
    within_node: Link,
    /// A whole node's link, which its groups share.
    between_nodes: Link,
}

/// Ranks that communicate with each other.
#[derive(Clone, Copy)]
pub(super) struct Group {
    pub ranks: i64,
    link: Link,
    is_on_gpus: bool,
}

impl Machines {
    pub(super) fn new(
        run: &Run,
        workload: &Workload,
        request: &LayoutsRequest,
        notes: &mut Notes,
    ) -> Result<Self, Error> {
        let is_on_gpus = workload.is_on_gpus;
        let cluster = run.layout.resized(Some(request.world_size), request.nodes);
        let measured = measure_links(&[run]);
        let outermost = StatedLink { rate: request.bandwidth_bytes_per_second, latency: request.latency_ns };
        let unused = Link::usual(is_on_gpus, Reach::WithinNode);

        let mut inner = if cluster.nodes == 1 { outermost } else { StatedLink::default() };
        inner.rate = request.gpu_bandwidth_bytes_per_second.or(inner.rate);
        let is_measured =
            measured.iter().any(|link| link.reach == Reach::WithinNode && link.bytes_per_second.is_some());
        // Two GPUs may share a link that more do not.
        let is_from_a_pair = run.layout.cluster.ranks_in_a_node() == 2 && cluster.ranks_in_a_node() > 2;
        if inner.rate.is_none()
            && (!is_measured || is_from_a_pair || workload.is_on_another_gpu)
            && cluster.ranks_in_a_node() > 1
            && let Some(gpu) = &workload.gpu
            && let Some(gb_per_second) = gpu.link_gb_per_second
        {
            let rate = Rate(gb_per_second * 1e9);
            notes
                .assume(format!("the GPUs of a node are linked at {}, which --gpu-bandwidth changes", rate.in_words()));
            inner.rate = Some(rate);
        }
        let within_node = match (cluster.ranks_in_a_node(), cluster.nodes) {
            (1, _) => unused,
            (_, nodes) => {
                let option = if nodes == 1 { "--bandwidth" } else { "--gpu-bandwidth" };
                let remedy = format!("give its rate, as in {option} 300GB/s");
                choose_link(is_on_gpus, Reach::WithinNode, &measured, inner, &remedy, notes)?
            }
        };

        let mut between_nodes = unused;
        if cluster.nodes > 1 {
            let remedy = "give the rate of all of a node's network cards together, as in --bandwidth 3200Gbit";
            between_nodes = choose_link(is_on_gpus, Reach::BetweenNodes, &measured, outermost, remedy, notes)?;
            if outermost.rate.is_none() {
                between_nodes.per_byte =
                    between_nodes.per_byte / run.layout.groups_on_a_link(run.layout.cluster) as f64;
            }
            let nodes = count(cluster.nodes as usize, "node");
            notes.assume(format!("there are {nodes} of {} ranks, which --nodes changes", cluster.ranks_in_a_node()));
        }

        let capacity = request.memory_bytes.or(workload.device_memory.map(allocatable));
        if capacity.is_none() {
            notes.assume("memory is no limit, which --memory changes");
        }
        Ok(Self { cluster, capacity: capacity.unwrap_or(Bytes::UNLIMITED), is_on_gpus, within_node, between_nodes })
    }

    /// The same machines, with this factor on the time of every transfer.
    pub(super) fn with_slower_links(self, factor: f64) -> Self {
        let slower = |link: Link| Link { hop: link.hop * factor, per_byte: link.per_byte * factor, ..link };
        Self { within_node: slower(self.within_node), between_nodes: slower(self.between_nodes), ..self }
    }

    pub(super) fn tensor_group(&self, degrees: &Degrees) -> Group {
        self.group(degrees.tensor, 1)
    }

    /// Those that share the optimizer's state or the parameters.
    pub(super) fn shard_group(&self, degrees: &Degrees) -> Group {
        self.group(degrees.shards, degrees.tensor)
    }

    /// Those that hold the same shard, or with no sharding the same part of the model.
    pub(super) fn replica_group(&self, degrees: &Degrees) -> Group {
        self.group(degrees.data / degrees.shards, degrees.tensor * degrees.shards)
    }

    /// Two ranks of a pipeline, by their places in it.
    pub(super) fn pair(&self, degrees: &Degrees, from: i64, to: i64) -> Group {
        let stride = degrees.tensor * degrees.data;
        let width = self.cluster.ranks_in_a_node();
        let node_of_first = from.min(to) * stride / width;
        let node_of_last = ((from.max(to) + 1) * stride - 1) / width;
        self.on_link(2, (node_of_first != node_of_last).then_some(stride.min(width)))
    }

    /// So many ranks, whose numbers are `stride` apart.
    fn group(&self, ranks: i64, stride: i64) -> Group {
        let width = self.cluster.ranks_in_a_node();
        let stays_in_a_node = self.cluster.nodes == 1 || width % (ranks * stride) == 0;
        self.on_link(ranks, (!stays_in_a_node).then_some(stride.min(width)))
    }

    /// `sharers` is the number of groups on a node's link, for a group that needs it.
    fn on_link(&self, ranks: i64, sharers: Option<i64>) -> Group {
        let link = match sharers {
            None => self.within_node,
            Some(sharers) => {
                let per_byte = (self.between_nodes.per_byte * sharers as f64).max(self.within_node.per_byte);
                Link { per_byte, ..self.between_nodes }
            }
        };
        Group { ranks, link, is_on_gpus: self.is_on_gpus }
    }
}

impl Group {
    /// `size` is that of the whole buffer, gathered.
    pub(super) fn time(self, op: &str, size: Bytes) -> Time {
        if self.ranks < 2 || size <= Bytes::ZERO {
            return Time::ZERO;
        }
        let (op, size) = match (op, self.is_on_gpus) {
            // Gloo scatters a sum by reducing all of it.
            ("reduce_scatter", false) => ("all_reduce", size),
            ("all_gather", false) => (op, size * SLOWNESS_OF_GLOOS_GATHER),
            _ => (op, size),
        };
        self.link.usual_price(op, self.ranks, size, self.is_on_gpus).total().into()
    }
}
