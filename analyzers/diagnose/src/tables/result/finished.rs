//! The rows of a finished table, and their order.

use std::cmp::Reverse;

use marey_format::internal::Warnings;

use super::cells::{Column, Unit, Value};

/// The rows come in *sections*: one for each rank, step and start, as far as those are among the keys.
#[derive(Debug)]
pub struct SummaryTable {
    pub name: &'static str,
    /// The keys, then the figures.
    pub columns: Vec<Column>,
    pub rows: Vec<Vec<Value>>,
    pub warnings: Warnings,
    pub(crate) key_count: usize,
    /// How many of the first keys divide the rows into sections.
    pub(crate) section_key_count: usize,
    pub(crate) rows_left_out: usize,
    /// The earliest moment in the rows, from which JSON and text count.
    pub(crate) origin: Option<i64>,
}

#[derive(Debug, thiserror::Error)]
pub enum TableError {
    #[error(transparent)]
    Graph(#[from] marey_graph::Error),
    #[error("there is no table `{name}`; the tables are {known}")]
    NoSuchTable { name: String, known: String },
    #[error("the table `{table}` cannot be summed by `{key}`; its keys are {known}")]
    NoSuchKey { table: &'static str, key: String, known: String },
    #[error("the table `{table}` has no figure `{column}` to sort by; its figures are {known}")]
    NoSuchFigure { table: &'static str, column: String, known: String },
}

impl SummaryTable {
    /// Puts the rows of each section in the order of this figure, largest first.
    pub fn sort_by(&mut self, figure: &str) -> Result<(), TableError> {
        let column = self.find_figure(figure)?;
        let size = |row: &[Value]| match row[column] {
            Value::Integer(number) => number as f64,
            Value::Real(number) => number,
            _ => f64::NEG_INFINITY,
        };
        for section in self.sections_mut() {
            section.sort_by(|a, b| size(b).total_cmp(&size(a)));
        }
        Ok(())
    }

    /// Keeps the first rows of each section.
    pub fn keep_top(&mut self, count: usize) {
        let count_before = self.rows.len();
        let mut kept = Vec::new();
        for section in self.sections_mut() {
            kept.extend(section.iter_mut().take(count).map(std::mem::take));
        }
        self.rows = kept;
        self.rows_left_out += count_before - self.rows.len();
    }

    /// Orders each section by a figure, largest first, and adds a column with each row's share of its section.
    pub(crate) fn weigh_by(&mut self, figure: &str) -> Result<(), TableError> {
        let column = self.find_figure(figure)?;
        // The share of a section that has one row says nothing.
        let has_longer_sections = self.section_key_count < self.key_count;
        let title = has_longer_sections.then_some("share");
        self.columns.insert(column + 1, Column { name: "share", unit: Unit::Share, title });
        for section in self.sections_mut() {
            section.sort_by_key(|row| Reverse(row[column].integer()));
            let total: f64 = section.iter().filter_map(|row| row[column].integer()).map(|part| part as f64).sum();
            for row in section {
                let share = match row[column] {
                    Value::Integer(part) if total > 0.0 => Value::Real(part as f64 / total),
                    _ => Value::Null,
                };
                row.insert(column + 1, share);
            }
        }
        Ok(())
    }

    /// Leaves a column out of the text.
    pub(crate) fn without_title(mut self, name: &str) -> Self {
        for column in self.columns.iter_mut().filter(|column| column.name == name) {
            column.title = None;
        }
        self
    }

    pub(super) fn since_origin(&self, moment: i64) -> i64 {
        moment.saturating_sub(self.origin.unwrap_or(0))
    }

    fn sections_mut(&mut self) -> impl Iterator<Item = &mut [Vec<Value>]> {
        let keys = self.section_key_count;
        self.rows.chunk_by_mut(move |a, b| a[..keys] == b[..keys])
    }

    /// The index of the figure's column.
    fn find_figure(&self, figure: &str) -> Result<usize, TableError> {
        let figures: Vec<&str> = self.columns[self.key_count..].iter().map(|column| column.name).collect();
        match figures.iter().position(|&name| name == figure) {
            Some(position) => Ok(self.key_count + position),
            None => {
                Err(TableError::NoSuchFigure { table: self.name, column: figure.to_owned(), known: figures.join(", ") })
            }
        }
    }
}
