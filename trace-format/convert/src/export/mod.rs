//! One trace file of the whole job, for Perfetto and its like.
//!
//! The trace is read twice, a rank at a time. `survey` finds what must be known before the first byte is written.
//! `draw` then lays each rank's rows out on tracks, and hands them to the `Canvas` of one format.

mod canvas;
mod chrome;
pub(crate) mod columns;
mod destination;
mod draw;
mod flows;
mod lanes;
mod load;
pub(crate) mod manifest;
mod messages;
mod overlay;
mod perfetto;
mod survey;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::ops::Range;
use std::path::Path;

use marey_format::Trace;

use crate::{Error, Progress};
use canvas::Canvas;
use destination::{Destination, Encoding};
use load::Loaded;
pub use overlay::{ClockMap, CollectiveId, ExtraFlow, ExtraSlice, ExtraTrack, Overlay};
use survey::Survey;

/// What to export. `None` is all.
#[derive(Clone, Debug, Default)]
pub struct Excerpt {
    pub ranks: Option<BTreeSet<i32>>,
    pub steps: Option<Range<i64>>,
}

impl Excerpt {
    fn has_step(&self, step: Option<i64>) -> bool {
        self.steps.as_ref().is_none_or(|steps| step.is_some_and(|step| steps.contains(&step)))
    }
}

#[derive(Debug)]
pub struct Exported {
    pub ranks: Vec<i32>,
    /// Those beyond the trace's own.
    pub warnings: Vec<String>,
}

/// Fails as [`export`] would for this name, so that a caller can ask before a long import.
pub fn check_export_name(path: &Path) -> Result<(), Error> {
    Destination::of(path).map(drop)
}

/// Writes the format that the file's ending names. After a failure the file may be half written, so give a draft.
pub fn export(
    trace: &Trace,
    path: &Path,
    excerpt: &Excerpt,
    overlay: &Overlay,
    progress: &Progress,
) -> Result<Exported, Error> {
    let destination = Destination::of(path)?;
    overlay.check().map_err(|reason| Error::not_exported(path, reason))?;
    let job = Job { trace, path, excerpt, overlay, progress };
    let survey = Survey::of(&job)?;
    destination.write(|out| match destination.encoding {
        Encoding::Perfetto => job.paint(&survey, perfetto::Perfetto::new(&survey), out),
        Encoding::Chrome => job.paint(&survey, chrome::Chrome::new(&survey), out),
    })?;
    Ok(Exported { ranks: survey.ranks.into_keys().collect(), warnings: survey.warnings })
}

struct Job<'a> {
    trace: &'a Trace,
    path: &'a Path,
    excerpt: &'a Excerpt,
    overlay: &'a Overlay,
    progress: &'a Progress,
}

impl Job<'_> {
    fn paint(&self, survey: &Survey, mut canvas: impl Canvas, out: &mut dyn Write) -> Result<(), Error> {
        const BUFFER_BYTES: usize = 1 << 18;
        let mut drain = |bytes: &mut Vec<u8>| -> io::Result<()> { out.write_all(bytes).map(|()| bytes.clear()) };
        let mut next_flow = self.overlay.flows.len() as u64 + 1;
        self.progress.expect(survey.ranks.values().map(|rank| rank.rows).sum());
        for (&rank, share) in &survey.ranks {
            let recordings: Vec<_> =
                share.processes.iter().map(|&process| Loaded::read(self, process)).collect::<Result<_, _>>()?;
            let mut meter = self.progress.meter(2 * share.rows, share.rows);
            let drawing = draw::Drawing::of(self, survey, rank, &recordings, &mut next_flow);
            drawing.paint(&mut canvas, &mut |canvas| {
                if canvas.bytes().len() >= BUFFER_BYTES {
                    drain(canvas.bytes()).map_err(Error::io(self.path))?;
                }
                meter.tick()
            })?;
            self.progress.check()?;
        }
        canvas.finish();
        drain(canvas.bytes()).map_err(Error::io(self.path))
    }
}

pub fn is_for_perfetto(path: &Path) -> bool {
    Destination::of(path).is_ok_and(|destination| matches!(destination.encoding, Encoding::Perfetto))
}
