//! What a reader should know before trusting a result. Code goes by a warning's kind, and never reads its sentence.

use std::fmt::{self, Display, Formatter};

use serde::ser::SerializeMap;
use serde::{Deserialize, Serialize, Serializer};

use crate::base::error::printable;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    /// The figures hold.
    Note,
    /// Some figures are rough or are left out.
    Caution,
    /// Work that ran is not in the trace, so it may look like a stall or a wait. No verdict is given.
    DataLoss,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WarningKind {
    /// The folder holds other attempts.
    OtherAttempts,
    StillRecording,
    /// Old parts were deleted to keep within a size.
    Retired,
    /// A file was faulty, and nothing of it was lost.
    Mended,
    /// Another command suits the trace better.
    WrongCommand,
    /// A straggler that was too brief to count for the whole run.
    BriefStraggler,
    /// A rank began to record later than the others.
    LateStart,
    /// The process was killed, which costs only its last moments.
    CutShort,
    /// Names, shapes or operators are lacking, but no time is.
    MissingDetail,
    MissingRanks,
    StepsLeftOut,
    FewSteps,
    UnfittedClock,
    UnmatchedCommunication,
    Other,
    /// The recorder or an importer could not keep some events.
    DroppedEvents,
    DamagedFile,
    /// A device ran work that the trace does not show.
    UnseenDeviceWork,
    /// Some ranks may be those of another job, in place of this job's own.
    MixedJobs,
}

impl WarningKind {
    pub fn severity(self) -> Severity {
        match self {
            Self::OtherAttempts
            | Self::StillRecording
            | Self::Retired
            | Self::Mended
            | Self::WrongCommand
            | Self::BriefStraggler => Severity::Note,
            Self::LateStart
            | Self::CutShort
            | Self::MissingDetail
            | Self::MissingRanks
            | Self::StepsLeftOut
            | Self::FewSteps
            | Self::UnfittedClock
            | Self::UnmatchedCommunication
            | Self::Other => Severity::Caution,
            Self::DroppedEvents | Self::DamagedFile | Self::UnseenDeviceWork | Self::MixedJobs => Severity::DataLoss,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Warning {
    pub kind: WarningKind,
    text: String,
}

impl Warning {
    /// The text may quote a trace, so what could drive a terminal is escaped.
    pub fn new(kind: WarningKind, text: impl AsRef<str>) -> Self {
        Self { kind, text: printable(text.as_ref()) }
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn is_data_loss(&self) -> bool {
        self.kind.severity() == Severity::DataLoss
    }
}

impl Display for Warning {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        out.write_str(&self.text)
    }
}

/// A result's warnings, each once. Flattened into the result, it gives the keys `warnings` and `warning_details`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Warnings(Vec<Warning>);

impl Warnings {
    pub fn add(&mut self, kind: WarningKind, text: impl AsRef<str>) {
        self.push(Warning::new(kind, text));
    }

    pub fn push(&mut self, warning: Warning) {
        if !self.0.contains(&warning) {
            self.0.push(warning);
        }
    }

    /// Adds those of `other` whose kinds are not here yet. Each block of a long run gives the same warnings with other
    /// counts, and one of each is enough.
    pub fn add_new_kinds(&mut self, other: &Self) {
        let new: Vec<_> = other.iter().filter(|warning| !self.has(warning.kind)).cloned().collect();
        self.extend(new);
    }

    pub fn remove(&mut self, kind: WarningKind) {
        self.0.retain(|warning| warning.kind != kind);
    }

    pub fn iter(&self) -> std::slice::Iter<'_, Warning> {
        self.0.iter()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has(&self, kind: WarningKind) -> bool {
        self.iter().any(|warning| warning.kind == kind)
    }

    pub fn has_data_loss(&self) -> bool {
        self.iter().any(Warning::is_data_loss)
    }

    pub fn texts(&self) -> Vec<String> {
        self.iter().map(Warning::to_string).collect()
    }

    /// The value of `warning_details`.
    pub fn details(&self) -> impl Serialize {
        #[derive(Serialize)]
        struct Details<'a> {
            kind: WarningKind,
            severity: Severity,
            text: &'a str,
        }
        let mut details = Vec::new();
        for Warning { kind, text } in &self.0 {
            details.push(Details { kind: *kind, severity: kind.severity(), text });
        }
        details
    }
}

impl Extend<Warning> for Warnings {
    fn extend<I: IntoIterator<Item = Warning>>(&mut self, warnings: I) {
        for warning in warnings {
            self.push(warning);
        }
    }
}

impl FromIterator<Warning> for Warnings {
    fn from_iter<I: IntoIterator<Item = Warning>>(warnings: I) -> Self {
        let mut distinct = Self::default();
        distinct.extend(warnings);
        distinct
    }
}

impl IntoIterator for Warnings {
    type Item = Warning;
    type IntoIter = std::vec::IntoIter<Warning>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

impl Serialize for Warnings {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(Some(2))?;
        map.serialize_entry("warnings", &self.texts())?;
        map.serialize_entry("warning_details", &self.details())?;
        map.end()
    }
}
