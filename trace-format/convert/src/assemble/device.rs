//! The sweep through launches and device work, in order of correlation id, with each launch before its work.

use marey_format::internal::{Collective, words};

use super::output::Output;
use crate::Error;
use crate::stage::{Call, Launch, Launched};

/// An id that this many calls share, such as zero, identifies none of them.
const MAX_SHARING: usize = 64;

#[derive(Default)]
pub(super) struct DeviceSweep {
    correlation: i64,
    /// Those with that id, in order of time.
    launches: Vec<Launch>,
}

impl DeviceSweep {
    #[inline]
    pub(super) fn take(&mut self, correlation: i64, item: Launched, output: &mut Output) -> Result<(), Error> {
        if correlation != self.correlation {
            self.correlation = correlation;
            self.launches.clear();
        }
        let (mut row, own) = match item {
            Launched::Kernel(row, own) => (row, own),
            Launched::Launch(launch) => {
                // The runtime's call and the driver's inside it are one launch.
                let is_inner = self.launches.last().is_some_and(|outer| launch.start < outer.end);
                self.launches.extend((!is_inner && self.launches.len() < MAX_SHARING).then_some(launch));
                return Ok(());
            }
        };
        if row.start_ns.is_some_and(|start| !output.admits(start, row.duration_ns)) {
            return Ok(());
        }
        // A device's clock may be behind the host's, so a lone launch counts whenever it was.
        let launch = match &self.launches[..] {
            [only] => Some(only),
            several => several.iter().rfind(|launch| several.len() < MAX_SHARING && Some(launch.start) <= row.start_ns),
        };
        match launch {
            Some(launch) => {
                row.step = row.step.or(launch.step);
                (row.operator, row.module) = (row.operator.or(launch.operator), row.module.or(launch.module));
            }
            None => {
                // A host that runs ahead leaves kernels from before the profile, which may still run steps later.
                let latest = output.first_launch.filter(|&(first, _)| (1..first).contains(&correlation));
                let by_time = || output.step_at(row.start_ns?);
                row.step = row.step.or_else(|| Some(by_time()?.min(latest.and_then(|it| it.1).unwrap_or(i64::MAX))));
            }
        }
        if let Some(own) = own {
            let calls = launch.map_or(&[][..], |launch| &launch.calls);
            let complete = |call: &Call| if calls.len() == 1 { merged(call, &own) } else { *call };
            for call in calls.iter().map(complete).chain(calls.is_empty().then_some(*own)) {
                let row = Collective {
                    step: row.step,
                    start_ns: row.start_ns,
                    duration_ns: row.duration_ns,
                    correlation: row.correlation,
                    device: row.device,
                    stream: row.stream,
                    launch_ns: call.row.launch_ns.or(launch.map(|launch| launch.start)),
                    thread: launch.and_then(|launch| launch.thread),
                    ..call.row
                };
                output.call(Call { row, ..call })?;
            }
        }
        output.kernel(row)
    }
}

/// A kernel's own arguments are exact, where an annotation's size is only that of its first tensor.
fn merged(call: &Call, kernel: &Call) -> Call {
    let mut merged = call.or(kernel);
    merged.row.bytes = kernel.row.bytes.or(call.row.bytes).filter(|_| merged.row.op != words::BARRIER);
    merged
}
