//! What a process's host did at each moment: which span it was in, and whether it worked, waited or stalled.
//!
//! The threads that train take turns, so they count as one. Nothing here knows the graph.

mod contexts;
mod flatten;
mod scheduler;
mod scopes;
mod sleep;
mod stacks;
mod timeline;

pub(crate) use contexts::ContextIndex;
pub(crate) use flatten::{HostSpans, Operator, outer_spans_first};
pub(crate) use scheduler::Scheduling;
pub(crate) use scopes::ScopeSpan;
pub use scopes::is_autograd_node;
pub(crate) use sleep::explain_sleep;
pub use stacks::{Frame, StackIndex, StackSample, Stacks};
pub(crate) use timeline::{Activity, Piece, Timeline};
