//! How a job's ranks lie on its machines, and what each group of them is for.

use std::collections::{BTreeMap, BTreeSet};

use marey_diagnose::{Parallelism, Split};
use marey_graph::Job;

/// Where a trace does not say how many GPUs a node has.
const GPUS_IN_A_NODE: i64 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// Copies of the model: there are more of them in a larger job.
    Replicas,
    /// Shards of one copy's parameters, where other groups join the copies.
    Shards,
    /// Parts of one copy, which exchange activations.
    Model,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Cluster {
    pub ranks: i64,
    pub nodes: i64,
}

impl Cluster {
    pub(crate) fn ranks_in_a_node(self) -> i64 {
        (self.ranks + self.nodes - 1) / self.nodes
    }
}

pub(crate) struct Layout {
    pub cluster: Cluster,
    /// The ranks at each place of the pipeline. Empty if there is none.
    pub stages: Vec<Vec<i32>>,
    /// How many ranks work on the same samples.
    pub model_ranks: i64,
    pub is_on_gpus: bool,
    /// Whether the hosts' names gave the nodes.
    pub knows_nodes: bool,
    splits: Vec<Split>,
    roles: BTreeMap<Vec<i32>, Role>,
    hosts: BTreeMap<i32, String>,
}

impl Layout {
    pub(crate) fn of(job: &Job) -> Self {
        let processes = job.trace.processes();
        let stated = processes.iter().filter_map(|process| process.world_size).max().unwrap_or(0);
        let (ranks, is_on_gpus) = (i64::from(stated).max(job.trace.ranks().len() as i64), job.has_device_work());
        let hosts: BTreeMap<_, _> = processes.iter().filter_map(|it| Some((it.rank, it.host.clone()?))).collect();
        let knows_nodes = hosts.len() as i64 == ranks;
        let nodes = match (knows_nodes, is_on_gpus) {
            (true, _) => hosts.values().collect::<BTreeSet<_>>().len() as i64,
            (false, true) => (ranks + GPUS_IN_A_NODE - 1) / GPUS_IN_A_NODE,
            (false, false) => 1,
        };
        let mut stages = marey_diagnose::stages(job);
        stages.truncate(if stages.len() > 1 { usize::MAX } else { 0 });
        let has_operators =
            |step: usize| job.steps[step].members.iter().all(|&(part, at)| job.parts[part].profile[at].has_operators);
        let clearest =
            (0..job.steps.len()).max_by_key(|&step| (has_operators(step), job.steps[step].steady)).unwrap_or(0);
        let splits = marey_diagnose::splits(job, &stages, clearest);
        let tensor = splits.iter().filter(|it| it.kind == Parallelism::Tensor).map(|it| it.ranks.len()).max();
        let model_ranks = (tensor.unwrap_or(1) * stages.len().max(1)) as i64;

        let has_copies = splits.iter().any(|it| matches!(it.kind, Parallelism::Data | Parallelism::DataOrTensor));
        let mut roles = BTreeMap::new();
        for split in &splits {
            roles.entry(split.ranks.clone()).or_insert(match split.kind {
                Parallelism::ShardedData if has_copies => Role::Shards,
                Parallelism::Data | Parallelism::DataOrTensor | Parallelism::ShardedData => Role::Replicas,
                Parallelism::Tensor | Parallelism::Expert => Role::Model,
            });
        }
        Self { cluster: Cluster { ranks, nodes }, stages, model_ranks, is_on_gpus, knows_nodes, splits, roles, hosts }
    }

    /// The ranks are in order.
    pub(crate) fn role_of(&self, ranks: &[i32]) -> Role {
        let is_whole = ranks.len() as i64 == self.cluster.ranks;
        self.roles.get(ranks).copied().unwrap_or(if is_whole { Role::Replicas } else { Role::Other })
    }

    pub(crate) fn has(&self, kind: Parallelism) -> bool {
        self.splits.iter().any(|split| split.kind == kind)
    }

    /// Whether a larger job cuts the parameters finer.
    pub(crate) fn shards_over_replicas(&self) -> bool {
        self.has(Parallelism::ShardedData) && !self.roles.values().any(|&role| role == Role::Shards)
    }

    pub(crate) fn is_unexplained(&self) -> bool {
        self.cluster.ranks > 1
            && (self.has(Parallelism::DataOrTensor) || (self.splits.is_empty() && self.stages.is_empty()))
    }

    /// What the world size must be a multiple of.
    pub(crate) fn unit(&self) -> i64 {
        let shards = self.roles.iter().filter(|(_, role)| **role == Role::Shards).map(|(ranks, _)| ranks.len()).max();
        self.model_ranks * shards.unwrap_or(1) as i64
    }

    pub(crate) fn spans_nodes(&self, ranks: &[i32]) -> bool {
        let (width, first) = (self.cluster.ranks_in_a_node(), ranks.first().copied().unwrap_or(0));
        ranks.iter().any(|rank| match self.knows_nodes {
            true => self.hosts.get(rank) != self.hosts.get(&first),
            false => i64::from(*rank) / width != i64::from(first) / width,
        })
    }

    /// Fills in whichever is not given, so that nodes are as full as they were.
    pub(crate) fn resized(&self, ranks: Option<i64>, nodes: Option<i64>) -> Cluster {
        let recorded = self.cluster.ranks_in_a_node();
        let width = match (self.cluster.nodes, self.is_on_gpus) {
            (2.., _) => recorded,
            (_, true) => recorded.max(GPUS_IN_A_NODE),
            (_, false) => i64::MAX / 2,
        };
        match (ranks, nodes) {
            (Some(ranks), Some(nodes)) => Cluster { ranks, nodes },
            (Some(ranks), None) if ranks != self.cluster.ranks => Cluster { ranks, nodes: (ranks - 1) / width + 1 },
            (None, Some(nodes)) if nodes != self.cluster.nodes => {
                Cluster { ranks: nodes.saturating_mul(recorded), nodes }
            }
            _ => self.cluster,
        }
    }
}
