//! The process groups that Python has described, by the addresses of their C++ objects.

use std::sync::{Arc, LazyLock};

use arc_swap::ArcSwap;
use rustc_hash::FxHashMap;

use crate::events::host::Carrier;

/// A group may have one backend for tensors on a GPU, and another for the rest.
#[derive(Debug)]
pub struct GroupOnDevice {
    pub name: String,
    /// Global ranks. Empty where they are not known.
    pub ranks: Vec<i32>,
    /// Of its collectives, and of its sends and receives.
    pub carriers: [Carrier; 2],
}

/// By address, and by whether it is for a GPU.
type Groups = FxHashMap<(usize, bool), Arc<GroupOnDevice>>;

static GROUPS: LazyLock<ArcSwap<Groups>> = LazyLock::new(ArcSwap::default);

pub fn meet_group(address: usize, is_on_gpu: bool, group: GroupOnDevice) {
    let group = Arc::new(group);
    change(|groups| _ = groups.insert((address, is_on_gpu), group.clone()));
}

/// To be called before the address can be another group's, and when the group's members change.
pub fn forget_group(address: usize) {
    change(|groups| groups.retain(|&(known, _), _| known != address));
}

pub(super) fn find(address: usize, is_on_gpu: bool) -> Option<Arc<GroupOnDevice>> {
    GROUPS.load().get(&(address, is_on_gpu)).cloned()
}

fn change(change: impl Fn(&mut Groups)) {
    GROUPS.rcu(|groups| {
        let mut groups = Groups::clone(groups);
        change(&mut groups);
        groups
    });
}
