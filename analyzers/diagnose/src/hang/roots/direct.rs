//! Faults that a rank's own record shows: a wrong call, a stuck kernel, an end that it never saw.

use std::collections::{BTreeMap, BTreeSet};

use marey_text::numbered;

use super::found::Root;
use super::search::Search;
use crate::hang::records::{Call, Records};
use crate::hang::result::State;
use crate::hang::waits::Wait;

/// Only a group's first mismatch counts, because the numbers of its later calls mean nothing.
pub(super) fn find_mismatches(search: &mut Search) {
    let records = search.records;
    let mut waits: Vec<&Wait> = search.waits.iter().filter(|wait| !wait.mismatched.is_empty()).collect();
    waits.sort_by_key(|wait| wait.call.row.sequence);
    let mut seen_groups = BTreeSet::new();
    for wait in waits {
        let members = records.members(&records[wait.waiting[0].rank], wait.call.group());
        if !seen_groups.insert((wait.call.group(), members.first())) {
            continue;
        }
        for &rank in &wait.mismatched {
            if let Some(text) = describe_mismatch(records, wait, members, rank) {
                search.add_cause(rank, Root::culprit(State::Mismatch, text));
            }
        }
    }
}

/// Sets the rank's call against another member's, which is one of the majority if there is one.
fn describe_mismatch(records: &Records, wait: &Wait, members: &[i32], rank: i32) -> Option<String> {
    let call = call_in(records, wait, rank)?;
    let called = signature(call);
    let (other_rank, other_call) = members
        .iter()
        .filter_map(|&member| Some((member, call_in(records, wait, member)?)))
        .filter(|(_, other_call)| signature(other_call) != called)
        .min_by_key(|(member, _)| wait.mismatched.contains(member))?;
    Some(format!(
        "called {called}{}, where rank {other_rank} called {}{}.",
        call.place_in_brackets(),
        signature(other_call),
        other_call.place_in_brackets()
    ))
}

/// The rank's call with the wait's sequence number, finished or not.
fn call_in<'a>(records: &'a Records, wait: &Wait, rank: i32) -> Option<&'a Call> {
    let record = records.get(rank)?;
    let index = record.find_call(&wait.call.channel, wait.call.row.sequence?)?;
    Some(record.call(index))
}

/// Such as `all_reduce 12 of group 0 on 64 bytes of float32`.
fn signature(call: &Call) -> String {
    let mut text = call.describe();
    if let (Some(bytes), Some(dtype)) = (call.row.bytes, &call.dtype) {
        text += &format!(" on {bytes} bytes of {dtype}");
    }
    if let Some(root) = call.row.peer {
        text += &format!(" with root {root}");
    }
    text
}

pub(super) fn find_stuck_kernels(search: &mut Search) {
    let mut ranks_by_kernel = BTreeMap::<&str, Vec<i32>>::new();
    for record in search.records.iter() {
        if let Some(kernel) = &record.stuck_kernel {
            ranks_by_kernel.entry(kernel).or_default().push(record.rank());
        }
    }
    for (kernel, ranks) in ranks_by_kernel {
        // Several ranks in one kernel may be waiting in it for another.
        let is_sure = ranks.len() == 1;
        for rank in ranks {
            let text = format!("is stuck on its device, whose first unfinished work is {kernel}.");
            search.add_cause(rank, Root { state: State::StuckInKernel, is_sure, text });
        }
    }
}

pub(super) fn find_left_behind(search: &mut Search) {
    for (&rank, &index) in &search.waits.left_behind {
        let wait = &search.waits[index];
        let text = format!(
            "never saw the end of {}, which {} finished. Its GPU or its connection failed, or it dumped early.",
            wait.call.describe(),
            numbered("rank", &wait.finished)
        );
        search.add_cause(rank, Root::culprit(State::LeftBehind, text));
    }
    for record in search.records.iter().filter(|record| record.is_outdated) {
        let text = "has a record that ends before the job stopped, as when a rank dumps on an error of its own.";
        let root = Root { state: State::LeftBehind, is_sure: record.is_foreign(), text: text.to_owned() };
        search.add_cause(record.rank(), root);
    }
}
