//! How a job's ranks lie on its machines, and what each group of them is for.

use std::collections::{BTreeMap, BTreeSet};

use marey_graph::{Job, JobStepIndex, Parallelism, Peers, RankNumber, Split, query};
use serde::Serialize;

use crate::base::Error;

/// Where a trace does not say how many GPUs a node has.
const GPUS_IN_A_NODE: i64 = 8;

/// What a group of ranks is for.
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

/// The kind of link that a group of ranks needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reach {
    WithinNode,
    BetweenNodes,
}

impl Reach {
    pub(crate) fn in_words(self) -> &'static str {
        match self {
            Self::WithinNode => "within a node",
            Self::BetweenNodes => "between nodes",
        }
    }
}

/// How many ranks a job has, and on how many nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Cluster {
    pub ranks: i64,
    pub nodes: i64,
}

impl Cluster {
    /// In the fullest node.
    pub(crate) fn ranks_in_a_node(self) -> i64 {
        (self.ranks + self.nodes - 1) / self.nodes
    }

    /// The reach of a collective of all its ranks.
    pub(crate) fn reach(self) -> Reach {
        if self.nodes > 1 { Reach::BetweenNodes } else { Reach::WithinNode }
    }
}

pub(crate) struct Layout {
    pub cluster: Cluster,
    /// The ranks at each place of the pipeline. Empty if there is none.
    pub stages: Vec<Vec<RankNumber>>,
    /// How many ranks work on the same samples.
    pub model_ranks: i64,
    pub is_on_gpus: bool,
    /// Whether the hosts' names gave the nodes.
    pub knows_nodes: bool,
    splits: Vec<Split>,
    roles: BTreeMap<Vec<RankNumber>, Role>,
    hosts: BTreeMap<RankNumber, String>,
}

impl Layout {
    pub(super) fn measure(job: &Job) -> Result<Self, Error> {
        let processes = job.trace().processes();
        let stated_ranks = processes.iter().filter_map(|process| process.world_size).max().unwrap_or(0);
        let ranks = i64::from(stated_ranks).max(job.trace().ranks().len() as i64);
        let is_on_gpus = job.has_kernels();

        let mut hosts = BTreeMap::new();
        for process in processes {
            hosts.extend(process.host.clone().map(|host| (RankNumber(process.rank), host)));
        }
        let knows_nodes = hosts.len() as i64 == ranks;
        let nodes = if knows_nodes {
            hosts.values().collect::<BTreeSet<_>>().len() as i64
        } else if is_on_gpus {
            (ranks + GPUS_IN_A_NODE - 1) / GPUS_IN_A_NODE
        } else {
            1
        };

        let mut stages = Peers::new(job).stage_numbers();
        if stages.len() == 1 {
            stages.clear();
        }
        let splits = query::splits(job, &stages, clearest_step(job))?;
        let tensor_splits = splits.iter().filter(|split| split.kind == Parallelism::Tensor);
        let tensor_ranks = tensor_splits.map(|split| split.ranks.len()).max().unwrap_or(1);
        let model_ranks = (tensor_ranks * stages.len().max(1)) as i64;

        let cluster = Cluster { ranks, nodes };
        Ok(Self { cluster, stages, model_ranks, is_on_gpus, knows_nodes, roles: roles(&splits), splits, hosts })
    }

    /// The ranks are in order.
    pub(super) fn role_of(&self, ranks: &[RankNumber]) -> Role {
        let is_whole_job = ranks.len() as i64 == self.cluster.ranks;
        self.roles.get(ranks).copied().unwrap_or(if is_whole_job { Role::Replicas } else { Role::Other })
    }

    pub(super) fn reach_of(&self, ranks: &[RankNumber]) -> Reach {
        let node_by_number = |rank: &RankNumber| i64::from(*rank) / self.cluster.ranks_in_a_node();
        let share_a_node = |pair: &[RankNumber]| {
            if self.knows_nodes {
                self.hosts.get(&pair[0]) == self.hosts.get(&pair[1])
            } else {
                node_by_number(&pair[0]) == node_by_number(&pair[1])
            }
        };
        if ranks.windows(2).all(share_a_node) { Reach::WithinNode } else { Reach::BetweenNodes }
    }

    /// A rank's place in the pipeline, which is 0 if there is none.
    pub(crate) fn stage_of(&self, rank: RankNumber) -> usize {
        self.stages.iter().position(|ranks| ranks.contains(&rank)).unwrap_or(0)
    }

    pub(crate) fn has(&self, kind: Parallelism) -> bool {
        self.splits.iter().any(|split| split.kind == kind)
    }

    /// Whether the job has only one copy of its model, and so sums no gradients between copies.
    pub(crate) fn has_one_copy(&self) -> bool {
        self.cluster.ranks == self.model_ranks
    }

    /// Whether a larger job cuts the parameters finer.
    pub(crate) fn shards_over_replicas(&self) -> bool {
        self.has(Parallelism::ShardedData) && !self.roles.values().any(|&role| role == Role::Shards)
    }

    /// Whether the trace leaves open how the ranks share the work.
    pub(crate) fn is_unexplained(&self) -> bool {
        let shows_nothing = self.splits.is_empty() && self.stages.is_empty();
        self.cluster.ranks > 1 && (shows_nothing || self.has(Parallelism::DataOrTensor))
    }

    /// The ranks that one copy of the model takes, of which the world size must be a multiple.
    pub(crate) fn ranks_in_a_copy(&self) -> i64 {
        let shard_groups = self.roles.iter().filter(|(_, role)| **role == Role::Shards);
        let shards = shard_groups.map(|(ranks, _)| ranks.len()).max().unwrap_or(1);
        self.model_ranks * shards as i64
    }

    /// How many groups of replicas share the link of each node of such a cluster.
    pub(crate) fn groups_on_a_link(&self, cluster: Cluster) -> i64 {
        self.ranks_in_a_copy().min(cluster.ranks_in_a_node())
    }

    /// Fills in whichever count is not given, so that nodes are as full as they were.
    pub(crate) fn resized(&self, ranks: Option<i64>, nodes: Option<i64>) -> Cluster {
        let recorded_width = self.cluster.ranks_in_a_node();
        let most_in_a_node = if self.cluster.nodes > 1 {
            recorded_width
        } else if self.is_on_gpus {
            recorded_width.max(GPUS_IN_A_NODE)
        } else {
            i64::MAX
        };
        match (ranks, nodes) {
            (Some(ranks), Some(nodes)) => Cluster { ranks, nodes },
            (Some(ranks), None) if ranks != self.cluster.ranks => {
                Cluster { ranks, nodes: (ranks - 1) / most_in_a_node + 1 }
            }
            (None, Some(nodes)) if nodes != self.cluster.nodes => {
                Cluster { ranks: nodes.saturating_mul(recorded_width), nodes }
            }
            _ => self.cluster,
        }
    }
}

/// The last step that has operators, and is steady if any such step is.
fn clearest_step(job: &Job) -> JobStepIndex {
    let clearest = job.steps().iter_enumerated().max_by_key(|(_, step)| (step.has_operators, step.steady));
    clearest.map_or(JobStepIndex::FIRST, |(index, _)| index)
}

fn roles(splits: &[Split]) -> BTreeMap<Vec<RankNumber>, Role> {
    let has_whole_copies =
        splits.iter().any(|split| matches!(split.kind, Parallelism::Data | Parallelism::DataOrTensor));
    let mut roles = BTreeMap::new();
    for split in splits {
        roles.entry(split.ranks.clone()).or_insert(match split.kind {
            Parallelism::ShardedData if has_whole_copies => Role::Shards,
            Parallelism::Data | Parallelism::DataOrTensor | Parallelism::ShardedData => Role::Replicas,
            Parallelism::Tensor | Parallelism::Expert => Role::Model,
        });
    }
    roles
}
