//! `capture.json`: how a running job is asked to record some steps in full.

use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::base::error::Error;
use crate::base::time::{Nanos, RankTime};
use crate::description::process::{HEARTBEAT, Process, Progress};
use crate::files::json::{parse_json, read_small};
use crate::files::layout::Layout;
use crate::files::replace::replace_file;
use crate::folder::{Folder, choice};

/// Time for every rank to notice a request, which it looks for every two seconds.
const NOTICE: Nanos = Nanos::from_millis(4000);
// A rank that notices trouble asks for steps that take about this long, so that Python's stacks are sampled often
// enough to name a line. It asks for at least so many, and at most so many.
const TIME_FOR_TROUBLE: Nanos = Nanos::from_millis(3000);
const FEWEST_STEPS: i64 = 8;
const MOST_STEPS: i64 = 500;
// It waits until the last request's steps are one in so many since, and until this much time has passed.
const RARITY: i64 = 100;
const TIME_BETWEEN: Nanos = Nanos::from_millis(300_000);

/// Why a rank asked for full steps by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CaptureReason {
    SlowerSteps,
    LongerWaits,
    MoreMemory,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CaptureRequest {
    pub first_step: i64,
    pub end_step: i64,
    /// Tells the request from an earlier one for the same steps.
    #[serde(default)]
    pub issued_ns: i64,
    /// `None` if a user asked. It is only for whoever reads the file.
    #[serde(skip_deserializing)]
    reason: Option<CaptureReason>,
}

impl CaptureRequest {
    /// `None` if there is none that can be read.
    pub fn load(layout: &Layout) -> Option<Self> {
        let path = layout.root.join("capture.json");
        serde_json::from_value(parse_json(&read_small(&path).ok()?, &path).ok()?).ok()
    }

    /// Asks for steps that no rank can have reached before it has seen the request. Also returns the time until the
    /// last of them should be over.
    pub fn issue(path: &Path, count: i64, now: RankTime) -> Result<(Self, Nanos), Error> {
        let folder = Folder::open(path)?;
        let refuse = |reason| Error::CannotCapture { path: path.to_owned(), reason };
        let attempt = choice::live_attempt(&folder).ok_or_else(|| refuse("no job is recording there"))?;
        let unclosed = folder.attempts[attempt].iter().filter(|process| !process.closed);
        let furthest = unclosed.filter_map(|process| earliest_capture(process, count, now)).max();
        let Capture { first_step, wait } =
            furthest.ok_or_else(|| refuse("its job has not finished two steps yet; try again then"))?;
        let request = Self { first_step, end_step: first_step.saturating_add(count), issued_ns: now.0, reason: None };
        request.save(&folder.layout)?;
        Ok((request, wait))
    }

    /// The request of a rank that has got this far. `None` until its pace is known.
    pub fn from_rank(progress: Progress, reason: CaptureReason, now: RankTime) -> Option<Self> {
        let count = (TIME_FOR_TROUBLE.0 / progress.step_ns?.0.max(1)).clamp(FEWEST_STEPS, MOST_STEPS);
        let first_step = capture_after(progress, Nanos(0), count)?.first_step;
        Some(Self { first_step, end_step: first_step.saturating_add(count), issued_ns: now.0, reason: Some(reason) })
    }

    /// Whether enough has passed since this request for a rank to make another.
    pub fn may_be_followed(&self, progress: Progress, now: RankTime) -> bool {
        let steps_between = self.end_step.saturating_sub(self.first_step).min(MOST_STEPS).saturating_mul(RARITY);
        progress.step >= self.end_step.saturating_add(steps_between) && now - RankTime(self.issued_ns) >= TIME_BETWEEN
    }

    pub fn save(&self, layout: &Layout) -> Result<(), Error> {
        let path = layout.root.join("capture.json");
        let draft = layout.root.join(format!(".capture-{}", self.issued_ns));
        let text = serde_json::to_vec(self).map_err(|error| Error::damaged(&path, error))?;
        replace_file(&path, &draft, |draft| fs::write(draft, text)).map_err(Error::io(&path))
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Capture {
    first_step: i64,
    /// The time from now until its last step should be over.
    wait: Nanos,
}

/// The first `count` steps that this process cannot reach before it sees a request. `None` until its pace is known.
fn earliest_capture(process: &Process, count: i64, now: RankTime) -> Option<Capture> {
    let greatest_age = Nanos(HEARTBEAT.as_nanos() as i64) + NOTICE;
    let age = (now - process.updated_ns?).clamp(Nanos(0), greatest_age);
    capture_after(process.progress?, age, count)
}

/// The same, for a process that had got so far `age` ago.
fn capture_after(progress: Progress, age: Nanos, count: i64) -> Option<Capture> {
    let step_ns = progress.step_ns?.0.max(1);
    let steps_done_since = age.0 / step_ns;
    // Half as many again, in case the job speeds up.
    let steps_ahead = (age + NOTICE).0 / 2 * 3 / step_ns + 2;
    Some(Capture {
        first_step: progress.step.saturating_add(steps_ahead),
        wait: Nanos((steps_ahead - steps_done_since).saturating_add(count).saturating_mul(step_ns)),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_ask_for_at_most_one_step_in_a_hundred_and_once_in_five_minutes() {
        for (step_ms, count) in [(1, 500), (50, 60), (2000, 8)] {
            let at = |step| {
                (Progress { step, step_ns: Some(Nanos::from_millis(step_ms)) }, RankTime(step * step_ms * 1_000_000))
            };
            let request = CaptureRequest::from_rank(at(100).0, CaptureReason::SlowerSteps, at(100).1).unwrap();
            assert_eq!(request.end_step - request.first_step, count);
            assert!((request.first_step - 100) * step_ms >= 6000, "every rank has time to see it");
            let next = (0..).find(|&step| request.may_be_followed(at(step).0, at(step).1)).unwrap();
            assert_eq!(next, (request.end_step + 100 * count).max(100 + 300_000 / step_ms));
        }
    }
}
