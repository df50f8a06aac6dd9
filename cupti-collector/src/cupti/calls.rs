//! The CUDA calls that are recorded, by CUPTI's callback ids. Those ids never change between versions.

use cupti_sys::{CUPTI_ACTIVITY_KIND_DRIVER as DRIVER, CUPTI_ACTIVITY_KIND_RUNTIME as RUNTIME};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Launch,
    /// A copy or a memset.
    Memory,
    GraphLaunch,
    /// Blocks the host.
    Wait,
    /// Has a stream wait for flags in memory. NCCL's collectives on the copy engines wait for their peers this way.
    PeerBarrier,
    /// Orders streams, or allocates.
    Other,
    /// Made by marey after each mark. Its correlation id divides one step's work from the next's.
    Fence,
}

pub(super) struct Function {
    pub kind: u32,
    /// With its twins for the per-thread default stream.
    pub ids: &'static [u32],
    pub name: &'static str,
    pub role: Role,
}

impl Function {
    /// NCCL runs collectives with these, so `light` keeps them once the job communicates.
    pub(super) fn may_carry_collective(&self) -> bool {
        self.name == "cuLaunchKernelEx" || self.name.contains("Memcpy") || self.role == Role::PeerBarrier
    }

    pub(super) fn is_kept_in_light(&self) -> bool {
        matches!(self.role, Role::GraphLaunch | Role::Wait | Role::Fence)
    }
}

const fn function(kind: u32, ids: &'static [u32], name: &'static str, role: Role) -> Function {
    Function { kind, ids, name, role }
}

pub(super) const FUNCTIONS: &[Function] = &[
    function(RUNTIME, &[211, 214, 505, 506], "cudaLaunchKernel", Role::Launch),
    function(RUNTIME, &[430, 431], "cudaLaunchKernelExC", Role::Launch),
    function(RUNTIME, &[269, 270], "cudaLaunchCooperativeKernel", Role::Launch),
    function(DRIVER, &[307, 442], "cuLaunchKernel", Role::Launch),
    function(DRIVER, &[652, 653], "cuLaunchKernelEx", Role::Launch),
    function(DRIVER, &[477, 478], "cuLaunchCooperativeKernel", Role::Launch),
    function(RUNTIME, &[311, 312], "cudaGraphLaunch", Role::GraphLaunch),
    function(DRIVER, &[514, 515], "cuGraphLaunch", Role::GraphLaunch),
    function(RUNTIME, &[31, 215], "cudaMemcpy", Role::Memory),
    function(RUNTIME, &[41, 225], "cudaMemcpyAsync", Role::Memory),
    function(RUNTIME, &[44, 228], "cudaMemcpy2DAsync", Role::Memory),
    function(RUNTIME, &[161], "cudaMemcpyPeerAsync", Role::Memory),
    function(RUNTIME, &[482, 483, 509, 510], "cudaMemcpyBatchAsync", Role::Memory),
    function(RUNTIME, &[49, 233], "cudaMemset", Role::Memory),
    function(RUNTIME, &[51, 235], "cudaMemsetAsync", Role::Memory),
    function(DRIVER, &[306, 418], "cuMemcpyAsync", Role::Memory),
    function(DRIVER, &[277, 421], "cuMemcpyHtoDAsync", Role::Memory),
    function(DRIVER, &[279, 422], "cuMemcpyDtoHAsync", Role::Memory),
    function(DRIVER, &[281, 423], "cuMemcpyDtoDAsync", Role::Memory),
    function(DRIVER, &[216, 428], "cuMemsetD8Async", Role::Memory),
    function(DRIVER, &[220, 430], "cuMemsetD32Async", Role::Memory),
    function(RUNTIME, &[131, 239], "cudaStreamSynchronize", Role::Wait),
    function(RUNTIME, &[137], "cudaEventSynchronize", Role::Wait),
    function(RUNTIME, &[165], "cudaDeviceSynchronize", Role::Wait),
    function(DRIVER, &[126, 440], "cuStreamSynchronize", Role::Wait),
    function(DRIVER, &[121], "cuEventSynchronize", Role::Wait),
    function(DRIVER, &[17, 800], "cuCtxSynchronize", Role::Wait),
    function(DRIVER, &[462, 463, 667, 668], "cuStreamBatchMemOp", Role::PeerBarrier),
    function(RUNTIME, &[135, 242], "cudaEventRecord", Role::Other),
    function(RUNTIME, &[370, 371], "cudaEventRecordWithFlags", Role::Other),
    function(RUNTIME, &[147, 247], "cudaStreamWaitEvent", Role::Other),
    function(DRIVER, &[119, 441], "cuEventRecord", Role::Other),
    function(DRIVER, &[295, 436], "cuStreamWaitEvent", Role::Other),
    function(RUNTIME, &[20], "cudaMalloc", Role::Other),
    function(RUNTIME, &[22], "cudaFree", Role::Other),
    function(RUNTIME, &[27], "cudaHostAlloc", Role::Other),
    function(RUNTIME, &[26], "cudaFreeHost", Role::Other),
    function(DRIVER, &[4], "cuDeviceGetCount", Role::Fence),
];
