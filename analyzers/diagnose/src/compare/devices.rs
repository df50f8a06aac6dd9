//! Devices that are slower than the other devices of their own process.
//!
//! They seldom do quite the same work, so only kernels that both launch equally often and with equal grids are
//! compared.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use marey_format::internal::Nanos;
use marey_graph::{DeviceProfile, PeerIndex, Peers, SteadyIndex, ratio};

const SLOWER: f64 = 1.1;

pub(crate) struct DeviceLag {
    pub rank: PeerIndex,
    pub device: i32,
    /// The steps in which it is behind.
    pub steps: BTreeMap<SteadyIndex, SharedKernels>,
}

/// The time in the kernels that a device shares with another, in one step.
#[derive(Clone, Copy)]
pub(crate) struct SharedKernels {
    pub own: Nanos,
    pub other: Nanos,
    pub other_device: i32,
    /// One kernel may take longer because of an inner size that its grid does not show. Most of them cannot.
    is_slower_at_most: bool,
}

impl DeviceLag {
    pub(crate) fn excess(&self) -> Nanos {
        self.steps.values().map(|shared| shared.own - shared.other).sum()
    }
}

impl SharedKernels {
    /// `None` if the shared kernels are less than half of the device's work.
    fn measure(own: &DeviceProfile, other: &DeviceProfile) -> Option<Self> {
        let mut shared = Self { own: Nanos(0), other: Nanos(0), other_device: other.device, is_slower_at_most: false };
        let mut count = 0;
        let mut slower_count = 0;
        for (name, total) in &own.kernels {
            let Some(theirs) = other.kernels.get(name) else { continue };
            if total.input_elements > 0 && (total.calls, total.input_elements) == (theirs.calls, theirs.input_elements)
            {
                shared.own += total.time;
                shared.other += theirs.time;
                count += 1;
                slower_count += usize::from(ratio(total.time, theirs.time) >= SLOWER.sqrt());
            }
        }
        shared.is_slower_at_most = slower_count >= 2 && slower_count * 2 > count;
        let all_work = own.kernels.values().map(|total| total.time).sum();
        (ratio(shared.own, all_work) >= 0.5).then_some(shared)
    }

    /// How many times as long the device takes as the other.
    pub(crate) fn factor(&self) -> f64 {
        ratio(self.own, self.other)
    }
}

/// The worst first.
pub(crate) fn find_device_lags(peers: &Peers) -> Vec<DeviceLag> {
    let mut behind = BTreeMap::<_, BTreeMap<_, _>>::new();
    for (index, rank) in peers.ranks.iter_enumerated() {
        for step in peers.steps() {
            let devices = &rank.profile(step).devices;
            for own in devices {
                if let Some(shared) = against_middle_device(own, devices)
                    && shared.factor() >= SLOWER
                    && shared.is_slower_at_most
                {
                    behind.entry((index, own.device)).or_default().insert(step, shared);
                }
            }
        }
    }
    let fewest_steps = peers.step_count().min(2);
    let lags = behind.into_iter().map(|((rank, device), steps)| DeviceLag { rank, device, steps });
    let mut lags: Vec<_> = lags.filter(|lag| lag.steps.len() >= fewest_steps).collect();
    lags.sort_by_cached_key(|lag| Reverse(lag.excess()));
    lags
}

fn against_middle_device(own: &DeviceProfile, devices: &[DeviceProfile]) -> Option<SharedKernels> {
    let others = devices.iter().filter(|other| other.device != own.device);
    let mut comparisons: Vec<_> = others.filter_map(|other| SharedKernels::measure(own, other)).collect();
    comparisons.sort_by(|a, b| a.factor().total_cmp(&b.factor()));
    comparisons.get(comparisons.len().checked_sub(1)? / 2).copied()
}
