//! A table in a text file: its separator, its heading, and which of its lines are rows.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::path::Path;

use super::heading::{Heading, key, recognise};
use super::messages::{bad, names_of, quoted, too_many_rows, warn_of_unused};
use super::numbers::Notation;
use super::schema::{Field, MAX_COLUMNS, Schema, Sheet};
use super::units::Kind;
use crate::base::error::Error;
use crate::base::input::read_whole;

const MAX_MIB: u64 = 64;
/// As many as a spreadsheet can have, empty ones included.
const MAX_LINES: usize = 1 << 20;
const MAX_TITLE_ROWS: usize = 100;
const MAX_NAMED_REMARKS: usize = 20;
/// Each row carries the file's name.
const MAX_PATH_CHARS: usize = 200;
const SEPARATORS: [u8; 4] = *b",;\t|";
const TOTALS: [&str; 6] = ["total", "totals", "grandtotal", "sum", "average", "mean"];

pub fn read_sheet(path: &Path, schema: &Schema) -> Result<Sheet, Error> {
    let bytes = read_whole(path, MAX_MIB)?;
    if bytes.starts_with(b"PK\x03\x04") || bytes.starts_with(b"\xD0\xCF\x11\xE0") {
        return Err(bad(path.display(), "it is a workbook or an archive; unpack it, or save the sheet as CSV"));
    }
    let text = String::from_utf8(bytes)
        .unwrap_or_else(|error| encoding_rs::WINDOWS_1252.decode(error.as_bytes()).0.into_owned());
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let mut file = path.display().to_string();
    if let Some((cut, _)) = file.char_indices().nth_back(MAX_PATH_CHARS) {
        file.replace_range(..cut, "...");
    }
    parse(&file, &text, schema)
}

pub(super) fn parse(file: &str, text: &str, schema: &Schema) -> Result<Sheet, Error> {
    let source = Source::of(file, text, &schema.fields)?;
    let example = source.body().next().transpose()?.map(|line| line.cells).unwrap_or_default();
    let mut heading = Heading::of(&source.titles, &example, &schema.fields, "column").map_err(|why| bad(file, why))?;
    source.check_above(&heading)?;

    let mut rows = Vec::new();
    let mut remarks = Vec::new();
    let mut is_filled = vec![false; source.titles.len()];
    let mut body = source.body().peekable();
    if let Some(Ok(line)) = body.peek()
        && heading.take_units(&line.cells).map_err(|reason| bad(source.origin(line.number), reason))?
    {
        remarks.push((line.number, "it is taken for the columns' units".to_owned()));
        body.next();
    }
    while let Some(line) = body.next().transpose()? {
        if source.repeats_heading(&line, &heading) {
            continue;
        }
        if is_remark(&line, &heading, body.peek().is_none()) {
            if line.filled().count() == 1 && !recognise(&line.cells, &schema.fields).is_empty() {
                return Err(bad(source.origin(line.number), "it looks like a second heading; keep one"));
            }
            let start = line.filled().next().map(|(_, cell)| quoted(cell)).unwrap_or_default();
            remarks.push((line.number, format!("{start} is taken for a remark or a total, and left out")));
        } else {
            source.check_row(&line)?;
            line.filled().for_each(|(at, _)| is_filled[at] = true);
            rows.push((line.number, heading.pick(&line.cells)));
        }
        if rows.len() > schema.most_rows || remarks.len() > schema.most_rows.max(MAX_TITLE_ROWS) {
            return Err(too_many_rows(file, schema));
        }
    }
    if rows.is_empty() {
        return Err(bad(file, "it has a heading and no rows"));
    }

    let cells = rows.iter().flat_map(|(_, cells)| cells.iter().zip(&heading.columns));
    let numbers = cells.filter(|(_, column)| column.field.kind.is_numeric()).map(|(cell, _)| cell.as_str());
    let notation = Notation::of(numbers, source.separator);
    let mut sheet = Sheet::default();
    for (number, cells) in rows {
        let origin = source.origin(number);
        let row = heading.read(&cells, notation).map_err(|reason| bad(&origin, reason))?;
        sheet.push(origin, row);
    }
    sheet.warnings.extend(warn_of_unused(file, "column", &source.unused(&heading, &is_filled), &schema.fields));
    for (number, remark) in remarks.iter().take(MAX_NAMED_REMARKS) {
        sheet.warnings.push(format!("{}: {remark}", source.origin(*number)));
    }
    if remarks.len() > MAX_NAMED_REMARKS {
        sheet.warnings.push(format!("{file}: {} more such lines are left out", remarks.len() - MAX_NAMED_REMARKS));
    }
    Ok(sheet)
}

/// A file whose heading has been found.
struct Source<'a> {
    file: &'a str,
    text: &'a str,
    separator: u8,
    heading_line: usize,
    titles: Vec<String>,
}

impl<'a> Source<'a> {
    /// The heading is the first of the lines that name the most fields.
    fn of(file: &'a str, text: &'a str, fields: &[Field]) -> Result<Self, Error> {
        let mut best = None;
        let mut failure = None;
        for separator in SEPARATORS {
            for line in lines(file, text, separator).take(MAX_TITLE_ROWS) {
                match line {
                    Ok(line) => {
                        let known = recognise(&line.cells, fields).len();
                        let merit = (known, Reverse(line.number), line.cells.len());
                        if known > 0 && best.as_ref().is_none_or(|(best, _)| merit > *best) {
                            best = Some((
                                merit,
                                Self { file, text, separator, heading_line: line.number, titles: line.cells },
                            ));
                        }
                    }
                    Err(error) => {
                        failure = Some(error);
                        break;
                    }
                }
            }
        }
        match (best, failure) {
            (Some((_, source)), _) => Ok(source),
            (None, Some(error)) => Err(error),
            (None, None) => {
                Err(bad(file, format!("it has no heading that names its columns, which are {}", names_of(fields))))
            }
        }
    }

    fn origin(&self, line: usize) -> String {
        format!("{}, line {line}", self.file)
    }

    /// The lines below the heading that are not blank.
    fn body(&self) -> impl Iterator<Item = Result<Line<'a>, Error>> {
        let is_wanted = |line: &Line| line.number > self.heading_line && !line.is_blank();
        lines(self.file, self.text, self.separator).filter(move |line| line.as_ref().map_or(true, is_wanted))
    }

    fn repeats_heading(&self, line: &Line, heading: &Heading) -> bool {
        let is_same = |at: usize| line.cells.get(at).is_some_and(|cell| key(cell) == key(&self.titles[at]));
        heading.columns.iter().all(|column| is_same(column.at))
    }

    /// Lines above the heading are titles, unless sorting has put rows there.
    fn check_above(&self, heading: &Heading) -> Result<(), Error> {
        let above = lines(self.file, self.text, self.separator).map_while(Result::ok);
        for line in above.take_while(|line| line.number < self.heading_line) {
            let notation = Notation::of(line.cells.iter().map(String::as_str), self.separator);
            let values = heading.read(&heading.pick(&line.cells), notation).map_or(0, |row| row.len());
            if values > 1 && !is_remark(&line, heading, false) {
                return Err(bad(
                    self.origin(line.number),
                    "it looks like a row, and is above the heading; move it below",
                ));
            }
        }
        Ok(())
    }

    fn check_row(&self, line: &Line) -> Result<(), Error> {
        let width = self.titles.len();
        if line.filled().any(|(at, _)| at >= width) {
            let reason = "it has more cells than the heading; put quotes around any that hold the separator";
            return Err(bad(self.origin(line.number), reason));
        }
        // An open quote takes all that follows into its cell.
        let is_row = |text: &str| width > 1 && text.split(char::from(self.separator)).count() >= width;
        let holds_rows = line.cells.iter().any(|cell| cell.lines().skip(1).any(is_row));
        if holds_rows || line.has_open_quote() {
            let reason = "a quote in it is not closed, so that the next lines would be part of its cell";
            return Err(bad(self.origin(line.number), reason));
        }
        Ok(())
    }

    fn unused(&self, heading: &Heading, is_filled: &[bool]) -> BTreeSet<String> {
        let mut names = BTreeSet::new();
        for &at in &heading.unused {
            if !self.titles[at].is_empty() {
                names.insert(quoted(&self.titles[at]));
            } else if is_filled[at] {
                names.insert(format!("number {}", at + 1));
            }
        }
        names
    }
}

/// A comment, a footnote or a line of totals. What could as well be a row is one.
fn is_remark(line: &Line, heading: &Heading, is_last: bool) -> bool {
    let Some((at, first)) = line.filled().next() else { return true };
    if line.has_open_quote() {
        return false;
    }
    let kind_at = |at: usize| heading.columns.iter().find(|column| column.at == at).map(|column| column.field.kind);
    if ["# ", "* ", "// ", "```"].iter().any(|mark| first.starts_with(mark)) {
        return true;
    }
    if TOTALS.contains(&key(first).as_str()) {
        let has_other_name = line.filled().skip(1).any(|(at, _)| kind_at(at) == Some(Kind::Text));
        return !has_other_name && (is_last || kind_at(at) != Some(Kind::Text));
    }
    if line.filled().count() > 1 || !first.contains(char::is_alphabetic) {
        return false;
    }
    let is_sentence = first.contains(": ") || first.ends_with('.');
    match kind_at(at) {
        _ if is_sentence => true,
        // One name is a row, or the beginning of one that is then refused.
        Some(Kind::Text) => false,
        Some(_) => first.contains(' ') && !first.starts_with(|c: char| c.is_ascii_digit()),
        None => first.contains(' '),
    }
}

struct Line<'a> {
    number: usize,
    cells: Vec<String>,
    /// As it is in the file.
    text: &'a [u8],
}

impl Line<'_> {
    fn filled(&self) -> impl Iterator<Item = (usize, &String)> {
        self.cells.iter().enumerate().filter(|(_, cell)| !cell.is_empty())
    }

    /// Empty, or a rule such as Markdown draws below a heading.
    fn is_blank(&self) -> bool {
        let is_rule = |cell: &str| cell.len() > 2 && cell.chars().all(|c| matches!(c, '-' | ':' | '=' | '+'));
        self.filled().all(|(_, cell)| is_rule(cell))
    }

    fn has_open_quote(&self) -> bool {
        self.text.trim_ascii().contains(&b'\n') && self.text.iter().filter(|&&byte| byte == b'"').count() % 2 == 1
    }
}

fn lines<'a>(file: &'a str, text: &'a str, separator: u8) -> impl Iterator<Item = Result<Line<'a>, Error>> {
    let mut reader =
        csv::ReaderBuilder::new().delimiter(separator).has_headers(false).flexible(true).from_reader(text.as_bytes());
    let mut record = csv::StringRecord::new();
    std::iter::from_fn(move || {
        let start = reader.position().clone();
        // Text in memory cannot fail to be read, and rows may have any length.
        if !reader.read_record(&mut record).unwrap_or(false) {
            return None;
        }
        let text = &text.as_bytes()[start.byte() as usize..reader.position().byte() as usize];
        let number = start.line() as usize + text.iter().take_while(|&&byte| byte == b'\n').count();
        if number > MAX_LINES {
            return Some(Err(bad(file, format!("it is over the limit of {MAX_LINES} lines"))));
        }
        if record.len() > MAX_COLUMNS {
            return Some(Err(bad(
                format!("{file}, line {number}"),
                format!("it is over the limit of {MAX_COLUMNS} columns"),
            )));
        }
        Some(Ok(Line { number, cells: record.iter().map(clean).collect(), text }))
    })
}

fn clean(cell: &str) -> String {
    let cell = cell.trim_matches(|c: char| c.is_whitespace() || ['\u{feff}', '\u{200b}', '\u{1a}'].contains(&c));
    // A space after the separator hides the quotes from the reader.
    cell.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(cell).replace('\u{a0}', " ")
}
