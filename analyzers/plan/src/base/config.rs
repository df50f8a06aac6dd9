//! A way to run a job.

use marey_format::internal::Nanos;
use serde::{Deserialize, Serialize};

use crate::{Error, refuse};

pub(crate) const MOST_RANKS: i64 = 1 << 20;
pub(crate) const MOST_SAMPLES: i64 = 1 << 40;
const MOST_MICROBATCHES: i64 = 4096;
/// A hundred years. Sums of nanoseconds stop growing at 292.
pub(crate) const LONGEST: Nanos = Nanos(100 * 365 * 86_400 * 1_000_000_000);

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
    pub bandwidth_bytes_per_second: Option<f64>,
    pub latency_ns: Option<Nanos>,
    pub bucket_bytes: Option<i64>,
    pub strategy: Option<Strategy>,
    /// The file and line that asked for it.
    #[serde(skip_serializing)]
    pub origin: Option<String>,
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

impl Config {
    /// Checks it, runs `answer`, and names its origin in any refusal.
    pub(crate) fn answer<T>(&self, answer: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
        match (self.check().and_then(|()| answer()), &self.origin) {
            (Err(Error::Refused(reason)), Some(origin)) => refuse!("{origin}: {reason}"),
            (Err(Error::Gpus(reason)), Some(origin)) => refuse!("{origin}: {reason}"),
            (answer, _) => answer,
        }
    }

    fn check(&self) -> Result<(), Error> {
        for (name, value, most) in [
            ("world size", self.world_size, MOST_RANKS),
            ("node count", self.nodes, MOST_RANKS),
            ("batch size", self.batch_size, MOST_SAMPLES),
            ("microbatch count", self.microbatches, MOST_MICROBATCHES),
            ("bucket size in bytes", self.bucket_bytes, i64::MAX),
        ] {
            value.map_or(Ok(()), |value| check_count(name, value, most))?;
        }
        if let Some((nodes, ranks)) = self.nodes.zip(self.world_size).filter(|(nodes, ranks)| nodes > ranks) {
            refuse!("{ranks} ranks cannot fill {nodes} nodes");
        }
        Ok(())
    }
}

/// Refuses a result that is too long to be counted. `what` is such as "a step".
pub(crate) fn check_length(what: &str, length: Nanos) -> Result<(), Error> {
    if length > LONGEST {
        refuse!("{what} would take over 100 years; check the sizes, the rates and their units");
    }
    Ok(())
}

pub(crate) fn check_count(name: &str, value: i64, most: i64) -> Result<(), Error> {
    if !(1..=most).contains(&value) {
        refuse!("the {name} is {value}; it must be from 1 to {most}");
    }
    Ok(())
}
