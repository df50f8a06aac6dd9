//! Which rank each capture is, and how the captures of one rank follow each other.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use marey_format::FORMAT_VERSION;
use marey_format::internal::{Nanos, Process, RankTime};

use super::discover::Found;
use super::tasks::Staged;
use crate::base::error::Error;
use crate::stage::{Capture, MAX_MEMBERS, UNTIMED, has_too_many_members};

/// Completes each capture's process. `warnings` are about the import as a whole.
pub(super) fn assign(staged: &mut [Staged], mut warnings: Vec<String>) -> Result<(), Error> {
    let mut windows = prepare(staged)?;
    let is_alone = windows.len() == 1;
    // Those that are surest of their rank choose first.
    windows.sort_by_cached_key(|window| (window.capture.rank.is_none(), rank_in_name(&window.file.name).is_none()));
    let mut ranks = Ranks::default();
    for window in windows {
        if let Some(original) = ranks.original_of(&window) {
            warnings.push(format!("{} was skipped, because it is a copy of {}", window.file.name, original.file.name));
            window.capture.is_skipped = true;
            continue;
        }
        let rank = match window.capture.rank {
            Some(rank) => {
                ranks.refuse_overlap(&window, rank)?;
                rank
            }
            None if is_alone => 0,
            None => {
                let guess = "its file does not say which rank it is, so the number is a guess from its name or order";
                window.capture.warn(guess);
                ranks.guess_rank(&window)
            }
        };
        ranks.windows.entry(window.key(rank)).or_default().push(window);
    }
    ranks.describe_processes(&warnings);
    Ok(())
}

/// One capture, as a stretch of some rank's time.
struct Window<'a> {
    file: &'a Found,
    capture: &'a mut Capture,
    extent: RangeInclusive<RankTime>,
}

/// Jobs of different sizes are different attempts, so each has ranks of its own.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct RankKey {
    world_size: Option<i32>,
    rank: i32,
}

/// The windows that have been given a rank so far.
#[derive(Default)]
struct Ranks<'a> {
    windows: BTreeMap<RankKey, Vec<Window<'a>>>,
    /// No rank below this one is free.
    lowest_free: i32,
}

/// A capture that lacks its base time or its world size takes the one that all others agree on.
fn prepare<'a>(staged: &'a mut [Staged]) -> Result<Vec<Window<'a>>, Error> {
    let captures = || staged.iter().flat_map(|staged| &staged.stage.captures);
    let base = only(captures().filter_map(|capture| capture.base));
    let world_size = only(captures().filter_map(|capture| capture.process.world_size));
    let mut windows = Vec::new();
    for Staged { file, stage } in staged {
        for capture in &mut stage.captures {
            check_limits(capture).map_err(|reason| Error::refused(&file.path, reason))?;
            capture.base = capture.base.or(base);
            capture.process.world_size = capture.process.world_size.or(world_size);
            tidy_steps(capture);
            windows.push(Window { file, extent: capture.extent(), capture });
        }
    }
    Ok(windows)
}

impl<'a> Ranks<'a> {
    fn windows_of(&self, key: RankKey) -> &[Window<'a>] {
        self.windows.get(&key).map_or(&[], Vec::as_slice)
    }

    /// The window that this one is a copy of, if any.
    fn original_of(&self, window: &Window<'a>) -> Option<&Window<'a>> {
        if let Some(rank) = window.capture.rank {
            return self.windows_of(window.key(rank)).iter().find(|other| other.is_copy_of(window));
        }
        self.windows.values().flatten().find(|other| other.is_copy_of(window) && other.stem() == window.stem())
    }

    fn overlapping(&self, window: &Window<'a>, rank: i32) -> Option<&Window<'a>> {
        self.windows_of(window.key(rank)).iter().find(|other| other.overlaps(window))
    }

    fn refuse_overlap(&self, window: &Window<'a>, rank: i32) -> Result<(), Error> {
        let Some(other) = self.overlapping(window, rank) else { return Ok(()) };
        let first = other.file.path.display().to_string();
        let second = window.file.path.display().to_string();
        Err(Error::Overlap { rank, first, second })
    }

    /// The rank that the file or its name suggests, else that of a process which it continues, else the lowest free
    /// one.
    fn guess_rank(&mut self, window: &Window<'a>) -> i32 {
        while !self.windows_of(window.key(self.lowest_free)).is_empty() {
            self.lowest_free += 1;
        }
        let likely = window.capture.likely_rank.filter(|&rank| rank < Process::MAX_RANKS);
        if let Some(rank) = likely.or(rank_in_name(&window.file.name))
            && self.overlapping(window, rank).is_none()
        {
            return rank;
        }
        for (key, others) in &self.windows {
            if key.world_size == window.capture.process.world_size
                && others.iter().all(|other| other.may_share_process_with(window))
            {
                return key.rank;
            }
        }
        self.lowest_free
    }

    fn describe_processes(mut self, warnings: &[String]) {
        let sizes: BTreeSet<_> = self.windows.keys().map(|key| key.world_size).collect();
        // Of a rank's several files without marks, each is a step.
        if self.windows.values().all(|windows| windows.len() == 1) {
            let windows = self.windows.values_mut().flatten();
            super::iterations::find_iterations(&mut windows.map(|window| &mut *window.capture).collect::<Vec<_>>());
        }
        for (&RankKey { world_size, rank }, windows) in &mut self.windows {
            windows.sort_by_key(|window| *window.extent.start());
            number_steps_onwards(windows);
            let job = match world_size {
                Some(size) if sizes.len() > 1 => format!("_of_{size}"),
                _ => String::new(),
            };
            for (index, window) in windows.iter_mut().enumerate() {
                let process = &mut window.capture.process;
                process.name = format!("rank{rank}{job}_{index:04}");
                process.rank = rank;
                process.format_version = FORMAT_VERSION;
                process.closed = true;
                process.world_size = world_size.filter(|&size| rank < size);
                process.started_ns = Some(*window.extent.start());
                if index == 0 {
                    process.warnings.extend_from_slice(warnings);
                }
            }
        }
    }
}

fn check_limits(capture: &Capture) -> Result<(), String> {
    let limit = Process::MAX_RANKS;
    if let Some(rank) = capture.rank.filter(|&rank| rank >= limit) {
        return Err(format!("its rank {rank} is past the limit of {limit} ranks"));
    }
    if let Some(size) = capture.process.world_size.filter(|&size| size > limit) {
        return Err(format!("its world size {size} is past the limit of {limit} ranks"));
    }
    if has_too_many_members(&capture.process) {
        return Err(format!("its groups have over {MAX_MEMBERS} members in all, which is the limit"));
    }
    Ok(())
}

impl Window<'_> {
    fn key(&self, rank: i32) -> RankKey {
        RankKey { world_size: self.capture.process.world_size, rank }
    }

    fn overlaps(&self, other: &Self) -> bool {
        let are_timed = self.capture.rows > 0 && other.capture.rows > 0;
        let were_one_trace = self.capture.is_verbatim && self.file.path == other.file.path;
        are_timed
            && !were_one_trace
            && self.extent.start() <= other.extent.end()
            && other.extent.start() <= self.extent.end()
    }

    fn is_copy_of(&self, other: &Self) -> bool {
        let facts = |window: &Self| (window.capture.rows, window.capture.pid, window.extent.clone());
        facts(self) == facts(other) && self.file.path != other.file.path
    }

    /// The file's name without the endings that compressing a file adds.
    fn stem(&self) -> &str {
        self.file.name.trim_end_matches(".gz").trim_end_matches(".zst")
    }

    /// Whether both can be windows of one process. Containers give many processes one id, so that alone is not enough.
    fn may_share_process_with(&self, other: &Self) -> bool {
        let ours = &self.capture;
        let theirs = &other.capture;
        let numbers = |capture: &Capture| capture.steps.iter().map(|step| step.step).collect::<BTreeSet<_>>();
        ours.pid.is_some()
            && (ours.pid, &ours.process.host) == (theirs.pid, &theirs.process.host)
            && rank_in_name(&self.file.name) == rank_in_name(&other.file.name).or(rank_in_name(&self.file.name))
            && !self.overlaps(other)
            && numbers(ours).is_disjoint(&numbers(theirs))
    }
}

/// The last number that follows `rank` or `worker`.
fn rank_in_name(name: &str) -> Option<i32> {
    let name = name.to_ascii_lowercase();
    let after =
        ["rank", "worker"].into_iter().flat_map(|word| name.rmatch_indices(word)).map(|(at, word)| at + word.len());
    after.into_iter().find_map(|at| {
        let rest = name[at..].trim_start_matches(['-', '_', '=']);
        let digits = rest.split(|letter: char| !letter.is_ascii_digit()).next()?;
        if digits.len() <= 6 { digits.parse().ok() } else { None }
    })
}

fn tidy_steps(capture: &mut Capture) {
    let plausible = capture.plausible();
    let before = capture.steps.len();
    capture.steps.retain(|step| plausible.holds(step.start_ns, step.duration_ns));
    capture.count(UNTIMED, (before - capture.steps.len()) as u64);
    capture.steps.sort_by_key(|step| (step.start_ns, step.step));
    if capture.is_verbatim {
        return;
    }
    let before = capture.steps.len();
    capture.steps.dedup_by(|next, kept| next.step <= kept.step);
    capture.count("steps_were_left_out_because_their_numbers_did_not_rise", (before - capture.steps.len()) as u64);
    if capture.has_separate_steps {
        return;
    }
    // The profiler's own work between two steps belongs to the second.
    for next in 1..capture.steps.len() {
        let previous = capture.steps[next - 1];
        let step = &mut capture.steps[next];
        if previous.step.and_then(|number| number.checked_add(1)) == step.step {
            let end = step.duration_ns.map(|duration| step.start_ns + duration);
            step.start_ns = previous.start_ns + previous.duration_ns.unwrap_or_default();
            step.duration_ns = end.map(|end| (end - step.start_ns).max(Nanos(0)));
        }
    }
}

/// No two steps of a rank may share a number.
fn number_steps_onwards(windows: &mut [Window]) {
    if windows.len() < 2 || windows.iter().any(|window| window.capture.is_verbatim) {
        return;
    }
    let has_steps = windows.iter().any(|window| !window.capture.steps.is_empty());
    let mut next = 0;
    for Window { capture, .. } in windows {
        let Some(first) = capture.steps.first().and_then(|step| step.step) else {
            capture.only_step = (!has_steps).then_some(next);
            next += i64::from(!has_steps);
            continue;
        };
        if first < next {
            for step in &mut capture.steps {
                step.step = step.step.map(|number| number.saturating_sub(first).saturating_add(next));
            }
            capture.warn("its files repeat step numbers, as two runs would; the later steps were numbered onwards");
        }
        next = capture.steps.last().and_then(|step| step.step).map_or(next, |last| last.saturating_add(1));
    }
}

/// `None` unless all values are the same.
fn only<T: Ord>(values: impl Iterator<Item = T>) -> Option<T> {
    let mut distinct: BTreeSet<_> = values.collect();
    if distinct.len() == 1 { distinct.pop_first() } else { None }
}
