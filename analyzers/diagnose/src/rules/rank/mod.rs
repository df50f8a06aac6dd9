//! The rules about some ranks, one in each file. To add one, declare its module here and put it in the list.

mod allocator_retries;
mod cpu_contention;
mod data_loading;
mod gc;
mod host_code;
mod more_work;
mod recompiling;
mod slow_device;
mod slow_gpu_in_process;
mod slow_link;
mod slow_operator;
mod stage_imbalance;
mod stall;
mod uneven_work;
mod unexplained_work;

use marey_graph::Cost;

use super::fault::RankRule;

/// A lag goes to the first rule that explains it, so the more specific come first.
pub(super) const RANK_RULES: &[&dyn RankRule] = &[
    &slow_gpu_in_process::SlowGpuInProcess,
    &uneven_work::UnevenWork,
    &stage_imbalance::StageImbalance,
    &slow_link::SlowLink,
    &recompiling::Recompiling,
    &allocator_retries::AllocatorRetries,
    &slow_device::SlowDevice,
    &slow_operator::SlowOperator,
    &more_work::MoreWork,
    &data_loading::DataLoading,
    &gc::Gc,
    &cpu_contention::CpuContention,
    &host_code::HostCode,
    &stall::Stall,
    &unexplained_work::UnexplainedWork(Cost::Cpu),
    &stall::StallOrQueue,
    &unexplained_work::UnexplainedWork(Cost::Device),
];
