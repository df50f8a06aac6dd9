//! How much arithmetic a step does, beside what its GPU could do.

use marey_format::internal::Nanos;
use marey_graph::Error;

use crate::model::Efficiency;
use crate::rules::Context;

/// With more of the arithmetic kernels' time in no operator that can be counted, a count would be too low.
const MOST_UNCOUNTED: f64 = 0.05;

/// What one step of the lowest rank computes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Arithmetic {
    flops: Option<f64>,
    /// How long that would take at the GPU's rating.
    at_peak_ns: Option<f64>,
}

impl Arithmetic {
    /// `None` if no steady step has operators.
    pub(crate) fn count(context: &Context) -> Result<Option<Self>, Error> {
        let Some(sample) = context.sample()? else { return Ok(None) };
        if sample.products.is_empty() || sample.uncounted_share > MOST_UNCOUNTED {
            return Ok(Some(Self::default()));
        }
        let own = || sample.products.iter().filter(|product| !product.is_recomputed);
        let at_peak_ns = sample.gpu.as_ref().and_then(|gpu| {
            own().map(|product| Some(product.model_flops? / gpu.peak_flops_per_ns(product.precision?))).sum()
        });
        Ok(Some(Self { flops: own().map(|product| product.model_flops).sum(), at_peak_ns }))
    }

    /// `batch_size` and `tokens` are for one rank and step.
    pub(crate) fn efficiency(self, step: Nanos, batch_size: Option<i64>, tokens: Option<f64>) -> Efficiency {
        let step_ns = step.0.max(1) as f64;
        Efficiency {
            flops_per_step: self.flops,
            mfu: self.at_peak_ns.map(|at_peak_ns| at_peak_ns / step_ns),
            samples_per_second: batch_size.map(|samples| samples as f64 * 1e9 / step_ns),
            tokens_per_second: tokens.map(|tokens| tokens * 1e9 / step_ns),
        }
    }
}
