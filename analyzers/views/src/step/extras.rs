//! What is worked out once for all the steps: the job without each finding, memory, and FLOP/s.

use std::collections::{BTreeMap, BTreeSet};

use marey_diagnose::{Series, series};
use marey_graph::{Error, JobStepIndex, JobTime, ProcessIndex, Rerun};
use rayon::prelude::*;

use super::scale::Ruler;
use crate::data::{FlopRate, Ghost, MemoryLevel};
use crate::scene::{Member, Scene, members_with_own_rows};

const MOST_GHOSTS: usize = 3;
const MOST_RANKS_WITH_SERIES: usize = 32;

pub(crate) struct Extras {
    /// For each of the first findings, the replay without it.
    reruns: Vec<Rerun>,
    series: BTreeMap<ProcessIndex, Series>,
}

impl Extras {
    pub(crate) fn read(scene: &Scene, steps: &[JobStepIndex]) -> Result<Self, Error> {
        let job = scene.job;
        let mut with_own_row = BTreeSet::new();
        for member in steps.iter().flat_map(|&step| members_with_own_rows(scene, step)) {
            if with_own_row.len() < MOST_RANKS_WITH_SERIES {
                with_own_row.insert(member.process);
            }
        }
        let numbers: BTreeSet<_> = steps.iter().map(|&step| job.step(step).number.0).collect();
        let read = |process| Ok((process, series(job.trace(), job.process(process).index_in_trace, &numbers)?));
        let findings = scene.analysis.stragglers.findings.iter().take(MOST_GHOSTS);
        Ok(Self {
            reruns: findings.map(|finding| job.rerun(&finding.fix)).collect::<Result<_, _>>()?,
            series: with_own_row.into_par_iter().map(read).collect::<Result<_, Error>>()?,
        })
    }

    pub(super) fn ghosts(&self, scene: &Scene, step: JobStepIndex, rows: &[Vec<Member>], ruler: Ruler) -> Vec<Ghost> {
        let mut ghosts = Vec::new();
        for rerun in &self.reruns {
            let time = rerun.replay.step_time(step);
            let at = |moment: JobTime| ruler.ticks(moment - time.start);
            let mut calls = Vec::new();
            for &Member { process, step, .. } in rows.iter().map(|row| &row[0]) {
                let times = scene.calls(process, step).map(|call| &rerun.calls[process][call.own.index]);
                calls.push(times.map(|time| [at(time.start), at(time.end)]).collect());
            }
            ghosts.push(Ghost { end: at(time.end), calls });
        }
        ghosts
    }

    pub(super) fn memory(&self, scene: &Scene, member: &Member, ruler: Ruler) -> Vec<MemoryLevel> {
        let mut levels = Vec::<MemoryLevel>::new();
        for reading in self.in_step(scene, member, |series| &series.memory) {
            let at = ruler.at(scene.job.align(member.process, reading.time));
            match levels.last_mut() {
                Some(MemoryLevel(since, bytes)) if at - *since <= ruler.finest() => *bytes = reading.bytes.max(*bytes),
                _ => levels.push(MemoryLevel(at, reading.bytes)),
            }
        }
        levels
    }

    pub(super) fn flops(&self, scene: &Scene, member: &Member, ruler: Ruler) -> Vec<FlopRate> {
        let at = |time| ruler.at(scene.job.align(member.process, time));
        let rates = self.in_step(scene, member, |series| &series.flops).iter();
        rates.map(|rate| FlopRate(at(rate.time.start), at(rate.time.end), rate.per_second as f32)).collect()
    }

    fn in_step<T>(&self, scene: &Scene, member: &Member, by_step: fn(&Series) -> &BTreeMap<i64, Vec<T>>) -> &[T] {
        let number = scene.job.process(member.process).profile[member.step].number;
        self.series.get(&member.process).and_then(|series| by_step(series).get(&number.0)).map_or(&[], Vec::as_slice)
    }
}
