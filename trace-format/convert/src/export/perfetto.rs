//! Perfetto's protobuf. Each rank is a sequence of packets with interned strings of its own.

use rustc_hash::FxHashMap;
use serde_json::{Map, Value};

use super::canvas::{Argument, Canvas, End, Reading, Slice, process_id};
use super::messages::*;
use super::survey::Survey;

pub(super) struct Perfetto {
    bytes: Vec<u8>,
    /// Perfetto has no times before zero, so this is taken from every time.
    origin: i64,
    sequence: u32,
    /// The ids of the last track that was made, and of the current rank's and lane's.
    last_track: u64,
    process: u64,
    lane: u64,
    /// The slices that have begun on this lane and will end, innermost last, with the flows that arrive there.
    open: Vec<(i64, Vec<u64>)>,
    pools: Pools,
}

#[derive(Default)]
struct Pools {
    categories: Pool,
    names: Pool,
    keys: Pool,
    values: Pool,
    objects: FxHashMap<Box<str>, DebugAnnotation>,
    counters: FxHashMap<String, u64>,
}

#[derive(Default)]
struct Pool {
    ids: FxHashMap<Box<str>, u64>,
    /// They go out with the next event.
    fresh: Vec<InternedString>,
}

impl Pool {
    fn intern(&mut self, text: &str) -> u64 {
        self.ids.get(text).copied().unwrap_or_else(|| {
            let iid = self.ids.len() as u64 + 1;
            self.ids.insert(text.into(), iid);
            self.fresh.push(InternedString { iid, text: text.to_owned() });
            iid
        })
    }
}

impl Perfetto {
    pub(super) fn new(survey: &Survey) -> Self {
        let (bytes, open, pools) = Default::default();
        let origin = survey.earliest.min(0);
        let mut canvas = Self { bytes, origin, sequence: 1, last_track: 0, process: 0, lane: 0, open, pools };
        canvas.describe(TrackDescriptor { process_ordering: PROCESSES_BY_RANK, ..TrackDescriptor::default() }, 0);
        canvas
    }

    fn emit(&mut self, packet: TracePacket) {
        let packet = TracePacket { trusted_packet_sequence_id: self.sequence, ..packet };
        prost::encoding::message::encode(PACKET, &packet, &mut self.bytes);
    }

    fn describe(&mut self, track: TrackDescriptor, sequence_flags: u32) {
        self.emit(TracePacket { track_descriptor: Some(track), sequence_flags, ..TracePacket::default() });
    }

    fn add_track(&mut self, name: &str, counter: Option<CounterDescriptor>) -> u64 {
        self.last_track += 1;
        let track = TrackDescriptor {
            uuid: self.last_track,
            name: Some(name.to_owned()),
            parent_uuid: Some(self.process),
            sibling_order_rank: (self.last_track - self.process) as i32,
            counter,
            ..TrackDescriptor::default()
        };
        self.describe(track, 0);
        self.last_track
    }

    fn event(&mut self, time: i64, event: TrackEvent) {
        let Pools { categories, names, keys, values, .. } = &mut self.pools;
        let fresh = [categories, names, keys, values].map(|pool| std::mem::take(&mut pool.fresh));
        let interned_data = fresh.iter().any(|strings| !strings.is_empty()).then(|| {
            let [event_categories, event_names, debug_annotation_names, debug_annotation_string_values] = fresh;
            InternedData { event_categories, event_names, debug_annotation_names, debug_annotation_string_values }
        });
        self.emit(TracePacket {
            timestamp: Some(time.saturating_sub(self.origin).max(0).cast_unsigned()),
            track_event: Some(event),
            interned_data,
            sequence_flags: NEEDS_STATE,
            ..TracePacket::default()
        });
    }

    /// Perfetto sorts events by time and keeps the order of equal ones, so an end must precede the next beginning.
    fn end_slices(&mut self, until: i64) {
        while let Some((end, terminating_flow_ids)) = self.open.pop_if(|(end, _)| *end <= until) {
            let event = TrackEvent { kind: SLICE_END, track_uuid: self.lane, ..TrackEvent::default() };
            self.event(end, TrackEvent { terminating_flow_ids, ..event });
        }
    }

    fn annotation(&mut self, key: &str, argument: Argument) -> DebugAnnotation {
        let (pools, plain) = (&mut self.pools, DebugAnnotation::default());
        let value = match argument {
            Argument::Integer(number) => DebugAnnotation { int_value: Some(number), ..plain },
            Argument::Time(time) => DebugAnnotation { int_value: Some(time.saturating_sub(self.origin)), ..plain },
            Argument::Text(text) => pools.text(text),
            Argument::Object(json) => pools.object(json),
            Argument::False => DebugAnnotation { bool_value: Some(false), ..plain },
        };
        DebugAnnotation { name_iid: pools.keys.intern(key), ..value }
    }
}

impl Pools {
    fn text(&mut self, text: &str) -> DebugAnnotation {
        DebugAnnotation { string_value_iid: Some(self.values.intern(text)), ..DebugAnnotation::default() }
    }

    fn object(&mut self, json: &str) -> DebugAnnotation {
        if let Some(known) = self.objects.get(json) {
            return known.clone();
        }
        let object = match serde_json::from_str::<Map<String, Value>>(json) {
            Ok(members) if !members.is_empty() => {
                let dict_entries = members.iter().map(|(key, value)| self.member(key, value)).collect();
                DebugAnnotation { dict_entries, ..DebugAnnotation::default() }
            }
            _ => self.text(json),
        };
        self.objects.entry(json.into()).or_insert(object).clone()
    }

    /// A list reads better as its text than as a line for each item.
    fn member(&mut self, key: &str, value: &Value) -> DebugAnnotation {
        let plain = DebugAnnotation::default();
        let value = match value {
            Value::Bool(flag) => DebugAnnotation { bool_value: Some(*flag), ..plain },
            Value::Number(number) if number.is_i64() => DebugAnnotation { int_value: number.as_i64(), ..plain },
            Value::Number(number) if number.is_f64() => DebugAnnotation { double_value: number.as_f64(), ..plain },
            Value::String(text) => self.text(text),
            other => self.text(&other.to_string()),
        };
        DebugAnnotation { name_iid: self.keys.intern(key), ..value }
    }
}

impl Canvas for Perfetto {
    fn rank(&mut self, rank: i32, name: &str) {
        self.end_slices(i64::MAX);
        self.sequence += 1;
        self.last_track += 1;
        (self.process, self.pools) = (self.last_track, Pools::default());
        let track = TrackDescriptor {
            uuid: self.process,
            process: Some(ProcessDescriptor { pid: process_id(rank), process_name: name.to_owned() }),
            child_ordering: CHILDREN_BY_RANK,
            sibling_order_rank: rank,
            ..TrackDescriptor::default()
        };
        self.describe(track, STATE_CLEARED);
    }

    /// Perfetto shows the tracks of one name as one.
    fn lane(&mut self, track: &str, _: usize) {
        self.end_slices(i64::MAX);
        self.lane = self.add_track(track, None);
    }

    fn slice(&mut self, &Slice { name, category, extent, arguments, flows, .. }: &Slice) {
        self.end_slices(extent.start);
        let ids = |is_arrival: bool, is_late: bool| {
            let ends = flows.iter().filter(|end| (end.is_arrival, end.time > extent.start) == (is_arrival, is_late));
            ends.map(|end| end.id).collect()
        };
        let event = TrackEvent {
            kind: if extent.end == End::Instant { INSTANT } else { SLICE_BEGIN },
            track_uuid: self.lane,
            name_iid: self.pools.names.intern(name),
            category_iids: vec![self.pools.categories.intern(category)],
            debug_annotations: arguments.iter().map(|&(key, argument)| self.annotation(key, argument)).collect(),
            flow_ids: ids(false, false),
            terminating_flow_ids: ids(true, false),
            counter_value: None,
        };
        self.event(extent.start, event);
        if let End::At(end) = extent.end {
            self.open.push((end, ids(true, true)));
        }
    }

    fn reading(&mut self, reading: &Reading) {
        for &(series, value) in reading.series {
            let name = format!("{} {series}", reading.subject);
            let track_uuid = self.pools.counters.get(&name).copied().unwrap_or_else(|| {
                let units = [("_bytes", UNIT_BYTES), ("_ns", UNIT_NANOSECONDS)];
                let unit = units.iter().find(|(ending, _)| series.ends_with(ending)).map_or(0, |&(_, unit)| unit);
                let track = self.add_track(&name, Some(CounterDescriptor { unit }));
                self.pools.counters.insert(name, track);
                track
            });
            let event = TrackEvent { kind: COUNTER, track_uuid, counter_value: Some(value), ..TrackEvent::default() };
            self.event(reading.time, event);
        }
    }

    fn finish(&mut self) {
        self.end_slices(i64::MAX);
    }

    fn bytes(&mut self) -> &mut Vec<u8> {
        &mut self.bytes
    }
}
