//! A finished table, and its JSON.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use marey_format::internal::{Nanos, Warnings};
use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};

use super::TableError;
use super::groups::{Key, Label, Measure};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Id,
    Count,
    Time,
    /// Nanoseconds on the rank's own clock.
    Moment,
    Bytes,
    Real,
    Share,
    ByteRate,
    FlopRate,
    Text,
    List,
}

#[derive(Clone, Copy, Debug)]
pub struct Column {
    pub name: &'static str,
    pub unit: Unit,
    /// Empty if a terminal has no room for it.
    pub(super) title: &'static str,
}

impl Column {
    pub(super) const fn new(name: &'static str, unit: Unit, title: &'static str) -> Self {
        Self { name, unit, title }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Value {
    Null,
    Integer(i64),
    Real(f64),
    Text(String),
    List(Vec<String>),
}

macro_rules! values {
    ($($value:expr),*) => { vec![$(Value::from($value)),*] };
}
pub(super) use values;

#[derive(Debug)]
pub struct SummaryTable {
    pub name: &'static str,
    /// The keys, then the figures.
    pub columns: Vec<Column>,
    pub rows: Vec<Vec<Value>>,
    pub warnings: Warnings,
    pub(super) key_count: usize,
    /// How many of the first keys divide the rows into sections, in each of which they come largest first.
    section_keys: usize,
    pub(super) left_out: usize,
    /// The earliest moment in the rows.
    pub(super) origin: Option<i64>,
}

impl SummaryTable {
    pub(super) fn new<M: Measure>(
        name: &'static str,
        by: &[Key],
        groups: BTreeMap<Vec<Label<String>>, M>,
        warnings: Warnings,
    ) -> Self {
        let mut columns: Vec<_> = by.iter().map(|key| key.column()).chain(M::COLUMNS.iter().copied()).collect();
        let row =
            |(labels, measure): (Vec<_>, M)| labels.into_iter().map(Value::from).chain(measure.values()).collect();
        let mut rows: Vec<Vec<Value>> = groups.into_iter().map(row).collect();
        let section_keys = by.iter().filter(|key| key.makes_sections()).count();
        if let Some(at) = M::WEIGHT.map(|at| by.len() + at) {
            // A share of a section that has one row says nothing.
            columns
                .insert(at + 1, Column::new("share", Unit::Share, if section_keys < by.len() { "share" } else { "" }));
            for section in rows.chunk_by_mut(|a, b| a[..section_keys] == b[..section_keys]) {
                section.sort_by_key(|row| Reverse(row[at].integer()));
                let total: f64 = section.iter().filter_map(|row| row[at].integer()).map(|part| part as f64).sum();
                for row in section {
                    let share = row[at].integer().filter(|_| total > 0.0).map(|part| part as f64 / total);
                    row.insert(at + 1, share.into());
                }
            }
        }
        let start = by.iter().position(|&key| key == Key::Start);
        let origin = start.and_then(|at| rows.iter().filter_map(|row| row[at].integer()).min());
        Self { name, columns, rows, warnings, key_count: by.len(), section_keys, left_out: 0, origin }
    }

    /// Puts the rows of each rank and step in the order of this figure, largest first.
    pub fn sort_by(&mut self, column: &str) -> Result<(), TableError> {
        let figures = || self.columns[self.key_count..].iter().map(|column| column.name);
        let at = figures().position(|name| name == column).ok_or_else(|| TableError::NoSuchFigure {
            table: self.name,
            column: column.to_owned(),
            known: figures().collect::<Vec<_>>().join(", "),
        })?;
        let (at, keys) = (self.key_count + at, self.section_keys);
        let size = |row: &[Value]| match row[at] {
            Value::Integer(number) => number as f64,
            Value::Real(number) => number,
            _ => f64::NEG_INFINITY,
        };
        for section in self.rows.chunk_by_mut(|a, b| a[..keys] == b[..keys]) {
            section.sort_by(|a, b| size(b).total_cmp(&size(a)));
        }
        Ok(())
    }

    /// Keeps the first rows of each rank and step.
    pub fn keep_top(&mut self, count: usize) {
        let (before, keys) = (self.rows.len(), self.section_keys);
        let sections = self.rows.chunk_by(|a, b| a[..keys] == b[..keys]);
        let mut places = sections.flat_map(|section| 0..section.len()).collect::<Vec<_>>().into_iter();
        self.rows.retain(|_| places.next().is_some_and(|place| place < count));
        self.left_out += before - self.rows.len();
    }

    pub(super) fn since_origin(&self, moment: i64) -> i64 {
        moment.saturating_sub(self.origin.unwrap_or(0))
    }
}

impl Serialize for SummaryTable {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("table", self.name)?;
        map.serialize_entry("origin_ns", &self.origin.map(|origin| origin.to_string()))?;
        map.serialize_entry("rows", &self.rows.iter().map(|row| Object(self, row)).collect::<Vec<_>>())?;
        map.serialize_entry("rows_left_out", &self.left_out)?;
        map.serialize_entry("warnings", &self.warnings.texts())?;
        map.serialize_entry("warning_details", &self.warnings.details())?;
        map.end()
    }
}

struct Object<'a>(&'a SummaryTable, &'a [Value]);

impl Serialize for Object<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(Some(self.1.len()))?;
        for (column, value) in self.0.columns.iter().zip(self.1) {
            match (column.unit, value) {
                (Unit::Moment, &Value::Integer(at)) => map.serialize_entry(column.name, &self.0.since_origin(at))?,
                _ => map.serialize_entry(column.name, value)?,
            }
        }
        map.end()
    }
}

impl Value {
    pub fn integer(&self) -> Option<i64> {
        if let Self::Integer(number) = *self { Some(number) } else { None }
    }
}

impl From<i64> for Value {
    fn from(number: i64) -> Self {
        Self::Integer(number)
    }
}

impl From<usize> for Value {
    fn from(count: usize) -> Self {
        Self::Integer(count as i64)
    }
}

impl From<Nanos> for Value {
    fn from(length: Nanos) -> Self {
        Self::Integer(length.0)
    }
}

impl From<f64> for Value {
    fn from(number: f64) -> Self {
        Self::Real(number)
    }
}

impl<T: Into<Self>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, T::into)
    }
}

impl From<Label<String>> for Value {
    fn from(label: Label<String>) -> Self {
        match label {
            Label::Number(number) => Self::Integer(number),
            Label::Text(text) => Self::Text(text),
            Label::List(texts) => Self::List(texts),
            Label::Null => Self::Null,
        }
    }
}
