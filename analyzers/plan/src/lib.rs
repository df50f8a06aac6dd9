//! What another configuration would give, and which one to choose. Closed forms guide the searches, and every step time
//! that is reported for a trace comes from the replay.
//!
//! This crate serves marey's command line and Python API, and changes without notice.
#![forbid(unsafe_code)]

mod base;
mod colocate;
mod elastic;
mod measure;
mod model;
mod place;
mod predict;

use marey_format::internal::Nanos;

pub use base::config::{Config, Strategy};
pub use colocate::{ColocateRequest, Colocation, colocate};
pub use elastic::{Elastic, ElasticRequest, elastic};
pub use model::gpus::{Gpu, GpuWork, Precision, Scaling, built_in_gpus};
pub use model::link::{Link, Traffic};
pub use place::{Features, PlaceRequest, Placement, Placer};
pub use predict::from_table::{Measurement, predict_from_table};
pub use predict::{PredictRequest, Predictions, predict};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Graph(#[from] marey_graph::Error),
    #[error(transparent)]
    Format(#[from] marey_format::Error),
    #[error(transparent)]
    Gpus(#[from] marey_gpus::Error),
    /// The question has no answer from this input. The text says what to supply.
    #[error("{0}")]
    Refused(String),
}

macro_rules! refuse {
    ($($text:tt)*) => { return Err($crate::Error::Refused(format!($($text)*))) };
}
pub(crate) use refuse;

/// What a result rests on, and what to know before trusting it. Each line is kept once.
#[derive(Default)]
pub(crate) struct Notes {
    pub assumptions: Vec<String>,
    pub warnings: Vec<String>,
}

impl Notes {
    pub(crate) fn assume(&mut self, text: impl Into<String>) {
        add_once(&mut self.assumptions, text.into());
    }

    pub(crate) fn warn(&mut self, text: impl Into<String>) {
        add_once(&mut self.warnings, text.into());
    }
}

fn add_once(lines: &mut Vec<String>, line: String) {
    if !lines.contains(&line) {
        lines.push(line);
    }
}

/// Zero if there are none.
fn mean(values: impl IntoIterator<Item = f64>) -> f64 {
    let (total, count) = values.into_iter().fold((0.0, 0.0), |(total, count), value| (total + value, count + 1.0));
    total / f64::max(count, 1.0)
}

/// The median, or zero if there are none.
fn middle(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    mean(values.iter().copied().skip(values.len().saturating_sub(1) / 2).take(2 - values.len() % 2))
}

/// A standard deviation around zero that outliers do not move.
fn spread(deviations: impl IntoIterator<Item = f64>) -> f64 {
    1.4826 * middle(deviations.into_iter().map(f64::abs))
}

fn nanos(length_ns: f64) -> Nanos {
    Nanos(length_ns.round() as i64)
}

/// Intervals are meant to hold nine times in ten, which is this many standard deviations to each side.
const NINE_IN_TEN: f64 = 1.645;
