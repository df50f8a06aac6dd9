//! Picks out what each card is about, among the things that a step's view has.

use std::collections::BTreeSet;

use marey_diagnose::Place;
use marey_format::internal::{Nanos, matches};
use marey_graph::{Error, Intervals, JobTime, TimeKind, length};
use marey_text::readable;

use super::bands::Bands;
use super::items::Itemizer;
use super::scale::{Ruler, Texts};
use crate::data::{Band, Cell, Gap, GapCause, Highlight, Row, StackBar, Ticks};
use crate::scene::{HostCall, Member, Scene, frame_in_words};
use crate::subjects::{Subject, Topic, WorkTest};

/// A function that is under way for this share of a step, such as the training loop, singles nothing out.
const MOST_OF_A_STEP: f64 = 0.8;
const NAMED_PLACES: usize = 3;

/// A row, with what was worked out for it and did not go into the page.
pub(super) struct DrawnRow<'a> {
    pub row: Row<'a>,
    pub first_member: Member,
    pub python: Vec<HostCall<'a>>,
    pub spans: Vec<HostCall<'a>>,
}

pub(super) struct Picker<'v, 'a> {
    pub scene: &'a Scene<'a>,
    pub itemizer: &'v Itemizer<'a>,
    pub bands: &'v Bands<'a>,
    pub rows: &'v [DrawnRow<'a>],
    pub texts: &'v Texts<'a>,
    pub ruler: Ruler,
}

impl<'v, 'a> Picker<'v, 'a> {
    /// The first of the topic's subjects that the step has any of.
    pub(super) fn pick(&self, topic: &Topic) -> Result<Option<Highlight>, Error> {
        let is_concerned = |rank: &i32| topic.ranks.is_empty() || topic.ranks.iter().any(|own| own.0 == *rank);
        let positions = (0..self.rows.len()).filter(|&row| self.rows[row].row.ranks.iter().any(is_concerned));
        let positions: Vec<_> = positions.collect();
        let rows: Vec<_> = positions.iter().map(|&row| &self.rows[row]).collect();
        for (choice, subject) in topic.subjects.iter().enumerate() {
            let mut highlight = self.highlight(subject, topic.places, &rows)?;
            highlight.time = rows.iter().map(|drawn| time_in(&highlight, &drawn.row)).max().unwrap_or(0);
            if highlight.time > 0 {
                return Ok(Some(Highlight {
                    rows: positions.into_iter().map(Into::into).collect(),
                    choice,
                    ..highlight
                }));
            }
        }
        Ok(None)
    }

    fn highlight(&self, subject: &Subject, places: &[Place], rows: &[&DrawnRow<'a>]) -> Result<Highlight, Error> {
        let of_cells = |words: &str, is_wanted: &dyn Fn(&Band, &Cell) -> bool| {
            let cells = rows.iter().flat_map(|drawn| &drawn.row.cells);
            let wanted = cells.filter(|cell| is_wanted(&self.bands.bands[cell.band], cell));
            Highlight { bands: wanted.map(|cell| cell.band).collect(), ..Highlight::named(words) }
        };
        Ok(match *subject {
            Subject::Host(words, kinds) => {
                Highlight { host_kinds: kinds.to_vec(), ..of_cells(words, &|band, _| kinds.contains(&band.kind)) }
            }
            Subject::IdleForHost => {
                Highlight { has_idle_gaps: true, ..Highlight::named("the gaps in which the GPU waits for the host") }
            }
            Subject::Calls(words, is_wanted) => {
                of_cells(words, &|band, _| band.kind == TimeKind::Transfer && is_wanted(&self.texts.list[band.label]))
            }
            Subject::Waits => of_cells("the collectives in which ranks wait", &|_, cell| cell.wait > Some(0)),
            Subject::WaitsForLateRanks => {
                let late = &self.scene.analysis.stragglers.late_ranks;
                let is_for_late = |cell: &Cell| late.iter().any(|rank| Some(rank.0) == cell.origin.or(cell.last));
                of_cells("the waits for the late ranks", &|_, cell| cell.wait > Some(0) && is_for_late(cell))
            }
            Subject::Work(words, is_wanted) => of_cells(words, &|band, cell| {
                let (operator, name) = (&self.texts.list[band.label], &self.texts.list[cell.name]);
                is_work(band.kind) && is_wanted(band.kind, operator, name)
            }),
            Subject::WorkAtPlaces(words, is_wanted) => self.work_at_places(words, is_wanted, places, rows)?,
            Subject::PlacesOrUntraced if places.iter().all(|place| place.file.is_none()) => {
                let Highlight { words, frames, .. } = self.calls_of_places(places, rows);
                let words =
                    if frames.is_empty() { "untraced time".to_owned() } else { format!("untraced time, and {words}") };
                let host_kinds = vec![TimeKind::Untraced];
                Highlight { frames, host_kinds, ..of_cells(&words, &|band, _| band.kind == TimeKind::Untraced) }
            }
            Subject::Places | Subject::PlacesOrUntraced => self.calls_of_places(places, rows),
            Subject::Annotations(start) => {
                let names = rows.iter().flat_map(|drawn| &drawn.spans).map(|call| call.frame.name);
                let frames = names.filter(|name| name.starts_with(start)).filter_map(|name| self.texts.find(name));
                Highlight { frames: frames.collect(), ..Highlight::named(&format!("the calls of {start}")) }
            }
        })
    }

    fn calls_of_places(&self, places: &[Place], rows: &[&DrawnRow<'a>]) -> Highlight {
        let mut frames = BTreeSet::new();
        let mut found = Vec::new();
        for place in self.without_loops(places, rows) {
            let calls = rows.iter().flat_map(|drawn| calls_of(place, drawn));
            let texts: BTreeSet<_> = calls.filter_map(|call| self.texts.find(&frame_in_words(call.frame))).collect();
            if !texts.is_empty() {
                found.push(place);
                frames.extend(texts);
            }
        }
        Highlight { frames, ..Highlight::named(&format!("the calls of {}", in_words(&found))) }
    }

    /// One rank's stacks stand for the others', since a band is the same operation on all.
    fn work_at_places(
        &self,
        words: &str,
        is_wanted: WorkTest,
        places: &[Place],
        rows: &[&DrawnRow<'a>],
    ) -> Result<Highlight, Error> {
        let places = self.without_loops(places, rows);
        let mut bands = BTreeSet::new();
        let mut found = BTreeSet::new();
        for drawn in rows.iter().filter(|drawn| drawn.row.ranks.len() == 1) {
            // Samples are too far apart to say which function launched a kernel.
            let is_exact = !self.scene.job.process(drawn.first_member.process).load_detail()?.has_sampled_stacks();
            let mut items = self.itemizer.items(&drawn.first_member)?;
            items.retain(|item| is_work(item.key.kind) && is_wanted(item.key.kind, item.key.label, item.name));
            for (position, place) in places.iter().enumerate().filter(|(_, place)| is_exact || place.file.is_none()) {
                let times: Intervals<JobTime> = calls_of(place, drawn).map(|call| call.time.clone()).collect();
                for item in &items {
                    let is_there = match place.file {
                        Some(_) => times.position_at(item.asked_at).is_some(),
                        None => is_span(place, item.key.label, item.module),
                    };
                    if is_there {
                        found.insert(position);
                        bands.extend(self.bands.indices.get(&item.key));
                    }
                }
            }
            if !bands.is_empty() {
                break;
            }
        }
        let found: Vec<_> = found.into_iter().map(|position| places[position]).collect();
        Ok(Highlight { bands, ..Highlight::named(&format!("{words}, in {}", in_words(&found))) })
    }

    fn without_loops<'p>(&self, places: &'p [Place], rows: &[&DrawnRow<'a>]) -> Vec<&'p Place> {
        let is_loop = |place: &Place| {
            rows.iter().any(|drawn| {
                let times: Intervals<JobTime> = calls_of(place, drawn).map(|call| call.time.clone()).collect();
                let time: Nanos = times.iter().map(|time| length(&time)).sum();
                self.ruler.ticks(time) as f64 > self.ruler.step_over(1) as f64 * MOST_OF_A_STEP
            })
        };
        let narrow: Vec<_> = places.iter().filter(|place| !is_loop(place)).collect();
        if narrow.is_empty() { places.iter().collect() } else { narrow }
    }
}

fn is_work(kind: TimeKind) -> bool {
    matches!(kind, TimeKind::Compute | TimeKind::Memory)
}

/// The calls of a place's function, or else of its span.
fn calls_of<'r, 'a>(place: &'r Place, drawn: &'r DrawnRow<'a>) -> impl Iterator<Item = &'r HostCall<'a>> {
    let calls = if place.file.is_some() { &drawn.python } else { &drawn.spans };
    calls.iter().filter(move |HostCall { frame, .. }| match &place.file {
        Some(file) => {
            frame.name == place.name && frame.file == Some(file) && (frame.line.is_none() || frame.line == place.line)
        }
        None => is_span(place, frame.name, None),
    })
}

/// A place that is no function reads like `aten::mm` or `aten::mm in layers.*.mlp`.
fn is_span(place: &Place, name: &str, module: Option<&str>) -> bool {
    let (own_name, own_module) = place.name.rsplit_once(" in ").unwrap_or((&place.name, "*"));
    let is_shortened = name.starts_with("void ") || name.starts_with("autograd::");
    let is_named = own_name == name || (is_shortened && own_name == readable(name));
    place.name == name || (is_named && module.is_none_or(|module| matches(own_module, module)))
}

fn in_words(places: &[&Place]) -> String {
    let names: Vec<_> = places.iter().take(NAMED_PLACES).map(|place| place.name.as_str()).collect();
    match places.len() - names.len() {
        0 => names.join(", "),
        more => format!("{} and {more} more", names.join(", ")),
    }
}

/// The time of what is picked out in a row. Time that is picked out twice counts twice.
fn time_in(highlight: &Highlight, row: &Row) -> Ticks {
    let cells = row.cells.iter().filter(|cell| highlight.bands.contains(&cell.band));
    let host_bars = row.host_bars.iter().filter(|bar| highlight.host_kinds.contains(&bar.kind));
    let mut time = cells.map(|cell| cell.length).chain(host_bars.map(|bar| bar.length)).sum();
    for &StackBar(_, name, _, length) in row.python.iter().chain(&row.spans) {
        if highlight.frames.contains(&name) {
            time += length;
        }
    }
    for &Gap(_, length, cause) in &row.gaps {
        if highlight.has_idle_gaps && cause == GapCause::Host {
            time += length;
        }
    }
    time
}
