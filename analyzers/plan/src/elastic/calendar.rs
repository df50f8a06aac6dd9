//! Which ranks are there at what time.

use std::collections::{BTreeMap, BTreeSet};

use marey_format::internal::Nanos;
use marey_graph::RankNumber;

use super::request::Event;
use crate::base::{Error, Time, refuse};

/// Every run of periods is planned, so the work grows with the square of this.
const MOST_MOMENTS: usize = 64;

pub(super) type Ranks = BTreeSet<RankNumber>;

pub(super) struct Calendar {
    /// In order. The first is now.
    pub moments: Vec<Moment>,
}

/// A time at which ranks join or leave.
pub(super) struct Moment {
    pub time: Nanos,
    /// From then on.
    pub present: Ranks,
    /// Even those that joined again at once.
    pub left: Ranks,
}

impl Calendar {
    /// A recorded rank is there from the start, unless the first thing that it does is to join. The events have been
    /// checked.
    pub(super) fn new(recorded: &Ranks, events: &[Event]) -> Result<Self, Error> {
        let time_of = |event: &Event| Time::from_seconds(event.time_s).rounded();
        let mut events: Vec<_> = events.iter().collect();
        events.sort_by_key(|event| time_of(event));
        let mut first_events = BTreeMap::new();
        for &event in &events {
            first_events.entry(event.rank()).or_insert(event);
        }
        let mut present = recorded.clone();
        present.retain(|rank| !first_events.get(rank).is_some_and(|event| event.joins()));

        let mut moments = Vec::new();
        let mut current = Moment { time: Nanos(0), present, left: Ranks::new() };
        for event in events {
            if time_of(event) > current.time {
                let next = Moment { time: time_of(event), present: current.present.clone(), left: Ranks::new() };
                moments.push(std::mem::replace(&mut current, next));
            }
            if moments.len() > MOST_MOMENTS {
                refuse!(
                    "{}: a schedule may have {MOST_MOMENTS} different times; merge those that are close",
                    event.origin
                );
            }
            current.apply(event)?;
        }
        moments.push(current);
        Ok(Self { moments })
    }

    /// For each moment: the ranks that are present at it, those of them that stay through the next, and so on.
    pub(super) fn staying(&self) -> Vec<Vec<Ranks>> {
        let mut from_each = Vec::new();
        for (first, moment) in self.moments.iter().enumerate() {
            let mut staying = moment.present.clone();
            let mut through_each = vec![staying.clone()];
            for later in &self.moments[first + 1..] {
                staying.retain(|rank| !later.left.contains(rank));
                through_each.push(staying.clone());
            }
            from_each.push(through_each);
        }
        from_each
    }

    /// At any moment but the first. A rank that leaves and joins at once is another device.
    pub(super) fn joining(&self, index: usize) -> Vec<RankNumber> {
        let before = &self.moments[index - 1];
        let moment = &self.moments[index];
        let is_new = |rank: &RankNumber| !before.present.contains(rank) || moment.left.contains(rank);
        moment.present.iter().copied().filter(is_new).collect()
    }
}

impl Moment {
    fn apply(&mut self, event: &Event) -> Result<(), Error> {
        let rank = event.rank();
        if event.joins() {
            if !self.present.insert(rank) {
                refuse!("{}: rank {rank} joins, and is there already", event.origin);
            }
        } else {
            if !self.present.remove(&rank) {
                refuse!("{}: rank {rank} leaves, and is not there", event.origin);
            }
            self.left.insert(rank);
        }
        Ok(())
    }
}
