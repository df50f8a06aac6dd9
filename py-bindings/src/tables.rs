//! The summary's tables, as text, as JSON or for Arrow.

use std::sync::Arc;

use arrow_array::builder::{ListBuilder, StringBuilder};
use arrow_array::{ArrayRef, Float64Array, Int64Array, RecordBatch, StringArray};
use marey_diagnose::{Unit, Value};
use pyo3::prelude::*;

use crate::calling::{Batches, Ranks, Steps, as_json, interruptibly, selection, to_python};
use crate::trace::Trace;

pub(crate) fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add("TABLES", marey_diagnose::table_names())?;
    module.add_class::<SummaryTable>()
}

#[pyclass(frozen, module = "marey._native")]
struct SummaryTable(marey_diagnose::SummaryTable);

#[pymethods]
impl SummaryTable {
    #[new]
    fn new(
        py: Python,
        trace: Py<Trace>,
        chosen: (Ranks, Steps),
        name: String,
        by: Option<Vec<String>>,
        sort: Option<String>,
        top: Option<usize>,
    ) -> PyResult<Self> {
        interruptibly(py, move || {
            let table =
                marey_diagnose::summary_table(&trace.get().0, &selection(chosen.0, chosen.1), &name, by.as_deref());
            let mut table = table.map_err(to_python)?;
            if let Some(column) = sort {
                table.sort_by(&column).map_err(to_python)?;
            }
            table.keep_top(top.unwrap_or(usize::MAX));
            Ok(Self(table))
        })
    }

    fn warnings(&self) -> Vec<String> {
        self.0.warnings.texts()
    }

    fn text(table: Py<Self>, py: Python) -> PyResult<String> {
        interruptibly(py, move || Ok(table.get().0.to_string()))
    }

    fn json(table: Py<Self>, py: Python) -> PyResult<String> {
        interruptibly(py, move || as_json(&table.get().0))
    }

    fn batches(&self, py: Python) -> PyResult<Batches> {
        let arrays = self.0.columns.iter().enumerate().map(|(position, column)| {
            let values = self.0.rows.iter().map(|row| &row[position]);
            (column.name, array(column.unit, values), true)
        });
        let batch = py.detach(|| RecordBatch::try_from_iter_with_nullable(arrays)).map_err(to_python)?;
        Ok(Batches(vec![batch]))
    }
}

fn array<'a>(unit: Unit, values: impl Iterator<Item = &'a Value>) -> ArrayRef {
    match unit {
        Unit::Id | Unit::Count | Unit::Time | Unit::Moment | Unit::Bytes => {
            Arc::new(values.map(Value::integer).collect::<Int64Array>())
        }
        Unit::Real | Unit::Share | Unit::ByteRate | Unit::FlopRate => {
            let real = |value: &Value| if let Value::Real(number) = *value { Some(number) } else { None };
            Arc::new(values.map(real).collect::<Float64Array>())
        }
        Unit::Text => {
            let text = |value: &'a Value| if let Value::Text(text) = value { Some(text) } else { None };
            Arc::new(values.map(text).collect::<StringArray>())
        }
        Unit::List => {
            let list =
                |value: &'a Value| if let Value::List(texts) = value { Some(texts.iter().map(Some)) } else { None };
            let mut lists = ListBuilder::new(StringBuilder::new());
            lists.extend(values.map(list));
            Arc::new(lists.finish())
        }
    }
}
