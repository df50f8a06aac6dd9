//! What a rule has found in one process: the edit that stands for the fix, and the time that is charged to the cause.

use std::collections::BTreeMap;
use std::ops::Range;

use marey_format::internal::{Nanos, RankTime};
use marey_graph::{CallIndex, ProcessEdit, Synchronisation, length};

use super::locating::Charge;
use super::step::Work;

#[derive(Default)]
pub(crate) struct Found {
    pub edit: ProcessEdit,
    /// How often the cause occurred. The rule decides what one occurrence is.
    pub count: usize,
    /// Any other total that the rule wants, such as bytes.
    pub amount: f64,
    pub(super) time: Nanos,
    pub(super) steps_with_it: usize,
    pub(super) charges: Vec<Charge>,
    pub(super) tallies: BTreeMap<&'static str, Nanos>,
    pub(super) calls: BTreeMap<CallIndex, CallFate>,
}

#[derive(Clone, Copy)]
pub(super) enum CallFate {
    Dropped,
    /// It also carries what other calls did, which takes this long.
    Longer(Nanos),
}

impl Found {
    /// After the fix, the host's `time` takes `factor` times as long.
    pub(crate) fn shorten_host(&mut self, time: Range<RankTime>, factor: f64) {
        self.edit.shorten_host(time.clone(), factor);
        self.charge(time.clone(), length(&time));
    }

    /// After the fix, this work takes `factor` times as long.
    pub(crate) fn shorten(&mut self, work: &Work, factor: f64) {
        self.scale(work, factor);
        let Some(kernel) = work.kernel else { return self.charge(work.time.clone(), work.length()) };
        self.time += work.length();
        let time = work.asked_at..work.asked_at + Nanos(1);
        self.charges.push(Charge { time, cost: work.length(), kernel: Some(kernel) });
    }

    /// The same, for work whose time is charged elsewhere.
    pub(crate) fn scale(&mut self, work: &Work, factor: f64) {
        match work.kernel {
            Some(kernel) => self.edit.scale_kernel(kernel, factor),
            None => self.edit.shorten_host(work.time.clone(), factor),
        }
    }

    /// After the fix, the host does not wait for the device in these calls.
    pub(crate) fn skip_waits<'a>(&mut self, waits: impl IntoIterator<Item = &'a Synchronisation<'a>>) {
        self.edit.skipped_waits.extend(waits.into_iter().map(|wait| wait.index));
    }

    /// After the fix, this collective is not made. That holds if all its members are dropped.
    pub(crate) fn drop_call(&mut self, call: CallIndex) {
        self.calls.insert(call, CallFate::Dropped);
    }

    pub(crate) fn lengthen_call(&mut self, call: CallIndex, by: Nanos) {
        self.calls.insert(call, CallFate::Longer(by));
    }

    /// Counts `cost` as the cause's, at the place where the host was during `time`. It edits nothing.
    pub(crate) fn charge(&mut self, time: Range<RankTime>, cost: Nanos) {
        self.time += cost;
        self.charges.push(Charge { time, cost, kernel: None });
    }

    /// Adds time to one of the rule's own labels, by which it can choose its advice.
    pub(crate) fn tally(&mut self, label: &'static str, time: Nanos) {
        *self.tallies.entry(label).or_default() += time;
    }
}
