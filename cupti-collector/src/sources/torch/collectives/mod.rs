//! Every call into a process group, seen by a native kernel in PyTorch's dispatcher. DDP's reducer and FSDP pass there
//! too.
//!
//! `dispatcher` is the part of libtorch that registers kernels and passes calls on, and `interception` is the kernel.
//! It reads its arguments with `payload`, at offsets that `self_test` has confirmed. Python runs only once for each
//! group, to describe it to `groups`. `report` puts a call in the ring.

mod dispatcher;
mod groups;
mod interception;
mod payload;
mod report;
mod self_test;

pub use dispatcher::{DispatchKeys, Route};
pub use groups::{GroupOnDevice, forget_group, meet_group};
pub use interception::{CollectiveOperator, hook_collectives, unhook_collectives};
pub use report::{CollectiveCall, collective_returned, launch_collective};
pub use self_test::{CollectiveProbe, test_collective_hook};
