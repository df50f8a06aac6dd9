//! Builds one table: chooses its keys, sums each recording, and merges their rows.

use std::collections::BTreeMap;

use marey_format::Trace;
use marey_format::internal::{WarningKind, Warnings};
use marey_graph::Selection;

use super::figures::Figures;
use super::groups::Row;
use super::keys::{Key, Label};
use crate::tables::input::{Input, read_each};
use crate::tables::result::{SummaryTable, TableError, Value};

/// What a table is called, and how it may be asked for.
pub(crate) struct Spec {
    pub name: &'static str,
    /// The keys besides rank and step, which every table has.
    pub keys: &'static [Key],
    pub default_keys: &'static [Key],
    /// Without these keys the figures would mean nothing, so they are added to any that are asked for.
    pub needed_keys: &'static [Key],
    /// The figure by which rows are ordered, largest first. Its share of the section follows it as another column.
    pub weight: Option<&'static str>,
    /// What a trace must hold for the table to have rows. It ends the sentence "The table is empty, because it needs".
    pub needs: &'static str,
    /// Calls [`Request::sum`] with the table's own function.
    pub build: fn(&Request) -> Result<SummaryTable, TableError>,
}

pub(crate) struct Request<'a> {
    trace: &'a Trace,
    selection: &'a Selection,
    spec: &'a Spec,
    by: Vec<Key>,
}

impl<'a> Request<'a> {
    /// `by` names the keys. `None` stands for the table's usual ones.
    pub(crate) fn new(
        trace: &'a Trace,
        selection: &'a Selection,
        spec: &'a Spec,
        by: Option<&[String]>,
    ) -> Result<Self, TableError> {
        let asked = match by {
            Some(words) => words.iter().map(|word| parse_key(spec, word)).collect::<Result<_, _>>()?,
            None => spec.default_keys.to_vec(),
        };
        Ok(Self { trace, selection, spec, by: in_column_order(asked.iter().chain(spec.needed_keys)) })
    }

    /// Makes the table from the rows that `measure` gives for each recording.
    pub(crate) fn sum<F: Figures>(
        &self,
        measure: fn(&Input, &[Key]) -> Vec<Row<F>>,
    ) -> Result<SummaryTable, TableError> {
        let mut read = read_each(self.trace, self.selection, |input| measure(input, &self.by))?;
        let mut merged = BTreeMap::<Vec<Label<String>>, F>::new();
        for row in read.results.into_iter().flatten() {
            merged.entry(row.labels).or_default().merge(row.figures);
        }
        if merged.is_empty() {
            let Spec { name, needs, .. } = self.spec;
            let text = format!("the table `{name}` is empty, because it needs {needs}");
            read.warnings.add(WarningKind::MissingDetail, text);
        }
        let mut table = self.finish(merged, read.warnings);
        if let Some(figure) = self.spec.weight {
            table.weigh_by(figure)?;
        }
        Ok(table)
    }

    fn finish<F: Figures>(&self, merged: BTreeMap<Vec<Label<String>>, F>, warnings: Warnings) -> SummaryTable {
        let mut rows = Vec::<Vec<Value>>::new();
        for (labels, figures) in merged {
            rows.push(labels.into_iter().map(Value::from).chain(figures.values()).collect());
        }
        let start_column = self.by.iter().position(|&key| key == Key::Start);
        SummaryTable {
            name: self.spec.name,
            columns: self.by.iter().map(|key| key.column()).chain(F::COLUMNS.iter().copied()).collect(),
            origin: start_column.and_then(|column| rows.iter().filter_map(|row| row[column].integer()).min()),
            rows,
            warnings,
            key_count: self.by.len(),
            section_key_count: self.by.iter().filter(|key| key.makes_sections()).count(),
            rows_left_out: 0,
        }
    }
}

fn parse_key(spec: &Spec, word: &str) -> Result<Key, TableError> {
    let known = || [Key::Rank, Key::Step].iter().chain(spec.keys).copied();
    known().find(|key| key.word() == word).ok_or_else(|| TableError::NoSuchKey {
        table: spec.name,
        key: word.to_owned(),
        known: known().map(Key::word).collect::<Vec<_>>().join(", "),
    })
}

/// Each key once: first rank, step and start, and then the others in the order in which they were asked for.
fn in_column_order<'a>(keys: impl Iterator<Item = &'a Key>) -> Vec<Key> {
    let mut distinct = Vec::new();
    for key in keys {
        if !distinct.contains(key) {
            distinct.push(*key);
        }
    }
    let (mut ordered, others): (Vec<Key>, Vec<Key>) = distinct.into_iter().partition(|key| key.makes_sections());
    ordered.sort();
    ordered.extend(others);
    ordered
}
