//! Events into rows. Ids that change with every event get columns, so that the other arguments repeat.

use std::hash::BuildHasher;

use marey_format::internal::{Allocation, Kernel, NameId, Nanos, RankTime, Span, Step, Synchronization, words};
use marey_format::stored;

use super::calls;
use super::event::Event;
use super::exported::Exported;
use super::jax::Jax;
use super::names::{Category, Name};
use crate::base::error::Error;
use crate::json::decimal::{integer, nanos_of_micros};
use crate::json::scan::unquoted;
use crate::json::text::{compact, decode};
use crate::readers::torch_labels::{Meaning, elements};
use crate::stage::{Call, CaptureId, Memo, Piece, Role, Stage, UNREADABLE, UNTIMED};

/// A JSON value, interned.
#[derive(Clone, Copy)]
struct Json {
    id: NameId,
    is_mended: bool,
    /// How many elements the tensors have, if the value is a list of shapes.
    elements: i64,
}

/// What has been worked out from the texts that repeat.
#[derive(Default)]
pub(super) struct Memos {
    categories: Memo<Category>,
    names: Memo<Name>,
    values: Memo<Json>,
}

/// What has been noticed of the events so far, apart from their rows.
#[derive(Default)]
pub(super) struct Tally {
    pub mended: u64,
    pub unreadable: u64,
    untimed: u64,
    foreign: u64,
    on_unknown_accelerator: u64,
    pub has_steps_of_several_processes: bool,
    stepping_process: Option<i64>,
}

impl Tally {
    fn note_step_of(&mut self, process: i64) {
        self.has_steps_of_several_processes |= *self.stepping_process.get_or_insert(process) != process;
    }

    fn add(&mut self, later: Self) {
        self.mended += later.mended;
        self.unreadable += later.unreadable;
        self.untimed += later.untimed;
        self.foreign += later.foreign;
        self.on_unknown_accelerator += later.on_unknown_accelerator;
        self.has_steps_of_several_processes |= later.has_steps_of_several_processes;
        if let Some(process) = later.stepping_process {
            self.note_step_of(process);
        }
    }
}

pub(super) struct Rows<'a> {
    stage: &'a mut Stage,
    capture: CaptureId,
    pub tally: Tally,
    pub exported: Exported,
    jax: Jax,
    memos: &'a mut Memos,
    /// The current event's arguments that have no column, as JSON with no closing brace.
    further: Vec<u8>,
    is_mended: bool,
}

impl<'a> Rows<'a> {
    /// The rows go to the stage's first capture.
    pub(super) fn new(stage: &'a mut Stage, memos: &'a mut Memos) -> Self {
        Self {
            capture: 0,
            stage,
            tally: Tally::default(),
            exported: Exported::default(),
            jax: Jax::default(),
            memos,
            further: Vec::new(),
            is_mended: false,
        }
    }

    /// Whether what this event becomes, or what it means for later ones, depends on the events before it.
    #[inline]
    pub(super) fn depends_on_order(event: &Event) -> bool {
        !event.origin.is_empty() || (unquoted(event.phase) == b"M" && Jax::may_learn_from(event))
    }

    /// False once the file has turned out to be JAX's, whose events all depend on those before them.
    pub(super) fn takes_pieces(&self) -> bool {
        !self.jax.is_seen()
    }

    pub(super) fn absorb(&mut self, piece: Piece, tally: Tally) {
        self.stage.absorb(piece);
        self.tally.add(tally);
    }

    pub(super) fn check(&mut self) -> Result<(), Error> {
        self.stage.check()
    }

    pub(super) fn finish(self) -> CaptureId {
        self.jax.finish(self.stage, self.capture);
        let capture = self.stage.capture(self.capture);
        let tally = self.tally;
        capture.count(stored::MENDED_JSON, tally.mended);
        capture.count(UNREADABLE, tally.unreadable);
        capture.count(stored::FOREIGN_EVENTS, tally.foreign);
        capture.count(stored::UNKNOWN_ACCELERATOR, tally.on_unknown_accelerator);
        capture.count(UNTIMED, tally.untimed);
        self.capture
    }

    #[inline]
    pub(super) fn add(&mut self, event: &Event, is_mended: bool) {
        self.is_mended = is_mended;
        match unquoted(event.phase) {
            _ if !event.origin.is_empty() => self.exported.add(event, self.stage, self.capture),
            b"X" if self.jax.is_seen() => self.jax.add(event, self.stage, self.capture),
            // JAX ends its list with an empty event.
            b"" if self.jax.is_seen() && event.name.is_empty() => {}
            b"X" => self.add_complete(event),
            b"i" | b"I" if unquoted(event.name) == b"[memory]" => self.add_allocation(event),
            // Flows only repeat a correlation id or a sequence number.
            b"s" | b"f" | b"t" => {}
            phase @ (b"M" | b"i" | b"I" | b"C") => {
                if phase == b"M" {
                    self.jax.note_metadata(event);
                }
                let mut texts = event.args.iter().map(|&(_, value)| value).chain([event.name]);
                self.is_mended |= texts.any(|text| compact(text).is_mended);
            }
            b"" | b"null" => self.tally.unreadable += 1,
            _ => self.tally.foreign += 1,
        }
        self.tally.mended += u64::from(self.is_mended);
    }

    #[inline]
    fn add_complete(&mut self, event: &Event) {
        let raw = unquoted(event.category);
        let category = self.memos.categories.get(raw, || Category::of(raw));
        if category == Category::Derived {
            return;
        }
        let duration = nanos_of_micros(event.duration).filter(|&duration| duration >= 0);
        let Some((start, duration)) = nanos_of_micros(event.time).map(RankTime).zip(duration.map(Nanos)) else {
            self.tally.untimed += 1;
            return;
        };
        let raw = unquoted(event.name);
        let name = self.memos.names.get(raw, || Name::of(raw, &mut self.stage.texts));
        self.is_mended |= name.is_mended;
        let duration_ns = Some(duration);
        match category {
            Category::Unknown { names_accelerator } => {
                let is_on_device = names_accelerator || event.arg("stream").or(event.arg("device")).is_some();
                self.tally.on_unknown_accelerator += u64::from(is_on_device);
                let row = Span { start_ns: start, duration_ns, kind: words::OTHER, name: name.id, ..Span::default() };
                self.add_span(event, name, row);
            }
            Category::Host(kind) => {
                self.add_span(
                    event,
                    name,
                    Span { start_ns: start, duration_ns, kind, name: name.id, ..Span::default() },
                );
            }
            Category::Device(kind) => {
                let row = Kernel { start_ns: Some(start), duration_ns, kind, name: name.id, ..Kernel::default() };
                self.add_kernel(event, name, row);
            }
            Category::Sync | Category::Derived => self.add_sync(event, start, duration),
        }
    }

    #[inline]
    fn add_span(&mut self, event: &Event, name: Name, mut row: Span) {
        row.thread = identity(event.thread);
        if row.kind == words::OTHER {
            self.keep(b"cat", event.category);
        }
        for &(key, value) in &event.args {
            let column = match key {
                b"External id" | b"external id" => &mut row.external_id,
                b"Ev Idx" | b"Profiler Event Index" => &mut row.event_index,
                b"correlation" => &mut row.correlation,
                b"Sequence number" => &mut row.sequence,
                b"Record function id" => &mut row.record_function_id,
                b"Python id" => &mut row.python_id,
                b"Python parent id" => &mut row.python_parent_id,
                b"Input Dims" | b"Input dims" => {
                    let shapes = self.json(value);
                    row.shapes = Some(shapes.id);
                    row.input_elements = Some(shapes.elements);
                    continue;
                }
                // The start of the operator that `external id` names.
                b"external ts" => continue,
                _ => {
                    self.keep(key, value);
                    continue;
                }
            };
            *column = column.or(identity(value));
        }
        row.args = self.further_arguments();

        let capture = &mut self.stage.captures[self.capture as usize];
        let texts = &mut self.stage.texts;
        if capture.pid.is_none() && row.kind != words::OTHER && row.kind != words::OVERHEAD {
            capture.pid = identity(event.process);
        }
        let elements = row.input_elements;
        let role = match name.meaning {
            _ if row.kind == words::API && name.may_launch => Role::Launch,
            _ if row.kind == words::API || row.kind == words::OTHER => Role::Plain,
            Meaning::Plain => Role::Plain,
            Meaning::Step(number) => return self.add_step(event, number, &row),
            Meaning::Repeats(kind) => {
                capture.add_repeat(kind, &row);
                Role::Plain
            }
            Meaning::Kind(kind) => {
                row.kind = kind;
                Role::Plain
            }
            Meaning::Module(name) => Role::Module(name),
            Meaning::Backward => Role::Backward,
            Meaning::Dispatch(op) => Role::Call(calls::dispatched(op, event, elements).into()),
            Meaning::Parameters => {
                Role::Call(calls::described(words::UNKNOWN, event, &mut capture.process, texts).into())
            }
            Meaning::Nccl(op, peer_in_group) => Role::Call(
                Call { peer_in_group, is_on_device: true, ..calls::annotated(op, event, elements, texts) }.into(),
            ),
            Meaning::Gloo(op) => Role::Communicates(calls::annotated(op, event, elements, texts).into()),
        };
        self.stage.span(self.capture, row, role);
    }

    fn add_step(&mut self, event: &Event, number: i64, &Span { start_ns, duration_ns, thread, .. }: &Span) {
        self.tally.note_step_of(identity(event.process).unwrap_or_default());
        let step =
            Step { step: Some(number), start_ns, duration_ns, thread, detail: Some(words::FULL), ..Step::default() };
        self.stage.capture(self.capture).add_step(step);
    }

    #[inline]
    fn add_kernel(&mut self, event: &Event, name: Name, mut row: Kernel) {
        let mut true_stream = None;
        for &(key, value) in &event.args {
            match key {
                b"External id" | b"external id" => row.external_id = row.external_id.or(identity(value)),
                b"correlation" => row.correlation = identity(value),
                b"device" => row.device = small(value),
                b"stream" => row.stream = identity(value),
                // The exporter has moved the kernel to a lane of its choosing.
                b"original_stream" => true_stream = identity(value),
                b"bytes" => row.bytes = integer(value),
                b"grid" => row.grid = Some(self.json(value).id),
                b"block" => row.block = Some(self.json(value).id),
                b"registers per thread" => row.registers = small(value),
                b"shared memory" => row.shared_bytes = small(value),
                b"graph node id" => row.graph_node = integer(value).filter(|&node| node != 0),
                _ => self.keep(key, value),
            }
        }
        row.args = self.further_arguments();
        row.device = row.device.or_else(|| small(event.process)).or(Some(0));
        row.stream = true_stream.or(row.stream).or_else(|| identity(event.thread));
        let communicates = if row.kind == words::KERNEL { name.communicates } else { None };
        let call = communicates.map(|op| {
            let process = &mut self.stage.captures[self.capture as usize].process;
            let mut call = calls::described(op, event, process, &mut self.stage.texts);
            call.row.source = Some(if event.arg("Collective name").is_some() { words::TORCH } else { words::KERNEL });
            call
        });
        self.stage.kernel(self.capture, row, call);
    }

    fn add_sync(&mut self, event: &Event, start_ns: RankTime, duration: Nanos) {
        let kind = match unquoted(event.arg("cuda_sync_kind").unwrap_or(event.name)) {
            b"Stream Wait Event" => words::STREAM_WAIT,
            b"Event Sync" => words::EVENT_SYNC,
            b"Stream Sync" => words::STREAM_SYNC,
            b"Context Sync" => words::DEVICE_SYNC,
            other => self.stage.texts.intern(&decode(other).text),
        };
        // CUPTI's word for none is written with a sign or without.
        let id = |key| event.arg(key).and_then(identity).filter(|&id| id != -1 && id != i64::from(u32::MAX));
        let row = Synchronization {
            step: None,
            start_ns,
            duration_ns: Some(duration),
            kind,
            correlation: id("correlation"),
            device: event.arg("device").and_then(small),
            stream: id("stream"),
            awaited_stream: id("wait_on_stream"),
            awaited_correlation: id("wait_on_cuda_event_record_corr_id"),
        };
        self.stage.sync(self.capture, row);
    }

    #[inline]
    fn add_allocation(&mut self, event: &Event) {
        let Some(start) = nanos_of_micros(event.time) else {
            self.tally.untimed += 1;
            return;
        };
        let mut row = Allocation { start_ns: RankTime(start), thread: identity(event.thread), ..Allocation::default() };
        let mut is_on_host = false;
        for &(key, value) in &event.args {
            match key {
                b"Device Type" => is_on_host = integer(value) == Some(0),
                b"Device Id" => row.device = small(value).filter(|&device| device >= 0),
                b"Addr" => row.address = integer(value),
                b"Bytes" => row.bytes = integer(value).unwrap_or(0),
                b"Total Allocated" => row.allocated_bytes = integer(value),
                b"Total Reserved" => row.reserved_bytes = integer(value),
                b"Ev Idx" | b"Profiler Event Index" => row.event_index = integer(value),
                _ => {}
            }
        }
        if is_on_host {
            row.device = None;
        }
        self.stage.allocation(self.capture, row);
    }

    #[inline]
    fn keep(&mut self, key: &[u8], value: &[u8]) {
        self.further.extend_from_slice(if self.further.is_empty() { b"{\"" } else { b",\"" });
        self.further.extend_from_slice(key);
        self.further.extend_from_slice(b"\":");
        self.further.extend_from_slice(value);
    }

    #[inline]
    fn further_arguments(&mut self) -> Option<NameId> {
        if self.further.is_empty() {
            return None;
        }
        let mut object = std::mem::take(&mut self.further);
        object.push(b'}');
        let id = self.json(&object).id;
        object.clear();
        self.further = object;
        Some(id)
    }

    #[inline]
    fn json(&mut self, raw: &[u8]) -> Json {
        let json = self.memos.values.get(raw, || {
            let value = compact(raw);
            Json {
                id: self.stage.texts.intern(&value.text),
                is_mended: value.is_mended,
                elements: elements(&value.text),
            }
        });
        self.is_mended |= json.is_mended;
        json
    }
}

#[inline]
fn small(value: &[u8]) -> Option<i32> {
    integer(value)?.try_into().ok()
}

/// An id may be any text. `stream 7` is 7, and other words get a number of their own, far below zero.
#[inline]
fn identity(value: &[u8]) -> Option<i64> {
    integer(value).or_else(|| {
        let text = Some(unquoted(value)).filter(|text| !text.is_empty() && value != b"null")?;
        let numbered = text.strip_prefix(b"stream ").or(text.strip_prefix(b"thread ")).and_then(integer);
        let hex = || i64::from_str_radix(str::from_utf8(text.strip_prefix(b"0x")?).ok()?, 16).ok();
        let hashed = || -(1 << 40) - (rustc_hash::FxBuildHasher.hash_one(text) >> 16).cast_signed();
        Some(numbered.or_else(hex).unwrap_or_else(hashed))
    })
}
