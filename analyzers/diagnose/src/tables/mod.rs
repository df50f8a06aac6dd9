//! Tables of where time and memory go, each summed by the keys that the caller chooses.
//!
//! A table reads one recording at a time through a [`View`] and adds each fact to the group of its labels. Nothing
//! here compares ranks, so no clock needs fitting.

pub(crate) mod collectives;
mod copies;
mod cover;
mod flop_counts;
mod flops;
pub(crate) mod groups;
pub(crate) mod host;
pub(crate) mod idle;
pub(crate) mod kernels;
mod launches;
mod layout;
mod memory;
pub(crate) mod operators;
mod output;
mod queue;
mod sequences;
mod series;
pub(crate) mod time;
mod tree;
pub(crate) mod view;

use std::collections::BTreeMap;

use marey_format::Trace;
use marey_format::internal::WarningKind;
use marey_graph::Selection;

pub use flop_counts::Arithmetic;
use groups::{Key, Label, Measure, Rows};
pub use output::{Column, SummaryTable, Unit, Value};
pub use series::{Series, series};
pub use time::TimeSplit;
use view::{View, each_view};

const TABLES: &[&Spec] = &[
    &time::SPEC,
    &idle::SPEC,
    &host::SPEC,
    &kernels::SPEC,
    &operators::OPERATORS,
    &operators::ANNOTATIONS,
    &operators::API_CALLS,
    &collectives::SPEC,
    &launches::SPEC,
    &queue::SPEC,
    &sequences::SPEC,
    &copies::SPEC,
    &memory::SPEC,
    &flops::SPEC,
];

#[derive(Debug, thiserror::Error)]
pub enum TableError {
    #[error(transparent)]
    Graph(#[from] marey_graph::Error),
    #[error("there is no table `{0}`; the tables are {names}", names = table_names().join(", "))]
    NoSuchTable(String),
    #[error("the table `{table}` cannot be summed by `{key}`; its keys are {known}")]
    NoSuchKey { table: &'static str, key: String, known: String },
    #[error("the table `{table}` has no figure `{column}` to sort by; its figures are {known}")]
    NoSuchFigure { table: &'static str, column: String, known: String },
}

struct Spec {
    name: &'static str,
    /// Besides rank and step, which every table has.
    keys: &'static [Key],
    default_keys: &'static [Key],
    /// Without these the figures would mean nothing, so they are added to any that are asked for.
    needed_keys: &'static [Key],
    /// What a trace must hold for the table to have rows.
    needs: &'static str,
    build: fn(&Request) -> Result<SummaryTable, marey_graph::Error>,
}

struct Request<'a> {
    trace: &'a Trace,
    selection: &'a Selection,
    spec: &'static Spec,
    by: Vec<Key>,
}

pub fn table_names() -> Vec<&'static str> {
    TABLES.iter().map(|spec| spec.name).collect()
}

/// One table, with a row for each combination of the keys in `by`, or of the table's usual keys.
pub fn summary_table(
    trace: &Trace,
    selection: &Selection,
    name: &str,
    by: Option<&[String]>,
) -> Result<SummaryTable, TableError> {
    let spec = *TABLES.iter().find(|spec| spec.name == name).ok_or_else(|| TableError::NoSuchTable(name.to_owned()))?;
    let known = || [Key::Rank, Key::Step].iter().chain(spec.keys).copied();
    let parse = |word: &String| {
        known().find(|key| key.word() == word).ok_or_else(|| TableError::NoSuchKey {
            table: spec.name,
            key: word.clone(),
            known: known().map(Key::word).collect::<Vec<_>>().join(", "),
        })
    };
    let asked = by.map_or(Ok(spec.default_keys.to_vec()), |words| words.iter().map(parse).collect())?;
    let mut by = Vec::new();
    for key in asked.iter().chain(spec.needed_keys) {
        if !by.contains(key) {
            by.push(*key);
        }
    }
    by.sort_by_key(|key| key.place());
    Ok((spec.build)(&Request { trace, selection, spec, by })?)
}

impl Request<'_> {
    fn build<M: Measure>(&self, measure: fn(&View, &[Key]) -> Rows<M>) -> Result<SummaryTable, marey_graph::Error> {
        let (parts, mut warnings) = each_view(self.trace, self.selection, |view| measure(view, &self.by))?;
        let mut merged = BTreeMap::<Vec<Label<String>>, M>::new();
        for (labels, part) in parts.into_iter().flatten() {
            merged.entry(labels).or_default().merge(part);
        }
        if merged.is_empty() {
            warnings.add(
                WarningKind::MissingDetail,
                format!("the table `{}` is empty, because it needs {}", self.spec.name, self.spec.needs),
            );
        }
        Ok(SummaryTable::new(self.spec.name, &self.by, merged, warnings))
    }
}
