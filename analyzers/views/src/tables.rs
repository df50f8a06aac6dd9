//! The tables at the foot of the page.

use marey_diagnose::{Error, TableError, Unit, Value, summary_table};
use marey_graph::Selection;
use serde::Serialize;

use crate::scene::Scene;

const MOST_ROWS: usize = 2000;
const LONGEST_TEXT: usize = 400;

#[derive(Serialize)]
pub(crate) struct Table {
    name: &'static str,
    note: &'static str,
    /// Each one's title and unit.
    columns: Vec<(String, &'static str)>,
    rows: Vec<Vec<Value>>,
}

/// Those that have rows.
pub(crate) fn tables(scene: &Scene, selection: &Selection, left_out: &mut Vec<String>) -> Result<Vec<Table>, Error> {
    let mut tables = Vec::new();
    for name in ["kernels", "operators"] {
        let mut table = match summary_table(scene.job.trace, selection, name, None) {
            Ok(table) => table,
            Err(TableError::Graph(error)) => return Err(error.into()),
            Err(error) => unreachable!("the report asks for a table as it is: {error}"),
        };
        if table.rows.len() > MOST_ROWS {
            left_out.push(format!("The table of {name} has the largest {MOST_ROWS} of {} rows.", table.rows.len()));
            table.rows.truncate(MOST_ROWS);
        }
        for value in table.rows.iter_mut().flatten() {
            if let Value::Text(text) = value {
                *text = shortened(text).to_owned();
            }
        }
        let column = |column: &marey_diagnose::Column| {
            let unit = match column.unit {
                Unit::Time => "time",
                Unit::Share => "share",
                Unit::Text => "text",
                _ => "count",
            };
            (column.name.trim_end_matches("_ns").replace('_', " "), unit)
        };
        // A job on CPUs has no device time.
        let says_something =
            |&at: &usize| table.rows.iter().any(|row| !matches!(row[at], Value::Null | Value::Integer(0)));
        let kept: Vec<_> = (0..table.columns.len()).filter(says_something).collect();
        tables.push(Table {
            name,
            note: "Summed over the report's ranks and steps, warm-up included.",
            columns: kept.iter().map(|&at| column(&table.columns[at])).collect(),
            rows: table.rows.iter().map(|row| kept.iter().map(|&at| row[at].clone()).collect()).collect(),
        });
    }
    tables.push(collectives(scene));
    tables.retain(|table| !table.rows.is_empty());
    Ok(tables)
}

fn collectives(scene: &Scene) -> Table {
    let columns = [
        ("operation", "text"),
        ("group", "text"),
        ("ranks", "count"),
        ("size", "bytes"),
        ("count", "count"),
        ("mean waiting", "time"),
        ("median transfer", "time"),
        ("bus bandwidth", "rate"),
    ];
    let rows = scene.analysis.stragglers.collectives.iter().map(|kind| {
        vec![
            Value::Text(kind.op.clone()),
            kind.group_name.clone().map_or(Value::Null, Value::Text),
            kind.group_size.into(),
            kind.bytes.into(),
            kind.count.into(),
            kind.wait_ns.into(),
            kind.transfer_ns.into(),
            kind.bus_bytes_per_second.into(),
        ]
    });
    Table {
        name: "collectives",
        note: "Those of the steady steps that were matched across ranks; at most the 64 kinds that take the most time.",
        columns: columns.map(|(title, unit)| (title.to_owned(), unit)).into(),
        rows: rows.collect(),
    }
}

/// The names of templated kernels run to thousands of characters.
pub(crate) fn shortened(name: &str) -> &str {
    name.char_indices().nth(LONGEST_TEXT).map_or(name, |(end, _)| &name[..end])
}
