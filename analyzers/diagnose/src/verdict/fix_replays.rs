//! Replays of a job with sets of fixes. Each set is replayed once, since a large job's ranks are read again for that.

use std::collections::{BTreeMap, BTreeSet};

use marey_graph::{Edits, Error, Job, Replay};

/// Sets share one reading of the ranks, until they hold this many new skeletons for each rank.
const MOST_AT_ONCE: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fix {
    /// Takes the recording's own cost out, for the bottleneck of this kind.
    Unrecorded(&'static str),
    /// By its position.
    Finding(usize),
    /// By its kind.
    Bottleneck(&'static str),
}

pub(super) type Fixes = BTreeSet<Fix>;

pub(super) struct FixReplays<'a> {
    job: &'a Job<'a>,
    /// In the order in which they are applied.
    edits: Vec<(Fix, Edits)>,
    replays: BTreeMap<Fixes, Replay>,
}

impl<'a> FixReplays<'a> {
    pub(super) fn new(job: &'a Job<'a>) -> Self {
        Self { job, edits: Vec::new(), replays: BTreeMap::new() }
    }

    pub(super) fn add(&mut self, fix: Fix, edits: Edits) {
        self.edits.push((fix, edits));
    }

    pub(super) fn has(&self, fix: Fix) -> bool {
        self.edits.iter().any(|&(known, _)| known == fix)
    }

    /// Replays those of the sets that have not been.
    pub(super) fn prepare(&mut self, mut sets: Vec<Fixes>) -> Result<(), Error> {
        sets.retain(|fixes| !fixes.is_empty() && !self.replays.contains_key(fixes));
        sets.sort();
        sets.dedup();
        let processes = self.job.processes();
        let mut batch = Vec::new();
        let mut skeletons = 0;
        for fixes in sets {
            let edits = self.combined(&fixes);
            let changed = processes.keys().filter(|&process| edits.changes(process)).count();
            if skeletons + changed > MOST_AT_ONCE * processes.len() {
                self.replay(std::mem::take(&mut batch))?;
                skeletons = 0;
            }
            skeletons += changed;
            batch.push((fixes, edits));
        }
        self.replay(batch)
    }

    fn replay(&mut self, batch: Vec<(Fixes, Edits)>) -> Result<(), Error> {
        let replays = self.job.replay_each(&batch.iter().map(|(_, edits)| edits).collect::<Vec<_>>())?;
        self.replays.extend(batch.into_iter().map(|(fixes, _)| fixes).zip(replays));
        Ok(())
    }

    /// The set must have been prepared, unless it is empty.
    pub(super) fn get(&self, fixes: &Fixes) -> &Replay {
        if fixes.is_empty() { self.job.baseline() } else { &self.replays[fixes] }
    }

    fn combined(&self, fixes: &Fixes) -> Edits {
        let mut combined = Edits::default();
        for (_, edits) in self.edits.iter().filter(|(fix, _)| fixes.contains(fix)) {
            combined.add_fix(edits);
        }
        combined
    }
}
