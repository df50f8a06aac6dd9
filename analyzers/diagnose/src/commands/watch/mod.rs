//! `marey watch`: looks at a running job again and again, and says each thing once.
//!
//! The caller opens the trace and decides when to look. Nothing here sleeps or reads a clock.

mod event;
mod glance;
mod news;

use marey_format::Trace;
use marey_format::internal::RankTime;
use serde::Serialize;

use crate::model::Error;
pub use event::Event;
use glance::Glance;
use news::News;

#[derive(Default)]
pub struct Watcher {
    news: News,
}

#[derive(Serialize)]
pub struct Look {
    pub is_recording: bool,
    pub events: Vec<Event>,
}

impl Watcher {
    /// What has happened since the last look.
    pub fn look(&mut self, trace: &Trace, now: RankTime) -> Result<Look, Error> {
        let glance = Glance::take(trace, now)?;
        Ok(Look { is_recording: glance.is_recording, events: self.news.events_in(&glance) })
    }
}
