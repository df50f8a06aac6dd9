//! One configuration, as changes to the nearest recorded run.

use marey_gpus::{Gpu, find_gpu};
use marey_graph::{Edits, ProcessIndex};
use marey_text::count;
use typed_index_collections::TiVec;

use super::request::PredictRequest;
use super::worker_change::{Resizing, WorkerChange};
use crate::base::{Config, Error, MOST_RANKS, Notes, check_count, refuse};
use crate::measure::{Cluster, Reach, Run};
use crate::model::{MeasuredLink, Network, check_schedule, rebucket};

pub(super) struct Scenario<'a> {
    pub run: &'a Run<'a>,
    pub asked: &'a Config,
    pub cluster: Cluster,
    /// `None` unless a GPU was asked for.
    pub gpu: Option<Gpu>,
    pub changes: TiVec<ProcessIndex, WorkerChange>,
    /// The changes to the communication, and no others.
    pub transfers: Edits,
    /// On the time that Gloo's threads take from the backward pass.
    pub overlap_factor: f64,
}

impl<'a> Scenario<'a> {
    /// It starts from the first of the runs.
    pub(super) fn new(
        runs: &[&'a Run<'a>],
        links: &[MeasuredLink],
        asked: &'a Config,
        request: &PredictRequest,
        notes: &mut Notes,
    ) -> Result<Self, Error> {
        let run = runs[0];
        let cluster = choose_cluster(run, asked, notes)?;
        check_microbatches(run, asked, notes)?;
        check_can_be_answered(run, asked)?;
        let gpu = asked.gpu.as_ref().map(|name| find_gpu(name, None, &request.gpus)).transpose()?;

        let resizing = Resizing::new(runs, asked, cluster);
        let mut changes: TiVec<_, _> = run.workers.iter().map(|worker| resizing.change(worker, notes)).collect();
        if let Some(gpu) = &gpu {
            for (worker, change) in run.workers.iter().zip(&mut changes) {
                change.move_to_gpu(worker, gpu, request, notes)?;
            }
        }

        let network = Network {
            layout: &run.layout,
            measured: links,
            asked,
            cluster,
            batch_ratio: asked.batch_size.zip(run.batch_size()).map_or(1.0, |(new, old)| new as f64 / old as f64),
            rated: rated_link(run, request),
        };
        let (transfers, overlap_factor) = change_transfers(run, &network, notes)?;
        let scenario = Self { run, asked, cluster, gpu, changes, transfers, overlap_factor };
        let is_about_links = asked.rates_a_link() || asked.strategy.is_some();
        if is_about_links && request.configs.len() == 1 && !scenario.changes_transfers() {
            notes.warn("no communication is affected by the link or the strategy that was given");
        }
        Ok(scenario)
    }

    pub(super) fn changes_transfers(&self) -> bool {
        !self.transfers.prices.is_empty() || !self.transfers.added.is_empty()
    }

    /// Whether the link among more GPUs of a node is taken from that between two.
    pub(super) fn is_from_a_pair_of_gpus(&self) -> bool {
        let layout = &self.run.layout;
        let is_rated = self.asked.bandwidth_bytes_per_second.is_some();
        let widens = layout.cluster.ranks_in_a_node() == 2 && self.cluster.ranks_in_a_node() > 2;
        layout.is_on_gpus && widens && self.cluster.nodes == 1 && !is_rated
    }

    /// The configuration that was asked for, with the rest as recorded.
    pub(super) fn config(&self) -> Config {
        let recorded = self.run.config();
        Config {
            world_size: Some(self.cluster.ranks),
            nodes: Some(self.cluster.nodes),
            batch_size: self.asked.batch_size.or(recorded.batch_size),
            microbatches: self.asked.microbatches.or(recorded.microbatches),
            gpu: self.gpu.as_ref().map(|gpu| gpu.name.clone()).or(recorded.gpu),
            ..self.asked.clone()
        }
    }
}

fn choose_cluster(run: &Run, asked: &Config, notes: &mut Notes) -> Result<Cluster, Error> {
    let layout = &run.layout;
    let recorded = layout.cluster;
    let cluster = layout.resized(asked.world_size, asked.nodes);
    if cluster == recorded {
        return Ok(cluster);
    }
    check_count("world size", cluster.ranks, MOST_RANKS)?;
    let in_a_copy = layout.ranks_in_a_copy();
    if cluster.ranks % in_a_copy != 0 {
        refuse!(
            "one copy of the model takes {in_a_copy} ranks, so the world size must be a multiple of that, and {} is not",
            cluster.ranks
        );
    }
    if layout.is_unexplained() {
        notes.warn("the trace does not show for sure how the job is split; it is taken to be data parallel");
    }
    if !layout.knows_nodes && recorded.ranks > 1 {
        let nodes = count(recorded.nodes as usize, "node");
        notes.assume(format!("the trace, which does not name all hosts, ran on {nodes}"));
    }
    if cluster.ranks > recorded.ranks {
        notes.assume("more ranks are more copies of the model, each with the same batch and as fast as those recorded");
    }
    if !layout.is_on_gpus && cluster.ranks_in_a_node() > recorded.ranks_in_a_node() {
        notes.warn(
            "more ranks share a machine than were recorded, and each is taken to have cores of its own; --nodes spreads them",
        );
    }
    Ok(cluster)
}

fn check_microbatches(run: &Run, asked: &Config, notes: &mut Notes) -> Result<(), Error> {
    let Some(microbatches) = asked.microbatches else { return Ok(()) };
    let Some(pipeline) = run.pipeline else {
        refuse!("the trace shows no pipeline, so there are no microbatches to change")
    };
    if microbatches != pipeline.microbatches {
        check_schedule(run, pipeline)?;
        notes.assume(format!("the schedule stays {}", pipeline.schedule.in_words()));
    }
    Ok(())
}

fn check_can_be_answered(run: &Run, asked: &Config) -> Result<(), Error> {
    if asked.batch_size.is_some() && run.steady_workers().any(|worker| worker.batch_size.is_none()) {
        refuse!(
            "the trace does not say what its batch size was; give --recorded-batch-size, or record with --batch-size"
        );
    }
    if let Some(microbatches) = asked.microbatches
        && let Some(batch_size) = asked.batch_size.or(run.batch_size())
        && microbatches > batch_size
    {
        refuse!("a batch of {batch_size} cannot be cut into {microbatches} microbatches");
    }
    if asked.strategy.is_some() && run.layout.shards_over_replicas() {
        refuse!("the job shards its parameters, and a strategy is for the all-reduces of whole gradients");
    }
    if asked.gpu.is_some() && !run.layout.is_on_gpus {
        refuse!("the trace has no kernels, and a CPU's times say nothing of a GPU's; record the job on any GPU");
    }
    Ok(())
}

/// In a sweep that leaves one node, a given rate is the network's in every row.
fn rated_link(run: &Run, request: &PredictRequest) -> Reach {
    let clusters = request.configs.iter().map(|config| run.layout.resized(config.world_size, config.nodes));
    clusters.map(Cluster::reach).max().unwrap_or(Reach::WithinNode)
}

fn change_transfers(run: &Run, network: &Network, notes: &mut Notes) -> Result<(Edits, f64), Error> {
    let mut overlap_factor = 1.0;
    let mut edits = Edits::default();
    let begins_to_sum_gradients = run.layout.has_one_copy() && network.cluster.ranks > run.layout.model_ranks;
    if network.asked.bucket_bytes.is_some() || begins_to_sum_gradients {
        overlap_factor = rebucket(run, network, &mut edits, notes)?;
    }
    network.reprice(run, &mut edits, notes)?;
    Ok((edits, overlap_factor))
}
