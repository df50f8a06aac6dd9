//! `marey watch`: looks at a running job again and again, and says each thing once.
//!
//! The caller opens the trace and decides when to look. Nothing here sleeps or reads a clock.

mod event;
mod gauges;
mod glance;
mod news;

use marey_format::Trace;
use marey_format::internal::RankTime;
use serde::Serialize;

use crate::model::Error;
pub use event::Event;
use gauges::{Gauge, Gauges};
use glance::Glance;
use news::News;

#[derive(Default)]
pub struct Watcher {
    news: News,
    gauges: Gauges,
}

#[derive(Serialize)]
pub struct Look {
    pub is_recording: bool,
    pub events: Vec<Event>,
    pub gauges: Vec<Gauge>,
}

impl Watcher {
    /// What has happened since the last look. The gauges take a whole analysis of the latest steps.
    pub fn look(&mut self, trace: &Trace, now: RankTime, with_gauges: bool) -> Result<Look, Error> {
        let glance = Glance::take(trace, now)?;
        let gauges = if with_gauges { self.gauges.read(trace, &glance)? } else { Vec::new() };
        Ok(Look { is_recording: glance.is_recording, events: self.news.events_in(&glance), gauges })
    }
}
