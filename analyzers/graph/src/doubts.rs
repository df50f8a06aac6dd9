//! What keeps a job's graph from being the whole story. Any such doubt rules out a verdict.

use marey_format::Trace;
use marey_format::internal::{Process, WarningKind, Warnings};

use crate::job::Job;
use crate::job_steps::JobStep;
use crate::part::Part;

/// With more of the steady steps' communications unmatched than this, the graph does not describe the job.
const MOST_UNMATCHED: f64 = 0.1;
/// The share of the steps that may be left out because events were dropped in them.
const MOST_LOSSY: f64 = 0.1;

/// The calls of the steady steps that had other ranks to meet.
#[derive(Default)]
struct Matching {
    calls: usize,
    unmatched: usize,
}

/// Marks as partial the steps in which the recorder may have dropped events, if they are few. If they are many, the
/// rest is no fair sample: a rank that is in trouble is the likeliest to drop events.
pub(crate) fn leave_out_lossy_steps(job: &mut Job) {
    let is_lossy = |step: &JobStep| is_lossy(job.trace, step);
    let selected = job.steps.iter().filter(|step| step.selected);
    let lossy = selected.clone().filter(|step| is_lossy(step)).count();
    if lossy == 0 || lossy as f64 > selected.count() as f64 * MOST_LOSSY {
        return;
    }
    for step in &mut job.steps {
        step.is_partial |= is_lossy(step);
    }
    job.warnings.add(WarningKind::StepsLeftOut, format!("{lossy} step(s) are left out, because events were dropped"));
}

fn is_lossy(trace: &Trace, step: &JobStep) -> bool {
    trace.processes().iter().any(|process| process.may_have_lost_rows_of(step.number))
}

/// Whether events may have been dropped in the steps that the figures are taken from.
fn has_dropped_events(job: &Job) -> bool {
    let is_unplaced = |process: &Process| {
        process.lossy_steps.is_empty() && process.warning_kinds().any(|kind| kind == WarningKind::DroppedEvents)
    };
    job.trace.processes().iter().any(is_unplaced)
        || job.steps.iter().any(|step| step.settled && is_lossy(job.trace, step))
}

/// Sets the job's doubts, and adds them to its warnings.
pub(crate) fn note(job: &mut Job) {
    let matching = count_unmatched(job);
    job.doubts = find(job, &matching);
    job.warnings.extend(job.doubts.clone());
    let Matching { calls, unmatched } = matching;
    if unmatched > 0 && job.doubts.is_empty() && job.ranks().len() > 1 {
        let text = format!(
            "{unmatched} of {calls} communications could not be matched, so their waiting cannot be told from transfer"
        );
        job.warnings.add(WarningKind::UnmatchedCommunication, text);
    }
}

pub(crate) fn world_size(trace: &Trace) -> usize {
    let stated = trace.processes().iter().filter_map(|process| process.world_size).max().unwrap_or(0);
    trace.ranks().len().max(stated.max(0) as usize)
}

fn count_unmatched(job: &Job) -> Matching {
    let mut matching = Matching::default();
    for meeting in &job.meetings {
        for member in meeting {
            let call = member.of(&job.parts);
            let groups = &job.trace.processes()[job.parts[member.part].process].groups;
            let group = call.group.as_deref().and_then(|name| groups.get(name));
            if job.is_steady(member.part, call.step) && group.is_none_or(|group| group.ranks.len() != 1) {
                matching.calls += 1;
                matching.unmatched += usize::from(meeting.len() == 1);
            }
        }
    }
    matching
}

fn find(job: &Job, &Matching { calls, unmatched }: &Matching) -> Warnings {
    let mut doubts = Warnings::default();
    let present = job.steady_steps().map(|step| step.members.len()).max().unwrap_or(0);
    let world = world_size(job.trace);
    if present < world {
        let text = format!(
            "only {present} of {world} ranks are in the analysis, so waiting for the others cannot be told from transfer"
        );
        doubts.add(WarningKind::MissingRanks, text);
    }
    let mut losses = job.warnings.iter().filter(|warning| warning.is_data_loss());
    if let Some(loss) = losses.find(|loss| loss.kind != WarningKind::DroppedEvents || has_dropped_events(job)) {
        let text = match loss.kind {
            WarningKind::UnseenDeviceWork => {
                "the trace does not show all that the device did, so it may only seem idle"
            }
            WarningKind::MixedJobs => "some ranks may be those of another job in the same folder",
            _ => "rows are missing, so some work may look like a stall or a wait",
        };
        doubts.add(loss.kind, text);
    }
    if !job.parts.iter().all(shows_waits) {
        let text = "the trace lacks operators and CPU times, so waiting cannot be told from other time";
        doubts.add(WarningKind::MissingDetail, text);
    }
    if let Some(part) = (0..job.parts.len()).find(|&part| job.clocks.of(part).is_none()) {
        let rank = job.parts[part].rank;
        let text =
            format!("the clock of rank {rank} could not be fitted: it shares too few barriers or messages with others");
        doubts.add(WarningKind::UnfittedClock, text);
    }
    if present > 1 && calls == 0 {
        let text = "the ranks were not seen to communicate, so nothing shows who waits for whom";
        doubts.add(WarningKind::UnmatchedCommunication, text);
    } else if present > 1 && unmatched as f64 > calls as f64 * MOST_UNMATCHED {
        let text = format!("{unmatched} of {calls} communications could not be matched with another rank's");
        doubts.add(WarningKind::UnmatchedCommunication, text);
    }
    if job.recorded.broken_cycles > 0 {
        doubts.add(WarningKind::UnmatchedCommunication, "the ranks' communications contradict each other's order");
    }
    doubts
}

/// Operators bound where a thread can have waited, and a device's waits are in its kernels.
fn shows_waits(part: &Part) -> bool {
    part.has_readings() || part.has_device_work() || part.profile.iter().any(|step| !step.operators.is_empty())
}
