//! Entries into rows of `collectives`.

use std::collections::BTreeMap;

use marey_format::internal::{Collective, Nanos, RankTime, words};
use serde_json::{Map, json};

use super::entries::{Entry, Progress, State};
use crate::readers::communication::element_type;
use crate::readers::plain_data::Value;
use crate::stage::{CaptureId, Stage};

/// Stacks are most of a dump, so only unfinished entries and this many of the last keep theirs.
const LAST_WITH_FRAMES: usize = 16;
const MAX_FRAMES: usize = 32;

pub(super) fn stage(entries: &[Entry], stage: &mut Stage, capture: CaptureId) {
    // PyTorch counts messages over all peers, so ours need every entry since the first.
    let is_from_the_start = entries.first().is_some_and(|first| first.id == Some(0) && first.has_ended());
    let mut messages = BTreeMap::<_, i64>::new();
    for (at, entry) in entries.iter().enumerate() {
        let members = &stage.capture(capture).process.groups[&*entry.group];
        let is_world = members.description.as_deref() == Some("default_pg");
        let peer = entry.places.1.and_then(|place| {
            members.ranks.get(place).copied().or(place.try_into().ok().filter(|_| is_world && members.ranks.is_empty()))
        });
        let sequence = match entry.is_message() {
            true => peer.filter(|_| is_from_the_start).map(|peer| {
                let next = messages.entry((&entry.group, entry.op, peer)).or_default();
                std::mem::replace(next, *next + 1)
            }),
            false => entry.collectives,
        };
        // NCCL lists a receive's tensor on both sides, and Gloo only as an output.
        let (sizes, types) = match entry.op {
            words::RECV => ("output_sizes", "output_dtypes"),
            _ => ("input_sizes", "input_dtypes"),
        };
        let types: Vec<_> = entry.raw.get(types).items().map(|name| element_type(name.text()?)).collect();
        let size = |(shape, element): (Value, &Option<(_, i64)>)| {
            shape.items().try_fold(element.as_ref()?.1, |bytes, length| bytes.checked_mul(length.integer()?))
        };
        let mut sizes = entry.raw.get(sizes).items().zip(&types).map(size);
        let bytes = sizes.try_fold(0_i64, |total, bytes| total.checked_add(bytes?)).filter(|_| !types.is_empty());
        let (start_ns, duration_ns) = times(entry.created, entry.progress);
        let has_frames = !entry.has_ended() || at + LAST_WITH_FRAMES >= entries.len();
        let row = Collective {
            start_ns,
            duration_ns,
            group_name: Some(stage.texts.intern(&entry.group)),
            sequence,
            op: entry.op,
            bytes: bytes.filter(|&bytes| bytes >= 0),
            peer,
            launch_ns: Some(entry.created),
            launch_id: Some(at as i64),
            dtype: types.first().copied().flatten().map(|(name, _)| stage.texts.intern(name)),
            source: Some(words::TORCH),
            args: Some(stage.texts.intern(&arguments(entry, has_frames))),
            ..Collective::default()
        };
        stage.collective(capture, row);
    }
}

impl Entry<'_> {
    fn has_ended(&self) -> bool {
        self.progress.completed.is_some() || self.progress.state == State::Retired
    }
}

/// PyTorch notes a start or an end when it next looks. If it saw no start before the end, the launch stands in.
fn times(created: RankTime, progress: Progress) -> (Option<RankTime>, Option<Nanos>) {
    let Progress { state, started, completed, duration } = progress;
    match (state, completed) {
        (State::Started, _) => (started.or(Some(created)), None),
        (State::Completed, Some(end)) => {
            let measured = duration.map(|duration| started.unwrap_or(end).min(end - duration));
            let start = measured.or(started.filter(|&start| start < end)).unwrap_or(created).max(created);
            (Some(start), duration.or(Some((end - start).max(Nanos(0)))))
        }
        _ => (None, None),
    }
}

fn arguments(entry: &Entry, has_frames: bool) -> String {
    let state = match entry.progress.state {
        State::Scheduled => "scheduled",
        State::Started => "started",
        State::Completed => "completed",
        State::Retired => "retired",
    };
    let mut arguments = Map::from_iter([("state".to_owned(), state.into())]);
    let mut keep = |key: &str, number: Option<i64>| arguments.extend(number.map(|it| (key.to_owned(), it.into())));
    keep("timeout_ms", entry.raw.get("timeout_ms").integer());
    keep("op_id", entry.op_id);
    keep("p2p_seq_id", entry.messages.filter(|&count| count > 0));
    keep("collective_seq_id", entry.collectives.filter(|_| entry.is_message()));
    let describe = |frame: Value| {
        let [name, filename] = ["name", "filename"].map(|key| frame.get(key).text());
        json!({ "name": name, "filename": filename, "line": frame.get("line").integer() })
    };
    let frames: Vec<_> =
        entry.raw.get("frames").items().take(if has_frames { MAX_FRAMES } else { 0 }).map(describe).collect();
    if !frames.is_empty() {
        arguments.insert("frames".to_owned(), frames.into());
    }
    serde_json::Value::Object(arguments).to_string()
}
