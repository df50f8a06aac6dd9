//! One process, from its own rows alone. In the order in which they are worked out:
//!
//! 1. `marks`: its steps and its main thread;
//! 2. `device`: its kernels, and what each had to wait for;
//! 3. `calls`: its calls of collectives;
//! 4. `host`: what its host did at each moment;
//! 5. `reading`: all of those together, and `profile`, their totals for each step;
//! 6. `graph`: its execution graph, and the skeleton of that under an edit.
//!
//! `spans` and `flops` add what the tables and the planners need: the tree of its spans, and its arithmetic.
//!
//! Nothing here knows another process, a clock other than its own, or where the rows came from.

pub(crate) mod calls;
pub(crate) mod detail;
pub(crate) mod device;
pub(crate) mod extent;
pub(crate) mod flops;
pub(crate) mod graph;
pub(crate) mod host;
pub(crate) mod host_view;
pub(crate) mod marks;
pub(crate) mod profile;
pub(crate) mod reading;
pub(crate) mod spans;
pub(crate) mod throttling;
pub(crate) mod unseen;
