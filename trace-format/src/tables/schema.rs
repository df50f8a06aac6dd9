//! The tables of the format. The writer, the reader and the tables of `docs/format.md` all come from this list.

use arrow_array::{ArrayRef, RecordBatch};
use serde::{Deserialize, Serialize};

use crate::base::time::{Nanos, RankTime};
use crate::tables::column::Column;
use crate::tables::declare::{ColumnSpec, Table, TableSpec, TableVisitor, tables};
use crate::tables::names::{NameId, Names};

/// The columns that only imports fill. Journals leave them out, and analyses do not read them.
pub(crate) const SOURCE_IDS: &[&str] =
    &["external_id", "event_index", "record_function_id", "python_id", "python_parent_id"];

tables! {
    /// A training step on one rank.
    steps: Steps of Step {
        /// Its number
        step: Option<i64>,
        /// The previous step's mark, or the start of recording
        start_ns: RankTime,
        /// Time to this step's mark, on the host
        duration_ns: Option<Nanos>,
        /// `full` if operators were recorded, else `light`
        detail: Option<NameId>,
        /// The thread that marked the step
        thread: Option<i64>,
        /// Time that thread ran on a CPU
        cpu_ns: Option<Nanos>,
        /// Time that thread was ready to run and had no CPU
        run_queue_ns: Option<Nanos>,
        /// Device memory in tensors at the mark
        memory_allocated_bytes: Option<i64>,
        /// The allocator's peak at the mark, since the job began or last reset it
        memory_peak_bytes: Option<i64>,
        /// Time that thread spent in spans of this kind. Where kinds overlap, the one listed first here has the time
        recompilation_ns: Option<Nanos>,
        /// The same
        compilation_ns: Option<Nanos>,
        /// The same
        checkpoint_ns: Option<Nanos>,
        /// The same
        evaluation_ns: Option<Nanos>,
        /// The same
        gc_ns: Option<Nanos>,
        /// The same
        data_loading_ns: Option<Nanos>,
        /// How the GPU was seen: by its `kernels`, by `events`, by `coarse` events that cannot tell work from waiting for other ranks, or `none`. Null without a GPU, and in an import
        device_detail: Option<NameId>,
        /// Device memory that PyTorch's allocator holds at the mark, whether in tensors or not
        memory_reserved_bytes: Option<i64>,
        /// Host memory in tensors of 1 KiB or more at the mark, less what they held when recording began
        host_tensor_bytes: Option<i64>,
        /// The process's resident memory without that of files, at the latest reading before the mark
        resident_bytes: Option<i64>,
        /// The memory that its loaders' workers do not share with it, at that reading
        worker_bytes: Option<i64>,
        /// All memory that counts against the process's limit and cannot be reclaimed, at that reading
        host_used_bytes: Option<i64>,
    }

    /// Work on a host thread.
    spans: Spans of Span {
        /// The step in which it began
        step: Option<i64>,
        /// When it began
        start_ns: RankTime,
        /// Null if it never finished
        duration_ns: Option<Nanos>,
        /// The operating system's thread id
        thread: Option<i64>,
        /// `operator`, `annotation`, `module`, `api`, `data_loading`, `gc`, `compilation`, `recompilation`, `checkpoint`, `evaluation`, `python`, `overhead` or `other`
        kind: NameId,
        /// Such as `aten::mm`
        name: NameId,
        /// Of an API call, shared with the device work that it launched
        correlation: Option<i64>,
        /// Further arguments, as a JSON object
        args: Option<NameId>,
        /// Path of the innermost module; for a backward operator, that of its forward operator
        module: Option<NameId>,
        /// JSON list of the tensor inputs' shapes, such as `[[8,64],[64]]`; an import also has `[]` for each other input
        shapes: Option<NameId>,
        /// Elements in all tensor inputs together
        input_elements: Option<i64>,
        /// Autograd's sequence number, shared by a forward operator and its backward node
        sequence: Option<i64>,
        /// In an import, the source's `External id`
        external_id: Option<i64>,
        /// In an import, the source's `Ev Idx`
        event_index: Option<i64>,
        /// In an import, the source's `Record function id`
        record_function_id: Option<i64>,
        /// In an import, the id of a Python frame
        python_id: Option<i64>,
        /// In an import, the id of that frame's caller
        python_parent_id: Option<i64>,
    }

    /// Work on a device.
    kernels: Kernels of Kernel {
        /// The step in which it was launched
        step: Option<i64>,
        /// When it began; null if it never did
        start_ns: Option<RankTime>,
        /// Null if it never finished
        duration_ns: Option<Nanos>,
        /// Index into the process's `devices`
        device: Option<i32>,
        /// Stream id, unique within the process
        stream: Option<i64>,
        /// Demangled kernel name, or the direction of a copy
        name: NameId,
        /// `kernel`, `memcpy`, `memset`, or `busy` for a run of work in a `light` step
        kind: NameId,
        /// Shared with the launching API call; all work of one graph launch has the same
        correlation: Option<i64>,
        /// The innermost operator or annotation around the launch, or around its capture into a graph
        operator: Option<NameId>,
        /// That operator's module
        module: Option<NameId>,
        /// Bytes copied or set
        bytes: Option<i64>,
        /// Blocks in the grid, such as `[128,1,1]`
        grid: Option<NameId>,
        /// Threads in a block, such as `[256,1,1]`
        block: Option<NameId>,
        /// Registers per thread
        registers: Option<i32>,
        /// Static and dynamic shared memory per block
        shared_bytes: Option<i32>,
        /// Node of a CUDA graph, the same in every replay
        graph_node: Option<i64>,
        /// In a `busy` row, the time in which the stream was not idle
        busy_ns: Option<Nanos>,
        /// In a `busy` row, how many kernels it stands for, if they were counted
        kernel_count: Option<i32>,
        /// In an import, the source's `External id`
        external_id: Option<i64>,
        /// Further arguments, as a JSON object
        args: Option<NameId>,
        /// In a `busy` row that events timed, when the host had launched all of it
        launch_ns: Option<RankTime>,
    }

    /// One rank's part in one communication.
    collectives: Collectives of Collective {
        /// The step in which it was launched
        step: Option<i64>,
        /// When execution began, waiting for peers included; null if that was not seen
        start_ns: Option<RankTime>,
        /// Null if it was not seen to finish
        duration_ns: Option<Nanos>,
        /// The same on all members; a key of the process's `groups`
        group_name: Option<NameId>,
        /// Counts per group; for `send` and `recv`, per group, source and destination
        sequence: Option<i64>,
        /// `all_reduce`, `all_gather`, `reduce_scatter`, `all_to_all`, `broadcast`, `reduce`, `gather`, `scatter`, `barrier`, `send`, `recv` or `unknown`
        op: NameId,
        /// This rank's input, or its output for a receive
        bytes: Option<i64>,
        /// Global rank of the other side, or of the root
        peer: Option<i32>,
        /// When the host called it
        launch_ns: Option<RankTime>,
        /// Shared with the kernel that carried it, which may carry several
        correlation: Option<i64>,
        /// The thread that called it
        thread: Option<i64>,
        /// Unique within the process
        launch_id: Option<i64>,
        /// Element type, such as `bfloat16`
        dtype: Option<NameId>,
        /// Tag of a `send` or `recv`; messages pair up in order within a tag
        tag: Option<i64>,
        /// The device of its kernel; null if it ran on the host
        device: Option<i32>,
        /// The stream of its kernel
        stream: Option<i64>,
        /// NCCL's algorithm, such as `RING`
        algorithm: Option<NameId>,
        /// NCCL's protocol, such as `LL128`
        protocol: Option<NameId>,
        /// NCCL's communicator id in hexadecimal, the same on all members; in an import that names no group, this process's handle of the group
        communicator: Option<NameId>,
        /// The best witness: `nccl` (its plugin), `torch` (the launch), `kernel` (only the kernel), `launch` (only the launch, in a step that was not timed) or `inferred` (only idle time)
        source: Option<NameId>,
        /// In an import that names no group, this rank's place in the group
        group_rank: Option<i32>,
        /// In an import that names no group, the peer's place in the group
        peer_group_rank: Option<i32>,
        /// Further arguments, as a JSON object
        args: Option<NameId>,
    }

    /// A reading of a host thread's scheduler counters.
    thread_times: ThreadTimes of ThreadTime {
        /// The step in which it was read
        step: Option<i64>,
        /// When it was read
        start_ns: RankTime,
        /// Always null
        duration_ns: Option<Nanos>,
        /// The operating system's thread id
        thread: i64,
        /// Time on a CPU since the thread began
        cpu_ns: Nanos,
        /// Time ready to run with no CPU, since the thread began
        run_queue_ns: Option<Nanos>,
    }

    /// A host call that orders device work, or waits for it.
    syncs: Syncs of Synchronization {
        /// The step in which it was called
        step: Option<i64>,
        /// When the call began
        start_ns: RankTime,
        /// How long the call took
        duration_ns: Option<Nanos>,
        /// `event_record`, `stream_wait`, `event_sync`, `stream_sync` or `device_sync`
        kind: NameId,
        /// Shared with the API call
        correlation: Option<i64>,
        /// Index into the process's `devices`
        device: Option<i32>,
        /// The stream that records, waits or is waited for
        stream: Option<i64>,
        /// The stream on which the awaited event was recorded
        awaited_stream: Option<i64>,
        /// The `correlation` of that event's record; work launched on that stream before it is what is awaited
        awaited_correlation: Option<i64>,
    }

    /// A reading of a device's state.
    device_samples: DeviceSamples of DeviceSample {
        /// The step in which it was read
        step: Option<i64>,
        /// When it was read
        start_ns: RankTime,
        /// Always null
        duration_ns: Option<Nanos>,
        /// Index into the process's `devices`
        device: i32,
        /// Multiprocessor clock
        sm_clock_mhz: Option<i32>,
        /// Memory clock
        memory_clock_mhz: Option<i32>,
        /// NVML's bit mask of the reasons for a lowered clock
        throttle_reasons: Option<i64>,
        /// Temperature of the die
        temperature_celsius: Option<i32>,
        /// Power drawn by the board
        power_milliwatts: Option<i32>,
    }

    /// Memory that PyTorch's allocator gave out or took back.
    allocations: Allocations of Allocation {
        /// The step in which it happened
        step: Option<i64>,
        /// When it happened
        start_ns: RankTime,
        /// Always null
        duration_ns: Option<Nanos>,
        /// The operating system's thread id
        thread: Option<i64>,
        /// Index into the process's `devices`; null for host memory
        device: Option<i32>,
        /// Where the block lies
        address: Option<i64>,
        /// Its size, negative when it is freed
        bytes: i64,
        /// All memory in tensors on that device afterwards
        allocated_bytes: Option<i64>,
        /// All memory that the allocator holds there
        reserved_bytes: Option<i64>,
        /// In an import, the source's `Ev Idx`, or the event's place in a snapshot
        event_index: Option<i64>,
        /// Python's stack where it was given out, as in `stack_samples`
        stack: Option<NameId>,
    }

    /// Python's stack at one moment.
    stack_samples: StackSamples of StackSample {
        /// The step in which it was taken
        step: Option<i64>,
        /// When it was taken
        start_ns: RankTime,
        /// The time until the next sample, which this one stands for
        duration_ns: Option<Nanos>,
        /// Null for the thread that marks steps; else the process id of a loader's worker, which that thread was waiting for
        worker_pid: Option<i32>,
        /// A line for each frame, outermost first, such as `load (data.py:12)`
        stack: NameId,
        /// The stack of another thread of the process, if that one held the GIL
        gil_holder: Option<NameId>,
    }

    /// A block of memory that was in use at one moment.
    live_blocks: LiveBlocks of LiveBlock {
        /// The step in which it was seen
        step: Option<i64>,
        /// When it was seen
        start_ns: RankTime,
        /// Always null
        duration_ns: Option<Nanos>,
        /// Index into the process's `devices`; null for host memory
        device: Option<i32>,
        /// Where the block lies
        address: i64,
        /// Its size
        bytes: i64,
        /// `parameters`, `gradients` or `optimizer_state`, if that is known
        category: Option<NameId>,
        /// Path of the module whose parameter it belongs to
        module: Option<NameId>,
        /// In a snapshot, Python's stack where it was given out
        stack: Option<NameId>,
    }
}
