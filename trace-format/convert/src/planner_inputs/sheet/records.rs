//! Rows that bring their own titles: dictionaries, data frames and the objects of a JSON file.

use std::collections::BTreeSet;

use serde::Deserialize;

use super::heading::Heading;
use super::messages::{bad, quoted, too_many_rows, warn_of_unused};
use super::numbers::Notation;
use super::schema::{Field, MAX_COLUMNS, Row, Schema, Sheet};
use crate::base::error::Error;

/// Consecutive rows that have the same titles. A cell with no value is empty.
#[derive(Debug, Deserialize)]
pub struct Records {
    titles: Vec<String>,
    rows: Vec<Vec<String>>,
}

impl Sheet {
    /// `name` is what messages call the table.
    pub fn from_records(name: &str, runs: &[Records], schema: &Schema) -> Result<Sheet, Error> {
        let mut reader = RecordReader::new(&schema.fields, "column");
        let mut sheet = Sheet::default();
        for run in runs {
            for cells in &run.rows {
                if sheet.rows.len() == schema.most_rows {
                    return Err(too_many_rows(name, schema));
                }
                let origin = format!("{name}[{}]", sheet.rows.len());
                let row = reader.read(&run.titles, cells).map_err(|reason| bad(&origin, reason))?;
                sheet.push(origin, row);
            }
        }
        sheet.warnings.extend(reader.warning(name));
        Ok(sheet)
    }
}

pub(crate) struct RecordReader<'a> {
    fields: &'a [Field],
    /// What the source calls a column.
    noun: &'static str,
    /// Of the previous record, which the next is likely to share.
    previous: Option<(Vec<String>, Heading<'a>)>,
    unused: BTreeSet<String>,
}

impl<'a> RecordReader<'a> {
    pub(crate) fn new(fields: &'a [Field], noun: &'static str) -> Self {
        Self { fields, noun, previous: None, unused: BTreeSet::new() }
    }

    pub(crate) fn read(&mut self, titles: &[String], cells: &[String]) -> Result<Row, String> {
        let (titles, heading) = match self.previous.take() {
            Some(previous) if previous.0 == titles => previous,
            _ => (titles.to_vec(), self.read_titles(titles, cells)?),
        };
        let row = heading.read(&heading.pick(cells), Notation::Plain);
        self.previous = Some((titles, heading));
        row
    }

    fn read_titles(&mut self, titles: &[String], cells: &[String]) -> Result<Heading<'a>, String> {
        if titles.len().max(self.unused.len()) > MAX_COLUMNS {
            return Err(format!("it is over the limit of {MAX_COLUMNS} {}s", self.noun));
        }
        let heading = Heading::of(titles, cells, self.fields, self.noun)?;
        self.unused.extend(heading.unused.iter().map(|&at| quoted(&titles[at])));
        Ok(heading)
    }

    /// Names what no record was read for.
    pub(crate) fn warning(&self, place: &str) -> Option<String> {
        warn_of_unused(place, self.noun, &self.unused, self.fields)
    }
}
