//! A way to run a job.

use marey_format::internal::Nanos;
use serde::{Deserialize, Serialize};

use super::error::{Error, refuse};
use super::limits::{MOST_RANKS, MOST_SAMPLES, check_count};
use super::units::Rate;

const MOST_MICROBATCHES: i64 = 4096;

/// In a question, what is `None` stays as it was recorded.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Config {
    pub world_size: Option<i64>,
    pub nodes: Option<i64>,
    /// Samples for each rank and step.
    pub batch_size: Option<i64>,
    pub microbatches: Option<i64>,
    pub gpu: Option<String>,
    pub bandwidth_bytes_per_second: Option<Rate>,
    pub latency_ns: Option<Nanos>,
    pub bucket_bytes: Option<i64>,
    pub strategy: Option<Strategy>,
    /// The file and line that asked for this configuration.
    #[serde(skip_serializing)]
    pub origin: Option<String>,
}

impl Config {
    /// Checks the configuration, runs `answer`, and names the origin in any refusal.
    pub(crate) fn answer<T>(&self, answer: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
        let result = self.check().and_then(|()| answer());
        match (result, &self.origin) {
            (Err(refusal @ Error::Refused(_)), Some(origin)) => Err(refusal.with_context(origin)),
            (result, _) => result,
        }
    }

    pub(crate) fn rates_a_link(&self) -> bool {
        self.bandwidth_bytes_per_second.is_some() || self.latency_ns.is_some()
    }

    fn check(&self) -> Result<(), Error> {
        for (name, count, most) in [
            ("world size", self.world_size, MOST_RANKS),
            ("node count", self.nodes, MOST_RANKS),
            ("batch size", self.batch_size, MOST_SAMPLES),
            ("microbatch count", self.microbatches, MOST_MICROBATCHES),
            ("bucket size in bytes", self.bucket_bytes, i64::MAX),
        ] {
            if let Some(count) = count {
                check_count(name, count, most)?;
            }
        }
        if let Some(nodes) = self.nodes
            && let Some(ranks) = self.world_size
            && nodes > ranks
        {
            refuse!("{ranks} ranks cannot fill {nodes} nodes");
        }
        Ok(())
    }
}

/// How gradients are summed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Strategy {
    Ring,
    Tree,
    ParameterServer,
}

impl Strategy {
    pub(crate) fn in_words(self) -> &'static str {
        match self {
            Self::Ring => "ring",
            Self::Tree => "tree",
            Self::ParameterServer => "parameter server",
        }
    }
}
