//! Telling whether the process that made a recording is still running.

use std::fs;

use serde::{Deserialize, Serialize};

/// One process of one Linux boot. Its id alone would not do: ids are reused, and each container has its own.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct OsProcess {
    pub boot_id: String,
    pub pid_namespace: String,
    pub pid: u32,
    pub start_ticks: u64,
}

impl OsProcess {
    pub fn current() -> Option<Self> {
        Self::running(std::process::id())
    }

    pub(crate) fn short_name(&self) -> String {
        format!("{}:{}", self.pid, self.start_ticks)
    }

    /// `None` if no such process runs here, or only its zombie.
    pub(super) fn running(pid: u32) -> Option<Self> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        // The command name, in parentheses, may itself hold spaces and parentheses.
        let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
        if matches!(fields.next()?, "Z" | "X") {
            return None;
        }
        Some(Self {
            boot_id: fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?.trim().to_owned(),
            pid_namespace: fs::read_link("/proc/self/ns/pid").ok()?.to_string_lossy().into_owned(),
            pid,
            start_ticks: fields.nth(18)?.parse().ok()?,
        })
    }
}
