//! A row of the table.

use serde::Deserialize;

use crate::base::{Config, Error, MOST_SAMPLES, check_count, refuse};

#[derive(Clone, Debug, Deserialize)]
pub struct Measurement {
    pub nodes: Option<i64>,
    pub ranks: i64,
    pub batch_size: i64,
    pub step_s: f64,
    /// The part of the step that went to summing gradients.
    pub sync_s: Option<f64>,
    pub origin: String,
}

/// All that a table can say of how a job is run. The order is by size, with nodes counting most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Shape {
    pub nodes: i64,
    pub ranks: i64,
    pub batch_size: i64,
}

impl Measurement {
    pub(super) fn shape(&self) -> Shape {
        Shape { nodes: self.nodes.unwrap_or(1), ranks: self.ranks, batch_size: self.batch_size }
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        let config = Config {
            nodes: self.nodes,
            world_size: Some(self.ranks),
            origin: Some(self.origin.clone()),
            ..Config::default()
        };
        config.answer(|| self.check_figures())
    }

    fn check_figures(&self) -> Result<(), Error> {
        check_count("batch size", self.batch_size, MOST_SAMPLES)?;
        let step = self.step_s;
        if !(1e-6..=1e6).contains(&step) {
            refuse!("the step takes {step} s; it must be from a microsecond to a million seconds");
        }
        if let Some(sync) = self.sync_s
            && !(0.0..step).contains(&sync)
        {
            refuse!("sync_s is {sync}; it is a part of the step, so it must be from 0 to less than {step}");
        }
        Ok(())
    }
}
