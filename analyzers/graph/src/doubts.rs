//! What keeps a job's graph from being the whole story. Any such doubt rules out a verdict.

use marey_format::Trace;
use marey_format::internal::{Process, WarningKind, Warnings};

use crate::base::StepNumber;
use crate::join::{JoinedRanks, world_size};
use crate::load::JobProcess;
use crate::rank::marks::DeviceDetail;

/// With more of the steady steps' calls unmatched than this, the graph does not describe the job.
const MOST_UNMATCHED: f64 = 0.1;
/// The share of the steps that may be left out because events were dropped in them.
const MOST_LOSSY: f64 = 0.1;

/// Finds the doubts about a job whose steps are classified, and adds them to its warnings too.
pub(crate) fn find_doubts(ranks: &JoinedRanks, has_cycles: bool, warnings: &mut Warnings) -> Warnings {
    let mut doubts = Warnings::default();
    let present = ranks.steps.iter().filter(|step| step.steady).map(|step| step.members.len()).max().unwrap_or(0);
    let world = world_size(ranks.trace);
    if present < world {
        let text = format!(
            "only {present} of {world} ranks are in the analysis, so waiting for the others cannot be told from transfer"
        );
        doubts.add(WarningKind::MissingRanks, text);
    }
    if let Some(kind) = first_data_loss(ranks, warnings) {
        doubts.add(kind, effect_of_loss(kind));
    }
    if let Some(text) = poor_device_detail(ranks) {
        doubts.add(WarningKind::UnseenDeviceWork, text);
    }
    if !ranks.processes.iter().all(shows_waits) {
        let text = "the trace lacks operators and CPU times, so waiting cannot be told from other time";
        doubts.add(WarningKind::MissingDetail, text);
    }
    if let Some(process) = ranks.processes.keys().find(|&process| ranks.clocks.fit_of(process).is_none()) {
        let rank = ranks.processes[process].rank;
        let text =
            format!("the clock of rank {rank} could not be fitted: it shares too few barriers or messages with others");
        doubts.add(WarningKind::UnfittedClock, text);
    }
    let MatchCounts { calls, unmatched } = count_matches(ranks);
    if present > 1 && calls == 0 {
        let text = "the ranks were not seen to communicate, so nothing shows who waits for whom";
        doubts.add(WarningKind::UnmatchedCommunication, text);
    } else if present > 1 && unmatched as f64 > calls as f64 * MOST_UNMATCHED {
        let text = format!("{unmatched} of {calls} communications could not be matched with another rank's");
        doubts.add(WarningKind::UnmatchedCommunication, text);
    }
    if has_cycles {
        doubts.add(WarningKind::UnmatchedCommunication, "the ranks' communications contradict each other's order");
    }

    warnings.extend(doubts.clone());
    if unmatched > 0 && doubts.is_empty() && ranks.ranks().len() > 1 {
        let text = format!(
            "{unmatched} of {calls} communications could not be matched, so their waiting cannot be told from transfer"
        );
        warnings.add(WarningKind::UnmatchedCommunication, text);
    }
    doubts
}

/// Marks as partial the steps in which the recorder may have dropped events, if they are few. If they are many, the
/// rest is no fair sample: a rank that is in trouble is the likeliest to drop events.
pub(crate) fn leave_out_lossy_steps(ranks: &mut JoinedRanks, warnings: &mut Warnings) {
    let selected = ranks.steps.iter().filter(|step| step.selected);
    let lossy = selected.clone().filter(|step| is_lossy(ranks.trace, step.number)).count();
    if lossy == 0 || lossy as f64 > selected.count() as f64 * MOST_LOSSY {
        return;
    }
    for step in &mut ranks.steps {
        step.is_partial |= is_lossy(ranks.trace, step.number);
    }
    warnings.add(WarningKind::StepsLeftOut, format!("{lossy} step(s) are left out, because events were dropped"));
}

fn is_lossy(trace: &Trace, step: StepNumber) -> bool {
    trace.processes().iter().any(|process| process.may_have_lost_rows_of(step.0))
}

fn poor_device_detail(ranks: &JoinedRanks) -> Option<&'static str> {
    let mut members = ranks.steps.iter().filter(|step| step.steady).flat_map(|step| &step.members);
    members.find_map(|member| match member.mark_in(&ranks.processes).device {
        DeviceDetail::Whole | DeviceDetail::Events => None,
        DeviceDetail::Coarse => Some(
            "the GPU waits for other ranks inside CUDA graphs or kernels of its own, which light steps cannot tell from work; \
             ask for full steps with `marey capture`",
        ),
        DeviceDetail::Unseen => Some("the GPU's work was not recorded, so only the host's times are known"),
    })
}

fn first_data_loss(ranks: &JoinedRanks, warnings: &Warnings) -> Option<WarningKind> {
    let mut losses = warnings.iter().filter(|warning| warning.is_data_loss()).map(|warning| warning.kind);
    losses.find(|&kind| kind != WarningKind::DroppedEvents || has_dropped_events(ranks))
}

fn effect_of_loss(kind: WarningKind) -> &'static str {
    match kind {
        WarningKind::UnseenDeviceWork => "the trace does not show all that the device did, so it may only seem idle",
        WarningKind::MixedJobs => "some ranks may be those of another job in the same folder",
        _ => "rows are missing, so some work may look like a stall or a wait",
    }
}

/// Whether events may have been dropped in the steps that the figures are taken from.
fn has_dropped_events(ranks: &JoinedRanks) -> bool {
    let dropped_in_unknown_steps = |process: &Process| {
        process.lossy_steps.is_empty() && process.warning_kinds().any(|kind| kind == WarningKind::DroppedEvents)
    };
    ranks.trace.processes().iter().any(dropped_in_unknown_steps)
        || ranks.steps.iter().any(|step| step.settled && is_lossy(ranks.trace, step.number))
}

/// Operators bound where a thread can have waited, and a device's waits are in its kernels.
fn shows_waits(process: &JobProcess) -> bool {
    process.has_cpu_times || process.has_kernels() || process.profile.iter().any(|step| !step.operators.is_empty())
}

#[derive(Default)]
struct MatchCounts {
    /// The calls of the steady steps whose groups have other ranks.
    calls: usize,
    unmatched: usize,
}

fn count_matches(ranks: &JoinedRanks) -> MatchCounts {
    let mut counts = MatchCounts::default();
    for collective in &ranks.collectives {
        for &member in &collective.members {
            let has_peers = ranks.group_of(member).is_none_or(|group| group.ranks.len() != 1);
            if has_peers && ranks.is_steady(ranks.step_of(member)) {
                counts.calls += 1;
                counts.unmatched += usize::from(collective.members.len() == 1);
            }
        }
    }
    counts
}
