//! GPU work, from CUPTI's activity API.
//!
//! No CUPTI callback is used. They need the one subscription, which torch.profiler never gives back once it has run.

mod activity;
mod buffers;
mod calls;
mod clock;
mod control;
mod correlation;
mod decode;
mod feed;
mod monitor;
mod naming;
mod other_clients;

pub(crate) use activity::{Activity, ApiCall, DeviceRecord, SyncRecord, WorkClass};
pub(crate) use calls::Role;
pub(crate) use clock::CuptiClock;
pub use control::{Gpu, probe_cupti};
pub(crate) use decode::{Decoder, RawBuffer};
pub(crate) use feed::Feed;
