//! A place in a job's code.

use marey_format::internal::Nanos;
use marey_text::time;
use serde::Serialize;

/// A Python function with its file and line. Where the trace has no stacks, it is an operator, a module or another
/// span.
#[derive(Clone, Debug, Serialize)]
pub struct Place {
    pub name: String,
    pub file: Option<String>,
    pub line: Option<u32>,
    /// The time that is spent there, as a mean for a step.
    pub duration_ns: Nanos,
}

impl Place {
    /// Such as `load (data.py:12), 40 ms`.
    pub(crate) fn in_words(&self) -> String {
        let Self { name, file, line, duration_ns } = self;
        match (file, line) {
            (Some(file), Some(line)) => format!("{name} ({file}:{line}), {}", time(*duration_ns)),
            _ => format!("{name}, {}", time(*duration_ns)),
        }
    }
}
