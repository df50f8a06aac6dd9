//! One clock for the whole job.

use std::collections::BTreeMap;
use std::ops::{Add, Sub};

use marey_format::internal::{Nanos, Process, RankTime};
use serde::Serialize;

use crate::calls::Pattern;
use crate::job::Part;
use crate::matching::Meeting;
use crate::median;

/// A clock is fitted from the ends of at least this many barriers.
const FEWEST_BARRIERS: usize = 3;

/// Nanoseconds since the job's first step began, on the lowest rank's clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct JobTime(pub i64);

impl Add<Nanos> for JobTime {
    type Output = Self;
    fn add(self, length: Nanos) -> Self {
        Self(self.0.saturating_add(length.0))
    }
}

impl Sub for JobTime {
    type Output = Nanos;
    fn sub(self, earlier: Self) -> Nanos {
        Nanos(self.0.saturating_sub(earlier.0))
    }
}

#[derive(Debug)]
pub(crate) struct Clocks {
    /// Each part's clock minus the first part's.
    offsets: Vec<Option<Nanos>>,
    pub origin: RankTime,
}

impl Clocks {
    pub(crate) fn fit(parts: &[Part], processes: &[Process], meetings: &[Meeting]) -> Self {
        // Parts under one boot id read one monotonic clock, and each says what it added to it.
        let mut first_of_boot = BTreeMap::new();
        let hosts = parts.iter().enumerate().map(|(index, part)| {
            let process = &processes[part.process];
            match (process.os_process.as_ref().filter(|os| !os.boot_id.is_empty()), process.clock_origin_ns) {
                (Some(os), Some(added)) => {
                    let (first, first_added) = *first_of_boot.entry(&os.boot_id).or_insert((index, added));
                    (first, Nanos(added) - Nanos(first_added))
                }
                _ => (index, Nanos(0)),
            }
        });
        let (host_of, within_host): (Vec<usize>, Vec<Nanos>) = hosts.unzip();

        let mut host_offsets = BTreeMap::from([(0, Nanos(0))]);
        let barriers = || meetings.iter().filter(|meeting| meeting[0].of(parts).pattern == Pattern::Barrier);
        // Members leave a barrier together. Each round reaches the hosts that share barriers with fitted ones.
        while host_of.iter().any(|host| !host_offsets.contains_key(host)) {
            let mut differences = BTreeMap::<usize, Vec<Nanos>>::new();
            for meeting in barriers() {
                let ends = meeting.iter().map(|at| (host_of[at.part], at.of(parts).run.end - within_host[at.part]));
                let fitted = ends.clone().filter_map(|(host, end)| Some(end - *host_offsets.get(&host)?));
                let Some(together) = median(fitted) else { continue };
                for (host, end) in ends.filter(|(host, _)| !host_offsets.contains_key(host)) {
                    differences.entry(host).or_default().push(end - together);
                }
            }
            differences.retain(|_, differences| differences.len() >= FEWEST_BARRIERS);
            if differences.is_empty() {
                break;
            }
            host_offsets.extend(differences.into_iter().filter_map(|(host, found)| Some((host, median(found)?))));
        }
        let offset = |(host, within): (&usize, Nanos)| Some(*host_offsets.get(host)? + within);
        let offsets: Vec<_> = host_of.iter().zip(within_host).map(offset).collect();
        let starts =
            parts.iter().zip(&offsets).map(|(part, offset)| part.skeleton.times[0] - offset.unwrap_or_default());
        Self { origin: starts.min().unwrap_or_default(), offsets }
    }

    pub(crate) fn offset(&self, part: usize) -> Option<Nanos> {
        self.offsets[part]
    }

    /// A clock that could not be fitted is taken as it is.
    pub(crate) fn align(&self, part: usize, time: RankTime) -> JobTime {
        JobTime((time - self.origin - self.offsets[part].unwrap_or_default()).0)
    }

    pub(crate) fn local(&self, part: usize, time: JobTime) -> RankTime {
        self.origin + (Nanos(time.0) + self.offsets[part].unwrap_or_default())
    }
}
