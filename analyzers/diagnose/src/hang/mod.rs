//! Why a job stopped: which communications wait, and the ranks at the root of the waiting.
//!
//! `records` reads what each rank had launched and finished, `waits` matches that across ranks, `timing` asks whether
//! the job stood still, and `roots` follows the waits to where they begin. Where the evidence allows several answers,
//! the ranks are suspects and not culprits.

mod records;
mod report;
mod roots;
mod timing;
mod waits;

use std::path::Path;

use marey_format::internal::{Nanos, Process, RankTime, Stack, WarningKind, Warnings};
use marey_format::{Error, Trace};
use marey_text::{numbered, time};
use serde::Serialize;

use records::{Job, Life};
use roots::Roots;
use timing::Timing;
use waits::Waits;

/// Journals are written in less than this, so a job that is moving has been seen to move within it.
const LAG: Nanos = Nanos::from_millis(2000);
/// The recorder forces CUPTI to give up its records after 30 seconds with no progress.
const FLUSH: Nanos = Nanos::from_millis(35_000);
/// A checkpoint or a compilation that holds the job up for longer than this is a hang.
const LONGEST_BREAK: Nanos = Nanos::from_millis(30 * 60_000);
/// Earlier steps of a recording are not read.
const RECENT_STEPS: i64 = 1000;
const OTHER_BACKEND: &str = "`_dump_fr_trace()` gives Gloo's dump. For NCCL's, pass `backend=\"nccl2\"`, or call \
                             `_dump_nccl_trace()` where PyTorch has no such argument.";

#[derive(Debug, Serialize)]
pub struct Hang {
    pub verdict: Outcome,
    /// The verdict in words.
    pub text: String,
    pub culprits: Vec<i32>,
    pub suspects: Vec<i32>,
    /// How long the job was seen to stand still. A dump does not say.
    pub waited_ns: Option<Nanos>,
    pub collectives: Vec<Pending>,
    pub ranks: Vec<RankState>,
    #[serde(flatten)]
    pub warnings: Warnings,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Hung,
    /// A rank went away, and the others failed at once.
    Crashed,
    NotHung,
    Inconclusive,
}

/// A communication that some rank is held up in.
#[derive(Debug, Serialize)]
pub struct Pending {
    pub op: String,
    pub group_name: Option<String>,
    pub sequence: Option<i64>,
    pub waiting: Vec<i32>,
    /// They have not called it, or left no record.
    pub absent: Vec<i32>,
}

#[derive(Debug, Serialize)]
pub struct RankState {
    pub rank: i32,
    pub host: Option<String>,
    pub state: State,
    pub text: String,
    /// What it was last seen to do.
    pub last: Option<String>,
    /// Python's, taken while it stood still. Only a few ranks have theirs here, those at the root first.
    pub stacks: Vec<Stack>,
    pub is_gil_held: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Dead,
    Exited,
    StuckOnHost,
    StuckInKernel,
    /// One of the four above, and the record does not say which.
    NeverCalled,
    LeftBehind,
    Mismatch,
    Deadlock,
    AllArrived,
    NoRecord,
    Waiting,
    NotWaiting,
}

/// Of one attempt, or of the latest in the folder that went badly.
pub fn hang_in(folder: &Path, attempt: Option<usize>) -> Result<Hang, Error> {
    let now = RankTime::wall_clock();
    let first = Trace::open_attempt(folder, attempt.unwrap_or(0))?;
    let count = first.attempt_count();
    if attempt.is_some() || count == 1 {
        return hang(&first, now);
    }
    let tell = |mut found: Hang, attempt: usize, which: &str| {
        let last = count - 1;
        found.warnings.add(
            WarningKind::OtherAttempts,
            format!(
                "the folder holds attempts 0 to {last}; this is attempt {attempt}, the latest{which} \
             (choose another with --attempt)"
            ),
        );
        found
    };
    for attempt in first.runs() {
        let trace = Trace::open_attempt(folder, attempt)?;
        let found = hang(&trace, now)?;
        let was_killed = trace.processes().iter().any(Process::was_killed);
        if was_killed || found.verdict != Outcome::NotHung {
            return Ok(tell(found, attempt, " that went badly"));
        }
    }
    let latest = first.runs().next().unwrap_or(count - 1);
    Ok(tell(hang(&Trace::open_attempt(folder, latest)?, now)?, latest, ", and none went badly"))
}

/// `now` matters only if a process is still recording.
pub fn hang(trace: &Trace, now: RankTime) -> Result<Hang, Error> {
    let mut warnings = trace.typed_warnings().clone();
    // Dumps come with the advice to run this.
    warnings.remove(WarningKind::WrongCommand);
    let steps = trace.processes().iter().map(|process| process.progress.map(|progress| progress.step));
    let first = steps.min().flatten().map_or(i64::MIN, |step| step.saturating_sub(RECENT_STEPS));
    let recent = trace.within(first..i64::MAX);
    let job = Job::read(&recent, &mut warnings)?;
    let waits = Waits::of(&job);
    let timing = Timing::of(&job, &waits, now);
    let mut roots = Roots::find(&job, &waits, &timing);
    let (verdict, text) = match &trace.ranks_out_of_reach()[..] {
        [] => judge(&job, &waits, &timing, &mut roots),
        ranks => {
            roots.0.clear();
            let who = numbered("rank", ranks);
            (
                Outcome::Inconclusive,
                format!(
                    "The latest rows of {who} are in a spool on another machine. A rank copies them here once it stands still."
                ),
            )
        }
    };
    let is_on_device = job.records.values().any(|record| record.has_kernels);
    if verdict != Outcome::NotHung && is_on_device && timing.still.is_some_and(|still| still < FLUSH) {
        warnings.add(
            WarningKind::MissingDetail,
            "a kernel that is stuck shows only after MAREY_HANG_SECONDS (30 by default), so until then its rank may \
             seem to be stuck on the host or to wait",
        );
    }
    Ok(report::gather(&job, &waits, roots, (verdict, text), timing.still, warnings))
}

/// Withdraws the roots that the verdict does not bear out.
fn judge(job: &Job, waits: &Waits, timing: &Timing, roots: &mut Roots) -> (Outcome, String) {
    let has = |life| job.records.values().any(|record| record.life == life);
    let in_break = culprit_in_break(job, roots);
    let mut withdraw = |verdict, text: &str| {
        if verdict == Outcome::NotHung {
            roots.0.clear()
        } else {
            roots.doubt_all()
        }
        (verdict, text.to_owned())
    };
    let Some(still) = timing.still else {
        let (outdated, count) = (job.records.values().filter(|it| it.is_outdated).count(), job.records.len());
        let behind = waits.left_behind.len();
        return if 2 * outdated >= count || 2 * (outdated + behind) > count || (outdated > 0 && waits.all.is_empty()) {
            let text =
                "Some ranks finished what others had not reached, so the dumps are of different moments or runs.";
            withdraw(Outcome::Inconclusive, text)
        } else if job.records.values().any(|record| record.lacks_main_backend()) {
            let text =
                format!("The dumps hold only the job's Gloo groups, and ranks may wait in others. {OTHER_BACKEND}");
            withdraw(Outcome::Inconclusive, &text)
        } else if !waits.all.is_empty() {
            (Outcome::Hung, format!("{} This holds if the job stood still when it was dumped.", blame(roots)))
        } else if !has(Life::Dumped) {
            withdraw(Outcome::NotHung, "Every communication in this profile finished.")
        } else if job.records.values().all(|record| record.calls.is_empty() && record.process.last_sequences.is_empty())
        {
            let text = format!(
                "The dumps are empty. Run the job with TORCH_FR_BUFFER_SIZE=2000, or TORCH_NCCL_TRACE_BUFFER_SIZE in \
                 older versions of PyTorch. {OTHER_BACKEND}"
            );
            withdraw(Outcome::Inconclusive, &text)
        } else if !job.unrecorded.is_empty() {
            withdraw(Outcome::Inconclusive, "No rank that left a dump waits in a communication.")
        } else {
            withdraw(Outcome::NotHung, "No rank waits in a communication that its dump holds.")
        };
    };
    let length = time(still);
    let is_idle = waits.all.is_empty() && job.records.values().all(|record| record.stuck_kernel.is_none());
    let nobody_lacks = waits.all.iter().all(|wait| wait.absent.is_empty() && wait.odd.is_empty());
    if !has(Life::Alive) && !has(Life::Gone) && (is_idle || (nobody_lacks && !timing.is_long)) {
        withdraw(Outcome::NotHung, "Every recording was closed, and no rank was waiting for another.")
    } else if timing.is_long && is_idle {
        let text = format!(
            "No step or communication was recorded for {length}, and no rank waits in one. All ranks are in work on \
             the host, or past the steps that were recorded."
        );
        withdraw(Outcome::Inconclusive, &text)
    } else if let Some((rank, doing)) = in_break.filter(|_| timing.is_long && still < LONGEST_BREAK) {
        let text = format!(
            "The job has stood still for {length} while rank {rank} is {doing}. That may be slow or stuck; ask again later."
        );
        withdraw(Outcome::Inconclusive, &text)
    } else if timing.is_long {
        let stood = if has(Life::Alive) { "has stood" } else { "stood" };
        (Outcome::Hung, format!("The job {stood} still for {length}. {}", blame(roots)))
    } else if has(Life::Alive) && !has(Life::Gone) && (is_idle || still < LAG) {
        withdraw(Outcome::NotHung, &format!("The job last moved {length} ago."))
    } else if has(Life::Alive) {
        let text = format!("The job last moved {length} ago. Ask again when that is {}.", time(timing.patience));
        withdraw(Outcome::Inconclusive, &text)
    } else if is_idle {
        withdraw(Outcome::NotHung, "The job was killed, and no rank was waiting for another.")
    } else if has(Life::Closed) {
        roots.doubt_the_killed();
        (Outcome::Crashed, format!("The job ended in the middle of a communication. {}", blame(roots)))
    } else {
        let text = "The job was killed, and no heartbeat shows that it had stood still. One comes every 10 seconds.";
        withdraw(Outcome::Inconclusive, text)
    }
}

/// A living culprit whose training thread is in work that can rightly take minutes, and what that is.
fn culprit_in_break(job: &Job, roots: &Roots) -> Option<(i32, &'static str)> {
    const BREAKS: [(&str, &str); 4] = [
        ("torch/serialization.py", "saving or loading a checkpoint"),
        ("torch/distributed/checkpoint/", "saving or loading a checkpoint"),
        ("torch/_dynamo/convert_frame.py", "compiling"),
        ("torch/_inductor/compile_fx.py", "compiling"),
    ];
    for rank in roots.ranks(true) {
        let record = job.records.get(&rank).filter(|record| record.life == Life::Alive);
        let stacks = record.and_then(|record| record.process.stall.as_ref()).map_or(&[][..], |stall| &stall.stacks);
        for frame in stacks.iter().filter(|stack| stack.is_training).flat_map(|stack| &stack.frames) {
            if let Some(&(_, doing)) = BREAKS.iter().find(|(file, _)| frame.contains(file)) {
                return Some((rank, doing));
            }
        }
    }
    None
}

fn blame(roots: &Roots) -> String {
    match (&roots.ranks(true)[..], &roots.ranks(false)[..]) {
        ([], []) => "The records do not show where the waiting begins.".to_owned(),
        ([], suspects) => {
            format!("The waiting begins at or near {}; the records say no more.", numbered("rank", suspects))
        }
        (culprits, _) => format!("The waiting begins at {}.", numbered("rank", culprits)),
    }
}
