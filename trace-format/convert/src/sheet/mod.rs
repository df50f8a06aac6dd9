//! Small tables that people write, as any spreadsheet may have saved them.

mod numbers;

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::Error;
use crate::import::input::read_whole;
use numbers::Notation;

const MOST_MIB: u64 = 64;
const MOST_TITLE_ROWS: usize = 100;
const SEPARATORS: [u8; 4] = *b",;\t|";
const NO_VALUE: [&str; 9] = ["", "-", "na", "n/a", "#n/a", "nan", "null", "none", "\u{2014}"];

#[derive(Debug, Deserialize)]
pub struct Field {
    pub name: String,
    pub kind: Kind,
    pub is_needed: bool,
    /// Other headings, each with the factor that brings its unit to the field's.
    #[serde(default)]
    pub aliases: BTreeMap<String, f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Text,
    Whole,
    Number,
}

#[derive(Debug, Default, Serialize)]
pub struct Sheet {
    /// By the names of the fields that have a value. `origin` gives the file and the line.
    pub rows: Vec<Map<String, Value>>,
    pub warnings: Vec<String>,
}

struct Column<'a> {
    field: &'a Field,
    at: usize,
    factor: f64,
}

type Line = (usize, Vec<String>);

pub fn read_sheet(path: &Path, fields: &[Field]) -> Result<Sheet, Error> {
    let bytes = read_whole(path, MOST_MIB)?;
    if bytes.starts_with(b"PK\x03\x04") || bytes.starts_with(b"\xD0\xCF\x11\xE0") {
        return Err(bad(path.display(), "it is a workbook or an archive; save the sheet as CSV"));
    }
    let text = String::from_utf8(bytes)
        .unwrap_or_else(|error| encoding_rs::WINDOWS_1252.decode(error.as_bytes()).0.into_owned());
    parse(&path.display().to_string(), &text.replace("\r\n", "\n").replace('\r', "\n"), fields)
}

fn bad(place: impl ToString, reason: impl ToString) -> Error {
    Error::BadFile { place: place.to_string(), reason: reason.to_string() }
}

fn parse(file: &str, text: &str, fields: &[Field]) -> Result<Sheet, Error> {
    let (separator, heading, columns) = find_heading(file, text, fields)?;
    let titles: Vec<_> = heading.1.iter().map(|title| key(title)).collect();
    let repeats_heading =
        |cells: &[String]| columns.iter().all(|it| cells.get(it.at).is_some_and(|cell| key(cell) == titles[it.at]));
    let body = lines(text, separator).filter(|(line, cells)| *line > heading.0 && !repeats_heading(cells));
    let body: Vec<_> = body.filter(|(_, cells)| cells.iter().any(|cell| !cell.is_empty())).collect();
    let numeric = || columns.iter().filter(|column| column.field.kind != Kind::Text);
    let numbers =
        body.iter().flat_map(|(_, cells)| numeric().filter_map(|column| Some(cells.get(column.at)?.as_str())));
    let notation = Notation::of(numbers, separator);

    let mut sheet = Sheet::default();
    for (line, cells) in &body {
        let origin = format!("{file}, line {line}");
        if is_remark(cells, &columns) {
            sheet.warnings.push(format!("{origin} is no row of the table, and is left out"));
            continue;
        }
        if cells.iter().skip(titles.len()).any(|cell| !cell.is_empty()) {
            return Err(bad(
                origin,
                "it has more cells than the heading; put quotes around any that hold the separator",
            ));
        }
        let mut row = Map::new();
        for column in &columns {
            let cell = cells.get(column.at).map_or("", String::as_str);
            let value = read_cell(cell, column, &notation).map_err(|reason| bad(&origin, reason))?;
            row.extend(value.map(|value| (column.field.name.clone(), value)));
        }
        if row.is_empty() {
            sheet.warnings.push(format!("{origin} has no values, and is left out"));
            continue;
        }
        row.insert("origin".to_owned(), origin.into());
        sheet.rows.push(row);
    }
    if sheet.rows.is_empty() { Err(bad(file, "it has a heading and no rows")) } else { Ok(sheet) }
}

fn read_cell(cell: &str, &Column { field, factor, .. }: &Column, notation: &Notation) -> Result<Option<Value>, String> {
    let name = &field.name;
    if cell.is_empty() || (field.kind != Kind::Text && NO_VALUE.contains(&cell.to_lowercase().as_str())) {
        return if field.is_needed {
            Err(format!("it has no {name}; fill it in, or delete the row"))
        } else {
            Ok(None)
        };
    }
    let number = || notation.read(cell, field.kind == Kind::Whole).map_err(|why| format!("{name} is {cell:?}, {why}"));
    Ok(Some(match field.kind {
        Kind::Text => cell.into(),
        Kind::Whole => (number()? as i64).into(),
        Kind::Number => (number()? * factor).into(),
    }))
}

/// A comment, a footnote or a line of totals.
fn is_remark(cells: &[String], columns: &[Column]) -> bool {
    let mut filled = cells.iter().filter(|cell| !cell.is_empty());
    let Some(first) = filled.next() else { return true };
    let is_alone = filled.next().is_none() && columns.len() > 1;
    (is_alone && first.chars().any(char::is_alphabetic))
        || first.starts_with("# ")
        || first.starts_with("```")
        || ["total", "totals", "sum", "average", "mean"].contains(&key(first).as_str())
}

fn lines(text: &str, separator: u8) -> impl Iterator<Item = Line> {
    let reader =
        csv::ReaderBuilder::new().delimiter(separator).has_headers(false).flexible(true).from_reader(text.as_bytes());
    // Text in memory cannot fail to be read, and rows may have any length.
    reader.into_records().flatten().map(move |record| {
        let (line, start) = record.position().map_or((0, 0), |at| (at.line() as usize, at.byte() as usize));
        let skipped = text.as_bytes()[start..].iter().take_while(|&&byte| byte == b'\n').count();
        (line + skipped, record.iter().map(clean).collect())
    })
}

fn clean(cell: &str) -> String {
    let cell = cell.trim_matches(|c: char| c.is_whitespace() || ['\u{feff}', '\u{200b}', '\u{1a}'].contains(&c));
    // A space after the separator hides the quotes from the reader.
    cell.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(cell).replace('\u{a0}', " ")
}

/// `Step (ms)` is `stepms`.
fn key(title: &str) -> String {
    title.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

fn find_heading<'a>(file: &str, text: &str, fields: &'a [Field]) -> Result<(u8, Line, Vec<Column<'a>>), Error> {
    let columns_of = |titles: &[String]| -> Vec<Column> {
        let column = |(at, title): (usize, &String)| {
            fields.iter().find_map(|field| {
                let mut names = [(&field.name, &1.0)].into_iter().chain(&field.aliases);
                names.find(|(name, _)| key(name) == key(title)).map(|(_, &factor)| Column { field, at, factor })
            })
        };
        titles.iter().enumerate().filter_map(column).collect()
    };
    let candidates =
        SEPARATORS.iter().flat_map(|&it| lines(text, it).take(MOST_TITLE_ROWS).map(move |line| (it, line)));
    let candidates = candidates.map(|(separator, line)| (columns_of(&line.1), separator, line));
    let best = candidates.min_by_key(|(columns, _, line)| (std::cmp::Reverse(columns.len()), line.0));
    let has = |field: &Field| best.iter().flat_map(|it| &it.0).filter(|it| it.field.name == field.name).count();
    let names = |wanted: &dyn Fn(&Field) -> bool| {
        fields.iter().filter(|field| wanted(field)).map(|field| field.name.as_str()).collect::<Vec<_>>().join(", ")
    };
    let (missing, repeated) = (names(&|field| field.is_needed && has(field) == 0), names(&|field| has(field) > 1));
    match best.filter(|it| !it.0.is_empty()) {
        None => Err(bad(file, format!("it has no heading that names its columns, which are {}", names(&|_| true)))),
        Some(_) if !missing.is_empty() => Err(bad(file, format!("its heading lacks {missing}"))),
        Some(_) if !repeated.is_empty() => Err(bad(file, format!("several columns give {repeated}; keep one"))),
        Some((columns, separator, line)) => Ok((separator, line, columns)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> String {
        let field = |name: &str, kind, aliases| Field { name: name.to_owned(), kind, is_needed: true, aliases };
        let in_millis = [("step_ms".to_owned(), 1e-3)].into();
        match parse("t", text, &[field("ranks", Kind::Whole, [].into()), field("step_s", Kind::Number, in_millis)]) {
            Ok(sheet) => {
                sheet.rows.iter().map(|row| format!("{} {}", row["ranks"], row["step_s"])).collect::<Vec<_>>().join("|")
            }
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn a_table_reads_the_same_however_it_was_saved() {
        for text in [
            "ranks,step_s\n2,0.5\n1024,1.25\n",
            "sep=;\nOur runs;\n;\nRanks;Step_S\n2;0,5\n\n1.024;1,250\nmeasured in May\n",
            "note\tStep (ms)\tRANKS\nx\t500\t2.0\ny\t1,250.0\t1,024\n",
            "ranks, step_s,\n2,\"0,5\",\nranks,step_s\n1 024,\"1,25E+00\",\nTotal,1.75\n",
        ] {
            assert_eq!(read(text), "2 0.5|1024 1.25", "{text}");
        }
    }

    #[test]
    fn what_cannot_be_read_for_sure_is_refused_by_line() {
        for (text, message) in [
            ("ranks;step_s\n\n2;1.250\n", "t, line 3: step_s is \"1.250\", which may"),
            ("ranks,step_s\n2,0,5\n", "t, line 2: it has more cells"),
            ("ranks,step_s\n2.5,1\n", "t, line 2: ranks is \"2.5\", which is not whole"),
            ("ranks,step_s\n2,fast\n", "t, line 2: step_s is \"fast\", which is no number"),
            ("ranks,step_s\n2,\n", "t, line 2: it has no step_s"),
            ("ranks,time\n2,1\n", "t: its heading lacks step_s"),
            ("ranks,step_s,step_ms\n2,1,1\n", "t: several columns give step_s"),
            ("2,1\n", "t: it has no heading"),
        ] {
            assert!(read(text).starts_with(message), "{}", read(text));
        }
    }
}
