//! What one export was asked for.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::Path;

use marey_format::Trace;

use super::overlay::Overlay;
use crate::base::progress::Progress;

pub(super) struct Job<'a> {
    pub trace: &'a Trace,
    pub path: &'a Path,
    pub excerpt: &'a Excerpt,
    pub overlay: &'a Overlay,
    pub progress: &'a Progress,
}

/// What to export. `None` is all.
#[derive(Clone, Debug, Default)]
pub struct Excerpt {
    pub ranks: Option<BTreeSet<i32>>,
    pub steps: Option<Range<i64>>,
}

impl Excerpt {
    pub(super) fn has_step(&self, step: Option<i64>) -> bool {
        self.steps.as_ref().is_none_or(|steps| step.is_some_and(|step| steps.contains(&step)))
    }
}
