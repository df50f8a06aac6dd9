//! What lies beside and on top of the bands: the host, the critical path, the ghost, memory and FLOP/s.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use marey_diagnose::{Error, Series, series};
use marey_format::internal::Nanos;
use marey_graph::{BarKind, JobTime, Rerun, SegmentKind};
use rayon::prelude::*;
use serde::Serialize;

use super::{Ruler, Texts, Ticks};
use crate::rows::marey_rows;
use crate::scene::{Member, Scene};

const MOST_GHOSTS: usize = 3;
const MOST_RANKS_WITH_SERIES: usize = 32;
/// Pieces of a host's work are joined up to this part of a step, and so are readings of memory.
const FINEST: i64 = 2000;

/// What is worked out once for all steps.
pub(crate) struct Extras {
    /// For each of the first findings, the replay without it.
    reruns: Vec<Rerun>,
    /// By part.
    series: BTreeMap<usize, Series>,
}

#[derive(Serialize)]
pub(crate) struct HostBar {
    kind: BarKind,
    name: usize,
    start: Ticks,
    length: Ticks,
}

#[derive(Serialize)]
pub(crate) struct PathView {
    legs: Vec<Leg>,
    /// Largest first.
    kinds: Vec<(SegmentKind, Nanos)>,
    ranks: Vec<(i32, Nanos)>,
}

/// It starts where the one before ends.
#[derive(Serialize)]
struct Leg {
    row: usize,
    lane: &'static str,
    end: Ticks,
}

#[derive(Serialize)]
pub(crate) struct Ghost {
    end: Ticks,
    /// By row, the start and the end of each communication of its first rank.
    calls: Vec<Vec<[Ticks; 2]>>,
}

impl Extras {
    pub(crate) fn of(scene: &Scene, steps: &[usize]) -> Result<Self, Error> {
        let (job, mut parts) = (scene.job, BTreeSet::new());
        for row in steps.iter().flat_map(|&step| marey_rows(scene, step)).filter(|row| row.len() == 1) {
            parts.extend((parts.len() < MOST_RANKS_WITH_SERIES).then_some(row[0].part));
        }
        let numbers: BTreeSet<_> = steps.iter().map(|&step| job.steps[step].number).collect();
        let read = |part: usize| Ok((part, series(job.trace, job.parts[part].process, &numbers)?));
        let findings = scene.analysis.stragglers.findings.iter().take(MOST_GHOSTS);
        Ok(Self {
            reruns: findings.map(|finding| job.rerun(&finding.fix)).collect(),
            series: parts.into_par_iter().map(read).collect::<Result<_, Error>>()?,
        })
    }

    /// Each is moved so that its step starts where the recorded one does.
    pub(crate) fn ghosts(&self, scene: &Scene, step: usize, rows: &[Vec<Member>], ruler: Ruler) -> Vec<Ghost> {
        let ghost = |rerun: &Rerun| {
            let time = rerun.replay.step_time(step);
            let at = |moment: JobTime| ruler.ticks(moment - time.start);
            let of_row = |row: &Vec<Member>| {
                let calls = scene.calls(&row[0]).map(|(_, call)| &rerun.calls[call.part][call.index]);
                calls.map(|call| [at(call.start), at(call.end)]).collect()
            };
            Ghost { end: at(time.end), calls: rows.iter().map(of_row).collect() }
        };
        self.reruns.iter().map(ghost).collect()
    }

    /// The highest level from each moment on.
    pub(crate) fn memory(&self, scene: &Scene, member: &Member, ruler: Ruler) -> Vec<(Ticks, i64)> {
        let (mut levels, finest) = (Vec::<(Ticks, i64)>::new(), ruler.ticks(Nanos(ruler.step.0 / FINEST)));
        let readings = self.of_member(scene, member, |series, step| series.memory.get(&step));
        for &(time, bytes) in readings {
            let at = ruler.at(scene.job.align(member.part, time));
            match levels.last_mut().filter(|last| at - last.0 <= finest) {
                Some(last) => last.1 = last.1.max(bytes),
                None => levels.push((at, bytes)),
            }
        }
        levels
    }

    /// Start, end and FLOP/s.
    pub(crate) fn flops(&self, scene: &Scene, member: &Member, ruler: Ruler) -> Vec<(Ticks, Ticks, f32)> {
        let at = |time| ruler.at(scene.job.align(member.part, time));
        let rates = self.of_member(scene, member, |series, step| series.flops.get(&step)).iter();
        rates.map(|(time, rate)| (at(time.start), at(time.end), *rate as f32)).collect()
    }

    fn of_member<T>(&self, scene: &Scene, member: &Member, get: fn(&Series, i64) -> Option<&Vec<T>>) -> &[T] {
        let step = scene.job.parts[member.part].profile[member.step].number;
        self.series.get(&member.part).and_then(|series| get(series, step)).map_or(&[], Vec::as_slice)
    }
}

/// What the host of a device did meanwhile, whichever step it had got to. Joined pieces have the longest one's name.
pub(crate) fn host_lane<'a>(
    scene: &Scene<'a>,
    member: &Member,
    time: Range<JobTime>,
    ruler: Ruler,
    texts: &mut Texts<'a>,
) -> Vec<HostBar> {
    let part = &scene.job.parts[member.part];
    if !part.has_device_work() || part.lacks_host() {
        return Vec::new();
    }
    let (mut lane, mut longest, finest) = (Vec::<HostBar>::new(), 0, ruler.ticks(Nanos(ruler.step.0 / FINEST)));
    for bar in scene.job.host_bars(member.part, time) {
        let (start, end, name) = (ruler.at(bar.time.start), ruler.at(bar.time.end), bar.operator.unwrap_or(bar.name));
        let kind = if bar.kind == BarKind::Untraced && end - start <= finest { BarKind::Host } else { bar.kind };
        match lane.last_mut().filter(|last| last.kind == kind && last.length < finest && end - start <= finest) {
            Some(last) => {
                if end - start > longest && !name.is_empty() {
                    (last.name, longest) = (texts.index(name), end - start);
                }
                last.length = end - last.start;
            }
            None => {
                longest = if name.is_empty() { 0 } else { end - start };
                lane.push(HostBar { kind, name: texts.index(name), start, length: end - start });
            }
        }
    }
    lane
}

pub(crate) fn path(scene: &Scene, step: usize, rows: &[Vec<Member>], ruler: Ruler) -> PathView {
    let row_of: BTreeMap<_, _> =
        rows.iter().enumerate().flat_map(|(at, row)| row.iter().map(move |member| (member.rank, at))).collect();
    let (mut legs, mut kinds, mut ranks) = (Vec::<Leg>::new(), BTreeMap::new(), BTreeMap::new());
    for segment in scene.job.critical_path(step) {
        *kinds.entry(segment.kind).or_default() += segment.end_ns - segment.start_ns;
        *ranks.entry(segment.rank).or_default() += segment.end_ns - segment.start_ns;
        let row = row_of.get(&segment.rank).copied().or(legs.last().map(|last| last.row)).unwrap_or(0);
        let part = &scene.job.parts[rows[row][0].part];
        let lane = match segment.kind {
            SegmentKind::Transfer | SegmentKind::Unmatched => "calls",
            _ if segment.device.is_none() && part.has_device_work() && !part.lacks_host() => "host",
            _ => "work",
        };
        legs.pop_if(|last| (last.row, last.lane) == (row, lane));
        legs.push(Leg { row, lane, end: ruler.at(segment.end_ns) });
    }
    PathView { legs, kinds: largest_first(kinds), ranks: largest_first(ranks) }
}

fn largest_first<K>(totals: BTreeMap<K, Nanos>) -> Vec<(K, Nanos)> {
    let mut totals: Vec<_> = totals.into_iter().collect();
    totals.sort_by_key(|&(_, total)| std::cmp::Reverse(total));
    totals
}
