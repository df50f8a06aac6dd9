//! Which figures a link gets: what the user says of it goes before what was measured, and that before what is usual.

use marey_format::internal::Nanos;
use marey_text::time;

use super::link::Link;
use super::link_fit::MeasuredLink;
use crate::base::{Error, Notes, Rate, refuse};
use crate::measure::Reach;

/// The share of a link's rate that carries payload: over a network, and between the GPUs of a node.
const EFFICIENCY: f64 = 0.94;
const EFFICIENCY_BETWEEN_GPUS: f64 = 0.78;
/// A link that is said to be this many times as fast as the trace shows was perhaps not the limit.
const SUSPECT_SPEED_UP: f64 = 4.0;

#[derive(Clone, Copy, Default)]
pub(crate) struct StatedLink {
    /// The nominal one.
    pub rate: Option<Rate>,
    pub latency: Option<Nanos>,
}

/// `remedy` says how to give a rate, if there is none.
pub(crate) fn choose_link(
    is_on_gpus: bool,
    reach: Reach,
    measured: &[MeasuredLink],
    stated: StatedLink,
    remedy: &str,
    notes: &mut Notes,
) -> Result<Link, Error> {
    let usual = Link::usual(is_on_gpus, reach);
    let place = reach.in_words();
    let measured = measured.iter().find(|link| link.reach == reach);
    let measured_rate = measured.and_then(|measured| measured.bytes_per_second);

    let hop = if let Some(latency) = stated.latency {
        latency.into()
    } else if let Some(measured) = measured {
        measured.link.hop
    } else {
        notes.assume(format!("a hop {place} takes {}", time(usual.hop.rounded())));
        usual.hop
    };

    let rate = if let Some(nominal) = stated.rate {
        let efficiency = if is_on_gpus && reach == Reach::WithinNode { EFFICIENCY_BETWEEN_GPUS } else { EFFICIENCY };
        notes.assume(format!("payload gets {:.0}% of the link {place}", efficiency * 100.0));
        if let Some(measured) = measured_rate.filter(|&measured| nominal > measured * SUSPECT_SPEED_UP) {
            notes.warn(format!(
                "the trace moved {} {place}; if something other than the link limited that, a faster one gains less",
                measured.in_words()
            ));
        }
        nominal * efficiency
    } else if let Some(rate) = measured_rate {
        notes.assume(format!("links {place} move {} with {} a hop, as measured", rate.in_words(), time(hop.rounded())));
        rate
    } else {
        refuse!("no trace shows how fast a link {place} is; {remedy}")
    };
    Ok(Link { hop, per_byte: rate.time_per_byte(), ..usual })
}
