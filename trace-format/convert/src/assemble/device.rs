//! The sweep through launches and device work, in order of correlation id, with each launch before its work.

use marey_format::internal::{Collective, Kernel, words};

use super::output::Output;
use crate::base::error::Error;
use crate::stage::{Call, Launch, Launched};

/// An id that this many calls share, such as zero, identifies none of them.
const MAX_SHARING: usize = 64;

#[derive(Default)]
pub(super) struct DeviceSweep {
    correlation: i64,
    /// The launches with that id, in order of time.
    launches: Vec<Launch>,
}

impl DeviceSweep {
    #[inline]
    pub(super) fn take(&mut self, correlation: i64, item: Launched, output: &mut Output) -> Result<(), Error> {
        if correlation != self.correlation {
            self.correlation = correlation;
            self.launches.clear();
        }
        match item {
            Launched::Kernel(row, call) => self.kernel(row, call.as_deref(), output),
            Launched::Launch(launch) => {
                // The runtime's call and the driver's inside it are one launch.
                let is_inner = self.launches.last().is_some_and(|outer| launch.start < outer.end);
                if !is_inner && self.launches.len() < MAX_SHARING {
                    self.launches.push(launch);
                }
                Ok(())
            }
        }
    }

    /// `call` is what the kernel says of itself, if it communicates.
    #[inline]
    fn kernel(&self, mut row: Kernel, call: Option<&Call>, output: &mut Output) -> Result<(), Error> {
        if row.start_ns.is_some_and(|start| !output.admits(start, row.duration_ns)) {
            return Ok(());
        }
        let launch = self.launch_of(&row);
        if let Some(launch) = launch {
            row.step = row.step.or(launch.step);
            row.operator = row.operator.or(launch.operator);
            row.module = row.module.or(launch.module);
        } else if row.step.is_none() {
            row.step = self.step_without_launch(&row, output);
        }
        if let Some(call) = call {
            match launch.map_or(&[][..], |launch| &launch.calls) {
                [] => write_collective(*call, &row, launch, output)?,
                [only] => write_collective(merged(only, call), &row, launch, output)?,
                several => {
                    for &carried in several {
                        write_collective(carried, &row, launch, output)?;
                    }
                }
            }
        }
        output.kernel(row)
    }

    #[inline]
    fn launch_of(&self, kernel: &Kernel) -> Option<&Launch> {
        match &self.launches[..] {
            // A device's clock may be behind the host's, so a lone launch counts whenever it was.
            [only] => Some(only),
            several if several.len() >= MAX_SHARING => None,
            several => several.iter().rfind(|launch| Some(launch.start) <= kernel.start_ns),
        }
    }

    /// The step in which the kernel began. But a host that runs ahead leaves kernels from before the profile, which may
    /// still run steps later, and those belong no later than the first launch.
    fn step_without_launch(&self, kernel: &Kernel, output: &Output) -> Option<i64> {
        let by_time = output.step_at(kernel.start_ns?)?;
        match output.first_launch {
            Some(first) if (1..first.correlation).contains(&self.correlation) => {
                Some(by_time.min(first.step.unwrap_or(i64::MAX)))
            }
            _ => Some(by_time),
        }
    }
}

fn write_collective(call: Call, kernel: &Kernel, launch: Option<&Launch>, output: &mut Output) -> Result<(), Error> {
    let row = Collective {
        step: kernel.step,
        start_ns: kernel.start_ns,
        duration_ns: kernel.duration_ns,
        correlation: kernel.correlation,
        device: kernel.device,
        stream: kernel.stream,
        launch_ns: call.row.launch_ns.or(launch.map(|launch| launch.start)),
        thread: launch.and_then(|launch| launch.thread),
        ..call.row
    };
    output.call(Call { row, ..call })
}

/// A kernel's own arguments are exact, where an annotation's size is only that of its first tensor.
fn merged(call: &Call, kernel: &Call) -> Call {
    let mut merged = call.or(kernel);
    merged.row.bytes = if merged.row.op == words::BARRIER { None } else { kernel.row.bytes.or(call.row.bytes) };
    merged
}
