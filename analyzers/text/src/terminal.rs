//! Paragraphs and tables for a terminal of 80 columns.
//!
//! All text from a trace passes through here and has its control characters spelled out, so none can drive the
//! terminal.

use std::fmt::{self, Formatter};

use marey_format::internal::printable;
use textwrap::{Options, WordSplitter};
use unicode_width::UnicodeWidthStr;

use crate::names::keep_start;

pub const LINE_WIDTH: usize = 80;
const WIDEST_CELL: usize = 44;

/// Wraps the text, with `lead` before its first line and as much space before the others.
pub fn paragraph(out: &mut Formatter, lead: &str, text: &str) -> fmt::Result {
    let text = printable(text).split_whitespace().collect::<Vec<_>>().join(" ");
    // Names and paths stay in one piece, so that they can be copied.
    let options = Options::new(LINE_WIDTH.saturating_sub(lead.width()))
        .break_words(false)
        .word_splitter(WordSplitter::NoHyphenation);
    let line_break = format!("\n{}", " ".repeat(lead.width()));
    writeln!(out, "{lead}{}", textwrap::wrap(&text, options).join(&line_break))
}

/// A title that starts with `<` aligns its column left. The others align right.
pub fn table<const N: usize>(
    out: &mut Formatter,
    titles: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> fmt::Result {
    table_of(out, &titles, rows.into_iter().map(Vec::from))
}

/// Like [`table`], for columns that are chosen while running.
pub fn table_of(out: &mut Formatter, titles: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> fmt::Result {
    let heading: Vec<String> = titles.iter().map(|title| fit_in_cell(title.trim_start_matches('<'))).collect();
    let mut lines = vec![heading];
    for row in rows {
        lines.push(row.iter().map(|cell| fit_in_cell(cell)).collect());
    }

    let mut widths = vec![0; titles.len()];
    for cells in &lines {
        for (width, cell) in widths.iter_mut().zip(cells) {
            *width = cell.width().max(*width);
        }
    }

    for cells in &lines {
        let mut line = String::new();
        for (column, title) in titles.iter().enumerate() {
            let cell = &cells[column];
            let padding = " ".repeat(widths[column] - cell.width());
            if title.starts_with('<') {
                line += &format!("  {cell}{padding}");
            } else {
                line += &format!("  {padding}{cell}");
            }
        }
        writeln!(out, "{}", line.trim_end())?;
    }
    Ok(())
}

fn fit_in_cell(text: &str) -> String {
    keep_start(&printable(text), WIDEST_CELL)
}
