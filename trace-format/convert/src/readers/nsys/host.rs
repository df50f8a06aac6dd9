//! API calls, the profiler's overhead, and NVTX ranges, which hold PyTorch's operators under `emit_nvtx`.

use marey_format::internal::{NameId, Span, Step, Synchronization, words};

use super::context::{Export, times};
use super::database::{Database, Row};
use super::nccl::{Part, Ranges};
use super::payload::Schemas;
use super::syncs::{Events, Place};
use crate::readers::torch_labels::{Meaning, elements, meaning};
use crate::stage::UNTIMED;
use crate::stage::{Call, CaptureId, Memo, Role};

const CALLS: [&str; 2] = ["CUPTI_ACTIVITY_KIND_RUNTIME", "CUPTI_ACTIVITY_KIND_DRIVER"];
const OVERHEADS: [&str; 2] = ["CUPTI_ACTIVITY_KIND_OVERHEAD", "PROFILER_OVERHEAD"];
/// Push and pop, and start and end, each also from a text file. The other types are marks and names.
const RANGE_TYPES: [i64; 4] = [59, 60, 70, 71];

pub(super) fn read(database: &Database, export: &mut Export, events: &Events) {
    let mut names = Memo::default();
    for table in CALLS {
        read_calls(database, table, words::API, export, events, &mut names);
    }
    for table in OVERHEADS {
        read_calls(database, table, words::OVERHEAD, export, events, &mut names);
    }
    read_ranges(database, export);
}

#[derive(Clone, Copy)]
struct CallName {
    id: NameId,
    may_launch: bool,
}

fn read_calls(
    database: &Database,
    table: &'static str,
    kind: NameId,
    export: &mut Export,
    events: &Events,
    names: &mut Memo<CallName>,
) {
    let is_api = kind == words::API;
    database.scan(table, &["start", "end", "globalTid", "nameId", "correlationId"], |row| {
        let Some((capture, span)) = span_of(row, export) else { return };
        let text = export.strings.of(row, "nameId");
        let text = without_version(text.as_deref().unwrap_or("unnamed call"));
        let name = names.get(text.as_bytes(), || CallName {
            id: export.stage.texts.intern(text),
            may_launch: ["Launch", "Memcpy", "Memset"].iter().any(|word| text.contains(word)),
        });
        let correlation = if is_api { row.id("correlationId") } else { None };
        if let Some(&Place { device, stream }) = correlation.and_then(|id| events.get(&(capture, id))) {
            let recording = Synchronization {
                start_ns: span.start_ns,
                duration_ns: span.duration_ns,
                kind: words::EVENT_RECORD,
                correlation,
                device,
                stream,
                ..Synchronization::default()
            };
            export.stage.sync(capture, recording);
        }
        let role = if is_api && name.may_launch { Role::Launch } else { Role::Plain };
        export.stage.span(capture, Span { kind, name: name.id, correlation, ..span }, role);
    });
}

fn read_ranges(database: &Database, export: &mut Export) {
    let schemas = Schemas::read(database);
    let mut nccl_ranges = Ranges::default();
    let mut names = Memo::default();
    let columns = ["start", "end", "globalTid", "eventType", "text", "textId", "binaryData", "jsonText", "jsonTextId"];
    database.scan("NVTX_EVENTS", &columns, |row| {
        if !row.integer("eventType").map_or(row.integer("end").is_some(), |kind| RANGE_TYPES.contains(&kind)) {
            return;
        }
        let Some((capture, mut span)) = span_of(row, export) else { return };
        let inline = row.text("text");
        let registered = export.strings.of(row, "textId");
        let label = Label::parse(inline.as_deref().or(registered.as_deref()).unwrap_or("unnamed range"));
        let texts = &mut export.stage.texts;
        let (name, meaning, part) = names.get(label.name.as_bytes(), || {
            (texts.intern(label.name), meaning(label.name, texts), Part::from_nccl_name(label.name))
        });
        span.name = name;
        span.kind = if label.is_operator() { words::OPERATOR } else { words::ANNOTATION };
        span.sequence = label.sequence;
        span.record_function_id = label.id;
        if let Some(shapes) = label.shapes.map(|sizes| sizes.replace(' ', "")) {
            span.shapes = Some(texts.intern(&shapes));
            span.input_elements = Some(elements(&shapes));
        }
        if let Some(part) = part {
            let registered = export.strings.of(row, "jsonTextId");
            let payload =
                schemas.decode(row.bytes("binaryData"), row.text("jsonText").as_deref().or(registered.as_deref()));
            return nccl_ranges.add(capture, span, part, payload);
        }
        let role = match meaning {
            Meaning::Nccl(op, peer) => {
                return nccl_ranges.add(capture, span, Part::Torch(op, peer), Default::default());
            }
            Meaning::Step(number) if span.duration_ns.is_some() => {
                let Span { start_ns, duration_ns, thread, .. } = span;
                let step = Step {
                    step: Some(number),
                    start_ns,
                    duration_ns,
                    thread,
                    detail: Some(words::FULL),
                    ..Step::default()
                };
                return export.stage.capture(capture).add_step(step);
            }
            Meaning::Repeats(kind) => {
                export.stage.capture(capture).add_repeat(kind, &span);
                Role::Plain
            }
            Meaning::Kind(kind) => {
                span.kind = kind;
                Role::Plain
            }
            Meaning::Module(name) => Role::Module(name),
            Meaning::Backward => {
                span.kind = words::OPERATOR;
                Role::Backward
            }
            Meaning::Gloo(op) => Role::Communicates(Call::new(op).into()),
            _ => Role::Plain,
        };
        export.stage.span(capture, span, role);
    });
    nccl_ranges.stage(export.stage);
}

fn span_of(row: &Row, export: &mut Export) -> Option<(CaptureId, Span)> {
    let (capture, thread) = export.processes.caller(row)?;
    let Some((start_ns, duration_ns)) = times(row) else {
        export.stage.capture(capture).count(UNTIMED, 1);
        return None;
    };
    Some((capture, Span { start_ns, duration_ns, thread, ..Span::default() }))
}

/// `cudaLaunchKernel` for `cudaLaunchKernel_v7000`.
fn without_version(name: &str) -> &str {
    let is_version = |digits: &str| digits.len() >= 4 && digits.bytes().all(|byte| byte.is_ascii_digit());
    name.rsplit_once("_v").filter(|(_, digits)| is_version(digits)).map_or(name, |(name, _)| name)
}

/// Such as `aten::mm, seq = 4, op_id = 17, sizes = [[8, 64], [64, 2]], input_op_ids = [(3,0), (9,0)]`.
struct Label<'a> {
    name: &'a str,
    sequence: Option<i64>,
    id: Option<i64>,
    shapes: Option<&'a str>,
}

impl<'a> Label<'a> {
    fn parse(mut text: &'a str) -> Self {
        let mut take = |key: &str| {
            let (rest, value) = text.rsplit_once(key)?;
            text = rest;
            Some(value)
        };
        let [_, shapes, id, sequence] = [", input_op_ids = ", ", sizes = ", ", op_id = ", ", seq = "].map(&mut take);
        let [id, sequence] = [id, sequence].map(|number| number?.parse().ok().filter(|&number| number >= 0));
        let is_list = |sizes: &&str| sizes.bytes().all(|byte| byte.is_ascii_digit() || b"[], ".contains(&byte));
        Self { name: text, sequence, id, shapes: shapes.filter(is_list) }
    }

    /// `record_function` is labelled in the same way, so only the name tells it from an operator.
    fn is_operator(&self) -> bool {
        let is_symbol = self.name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_:".contains(&byte));
        let is_dispatched = self.name.contains("::") && !self.name.starts_with(|first: char| first.is_uppercase());
        self.sequence.is_some() || (self.id.is_some() && is_symbol && is_dispatched)
    }
}
