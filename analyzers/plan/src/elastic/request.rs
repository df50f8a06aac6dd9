//! What a user asks about a job on unequal or changing devices.

use marey_format::internal::Nanos;
use marey_graph::RankNumber;
use serde::Deserialize;

use crate::base::{Bytes, Error, MOST_SAMPLES, Rate, check_count, refuse};

/// Each period lists a batch size for every rank up to its highest.
const HIGHEST_RANK: i64 = 65_535;

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct ElasticRequest {
    pub global_batch: i64,
    /// Each of these two is empty, or has one value for all ranks, or one for each.
    pub memory_bytes: Vec<i64>,
    pub max_batch_sizes: Vec<i64>,
    /// One for each trace, or none.
    pub recorded_batch_sizes: Vec<i64>,
    pub schedule: Vec<Event>,
    pub steps_left: Option<i64>,
    pub bandwidth_bytes_per_second: Option<Rate>,
    pub restart_ns: Option<Nanos>,
    pub warnings: Vec<String>,
}

impl ElasticRequest {
    /// Checks what can be checked before the traces are read.
    pub(super) fn check(&self) -> Result<(), Error> {
        check_count("global batch", self.global_batch, MOST_SAMPLES)?;
        if let Some(steps) = self.steps_left {
            check_count("number of steps left", steps, MOST_SAMPLES)?;
        }
        if !self.schedule.is_empty() && (self.steps_left.is_none() || self.restart_ns.is_none()) {
            refuse!("whether a resize pays depends on --steps-left and --restart-cost; give both with a schedule");
        }
        self.schedule.iter().try_for_each(Event::check)
    }

    pub(super) fn check_limits(&self, world_size: usize) -> Result<(), Error> {
        for (name, limits) in [("memory limits", &self.memory_bytes), ("largest batch sizes", &self.max_batch_sizes)] {
            let given = limits.len();
            if given > 1 && given != world_size {
                refuse!("there are {given} {name} for {world_size} ranks; give one for all, or one for each");
            }
        }
        Ok(())
    }
}

/// A row of the schedule: a rank joins or leaves.
#[derive(Clone, Debug, Deserialize)]
pub struct Event {
    /// From now.
    pub time_s: f64,
    event: String,
    rank: i64,
    /// For a rank that the traces lack, one that is as fast.
    like: Option<i64>,
    /// For such a rank, its own limits on a pass.
    pub memory_bytes: Option<Bytes>,
    pub max_batch_size: Option<i64>,
    pub origin: String,
}

impl Event {
    pub(super) fn joins(&self) -> bool {
        matches!(self.event.to_lowercase().as_str(), "join" | "joins")
    }

    fn leaves(&self) -> bool {
        matches!(self.event.to_lowercase().as_str(), "leave" | "leaves")
    }

    pub(super) fn rank(&self) -> RankNumber {
        RankNumber(self.rank as i32)
    }

    pub(super) fn like(&self) -> Option<RankNumber> {
        self.like.map(|rank| RankNumber(rank as i32))
    }

    fn check(&self) -> Result<(), Error> {
        let origin = &self.origin;
        if !self.joins() && !self.leaves() {
            refuse!("{origin}: the event is {:?}; it must be join or leave", self.event);
        }
        if !(0.0..=1e9).contains(&self.time_s) {
            refuse!("{origin}: the time must be from 0 to a billion seconds from now");
        }
        for rank in [self.rank].into_iter().chain(self.like) {
            if !(0..=HIGHEST_RANK).contains(&rank) {
                refuse!("{origin}: there is no rank {rank}; a schedule's ranks are from 0 to {HIGHEST_RANK}");
            }
        }
        let lacks_memory = self.memory_bytes.is_some_and(|memory| memory < Bytes::ONE);
        if lacks_memory || self.max_batch_size.is_some_and(|size| size < 1) {
            refuse!("{origin}: the memory and the largest batch size must be above 0");
        }
        Ok(())
    }
}
