//! What a rank's host did, under the kinds that the critical path gives the same time.

use std::ops::Range;

use marey_format::internal::RankTime;
use marey_graph::{Bar, Error, JobTime, ProcessIndex, TimeKind, query};
use rustc_hash::FxHashMap;

use super::lookup::Scene;

/// Whether a rank's row has a lane for its host, beside the lane of its device.
pub(crate) fn has_host_lane(scene: &Scene, process: ProcessIndex) -> bool {
    let process = scene.job.process(process);
    process.has_kernels() && !process.lacks_host
}

/// Bars with no gaps or overlaps.
pub(crate) fn host_activity<'a>(
    scene: &Scene<'a>,
    process: ProcessIndex,
    time: Range<JobTime>,
) -> Result<Vec<Bar<'a>>, Error> {
    let detail = scene.job.process(process).load_detail()?;
    let knows_sleep = scene.job.process(process).has_cpu_times;
    let mut bars = query::load_timeline(scene.job, process)?.host_bars(time);
    // Names are interned, so each is looked up once.
    let mut api_calls = FxHashMap::default();
    for bar in &mut bars {
        // Without the scheduler's counters, a long call cannot be told from sleep.
        if bar.kind == TimeKind::Stall && !knows_sleep {
            bar.kind = if bar.name.is_empty() { TimeKind::Untraced } else { TimeKind::Host };
        } else if bar.kind == TimeKind::Host && !bar.name.is_empty() {
            let look_up = || {
                let middle = JobTime(bar.time.start.0.midpoint(bar.time.end.0));
                detail.host_piece_at(on_own_clock(scene, process, middle)).is_api_call()
            };
            if *api_calls.entry(bar.name.as_ptr()).or_insert_with(look_up) {
                bar.kind = TimeKind::Launch;
            }
        }
    }
    Ok(bars)
}

/// The inverse of aligning. Clocks drift so little that a few corrections find it.
pub(crate) fn on_own_clock(scene: &Scene, process: ProcessIndex, time: JobTime) -> RankTime {
    let mut guess = scene.job.origin();
    for _ in 0..4 {
        guess = guess + (time - scene.job.align(process, guess));
    }
    guess
}
