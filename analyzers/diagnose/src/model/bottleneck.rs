//! What slows all the ranks of a job, and how well the job uses its hardware.

use marey_format::internal::Nanos;
use serde::Serialize;

use super::finding::Evidence;
use super::place::Place;

#[derive(Debug, Serialize)]
pub struct Bottleneck {
    /// The rule's word for it, such as `input_pipeline`.
    pub kind: &'static str,
    /// The mean over the steps after warm-up, if the cost were gone or ran as the advice would have it.
    pub gain_ns: Nanos,
    /// Where the gain rests on an assumption: the low end of its range, and the assumption.
    pub least_gain_ns: Option<Nanos>,
    pub assumption: Option<&'static str>,
    /// The bottlenecks that were taken out before this one was priced.
    pub priced_after: Vec<&'static str>,
    pub text: String,
    pub evidence: Vec<Evidence>,
    pub advice: &'static str,
    /// A line or two of code, or nothing.
    pub example: &'static str,
    #[serde(rename = "where")]
    pub places: Vec<Place>,
}

/// What the leading fixes gain when all are made. Gains do not add up.
#[derive(Clone, Debug, Serialize)]
pub struct Together {
    /// The causes of findings and the kinds of bottlenecks.
    pub fixes: Vec<&'static str>,
    pub gain_ns: Nanos,
}

/// The figures are of one rank, and are null where the trace cannot tell.
#[derive(Debug, Default, Serialize)]
pub struct Efficiency {
    /// The model's own arithmetic. Attention's backward pass counts twice its forward pass, and recomputation not at
    /// all.
    pub flops_per_step: Option<f64>,
    /// That arithmetic over what the GPU could do in a median step, by its dense rating in the precision used.
    pub mfu: Option<f64>,
    pub samples_per_second: Option<f64>,
    pub tokens_per_second: Option<f64>,
}
