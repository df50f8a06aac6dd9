//! One rank's rows, as slices on named tracks and as readings of counters.

use std::collections::BTreeMap;

use marey_format::internal::{Kernel, Table};
use rustc_hash::FxHashMap;

use super::canvas::{Argument, Canvas, End, Extent, FlowEnd, Origin, Reading, Slice};
use super::job::Job;
use super::load::Loaded;
use super::overlay::{CollectiveId, ExtraSlice};
use super::survey::Survey;
use super::{flows, lanes};
use crate::base::error::Error;
use crate::round_trip::columns::{Row, Value};

/// The columns that are drawn as counters.
const SERIES: &[&str] = &[
    "allocated_bytes",
    "reserved_bytes",
    "sm_clock_mhz",
    "memory_clock_mhz",
    "throttle_reasons",
    "temperature_celsius",
    "power_milliwatts",
    "cpu_ns",
    "run_queue_ns",
];

/// In the order in which they are shown.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Track<'a> {
    Steps,
    /// Its place in the overlay, and its name.
    Extra(usize, &'a str),
    Thread {
        is_background: bool,
        id: Option<i64>,
    },
    StackSamples {
        of_worker: bool,
    },
    Syncs,
    Collectives {
        group: Option<&'a str>,
    },
    Stream {
        device: Option<i32>,
        id: Option<i64>,
    },
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct At {
    /// Index into the rank's recordings.
    recording: u32,
    row: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Item {
    Step(At),
    Span(At),
    Kernel(At),
    Collective(At),
    Sync(At),
    StackSample(At),
    /// Indices into the overlay.
    Extra {
        track: u32,
        slice: u32,
    },
}

pub(super) struct Drawing<'a> {
    job: &'a Job<'a>,
    survey: &'a Survey,
    rank: i32,
    recordings: &'a [Loaded],
    tracks: BTreeMap<Track<'a>, Vec<(Extent, Item)>>,
    flows: FxHashMap<Item, Vec<FlowEnd>>,
}

/// Called after each slice and each reading.
type Pause<'a, C> = dyn FnMut(&mut C) -> Result<(), Error> + 'a;

impl<'a> Drawing<'a> {
    pub(super) fn lay_out(
        job: &'a Job<'a>,
        survey: &'a Survey,
        rank: i32,
        recordings: &'a [Loaded],
        next_flow: &mut u64,
    ) -> Self {
        let mut drawing = Self { job, survey, rank, recordings, tracks: BTreeMap::new(), flows: FxHashMap::default() };
        for (recording, loaded) in (0..).zip(recordings) {
            drawing.add_host(recording, loaded);
            drawing.add_kernels(recording, loaded, next_flow);
            drawing.add_collectives(recording, loaded);
        }
        for (place, track) in job.overlay.tracks.iter().enumerate().filter(|(_, track)| track.rank == rank) {
            for (at, slice) in (0..).zip(&track.slices).filter(|(_, slice)| job.excerpt.has_step(slice.step)) {
                let extent = Extent { start: slice.start_ns, end: End::At(slice.end_ns.max(slice.start_ns)) };
                drawing.add(
                    Track::Extra(place, &track.name),
                    Some(extent),
                    Item::Extra { track: place as u32, slice: at },
                );
            }
        }
        drawing
    }

    fn add(&mut self, track: Track<'a>, extent: Option<Extent>, item: Item) {
        self.tracks.entry(track).or_default().extend(extent.map(|extent| (extent, item)));
    }

    fn add_host(&mut self, recording: u32, loaded: &Loaded) {
        let tables = &loaded.tables;
        let main = self.recordings.iter().find_map(|loaded| loaded.tables.steps.thread.iter().flatten().next());
        for (at, row) in (0..).zip(tables.steps.rows()) {
            self.add(Track::Steps, loaded.extent(&row), Item::Step(At { recording, row: at }));
        }
        for (at, row) in (0..).zip(tables.spans.rows()) {
            let track = Track::Thread { is_background: main.is_none() || row.thread != main, id: row.thread };
            self.add(track, loaded.extent(&row), Item::Span(At { recording, row: at }));
        }
        for (at, row) in (0..).zip(tables.stack_samples.rows()) {
            let track = Track::StackSamples { of_worker: row.worker_pid.is_some() };
            self.add(track, loaded.extent(&row), Item::StackSample(At { recording, row: at }));
        }
        for (at, row) in (0..).zip(tables.syncs.rows()) {
            self.add(Track::Syncs, loaded.extent(&row), Item::Sync(At { recording, row: at }));
        }
    }

    fn add_kernels(&mut self, recording: u32, loaded: &Loaded, next_flow: &mut u64) {
        let launches = flows::launches(&loaded.tables.spans);
        let launch_of = |kernel: &Kernel| {
            let at = *launches.get(&kernel.correlation?)?;
            Some((Item::Span(At { recording, row: at as u32 }), loaded.extent(&loaded.tables.spans.row(at))?))
        };
        for (at, row) in (0..).zip(loaded.tables.kernels.rows()) {
            let item = Item::Kernel(At { recording, row: at });
            let launch = launch_of(&row);
            let extent = loaded.extent(&row).unwrap_or_else(|| match launch {
                Some((_, call)) => Extent { start: call.start.saturating_add(1), end: End::Instant },
                None => self.last_moment(loaded),
            });
            self.add(Track::Stream { device: row.device, id: row.stream }, Some(extent), item);
            if let Some((call, from)) = launch {
                for (item, end) in [call, item].into_iter().zip(flows::link(*next_flow, "launch", from, extent)) {
                    self.flows.entry(item).or_insert_with(|| Vec::with_capacity(1)).push(end);
                }
                *next_flow += 1;
            }
        }
    }

    fn add_collectives(&mut self, recording: u32, loaded: &'a Loaded) {
        for (at, row) in (0..).zip(loaded.tables.collectives.rows()) {
            let item = Item::Collective(At { recording, row: at });
            let extent = loaded.extent_of_collective(&row).unwrap_or_else(|| self.last_moment(loaded));
            let group = row.group_name.map(|name| &loaded.tables.names[name]);
            self.add(Track::Collectives { group }, Some(extent), item);
            let id = row.launch_id.map(|launch_id| CollectiveId { process: loaded.index, launch_id });
            if let Some(ends) = id.and_then(|id| self.survey.extra_flows.get(&id)) {
                self.flows.insert(item, ends.clone());
            }
        }
    }

    /// Where a row with no time at all is shown.
    fn last_moment(&self, loaded: &Loaded) -> Extent {
        let start = loaded.bounds.map_or(self.survey.earliest, |(_, last)| loaded.clock.apply(last));
        Extent { start, end: End::Instant }
    }

    pub(super) fn paint<C: Canvas>(mut self, canvas: &mut C, pause: &mut Pause<C>) -> Result<(), Error> {
        let host = self.recordings.iter().find_map(|loaded| loaded.process.host.as_ref());
        let host = host.map_or(String::new(), |host| format!(" on {host}"));
        canvas.rank(self.rank, &format!("Rank {}{host}", self.rank));
        let mut arguments = Vec::new();
        for (track, slices) in std::mem::take(&mut self.tracks) {
            let name = self.name(track);
            let may_nest = matches!(track, Track::Thread { .. } | Track::Extra(..));
            for (lane, slices) in lanes::spread(slices, may_nest).into_iter().enumerate() {
                canvas.lane(&name, lane);
                for (extent, item) in slices {
                    self.paint_slice(extent, item, &mut arguments, canvas);
                    pause(canvas)?;
                }
            }
        }
        for loaded in self.recordings {
            self.paint_counters(loaded, canvas, pause)?;
        }
        Ok(())
    }

    fn name(&self, track: Track) -> String {
        match track {
            Track::Steps => "Steps".to_owned(),
            Track::Extra(_, name) => name.to_owned(),
            Track::Thread { is_background: true, id } => numbered("Thread", id),
            Track::Thread { is_background: false, id } => numbered("Thread", id) + " (main)",
            Track::StackSamples { of_worker: false } => "Python samples".to_owned(),
            Track::StackSamples { of_worker: true } => "Python samples of a loader's worker".to_owned(),
            Track::Syncs => "Synchronisation".to_owned(),
            Track::Collectives { group: None } => "Collectives".to_owned(),
            Track::Collectives { group: Some(name) } => {
                let group = self.recordings.iter().find_map(|loaded| loaded.process.groups.get(name));
                let facts = group.into_iter().flat_map(|group| [&group.description, &group.backend]).flatten();
                match facts.map(String::as_str).collect::<Vec<_>>().join(", ") {
                    facts if facts.is_empty() => format!("Collectives of group {name}"),
                    facts => format!("Collectives of group {name} ({facts})"),
                }
            }
            Track::Stream { device, id } => format!("{} {}", numbered("GPU", device), numbered("stream", id)),
        }
    }

    fn paint_slice(&self, extent: Extent, item: Item, arguments: &mut Arguments<'a>, canvas: &mut impl Canvas) {
        let find = |At { recording, row }| (&self.recordings[recording as usize], row as usize);
        arguments.clear();
        let step_name;
        let (name, category, origin) = match item {
            Item::Step(at) => {
                let (loaded, at) = find(at);
                let row = loaded.tables.steps.row(at);
                step_name = numbered("Step", row.step);
                (step_name.as_str(), "step", self.describe(loaded, &row, arguments))
            }
            Item::Span(at) => {
                let (loaded, at) = find(at);
                let row = loaded.tables.spans.row(at);
                let names = &loaded.tables.names;
                (&names[row.name], &names[row.kind], self.describe(loaded, &row, arguments))
            }
            Item::Kernel(at) => {
                let (loaded, at) = find(at);
                let row = loaded.tables.kernels.row(at);
                let names = &loaded.tables.names;
                (&names[row.name], &names[row.kind], self.describe(loaded, &row, arguments))
            }
            Item::Collective(at) => {
                let (loaded, at) = find(at);
                let row = loaded.tables.collectives.row(at);
                (&loaded.tables.names[row.op], "collective", self.describe(loaded, &row, arguments))
            }
            Item::Sync(at) => {
                let (loaded, at) = find(at);
                let row = loaded.tables.syncs.row(at);
                (&loaded.tables.names[row.kind], "sync", self.describe(loaded, &row, arguments))
            }
            Item::StackSample(at) => {
                let (loaded, at) = find(at);
                let row = loaded.tables.stack_samples.row(at);
                let innermost = loaded.tables.names[row.stack].lines().next_back().unwrap_or_default();
                (innermost, "sample", self.describe(loaded, &row, arguments))
            }
            Item::Extra { track, slice } => {
                let ExtraSlice { name, category, step, .. } =
                    &self.job.overlay.tracks[track as usize].slices[slice as usize];
                arguments.extend(step.map(|step| ("step", Argument::Integer(step))));
                (name.as_str(), category.as_str(), None)
            }
        };
        let flows = self.flows.get(&item).map_or(&[][..], Vec::as_slice);
        canvas.slice(&Slice { name, category, extent, arguments, flows, origin });
    }

    fn describe<R: Row>(&self, loaded: &'a Loaded, row: &R, arguments: &mut Arguments<'a>) -> Option<Origin> {
        row.each(|column, value| {
            let argument = match value {
                Value::Integer(number) => Argument::Integer(number),
                Value::Time(time) => Argument::Time(loaded.clock.apply(time)),
                Value::Text(id) if column == "args" => Argument::Object(&loaded.tables.names[id]),
                Value::Text(id) => Argument::Text(&loaded.tables.names[id]),
            };
            arguments.push((column, argument));
        });
        if row.start().is_none() {
            arguments.push(("start_seen", Argument::False));
            arguments.extend(row.duration().map(|duration| ("duration_ns", Argument::Integer(duration.0))));
        }
        if row.duration().is_none() {
            arguments.push(("end_seen", Argument::False));
        }
        Some(self.origin::<R>(loaded))
    }

    fn origin<R: Row>(&self, loaded: &Loaded) -> Origin {
        Origin { table: R::TABLE, process: self.survey.places[&loaded.index] }
    }

    fn paint_counters<C: Canvas>(&self, loaded: &Loaded, canvas: &mut C, pause: &mut Pause<C>) -> Result<(), Error> {
        let tables = &loaded.tables;
        for row in tables.steps.rows() {
            let series = [("allocated_bytes", row.memory_allocated_bytes), ("peak_bytes", row.memory_peak_bytes)];
            let series: Vec<_> = series.into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
            if !series.is_empty()
                && let Some(duration) = row.duration_ns
            {
                let subject = "GPU memory at step ends";
                let time = loaded.clock.apply(row.start_ns + duration);
                canvas.reading(&Reading { subject, time, series: &series, others: &[], origin: None });
            }
        }
        let memory = |device: Option<i32>| device.map_or("Host memory".to_owned(), |at| format!("GPU {at} memory"));
        self.paint_readings(loaded, &tables.allocations, |row| memory(row.device), canvas, pause)?;
        self.paint_readings(loaded, &tables.live_blocks, |row| memory(row.device), canvas, pause)?;
        self.paint_readings(loaded, &tables.device_samples, |row| format!("GPU {}", row.device), canvas, pause)?;
        self.paint_readings(loaded, &tables.thread_times, |row| format!("Thread {}", row.thread), canvas, pause)
    }

    fn paint_readings<T: Table<Row: Row>, C: Canvas>(
        &self,
        loaded: &Loaded,
        table: &T,
        subject: impl Fn(&T::Row) -> String,
        canvas: &mut C,
        pause: &mut Pause<C>,
    ) -> Result<(), Error> {
        let origin = Some(self.origin::<T::Row>(loaded));
        let mut series = Vec::new();
        let mut others = Vec::new();
        for row in table.rows() {
            series.clear();
            others.clear();
            row.each(|column, value| match value {
                Value::Integer(number) if SERIES.contains(&column) => series.push((column, number)),
                Value::Integer(number) => others.push((column, Argument::Integer(number))),
                Value::Text(text) => others.push((column, Argument::Text(&loaded.tables.names[text]))),
                Value::Time(_) => {}
            });
            let time = loaded.clock.apply(row.start().unwrap_or_default());
            canvas.reading(&Reading { subject: &subject(&row), time, series: &series, others: &others, origin });
            pause(canvas)?;
        }
        Ok(())
    }
}

type Arguments<'a> = Vec<(&'static str, Argument<'a>)>;

fn numbered(word: &str, number: Option<impl std::fmt::Display>) -> String {
    number.map_or(word.to_owned(), |number| format!("{word} {number}"))
}
