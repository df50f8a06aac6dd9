//! The layouts that a model and a batch allow, and why others are impossible.

use marey_text::count;

use super::candidate::{Candidate, Degrees, Sharding};
use super::machines::Machines;
use super::request::Restrictions;
use super::workload::Workload;

const MOST_MICROBATCHES: i64 = 4096;
/// Microbatches times stages. A replay lays each of them out.
const MOST_PASSES: i64 = 1 << 18;
const MOST_CHUNKS: i64 = 8;

pub(super) struct Options<'a> {
    pub workload: &'a Workload,
    pub machines: &'a Machines,
    pub only: &'a Restrictions,
}

impl Options<'_> {
    /// For each set of degrees, all its candidates; and the first reason of each kind for which there are no others.
    pub(super) fn list(&self) -> (Vec<Vec<Candidate>>, Vec<String>) {
        let ranks = self.machines.cluster.ranks;
        let mut lists = Vec::new();
        let mut reasons = Reasons::default();
        for tensor in chosen(self.only.tensor, divisors(ranks)) {
            if let Some(reason) = self.against_tensor(tensor) {
                reasons.tensor.get_or_insert(format!("tensor {tensor}: {reason}"));
                continue;
            }
            for pipeline in chosen(self.only.pipeline, divisors(ranks / tensor)) {
                if let Some(reason) = self.against_pipeline(tensor, pipeline) {
                    reasons.pipeline.get_or_insert(format!("pipeline {pipeline}: {reason}"));
                    continue;
                }
                let data = ranks / tensor / pipeline;
                let unsharded = Degrees { data, tensor, pipeline, sharding: Sharding::None, shards: 1 };
                match self.candidates_by_sharding(unsharded) {
                    Ok(found) => lists.extend(found),
                    Err(reason) => drop(reasons.batch.get_or_insert(format!("{}: {reason}", unsharded.in_words()))),
                }
            }
        }
        (lists, [reasons.tensor, reasons.pipeline, reasons.batch].into_iter().flatten().collect())
    }

    fn against_tensor(&self, tensor: i64) -> Option<String> {
        let cluster = self.machines.cluster;
        let facts = &self.workload.facts;
        if tensor == 1 {
            return None;
        }
        if cluster.ranks % tensor != 0 {
            return Some(format!("it does not divide the {} ranks", cluster.ranks));
        }
        if let Some(obstacle) = &facts.obstacle {
            return Some(obstacle.clone());
        }
        for &(what, recorded_size) in &facts.divided_sizes {
            let size = recorded_size.saturating_mul(self.workload.recorded_cut.split as u64);
            if !size.is_multiple_of(tensor as u64) {
                return Some(format!("it does not divide the {size} {what}"));
            }
        }
        // Sums in every block are too slow for a network, unless the user asks or there is nothing else.
        let width = cluster.ranks_in_a_node();
        let leaves_a_node = width > 1 && width % tensor != 0;
        (leaves_a_node && self.only.tensor.is_none())
            .then(|| format!("its groups would not lie within nodes of {width}"))
    }

    fn against_pipeline(&self, tensor: i64, pipeline: i64) -> Option<String> {
        let ranks = self.machines.cluster.ranks;
        let blocks = self.workload.block_count;
        if (ranks / tensor) % pipeline != 0 {
            Some(format!(
                "it does not divide the {} that tensor {tensor} leaves",
                count((ranks / tensor) as usize, "rank")
            ))
        } else if pipeline as usize > blocks {
            Some(format!("the model has only {}; --blocks gives it more", count(blocks, "block")))
        } else {
            None
        }
    }

    fn candidates_by_sharding(&self, unsharded: Degrees) -> Result<Vec<Vec<Candidate>>, String> {
        let sizes = self.microbatch_sizes(&unsharded)?;
        let chunks = self.chunk_counts(unsharded.pipeline)?;
        let checkpointing = match (self.workload.was_checkpointed, self.only.checkpointing) {
            (true, Some(false)) => return Err("the job was recorded with checkpointing".to_owned()),
            (true, _) => vec![true],
            (false, only) => chosen(only, vec![false, true]),
        };
        let has_sequences = self.workload.facts.sequence_length.is_some();
        let sequence_parallel = unsharded.tensor > 1 && self.only.sequence_parallel.unwrap_or(has_sequences);
        let has_head = !self.workload.after.matrices.is_empty();
        let loss_parallel = unsharded.tensor > 1 && has_head && self.only.loss_parallel.unwrap_or(true);

        let mut lists = Vec::new();
        for degrees in self.shardings(unsharded)? {
            let mut list = Vec::new();
            for &microbatch_size in &sizes {
                let microbatches = self.workload.global_batch / degrees.data / microbatch_size;
                // Interleaving takes the microbatches in rounds of one for each rank.
                let can_interleave = |chunks: i64| {
                    microbatches % degrees.pipeline == 0 && microbatches * degrees.pipeline * chunks <= MOST_PASSES
                };
                for &chunks in chunks.iter().filter(|&&chunks| chunks == 1 || can_interleave(chunks)) {
                    list.extend(checkpointing.iter().map(|&checkpointing| Candidate {
                        degrees,
                        microbatches,
                        microbatch_size,
                        chunks,
                        checkpointing,
                        sequence_parallel,
                        loss_parallel,
                    }));
                }
            }
            if list.is_empty() {
                return Err(format!(
                    "interleaving needs a multiple of the pipeline degree as the number of microbatches, and at most {MOST_PASSES} passes through a stage"
                ));
            }
            lists.push(list);
        }
        Ok(lists)
    }

    fn microbatch_sizes(&self, degrees: &Degrees) -> Result<Vec<i64>, String> {
        let batch = self.workload.global_batch;
        if batch % degrees.data != 0 {
            return Err(format!(
                "{} copies cannot share the global batch of {batch}, which --global-batch changes",
                degrees.data
            ));
        }
        let of_a_copy = batch / degrees.data;
        // PyTorch's 1F1B refuses fewer microbatches than stages.
        let most = MOST_MICROBATCHES.min(MOST_PASSES / degrees.pipeline);
        let counts = (degrees.pipeline..=most).filter(|count| of_a_copy % count == 0);
        let mut sizes: Vec<_> = counts.map(|count| of_a_copy / count).collect();
        sizes.retain(|&size| self.only.microbatch_size.is_none_or(|only| only == size));
        if sizes.is_empty() {
            let of_size = self.only.microbatch_size.map(|size| format!(" of {size}")).unwrap_or_default();
            return Err(format!(
                "a copy's {} cannot be cut into {} to {most} microbatches{of_size}",
                count(of_a_copy as usize, "sample"),
                degrees.pipeline
            ));
        }
        Ok(sizes)
    }

    fn chunk_counts(&self, pipeline: i64) -> Result<Vec<i64>, String> {
        let blocks = self.workload.block_count as i64;
        let mut counts = chosen(self.only.chunks, (1..=MOST_CHUNKS).collect());
        counts.retain(|&chunks| chunks == 1 || (pipeline > 1 && blocks % (pipeline * chunks) == 0));
        match (counts.is_empty(), pipeline) {
            (true, 1) => Err("only a pipeline is interleaved".to_owned()),
            (true, _) => Err(format!("the {blocks} blocks cannot be shared evenly among that many chunks")),
            (false, _) => Ok(counts),
        }
    }

    /// A pipeline would gather its parameters for every microbatch, so frameworks shard only its optimizer.
    fn shardings(&self, unsharded: Degrees) -> Result<Vec<Degrees>, String> {
        let Degrees { data, tensor, pipeline, .. } = unsharded;
        let mut all = vec![unsharded];
        if data == 1 {
            return Ok(all);
        }
        all.push(Degrees { sharding: Sharding::Optimizer, shards: data, ..unsharded });
        if pipeline == 1 {
            all.push(Degrees { sharding: Sharding::Parameters, shards: data, ..unsharded });
            let in_a_node = self.machines.cluster.ranks_in_a_node() / tensor;
            if (2..data).contains(&in_a_node) && data % in_a_node == 0 {
                all.push(Degrees { sharding: Sharding::Parameters, shards: in_a_node, ..unsharded });
            }
        }
        all.retain(|degrees| self.only.sharding.is_none_or(|only| only == degrees.sharding));
        if all.is_empty() { Err("a pipeline shards only its optimizer".to_owned()) } else { Ok(all) }
    }
}

#[derive(Default)]
struct Reasons {
    tensor: Option<String>,
    pipeline: Option<String>,
    batch: Option<String>,
}

fn chosen<T>(only: Option<T>, all: Vec<T>) -> Vec<T> {
    only.map_or(all, |only| vec![only])
}

fn divisors(number: i64) -> Vec<i64> {
    (1..=number).filter(|divisor| number % divisor == 0).collect()
}
