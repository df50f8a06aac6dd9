//! What data parallelism sends for a rank's units, and how much of that their computing hides.

use marey_format::internal::Nanos;
use marey_graph::Timetable;

use super::device::MOVES_OF_A_COPY;
use super::passes::UnitCost;
use super::stages::Stages;
use crate::base::{Bytes, Time};
use crate::layouts::candidate::Sharding;
use crate::model::{FIRST_BUCKET, LATER_BUCKETS};

/// A gradient is copied into its bucket and back.
const MOVES_OF_A_BUCKET: f64 = 2.0 * MOVES_OF_A_COPY;

/// Gloo's threads take a rank's core for about this share of a transfer that runs beside its work.
const CPU_SHARE_OF_GLOO: f64 = 0.5;

/// One unit's computing, with the transfer that it needs and the one that follows it.
#[derive(Clone, Copy, Default)]
pub(super) struct Task {
    pub fetch: Time,
    pub compute: Time,
    pub send: Time,
}

/// What some tasks add to their computing.
pub(super) type Exposure = fn(&[Task], bool) -> Time;

/// What data parallelism adds on one rank: to each forward and each backward pass, and once to the step.
#[derive(Clone, Copy, Default)]
pub(super) struct DataCosts {
    pub forward: Time,
    pub backward: Time,
    pub once: Time,
}

pub(super) fn data_costs(stages: &Stages, rank: usize, exposed: Exposure) -> DataCosts {
    let degrees = &stages.candidate.degrees;
    if degrees.data == 1 {
        DataCosts::default()
    } else if degrees.sharding == Sharding::Parameters {
        with_sharded_parameters(stages, rank, exposed)
    } else {
        DataCosts { once: with_buckets(stages, rank, exposed), ..DataCosts::default() }
    }
}

/// Gradients are summed in buckets during the last backward pass. A sharded optimizer then gathers its results.
fn with_buckets(stages: &Stages, rank: usize, exposed: Exposure) -> Time {
    let degrees = &stages.candidate.degrees;
    let shards = stages.machines.shard_group(degrees);
    let replicas = stages.machines.replica_group(degrees);
    let sum = |size: Bytes| shards.time("reduce_scatter", size) + replicas.time("all_reduce", size);

    let mut tasks = Vec::new();
    let mut bucket = Bytes::ZERO;
    let mut limit = FIRST_BUCKET;
    for unit in stages.units_on(rank).rev() {
        // A unit's gradients come one after another, so its first bucket leaves before the unit has finished.
        let pieces = (unit.weights.gradient_bytes / limit).ceil().clamp(1.0, 4.0);
        for _ in 0..pieces as usize {
            bucket += unit.weights.gradient_bytes / pieces;
            let mut task = Task { compute: unit.backward / pieces, ..Task::default() };
            if bucket >= limit {
                task.send = sum(std::mem::take(&mut bucket));
                limit = LATER_BUCKETS;
            }
            tasks.push(task);
        }
    }
    tasks.push(Task { send: sum(bucket), ..Task::default() });

    let mut summing = exposed(&tasks, true);
    if !stages.workload.is_on_gpus {
        summing += (exposed(&tasks, false) - summing) * CPU_SHARE_OF_GLOO;
    }
    let gradients = stages.weights_on(rank).gradient_bytes;
    summing + stages.device.time_to_move(gradients * MOVES_OF_A_BUCKET) + shards.time("all_gather", gradients)
}

/// Each pass gathers each unit's parameters, and a backward one scatters its gradients. Gloo's calls overlap with nothing.
fn with_sharded_parameters(stages: &Stages, rank: usize, exposed: Exposure) -> DataCosts {
    let degrees = &stages.candidate.degrees;
    let shards = stages.machines.shard_group(degrees);
    let units: Vec<&UnitCost> = stages.units_on(rank).collect();
    // FSDP copies a unit's parameters out of the gathered buffer, and its gradients into the one that is scattered.
    let copy = |bytes: Bytes| stages.device.time_to_move(bytes * MOVES_OF_A_COPY);

    let mut forward = Vec::new();
    let mut backward = Vec::new();
    let mut copying = [Time::ZERO; 2];
    for (position, unit) in units.iter().enumerate() {
        let fetch = shards.time("all_gather", unit.weights.bytes);
        let send = shards.time("reduce_scatter", unit.weights.gradient_bytes);
        forward.push(Task { fetch, compute: unit.forward, send: Time::ZERO });
        copying[0] += copy(unit.weights.bytes);
        // What lies outside the blocks belongs to the root, which stays gathered.
        let is_block = position > 0 && position + 1 < units.len();
        backward.push(Task { fetch: if is_block { fetch } else { Time::ZERO }, compute: unit.backward, send });
        copying[1] += copy(unit.weights.gradient_bytes) + if is_block { copy(unit.weights.bytes) } else { Time::ZERO };
    }
    backward.reverse();

    let overlaps = stages.workload.is_on_gpus;
    let replicas = stages.machines.replica_group(degrees);
    let across_replicas = |unit: &&UnitCost| Task {
        compute: unit.backward,
        send: replicas.time("all_reduce", unit.weights.gradient_bytes / degrees.shards as f64),
        ..Task::default()
    };
    DataCosts {
        forward: exposed(&forward, overlaps) + copying[0],
        backward: exposed(&backward, overlaps) + copying[1],
        once: exposed(&units.iter().rev().map(across_replicas).collect::<Vec<_>>(), overlaps),
    }
}

/// A closed form, in which transfers are hidden as far as there is computing.
pub(super) fn roughly_exposed(tasks: &[Task], overlaps: bool) -> Time {
    let transfers: Time = tasks.iter().map(|task| task.fetch + task.send).sum();
    let hidden: Time = tasks.iter().skip(1).map(|task| task.compute).sum();
    if overlaps { (transfers - hidden).max(Time::ZERO) } else { transfers }
}

/// The link does one transfer at a time, and fetches for the next task while one computes.
pub(super) fn exposed_in_replay(tasks: &[Task], overlaps: bool) -> Time {
    if !overlaps {
        return roughly_exposed(tasks, false);
    }
    let mut timetable = Timetable::default();
    let start = timetable.moment();
    let mut after = |earlier: [_; 2], length: Time| {
        let end = timetable.moment();
        for moment in earlier {
            timetable.delay(moment, end, length.rounded());
        }
        end
    };
    let mut link_free = after([start; 2], tasks.first().map_or(Time::ZERO, |first| first.fetch));
    let mut fetched = link_free;
    let mut computed = start;
    for (position, task) in tasks.iter().enumerate() {
        let began = after([computed, fetched], Time::ZERO);
        if let Some(next) = tasks.get(position + 1).filter(|next| next.fetch > Time::ZERO) {
            link_free = after([link_free, began], next.fetch);
            fetched = link_free;
        }
        computed = after([began; 2], task.compute);
        if task.send > Time::ZERO {
            link_free = after([link_free, computed], task.send);
        }
    }
    let end = after([link_free, computed], Time::ZERO);
    let length = timetable.replay().map_or(Nanos(0), |time_of| time_of(end));
    (Time::from(length) - tasks.iter().map(|task| task.compute).sum()).max(Time::ZERO)
}
