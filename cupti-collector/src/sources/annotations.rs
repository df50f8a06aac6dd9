//! Events that the job's own code reports. Each does nothing while nothing is recording.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use marey_format::internal::RankTime;

use crate::events::host::{Event, GraphPhase, Scope};
use crate::session::Session;
use crate::session::ring::{Opening, with_ring};

/// Host work that lasts until this is dropped.
#[derive(Debug)]
#[must_use = "the span ends when this is dropped"]
pub struct Span(u64);

/// Begins an annotation on this thread.
pub fn span(name: &str) -> Span {
    Span(begin(name, Scope::Annotation))
}

impl Drop for Span {
    fn drop(&mut self) {
        end(self.0, Scope::Annotation);
    }
}

/// Begins a span, and returns the key that ends it.
pub fn begin(name: &str, scope: Scope) -> u64 {
    // Odd, so never the address of a RecordFunction, which is the key of PyTorch's spans.
    static NEXT_KEY: AtomicU64 = AtomicU64::new(1);
    let key = NEXT_KEY.fetch_add(2, Relaxed);
    with_ring(|ring| ring.begin(&Opening::new(key, name.as_bytes(), scope), scope != Scope::Module));
    key
}

pub fn end(key: u64, scope: Scope) {
    with_ring(|ring| match scope {
        Scope::Module => ring.push(Event::End { key }),
        _ => ring.push_with_counters(Event::End { key }),
    });
}

/// The time on the recording's clock.
pub fn now() -> Option<RankTime> {
    Session::current().map(|session| session.clock.now())
}

/// Adds a span that ends now, and was not known to be one when it began.
pub fn span_since(start: RankTime, name: &str, scope: Scope) {
    with_ring(|ring| {
        let label = ring.label(name.as_bytes());
        ring.push_with_counters(Event::Past { start, label, scope });
    });
}

/// The job uses kernels other than NCCL's that wait for other ranks, which events cannot tell from work.
pub fn note_hidden_waiting() {
    with_ring(|ring| ring.push(Event::HiddenWaiting));
}

pub fn graph_event(graph: u64, phase: GraphPhase) {
    with_ring(|ring| ring.push(Event::Graph { graph, phase }));
}
