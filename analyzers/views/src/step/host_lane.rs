//! What the host of a device did during a step, whichever step it had got to itself.

use std::ops::Range;

use marey_graph::{Error, JobTime, TimeKind, query};

use super::scale::{Ruler, Texts};
use crate::data::HostBar;
use crate::scene::{Member, Scene};

/// Whether a rank's row has a lane for its host, beside the lane of its device.
pub(super) fn has_host_lane(scene: &Scene, member: &Member) -> bool {
    let process = scene.job.process(member.process);
    process.has_kernels() && !process.lacks_host
}

/// Short pieces are joined, and go by the name of the longest.
pub(super) fn host_bars<'a>(
    scene: &Scene<'a>,
    member: &Member,
    time: Range<JobTime>,
    ruler: Ruler,
    texts: &mut Texts<'a>,
) -> Result<Vec<HostBar>, Error> {
    let mut bars = Vec::<HostBar>::new();
    if !has_host_lane(scene, member) {
        return Ok(bars);
    }
    let mut longest_named = 0;
    for piece in query::load_timeline(scene.job, member.process)?.host_bars(time) {
        let start = ruler.at(piece.time.start);
        let length = ruler.at(piece.time.end) - start;
        let name = piece.operator.unwrap_or(piece.name);
        let is_short = length <= ruler.finest();
        let kind = if piece.kind == TimeKind::Untraced && is_short { TimeKind::Host } else { piece.kind };
        match bars.last_mut() {
            Some(last) if is_short && last.kind == kind && last.length < ruler.finest() => {
                if length > longest_named && !name.is_empty() {
                    last.name = texts.index(name);
                    longest_named = length;
                }
                last.length = start + length - last.start;
            }
            _ => {
                longest_named = if name.is_empty() { 0 } else { length };
                bars.push(HostBar { kind, name: texts.index(name), start, length });
            }
        }
    }
    Ok(bars)
}
