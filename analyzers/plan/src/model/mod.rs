//! How a cost changes when the job does: with the batch, the ranks, the links, the buckets, the schedule or the GPU.
//!
//! A model turns what `measure` found into a figure, or into an edit for the replay. None reads a trace's rows, and
//! none knows which planner asks.

#[cfg(test)]
mod accuracy;
mod batch;
mod batch_line;
mod buckets;
mod doubts;
mod gpu_scaling;
mod kernel_factors;
mod link;
mod link_choice;
mod link_fit;
mod memory;
mod network;
mod pipeline;
mod schedule;
mod slowest_rank;
mod work_edit;

pub(crate) use batch::{Curves, History};
pub(crate) use buckets::{FIRST_BUCKET, LATER_BUCKETS, rebucket};
pub(crate) use doubts::{ANOTHER_GPU, ANOTHER_RUN, transfer_bounds};
pub(crate) use gpu_scaling::REACHED_BANDWIDTH;
pub(crate) use kernel_factors::{
    MovedKernels, crosses_the_bus, main_precision, move_kernels, recorded_gpu, work_factors,
};
pub(crate) use link::{Link, Traffic};
pub(crate) use link_choice::{StatedLink, choose_link};
pub(crate) use link_fit::{MeasuredLink, measure_links};
pub(crate) use memory::{USABLE_SHARE, activations};
pub(crate) use network::Network;
pub(crate) use pipeline::{check_schedule, laid_out_step};
pub(crate) use schedule::{Stage, replay_schedule};
pub(crate) use slowest_rank::pace_of_the_slowest;
pub(crate) use work_edit::{Factors, busy_time, work_edit};
