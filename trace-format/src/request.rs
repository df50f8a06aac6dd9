//! `capture.json`: how a running job is asked to record some steps in full.

use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::folder::Folder;
use crate::layout::Layout;
use crate::process::{HEARTBEAT, parse_json, read_small};
use crate::time::{Nanos, RankTime};

/// Time for every rank to notice a request, which it looks for every two seconds.
const NOTICE: Nanos = Nanos::from_millis(4000);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CaptureRequest {
    pub first_step: i64,
    pub end_step: i64,
    /// Tells it from an earlier request for the same steps.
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
        let live = folder.live_attempt().map(|attempt| &folder.attempts[attempt]);
        let live = live.ok_or_else(|| refuse("no job is recording there"))?.iter().filter(|process| !process.closed);
        let reach = live.filter_map(|process| {
            let (progress, longest) = (process.progress?, Nanos(HEARTBEAT.as_nanos() as i64) + NOTICE);
            let (age, pace) = ((now - process.updated_ns?).clamp(Nanos(0), longest), progress.step_ns?.0.max(1));
            // Half as many again, in case the job speeds up.
            let (done, ahead) = (age.0 / pace, (age + NOTICE).0 / 2 * 3 / pace + 2);
            Some((
                progress.step.saturating_add(ahead),
                Nanos((ahead - done).saturating_add(count).saturating_mul(pace)),
            ))
        });
        let (first_step, wait) =
            reach.max().ok_or_else(|| refuse("its job has not finished two steps yet; try again then"))?;
        let request = Self { first_step, end_step: first_step.saturating_add(count), issued_ns: now.0 };
        request.save(&folder.layout).map(|()| (request, wait))
    }

    fn save(&self, layout: &Layout) -> Result<(), Error> {
        let (draft, path) =
            (layout.root.join(format!(".capture-{}", self.issued_ns)), layout.root.join("capture.json"));
        let text = serde_json::to_vec(self).map_err(|error| Error::damaged(&path, error))?;
        fs::write(&draft, text).and_then(|()| fs::rename(&draft, &path)).map_err(Error::io(&path))
    }
}
