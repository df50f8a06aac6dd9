//! `processes/<process>.json`: who recorded, where, and what was lost.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use super::memory::{FailedAllocation, HostMemory};
use super::os_process::OsProcess;
use crate::base::error::Error;
use crate::base::time::{Nanos, RankTime};
use crate::base::version::FORMAT_VERSION;
use crate::base::warning::{Warning, WarningKind};
use crate::description::stored::{REPAIRED, kind_of_loss, kind_of_warning};
use crate::files::json::{parse_json, read_small};
use crate::files::layout::Layout;
use crate::files::replace::replace_file_durably;

/// A recording process rewrites its file at least this often.
pub const HEARTBEAT: Duration = Duration::from_secs(10);

/// A process on another host counts as dead after this long without a heartbeat.
const SILENCE: Duration = Duration::from_secs(60);

/// How a file begins that marey wrote without spaces.
const OWN_START: &[u8] = br#"{"format_version":1,"rank":"#;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Process {
    /// The stem of its file.
    #[serde(skip)]
    pub name: String,
    pub format_version: u32,
    pub rank: i32,
    pub world_size: Option<i32>,
    pub host: Option<String>,
    /// Set in an import.
    pub source: Option<Source>,
    pub os_process: Option<OsProcess>,
    /// The Python processes above it, as [`OsProcess::short_name`] names them.
    pub ancestors: Vec<String>,
    /// Recordings of one `os_process` that have the same go on from each other.
    pub series: Option<String>,
    pub job_id: Option<String>,
    pub restart_count: Option<i64>,
    /// The job gave its first step a number above 0.
    pub resumed: bool,
    /// Tells apart jobs that run at once and have no id.
    pub rendezvous: Option<String>,
    /// A random id that the ranks of a job share through their store.
    pub store_id: Option<String>,
    /// What was added to the host's monotonic clock to give this process's times.
    pub clock_origin_ns: Option<i64>,
    /// Processes that name the same clock have times on it, and need no aligning.
    pub clock: Option<String>,
    pub started_ns: Option<RankTime>,
    pub updated_ns: Option<RankTime>,
    pub closed: bool,
    pub progress: Option<Progress>,
    /// Set while the process makes no progress.
    pub stall: Option<Stall>,
    /// Set from the start if its size is limited.
    pub retired: Option<Retired>,
    pub spool: Option<Spool>,
    pub batch_size: Option<i64>,
    /// The latest reading.
    pub host_memory: Option<HostMemory>,
    /// The latest few, oldest first.
    pub failed_allocations: Vec<FailedAllocation>,
    pub devices: Vec<Device>,
    pub groups: BTreeMap<String, Group>,
    /// From a Flight Recorder dump: by group, the number of its last launch, which may have no row.
    pub last_sequences: BTreeMap<String, i64>,
    pub versions: BTreeMap<String, String>,
    pub environment: BTreeMap<String, String>,
    pub losses: BTreeMap<String, u64>,
    /// The steps that the recorder's losses can lie in, as each stretch's first and last. Empty if that is not known.
    pub lossy_steps: Vec<[i64; 2]>,
    pub warnings: Vec<String>,
    /// Sentences on rows that were already missing in what it was imported from.
    pub damage: Vec<String>,
    /// Set at its close, for the tables that have several parts: how many were written.
    pub parts: BTreeMap<String, u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    /// The step that is running.
    pub step: i64,
    /// The median length of the last few steps.
    pub step_ns: Option<Nanos>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Stall {
    pub since_ns: RankTime,
    /// A thread held the GIL and did not let go.
    pub is_gil_held: bool,
    /// The training thread's stack is first.
    pub stacks: Vec<Stack>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Stack {
    pub is_training: bool,
    /// Innermost first, such as `load (train.py:12)`.
    pub frames: Vec<String>,
}

/// The old parts that were deleted to keep within a size. The format calls them retired.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Retired {
    /// By table, how many of its first parts are gone.
    pub parts: BTreeMap<String, u32>,
    /// The first step of which no row is gone.
    pub first_whole_step: Option<i64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Spool {
    pub folder: PathBuf,
    /// The trace's own folder has copies of the journals that lack no step or communication.
    pub is_copied: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Source {
    pub format: String,
    /// Without its folder, since traces get shared.
    pub file: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Device {
    pub index: i32,
    pub name: Option<String>,
    pub uuid: Option<String>,
    pub pci_address: Option<String>,
    pub memory_bytes: Option<i64>,
    pub multiprocessors: Option<i32>,
    pub compute_capability: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Group {
    /// Global ranks, in the group's order.
    pub ranks: Arc<[i32]>,
    pub backend: Option<String>,
    pub description: Option<String>,
}

impl Process {
    /// Every rank is below this, so a list by rank is never large.
    pub const MAX_RANKS: i32 = 1 << 20;

    /// Keeps it in place of the oldest, if there are many. A job may fail on purpose in every step.
    pub fn note_failure(&mut self, failure: FailedAllocation) {
        const MOST_KEPT: usize = 8;
        if self.failed_allocations.len() >= MOST_KEPT {
            self.failed_allocations.remove(0);
        }
        self.failed_allocations.push(failure);
    }

    pub fn new(name: impl Into<String>, rank: i32) -> Self {
        Self { name: name.into(), format_version: FORMAT_VERSION, rank, ..Self::default() }
    }

    pub(crate) fn load(name: &str, path: &Path) -> Result<Self, Error> {
        Self::parse(name, &read_small(path)?, path)
    }

    pub(crate) fn parse(name: &str, bytes: &[u8], path: &Path) -> Result<Self, Error> {
        let process = Self::decode(bytes, path)?;
        if process.rank >= Self::MAX_RANKS {
            let reason = format!("its rank {} is past the limit of {} ranks", process.rank, Self::MAX_RANKS);
            return Err(Error::damaged(path, reason));
        }
        Ok(Self { name: name.to_owned(), ..process })
    }

    fn decode(bytes: &[u8], path: &Path) -> Result<Self, Error> {
        // What marey wrote itself needs none of the leniency below, which is ten times slower.
        if bytes.strip_prefix(OWN_START).is_some_and(|rest| rest.first().is_some_and(u8::is_ascii_digit))
            && let Ok(process) = serde_json::from_slice::<Self>(bytes)
        {
            return Ok(process);
        }
        let json = parse_json(bytes, path)?;
        match json["format_version"].as_u64() {
            None => return Err(Error::damaged(path, "it has no whole number `format_version`")),
            Some(version) if version > FORMAT_VERSION.into() => {
                return Err(Error::NewerFormat { path: path.to_owned(), version });
            }
            Some(_) if json["rank"].as_u64().is_none() => {
                return Err(Error::damaged(path, "it has no whole number `rank`"));
            }
            Some(_) => {}
        }
        serde_json::from_value(json).map_err(|error| Error::damaged(path, error))
    }

    /// Replaces the file atomically.
    pub fn save(&self, layout: &Layout) -> Result<(), Error> {
        let path = layout.process_file(&self.name);
        let is_large = self.groups.values().any(|group| group.ranks.len() > 64);
        let text = if is_large { serde_json::to_vec(self) } else { serde_json::to_vec_pretty(self) };
        let text = text.map_err(|error| Error::damaged(&path, error))?;
        replace_file_durably(&path, &path.with_extension("tmp"), &text).map_err(Error::io(&path))
    }

    /// How many of a table's first parts have been deleted, to keep within a size.
    pub(crate) fn deleted_parts(&self, table: &str) -> u32 {
        self.retired.as_ref().and_then(|retired| retired.parts.get(table).copied()).unwrap_or(0)
    }

    /// The first step of which no row has been deleted, if any have.
    pub fn first_whole_step(&self) -> Option<i64> {
        self.retired.as_ref()?.first_whole_step
    }

    /// Stores what was met while reading its rows, for a copy that will not meet it again.
    pub fn note_damage(&mut self, damage: &[Warning]) {
        let prefix = format!("rank {}: ", self.rank);
        for warning in damage {
            let list = if warning.is_data_loss() { &mut self.damage } else { &mut self.warnings };
            list.push(warning.text().trim_start_matches(&prefix).to_owned());
        }
    }

    pub fn may_have_lost_rows_of(&self, step: i64) -> bool {
        self.lossy_steps.iter().any(|&[first, last]| (first..=last).contains(&step))
    }

    /// The kinds of its `losses`, its `warnings` and its `damage`.
    pub fn warning_kinds(&self) -> impl Iterator<Item = WarningKind> {
        let losses = self.losses.iter().filter(|(_, count)| **count > 0).map(|(name, _)| kind_of_loss(name));
        let warnings = self.warnings.iter().map(|text| kind_of_warning(text));
        losses.chain(warnings).chain(self.damage.iter().map(|_| WarningKind::DamagedFile))
    }

    /// Whether the process ended without closing its recording, whether or not that has been repaired since.
    pub fn was_killed(&self) -> bool {
        if self.closed { self.warnings.iter().any(|warning| warning == REPAIRED) } else { !self.is_recording() }
    }

    /// Exact on the recording host; elsewhere judged by the heartbeat.
    pub fn is_recording(&self) -> bool {
        if self.closed {
            return false;
        }
        if let (Some(theirs), Some(ours)) = (&self.os_process, OsProcess::current())
            && (&theirs.boot_id, &theirs.pid_namespace) == (&ours.boot_id, &ours.pid_namespace)
        {
            return OsProcess::running(theirs.pid).as_ref() == Some(theirs);
        }
        let silent_since = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().saturating_sub(SILENCE);
        self.updated_ns.is_some_and(|updated| i128::from(updated.0) > silent_since.as_nanos() as i128)
    }
}
