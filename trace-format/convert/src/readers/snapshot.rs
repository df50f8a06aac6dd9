//! PyTorch's memory snapshots: the blocks that were in use at one moment, and the allocator's history until then.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;

use marey_format::internal::{Allocation, FailedAllocation, LiveBlock, NameId, Nanos, RankTime};
use rustc_hash::FxHashMap;

use super::plain_data::{Fault, Id, Value, pickle};
use crate::base::error::Error;
use crate::stage::{CaptureId, Stage, UNREADABLE};

/// Of a deeper stack, the innermost frames are kept.
const MOST_FRAMES: usize = 48;
/// Old snapshots have no times, so theirs count on from this.
const FIRST_TIME: RankTime = RankTime(1_000);

pub(crate) fn recognises(head: &[u8]) -> bool {
    let has = |key: &str| memchr::memmem::find(head, key.as_bytes()).is_some();
    matches!(head, [0x80, 2..=5, ..]) && (has("segment_type") || has("device_traces"))
}

pub(crate) fn read(path: &Path, source: impl Read, stage: &mut Stage) -> Result<(), Error> {
    let skip = |fault: Fault| Error::NotATrace { path: path.to_owned(), reason: fault.to_string() };
    let document = pickle::parse(source).map_err(skip)?;
    let snapshot = document.root();
    // `torch.cuda.memory_snapshot()` gives only the list.
    let segments = if snapshot.is_list() { snapshot } else { snapshot.get("segments") };
    if !segments.is_list() {
        return Err(skip(Fault::Foreign("no list of segments, as a memory snapshot has")));
    }
    let capture = stage.add_capture();
    stage.capture(capture).base = Some(Nanos(0));
    if let Some(settings) = snapshot.get("allocator_settings").get("PYTORCH_CUDA_ALLOC_CONF").text() {
        stage.capture(capture).process.environment.insert("PYTORCH_CUDA_ALLOC_CONF".to_owned(), settings.to_owned());
    }

    let mut reader = Reader { stage, capture, stacks: FxHashMap::default(), latest: FIRST_TIME };
    let totals = totals_by_device(segments);
    for (device, history) in (0..).zip(snapshot.get("device_traces").items()) {
        reader.add_history(device, history, totals.get(&device).copied().unwrap_or_default());
    }
    for segment in segments.items() {
        reader.add_segment(segment);
    }
    // A row of no bytes keeps the totals, also where no history was recorded.
    let end = reader.latest + Nanos(1);
    for (device, totals) in totals {
        let row = Allocation { start_ns: end, device: Some(device), ..Allocation::default() };
        stage.allocation(capture, Allocation { reserved_bytes: Some(totals.reserved), ..row });
    }
    document.check_allowance().inspect_err(|_| stage.captures.clear()).map_err(skip)?;
    stage.check()
}

/// Of one device, in bytes.
#[derive(Clone, Copy, Default)]
struct Totals {
    allocated: i64,
    reserved: i64,
}

impl Totals {
    /// `sign` is -1 to undo the entry.
    fn apply(&mut self, entry: &Entry, sign: i64) {
        let (total, change) = match entry.action {
            "alloc" => (&mut self.allocated, entry.bytes),
            "free_completed" | "free" => (&mut self.allocated, -entry.bytes),
            "segment_alloc" | "segment_map" => (&mut self.reserved, entry.bytes),
            "segment_free" | "segment_unmap" => (&mut self.reserved, -entry.bytes),
            _ => return,
        };
        *total = total.saturating_add(sign * change);
    }
}

fn totals_by_device(segments: Value) -> BTreeMap<i32, Totals> {
    let mut by_device = BTreeMap::<i32, Totals>::new();
    for segment in segments.items() {
        let totals = by_device.entry(device_of(segment)).or_default();
        totals.reserved = totals.reserved.saturating_add(size(segment, "total_size").unwrap_or(0));
        totals.allocated =
            segment.get("blocks").items().filter_map(size_in_use).fold(totals.allocated, i64::saturating_add);
    }
    by_device
}

fn device_of(segment: Value) -> i32 {
    segment.get("device").integer().and_then(|device| device.try_into().ok()).unwrap_or(0)
}

fn size(of: Value, key: &str) -> Option<i64> {
    of.get(key).integer().filter(|&bytes| bytes >= 0)
}

/// The history has sizes as they were asked for, before the allocator rounded them, so a block's is too.
fn size_in_use(block: Value) -> Option<i64> {
    block.get("state").text().filter(|state| state.starts_with("active"))?;
    size(block, "requested_size").or_else(|| size(block, "size"))
}

struct Entry<'a> {
    raw: Value<'a>,
    action: &'a str,
    bytes: i64,
}

impl<'a> Entry<'a> {
    fn read(raw: Value<'a>) -> Option<Self> {
        Some(Self { raw, action: raw.get("action").text()?, bytes: size(raw, "size")? })
    }
}

struct Reader<'a> {
    stage: &'a mut Stage,
    capture: CaptureId,
    /// By their list of frames.
    stacks: FxHashMap<Id, Option<NameId>>,
    latest: RankTime,
}

impl Reader<'_> {
    /// The history may have lost its beginning, so the totals are worked back from those at its end.
    fn add_history(&mut self, device: i32, history: Value, at_end: Totals) {
        let mut totals = at_end;
        for entry in history.items().filter_map(Entry::read) {
            totals.apply(&entry, -1);
        }
        let mut time = FIRST_TIME;
        for (index, raw) in (0..).zip(history.items()) {
            let Some(entry) = Entry::read(raw) else {
                self.stage.capture(self.capture).count(UNREADABLE, 1);
                continue;
            };
            // Times must rise, since they alone say which events came before a failure.
            let recorded = raw.get("time_us").integer().and_then(|micros| micros.checked_mul(1000));
            time = RankTime(recorded.unwrap_or(0)).max(time + Nanos(1));
            totals.apply(&entry, 1);
            let row = Allocation {
                start_ns: time,
                device: Some(device),
                address: raw.get("addr").integer(),
                reserved_bytes: Some(totals.reserved),
                event_index: Some(index),
                ..Allocation::default()
            };
            match entry.action {
                "alloc" => {
                    let stack = self.stack(raw.get("frames"));
                    self.stage.allocation(self.capture, Allocation { bytes: entry.bytes, stack, ..row });
                }
                "free_completed" | "free" => {
                    self.stage.allocation(self.capture, Allocation { bytes: -entry.bytes, ..row });
                }
                "oom" => self.add_failure(&entry, &row, totals),
                _ => {}
            }
        }
        self.latest = self.latest.max(time);
    }

    fn add_failure(&mut self, entry: &Entry, row: &Allocation, totals: Totals) {
        self.stage.capture(self.capture).process.note_failure(FailedAllocation {
            time_ns: row.start_ns,
            device: row.device,
            requested_bytes: entry.bytes,
            allocated_bytes: Some(totals.allocated),
            reserved_bytes: Some(totals.reserved),
            free_bytes: size(entry.raw, "device_free"),
            capacity_bytes: None,
            stack: stack_in_words(entry.raw.get("frames")),
        });
    }

    fn add_segment(&mut self, segment: Value) {
        let mut next_address = segment.get("address").integer().unwrap_or(0);
        for block in segment.get("blocks").items() {
            // In old snapshots a block has no address, and follows the one before.
            let address = block.get("address").integer().unwrap_or(next_address);
            next_address = address.saturating_add(size(block, "size").unwrap_or(0));
            let Some(bytes) = size_in_use(block) else { continue };
            let row = LiveBlock {
                start_ns: self.latest + Nanos(1),
                device: Some(device_of(segment)),
                address,
                bytes,
                stack: self.stack(block.get("frames")),
                ..LiveBlock::default()
            };
            self.stage.live_block(self.capture, row);
        }
    }

    fn stack(&mut self, frames: Value) -> Option<NameId> {
        let texts = &mut self.stage.texts;
        *self.stacks.entry(frames.id).or_insert_with(|| Some(texts.intern(&stack_in_words(frames)?)))
    }
}

/// A line for each frame, outermost first. Of the frames of C++, only a node of the backward pass says anything.
fn stack_in_words(frames: Value) -> Option<String> {
    let in_words = |frame: Value| {
        let (name, file) = (frame.get("name").text()?, frame.get("filename").text()?);
        let is_python = file.ends_with(".py") || file.starts_with('<');
        if is_python {
            return Some(format!("{name} ({file}:{})", frame.get("line").integer().unwrap_or(0)).replace('\n', " "));
        }
        let (node, _) = name.strip_prefix("torch::autograd::generated::")?.split_once("::apply(")?;
        Some(node.to_owned())
    };
    let mut lines: Vec<_> = frames.items().filter_map(in_words).take(MOST_FRAMES).collect();
    lines.reverse();
    (!lines.is_empty()).then(|| lines.join("\n"))
}
