//! The CUDA calls that are recorded, by CUPTI's callback ids. Those ids never change between versions.

use cupti_sys::{CUPTI_ACTIVITY_KIND_DRIVER as DRIVER, CUPTI_ACTIVITY_KIND_RUNTIME as RUNTIME};

use crate::events::device::CallRole;

pub(super) struct Function {
    pub kind: u32,
    /// Its own id, and those of its twins for the per-thread default stream.
    pub ids: &'static [u32],
    pub name: &'static str,
    pub role: CallRole,
}

/// The callback id of the driver's function that marey calls after each mark.
pub(super) const FENCE: u32 = 4;

const fn function(kind: u32, ids: &'static [u32], name: &'static str, role: CallRole) -> Function {
    Function { kind, ids, name, role }
}

pub(super) const FUNCTIONS: &[Function] = &[
    function(RUNTIME, &[211, 214, 505, 506], "cudaLaunchKernel", CallRole::Launch),
    function(RUNTIME, &[430, 431], "cudaLaunchKernelExC", CallRole::Launch),
    function(RUNTIME, &[269, 270], "cudaLaunchCooperativeKernel", CallRole::Launch),
    function(DRIVER, &[307, 442], "cuLaunchKernel", CallRole::Launch),
    function(DRIVER, &[652, 653], "cuLaunchKernelEx", CallRole::Launch),
    function(DRIVER, &[477, 478], "cuLaunchCooperativeKernel", CallRole::Launch),
    function(RUNTIME, &[311, 312], "cudaGraphLaunch", CallRole::GraphLaunch),
    function(DRIVER, &[514, 515], "cuGraphLaunch", CallRole::GraphLaunch),
    function(RUNTIME, &[31, 215], "cudaMemcpy", CallRole::Memory),
    function(RUNTIME, &[41, 225], "cudaMemcpyAsync", CallRole::Memory),
    function(RUNTIME, &[44, 228], "cudaMemcpy2DAsync", CallRole::Memory),
    function(RUNTIME, &[161], "cudaMemcpyPeerAsync", CallRole::Memory),
    function(RUNTIME, &[482, 483, 509, 510], "cudaMemcpyBatchAsync", CallRole::Memory),
    function(RUNTIME, &[49, 233], "cudaMemset", CallRole::Memory),
    function(RUNTIME, &[51, 235], "cudaMemsetAsync", CallRole::Memory),
    function(DRIVER, &[306, 418], "cuMemcpyAsync", CallRole::Memory),
    function(DRIVER, &[277, 421], "cuMemcpyHtoDAsync", CallRole::Memory),
    function(DRIVER, &[279, 422], "cuMemcpyDtoHAsync", CallRole::Memory),
    function(DRIVER, &[281, 423], "cuMemcpyDtoDAsync", CallRole::Memory),
    function(DRIVER, &[216, 428], "cuMemsetD8Async", CallRole::Memory),
    function(DRIVER, &[220, 430], "cuMemsetD32Async", CallRole::Memory),
    function(RUNTIME, &[131, 239], "cudaStreamSynchronize", CallRole::Wait),
    function(RUNTIME, &[137], "cudaEventSynchronize", CallRole::Wait),
    function(RUNTIME, &[165], "cudaDeviceSynchronize", CallRole::Wait),
    function(DRIVER, &[126, 440], "cuStreamSynchronize", CallRole::Wait),
    function(DRIVER, &[121], "cuEventSynchronize", CallRole::Wait),
    function(DRIVER, &[17, 800], "cuCtxSynchronize", CallRole::Wait),
    function(DRIVER, &[462, 463, 667, 668], "cuStreamBatchMemOp", CallRole::PeerBarrier),
    function(RUNTIME, &[135, 242], "cudaEventRecord", CallRole::Other),
    function(RUNTIME, &[370, 371], "cudaEventRecordWithFlags", CallRole::Other),
    function(RUNTIME, &[147, 247], "cudaStreamWaitEvent", CallRole::Other),
    function(DRIVER, &[119, 441], "cuEventRecord", CallRole::Other),
    function(DRIVER, &[295, 436], "cuStreamWaitEvent", CallRole::Other),
    function(RUNTIME, &[20], "cudaMalloc", CallRole::Other),
    function(RUNTIME, &[22], "cudaFree", CallRole::Other),
    function(RUNTIME, &[27], "cudaHostAlloc", CallRole::Other),
    function(RUNTIME, &[26], "cudaFreeHost", CallRole::Other),
    function(DRIVER, &[FENCE], "cuDeviceGetCount", CallRole::Fence),
];
