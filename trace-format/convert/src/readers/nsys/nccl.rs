//! Decides which range speaks for each communication kernel. NCCL launches a group's calls in `ncclGroupEnd`, after
//! their own ranges have ended, and PyTorch builds some collectives from sends and receives.

use std::collections::BTreeMap;

use marey_format::internal::{Group, NameId, RankTime, Span, words};

use super::payload::Payload;
use crate::readers::communication::operation;
use crate::stage::{Call, Capture, CaptureId, Role, Stage};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Part {
    /// PyTorch's range around NCCL's, with the peer's place in the group.
    Torch(NameId, Option<i32>),
    Call(NameId),
    GroupStart,
    GroupEnd,
    /// It makes or ends a communicator.
    Setup,
}

impl Part {
    /// `None` unless the name is that of one of NCCL's own ranges.
    pub(super) fn from_nccl_name(name: &str) -> Option<Self> {
        let function = name.strip_prefix("nccl").filter(|rest| rest.bytes().all(|byte| byte.is_ascii_alphabetic()))?;
        match function {
            "GroupStart" => Some(Self::GroupStart),
            "GroupEnd" => Some(Self::GroupEnd),
            _ if function.starts_with("Comm") => Some(Self::Setup),
            _ => Some(operation(function)).filter(|&op| op != words::UNKNOWN).map(Self::Call),
        }
    }
}

struct Range {
    span: Span,
    part: Part,
    payload: Payload,
    call: Option<Call>,
}

/// By capture and thread.
#[derive(Default)]
pub(super) struct Ranges(BTreeMap<(CaptureId, Option<i64>), Vec<Range>>);

impl Ranges {
    pub(super) fn add(&mut self, capture: CaptureId, span: Span, part: Part, payload: Payload) {
        self.0.entry((capture, span.thread)).or_default().push(Range { span, part, payload, call: None });
    }

    pub(super) fn stage(self, stage: &mut Stage) {
        for (&(capture, _), ranges) in &self.0 {
            for range in ranges {
                note_communicator(stage.capture(capture), range.payload);
            }
        }
        for capture in &mut stage.captures {
            // A job's largest communicator usually holds all its ranks.
            capture.likely_rank = capture.places.values().max_by_key(|(_, size)| size).map(|&(place, _)| place);
        }
        for ((capture, _), mut ranges) in self.0 {
            ranges.sort_by_key(|range| (range.span.start_ns, !matches!(range.part, Part::Torch(..))));
            for range in &mut ranges {
                range.call = range.own_call(stage, capture);
            }
            choose_speakers(&mut ranges);
            for Range { span, call, .. } in ranges {
                stage.span(capture, span, call.map_or(Role::Plain, |call| Role::Call(call.into())));
            }
        }
    }
}

impl Range {
    fn end(&self) -> RankTime {
        self.span.start_ns + self.span.duration_ns.unwrap_or_default()
    }

    fn own_call(&self, stage: &mut Stage, capture: CaptureId) -> Option<Call> {
        let op = match self.part {
            Part::Torch(op, peer_in_group) => return Some(Call { peer_in_group, is_on_device: true, ..Call::new(op) }),
            Part::Call(op) => op,
            _ => return None,
        };
        let mut call = Call { peer_in_group: self.payload.peer, is_on_device: true, ..Call::new(op) };
        let name = self.payload.communicator.map(group_name);
        let size = name.as_ref().and_then(|name| stage.capture(capture).places.get(name)).map(|&(_, size)| size);
        // For these NCCL gives one rank's share of the input.
        let shares = if matches!(op, words::REDUCE_SCATTER | words::ALL_TO_ALL) { size } else { Some(1) };
        call.row.bytes = self.payload.bytes.zip(shares).and_then(|(bytes, shares)| bytes.checked_mul(shares.into()));
        call.row.communicator = name.map(|name| stage.texts.intern(&name));
        call.row.group_name = call.row.communicator;
        call.row.source = Some(words::NCCL);
        Some(call)
    }
}

/// Leaves a `call` only in the ranges that a kernel should take it from. They are one thread's, in order.
fn choose_speakers(ranges: &mut [Range]) {
    // Without NCCL's own ranges, PyTorch's are all there is.
    if !ranges.iter().any(|range| matches!(range.part, Part::Call(_))) {
        return;
    }
    // How many of NCCL's groups are open, and the calls in them.
    let mut depth = 0_u32;
    let mut grouped = Vec::new();
    let mut at = 0;
    while at < ranges.len() {
        match ranges[at].part {
            Part::Torch(words::SEND | words::RECV | words::UNKNOWN, _) => ranges[at].call = None,
            // In a group that is open, its kernel comes later.
            Part::Torch(..) if depth > 0 => ranges[at].call = None,
            Part::Torch(op, _) => {
                let end = ranges[at].end();
                let inside = ranges[at + 1..].iter().take_while(|range| range.span.start_ns < end).count();
                let calls: Vec<_> =
                    ranges[at + 1..][..inside].iter_mut().filter_map(|range| range.call.take()).collect();
                ranges[at].call = Some(sum(op, &calls));
                at += inside;
            }
            Part::GroupStart => depth = depth.saturating_add(1),
            Part::Call(_) if depth > 0 => grouped.push(at),
            Part::GroupEnd if depth > 1 => depth -= 1,
            Part::GroupEnd => {
                let calls: Vec<_> = grouped.iter().filter_map(|&at| ranges[at].call).collect();
                let is_message = |call: &Call| matches!(call.row.op, words::SEND | words::RECV);
                // Messages keep their calls, which wait for the launch of a batch.
                for at in grouped.drain(..) {
                    ranges[at].call.take_if(|call| !is_message(call));
                }
                ranges[at].call = calls.first().map(|first| {
                    let is_one_op = !is_message(first) && calls.iter().all(|call| call.row.op == first.row.op);
                    sum(if is_one_op { first.row.op } else { words::UNKNOWN }, &calls)
                });
                depth = 0;
            }
            Part::Call(_) | Part::Setup => {}
        }
        at += 1;
    }
}

/// Several of NCCL's calls as the one operation that they make up.
fn sum(op: NameId, calls: &[Call]) -> Call {
    let mut whole = Call { is_on_device: true, ..Call::new(op) };
    let Some(first) = calls.first() else { return whole };
    if calls.iter().all(|call| call.row.communicator == first.row.communicator) {
        whole.row.communicator = first.row.communicator;
        whole.row.group_name = first.row.group_name;
    }
    let is_uniform = calls.iter().all(|call| call.row.op == op);
    if is_uniform || op == words::ALL_TO_ALL {
        let mut inputs = calls.iter().filter(|call| call.row.op != words::RECV);
        whole.row.bytes = inputs.try_fold(0_i64, |total, call| total.checked_add(call.row.bytes?));
    }
    if is_uniform && calls.len() == 1 {
        whole.peer_in_group = first.peer_in_group;
    }
    if whole.row.communicator.is_some() {
        whole.row.source = first.row.source.or(whole.row.source);
    }
    whole
}

fn note_communicator(capture: &mut Capture, payload: Payload) {
    let Some(name) = payload.communicator.map(group_name) else { return };
    if let Some((place, size)) = payload.place.zip(payload.size).filter(|(place, size)| place < size) {
        capture.places.insert(name.clone(), (place, size));
    }
    capture.process.groups.entry(name).or_insert(Group { backend: Some("nccl".to_owned()), ..Group::default() });
}

fn group_name(communicator: u64) -> String {
    format!("{communicator:x}")
}

/// Once the ranks are known, gives its members to each group that has them all, in whichever files.
pub(crate) fn link_groups<'a>(captures: impl Iterator<Item = &'a mut Capture>) {
    let mut captures: Vec<_> = captures.filter(|capture| !capture.is_skipped && !capture.places.is_empty()).collect();
    let mut members = BTreeMap::<_, BTreeMap<i32, i32>>::new();
    for capture in &captures {
        for (name, &(place, size)) in &capture.places {
            members.entry((name.clone(), size)).or_default().insert(place, capture.process.rank);
        }
    }
    let mut lists = BTreeMap::<_, std::sync::Arc<[i32]>>::new();
    for ((name, size), ranks) in members {
        if ranks.len() == size as usize {
            lists.insert((name, size), ranks.into_values().collect());
        }
    }
    for capture in &mut captures {
        for (name, &(_, size)) in &capture.places {
            if let Some(ranks) = lists.get(&(name.clone(), size))
                && let Some(group) = capture.process.groups.get_mut(name)
            {
                group.ranks = ranks.clone();
            }
        }
    }
}
