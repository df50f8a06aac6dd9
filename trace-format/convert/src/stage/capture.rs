//! One process's share of one file: everything about it but its rows.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};

use marey_format::internal::{NameId, Nanos, Process, RankTime, Span, Step};

pub(crate) const UNTIMED: &str = "events_were_left_out_because_they_had_no_time_or_an_impossible_one";
pub(crate) const UNREADABLE: &str = "events_were_left_out_because_they_were_damaged_beyond_mending";
/// The limit for all of one process's groups together. A few bytes can stand for a million members, so readers
/// stop listing them past this.
pub(crate) const MAX_MEMBERS: usize = 4_000_000;

const SAMPLED: usize = 1024;
/// No event of a recording lies further from its middle, or lasts longer.
const LONGEST: Nanos = Nanos::from_millis(30 * 24 * 3_600_000);
/// A recording whose other events start later than this does not count from zero.
const LATE_START: Nanos = Nanos::from_millis(60_000);

/// Index into a stage's captures.
pub(crate) type CaptureId = u32;

#[derive(Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct Capture {
    /// The import sets its name, rank and source.
    pub process: Process,
    /// If the file says.
    pub rank: Option<i32>,
    /// If the file only suggests one.
    pub likely_rank: Option<i32>,
    /// By group whose members the file does not list: this process's place in it, and its size.
    pub places: BTreeMap<String, (i32, i32)>,
    pub pid: Option<i64>,
    /// To be added to every time. `None` where the file may have had one that was lost.
    pub base: Option<Nanos>,
    pub steps: Vec<Step>,
    /// What steps can be found from, if it marks none.
    pub repeats: Vec<Repeated>,
    /// Its steps are samples, so the time between two belongs to neither, whatever their numbers.
    pub has_separate_steps: bool,
    /// The name of its process group, if the file lists all of them and there is just one.
    pub only_group: Option<NameId>,
    /// It holds marey's own rows, so its steps stay as they are, and a row with no step gets none.
    pub is_verbatim: bool,
    /// Set by the import if all of it is to be one step.
    pub only_step: Option<i64>,
    /// Set by the import if it is not to be written.
    pub is_skipped: bool,
    pub rows: u64,
    pub counts: Counts,
    /// The start of one row in each `1 << thinning`.
    sample: Vec<RankTime>,
    thinning: u32,
    /// It is a piece of a capture, whose sample is thinned only when it joins the whole.
    is_piece: bool,
}

/// The rows of the large tables, by which room is made for them.
#[derive(Clone, Copy, Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct Counts {
    pub spans: usize,
    pub kernels: usize,
    pub allocations: usize,
}

/// A span that a training loop makes in each iteration.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub(crate) struct Repeated {
    pub kind: Repeat,
    pub time: Range<RankTime>,
    pub thread: Option<i64>,
}

#[derive(Clone, Copy, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) enum Repeat {
    /// An optimizer's.
    Update,
    /// An annotation around the whole of it.
    Iteration,
}

/// The import refuses such a file once it has been read.
pub(crate) fn has_too_many_members(process: &Process) -> bool {
    process.groups.values().map(|group| group.ranks.len()).sum::<usize>() > MAX_MEMBERS
}

/// The times that a capture's events can have, before its base is added.
#[derive(Clone)]
pub(crate) struct Plausible(RangeInclusive<RankTime>);

impl Plausible {
    #[inline]
    pub(crate) fn holds(&self, start: RankTime, duration: Option<Nanos>) -> bool {
        self.0.contains(&start) && duration.is_none_or(|duration| (Nanos(0)..=LONGEST).contains(&duration))
    }
}

impl Capture {
    pub(super) fn piece() -> Self {
        Self { is_piece: true, ..Self::default() }
    }

    /// Takes over what rows say of their process, as if those of the piece had been added here.
    pub(super) fn absorb(&mut self, piece: Self) {
        self.pid = self.pid.or(piece.pid);
        self.counts.spans += piece.counts.spans;
        self.counts.kernels += piece.counts.kernels;
        self.counts.allocations += piece.counts.allocations;
        self.steps.extend(piece.steps);
        self.repeats.extend(piece.repeats);
        for (name, group) in piece.process.groups {
            if !self.process.groups.contains_key(&name) && !has_too_many_members(&self.process) {
                self.process.groups.insert(name, group);
            }
        }
        piece.sample.into_iter().for_each(|start| self.note(start));
    }

    /// `what` is a phrase in snake case that follows the count.
    pub(crate) fn count(&mut self, what: &str, count: u64) {
        if count > 0 {
            *self.process.losses.entry(what.to_owned()).or_default() += count;
        }
    }

    pub(crate) fn warn(&mut self, warning: impl Into<String>) {
        self.process.warnings.push(warning.into());
    }

    pub(crate) fn add_step(&mut self, step: Step) {
        self.note(step.start_ns);
        self.steps.push(step);
    }

    pub(crate) fn add_repeat(&mut self, kind: Repeat, span: &Span) {
        if let Some(duration) = span.duration_ns {
            self.repeats.push(Repeated { kind, time: span.start_ns..span.start_ns + duration, thread: span.thread });
        }
    }

    #[inline]
    pub(super) fn note(&mut self, start: RankTime) {
        if self.rows.trailing_zeros() >= self.thinning {
            self.sample.push(start);
            if self.sample.len() == 2 * SAMPLED && !self.is_piece {
                self.sample = self.sample.iter().copied().step_by(2).collect();
                self.thinning += 1;
            }
        }
        self.rows += 1;
    }

    /// The profiler writes a time that it never got as zero, or as whatever was in memory.
    pub(crate) fn plausible(&self) -> Plausible {
        let mut positive: Vec<_> = self.sample.iter().copied().filter(|start| start.0 > 0).collect();
        positive.sort_unstable();
        let middle = positive.get(positive.len() / 2).copied().unwrap_or_default();
        let (earliest, latest) = (middle - LONGEST, middle + LONGEST);
        positive.retain(|start| (earliest..=latest).contains(start));
        let starts_late = |(first, last): (&RankTime, &RankTime)| Nanos(first.0) > LATE_START.max(*last - *first);
        let is_zero_untimed = positive.first().zip(positive.last()).is_some_and(starts_late);
        Plausible(if is_zero_untimed { earliest.max(RankTime(1)) } else { earliest }..=latest)
    }

    /// About when its first and last events start, with the base added.
    pub(crate) fn extent(&self) -> RangeInclusive<RankTime> {
        let (plausible, base) = (self.plausible(), self.base.unwrap_or_default());
        let starts = self.sample.iter().filter(|&&start| plausible.holds(start, None)).map(|&start| start + base);
        starts.clone().min().unwrap_or_default()..=starts.max().unwrap_or_default()
    }
}
