//! What the paths of the steady steps are made of.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use marey_format::internal::Nanos;
use rustc_hash::FxHashMap;

use super::result::{KindShare, Label, StepPath};

pub(super) struct PathTotals<'a> {
    by_label: Vec<(&'a Label, Nanos)>,
    step_count: i64,
}

impl<'a> PathTotals<'a> {
    pub(super) fn new(steps: &'a [StepPath]) -> Self {
        let steady = steps.iter().filter(|step| step.steady);
        let mut by_address = FxHashMap::default();
        for segment in steady.clone().flat_map(|step| &step.segments) {
            let (_, total) = by_address.entry(Arc::as_ptr(&segment.label)).or_insert((&*segment.label, Nanos(0)));
            *total += segment.end_ns - segment.start_ns;
        }
        Self { by_label: by_address.into_values().collect(), step_count: steady.count().max(1) as i64 }
    }

    pub(super) fn kinds(&self) -> Vec<KindShare> {
        let kinds = self.by(|label| Some(label.kind));
        kinds.into_iter().map(|(kind, duration_ns)| KindShare { kind, duration_ns }).collect()
    }

    /// The mean per step under each key, the largest first. A label with no key is left out.
    pub(super) fn by<Key: Ord>(&self, key: impl Fn(&'a Label) -> Option<Key>) -> Vec<(Key, Nanos)> {
        let mut totals = BTreeMap::<Key, Nanos>::new();
        for &(label, length) in &self.by_label {
            if let Some(key) = key(label) {
                *totals.entry(key).or_default() += length;
            }
        }
        let mut means: Vec<_> =
            totals.into_iter().map(|(key, total)| (key, Nanos(total.0 / self.step_count))).collect();
        means.sort_by_key(|&(_, length)| Reverse(length));
        means
    }
}
