//! Bands, each one operation on all ranks, and their cells in the rows.

use std::collections::{BTreeMap, BTreeSet};

use marey_format::internal::Nanos;
use marey_graph::{BarKind, JobTime, Pattern, median};
use rustc_hash::FxHashMap;
use serde::Serialize;

use super::items::{Item, Itemizer, Key};
use super::{Ruler, Texts, Ticks};
use crate::scene::{Member, Scene};

#[derive(Serialize)]
pub(crate) struct Band {
    kind: BarKind,
    label: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    module: Option<usize>,
    /// Its length in the median row. A pause that most rows lack has none.
    pub usual: Ticks,
    /// If it may merge with the band before it, the widest gap between them.
    #[serde(skip_serializing_if = "Option::is_none")]
    gap: Option<Ticks>,
    /// Its place in the execution flow.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub leaf: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    bytes: Option<i64>,
    #[serde(skip)]
    stage: usize,
}

/// In a row of several ranks, times are medians.
#[derive(Serialize)]
pub(crate) struct Cell {
    band: usize,
    name: usize,
    pub start: Ticks,
    length: Ticks,
    /// Of a matched communication: how much of it was waiting, and who came last.
    #[serde(skip_serializing_if = "Option::is_none")]
    wait: Option<Ticks>,
    #[serde(skip_serializing_if = "Option::is_none")]
    last: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    envelope: Option<Envelope>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    outlier: bool,
}

#[derive(Serialize)]
struct Envelope {
    /// How far the earliest start and the latest end lie outside the cell.
    before: Ticks,
    after: Ticks,
    longest: Ticks,
    longest_rank: i32,
}

/// A message, from a row and a cell in it to another.
pub(crate) type Message = [(usize, usize); 2];

pub(crate) struct Bands<'a> {
    pub bands: Vec<Band>,
    pub indices: FxHashMap<Key<'a>, usize>,
    /// By row: its work, then its communications, each in order of their starts.
    pub cells: Vec<Vec<Cell>>,
    pub messages: BTreeSet<Message>,
}

struct Sample {
    rank: i32,
    name: usize,
    start: JobTime,
    end: JobTime,
    /// When the transfer began, and who came last.
    met: Option<(JobTime, i32)>,
}

impl<'a> Bands<'a> {
    pub(crate) fn of(
        scene: &Scene,
        itemizer: &Itemizer<'a>,
        rows: &[Vec<Member>],
        ruler: Ruler,
        texts: &mut Texts<'a>,
    ) -> Self {
        let mut all = Self { bands: Vec::new(), indices: <_>::default(), cells: Vec::new(), messages: BTreeSet::new() };
        let mut ends = BTreeMap::<usize, [Option<(usize, usize)>; 2]>::new();
        for (index, row) in rows.iter().enumerate() {
            // Several items of one rank may have one band, and then each gets a cell.
            let mut samples = BTreeMap::<(usize, usize), Vec<Sample>>::new();
            for member in row {
                let mut repeats = FxHashMap::<usize, usize>::default();
                for item in itemizer.items(member) {
                    let band = all.band_of(&item, texts);
                    let repeat = *repeats.entry(band).and_modify(|count| *count += 1).or_default();
                    let mut met = None;
                    if let Some((communication, call)) = item.call
                        && scene.communications[communication].is_matched
                        && let [_, .., last] = &scene.communications[communication].members[..]
                    {
                        met = Some((call.transfer_start, last.rank));
                        if call.call.pattern.is_message() {
                            let side = usize::from(call.call.pattern == Pattern::Receive);
                            ends.entry(communication).or_default()[side] = Some((index, band));
                        }
                    }
                    let (name, start, end) = (texts.index(item.name), item.time.start, item.time.end);
                    samples.entry((band, repeat)).or_default().push(Sample {
                        rank: member.rank,
                        name,
                        start,
                        end,
                        met,
                    });
                }
            }
            let mut cells: Vec<_> =
                samples.iter().map(|(&(band, _), samples)| Cell::of(band, samples, ruler)).collect();
            cells.sort_by_key(|cell| (all.bands[cell.band].kind == BarKind::Transfer, cell.start));
            all.cells.push(cells);
        }
        let places: Vec<FxHashMap<_, _>> = all
            .cells
            .iter()
            .map(|cells| cells.iter().enumerate().map(|(at, cell)| (cell.band, at)).collect())
            .collect();
        let place = |end: Option<(usize, usize)>| end.map(|(row, band)| (row, places[row][&band]));
        all.messages = ends.into_values().filter_map(|[from, to]| Some([place(from)?, place(to)?])).collect();
        all.mark_outliers(rows, ruler);
        all.measure_gaps(&places);
        all
    }

    fn band_of(&mut self, Item { key, module, call, .. }: &Item<'a>, texts: &mut Texts<'a>) -> usize {
        *self.indices.entry(*key).or_insert_with(|| {
            self.bands.push(Band {
                kind: key.kind,
                label: texts.index(key.label),
                module: module.map(|module| texts.index(module)),
                usual: 0,
                gap: None,
                leaf: None,
                bytes: call.and_then(|(_, call)| call.call.bytes),
                stage: key.stage,
            });
            self.bands.len() - 1
        })
    }

    /// An outlier takes twice as long as in the median row, and that is a thousandth of the step or more.
    fn mark_outliers(&mut self, rows: &[Vec<Member>], ruler: Ruler) {
        let mut lengths = vec![Vec::new(); self.bands.len()];
        self.cells.iter().flatten().for_each(|cell| lengths[cell.band].push(cell.length));
        for (band, mut lengths) in self.bands.iter_mut().zip(lengths) {
            if band.kind.is_pause() {
                let peers = rows.iter().filter(|row| row[0].stage == band.stage).count();
                lengths.resize(peers.max(lengths.len()), 0);
            }
            band.usual = median(lengths).unwrap_or(0);
        }
        let least = ruler.ticks(Nanos(ruler.step.0 / 1000));
        for cell in self.cells.iter_mut().flatten() {
            let (band, longest) = (&self.bands[cell.band], cell.envelope.as_ref().map_or(cell.length, |it| it.longest));
            cell.outlier = band.kind != BarKind::Transfer && longest - band.usual > band.usual.max(least);
        }
    }

    fn measure_gaps(&mut self, places: &[FxHashMap<usize, usize>]) {
        let is_work = |band: &Band| matches!(band.kind, BarKind::Compute | BarKind::Memory);
        for band in 1..self.bands.len() {
            let pairs =
                self.cells.iter().zip(places).filter_map(|(cells, places)| {
                    Some((&cells[*places.get(&(band - 1))?], &cells[*places.get(&band)?]))
                });
            let has_outlier = |band: usize| {
                self.cells
                    .iter()
                    .zip(places)
                    .any(|(cells, places)| places.get(&band).is_some_and(|&at| cells[at].outlier))
            };
            if (band - 1..=band).all(|at| is_work(&self.bands[at]) && !has_outlier(at)) {
                self.bands[band].gap =
                    pairs.map(|(before, own)| (own.start - before.start - before.length).abs()).max();
            }
        }
    }
}

impl Cell {
    fn of(band: usize, samples: &[Sample], ruler: Ruler) -> Self {
        let middle = |time: &dyn Fn(&Sample) -> JobTime| ruler.at(median(samples.iter().map(time)).unwrap_or_default());
        let (start, end) = (middle(&|it| it.start), middle(&|it| it.end));
        let latest_met = samples.iter().filter_map(|sample| sample.met).max();
        let envelope =
            samples.iter().max_by_key(|it| it.end - it.start).filter(|_| samples.len() > 1).map(|longest| Envelope {
                before: samples.iter().map(|it| start - ruler.at(it.start)).max().unwrap_or(0),
                after: samples.iter().map(|it| ruler.at(it.end) - end).max().unwrap_or(0),
                longest: ruler.ticks(longest.end - longest.start),
                longest_rank: longest.rank,
            });
        Self {
            band,
            name: samples[0].name,
            start,
            length: end - start,
            wait: latest_met.map(|_| (middle(&|it| it.met.map_or(it.start, |met| met.0)) - start).min(end - start)),
            last: latest_met.map(|(_, rank)| rank),
            envelope,
            outlier: false,
        }
    }
}
