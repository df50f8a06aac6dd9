//! Why a job stopped: which collectives wait, and the ranks at the root of the waiting.
//!
//! 1. `records` reads what each rank had launched and finished.
//! 2. `waits` matches the unfinished calls across ranks.
//! 3. `timing` asks whether the job stood still.
//! 4. `roots` follows the waits to where they begin.
//! 5. `verdict` says whether the job hung, and withdraws the roots that this does not bear out.
//! 6. `assemble` makes the `result`, which `text` prints.
//!
//! Where the evidence allows several answers, the ranks are suspects and not culprits. Nothing here knows the execution
//! graph or aligned clocks, because a job that hangs has no finished step to replay.

mod assemble;
mod records;
mod result;
mod roots;
mod text;
mod timing;
mod verdict;
mod waits;

use std::path::Path;

use marey_format::internal::{Nanos, Process, RankTime, WarningKind};
use marey_format::{Error, Trace};

use records::Records;
pub use result::Hang;
pub(crate) use result::Outcome;
use timing::Timing;
use waits::Waits;

/// The recorder forces CUPTI to give up its records after 30 seconds with no progress.
const CUPTI_FLUSH_DELAY: Nanos = Nanos::from_millis(35_000);
/// Earlier steps of a recording are not read.
const RECENT_STEPS: i64 = 1000;

/// Says whether the job hung, and where. `now` matters only if a process is still recording.
pub fn hang(trace: &Trace, now: RankTime) -> Result<Hang, Error> {
    let mut warnings = trace.typed_warnings().clone();
    // Dumps come with the advice to run this very command.
    warnings.remove(WarningKind::WrongCommand);

    let recent = trace.within(first_recent_step(trace)..i64::MAX);
    let records = Records::read(&recent, &mut warnings)?;
    let waits = Waits::find(&records);
    let timing = Timing::measure(&records, &waits, now);
    let roots = roots::find(&records, &waits, &timing);
    let verdict = verdict::decide(&records, &waits, &timing, roots, &trace.ranks_out_of_reach());

    let has_kernels = records.iter().any(|record| record.has_kernels);
    let is_before_flush = timing.still_for.is_some_and(|still_for| still_for < CUPTI_FLUSH_DELAY);
    if verdict.outcome != Outcome::NotHung && has_kernels && is_before_flush {
        warnings.add(
            WarningKind::MissingDetail,
            "a kernel that is stuck shows only after MAREY_HANG_SECONDS (30 by default), so until then its rank may \
             seem to be stuck on the host or to wait",
        );
    }
    Ok(assemble::assemble(&records, &waits, &timing, verdict, warnings))
}

/// Looks at one attempt in the folder or, if none is given, at the latest that went badly.
pub fn hang_in(folder: &Path, attempt: Option<usize>) -> Result<Hang, Error> {
    let now = RankTime::wall_clock();
    let first = Trace::open_attempt(folder, attempt.unwrap_or(0))?;
    if attempt.is_some() || first.attempt_count() == 1 {
        return hang(&first, now);
    }
    let last = first.attempt_count() - 1;
    for attempt in first.runs() {
        let trace = Trace::open_attempt(folder, attempt)?;
        let found = hang(&trace, now)?;
        let was_killed = trace.processes().iter().any(Process::was_killed);
        if was_killed || found.verdict != Outcome::NotHung {
            return Ok(naming_attempt(found, attempt, last, "the latest that went badly"));
        }
    }
    let latest = first.runs().next().unwrap_or(last);
    let found = hang(&Trace::open_attempt(folder, latest)?, now)?;
    Ok(naming_attempt(found, latest, last, "the latest, and none went badly"))
}

fn naming_attempt(mut hang: Hang, attempt: usize, last: usize, why: &str) -> Hang {
    hang.warnings.add(
        WarningKind::OtherAttempts,
        format!(
            "the folder holds attempts 0 to {last}; this is attempt {attempt}, {why} (choose another with --attempt)"
        ),
    );
    hang
}

/// Counts back from the process that is furthest behind. If one does not say how far it is, all steps are read.
fn first_recent_step(trace: &Trace) -> i64 {
    let reached = trace.processes().iter().map(|process| process.progress.map(|progress| progress.step));
    match reached.min().flatten() {
        Some(step) => step.saturating_sub(RECENT_STEPS),
        None => i64::MIN,
    }
}
