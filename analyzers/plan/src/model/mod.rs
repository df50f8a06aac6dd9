//! How a cost changes when the job does: with the batch, the ranks, the links, the buckets, the schedule or the GPU.
//!
//! A model turns what `measure` found into a figure, or into an edit for the replay. None reads a trace's rows, and
//! none knows which planner asks.
//!
//! - **Batch.** Work on parameters (the optimizer, DDP's and FSDP's copies) stays. The rest, loading and the
//!   activations' memory follow the line through the two nearest recorded sizes, or are proportional if there is one.
//! - **Links.** A transfer costs a latency for each hop and a time for each byte on the busiest link, fitted within and
//!   between nodes. For `n` ranks, a ring takes `2(n-1)` hops and `2(n-1)/n` times the bytes, a tree `2 log2 n` hops
//!   and twice the bytes, and a parameter server 2 hops and `2(n-1)` times the bytes. NCCL gets the faster of ring and
//!   tree. Payload gets 94% of a given rate, or 78% between the GPUs of a node. If a recorded transfer was slower than
//!   the fitted line, its prediction is slower too.
//! - **Buckets** are filled again from the recorded gradients. On a CPU, the time that Gloo's threads took from the
//!   backward pass follows the bytes that are sent during it.
//! - **More ranks** wait for the slowest of more, by the recorded scatter. Sharded state and its optimizer shrink.
//! - **GPUs.** A matrix product, convolution or attention is split by its FLOPs and bytes into arithmetic and memory
//!   time. Sustained arithmetic follows `peak^0.56 * bandwidth^0.44` in the kernel's precision, and all else follows
//!   bandwidth. Kernels that lack shapes go by their names, and the work of light steps by the full steps. Host time
//!   stays.
//! - **Microbatches.** The schedule is laid out for the old and the new count, and the difference is added to the
//!   replay.
//! - **The interval** moves each uncertain cost to its bounds, and adds the effects and the scatter between steps as
//!   independent errors. Two GPUs of a node say little about eight, so there it allows transfers five times as slow.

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
pub(crate) use memory::{USABLE_SHARE, activations, allocatable};
pub(crate) use network::Network;
pub(crate) use pipeline::{check_schedule, laid_out_step};
pub(crate) use schedule::{Stage, replay_schedule};
pub(crate) use slowest_rank::pace_of_the_slowest;
pub(crate) use work_edit::{Factors, busy_time, work_edit};
