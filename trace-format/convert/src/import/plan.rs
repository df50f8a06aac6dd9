//! Which rank each capture is, and how the captures of one rank follow each other.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use marey_format::FORMAT_VERSION;
use marey_format::internal::{Nanos, Process, RankTime};

use super::MAX_MEMBERS;
use super::discover::Found;
use crate::Error;
use crate::assemble::UNTIMED;
use crate::stage::{Capture, Stage};

struct Entry<'a> {
    file: &'a Found,
    capture: &'a mut Capture,
    extent: RangeInclusive<RankTime>,
}

/// By world size, since jobs of different sizes are different attempts, and by rank.
type Ranks<'a> = BTreeMap<(Option<i32>, i32), Vec<Entry<'a>>>;

/// Completes each capture's process. `warnings` are about the import as a whole.
pub(super) fn assign(stages: &mut [(&Found, Stage)], mut warnings: Vec<String>) -> Result<(), Error> {
    let captures = || stages.iter().flat_map(|(_, stage)| &stage.captures);
    let base = only(captures().filter_map(|capture| capture.base));
    let world_size = only(captures().filter_map(|capture| capture.process.world_size));
    let mut entries = Vec::new();
    for (file, stage) in stages {
        for capture in &mut stage.captures {
            check_limits(capture).map_err(|reason| Error::refused(&file.path, reason))?;
            capture.base = capture.base.or(base);
            capture.process.world_size = capture.process.world_size.or(world_size);
            tidy_steps(capture);
            entries.push(Entry { file, extent: capture.extent(), capture });
        }
    }
    let is_alone = entries.len() == 1;
    // Those that are surest of their rank choose first.
    entries.sort_by_cached_key(|entry| (entry.capture.rank.is_none(), rank_in_name(&entry.file.name).is_none()));
    let (mut ranks, mut lowest_free) = (Ranks::new(), 0);
    for entry in entries {
        let world_size = entry.capture.process.world_size;
        let others = |rank: i32| ranks.get(&(world_size, rank)).map_or(&[][..], Vec::as_slice);
        let twin = match entry.capture.rank {
            Some(rank) => others(rank).iter().find(|other| other.is_copy_of(&entry)),
            None => ranks.values().flatten().find(|other| other.is_copy_of(&entry) && other.stem() == entry.stem()),
        };
        if let Some(twin) = twin {
            warnings.push(format!("{} was skipped, because it is a copy of {}", entry.file.name, twin.file.name));
            entry.capture.is_skipped = true;
            continue;
        }
        let clash = |rank: i32| others(rank).iter().find(|other| other.overlaps(&entry));
        let rank = match entry.capture.rank {
            Some(rank) => match clash(rank) {
                Some(other) => {
                    let [first, second] = [other, &entry].map(|entry| entry.file.path.display().to_string());
                    return Err(Error::Overlap { rank, first, second });
                }
                None => rank,
            },
            None => {
                let named = entry
                    .capture
                    .likely_rank
                    .filter(|&rank| rank < Process::MAX_RANKS)
                    .or(rank_in_name(&entry.file.name));
                let named = named.filter(|&rank| clash(rank).is_none());
                let is_its_own = |windows: &[Entry]| windows.iter().all(|other| other.may_precede(&entry));
                let earlier = || ranks.iter().find(|((size, _), all)| *size == world_size && is_its_own(all));
                while !others(lowest_free).is_empty() {
                    lowest_free += 1;
                }
                named.or_else(|| earlier().map(|(&(_, rank), _)| rank)).unwrap_or(lowest_free)
            }
        };
        let rank = if is_alone { entry.capture.rank.unwrap_or(0) } else { rank };
        if entry.capture.rank.is_none() && !is_alone {
            entry
                .capture
                .warn("its file does not say which rank it is, so the number is a guess from its name or order");
        }
        ranks.entry((world_size, rank)).or_default().push(entry);
    }
    let sizes: BTreeSet<_> = ranks.keys().map(|&(size, _)| size).collect();
    for (&(size, rank), windows) in &mut ranks {
        windows.sort_by_key(|entry| *entry.extent.start());
        number_steps_onwards(windows);
        let job = size.filter(|_| sizes.len() > 1).map_or(String::new(), |size| format!("_of_{size}"));
        for (window, entry) in windows.iter_mut().enumerate() {
            let process = &mut entry.capture.process;
            (process.name, process.rank) = (format!("rank{rank}{job}_{window:04}"), rank);
            (process.format_version, process.closed) = (FORMAT_VERSION, true);
            process.world_size = size.filter(|&size| rank < size);
            process.started_ns = Some(*entry.extent.start());
            process.warnings.extend(warnings.iter().filter(|_| window == 0).cloned());
        }
    }
    Ok(())
}

fn check_limits(capture: &Capture) -> Result<(), String> {
    let most = Process::MAX_RANKS;
    if let Some(rank) = capture.rank.filter(|&rank| rank >= most) {
        return Err(format!("its rank {rank} is past the limit of {most} ranks"));
    }
    if let Some(size) = capture.process.world_size.filter(|&size| size > most) {
        return Err(format!("its world size {size} is past the limit of {most} ranks"));
    }
    if capture.process.groups.values().map(|group| group.ranks.len()).sum::<usize>() > MAX_MEMBERS {
        return Err(format!("its groups have over {MAX_MEMBERS} members in all, which is the limit"));
    }
    Ok(())
}

impl Entry<'_> {
    fn overlaps(&self, other: &Self) -> bool {
        let are_timed = self.capture.rows > 0 && other.capture.rows > 0;
        let were_one_trace = self.capture.is_verbatim && self.file.path == other.file.path;
        are_timed
            && !were_one_trace
            && self.extent.start() <= other.extent.end()
            && other.extent.start() <= self.extent.end()
    }

    fn is_copy_of(&self, other: &Self) -> bool {
        let facts = |entry: &Self| (entry.capture.rows, entry.capture.pid, entry.extent.clone());
        facts(self) == facts(other) && self.file.path != other.file.path
    }

    /// Without the endings that compressing a file adds.
    fn stem(&self) -> &str {
        self.file.name.trim_end_matches(".gz").trim_end_matches(".zst")
    }

    /// Whether both can be windows of one process. Containers give many processes one id, so that alone is not enough.
    fn may_precede(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.capture, &other.capture);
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
        digits.parse().ok().filter(|_| digits.len() <= 6)
    })
}

fn tidy_steps(capture: &mut Capture) {
    let (plausible, before) = (capture.plausible(), capture.steps.len());
    capture.steps.retain(|step| plausible.holds(step.start_ns, step.duration_ns));
    capture.count(UNTIMED, (before - capture.steps.len()) as u64);
    capture.steps.sort_by_key(|step| (step.start_ns, step.step));
    if capture.is_verbatim {
        return;
    }
    let before = capture.steps.len();
    capture.steps.dedup_by(|next, kept| next.step <= kept.step);
    capture.count("steps_were_left_out_because_their_numbers_did_not_rise", (before - capture.steps.len()) as u64);
    // The profiler's own work between two steps belongs to the second.
    for next in (1..capture.steps.len()).filter(|_| !capture.has_separate_steps) {
        let (previous, step) = (capture.steps[next - 1], &mut capture.steps[next]);
        if previous.step.and_then(|number| number.checked_add(1)) == step.step {
            let end = step.duration_ns.map(|duration| step.start_ns + duration);
            step.start_ns = previous.start_ns + previous.duration_ns.unwrap_or_default();
            step.duration_ns = end.map(|end| (end - step.start_ns).max(Nanos(0)));
        }
    }
}

/// No two steps of a rank may share a number.
fn number_steps_onwards(windows: &mut [Entry]) {
    if windows.len() < 2 || windows.iter().any(|entry| entry.capture.is_verbatim) {
        return;
    }
    let has_steps = windows.iter().any(|entry| !entry.capture.steps.is_empty());
    let mut next = 0;
    for Entry { capture, .. } in windows {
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

fn only<T: Ord>(values: impl Iterator<Item = T>) -> Option<T> {
    let mut distinct: BTreeSet<_> = values.collect();
    distinct.pop_first().filter(|_| distinct.is_empty())
}
