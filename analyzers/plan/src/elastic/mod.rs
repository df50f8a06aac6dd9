//! How to share a global batch among unequal devices, and when to follow those that come and go.
//!
//! `members` gives each rank a closed form for its time, which `split` balances and `fleet` checks in the replay.
//! `calendar` says who is there when, and `restarts` chooses which changes to follow. Nothing here knows the other
//! planners.

mod calendar;
mod fleet;
mod limits;
mod members;
mod plan;
mod request;
mod restarts;
mod result;
mod split;
mod text;

pub use plan::elastic;
pub use request::ElasticRequest;
pub use result::Elastic;
