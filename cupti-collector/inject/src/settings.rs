//! The options of `marey record`, which it has checked and left in the environment.

use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;

use marey_collector::internal::{Level, Options, Policy, Scope, write_to_stderr};
use marey_format::internal::matches;
use serde::Deserialize;

const VARIABLE: &str = "MAREY_SETTINGS";
/// The name that torch.profiler gives its steps, and that imports of Nsight Systems' files look for.
const USUAL_STEP_RANGE: &str = "ProfilerStep#*";

/// `None` if nothing is to be recorded.
pub(crate) static SETTINGS: LazyLock<Option<Settings>> = LazyLock::new(|| {
    let settings = serde_json::from_str(&std::env::var(VARIABLE).ok()?);
    settings.inspect_err(|error| tell(&format!("the job runs unrecorded, since {VARIABLE} is damaged: {error}"))).ok()
});

/// The fields of `Settings` in Python's `_record/settings.py` that apply without Python.
#[derive(Deserialize)]
pub(crate) struct Settings {
    pub folder: PathBuf,
    detail: Level,
    steps: (i64, Option<i64>),
    pub batch_size: Option<i64>,
    full_every: i64,
    pub full_budget_bytes: u64,
    max_size_bytes: Option<u64>,
    spool: Option<PathBuf>,
    spool_seconds: u64,
    pub step_on: Option<String>,
    /// Each is a kind and a range's name.
    spans: Vec<(String, String)>,
    counts_from: i64,
}

impl Settings {
    pub(crate) fn options(&self) -> Options {
        let (first, end) = self.steps;
        Options {
            first_step: self.counts_from,
            policy: Policy {
                level: self.detail,
                steps: first..end.unwrap_or(i64::MAX),
                full_every: self.full_every,
                full_budget_bytes: self.full_budget_bytes,
            },
            max_bytes: self.max_size_bytes,
            spool: self.spool.clone(),
            spool_interval: Duration::from_secs(self.spool_seconds),
            ..Options::default()
        }
    }

    /// Whether a step ends with each range of this name.
    pub(crate) fn ends_step(&self, range: &str) -> bool {
        matches(self.step_on.as_deref().unwrap_or(USUAL_STEP_RANGE), range)
    }

    /// What `--span` says that a range is.
    pub(crate) fn scope_of(&self, range: &str) -> Option<Scope> {
        self.spans.iter().find(|(_, pattern)| matches(pattern, range)).and_then(|(kind, _)| Scope::of_kind(kind))
    }
}

pub(crate) fn tell(message: &str) {
    write_to_stderr(&format!("marey: {message}\n"));
}
