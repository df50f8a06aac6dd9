//! The JSON of AMD's rocprofv3: kernels, copies, HIP's calls and ROCTx ranges.

mod records;

use std::io::{BufReader, Read};
use std::path::Path;

use marey_format::internal::{Device, Kernel, NameId, Nanos, RankTime, Span, words};
use rustc_hash::FxHashMap;

use super::communication::{carried_by, may_launch};
use super::torch_labels::{Meaning, meaning};
use crate::base::error::Error;
use crate::stage::{Call, CaptureId, Role, Stage, UNTIMED};
use records::{Agent, Document, Handle, Process, Record, Size, Symbol};

const GPU_AGENT: u32 = 2;
/// Copies run on engines of their own, and get a stream apart from every queue's.
const COPY_STREAM: i64 = -1;

pub(crate) fn recognises(head: &[u8]) -> bool {
    let first_key = head.trim_ascii_start().strip_prefix(b"{").map(<[u8]>::trim_ascii_start);
    first_key.is_some_and(|rest| rest.starts_with(b"\"rocprofiler-sdk-tool\""))
}

pub(crate) fn read(path: &Path, source: impl Read, stage: &mut Stage) -> Result<(), Error> {
    let document: Document = serde_json::from_reader(BufReader::new(source)).map_err(|error| Error::NotATrace {
        path: path.to_owned(),
        reason: format!("it is rocprofv3's JSON, but damaged or cut short ({error})"),
    })?;
    for process in &document.processes {
        let gpus = process.agents.iter().filter(|agent| agent.kind == GPU_AGENT).collect();
        Reader { capture: stage.add_capture(), stage, process, gpus }.read();
    }
    stage.captures.retain(|capture| capture.rows > 0 || document.processes.len() > 1);
    stage.check()
}

struct Reader<'a> {
    stage: &'a mut Stage,
    capture: CaptureId,
    process: &'a Process,
    /// In the order of their indices.
    gpus: Vec<&'a Agent>,
}

impl<'a> Reader<'a> {
    fn read(mut self) {
        let Process { metadata, strings, kernel_symbols, buffer_records: records, .. } = self.process;
        let capture = self.stage.capture(self.capture);
        capture.base = Some(Nanos(0));
        capture.pid = metadata.pid;
        capture.process.host = metadata.node.hostname.clone();
        let describe = |(index, gpu): (i32, &&Agent)| Device {
            index,
            name: gpu.product_name.clone(),
            multiprocessors: gpu.cu_count,
            ..Device::default()
        };
        capture.process.devices = (0..).zip(&self.gpus).map(describe).collect();

        let symbols: FxHashMap<_, _> = kernel_symbols.iter().map(|symbol| (symbol.kernel_id, symbol)).collect();
        for record in &records.kernel_dispatch {
            self.add_kernel(record, &symbols);
        }
        for record in &records.memory_copy {
            self.add_copy(record);
        }
        for record in &records.hip_api {
            let name = self.operation(record);
            self.add_span(record, words::API, name);
        }
        let markers: FxHashMap<_, _> = strings.marker_api.iter().map(|marker| (marker.key, &*marker.value)).collect();
        for record in &records.marker_api {
            let name = markers.get(&record.correlation_id.internal).copied().unwrap_or_else(|| self.operation(record));
            self.add_span(record, words::ANNOTATION, name);
        }
    }

    fn operation(&self, record: &Record) -> &'a str {
        let kind = self.process.strings.buffer_records.get(record.kind);
        let name = kind.and_then(|kind| kind.operations.get(usize::try_from(record.operation).ok()?));
        name.map_or("unnamed call", String::as_str)
    }

    fn device(&self, agent: Handle) -> Option<i32> {
        self.gpus.iter().position(|gpu| gpu.id == agent).map(|index| index as i32)
    }

    /// A record without possible times is counted.
    fn times(&mut self, record: &Record) -> Option<(RankTime, Nanos)> {
        let times = || {
            let (start, end) = (record.start_timestamp?, record.end_timestamp?);
            Some((RankTime(start.try_into().ok()?), Nanos(end.checked_sub(start)?.try_into().ok()?)))
        };
        self.stage.capture(self.capture).count(UNTIMED, times().is_none().into());
        times()
    }

    fn device_work(&mut self, record: &Record, kind: NameId, name: &str) -> Option<Kernel> {
        let (start, duration) = self.times(record)?;
        Some(Kernel {
            start_ns: Some(start),
            duration_ns: Some(duration),
            kind,
            name: self.stage.texts.intern(name),
            correlation: Some(record.correlation_id.internal.cast_signed()),
            ..Kernel::default()
        })
    }

    fn add_kernel(&mut self, record: &Record, symbols: &FxHashMap<u64, &Symbol>) {
        let Some(dispatch) = &record.dispatch_info else { return };
        let symbol = symbols.get(&dispatch.kernel_id);
        let mut names = symbol.into_iter().flat_map(|symbol| [&symbol.formatted_kernel_name, &symbol.kernel_name]);
        let name = names.find(|name| !name.is_empty()).map_or("unnamed kernel", String::as_str);
        let Some(row) = self.device_work(record, words::KERNEL, name) else { return };
        let (threads, block) = (&dispatch.grid_size, &dispatch.workgroup_size);
        let blocks = |size: fn(&Size) -> u64| size(threads).div_ceil(size(block).max(1));
        let grid = format!("[{},{},{}]", blocks(|size| size.x), blocks(|size| size.y), blocks(|size| size.z));
        let row = Kernel {
            device: self.device(dispatch.agent_id),
            // Streams are known only if HIP's calls were traced, and a queue is what orders the work.
            stream: Some(dispatch.queue_id.handle.cast_signed()),
            grid: Some(self.stage.texts.intern(&grid)),
            block: Some(self.stage.texts.intern(&format!("[{},{},{}]", block.x, block.y, block.z))),
            registers: symbol.and_then(|symbol| symbol.arch_vgpr_count),
            shared_bytes: dispatch.group_segment_size,
            ..row
        };
        let call = carried_by(name).map(Call::new).map(|mut call| {
            call.row.source = Some(words::KERNEL);
            call
        });
        self.stage.kernel(self.capture, row, call);
    }

    fn add_copy(&mut self, record: &Record) {
        let (from, to) = (self.device(record.src_agent_id), self.device(record.dst_agent_id));
        let [source, target] = [from, to].map(|device| if device.is_some() { 'D' } else { 'H' });
        let Some(row) = self.device_work(record, words::MEMCPY, &format!("Memcpy {source}to{target}")) else { return };
        let row = Kernel { device: to.or(from), stream: Some(COPY_STREAM), bytes: record.bytes, ..row };
        self.stage.kernel(self.capture, row, None);
    }

    fn add_span(&mut self, record: &Record, kind: NameId, name: &str) {
        let Some((start_ns, duration)) = self.times(record) else { return };
        let is_call = kind == words::API;
        let row = Span {
            start_ns,
            duration_ns: Some(duration),
            thread: record.thread_id,
            kind,
            name: self.stage.texts.intern(name),
            correlation: is_call.then_some(record.correlation_id.internal.cast_signed()),
            ..Span::default()
        };
        if let Meaning::Repeats(repeat) = meaning(name, &mut self.stage.texts) {
            self.stage.capture(self.capture).add_repeat(repeat, &row);
        }
        self.stage.span(self.capture, row, if is_call && may_launch(name) { Role::Launch } else { Role::Plain });
    }
}
