//! From CUPTI's bytes to activities.

use cupti_sys::records::{self, Execution, Memcpy, TextAddress};
use cupti_sys::*;
use marey_format::internal::{Kernel, NameId, RankTime, is_communication_kernel, words};
use marey_format::stored::UNNAMED_KERNELS;
use rustc_hash::FxHashMap;

use super::calls::FUNCTIONS;
use super::clock::CuptiClock;
use super::correlation::Correlations;
use super::naming::{copy_name, demangle};
use crate::assemble::{Assembler, Output};
use crate::base::paths::shorten_paths_in;
use crate::events::device::{Activity, ApiCall, CallRole, DeviceRecord, HostRange, KernelClass, SyncRecord};

const MAX_NAMES: usize = 100_000;
const MAX_OPEN_RANGES: usize = 65_536;

#[derive(Default)]
pub(super) struct Decoder {
    /// A bit for each device that has run work.
    pub used_devices: u64,
    /// How many calls, kernels, copies and memsets it has decoded.
    pub records: u64,
    /// By kind of record and callback id. `None` for a function that is not kept.
    functions: FxHashMap<(u32, u32), Option<(NameId, CallRole)>>,
    /// By the mangled name itself: its address can be reused once a module is unloaded.
    kernel_names: FxHashMap<Box<[u8]>, KernelName>,
    /// By address, within one buffer.
    recent_names: FxHashMap<u64, KernelName>,
    /// The texts of grid and block sizes.
    extents: FxHashMap<[i32; 3], NameId>,
    /// The ends of NVTX ranges that wait for their other ends, by the range's id.
    open_ranges: FxHashMap<u32, RangeEnd>,
    correlations: Correlations,
}

pub(super) struct RawBuffer<'a> {
    pub bytes: &'a [u8],
    /// Where each record begins.
    pub starts: &'a [u32],
    pub clock: CuptiClock,
}

/// Shows the C string at an address to a function.
pub(super) type Strings<'a> = dyn FnMut(u64, &mut dyn FnMut(&[u8])) + 'a;

#[derive(Clone, Copy)]
struct KernelName {
    name: NameId,
    class: KernelClass,
}

impl KernelName {
    const UNKNOWN: Self = Self { name: words::UNKNOWN, class: KernelClass::Local };
}

struct RangeEnd {
    time: RankTime,
    /// Only the start of a range has a name and a thread.
    name_and_thread: Option<(NameId, i64)>,
}

impl Decoder {
    pub(super) fn restart_correlations(&mut self) {
        self.correlations.restart();
    }

    pub(super) fn decode(&mut self, buffer: &RawBuffer, assembler: &mut Assembler, strings: &mut Strings) {
        self.recent_names.clear();
        let ends = buffer.starts.iter().skip(1).map(|&end| end as usize).chain([buffer.bytes.len()]);
        for (&start, end) in buffer.starts.iter().zip(ends) {
            let bytes = buffer.bytes.get(start as usize..end).unwrap_or_default();
            if let Some(activity) = self.record(bytes, &buffer.clock, &mut assembler.output, strings) {
                self.records += u64::from(matches!(activity, Activity::Api(_) | Activity::Device(_)));
                assembler.device(activity);
            }
        }
    }

    /// `None` for a kind or a call that is not kept.
    #[inline]
    fn record(
        &mut self,
        bytes: &[u8],
        clock: &CuptiClock,
        output: &mut Output,
        strings: &mut Strings,
    ) -> Option<Activity> {
        Some(match records::Header::read(bytes)?.kind {
            CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL => Activity::Device(self.kernel(bytes, clock, output, strings)?),
            kind @ (CUPTI_ACTIVITY_KIND_RUNTIME | CUPTI_ACTIVITY_KIND_DRIVER) => {
                Activity::Api(self.call(kind, bytes, clock, output)?)
            }
            CUPTI_ACTIVITY_KIND_MEMCPY => {
                Activity::Device(self.copy(Execution::of_copy(bytes)?, Memcpy::of_copy(bytes)?, clock, output))
            }
            CUPTI_ACTIVITY_KIND_MEMCPY2 => Activity::Device(self.copy(
                Execution::of_peer_copy(bytes)?,
                Memcpy::of_peer_copy(bytes)?,
                clock,
                output,
            )),
            CUPTI_ACTIVITY_KIND_MEMSET => Activity::Device(self.memset(bytes, clock, output)?),
            CUPTI_ACTIVITY_KIND_SYNCHRONIZATION => Activity::Sync(self.wait(bytes, clock)?),
            CUPTI_ACTIVITY_KIND_CUDA_EVENT => Activity::Sync(self.event(bytes)?),
            CUPTI_ACTIVITY_KIND_MARKER => Activity::Range(self.marker(bytes, clock, output, strings)?),
            CUPTI_ACTIVITY_KIND_OVERHEAD => Activity::Range(overhead(bytes, clock, output)?),
            _ => return None,
        })
    }

    /// A record with what kernels, copies and memsets share.
    #[inline(always)]
    fn execution(&mut self, raw: Execution, clock: &CuptiClock, output: &mut Output) -> DeviceRecord {
        let start = clock.convert(raw.start);
        if start.is_none() && raw.start != 0 {
            output.lose("gpu_records_lack_times_because_another_tool_changed_the_clock", 1);
        }
        let duration = match (start, clock.convert(raw.end)) {
            (Some(start), Some(end)) if start <= end => Some(end - start),
            _ => None,
        };
        self.used_devices |= 1 << (raw.device % 64);
        let row = Kernel {
            start_ns: start,
            duration_ns: duration,
            device: Some(raw.device as i32),
            stream: Some(raw.stream.into()),
            correlation: Some(self.correlations.widen(raw.correlation, start)),
            graph_node: (raw.graph_node != 0).then_some(raw.graph_node as i64),
            ..Kernel::default()
        };
        DeviceRecord { row, context: raw.context, class: KernelClass::Local }
    }

    #[inline]
    fn kernel(
        &mut self,
        bytes: &[u8],
        clock: &CuptiClock,
        output: &mut Output,
        strings: &mut Strings,
    ) -> Option<DeviceRecord> {
        let raw = records::Kernel::read(bytes)?;
        let mut record = self.execution(Execution::of_kernel(bytes)?, clock, output);
        record.row.kind = words::KERNEL;
        record.row.grid = self.extent([raw.grid_x, raw.grid_y, raw.grid_z], output);
        record.row.block = self.extent([raw.block_x, raw.block_y, raw.block_z], output);
        record.row.registers = Some(raw.registers.into());
        record.row.shared_bytes = raw.static_shared_bytes.checked_add(raw.dynamic_shared_bytes);
        let KernelName { name, class } = self.name_at(raw.name, output, strings);
        record.row.name = name;
        record.class = class;
        Some(record)
    }

    #[inline]
    fn name_at(&mut self, TextAddress(address): TextAddress, output: &mut Output, strings: &mut Strings) -> KernelName {
        if let Some(&known) = self.recent_names.get(&address) {
            return known;
        }
        let mut name = KernelName::UNKNOWN;
        if address != 0 {
            strings(address, &mut |mangled| name = self.demangled_name(mangled, output));
        }
        self.recent_names.insert(address, name);
        name
    }

    fn demangled_name(&mut self, mangled: &[u8], output: &mut Output) -> KernelName {
        if let Some(&known) = self.kernel_names.get(mangled) {
            return known;
        }
        if self.kernel_names.len() >= MAX_NAMES {
            output.lose(UNNAMED_KERNELS, 1);
            return KernelName::UNKNOWN;
        }
        let text = demangle(mangled).unwrap_or_else(|| String::from_utf8_lossy(mangled).into_owned());
        let class = if text.starts_with("nccl") || text.starts_with("void nccl") {
            KernelClass::Nccl
        } else if is_communication_kernel(&text) {
            KernelClass::Communication
        } else {
            KernelClass::Local
        };
        let name = KernelName { name: output.tables.names.intern(&text), class };
        self.kernel_names.insert(mangled.into(), name);
        name
    }

    /// `None` once there are too many different ones.
    #[inline]
    fn extent(&mut self, extent @ [x, y, z]: [i32; 3], output: &mut Output) -> Option<NameId> {
        if let Some(&known) = self.extents.get(&extent) {
            return Some(known);
        }
        if self.extents.len() >= MAX_NAMES {
            return None;
        }
        let text = output.tables.names.intern(&format!("[{x},{y},{z}]"));
        self.extents.insert(extent, text);
        Some(text)
    }

    fn copy(&mut self, execution: Execution, raw: Memcpy, clock: &CuptiClock, output: &mut Output) -> DeviceRecord {
        let mut record = self.execution(execution, clock, output);
        let name = copy_name(raw.direction, [raw.source_memory, raw.destination_memory]);
        record.row.kind = words::MEMCPY;
        record.row.name = output.tables.names.intern(&name);
        record.row.bytes = Some(raw.bytes as i64);
        record
    }

    fn memset(&mut self, bytes: &[u8], clock: &CuptiClock, output: &mut Output) -> Option<DeviceRecord> {
        let mut record = self.execution(Execution::of_memset(bytes)?, clock, output);
        record.row.kind = words::MEMSET;
        record.row.name = output.tables.names.intern("Memset");
        record.row.bytes = Some(records::Memset::read(bytes)?.bytes as i64);
        Some(record)
    }

    #[inline]
    fn call(&mut self, kind: u32, bytes: &[u8], clock: &CuptiClock, output: &mut Output) -> Option<ApiCall> {
        let raw = records::Call::read(bytes)?;
        let known = self.functions.entry((kind, raw.function)).or_insert_with(|| {
            let function =
                FUNCTIONS.iter().find(|function| function.kind == kind && function.ids.contains(&raw.function))?;
            Some((output.tables.names.intern(function.name), function.role))
        });
        let (name, role) = (*known)?;
        let start = clock.convert(raw.start)?;
        Some(ApiCall {
            correlation: self.correlations.widen(raw.correlation, Some(start)),
            role,
            name,
            thread: raw.thread.into(),
            start,
            end: clock.convert(raw.end)?.max(start),
        })
    }

    fn wait(&mut self, bytes: &[u8], clock: &CuptiClock) -> Option<SyncRecord> {
        let raw = records::Synchronization::read(bytes)?;
        let kind = match raw.kind {
            CUPTI_ACTIVITY_SYNCHRONIZATION_TYPE_EVENT_SYNCHRONIZE => words::EVENT_SYNC,
            CUPTI_ACTIVITY_SYNCHRONIZATION_TYPE_STREAM_WAIT_EVENT => words::STREAM_WAIT,
            CUPTI_ACTIVITY_SYNCHRONIZATION_TYPE_STREAM_SYNCHRONIZE => words::STREAM_SYNC,
            CUPTI_ACTIVITY_SYNCHRONIZATION_TYPE_CONTEXT_SYNCHRONIZE => words::DEVICE_SYNC,
            _ => return None,
        };
        let has_stream = matches!(kind, words::STREAM_WAIT | words::STREAM_SYNC);
        let has_event = matches!(kind, words::STREAM_WAIT | words::EVENT_SYNC);
        let start = clock.convert(raw.start)?;
        let end = clock.convert(raw.end)?;
        Some(SyncRecord {
            kind,
            correlation: self.correlations.widen(raw.correlation, Some(start)),
            context: raw.context,
            stream: has_stream.then_some(raw.stream.into()),
            event: has_event.then_some(raw.event),
            event_use: if has_event { raw.event_use } else { None },
            time: Some((start, end)),
        })
    }

    fn event(&mut self, bytes: &[u8]) -> Option<SyncRecord> {
        let raw = records::CudaEvent::read(bytes)?;
        Some(SyncRecord {
            kind: words::EVENT_RECORD,
            correlation: self.correlations.widen(raw.correlation, None),
            context: raw.context,
            stream: Some(raw.stream.into()),
            event: Some(raw.event),
            event_use: raw.event_use,
            time: None,
        })
    }

    /// `None` until both ends of a range have come, which they do in either order.
    fn marker(
        &mut self,
        bytes: &[u8],
        clock: &CuptiClock,
        output: &mut Output,
        strings: &mut Strings,
    ) -> Option<HostRange> {
        let raw = records::Marker::read(bytes)?;
        let time = clock.convert(raw.time)?;
        let name_and_thread = if raw.flags & CUPTI_ACTIVITY_FLAG_MARKER_START != 0 {
            Some((range_name(raw.name, output, strings), raw.thread.into()))
        } else if raw.flags & CUPTI_ACTIVITY_FLAG_MARKER_END != 0 {
            None
        } else {
            return None;
        };
        let Some(other) = self.open_ranges.remove(&raw.id) else {
            if self.open_ranges.len() >= MAX_OPEN_RANGES {
                self.open_ranges.clear();
            }
            self.open_ranges.insert(raw.id, RangeEnd { time, name_and_thread });
            return None;
        };
        let (name, thread) = name_and_thread.or(other.name_and_thread)?;
        Some(HostRange {
            kind: words::ANNOTATION,
            name,
            thread: Some(thread),
            start: time.min(other.time),
            end: time.max(other.time),
        })
    }
}

fn range_name(TextAddress(address): TextAddress, output: &mut Output, strings: &mut Strings) -> NameId {
    let mut name = words::UNKNOWN;
    if address != 0 && output.tables.names.count() < 4 * MAX_NAMES {
        strings(address, &mut |text| {
            name = output.tables.names.intern(&shorten_paths_in(&String::from_utf8_lossy(text)));
        });
    }
    name
}

fn overhead(bytes: &[u8], clock: &CuptiClock, output: &mut Output) -> Option<HostRange> {
    let raw = records::Overhead::read(bytes)?;
    let name = match raw.kind {
        CUPTI_ACTIVITY_OVERHEAD_DRIVER_COMPILER => "driver compiler",
        CUPTI_ACTIVITY_OVERHEAD_CUPTI_BUFFER_FLUSH => "CUPTI buffer flush",
        CUPTI_ACTIVITY_OVERHEAD_CUPTI_INSTRUMENTATION => "CUPTI instrumentation",
        CUPTI_ACTIVITY_OVERHEAD_CUPTI_RESOURCE => "CUPTI resource",
        CUPTI_ACTIVITY_OVERHEAD_RUNTIME_TRIGGERED_MODULE_LOADING => "module loading",
        CUPTI_ACTIVITY_OVERHEAD_LAZY_FUNCTION_LOADING => "lazy function loading",
        CUPTI_ACTIVITY_OVERHEAD_COMMAND_BUFFER_FULL => "command buffer full",
        CUPTI_ACTIVITY_OVERHEAD_ACTIVITY_BUFFER_REQUEST => "CUPTI buffer request",
        _ => "other overhead",
    };
    let is_on_thread = raw.object_kind == CUPTI_ACTIVITY_OBJECT_THREAD;
    Some(HostRange {
        kind: words::OVERHEAD,
        name: output.tables.names.intern(name),
        thread: is_on_thread.then_some(raw.thread.into()),
        start: clock.convert(raw.start)?,
        end: clock.convert(raw.end)?,
    })
}
