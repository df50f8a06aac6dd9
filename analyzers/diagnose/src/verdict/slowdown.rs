//! How many times as long a step takes as it would with all costs spread evenly over ranks and steps.

use marey_format::internal::Nanos;
use marey_graph::{Cost, Costs, Edits, Error, Peers, StepProfile, mean, ratio};

use crate::compare::levelling;
use crate::rules::Context;

/// Each transfer also takes the median time of its kind.
pub(super) fn slowdown(context: &Context) -> Result<f64, Error> {
    slowdown_against(context, &Edits { median_transfers: true, ..spread_evenly(context.peers) })
}

/// The transfers keep their times.
pub(super) fn slowdown_from_ranks(context: &Context) -> Result<f64, Error> {
    slowdown_against(context, &spread_evenly(context.peers))
}

fn slowdown_against(context: &Context, edits: &Edits) -> Result<f64, Error> {
    let step = context.peers.mean_step;
    Ok(ratio(step, step - context.gain(edits)?))
}

/// Gives every rank, in every step, the mean costs of all ranks in steps of the same detail.
fn spread_evenly(peers: &Peers) -> Edits {
    let mut edits = Edits::default();
    if peers.lacks_hosts {
        levelling::even_out_kernels(&mut edits, peers, &peers.all());
        return edits;
    }
    let in_full_steps = mean_costs(peers, true);
    let in_light_steps = mean_costs(peers, false);
    for rank in &peers.ranks {
        for cost in Cost::ALL {
            let targets = rank.per_step(|step| {
                even_cost(step, cost, if step.has_operators { &in_full_steps } else { &in_light_steps })
            });
            levelling::set_cost(&mut edits, rank, cost, targets);
        }
    }
    for class in &peers.classes {
        for step in peers.steps() {
            levelling::even_out_phases(&mut edits, peers, class, step);
        }
    }
    edits
}

fn mean_costs(peers: &Peers, has_operators: bool) -> Costs {
    let mut means = Costs::default();
    for cost in Cost::ALL {
        let alike = peers.profiles().filter(|profile| profile.has_operators == has_operators);
        means[cost] = mean(alike.map(|profile| profile.costs[cost]));
    }
    means
}

fn even_cost(step: &StepProfile, cost: Cost, means: &Costs) -> Nanos {
    let capped = |cost: Cost| step.costs[cost].min(means[cost]);
    match cost {
        // A pause that a rank never had has no place in its graph, so the host's work takes that time instead.
        Cost::Cpu => capped(cost) + Cost::ON_HOST.into_iter().map(|other| means[other] - capped(other)).sum(),
        Cost::Device => means[cost],
        _ => capped(cost),
    }
}
