//! Whether the job hung, crashed or did neither, and which of the roots that bears out.

use marey_format::internal::Nanos;
use marey_text::{numbered, time};

use super::records::{Life, Record, Records};
use super::result::Outcome;
use super::roots::Roots;
use super::timing::{JOURNAL_LAG, Timing};
use super::waits::{Wait, Waits};

/// A checkpoint or a compilation that holds the job up for longer than this is a hang.
const LONGEST_BREAK: Nanos = Nanos::from_millis(30 * 60_000);
/// PyTorch's files in which a rank can rightly spend minutes, and what it is doing there.
const BREAKS: [(&str, &str); 4] = [
    ("torch/serialization.py", "saving or loading a checkpoint"),
    ("torch/distributed/checkpoint/", "saving or loading a checkpoint"),
    ("torch/_dynamo/convert_frame.py", "compiling"),
    ("torch/_inductor/compile_fx.py", "compiling"),
];
const OTHER_BACKEND: &str = "`_dump_fr_trace()` gives Gloo's dump. For NCCL's, pass `backend=\"nccl2\"`, or call \
                             `_dump_nccl_trace()` where PyTorch has no such argument.";

pub(super) struct Verdict {
    pub outcome: Outcome,
    pub text: String,
    pub roots: Roots,
}

impl Verdict {
    fn not_hung(text: impl Into<String>) -> Self {
        Self { outcome: Outcome::NotHung, text: text.into(), roots: Roots::default() }
    }

    /// The culprits become suspects.
    fn inconclusive(text: impl Into<String>, mut roots: Roots) -> Self {
        roots.doubt_all();
        Self { outcome: Outcome::Inconclusive, text: text.into(), roots }
    }
}

/// `out_of_reach` are the ranks whose latest rows cannot be read from here.
pub(super) fn decide(records: &Records, waits: &Waits, timing: &Timing, roots: Roots, out_of_reach: &[i32]) -> Verdict {
    if !out_of_reach.is_empty() {
        let text = format!(
            "The latest rows of {} are in a spool on another machine. A rank copies them here once it stands still.",
            numbered("rank", out_of_reach)
        );
        return Verdict::inconclusive(text, Roots::default());
    }
    match timing.still_for {
        Some(still_for) => judge_recording(records, waits, timing, still_for, roots),
        None => judge_import(records, waits, roots),
    }
}

/// Dumps and other profilers' traces have no heartbeat, so they do not show whether the job stood still.
fn judge_import(records: &Records, waits: &Waits, roots: Roots) -> Verdict {
    let is_empty = |record: &Record| record.calls().is_empty() && record.process.last_sequences.is_empty();
    if are_of_different_moments(records, waits) {
        let text = "Some ranks finished what others had not reached, so the dumps are of different moments or runs.";
        Verdict::inconclusive(text, roots)
    } else if records.iter().any(Record::lacks_main_backend) {
        let text = format!("The dumps hold only the job's Gloo groups, and ranks may wait in others. {OTHER_BACKEND}");
        Verdict::inconclusive(text, roots)
    } else if !waits.is_empty() {
        let text = format!("{} This holds if the job stood still when it was dumped.", blame(&roots));
        Verdict { outcome: Outcome::Hung, text, roots }
    } else if !records.any_is(Life::Dumped) {
        Verdict::not_hung("Every communication in this profile finished.")
    } else if records.iter().all(is_empty) {
        let text = format!(
            "The dumps are empty. Run the job with TORCH_FR_BUFFER_SIZE=2000, or TORCH_NCCL_TRACE_BUFFER_SIZE in \
             older versions of PyTorch. {OTHER_BACKEND}"
        );
        Verdict::inconclusive(text, roots)
    } else if !records.unrecorded.is_empty() {
        Verdict::inconclusive("No rank that left a dump waits in a communication.", roots)
    } else {
        Verdict::not_hung("No rank waits in a communication that its dump holds.")
    }
}

/// A few ranks that are behind the rest may be at fault. If many are, the dumps were not taken together.
fn are_of_different_moments(records: &Records, waits: &Waits) -> bool {
    let count = records.iter().len();
    let outdated = records.iter().filter(|record| record.is_outdated).count();
    let behind = outdated + waits.left_behind.len();
    2 * outdated >= count || 2 * behind > count || (outdated > 0 && waits.is_empty())
}

fn judge_recording(records: &Records, waits: &Waits, timing: &Timing, still_for: Nanos, mut roots: Roots) -> Verdict {
    let is_any_alive = records.any_is(Life::Alive);
    let is_any_killed = records.any_is(Life::Killed);
    let nothing_is_stuck = waits.is_empty() && records.iter().all(|record| record.stuck_kernel.is_none());
    let may_have_run_on = waits.iter().all(Wait::all_called_alike) && !timing.has_timed_out();
    let length = time(still_for);

    if !is_any_alive && !is_any_killed && (nothing_is_stuck || may_have_run_on) {
        Verdict::not_hung("Every recording was closed, and no rank was waiting for another.")
    } else if timing.has_timed_out() && nothing_is_stuck {
        let text = format!(
            "No step or communication was recorded for {length}, and no rank waits in one. All ranks are in work on \
             the host, or past the steps that were recorded."
        );
        Verdict::inconclusive(text, roots)
    } else if timing.has_timed_out() {
        judge_standstill(records, still_for, roots)
    } else if is_any_alive && !is_any_killed && (nothing_is_stuck || still_for < JOURNAL_LAG) {
        Verdict::not_hung(format!("The job last moved {length} ago."))
    } else if is_any_alive {
        let text = format!("The job last moved {length} ago. Ask again when that is {}.", time(timing.timeout));
        Verdict::inconclusive(text, roots)
    } else if nothing_is_stuck {
        Verdict::not_hung("The job was killed, and no rank was waiting for another.")
    } else if records.any_is(Life::Closed) {
        roots.doubt_the_killed();
        let text = format!("The job ended in the middle of a communication. {}", blame(&roots));
        Verdict { outcome: Outcome::Crashed, text, roots }
    } else {
        let text = "The job was killed, and no heartbeat shows that it had stood still. One comes every 10 seconds.";
        Verdict::inconclusive(text, roots)
    }
}

/// Something has been stuck for longer than the timeout. That is a hang, unless a culprit may rightly take so long.
fn judge_standstill(records: &Records, still_for: Nanos, roots: Roots) -> Verdict {
    let length = time(still_for);
    if still_for < LONGEST_BREAK {
        for rank in roots.culprits() {
            if let Some(doing) = records.get(rank).and_then(current_break) {
                let text = format!(
                    "The job has stood still for {length} while rank {rank} is {doing}. That may be slow or stuck; \
                     ask again later."
                );
                return Verdict::inconclusive(text, roots);
            }
        }
    }
    let stood = if records.any_is(Life::Alive) { "has stood" } else { "stood" };
    let text = format!("The job {stood} still for {length}. {}", blame(&roots));
    Verdict { outcome: Outcome::Hung, text, roots }
}

/// What a living rank's training thread is doing, if that is one of the [`BREAKS`].
fn current_break(record: &Record) -> Option<&'static str> {
    if record.life != Life::Alive {
        return None;
    }
    let stacks = &record.process.stall.as_ref()?.stacks;
    for frame in stacks.iter().filter(|stack| stack.is_training).flat_map(|stack| &stack.frames) {
        if let Some(&(_, doing)) = BREAKS.iter().find(|(file, _)| frame.contains(file)) {
            return Some(doing);
        }
    }
    None
}

fn blame(roots: &Roots) -> String {
    let culprits = roots.culprits();
    let suspects = roots.suspects();
    if !culprits.is_empty() {
        format!("The waiting begins at {}.", numbered("rank", &culprits))
    } else if !suspects.is_empty() {
        format!("The waiting begins at or near {}; the records say no more.", numbered("rank", &suspects))
    } else {
        "The records do not show where the waiting begins.".to_owned()
    }
}
