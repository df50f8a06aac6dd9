//! Turns a staged file into parts. One sweep goes through the host's rows by time, and notes what each launch was
//! inside. Another goes through launches and kernels by correlation id, so they meet however far apart they were.
//!
//! Nothing here knows which tool's file the rows came from.

mod calls;
mod device;
mod host;
mod output;
mod parts;

use std::sync::PoisonError;

use marey_format::internal::{HeldRows, Layout};

use crate::base::error::Error;
use crate::base::progress::Meter;
use crate::stage::Stage;
use device::DeviceSweep;
use host::HostSweep;
use output::Output;
use parts::{Held, with_encoder};

/// Where finished rows go. Descriptions go to the folder in any case.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Destination {
    Parts,
    Memory,
}

pub(crate) fn assemble(
    stage: Stage,
    layout: &Layout,
    destination: Destination,
    meter: &mut Meter,
) -> Result<HeldRows, Error> {
    let Stage { captures, texts, by_time, mut by_launch, .. } = stage;
    let texts = texts.into_reader()?;
    let held: Vec<_> = captures.iter().map(|_| (destination == Destination::Memory).then(Held::default)).collect();
    let processes = with_encoder(layout, &texts, |encoder| {
        let captures = captures.into_iter().zip(&held);
        let mut outputs: Vec<_> = captures.map(|(capture, held)| Output::new(capture, held.clone(), encoder)).collect();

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
    let mut rows = HeldRows::default();
    for (process, held) in processes.into_iter().zip(held) {
        let Some(process) = process else { continue };
        process.save(layout)?;
        if let Some(held) = held {
            let tables = std::mem::take(&mut *held.lock().unwrap_or_else(PoisonError::into_inner));
            rows.add(layout, &process.name, tables)?;
        }
    }
    Ok(rows)
}
