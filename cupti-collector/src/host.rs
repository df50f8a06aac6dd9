//! Events that the job's own code reports. Each does nothing while nothing is recording.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use marey_format::internal::RankTime;

use crate::record::{Call, Carrier, Event, GraphPhase, Scope};
use crate::ring::{Opening, with_ring};
use crate::session::Session;
use crate::torch;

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

/// Returns the key that ends it.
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

/// On the recording's clock.
pub fn now() -> Option<RankTime> {
    Session::current().map(|session| session.clock.now())
}

pub fn span_since(start: RankTime, name: &str, scope: Scope) {
    with_ring(|ring| {
        let label = ring.label(name.as_bytes());
        ring.push_with_counters(Event::Past { start, label, scope });
    });
}

pub struct CollectiveCall<'a> {
    pub op: &'a str,
    pub group: &'a str,
    pub dtype: &'a str,
    pub bytes: i64,
    pub peer: Option<i32>,
    pub tag: i32,
    pub carrier: Carrier,
    pub is_batched: bool,
}

pub fn launch_collective(&CollectiveCall { op, group, dtype, bytes, peer, tag, carrier, is_batched }: &CollectiveCall) {
    let (handle, torch_thread) = torch::draw_handle();
    with_ring(|ring| {
        let [op, group, dtype] = [op, group, dtype].map(|text| ring.label(text.as_bytes()));
        let call = Call { op, group, dtype, bytes, peer, tag, carrier, is_batched };
        ring.push_with_counters(Event::Launch { call, handle, torch_thread });
    });
}

pub fn collective_returned(failed: bool) {
    let (handle, _) = torch::draw_handle();
    with_ring(|ring| ring.push(Event::Returned { handle, failed }));
}

pub fn graph_event(graph: u64, phase: GraphPhase) {
    with_ring(|ring| ring.push(Event::Graph { graph, phase }));
}
