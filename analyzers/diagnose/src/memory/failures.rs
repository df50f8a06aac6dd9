//! Why a process ran out of memory: an allocation that failed, or the kernel's OOM killer.

use marey_format::internal::{FailedAllocation, HostMemory, Process};
use marey_text::{bytes, count, percent};

use super::origins::sites_in;
use super::result::{OutOfMemory, Part, Shortage};
use super::savings::{EXPANDABLE_SEGMENTS, has_expandable_segments};

/// A CUDA context and its libraries take up to this much of a device, outside PyTorch's allocator.
pub(super) const CONTEXT_BYTES: i64 = 2_000_000_000;
/// A process that is killed with this share of the limit in use was probably killed for that.
const NEARLY_FULL: f64 = 0.9;
/// A device counts as fragmented only if one part in so many of what is reserved is unused.
const LEAST_UNUSED_PART: i64 = 20;

pub(super) const WHERE_TO_LOOK: &str = " `marey memory` lists what fills the memory, and what each remedy saves.";
const SAVE_MEMORY: &str = "Hold less at once. `marey memory` lists what fills the memory, and what each remedy saves.";

/// `held` is what was in use at that moment.
pub(super) fn explain_failure(
    process: &Process,
    failure: &FailedAllocation,
    step: Option<i64>,
    held: Vec<Part>,
) -> OutOfMemory {
    let cause = shortage(process, failure);
    let why = match cause {
        Shortage::TooLarge => "which is more than it has in all",
        Shortage::Fragmented => "which has that much free but is fragmented",
        Shortage::TakenByOthers => "of which other processes or libraries hold much",
        Shortage::Capped => "of which the job allows itself only a part",
        Shortage::Refused => "which the operating system refused",
        _ => "which is full",
    };
    let (advice, example) = match cause {
        Shortage::TooLarge => ("Check the shapes at that line, or compute that tensor in pieces.", ""),
        Shortage::Fragmented if !has_expandable_segments(process) => {
            ("Let the allocator's segments grow, so that free pieces can be joined.", EXPANDABLE_SEGMENTS)
        }
        Shortage::TakenByOthers => {
            ("See with nvidia-smi what else is on that GPU. Ranks that all touch GPU 0 each leave a context there.", "")
        }
        Shortage::Capped => {
            ("Raise the fraction, or hold less at once.", "torch.cuda.set_per_process_memory_fraction(1.0)")
        }
        _ => (SAVE_MEMORY, ""),
    };
    let memory = failure.device.map_or("the host's memory".to_owned(), |device| format!("GPU {device}"));
    let requested = bytes(failure.requested_bytes);
    let mut evidence: Vec<_> = device_in_words(process, failure).into_iter().collect();
    if !held.is_empty() {
        let largest = held.iter().take(4).map(|part| format!("{} of {}", bytes(part.bytes), part.category.in_words()));
        evidence.push(format!("it held {}", largest.collect::<Vec<_>>().join(", ")));
    }
    evidence.extend(process.host_memory.as_ref().filter(|_| failure.device.is_none()).map(host_in_words));
    OutOfMemory {
        cause,
        step,
        device: failure.device,
        requested_bytes: Some(failure.requested_bytes),
        sites: failure.stack.as_deref().map(sites_in).unwrap_or_default(),
        held,
        text: format!("rank {} asked{} for {requested} of {memory}, {why}", process.rank, in_step(step)),
        evidence,
        advice,
        example,
    }
}

fn in_step(step: Option<i64>) -> String {
    step.map_or(String::new(), |step| format!(" in step {step}"))
}

fn capacity(process: &Process, failure: &FailedAllocation) -> Option<i64> {
    match failure.device {
        Some(index) => {
            process.devices.iter().find(|device| device.index == index).and_then(|device| device.memory_bytes)
        }
        None => process.host_memory.map(|host| host.limit_bytes),
    }
    .or(failure.capacity_bytes)
}

/// Of a device, what neither the allocator holds nor the driver has free.
fn held_by_others(process: &Process, failure: &FailedAllocation) -> Option<i64> {
    Some(capacity(process, failure)?.saturating_sub(failure.reserved_bytes?).saturating_sub(failure.free_bytes?))
}

fn unused(failure: &FailedAllocation) -> Option<i64> {
    Some(failure.reserved_bytes?.saturating_sub(failure.allocated_bytes?).max(0))
}

fn shortage(process: &Process, failure: &FailedAllocation) -> Shortage {
    let requested = failure.requested_bytes;
    if capacity(process, failure).is_some_and(|capacity| requested > capacity) {
        return Shortage::TooLarge;
    }
    if failure.device.is_none() {
        return Shortage::Refused;
    }
    let (free, reserved) = (failure.free_bytes.unwrap_or(0), failure.reserved_bytes.unwrap_or(0));
    let allowed =
        failure.capacity_bytes.map_or(free, |capacity| capacity.saturating_sub(reserved).clamp(0, free.max(0)));
    let foreign = held_by_others(process, failure).map_or(0, |held| held.saturating_sub(CONTEXT_BYTES));
    let unused = unused(failure).unwrap_or(0);
    // A full device has a little unused too, and joining that up would only put the failure off to the next request.
    if unused.saturating_add(allowed) >= requested && unused >= reserved / LEAST_UNUSED_PART {
        Shortage::Fragmented
    } else if free >= requested && allowed < requested {
        Shortage::Capped
    } else if foreign > CONTEXT_BYTES && foreign.saturating_add(free) >= requested {
        Shortage::TakenByOthers
    } else {
        Shortage::Full
    }
}

fn device_in_words(process: &Process, failure: &FailedAllocation) -> Option<String> {
    let mut text =
        format!("{} was in tensors, {} reserved and unused", bytes(failure.allocated_bytes?), bytes(unused(failure)?));
    if let Some(free) = failure.free_bytes {
        text += &format!(", {} free", bytes(free));
    }
    if let Some(others) = held_by_others(process, failure).filter(|&others| others > 0) {
        text += &format!(", and {} outside PyTorch's allocator", bytes(others));
    }
    Some(text)
}

pub(super) fn host_in_words(host: &HostMemory) -> String {
    let limit = if host.is_cgroup { "its control group's" } else { "the machine's" };
    let workers = host.worker_bytes.map_or(String::new(), |held| format!(" and its loader's workers {}", bytes(held)));
    format!(
        "at the last reading the process held {}{workers}, and {} of {limit} {} was in use",
        bytes(host.resident_bytes),
        percent(host.used_bytes as f64 / host.limit_bytes.max(1) as f64),
        bytes(host.limit_bytes)
    )
}

/// A killed process cannot tell, so the kills that the kernel counted are taken from the others on its host too.
pub(super) fn explain_kill(process: &Process, all: &[Process], step: Option<i64>) -> Option<OutOfMemory> {
    let host = process.host_memory?;
    let neighbours = || all.iter().filter(|other| other.host == process.host);
    let kills = neighbours().filter_map(|other| Some(other.host_memory?.oom_kills)).max().unwrap_or(0);
    let is_nearly_full = host.used_bytes as f64 >= host.limit_bytes as f64 * NEARLY_FULL;
    let (rank, when) = (process.rank, in_step(step));
    let (cause, text) = match process.was_killed() {
        true if kills > 0 => {
            (Shortage::Killed, format!("rank {rank} died{when}, and the kernel has killed for lack of host memory"))
        }
        true if is_nearly_full => (
            Shortage::ProbablyKilled,
            format!(
                "rank {rank} was killed{when} with the host's memory nearly full, probably by the kernel's OOM killer"
            ),
        ),
        false if host.oom_kills > 0 && !neighbours().any(Process::was_killed) => {
            let killed = count(host.oom_kills as usize, "task");
            (
                Shortage::Killed,
                format!(
                    "the kernel killed {killed} beside rank {rank}, such as a loader's worker, for lack of host memory"
                ),
            )
        }
        _ => return None,
    };
    Some(OutOfMemory {
        cause,
        step,
        device: None,
        requested_bytes: None,
        sites: Vec::new(),
        held: Vec::new(),
        text,
        evidence: vec![host_in_words(&host)],
        advice: "Ask for more host memory, or hold less there: fewer loader workers, a smaller prefetch_factor, and data that \
                 is read as it is needed.",
        example: "",
    })
}
