//! From CUPTI's bytes to activities. Fields are read by offset out of each record's own bytes, so one that an older
//! CUPTI lacks is absent rather than garbage.

use std::mem::offset_of;

use cupti_sys::*;
use marey_format::internal::{Kernel, NameId, RankTime, is_communication_kernel, words};
use marey_format::stored::UNNAMED_KERNELS;
use rustc_hash::FxHashMap;

use super::calls::FUNCTIONS;
use super::correlation::Correlations;
use super::naming::{copy_name, demangle};
use super::{Activity, ApiCall, CuptiClock, DeviceRecord, Role, SyncRecord, WorkClass};
use crate::assemble::{Assembler, Output};
use crate::paths::shorten_paths_in;

const MAX_NAMES: usize = 100_000;
const MAX_OPEN_RANGES: usize = 65_536;

pub(crate) struct RawBuffer<'a> {
    pub bytes: &'a [u8],
    /// Where each record begins.
    pub starts: &'a [u32],
    pub clock: CuptiClock,
}

/// Shows the C string at an address to a function.
pub(crate) type Strings<'a> = dyn FnMut(u64, &mut dyn FnMut(&[u8])) + 'a;

#[derive(Default)]
pub(crate) struct Decoder {
    pub used_devices: u64,
    pub records: u64,
    functions: FxHashMap<(u32, u32), Option<(NameId, Role)>>,
    /// By the mangled name itself: its address can be reused once a module is unloaded.
    kernel_names: FxHashMap<Box<[u8]>, (NameId, WorkClass)>,
    /// By address, within one buffer.
    recent_names: FxHashMap<u64, (NameId, WorkClass)>,
    extents: FxHashMap<[i32; 3], NameId>,
    /// The ends of NVTX ranges that wait for their other ends. Only a start has a name.
    open_ranges: FxHashMap<u32, (RankTime, Option<(NameId, i64)>)>,
    correlations: Correlations,
}

#[derive(Clone, Copy)]
struct Fields<'a>(&'a [u8]);

impl Fields<'_> {
    #[inline]
    fn bytes<const N: usize>(self, offset: usize) -> Option<[u8; N]> {
        self.0.get(offset..)?.first_chunk().copied()
    }
}

/// Reads a field as the given integer type, which the compiler checks against the struct's.
macro_rules! field {
    ($fields:expr, $record:ty, $name:ident: $type:ty) => {{
        const _: fn(&$record) -> $type = |record| record.$name;
        $fields.bytes(offset_of!($record, $name)).map(<$type>::from_ne_bytes)
    }};
}

/// The fields that kernels, copies and memsets share, each at its own offsets.
macro_rules! device_work {
    ($decoder:expr, $fields:expr, $record:ty, $clock:expr, $output:expr) => {{
        let times = [field!($fields, $record, start: u64)?, field!($fields, $record, end: u64)?];
        let [start, end] = times.map(|time| $clock.convert(time));
        if start.is_none() && times[0] != 0 {
            $output.lose("gpu_records_lack_times_because_another_tool_changed_the_clock", 1);
        }
        let device = field!($fields, $record, deviceId: u32)?;
        $decoder.used_devices |= 1 << (device % 64);
        let row = Kernel {
            start_ns: start,
            duration_ns: start.zip(end).filter(|(start, end)| start <= end).map(|(start, end)| end - start),
            device: Some(device as i32),
            stream: Some(field!($fields, $record, streamId: u32)?.into()),
            correlation: Some($decoder.correlations.widen(field!($fields, $record, correlationId: u32)?, start)),
            graph_node: Some(field!($fields, $record, graphNodeId: u64)? as i64).filter(|&node| node != 0),
            ..Kernel::default()
        };
        DeviceRecord { row, context: field!($fields, $record, contextId: u32)?, class: WorkClass::Local }
    }};
}

macro_rules! copy {
    ($decoder:expr, $fields:expr, $record:ty, $clock:expr, $output:expr) => {{
        let mut work = device_work!($decoder, $fields, $record, $clock, $output);
        let memory = [field!($fields, $record, srcKind: u8)?, field!($fields, $record, dstKind: u8)?];
        work.row.name = $output.tables.names.intern(&copy_name(field!($fields, $record, copyKind: u8)?, memory));
        work.row.kind = words::MEMCPY;
        work.row.bytes = Some(field!($fields, $record, bytes: u64)? as i64);
        Activity::Device(work)
    }};
}

impl Decoder {
    pub(crate) fn decode(&mut self, buffer: &RawBuffer, assembler: &mut Assembler, strings: &mut Strings) {
        self.recent_names.clear();
        let ends = buffer.starts.iter().skip(1).map(|&end| end as usize).chain([buffer.bytes.len()]);
        for (&start, end) in buffer.starts.iter().zip(ends) {
            let fields = Fields(buffer.bytes.get(start as usize..end).unwrap_or_default());
            if let Some(activity) = self.record(fields, &buffer.clock, &mut assembler.output, strings) {
                self.records += u64::from(matches!(activity, Activity::Api(_) | Activity::Device(_)));
                assembler.device(activity);
            }
        }
    }

    /// `None` for a kind or a call that is not kept.
    #[inline]
    fn record(
        &mut self,
        fields: Fields,
        clock: &CuptiClock,
        output: &mut Output,
        strings: &mut Strings,
    ) -> Option<Activity> {
        Some(match field!(fields, CUpti_ActivityAPI, kind: u32)? {
            CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL => Activity::Device(self.kernel(fields, clock, output, strings)?),
            kind @ (CUPTI_ACTIVITY_KIND_RUNTIME | CUPTI_ACTIVITY_KIND_DRIVER) => {
                Activity::Api(self.call(kind, fields, clock, output)?)
            }
            CUPTI_ACTIVITY_KIND_MEMCPY => copy!(self, fields, CUpti_ActivityMemcpy7, clock, output),
            CUPTI_ACTIVITY_KIND_MEMCPY2 => copy!(self, fields, CUpti_ActivityMemcpyPtoP5, clock, output),
            CUPTI_ACTIVITY_KIND_MEMSET => {
                let mut work = device_work!(self, fields, CUpti_ActivityMemset5, clock, output);
                (work.row.kind, work.row.name) = (words::MEMSET, output.tables.names.intern("Memset"));
                work.row.bytes = Some(field!(fields, CUpti_ActivityMemset5, bytes: u64)? as i64);
                Activity::Device(work)
            }
            CUPTI_ACTIVITY_KIND_SYNCHRONIZATION => Activity::Sync(self.wait(fields, clock)?),
            CUPTI_ACTIVITY_KIND_CUDA_EVENT => Activity::Sync(self.event(fields)?),
            CUPTI_ACTIVITY_KIND_MARKER => self.marker(fields, clock, output, strings)?,
            CUPTI_ACTIVITY_KIND_OVERHEAD => overhead(fields, clock, output)?,
            _ => return None,
        })
    }

    #[inline]
    fn kernel(
        &mut self,
        fields: Fields,
        clock: &CuptiClock,
        output: &mut Output,
        strings: &mut Strings,
    ) -> Option<DeviceRecord> {
        type Record = CUpti_ActivityKernel13;
        let mut work = device_work!(self, fields, Record, clock, output);
        let row = &mut work.row;
        let grid = [
            field!(fields, Record, gridX: i32)?,
            field!(fields, Record, gridY: i32)?,
            field!(fields, Record, gridZ: i32)?,
        ];
        let block = [
            field!(fields, Record, blockX: i32)?,
            field!(fields, Record, blockY: i32)?,
            field!(fields, Record, blockZ: i32)?,
        ];
        (row.kind, row.grid, row.block) = (words::KERNEL, self.extent(grid, output), self.extent(block, output));
        row.registers = Some(field!(fields, Record, registersPerThread: u16)?.into());
        row.shared_bytes = field!(fields, Record, staticSharedMemory: i32)?
            .checked_add(field!(fields, Record, dynamicSharedMemory: i32)?);
        let address = u64::from_ne_bytes(fields.bytes(offset_of!(Record, name))?);
        (row.name, work.class) = match self.recent_names.get(&address) {
            Some(&known) => known,
            None => {
                let mut name = (words::UNKNOWN, WorkClass::Local);
                if address != 0 {
                    strings(address, &mut |mangled| name = self.kernel_name(mangled, output));
                }
                *self.recent_names.entry(address).or_insert(name)
            }
        };
        Some(work)
    }

    fn kernel_name(&mut self, mangled: &[u8], output: &mut Output) -> (NameId, WorkClass) {
        if let Some(&known) = self.kernel_names.get(mangled) {
            return known;
        }
        if self.kernel_names.len() >= MAX_NAMES {
            output.lose(UNNAMED_KERNELS, 1);
            return (words::UNKNOWN, WorkClass::Local);
        }
        let name = demangle(mangled).unwrap_or_else(|| String::from_utf8_lossy(mangled).into_owned());
        let class = if name.starts_with("nccl") || name.starts_with("void nccl") {
            WorkClass::Nccl
        } else if is_communication_kernel(&name) {
            WorkClass::Communication
        } else {
            WorkClass::Local
        };
        *self.kernel_names.entry(mangled.into()).or_insert((output.tables.names.intern(&name), class))
    }

    #[inline]
    fn extent(&mut self, extent @ [x, y, z]: [i32; 3], output: &mut Output) -> Option<NameId> {
        self.extents.get(&extent).copied().or_else(|| {
            let name =
                (self.extents.len() < MAX_NAMES).then(|| output.tables.names.intern(&format!("[{x},{y},{z}]")))?;
            Some(*self.extents.entry(extent).or_insert(name))
        })
    }

    #[inline]
    fn call(&mut self, kind: u32, fields: Fields, clock: &CuptiClock, output: &mut Output) -> Option<ApiCall> {
        type Record = CUpti_ActivityAPI;
        let id = field!(fields, Record, cbid: u32)?;
        let (name, role) = (*self.functions.entry((kind, id)).or_insert_with(|| {
            let function = FUNCTIONS.iter().find(|function| function.kind == kind && function.ids.contains(&id))?;
            Some((output.tables.names.intern(function.name), function.role))
        }))?;
        let start = clock.convert(field!(fields, Record, start: u64)?)?;
        Some(ApiCall {
            correlation: self.correlations.widen(field!(fields, Record, correlationId: u32)?, Some(start)),
            role,
            name,
            thread: field!(fields, Record, threadId: u32)?.into(),
            start,
            end: clock.convert(field!(fields, Record, end: u64)?)?.max(start),
        })
    }

    fn wait(&mut self, fields: Fields, clock: &CuptiClock) -> Option<SyncRecord> {
        type Record = CUpti_ActivitySynchronization2;
        let (kind, has_stream, has_event) = match field!(fields, Record, type_: u32)? {
            CUPTI_ACTIVITY_SYNCHRONIZATION_TYPE_EVENT_SYNCHRONIZE => (words::EVENT_SYNC, false, true),
            CUPTI_ACTIVITY_SYNCHRONIZATION_TYPE_STREAM_WAIT_EVENT => (words::STREAM_WAIT, true, true),
            CUPTI_ACTIVITY_SYNCHRONIZATION_TYPE_STREAM_SYNCHRONIZE => (words::STREAM_SYNC, true, false),
            CUPTI_ACTIVITY_SYNCHRONIZATION_TYPE_CONTEXT_SYNCHRONIZE => (words::DEVICE_SYNC, false, false),
            _ => return None,
        };
        let start = clock.convert(field!(fields, Record, start: u64)?)?;
        let end = clock.convert(field!(fields, Record, end: u64)?)?;
        Some(SyncRecord {
            kind,
            correlation: self.correlations.widen(field!(fields, Record, correlationId: u32)?, Some(start)),
            context: field!(fields, Record, contextId: u32)?,
            stream: field!(fields, Record, streamId: u32).filter(|_| has_stream).map(i64::from),
            event: field!(fields, Record, cudaEventId: u32).filter(|_| has_event),
            event_use: field!(fields, Record, cudaEventSyncId: u64).filter(|_| has_event),
            time: Some((start, end)),
        })
    }

    fn event(&mut self, fields: Fields) -> Option<SyncRecord> {
        type Record = CUpti_ActivityCudaEvent3;
        Some(SyncRecord {
            kind: words::EVENT_RECORD,
            correlation: self.correlations.widen(field!(fields, Record, correlationId: u32)?, None),
            context: field!(fields, Record, contextId: u32)?,
            stream: field!(fields, Record, streamId: u32).map(i64::from),
            event: field!(fields, Record, eventId: u32),
            event_use: field!(fields, Record, cudaEventSyncId: u64),
            time: None,
        })
    }

    fn marker(
        &mut self,
        fields: Fields,
        clock: &CuptiClock,
        output: &mut Output,
        strings: &mut Strings,
    ) -> Option<Activity> {
        type Record = CUpti_ActivityMarker2;
        let (flags, id) = (field!(fields, Record, flags: u32)?, field!(fields, Record, id: u32)?);
        let time = clock.convert(field!(fields, Record, timestamp: u64)?)?;
        let mut opening = None;
        if flags & CUPTI_ACTIVITY_FLAG_MARKER_START != 0 {
            let mut name = words::UNKNOWN;
            let address = u64::from_ne_bytes(fields.bytes(offset_of!(Record, name))?);
            if address != 0 && output.tables.names.count() < 4 * MAX_NAMES {
                strings(address, &mut |text| {
                    name = output.tables.names.intern(&shorten_paths_in(&String::from_utf8_lossy(text)));
                });
            }
            opening = Some((name, u32::from_ne_bytes(fields.bytes(offset_of!(Record, objectId.pt.threadId))?).into()));
        } else if flags & CUPTI_ACTIVITY_FLAG_MARKER_END == 0 {
            return None;
        }
        let Some((other_time, other_opening)) = self.open_ranges.remove(&id) else {
            if self.open_ranges.len() >= MAX_OPEN_RANGES {
                self.open_ranges.clear();
            }
            self.open_ranges.insert(id, (time, opening));
            return None;
        };
        let ((name, thread), start, end) = (opening.or(other_opening)?, time.min(other_time), time.max(other_time));
        Some(Activity::Range { kind: words::ANNOTATION, name, thread: Some(thread), start, end })
    }
}

fn overhead(fields: Fields, clock: &CuptiClock, output: &mut Output) -> Option<Activity> {
    type Record = CUpti_ActivityOverhead3;
    let name = match field!(fields, Record, overheadKind: u32)? {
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
    let is_on_thread = field!(fields, Record, objectKind: u32)? == CUPTI_ACTIVITY_OBJECT_THREAD;
    let thread = u32::from_ne_bytes(fields.bytes(offset_of!(Record, objectId.pt.threadId))?);
    Some(Activity::Range {
        kind: words::OVERHEAD,
        name: output.tables.names.intern(name),
        thread: is_on_thread.then_some(thread.into()),
        start: clock.convert(field!(fields, Record, start: u64)?)?,
        end: clock.convert(field!(fields, Record, end: u64)?)?,
    })
}
