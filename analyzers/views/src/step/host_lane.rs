//! What the host of a rank did during a step, whichever step it had got to itself.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use marey_graph::{Error, JobTime, TimeKind, length};

use super::scale::{Ruler, Texts};
use crate::data::{HostBar, StackBar, Ticks};
use crate::scene::{HostCall, Member, Scene, frame_in_words, has_host_lane, host_activity};

/// One bar for each stretch of one kind. Slivers are joined, and take the kind that most of their time has.
pub(super) fn host_bars(
    scene: &Scene,
    member: &Member,
    time: Range<JobTime>,
    ruler: Ruler,
) -> Result<Vec<HostBar>, Error> {
    if !has_host_lane(scene, member.process) {
        return Ok(Vec::new());
    }
    let mut lane = HostLane { reached: ruler.at(time.start), ..HostLane::default() };
    for alike in host_activity(scene, member.process, time)?.chunk_by(|a, b| a.kind == b.kind) {
        let kind = alike[0].kind;
        let length = ruler.at(alike[alike.len() - 1].time.end) - ruler.at(alike[0].time.start);
        if length > ruler.finest() || kind.is_pause() || kind == TimeKind::Blocked {
            lane.join_slivers();
            lane.extend(kind, length);
        } else {
            *lane.slivers.entry(kind).or_default() += length;
            if lane.slivers.values().sum::<Ticks>() > ruler.finest() {
                lane.join_slivers();
            }
        }
    }
    lane.join_slivers();
    Ok(lane.bars)
}

#[derive(Default)]
struct HostLane {
    bars: Vec<HostBar>,
    /// The end of the last bar.
    reached: Ticks,
    /// The time of each kind since then.
    slivers: BTreeMap<TimeKind, Ticks>,
}

impl HostLane {
    fn extend(&mut self, kind: TimeKind, length: Ticks) {
        match self.bars.last_mut() {
            Some(last) if last.kind == kind => last.length += length,
            _ if length > 0 => self.bars.push(HostBar { kind, start: self.reached, length }),
            _ => {}
        }
        self.reached += length;
    }

    fn join_slivers(&mut self) {
        let slivers = std::mem::take(&mut self.slivers);
        if let Some((&kind, _)) = slivers.iter().max_by_key(|&(_, length)| length) {
            self.extend(kind, slivers.values().sum());
        }
    }
}

/// The longest `most` of the calls. No call is longer than its caller, so none is left without one.
pub(super) fn stack_bars<'a>(
    calls: &[HostCall<'a>],
    most: usize,
    ruler: Ruler,
    texts: &mut Texts<'a>,
) -> Vec<StackBar> {
    let mut kept: Vec<usize> = (0..calls.len()).collect();
    if kept.len() > most {
        kept.select_nth_unstable_by_key(most, |&position| (Reverse(length(&calls[position].time)), position));
        kept.truncate(most);
        kept.sort_unstable();
    }
    let mut bars = Vec::new();
    for call in kept.into_iter().map(|position| &calls[position]) {
        let start = ruler.at(call.time.start);
        bars.push(StackBar(
            call.depth,
            texts.index(frame_in_words(call.frame)),
            start,
            ruler.at(call.time.end) - start,
        ));
    }
    bars
}
