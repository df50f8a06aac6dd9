//! What a run's collectives would cost among other ranks, on other links or with another batch.

use std::collections::BTreeMap;

use marey_format::internal::Nanos;
use marey_graph::{Edits, Price};

use super::link::{Link, Traffic};
use super::link_choice::{StatedLink, choose_link};
use super::link_fit::MeasuredLink;
use crate::base::{Bytes, Config, Error, Notes, Strategy, Time, refuse};
use crate::measure::{Cluster, Collective, Layout, Reach, Role, Run};

/// The communication of the job that is asked about.
pub(crate) struct Network<'a> {
    /// As recorded.
    pub layout: &'a Layout,
    pub measured: &'a [MeasuredLink],
    pub asked: &'a Config,
    pub cluster: Cluster,
    /// A factor on the sizes of activations.
    pub batch_ratio: f64,
    /// The link that a bandwidth or a latency is given for.
    pub rated: Reach,
}

/// What becomes of a recorded collective.
struct Reshaped {
    ranks: i64,
    reach: Reach,
    size_factor: f64,
}

impl Network<'_> {
    /// Prices whatever would differ from the recording, and leaves the rest as it was measured.
    pub(crate) fn reprice(&self, run: &Run, edits: &mut Edits, notes: &mut Notes) -> Result<(), Error> {
        let mut links = BTreeMap::new();
        for (index, collective) in run.collectives.iter_enumerated() {
            if collective.ranks < 2 || edits.dropped.contains(&index) {
                continue;
            }
            let new = self.reshape(collective);
            if new.ranks == 1 {
                edits.dropped.insert(index);
            } else if self.keeps_route(collective, &new) {
                if new.size_factor != 1.0 {
                    edits.prices.insert(index, self.resized_price(collective, new.size_factor));
                }
            } else if let Some(size) = collective.size {
                let link = match links.get(&new.reach) {
                    Some(&link) => link,
                    None => self.link(new.reach, notes)?,
                };
                links.insert(new.reach, link);
                let price = self.price(link, &collective.op, new.ranks, size * new.size_factor, collective.role);
                edits.prices.insert(index, self.with_own_misfit(collective, size, price));
            } else if collective.is_steady {
                refuse!(
                    "the trace does not give the size of its {} calls, so they cannot be priced; record with marey, or with \
                     record_shapes=True in torch.profiler",
                    collective.op
                );
            }
        }
        Ok(())
    }

    fn reshape(&self, collective: &Collective) -> Reshaped {
        let before = self.layout.cluster;
        let after = self.cluster;
        let grows = collective.role == Role::Replicas;
        let ranks = if grows { (collective.ranks * after.ranks / before.ranks).max(1) } else { collective.ranks };
        let reach = if after == before {
            collective.reach
        } else if after.nodes == 1 {
            Reach::WithinNode
        } else if grows || ranks > after.ranks_in_a_node() {
            Reach::BetweenNodes
        } else {
            collective.reach
        };
        let carries_activations = collective.role == Role::Model || &*collective.op == "all_to_all";
        Reshaped { ranks, reach, size_factor: if carries_activations { self.batch_ratio } else { 1.0 } }
    }

    /// Whether the same ranks would use the same links in the same way.
    fn keeps_route(&self, collective: &Collective, new: &Reshaped) -> bool {
        let has_new_link = new.reach == self.rated && self.asked.rates_a_link();
        let has_new_strategy =
            self.asked.strategy.is_some() && collective.is_all_reduce() && collective.role == Role::Replicas;
        new.ranks == collective.ranks && new.reach == collective.reach && !has_new_link && !has_new_strategy
    }

    /// On the same route, a collective's own time says more than a link that was fitted to all.
    fn resized_price(&self, collective: &Collective, size_factor: f64) -> Price {
        let no_bytes = Traffic::new(&collective.op, collective.ranks, Bytes::ZERO, Strategy::Ring);
        let latency =
            self.measured_at(collective.reach).map_or(Nanos(0), |measured| measured.link.price(no_bytes).latency);
        let latency = latency.min(collective.length());
        Price { latency, wire: (Time::from(collective.length() - latency) * size_factor).rounded() }
    }

    /// What the fitted link misses of a collective's own time stays with it, so that no change is no gain.
    fn with_own_misfit(&self, collective: &Collective, recorded_size: Bytes, price: Price) -> Price {
        let Some(measured) = self.measured_at(collective.reach) else { return price };
        let fitted = self.price(measured.link, &collective.op, collective.ranks, recorded_size, Role::Other).total();
        let shrinking = marey_graph::ratio(price.total(), fitted).min(1.0);
        let misfit = Time::from(collective.length() - fitted) * shrinking;
        let total = (price.total() + misfit.rounded()).max(Nanos(0));
        let wire = price.wire.min(total);
        Price { latency: total - wire, wire }
    }

    pub(super) fn price(&self, link: Link, op: &str, ranks: i64, size: Bytes, role: Role) -> Price {
        match self.asked.strategy {
            Some(strategy) if role == Role::Replicas => link.price(Traffic::new(op, ranks, size, strategy)),
            _ => link.usual_price(op, ranks, size, self.layout.is_on_gpus),
        }
    }

    fn measured_at(&self, reach: Reach) -> Option<&MeasuredLink> {
        self.measured.iter().find(|link| link.reach == reach)
    }

    /// What one group gets of a link.
    pub(super) fn link(&self, reach: Reach, notes: &mut Notes) -> Result<Link, Error> {
        let is_rated = reach == self.rated;
        let mut stated = StatedLink::default();
        if is_rated {
            stated = StatedLink { rate: self.asked.bandwidth_bytes_per_second, latency: self.asked.latency_ns };
        }
        let remedy = match reach {
            Reach::BetweenNodes => "give its rate, as in --bandwidth 100Gbit, or add a trace from two nodes",
            Reach::WithinNode if is_rated => "give its rate, as in --bandwidth 300GB/s, or add a trace that uses one",
            Reach::WithinNode => "add a trace that uses one",
        };
        let mut link = choose_link(self.layout.is_on_gpus, reach, self.measured, stated, remedy, notes)?;

        let groups = self.layout.groups_on_a_link(self.cluster);
        if reach == Reach::BetweenNodes && stated.rate.is_some() && groups > 1 {
            notes.assume(format!("{groups} groups share each node's link"));
            link.per_byte *= groups as f64;
        }
        Ok(link)
    }
}
