//! A graph to spread over devices, and what any placement of it costs in time and memory.
//!
//! Nothing here knows where the graph came from, or how a placement is searched for.

mod device;
mod goal;
mod graph;
mod memory;
mod score;
mod step_time;
mod tally;

pub(super) use device::{BARRED, Device, DeviceId, Devices, MOST_BYTES, RunTimes, device_names};
pub(super) use goal::Goal;
pub(super) use graph::{
    Assignment, Group, GroupId, NetId, Node, NodeId, Phase, Problem, Tensor, TensorId, TiedWeights, is_contiguous,
    run_starts, runs,
};
pub(super) use memory::{claimed_memory, used_memory};
pub(super) use score::{memory_penalty, score};
pub(super) use step_time::{loads, step_time};
pub(super) use tally::{Tally, tallies};
