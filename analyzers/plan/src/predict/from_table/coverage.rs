//! What a table has measured, and so how far it can be trusted for another run.

use std::collections::BTreeSet;

use super::measurement::{Measurement, Shape};
use crate::base::{Config, Error, MOST_RANKS, Notes, check_count, refuse};

/// A relative standard deviation, for each doubling of the ranks, the nodes or the batch beyond the table.
const EACH_DOUBLING: f64 = 0.1;

pub(super) struct Coverage {
    largest: Shape,
    /// The most ranks on one node.
    widest_node: i64,
    ranks: BTreeSet<i64>,
    batch_sizes: BTreeSet<i64>,
    has_link_within_node: bool,
    tells_compute_from_communication: bool,
}

impl Coverage {
    /// There must be a row.
    pub(super) fn new(rows: &[Measurement]) -> Self {
        let shapes = || rows.iter().map(Measurement::shape);
        Self {
            largest: shapes().fold(rows[0].shape(), Shape::max),
            widest_node: shapes().map(|shape| (shape.ranks + shape.nodes - 1) / shape.nodes).fold(1, i64::max),
            ranks: shapes().map(|shape| shape.ranks).collect(),
            batch_sizes: shapes().map(|shape| shape.batch_size).collect(),
            has_link_within_node: shapes().any(|shape| shape.nodes == 1 && shape.ranks > 1),
            tells_compute_from_communication: rows.iter().any(|row| row.ranks == 1 || row.sync_s.is_some()),
        }
    }

    /// What is not asked for is as in the largest run, with nodes as full as the fullest.
    pub(super) fn complete(&self, asked: &Config) -> Result<Shape, Error> {
        let the_rest = Config { world_size: None, nodes: None, batch_size: None, origin: None, ..asked.clone() };
        if the_rest != Config::default() {
            refuse!(
                "a table of step times answers only for the world size, the nodes and the batch size; the rest needs a trace"
            );
        }
        let (ranks, nodes) = match (asked.world_size, asked.nodes) {
            (Some(ranks), Some(nodes)) => (ranks, nodes),
            (Some(ranks), None) => (ranks, (ranks + self.widest_node - 1) / self.widest_node),
            (None, Some(nodes)) => (nodes * self.widest_node, nodes),
            (None, None) => (self.largest.ranks, self.largest.nodes),
        };
        check_count("world size", ranks, MOST_RANKS)?;
        let shape = Shape { nodes, ranks, batch_size: asked.batch_size.unwrap_or(self.largest.batch_size) };
        self.check_links(shape)?;
        Ok(shape)
    }

    fn check_links(&self, shape: Shape) -> Result<(), Error> {
        if shape.nodes > 1 && self.largest.nodes == 1 {
            refuse!(
                "no row has several nodes, so nothing shows the link between them; measure a run on two or more, or give --nodes 1"
            );
        }
        if shape.nodes == 1 && shape.ranks > 1 && !self.has_link_within_node {
            refuse!("no row has several ranks on one node, so nothing shows the link within one; measure such a run");
        }
        Ok(())
    }

    /// A relative standard deviation for going beyond the table.
    pub(super) fn doubt(&self, shape: Shape, notes: &mut Notes) -> f64 {
        let rank_doublings = doublings_beyond(&self.ranks, shape.ranks);
        let batch_doublings = doublings_beyond(&self.batch_sizes, shape.batch_size);
        let node_doublings = (shape.nodes as f64 / self.largest.nodes as f64).log2();
        let mut doubt = EACH_DOUBLING * rank_doublings.max(node_doublings).hypot(batch_doublings);
        if batch_doublings > 0.0 && self.batch_sizes.len() == 1 {
            notes.warn("the table has one batch size, so compute is taken to grow almost with it; measure another");
            doubt = doubt.hypot(0.15 * batch_doublings);
        }
        if shape.nodes > 2 && self.largest.nodes == 2 {
            notes.warn("the table stops at two nodes, which can differ from more by a third; measure three or four");
            doubt = doubt.hypot(0.2);
        }
        if !self.tells_compute_from_communication {
            notes.warn("nothing tells compute from communication; add a row with one rank, or a column `sync_s`");
            doubt = doubt.hypot(0.2);
        }
        if rank_doublings > 3.0 {
            notes.warn(
                "that is over eight times as many or as few ranks as were measured, where other limits may appear",
            );
        }
        doubt
    }
}

/// Zero for a value between the least and the greatest that were measured.
fn doublings_beyond(measured: &BTreeSet<i64>, value: i64) -> f64 {
    let (Some(&least), Some(&greatest)) = (measured.first(), measured.last()) else { return 0.0 };
    (value as f64 / value.clamp(least, greatest) as f64).log2().abs()
}
