//! The tables at the foot of the page.

use marey_diagnose::{CollectiveKind, Column, SummaryTable, TableError, Unit, Value, summary_table};
use marey_graph::Selection;

use crate::data::{Table, TableColumn, shortened};
use crate::scene::Scene;

const MOST_ROWS: usize = 2000;

/// Those that have rows.
pub(super) fn tables(
    scene: &Scene,
    selection: &Selection,
    left_out: &mut Vec<String>,
) -> Result<Vec<Table>, TableError> {
    let mut tables = Vec::new();
    for name in ["kernels", "operators"] {
        let mut table = summary_table(scene.job.trace(), selection, name, None)?;
        if table.rows.len() > MOST_ROWS {
            left_out.push(format!("The table of {name} has the largest {MOST_ROWS} of {} rows.", table.rows.len()));
            table.rows.truncate(MOST_ROWS);
        }
        tables.push(for_page(&table));
    }
    tables.push(collectives(&scene.analysis.stragglers.collectives));
    tables.retain(|table| !table.rows.is_empty());
    Ok(tables)
}

/// Leaves out the columns that say nothing, such as the device's time in a job on CPUs.
fn for_page(table: &SummaryTable) -> Table {
    let says_something =
        |&column: &usize| table.rows.iter().any(|row| !matches!(row[column], Value::Null | Value::Integer(0)));
    let kept: Vec<_> = (0..table.columns.len()).filter(says_something).collect();
    let cell = |value: &Value| match value {
        Value::Text(text) => Value::Text(shortened(text).to_owned()),
        other => other.clone(),
    };
    Table {
        name: table.name,
        note: "Summed over the report's ranks and steps, warm-up included.",
        columns: kept.iter().map(|&column| heading(&table.columns[column])).collect(),
        rows: table.rows.iter().map(|row| kept.iter().map(|&column| cell(&row[column])).collect()).collect(),
    }
}

fn heading(column: &Column) -> TableColumn {
    let unit = match column.unit {
        Unit::Time => "time",
        Unit::Share => "share",
        Unit::Text => "text",
        _ => "count",
    };
    TableColumn(column.name.trim_end_matches("_ns").replace('_', " "), unit)
}

fn collectives(kinds: &[CollectiveKind]) -> Table {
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
    let row = |kind: &CollectiveKind| {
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
    };
    Table {
        name: "collectives",
        note: "Those of the steady steps that were matched across ranks; at most the 64 kinds that take the most time.",
        columns: columns.map(|(title, unit)| TableColumn(title.to_owned(), unit)).into(),
        rows: kinds.iter().map(row).collect(),
    }
}
