//! Turns a staged file into parts. One sweep goes through the host's rows by time, and notes what each launch was
//! inside. Another goes through launches and kernels by correlation id, so they meet however far apart they were.
//!
//! Nothing here knows which tool's file the rows came from.

mod calls;
mod device;
mod host;
mod output;
mod parts;

use marey_format::internal::Layout;

use crate::base::error::Error;
use crate::base::progress::Meter;
use crate::stage::Stage;
use device::DeviceSweep;
use host::HostSweep;
use output::Output;
use parts::with_encoder;

pub(crate) fn assemble(stage: Stage, layout: &Layout, meter: &mut Meter) -> Result<(), Error> {
    let Stage { captures, texts, by_time, mut by_launch, .. } = stage;
    let texts = texts.into_reader()?;
    let processes = with_encoder(layout, &texts, |encoder| {
        let mut outputs: Vec<_> = captures.into_iter().map(|capture| Output::new(capture, encoder)).collect();

        let mut current = 0;
        let mut sweep = HostSweep::new(&texts);
        by_time.drain(|(capture, ..), item| {
            if capture != current {
                outputs[current as usize].flush()?;
                current = capture;
                sweep = HostSweep::new(&texts);
            }
            if let Some((correlation, launch)) = sweep.take(item, &mut outputs[capture as usize])? {
                by_launch.push((capture, correlation, i64::MIN), &launch);
            }
            meter.tick()
        })?;

        let mut sweep = DeviceSweep::default();
        by_launch.drain(|(capture, correlation, _), item| {
            if capture != current {
                outputs[current as usize].flush()?;
                current = capture;
                sweep = DeviceSweep::default();
            }
            sweep.take(correlation, item, &mut outputs[capture as usize])?;
            meter.tick()
        })?;
        outputs.into_iter().map(Output::finish).collect::<Result<Vec<_>, _>>()
    })?;
    for process in processes.iter().flatten() {
        process.save(layout)?;
    }
    Ok(())
}
