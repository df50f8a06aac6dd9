//! What a Flight Recorder dump adds to a row of `collectives`, in its `args`.

use marey_format::internal::{Collective, Names};
use serde::Deserialize;

/// All is empty or zero for a row that comes from no dump.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct DumpEntry {
    state: String,
    pub p2p_seq_id: i64,
    pub op_id: Option<i64>,
    pub collective_seq_id: Option<i64>,
    /// The stack of the call, innermost first.
    frames: Vec<Frame>,
}

#[derive(Deserialize)]
struct Frame {
    name: Option<String>,
    filename: Option<String>,
    line: Option<i64>,
}

impl DumpEntry {
    pub(super) fn parse(row: &Collective, names: &Names) -> Self {
        // Other sources put other things in `args`.
        row.args.and_then(|args| serde_json::from_str(&names[args]).ok()).unwrap_or_default()
    }

    pub(super) fn has_ended(&self) -> bool {
        self.state == "completed" || self.is_retired()
    }

    /// PyTorch's word for a call that it has stopped watching, whether that succeeded or not.
    pub(super) fn is_retired(&self) -> bool {
        self.state == "retired"
    }

    pub(super) fn has_frame(&self, function: &str) -> bool {
        self.frames.iter().any(|frame| frame.name.as_deref() == Some(function))
    }

    /// The innermost frame of Python that is not PyTorch's own, such as `train at job.py:12`.
    pub(super) fn place(&self) -> Option<String> {
        let python_frames = || self.frames.iter().filter(|frame| frame.path().ends_with(".py"));
        let in_job = python_frames().find(|frame| !frame.path().contains("torch/"));
        let frame = in_job.or_else(|| python_frames().next())?;
        let file = frame.path().rsplit('/').next()?;
        Some(format!("{} at {file}:{}", frame.name.as_deref().unwrap_or("?"), frame.line?))
    }
}

impl Frame {
    fn path(&self) -> &str {
        self.filename.as_deref().unwrap_or_default()
    }
}
