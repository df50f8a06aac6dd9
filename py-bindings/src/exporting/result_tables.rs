//! The analysis's results as Arrow tables.

use std::sync::Arc;

use arrow_array::{Array, ArrayRef, BooleanArray, Float64Array, Int32Array, Int64Array, RecordBatch, StringArray};
use arrow_schema::ArrowError;
use marey_diagnose::{Results, Segment, StepPath};
use marey_graph::{RankNumber, Selection};

/// A table that is built one column at a time. Every column may hold nulls.
struct Columns<Row> {
    rows: Vec<Row>,
    columns: Vec<(&'static str, ArrayRef, bool)>,
}

impl<Row: Copy> Columns<Row> {
    fn new(rows: impl IntoIterator<Item = Row>) -> Self {
        Self { rows: rows.into_iter().collect(), columns: Vec::new() }
    }

    fn add<A, V>(&mut self, name: &'static str, value: impl Fn(Row) -> Option<V>)
    where
        A: FromIterator<Option<V>> + Array + 'static,
    {
        let array: A = self.rows.iter().copied().map(value).collect();
        self.columns.push((name, Arc::new(array), true));
    }

    fn finish(self) -> Result<RecordBatch, ArrowError> {
        RecordBatch::try_from_iter_with_nullable(self.columns)
    }
}

fn is_chosen(chosen: &Selection, rank: RankNumber) -> bool {
    chosen.ranks.as_ref().is_none_or(|ranks| ranks.contains(&rank.0))
}

pub(super) fn collectives(results: &Results, chosen: &Selection) -> Result<RecordBatch, ArrowError> {
    let mut table = Columns::new(results.collectives.iter().filter(|row| is_chosen(chosen, row.rank)));
    table.add::<Int64Array, _>("communication", |row| Some(row.collective.get() as i64));
    table.add::<Int32Array, _>("rank", |row| Some(row.rank.0));
    table.add::<Int64Array, _>("step", |row| Some(row.step.0));
    table.add::<Int64Array, _>("launch_id", |row| row.launch_id);
    table.add::<StringArray, _>("op", |row| Some(&*row.op));
    table.add::<StringArray, _>("group_name", |row| row.group_name.as_deref());
    table.add::<Int64Array, _>("bytes", |row| row.bytes);
    table.add::<Int64Array, _>("start_ns", |row| Some(results.rank_time(row.start).0));
    table.add::<Int64Array, _>("duration_ns", |row| Some(row.duration.0));
    table.add::<Int64Array, _>("wait_ns", |row| Some(row.wait?.0));
    table.add::<Int64Array, _>("transfer_ns", |row| Some(row.transfer?.0));
    table.add::<Int32Array, _>("last_rank", |row| Some(row.last_rank?.0));
    table.add::<Float64Array, _>("algorithm_bytes_per_second", |row| Some(row.bandwidth?.algorithm));
    table.add::<Float64Array, _>("bus_bytes_per_second", |row| Some(row.bandwidth?.bus));
    table.finish()
}

#[derive(Clone, Copy)]
struct SegmentRow<'a> {
    path: &'a StepPath,
    segment: &'a Segment,
}

pub(super) fn segments(results: &Results, chosen: &Selection) -> Result<RecordBatch, ArrowError> {
    let rows =
        results.paths.iter().flat_map(|path| path.segments.iter().map(move |segment| SegmentRow { path, segment }));
    let mut table = Columns::new(rows.filter(|row| is_chosen(chosen, row.segment.label.rank)));
    table.add::<Int64Array, _>("step", |row| Some(row.path.step.0));
    table.add::<BooleanArray, _>("warm_up", |row| Some(row.path.warm_up));
    table.add::<Int32Array, _>("rank", |row| Some(row.segment.label.rank.0));
    table.add::<Int32Array, _>("device", |row| row.segment.label.device);
    table.add::<StringArray, _>("kind", |row| Some(row.segment.label.kind.in_words().replace(' ', "_")));
    table.add::<StringArray, _>("name", |row| Some(&row.segment.label.name));
    table.add::<StringArray, _>("operator", |row| row.segment.label.operator.as_ref());
    table.add::<StringArray, _>("module", |row| row.segment.label.module.as_ref());
    table.add::<Int64Array, _>("start_ns", |row| Some(results.rank_time(row.segment.start_ns).0));
    table.add::<Int64Array, _>("duration_ns", |row| Some((row.segment.end_ns - row.segment.start_ns).0));
    table.finish()
}
