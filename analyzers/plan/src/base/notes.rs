//! What a result rests on, and what to know before trusting it.

use std::fmt::{self, Formatter};

use marey_text::paragraph;

/// A line that is noted again is kept only once.
#[derive(Default)]
pub(crate) struct Notes {
    pub assumptions: Vec<String>,
    pub warnings: Vec<String>,
}

impl Notes {
    /// Starts from the warnings that came of reading the question.
    pub(crate) fn with_warnings(warnings: &[String]) -> Self {
        Self { assumptions: Vec::new(), warnings: warnings.to_vec() }
    }

    pub(crate) fn assume(&mut self, text: impl Into<String>) {
        add_once(&mut self.assumptions, text.into());
    }

    pub(crate) fn warn(&mut self, text: impl Into<String>) {
        add_once(&mut self.warnings, text.into());
    }
}

fn add_once(lines: &mut Vec<String>, line: String) {
    if !lines.contains(&line) {
        lines.push(line);
    }
}

/// The list with which every planner's text ends.
pub(crate) fn write_assumptions(out: &mut Formatter, assumptions: &[String]) -> fmt::Result {
    if !assumptions.is_empty() {
        writeln!(out, "\nIt assumes that")?;
    }
    for assumption in assumptions {
        paragraph(out, "  - ", assumption)?;
    }
    Ok(())
}
