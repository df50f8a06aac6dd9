//! The tables at the foot of the page.

use std::collections::BTreeMap;

use marey_diagnose::{CollectiveKind, Column, SummaryTable, TableError, Unit, Value, summary_table};
use marey_format::internal::Nanos;
use marey_graph::{Error, ProcessIndex, RankNumber, Selection, mean, query};
use marey_text::numbered;

use crate::data::{Table, TableColumn, shortened};
use crate::scene::Scene;

const MOST_ROWS: usize = 2000;
/// The columns whose rows add up. The others are averages, or count nested calls again.
const SUMMED: [&str; 6] = ["count", "share", "self_ns", "self_host_ns", "self_device_ns", "total_ns"];
const HIDDEN: [&str; 2] = ["flops", "unknown_count"];

/// Those that have rows. `examples` selects the few ranks that stand for a large job where reading all would be slow.
pub(super) fn tables(
    scene: &Scene,
    all: &Selection,
    examples: &Selection,
    left_out: &mut Vec<String>,
) -> Result<Vec<Table>, TableError> {
    let by_shape = ["name", "shapes", "dtype"].map(str::to_owned);
    let mut wanted = vec![("kernels", all, None), ("operators", all, None)];
    if has_stacks(scene, examples)? {
        wanted.push(("functions", examples, None));
    }
    wanted.push(("flops", examples, Some(&by_shape[..])));

    let mut tables = Vec::new();
    for (name, selection, keys) in wanted {
        let mut table = summary_table(scene.job.trace(), selection, name, keys)?;
        if table.rows.len() > MOST_ROWS {
            left_out.push(format!("The table of {name} has the largest {MOST_ROWS} of {} rows.", table.rows.len()));
            table.rows.truncate(MOST_ROWS);
        }
        tables.push(for_page(&table, selection));
    }
    tables.push(collectives(scene));
    tables.retain(|table| !table.rows.is_empty());
    Ok(tables)
}

fn selected_processes<'a>(scene: &'a Scene, selection: &'a Selection) -> impl Iterator<Item = ProcessIndex> {
    let is_selected = |rank: RankNumber| selection.ranks.as_ref().is_none_or(|ranks| ranks.contains(&rank.0));
    scene.job.processes().keys().filter(move |&process| is_selected(scene.job.process(process).rank))
}

fn has_stacks(scene: &Scene, selection: &Selection) -> Result<bool, Error> {
    for process in selected_processes(scene, selection) {
        if scene.job.process(process).load_detail()?.has_stacks() {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Leaves out the columns that say nothing, such as the device's time in a job on CPUs.
fn for_page(table: &SummaryTable, selection: &Selection) -> Table {
    let says_something = |&column: &usize| {
        !HIDDEN.contains(&table.columns[column].name)
            && table.rows.iter().any(|row| !matches!(row[column], Value::Null | Value::Integer(0)))
    };
    let kept: Vec<_> = (0..table.columns.len()).filter(says_something).collect();
    let cell = |value: &Value| match value {
        Value::Text(text) => Value::Text(shortened(text).to_owned()),
        other => other.clone(),
    };
    let ranks = match &selection.ranks {
        Some(ranks) => numbered("rank", &ranks.iter().copied().collect::<Vec<_>>()),
        None => "all ranks".to_owned(),
    };
    Table {
        name: table.name,
        note: format!("Summed over {ranks} and the report's steps, warm-up included."),
        columns: kept.iter().map(|&column| heading(table, column)).collect(),
        rows: table.rows.iter().map(|row| kept.iter().map(|&column| cell(&row[column])).collect()).collect(),
    }
}

fn heading(table: &SummaryTable, position: usize) -> TableColumn {
    let Column { name, unit, .. } = table.columns[position];
    let in_words = |name: &str| name.trim_end_matches("_ns").replace('_', " ");
    let title = match name {
        // A share follows the figure that it is a share of.
        "share" => format!("share of all rows' {}", in_words(table.columns[position - 1].name)),
        "flops_per_second" => "rate".to_owned(),
        "roof_share" => "share of its roof".to_owned(),
        "flops_per_byte" => "FLOPs a byte".to_owned(),
        "peak_flops_per_second" => "rated compute".to_owned(),
        "peak_bytes_per_second" => "rated bandwidth".to_owned(),
        _ => in_words(name),
    };
    let unit = match unit {
        Unit::Time => "time",
        Unit::Share => "share",
        Unit::Text => "text",
        Unit::FlopRate => "flop_rate",
        Unit::ByteRate => "rate",
        _ => "count",
    };
    // A function's total holds those of its callees.
    let is_summed = SUMMED.contains(&name) && (table.name, name) != ("functions", "total_ns");
    TableColumn { key: name, title, unit, is_summed }
}

fn collectives(scene: &Scene) -> Table {
    let columns = [
        ("name", "operation", "text"),
        ("group_name", "group", "text"),
        ("group_size", "ranks", "count"),
        ("bytes", "size", "bytes"),
        ("count", "count", "count"),
        ("total_ns", "total on a rank", "time"),
        ("wait_ns", "mean pending", "time"),
        ("transfer_ns", "median transfer", "time"),
        ("bus_bytes_per_second", "bus bandwidth", "rate"),
    ];
    let transfers = mean_transfers(scene);
    let total = |kind: &CollectiveKind| {
        let transfer = transfers.get(&(kind.op.as_str(), kind.group_name.as_deref(), kind.bytes));
        (kind.wait_ns + transfer.copied().unwrap_or(kind.transfer_ns)).0.saturating_mul(kind.count as i64)
    };
    let row = |kind: &CollectiveKind| {
        vec![
            Value::Text(kind.op.clone()),
            kind.group_name.clone().map_or(Value::Null, Value::Text),
            kind.group_size.into(),
            kind.bytes.into(),
            kind.count.into(),
            total(kind).into(),
            kind.wait_ns.into(),
            kind.transfer_ns.into(),
            kind.bus_bytes_per_second.into(),
        ]
    };
    let mut kinds: Vec<_> = scene.analysis.stragglers.collectives.iter().collect();
    kinds.sort_by_key(|kind| std::cmp::Reverse(total(kind)));
    let column = |(key, title, unit): (_, &str, _)| TableColumn {
        key,
        title: title.to_owned(),
        unit,
        is_summed: SUMMED.contains(&key),
    };
    Table {
        name: "collectives",
        note: "Those of the steady steps that were matched across ranks, of at most 64 kinds. A collective is pending \
               until its last member arrives, and then transfers. The total is both, for the average member."
            .to_owned(),
        columns: columns.map(column).into(),
        rows: kinds.into_iter().map(row).collect(),
    }
}

/// By operation, group and size. The verdict has the medians, which would not give a total.
fn mean_transfers<'a>(scene: &Scene<'a>) -> BTreeMap<(&'a str, Option<&'a str>, Option<i64>), Nanos> {
    let mut transfers = BTreeMap::<_, Vec<Nanos>>::new();
    for collective in query::collectives(scene.job).filter(|collective| collective.is_steady && collective.is_matched) {
        let call = collective.first_call();
        let of_members = collective.members.iter().map(|member| member.end - member.transfer_start);
        transfers.entry((collective.op(), call.group.as_deref(), call.bytes)).or_default().push(mean(of_members));
    }
    transfers.into_iter().map(|(kind, times)| (kind, mean(times))).collect()
}
