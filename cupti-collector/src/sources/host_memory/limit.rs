//! The limit on this process's memory: the lowest of its control groups', or else the machine's memory.

use std::fs;
use std::path::{Path, PathBuf};

/// The names of a control group's files and fields.
struct Version {
    mount: &'static str,
    limit: &'static str,
    /// In `memory.stat`. The kernel can drop the cache of files, so that is left out.
    used: &'static [&'static str],
    /// It has the field `oom_kill`.
    events: &'static str,
}

const VERSION_1: Version = Version {
    mount: "sys/fs/cgroup/memory",
    limit: "memory.limit_in_bytes",
    used: &["total_rss", "total_shmem"],
    events: "memory.oom_control",
};
const VERSION_2: Version =
    Version { mount: "sys/fs/cgroup", limit: "memory.max", used: &["anon", "shmem"], events: "memory.events" };

pub(super) struct Limit {
    pub bytes: i64,
    /// The group that sets it.
    group: Option<PathBuf>,
    /// The process's own group, where the kernel counts the processes that it kills.
    own_group: Option<PathBuf>,
    version: &'static Version,
    meminfo: PathBuf,
}

impl Limit {
    pub(super) fn find(root: &Path) -> Self {
        let memberships = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
        let path_after = |controller| memberships.lines().find_map(|line| Some(line.split_once(controller)?.1));
        let (version, path) = match path_after(":memory:/") {
            Some(path) => (&VERSION_1, path),
            None => (&VERSION_2, path_after("0::/").unwrap_or_default()),
        };
        // A container may see only its own group, at the top, under a path that is the host's.
        let groups = Path::new(path).ancestors().map(|group| root.join(version.mount).join(group));
        let groups: Vec<_> = groups.filter(|group| group.join(version.limit).exists()).collect();

        let meminfo = root.join("proc/meminfo");
        let bytes = sum_of_fields(&meminfo, &["MemTotal:"]).unwrap_or(i64::MAX);
        let mut limit = Self { bytes, group: None, own_group: groups.first().cloned(), version, meminfo };
        for group in groups {
            let text = fs::read_to_string(group.join(version.limit)).unwrap_or_default();
            if let Some(bytes) = text.trim().parse().ok().filter(|&bytes| bytes < limit.bytes) {
                limit.bytes = bytes;
                limit.group = Some(group);
            }
        }
        limit
    }

    pub(super) fn is_cgroup(&self) -> bool {
        self.group.is_some()
    }

    pub(super) fn used_bytes(&self) -> Option<i64> {
        match &self.group {
            Some(group) => sum_of_fields(&group.join("memory.stat"), self.version.used),
            None => Some(self.bytes - sum_of_fields(&self.meminfo, &["MemAvailable:"])?),
        }
    }

    /// Since the group was made.
    pub(super) fn oom_kills(&self) -> i64 {
        let events = self.own_group.as_ref().map(|group| group.join(self.version.events));
        events.and_then(|events| sum_of_fields(&events, &["oom_kill"])).unwrap_or(0)
    }
}

/// For the kernel's files with lines such as `RssAnon: 12 kB` or `anon 4096`. `None` if it has none of the fields.
pub(super) fn sum_of_fields(path: &Path, fields: &[&str]) -> Option<i64> {
    let value_in = |line: &str| {
        let mut words = line.split_ascii_whitespace();
        words.next().filter(|name| fields.contains(name))?;
        let number: i64 = words.next()?.parse().ok()?;
        Some(if words.next() == Some("kB") { number << 10 } else { number })
    };
    fs::read_to_string(path).ok()?.lines().filter_map(value_in).reduce(i64::saturating_add)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The limit, whether it is a group's, the use and the kills.
    fn found_among(files: &[(&str, &str)]) -> (i64, bool, Option<i64>, i64) {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in [("proc/meminfo", "MemTotal: 100 kB\nMemAvailable: 90 kB\n")].iter().chain(files) {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let limit = Limit::find(root.path());
        (limit.bytes, limit.is_cgroup(), limit.used_bytes(), limit.oom_kills())
    }

    #[test]
    fn the_limit_of_a_job_holds_for_its_tasks() {
        let files = [
            ("proc/self/cgroup", "0::/job/task\n"),
            ("sys/fs/cgroup/job/memory.max", "5000\n"),
            ("sys/fs/cgroup/job/memory.stat", "anon 3000\nfile 900\nshmem 200\nanon_thp 7\n"),
            ("sys/fs/cgroup/job/task/memory.max", "max\n"),
            ("sys/fs/cgroup/job/task/memory.events", "oom 3\noom_kill 2\n"),
        ];
        assert_eq!(found_among(&files), (5000, true, Some(3200), 2));
    }

    #[test]
    fn a_container_finds_its_group_at_the_top() {
        let files = [
            ("proc/self/cgroup", "5:cpu:/docker/a\n4:memory:/docker/a\n0::/\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "6000\n"),
            ("sys/fs/cgroup/memory/memory.stat", "rss 1\ntotal_rss 700\ntotal_shmem 0\n"),
        ];
        assert_eq!(found_among(&files), (6000, true, Some(700), 0));
    }

    #[test]
    fn without_a_limit_the_machine_is_one() {
        let unlimited = [("proc/self/cgroup", "0::/\n"), ("sys/fs/cgroup/memory.max", "max\n")];
        assert_eq!(found_among(&unlimited), (102_400, false, Some(10_240), 0));
        assert_eq!(found_among(&[]), found_among(&unlimited));
    }
}
