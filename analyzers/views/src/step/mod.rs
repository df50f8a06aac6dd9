//! One step, as the Marey graph and the execution flow show it.

pub(crate) mod bands;
pub(crate) mod items;
mod overlays;

use std::collections::BTreeSet;

use marey_format::internal::Nanos;
use marey_graph::JobTime;
use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::flow::{Lane, lanes};
use crate::rows::{label, marey_rows};
use crate::scene::{Member, Scene};
use crate::tables::shortened;
use bands::{Band, Bands, Cell, Message};
use items::Itemizer;
pub(crate) use overlays::Extras;
use overlays::{Ghost, HostBar, PathView};

/// A length, or a time since the step began. Digits finer than anyone can zoom would only make the file large.
pub(crate) type Ticks = i64;

#[derive(Clone, Copy)]
pub(crate) struct Ruler {
    start: JobTime,
    step: Nanos,
    tick: Nanos,
}

impl Ruler {
    pub(crate) fn ticks(self, length: Nanos) -> Ticks {
        length.0.div_euclid(self.tick.0)
    }

    fn at(self, time: JobTime) -> Ticks {
        self.ticks(time - self.start)
    }
}

#[derive(Default)]
pub(crate) struct Texts<'a> {
    list: Vec<&'a str>,
    indices: FxHashMap<&'a str, usize>,
}

impl<'a> Texts<'a> {
    fn index(&mut self, text: &'a str) -> usize {
        *self.indices.entry(text).or_insert_with(|| {
            self.list.push(shortened(text));
            self.list.len() - 1
        })
    }
}

#[derive(Serialize)]
pub(crate) struct StepView<'a> {
    step: i64,
    steady: bool,
    has_operators: bool,
    tick_ns: Nanos,
    /// A rank that is ahead begins before the step does.
    start: Ticks,
    end: Ticks,
    texts: Vec<&'a str>,
    bands: Vec<Band>,
    rows: Vec<Row<'a>>,
    messages: BTreeSet<Message>,
    path: PathView,
    ghosts: Vec<Ghost>,
    flow: Vec<Lane>,
    #[serde(skip)]
    pub left_out: Vec<&'static str>,
}

#[derive(Serialize)]
struct Row<'a> {
    label: String,
    ranks: Vec<i32>,
    stage: Option<usize>,
    host: Option<&'a str>,
    /// It is in a finding, or where there is none, much of this step's waiting began with it.
    late: bool,
    /// The longest of its ranks'.
    wait_ns: Nanos,
    cells: Vec<Cell>,
    host_bars: Vec<HostBar>,
    memory: Vec<(Ticks, i64)>,
    flops: Vec<(Ticks, Ticks, f32)>,
}

impl<'a> StepView<'a> {
    pub(crate) fn of(scene: &'a Scene<'a>, extras: &Extras, step: usize) -> Self {
        let (time, length, members) =
            (scene.job.recorded.step_time(step), scene.duration(step), marey_rows(scene, step));
        let tick = Nanos(10_i64.pow((length.0 / 500_000).max(1).ilog10()));
        let (ruler, mut texts) = (Ruler { start: time.start, step: length, tick }, Texts::default());
        let itemizer = Itemizer::new(scene, step, &members);
        let mut bands = Bands::of(scene, &itemizer, &members, ruler, &mut texts);
        let flow = lanes(scene, step, &itemizer, &mut bands, ruler);
        let end = ruler.at(time.end).max(1);
        // With no communication to hold it, a rank may be any distance ahead.
        let start = bands.cells.iter().flatten().map(|cell| cell.start).min().unwrap_or(0).clamp(-end / 2, 0);
        let shown = time.start + Nanos(start * tick.0)..time.end;

        let late = late_ranks(scene, step);
        let row = |(row, cells): (&Vec<Member>, _)| {
            let alone = row.first().filter(|_| row.len() == 1);
            let host = scene.host(row[0].part);
            Row {
                label: label(row.iter().map(|member| member.rank)),
                ranks: row.iter().map(|member| member.rank).collect(),
                stage: scene.has_stages().then_some(row[0].stage),
                host: host.filter(|_| row.iter().all(|member| scene.host(member.part) == host)),
                late: row.iter().filter(|member| late.contains(&member.rank)).count() * 2 > row.len(),
                wait_ns: row.iter().map(|member| member.waiting.wait).max().unwrap_or_default(),
                cells,
                host_bars: alone
                    .map(|member| overlays::host_lane(scene, member, shown.clone(), ruler, &mut texts))
                    .unwrap_or_default(),
                memory: alone.map(|member| extras.memory(scene, member, ruler)).unwrap_or_default(),
                flops: alone.map(|member| extras.flops(scene, member, ruler)).unwrap_or_default(),
            }
        };
        let rows: Vec<_> = members.iter().zip(bands.cells).map(row).collect();

        let folded = "The Marey graph folds ranks into rows, which show their median and envelope, and no host, memory \
                      or FLOP/s. The most blamed ranks keep rows of their own.";
        let joined = "Steps with very many operations have the short ones joined.";
        let notes = [(members.iter().any(|row| row.len() > 1), folded), (itemizer.stride > 1, joined)];
        Self {
            step: scene.job.steps[step].number,
            steady: scene.job.steps[step].steady,
            has_operators: scene.has_operators(step),
            tick_ns: tick,
            start,
            end,
            texts: texts.list,
            bands: bands.bands,
            rows,
            messages: bands.messages,
            path: overlays::path(scene, step, &members, ruler),
            ghosts: extras.ghosts(scene, step, &members, ruler),
            flow,
            left_out: notes.into_iter().filter(|note| note.0).map(|note| note.1).collect(),
        }
    }
}

fn late_ranks(scene: &Scene, step: usize) -> BTreeSet<i32> {
    let (members, number) = (scene.members(step), scene.job.steps[step].number);
    let findings = scene.analysis.stragglers.findings.iter().filter(|it| it.steps.binary_search(&number).is_ok());
    let named: BTreeSet<_> = findings.flat_map(|finding| finding.ranks.iter().copied()).collect();
    // Ranks that take turns are all named, and only some are late in any one step.
    let is_telling = !named.is_empty() && named.len() * 2 <= members.len();
    if is_telling || !scene.job.doubts.is_empty() || (scene.has_stages() && named.is_empty()) {
        return if is_telling { named } else { BTreeSet::new() };
    }
    let blames: Vec<_> = members.iter().map(|member| (member.rank, member.waiting.blame)).collect();
    marey_diagnose::late_ranks(&blames, scene.duration(step)).into_iter().collect()
}
