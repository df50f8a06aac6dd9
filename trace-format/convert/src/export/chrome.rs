//! Chrome's JSON, an event to a line. A member `marey`, which viewers ignore, says which row an event is.
//!
//! Every number survives a tool that reads it as a float: times count from a whole second just before the first,
//! and other integers that are too large are strings.

use serde::Serialize;
use serde::de::IgnoredAny;

use super::canvas::{Argument, Canvas, End, Origin, Reading, Slice, process_id};
use super::survey::Survey;
use crate::json::scan::Scanner;
use crate::round_trip::manifest;
use crate::stage::Memo;

const SECOND: i64 = 1_000_000_000;
const LARGEST_EXACT_FLOAT: u64 = 1 << 53;

pub(super) struct Chrome {
    bytes: Vec<u8>,
    base: i64,
    process: i32,
    /// Each lane is a thread. Their ids are unique in the file, and above those of the processes.
    thread: i64,
    has_events: bool,
    objects: Memo<bool>,
}

impl Chrome {
    pub(super) fn new(survey: &Survey) -> Self {
        let base = survey.earliest.div_euclid(SECOND).saturating_mul(SECOND);
        let thread = survey.ranks.last_key_value().map_or(0, |(&rank, _)| process_id(rank).into());
        let mut canvas =
            Self { bytes: Vec::new(), base, process: 0, thread, has_events: false, objects: Memo::default() };
        canvas.raw("{\"displayTimeUnit\":\"ms\",\"baseTimeNanoseconds\":").json(&base);
        canvas.raw(",\n").json(manifest::KEY).raw(":").json(&survey.manifest).raw(",\n\"traceEvents\":[");
        canvas
    }

    fn raw(&mut self, text: &str) -> &mut Self {
        self.bytes.extend_from_slice(text.as_bytes());
        self
    }

    fn json(&mut self, value: &(impl Serialize + ?Sized)) -> &mut Self {
        serde_json::to_writer(&mut self.bytes, value).expect("these are plain data, and a vector takes any write");
        self
    }

    fn integer(&mut self, number: i64) -> &mut Self {
        let quote = if number.unsigned_abs() > LARGEST_EXACT_FLOAT { "\"" } else { "" };
        self.raw(quote).json(&number).raw(quote)
    }

    fn micros(&mut self, nanos: i64) -> &mut Self {
        let (whole, fraction) = (nanos.unsigned_abs() / 1000, nanos.unsigned_abs() % 1000);
        self.raw(if nanos < 0 { "-" } else { "" }).json(&whole).raw(".");
        self.bytes.extend([100, 10, 1].map(|place| b'0' + (fraction / place % 10) as u8));
        self
    }

    /// Leaves the event's brace open.
    fn begin(&mut self, phase: &str, name: &str) -> &mut Self {
        let (separator, process) = (if self.has_events { ",\n" } else { "\n" }, self.process);
        self.has_events = true;
        self.raw(separator).raw("{\"ph\":\"").raw(phase).raw("\",\"name\":").json(name).raw(",\"pid\":").json(&process)
    }

    fn on_lane(&mut self) -> &mut Self {
        let thread = self.thread;
        self.raw(",\"tid\":").json(&thread)
    }

    fn at(&mut self, time: i64) -> &mut Self {
        let since_base = time.saturating_sub(self.base);
        self.raw(",\"ts\":").micros(since_base)
    }

    fn members<'a>(&mut self, members: impl Iterator<Item = (&'static str, Argument<'a>)>) -> &mut Self {
        for (key, argument) in members {
            let comma = if self.bytes.ends_with(b"{") { "\"" } else { ",\"" };
            self.raw(comma).raw(key).raw("\":");
            match argument {
                Argument::Integer(number) => self.integer(number),
                Argument::Time(time) => self.integer(time.saturating_sub(self.base)),
                Argument::Object(json) if self.objects.get(json.as_bytes(), || is_object(json)) => self.raw(json),
                Argument::Text(text) | Argument::Object(text) => self.json(text),
                Argument::False => self.raw("false"),
            };
        }
        self
    }

    /// Leaves the member's brace open.
    fn origin(&mut self, origin: Option<Origin>) -> &mut Self {
        self.raw(",\"marey\":{");
        match origin {
            Some(Origin { table, process }) => {
                self.raw("\"table\":\"").raw(table).raw("\",\"process\":").json(&process)
            }
            None => self,
        }
    }
}

/// The column may hold anything, and only JSON that can be read again may go into the file as it is.
fn is_object(json: &str) -> bool {
    json.starts_with('{')
        && Scanner::new(json.as_bytes()).value().is_ok()
        && serde_json::from_str::<IgnoredAny>(json).is_ok()
}

impl Canvas for Chrome {
    fn rank(&mut self, rank: i32, name: &str) {
        self.process = process_id(rank);
        self.begin("M", "process_name").raw(",\"args\":{\"name\":").json(name).raw("}}");
        self.begin("M", "process_sort_index").raw(",\"args\":{\"sort_index\":").json(&rank).raw("}}");
    }

    fn lane(&mut self, track: &str, lane: usize) {
        self.thread += 1;
        let (name, order) = (if lane == 0 { track } else { &format!("{track}, lane {}", lane + 1) }, self.thread);
        self.begin("M", "thread_name").on_lane().raw(",\"args\":{\"name\":").json(name).raw("}}");
        self.begin("M", "thread_sort_index").on_lane().raw(",\"args\":{\"sort_index\":").json(&order).raw("}}");
    }

    fn slice(&mut self, &Slice { name, category, extent, arguments, flows, origin }: &Slice) {
        match extent.end {
            End::At(end) => self.begin("X", name).raw(",\"dur\":").micros(end.saturating_sub(extent.start)),
            End::Never => self.begin("B", name),
            End::Instant => self.begin("i", name).raw(",\"s\":\"t\""),
        };
        self.on_lane().at(extent.start).raw(",\"cat\":").json(category);
        self.raw(",\"args\":{").members(arguments.iter().copied()).raw("}").origin(origin).raw("}}");
        for flow in flows {
            self.begin(if flow.is_arrival { "f" } else { "s" }, flow.name).on_lane().at(flow.time);
            self.raw(",\"cat\":").json(flow.name).raw(",\"id\":").json(&flow.id);
            self.raw(if flow.is_arrival { ",\"bp\":\"e\"}" } else { "}" });
        }
    }

    fn reading(&mut self, &Reading { subject, time, series, others, origin }: &Reading) {
        let integer = |&(key, number): &(&'static str, i64)| (key, Argument::Integer(number));
        self.begin("C", subject).at(time).raw(",\"args\":{").members(series.iter().map(integer)).raw("}");
        self.origin(origin).members(others.iter().copied()).raw("}}");
    }

    fn finish(&mut self) {
        self.raw("\n]}\n");
    }

    fn bytes(&mut self) -> &mut Vec<u8> {
        &mut self.bytes
    }
}
