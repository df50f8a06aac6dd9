//! Bands, each one operation on all ranks, and their cells in the rows.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use marey_graph::{CollectiveIndex, Error, JobTime, Pattern, RankNumber, TiVec, TimeKind, length, median, ti_vec};
use rustc_hash::FxHashMap;

use super::items::{Item, Itemizer, Key};
use super::scale::{Ruler, Texts};
use crate::data::{Band, BandIndex, Cell, CellIndex, CellPlace, Envelope, Message, RowIndex, TextIndex, Ticks};
use crate::scene::{Member, StepWaits, Wait};

#[derive(Default)]
pub(super) struct Bands<'a> {
    pub bands: TiVec<BandIndex, Band>,
    pub indices: FxHashMap<Key<'a>, BandIndex>,
    /// Each row's work and then its calls, both in the order of their starts.
    pub cells: TiVec<RowIndex, TiVec<CellIndex, Cell>>,
    pub messages: BTreeSet<Message>,
    stages: TiVec<BandIndex, usize>,
    /// For each row, where its cell of each band is.
    places: TiVec<RowIndex, FxHashMap<BandIndex, CellIndex>>,
}

/// One rank's part in a cell.
struct Sample {
    rank: RankNumber,
    name: TextIndex,
    start: JobTime,
    end: JobTime,
    /// Set for a call that was matched with other ranks'.
    arrival: Option<LastArrival>,
}

struct LastArrival {
    transfer_start: JobTime,
    rank: RankNumber,
    origin: RankNumber,
    /// Empty if the collective did not hold the rank up.
    wait: Range<JobTime>,
}

/// Where the two ends of a message are drawn.
#[derive(Default)]
struct MessageEnds {
    send: Option<(RowIndex, BandIndex)>,
    receive: Option<(RowIndex, BandIndex)>,
}

impl<'a> Bands<'a> {
    pub(super) fn new(
        itemizer: &Itemizer<'a>,
        rows: &[Vec<Member>],
        waits: &StepWaits,
        ruler: Ruler,
        texts: &mut Texts<'a>,
    ) -> Result<Self, Error> {
        let mut bands = Self::default();
        let mut messages = BTreeMap::new();
        for members in rows {
            bands.add_row(itemizer, members, waits, ruler, texts, &mut messages)?;
        }
        let place = |(row, band): (RowIndex, BandIndex)| CellPlace(row, bands.places[row][&band]);
        let whole = messages.into_values().filter_map(|ends| Some(Message(place(ends.send?), place(ends.receive?))));
        bands.messages = whole.collect();
        bands.measure_usual_lengths(rows);
        bands.mark_outliers(ruler);
        bands.measure_gaps();
        Ok(bands)
    }

    fn add_row(
        &mut self,
        itemizer: &Itemizer<'a>,
        members: &[Member],
        waits: &StepWaits,
        ruler: Ruler,
        texts: &mut Texts<'a>,
        messages: &mut BTreeMap<CollectiveIndex, MessageEnds>,
    ) -> Result<(), Error> {
        let row = self.cells.next_key();
        // Several items of one rank may have one band, and then each repeat gets a cell.
        let mut samples = BTreeMap::<(BandIndex, usize), Vec<Sample>>::new();
        for member in members {
            let mut repeats = FxHashMap::<BandIndex, usize>::default();
            let waits: FxHashMap<_, &Wait> = waits.of(member.process).iter().map(|wait| (wait.call, wait)).collect();
            for item in itemizer.items(member)? {
                let band = self.band_of(&item, texts);
                let mut arrival = None;
                if let Some(call) =
                    item.call.filter(|call| call.collective.is_matched && call.collective.members.len() > 1)
                {
                    let wait = waits.get(&call.own.index);
                    let rank = wait.map_or(call.collective.last_to_arrive(), |wait| wait.late_rank);
                    arrival = Some(LastArrival {
                        transfer_start: call.own.transfer_start,
                        rank,
                        origin: wait.map_or(rank, |wait| wait.origin),
                        wait: wait.map_or(item.time.start..item.time.start, |wait| wait.time.clone()),
                    });
                    match call.own.call.pattern {
                        Pattern::Send => messages.entry(call.collective.index).or_default().send = Some((row, band)),
                        Pattern::Receive => {
                            messages.entry(call.collective.index).or_default().receive = Some((row, band))
                        }
                        Pattern::Barrier | Pattern::Rooted => {}
                    }
                }
                let name = texts.index(item.name);
                let sample = Sample { rank: member.rank, name, start: item.time.start, end: item.time.end, arrival };
                let repeat = repeats.entry(band).or_default();
                samples.entry((band, *repeat)).or_default().push(sample);
                *repeat += 1;
            }
        }
        let mut cells: TiVec<CellIndex, _> =
            samples.iter().map(|(&(band, _), samples)| cell(band, samples, ruler)).collect();
        cells.sort_by_key(|cell| (self.bands[cell.band].kind == TimeKind::Transfer, cell.start));
        self.places.push(cells.iter_enumerated().map(|(index, cell)| (cell.band, index)).collect());
        self.cells.push(cells);
        Ok(())
    }

    fn band_of(&mut self, item: &Item<'a>, texts: &mut Texts<'a>) -> BandIndex {
        *self.indices.entry(item.key).or_insert_with(|| {
            self.stages.push(item.key.stage);
            self.bands.push_and_get_key(Band {
                kind: item.key.kind,
                label: texts.index(item.key.label),
                module: item.module.map(|module| texts.index(module)),
                usual: 0,
                gap: None,
                bytes: item.call.and_then(|call| call.own.call.bytes),
            })
        })
    }

    fn measure_usual_lengths(&mut self, rows: &[Vec<Member>]) {
        let mut lengths: TiVec<BandIndex, Vec<Ticks>> = ti_vec![Vec::new(); self.bands.len()];
        for cell in self.cells.iter().flatten() {
            lengths[cell.band].push(cell.length);
        }
        for (band, mut lengths) in lengths.into_iter_enumerated() {
            // A row that lacks a pause has spent no time on it.
            if self.bands[band].kind.is_pause() {
                let rows_in_stage = rows.iter().filter(|row| row[0].stage == self.stages[band]).count();
                lengths.resize(rows_in_stage.max(lengths.len()), 0);
            }
            self.bands[band].usual = median(lengths).unwrap_or(0);
        }
    }

    /// An outlier takes twice as long as in the median row, and longer by at least a thousandth of the step.
    fn mark_outliers(&mut self, ruler: Ruler) {
        let least = ruler.step_over(1000);
        for cell in self.cells.iter_mut().flatten() {
            let band = &self.bands[cell.band];
            let longest = cell.envelope.as_ref().map_or(cell.length, |envelope| envelope.longest);
            cell.outlier = band.kind != TimeKind::Transfer && longest - band.usual > band.usual.max(least);
        }
    }

    fn measure_gaps(&mut self) {
        for band in self.bands.keys() {
            if let Some(previous) = band.previous()
                && self.may_merge(previous)
                && self.may_merge(band)
            {
                let gap_in = |row| {
                    let before = self.cell_in(row, previous)?;
                    Some((self.cell_in(row, band)?.start - before.start - before.length).abs())
                };
                self.bands[band].gap = self.cells.keys().filter_map(gap_in).max();
            }
        }
    }

    fn may_merge(&self, band: BandIndex) -> bool {
        let is_work = matches!(self.bands[band].kind, TimeKind::Compute | TimeKind::Memory);
        is_work && !self.cells.keys().filter_map(|row| self.cell_in(row, band)).any(|cell| cell.outlier)
    }

    fn cell_in(&self, row: RowIndex, band: BandIndex) -> Option<&Cell> {
        Some(&self.cells[row][*self.places[row].get(&band)?])
    }
}

fn cell(band: BandIndex, samples: &[Sample], ruler: Ruler) -> Cell {
    let middle = |moment: fn(&Sample) -> JobTime| ruler.at(median(samples.iter().map(moment)).unwrap_or_default());
    let start = middle(|sample| sample.start);
    let end = middle(|sample| sample.end);
    let mut cell = Cell {
        band,
        name: samples[0].name,
        start,
        length: end - start,
        pending: None,
        wait: None,
        wait_offset: None,
        last: None,
        origin: None,
        has_other_origins: false,
        envelope: None,
        outlier: false,
    };
    let arrivals = || samples.iter().filter_map(|sample| sample.arrival.as_ref());
    if let Some(longest) = arrivals().max_by_key(|arrival| length(&arrival.wait)) {
        let middle = |moment: fn(&LastArrival) -> JobTime| ruler.at(median(arrivals().map(moment)).unwrap_or_default());
        let wait_start = middle(|arrival| arrival.wait.start);
        let wait = middle(|arrival| arrival.wait.end) - wait_start;
        cell.pending = Some((middle(|arrival| arrival.transfer_start) - start).min(cell.length));
        cell.wait = Some(wait);
        cell.wait_offset = (wait > 0 && wait_start != start).then_some(wait_start - start);
        cell.last = Some(longest.rank.0);
        cell.origin = (longest.origin != longest.rank).then_some(longest.origin.0);
        cell.has_other_origins = arrivals().any(|other| !other.wait.is_empty() && other.origin != longest.origin);
    }
    if samples.len() > 1
        && let Some(longest) = samples.iter().max_by_key(|sample| sample.end - sample.start)
    {
        cell.envelope = Some(Envelope {
            before: samples.iter().map(|sample| start - ruler.at(sample.start)).max().unwrap_or(0),
            after: samples.iter().map(|sample| ruler.at(sample.end) - end).max().unwrap_or(0),
            longest: ruler.ticks(longest.end - longest.start),
            longest_rank: longest.rank.0,
        });
    }
    cell
}
