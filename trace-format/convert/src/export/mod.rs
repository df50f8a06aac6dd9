//! One trace file of the whole job, for Perfetto and its like.
//!
//! The trace is read twice, a rank at a time. `survey` finds what must be known before the first byte is written.
//! `draw` then lays each rank's rows out on tracks, and hands them to the `Canvas` of one format. Nothing here
//! analyses: what an analysis adds comes as an `Overlay`.

mod canvas;
mod chrome;
mod destination;
mod draw;
mod flows;
mod job;
mod lanes;
mod load;
mod messages;
mod overlay;
mod perfetto;
mod survey;
#[cfg(test)]
mod tests;

use std::io::Write;
use std::path::Path;

use marey_format::Trace;

use crate::base::error::Error;
use crate::base::progress::Progress;
use canvas::Canvas;
use destination::{Destination, Encoding};
pub use job::Excerpt;
use job::Job;
use load::Loaded;
pub use overlay::{ClockMap, CollectiveId, ExtraFlow, ExtraSlice, ExtraTrack, Overlay};
use survey::Survey;

#[derive(Debug)]
pub struct Exported {
    pub ranks: Vec<i32>,
    /// The warnings beyond the trace's own.
    pub warnings: Vec<String>,
}

/// Fails as [`export`] would for this name, so that a caller can ask before a long import.
pub fn check_export_name(path: &Path) -> Result<(), Error> {
    Destination::named(path).map(drop)
}

/// Writes the format that the file's ending names. After a failure the file may be half written, so give a draft.
pub fn export(
    trace: &Trace,
    path: &Path,
    excerpt: &Excerpt,
    overlay: &Overlay,
    progress: &Progress,
) -> Result<Exported, Error> {
    let destination = Destination::named(path)?;
    overlay.check().map_err(|reason| Error::not_exported(path, reason))?;
    let job = Job { trace, path, excerpt, overlay, progress };
    let survey = Survey::take(&job)?;
    destination.write(|out| match destination.encoding {
        Encoding::Perfetto => paint(&job, &survey, perfetto::Perfetto::new(&survey), out),
        Encoding::Chrome => paint(&job, &survey, chrome::Chrome::new(&survey), out),
    })?;
    Ok(Exported { ranks: survey.ranks.into_keys().collect(), warnings: survey.warnings })
}

pub fn is_for_perfetto(path: &Path) -> bool {
    Destination::named(path).is_ok_and(|destination| matches!(destination.encoding, Encoding::Perfetto))
}

fn paint(job: &Job, survey: &Survey, mut canvas: impl Canvas, out: &mut dyn Write) -> Result<(), Error> {
    const BUFFER_BYTES: usize = 1 << 18;
    let mut drain = |bytes: &mut Vec<u8>| -> Result<(), Error> {
        out.write_all(bytes).map_err(Error::io(job.path))?;
        bytes.clear();
        Ok(())
    };
    let mut next_flow = job.overlay.flows.len() as u64 + 1;
    job.progress.expect(survey.ranks.values().map(|rank| rank.rows).sum());
    for (&rank, share) in &survey.ranks {
        let recordings: Vec<_> =
            share.processes.iter().map(|&process| Loaded::read(job, process)).collect::<Result<_, _>>()?;
        let mut meter = job.progress.meter(2 * share.rows, share.rows);
        let drawing = draw::Drawing::lay_out(job, survey, rank, &recordings, &mut next_flow);
        drawing.paint(&mut canvas, &mut |canvas| {
            if canvas.bytes().len() >= BUFFER_BYTES {
                drain(canvas.bytes())?;
            }
            meter.tick()
        })?;
        job.progress.check()?;
    }
    canvas.finish();
    drain(canvas.bytes())
}
