//! `capture.json`: how a running job is asked to record some steps in full.

use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::base::error::Error;
use crate::base::time::{Nanos, RankTime};
use crate::description::process::{HEARTBEAT, Process};
use crate::files::json::{parse_json, read_small};
use crate::files::layout::Layout;
use crate::files::replace::replace_file;
use crate::folder::{Folder, choice};

/// Time for every rank to notice a request, which it looks for every two seconds.
const NOTICE: Nanos = Nanos::from_millis(4000);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CaptureRequest {
    pub first_step: i64,
    pub end_step: i64,
    /// Tells the request from an earlier one for the same steps.
    #[serde(default)]
    pub issued_ns: i64,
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
        let request = Self { first_step, end_step: first_step.saturating_add(count), issued_ns: now.0 };
        request.save(&folder.layout)?;
        Ok((request, wait))
    }

    fn save(&self, layout: &Layout) -> Result<(), Error> {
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
    let progress = process.progress?;
    let step_ns = progress.step_ns?.0.max(1);
    let greatest_age = Nanos(HEARTBEAT.as_nanos() as i64) + NOTICE;
    let age = (now - process.updated_ns?).clamp(Nanos(0), greatest_age);
    let steps_done_since = age.0 / step_ns;
    // Half as many again, in case the job speeds up.
    let steps_ahead = (age + NOTICE).0 / 2 * 3 / step_ns + 2;
    Some(Capture {
        first_step: progress.step.saturating_add(steps_ahead),
        wait: Nanos((steps_ahead - steps_done_since).saturating_add(count).saturating_mul(step_ns)),
    })
}
