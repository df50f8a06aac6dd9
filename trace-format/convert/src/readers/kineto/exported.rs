//! The JSON that marey exports: all ranks in one file, and each event a whole row, of which nothing is inferred.

use marey_format::internal::{
    Allocation, Collective, DeviceSample, Kernel, LiveBlock, NameId, Nanos, Process, RankTime, Span, StackSample, Step,
    Synchronization, ThreadTime,
};
use rustc_hash::FxHashMap;

use super::event::Event;
use crate::json::decimal::{integer, nanos_of_micros};
use crate::json::scan::{Scanner, unquoted};
use crate::json::text::{compact, decode};
use crate::round_trip::columns::Row;
use crate::round_trip::manifest::{self, Manifest};
use crate::stage::{CaptureId, Memo, Role, Stage, Texts, UNREADABLE, UNTIMED};

/// Each becomes several files, so a damaged file must not be able to ask for millions.
const MAX_PROCESSES: usize = 1 << 17;
const UNDESCRIBED: &str = "its file has lost the description of its processes, so hosts and groups are unknown";

#[derive(Default)]
pub(super) struct Exported {
    /// By place in the manifest, which may come after the events.
    captures: FxHashMap<i64, CaptureId>,
    /// What the events say, for when the manifest is lost.
    ranks: FxHashMap<CaptureId, Option<i32>>,
    texts: Memo<NameId>,
}

impl Exported {
    /// `first` is the capture that the reader made before it knew the dialect.
    #[cold]
    pub(super) fn add(&mut self, event: &Event, stage: &mut Stage, first: CaptureId) {
        let mut table = None;
        let mut place = None;
        each_member(event.origin, |key, value| match key {
            b"table" => table = str::from_utf8(unquoted(value)).ok(),
            b"process" => place = integer(value),
            _ => {}
        });
        // What is no row was only drawn.
        let Some(table) = table else { return };
        let Some(id) = place.and_then(|place| self.capture(place, stage, first)) else {
            return stage.capture(first).count(UNREADABLE, 1);
        };
        self.ranks.entry(id).or_insert_with(|| {
            let rank = integer(event.process).and_then(|process| i32::try_from(process.checked_sub(1)?).ok());
            rank.filter(|&rank| rank >= 0)
        });
        let Some((start_ns, duration_ns)) = times_of(event) else {
            return stage.capture(id).count(UNTIMED, 1);
        };
        let seen = if event.arg("start_seen") == Some(b"false") { None } else { Some(start_ns) };

        let texts = &mut stage.texts;
        let [name, kind] = [event.name, event.category].map(|json| self.intern(json, texts));
        match table {
            Step::TABLE => {
                let row = self.row(event, texts);
                stage.capture(id).add_step(Step { start_ns, duration_ns, ..row });
            }
            Span::TABLE => {
                let row = self.row(event, texts);
                stage.span(id, Span { start_ns, duration_ns, name, kind, ..row }, Role::Verbatim);
            }
            Kernel::TABLE => {
                let row = self.row(event, texts);
                stage.kernel(id, Kernel { start_ns: seen, duration_ns, name, kind, ..row }, None);
            }
            Collective::TABLE => {
                let row = self.row(event, texts);
                stage.collective(id, Collective { start_ns: seen, duration_ns, op: name, ..row });
            }
            Synchronization::TABLE => {
                let row = self.row(event, texts);
                stage.sync(id, Synchronization { start_ns, duration_ns, kind: name, ..row });
            }
            Allocation::TABLE => {
                let row = self.row(event, texts);
                stage.allocation(id, Allocation { start_ns, ..row });
            }
            LiveBlock::TABLE => {
                let row = self.row(event, texts);
                stage.live_block(id, LiveBlock { start_ns, ..row });
            }
            ThreadTime::TABLE => {
                let row = self.row(event, texts);
                stage.thread_time(id, ThreadTime { start_ns, ..row });
            }
            StackSample::TABLE => {
                let row = self.row(event, texts);
                stage.stack_sample(id, StackSample { start_ns, duration_ns, ..row });
            }
            DeviceSample::TABLE => {
                let row = self.row(event, texts);
                stage.device_sample(id, DeviceSample { start_ns, ..row });
            }
            // Readers ignore tables that they do not know.
            _ => {}
        }
    }

    fn capture(&mut self, place: i64, stage: &mut Stage, first: CaptureId) -> Option<CaptureId> {
        let count = self.captures.len();
        if count == MAX_PROCESSES {
            return self.captures.get(&place).copied();
        }
        Some(*self.captures.entry(place).or_insert_with(|| if count == 0 { first } else { stage.add_capture() }))
    }

    fn row<R: Row>(&mut self, event: &Event, texts: &mut Texts) -> R {
        let mut row = R::default();
        let mut set = |column: &[u8], json: &[u8]| row.set(column, json, &mut |json| self.intern(json, texts));
        for &(column, json) in &event.args {
            set(column, json);
        }
        each_member(event.origin, set);
        row
    }

    /// A string's text, or any other value's JSON.
    fn intern(&mut self, json: &[u8], texts: &mut Texts) -> NameId {
        self.texts.get(json, || {
            texts.intern(&match json {
                // These files are valid, so guessing which backslashes were meant comes second.
                [b'"', ..] => serde_json::from_slice(json).unwrap_or_else(|_| decode(unquoted(json)).text),
                _ => compact(json).text,
            })
        })
    }

    /// Describes every capture, from the manifest's JSON and from what the reader has put in the first.
    pub(super) fn finish(mut self, json: Option<&str>, stage: &mut Stage, first: CaptureId) -> Result<(), String> {
        let json: serde_json::Value = json.and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default();
        if let Some(version) = json["version"].as_u64().filter(|&version| version > manifest::VERSION) {
            return Err(format!("a later marey exported it, as version {version}; upgrade marey"));
        }
        let manifest: Manifest = serde_json::from_value(json).unwrap_or_default();
        let mut described = FxHashMap::default();
        for (place, process) in (0..).zip(manifest.processes()).filter(|(_, process)| process.rank >= 0) {
            described.extend(self.capture(place, stage, first).map(|id| (id, process)));
        }
        let base = stage.capture(first).base;
        let warnings = stage.capture(first).process.warnings.clone();
        for &id in self.captures.values() {
            let capture = stage.capture(id);
            let losses = std::mem::take(&mut capture.process.losses);
            capture.rank = described.get(&id).map(|process| process.rank).or(self.ranks.get(&id).copied().flatten());
            let undescribed = || Process { warnings: vec![UNDESCRIBED.to_owned()], ..Process::default() };
            capture.process = described.remove(&id).unwrap_or_else(undescribed);
            capture.process.warnings.extend(warnings.iter().cloned());
            for (what, &count) in &losses {
                capture.count(what, count);
            }
            capture.base = base;
            capture.is_verbatim = true;
        }
        Ok(())
    }
}

/// `None` if the start is missing, or if either is there and is no number.
fn times_of(event: &Event) -> Option<(RankTime, Option<Nanos>)> {
    let start = RankTime(nanos_of_micros(event.time)?);
    let duration = if !event.duration.is_empty() {
        Some(nanos_of_micros(event.duration)?)
    } else if let Some(json) = event.arg("duration_ns") {
        Some(integer(json)?)
    } else {
        None
    };
    Some((start, duration.map(Nanos)))
}

fn each_member<'a>(object: &'a [u8], mut visit: impl FnMut(&'a [u8], &'a [u8])) {
    // Anything but an object has no members.
    _ = Scanner::new(object).members(|key, scanner| scanner.value().map(|value| visit(key, value)));
}
