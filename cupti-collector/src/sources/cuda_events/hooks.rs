//! The calls into NCCL and the CUDA runtime at which points are made.
//!
//! A collective gets a point on its stream before and after it. The main stream gets one wherever that tells its work
//! from its waiting: before a collective on another stream, around a wait for another stream, and before the host may
//! wait for it.
//!
//! Redirecting imports sees the stream of each collective with every release of NCCL, also on communicators that were
//! made before the recording, and leaves NCCL's one place for a profiler plugin free. It works wherever PyTorch links
//! NCCL and the CUDA runtime as shared libraries, as its wheels do.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use cupti_sys::Stream;

use super::points::{Points, TIMED};
use crate::base::imports::Hook;
use crate::base::threads::contain_panic;
use crate::events::host::{PointId, PointRole};

const NCCL_SUCCESS: c_int = 0;
const NCCL_IN_PROGRESS: c_int = 7;
const COPY_WITHIN_DEVICES: c_int = 3;

/// Every collective has this one, so it shows whether NCCL's calls are seen.
pub(super) const SOME_COLLECTIVE: &str = "ncclAllReduce";
pub(super) const SOME_WAIT: &str = "cudaStreamSynchronize";

/// Declares each hook with its body, in which `$call` calls the original, and lists them all.
///
/// An argument that is only passed on is a `usize`. All are integers or pointers, and each takes a register or a stack
/// slot of its own.
macro_rules! hooks {
    ($(fn $name:ident($($argument:ident $(: $type:ty)?),*) |$call:ident| $body:block)*) => {
        pub(super) fn hooks() -> Vec<Hook> {
            vec![$({
                static ORIGINAL: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
                type Function = unsafe extern "C-unwind" fn($(hooks!(@type $($type)?)),*) -> c_int;
                unsafe extern "C-unwind" fn hook($($argument: hooks!(@type $($type)?)),*) -> c_int {
                    // SAFETY: the original was set before this hook could be called, and gets the caller's arguments.
                    let $call = || unsafe {
                        std::mem::transmute::<*mut c_void, Function>(ORIGINAL.load(Acquire))($($argument),*)
                    };
                    $body
                }
                Hook { name: stringify!($name), function: hook as Function as *const c_void, original: &ORIGINAL }
            }),*]
        }
    };
    (@type) => { usize };
    (@type $type:ty) => { $type };
}

hooks! {
    fn ncclAllReduce(from, to, count, dtype, op, comm, stream: Stream) |call| { collective(stream, call) }
    fn ncclAllGather(from, to, count, dtype, comm, stream: Stream) |call| { collective(stream, call) }
    fn ncclReduceScatter(from, to, count, dtype, op, comm, stream: Stream) |call| { collective(stream, call) }
    fn ncclAlltoAll(from, to, count, dtype, comm, stream: Stream) |call| { collective(stream, call) }
    fn ncclBroadcast(from, to, count, dtype, root, comm, stream: Stream) |call| { collective(stream, call) }
    fn ncclBcast(data, count, dtype, root, comm, stream: Stream) |call| { collective(stream, call) }
    fn ncclReduce(from, to, count, dtype, op, root, comm, stream: Stream) |call| { collective(stream, call) }
    fn ncclGather(from, to, count, dtype, root, comm, stream: Stream) |call| { collective(stream, call) }
    fn ncclScatter(from, to, count, dtype, root, comm, stream: Stream) |call| { collective(stream, call) }
    fn ncclSend(from, count, dtype, peer, comm, stream: Stream) |call| { collective(stream, call) }
    fn ncclRecv(to, count, dtype, peer, comm, stream: Stream) |call| { collective(stream, call) }

    fn ncclAllReduceConfig(from, to, count, dtype, op, comm, stream: Stream, config) |call| { collective(stream, call) }
    fn ncclAllGatherConfig(from, to, count, dtype, comm, stream: Stream, config) |call| { collective(stream, call) }
    fn ncclReduceScatterConfig(from, to, count, dtype, op, comm, stream: Stream, config) |call| { collective(stream, call) }
    fn ncclAlltoAllConfig(from, to, count, dtype, comm, stream: Stream, config) |call| { collective(stream, call) }
    fn ncclBroadcastConfig(from, to, count, dtype, root, comm, stream: Stream, config) |call| { collective(stream, call) }
    fn ncclReduceConfig(from, to, count, dtype, op, root, comm, stream: Stream, config) |call| { collective(stream, call) }
    fn ncclGatherConfig(from, to, count, dtype, root, comm, stream: Stream, config) |call| { collective(stream, call) }
    fn ncclScatterConfig(from, to, count, dtype, root, comm, stream: Stream, config) |call| { collective(stream, call) }

    fn ncclGroupStart() |call| {
        GROUP_DEPTH.set(GROUP_DEPTH.get() + 1);
        call()
    }
    fn ncclGroupEnd() |call| {
        // The hooks may have been put in while a group was open.
        GROUP_DEPTH.set(GROUP_DEPTH.get().saturating_sub(1));
        end_if_launched(call())
    }
    fn ncclCommGetAsyncError(comm, state: *const c_int) |call| {
        let result = call();
        // This is how PyTorch waits for a non-blocking communicator to launch its kernel.
        if result == NCCL_SUCCESS && OPEN_TRANSFER.get().is_some() {
            // SAFETY: NCCL has just written the state there.
            end_if_launched(unsafe { state.read() });
        }
        result
    }

    fn cudaStreamSynchronize(stream: Stream) |call| { before_host_waits(Some(stream), call) }
    fn cudaDeviceSynchronize() |call| { before_host_waits(None, call) }
    fn cudaEventSynchronize(event) |call| { before_host_waits(None, call) }
    fn cudaMemcpy(to, from, bytes, kind) |call| { before_host_waits(None, call) }
    // A copy to or from pageable memory waits for its stream.
    fn cudaMemcpyAsync(to, from, bytes, kind: c_int, stream: Stream) |call| {
        if kind == COPY_WITHIN_DEVICES { call() } else { before_host_waits(Some(stream), call) }
    }
    fn cudaStreamWaitEvent(stream: Stream, event, flags) |call| { stream_wait(stream, call) }
    fn cudaGraphLaunch(graph, stream: Stream) |call| { replay(stream, call) }
}

/// A collective, or a group of them, that has its first point and not yet its second.
#[derive(Clone, Copy)]
struct OpenTransfer {
    start: PointId,
    stream: Stream,
}

thread_local! {
    static GROUP_DEPTH: Cell<u32> = const { Cell::new(0) };
    static OPEN_TRANSFER: Cell<Option<OpenTransfer>> = const { Cell::new(None) };
}

fn if_timed(work: impl FnOnce(&Points)) {
    contain_panic(|| {
        if let Some(points) = &*TIMED.load() {
            work(points);
        }
    });
}

/// A group is timed on the stream of its first call. NCCL makes the group's other streams wait for the same kernel.
fn collective(stream: Stream, call: impl FnOnce() -> c_int) -> c_int {
    if OPEN_TRANSFER.get().is_none() {
        if_timed(|points| {
            if stream != points.main_stream() {
                points.has_side_collectives.store(true, Relaxed);
                points.make_on_main(PointRole::AfterWork);
            }
            // SAFETY: the caller is handing this stream to NCCL.
            let start = unsafe { points.make(stream, PointRole::BeforeTransfer) };
            OPEN_TRANSFER.set(start.map(|start| OpenTransfer { start, stream }));
        });
    }
    end_if_launched(call())
}

/// Makes a transfer's second point, if NCCL's `result` and the groups say that its kernel is on the stream.
fn end_if_launched(result: c_int) -> c_int {
    if GROUP_DEPTH.get() == 0
        && result != NCCL_IN_PROGRESS
        && let Some(OpenTransfer { start, stream }) = OPEN_TRANSFER.take()
        && result == NCCL_SUCCESS
    {
        // SAFETY: NCCL has just launched on this stream.
        if_timed(|points| _ = unsafe { points.make(stream, PointRole::AfterTransfer(start)) });
    }
    result
}

fn before_host_waits(stream: Option<Stream>, call: impl FnOnce() -> c_int) -> c_int {
    if_timed(|points| {
        if stream.is_none_or(|stream| stream == points.main_stream()) {
            points.make_on_main(PointRole::AfterWork);
        }
    });
    call()
}

fn stream_wait(stream: Stream, call: impl FnOnce() -> c_int) -> c_int {
    let make = |role| {
        if_timed(|points| {
            if stream == points.main_stream() && points.has_side_collectives.load(Relaxed) {
                points.make_on_main(role);
            }
        });
    };
    make(PointRole::AfterWork);
    let result = call();
    make(PointRole::AfterWait);
    result
}

/// A graph may hold collectives, which only the assembler knows. So its replay is timed as one would be.
fn replay(stream: Stream, call: impl FnOnce() -> c_int) -> c_int {
    let mut start = None;
    // SAFETY: the caller is launching on this stream.
    if_timed(|points| start = unsafe { points.make(stream, PointRole::BeforeTransfer) });
    let result = call();
    if let Some(start) = start {
        // SAFETY: the same.
        if_timed(|points| _ = unsafe { points.make(stream, PointRole::AfterReplay(start)) });
    }
    result
}
