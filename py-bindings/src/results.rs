//! The analysis's results in the shapes that exports take: an overlay for Perfetto, and Arrow tables.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow_array::{ArrayRef, BooleanArray, Float64Array, Int32Array, Int64Array, RecordBatch, StringArray};
use marey_convert::{ClockMap, CollectiveId, ExtraFlow, ExtraSlice, ExtraTrack, Overlay};
use marey_diagnose::{CollectiveResult, Results, kind_in_words};
use marey_format::internal::Nanos;
use pyo3::prelude::*;

use crate::analysis::{Batches, Ranks, Steps, Trace, selection};
use crate::to_python;

pub(crate) fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(result_table, module)?)
}

pub(crate) fn overlay(results: &Results) -> Overlay {
    let clocks = results.clocks.iter().map(|(process, fit)| {
        (*process, ClockMap { anchor: fit.at, offset: Nanos(0) - fit.offset, rate: 1.0 - fit.drift })
    });
    let mut slices = BTreeMap::<i32, Vec<ExtraSlice>>::new();
    for (path, segment) in results.paths.iter().flat_map(|path| path.segments.iter().map(move |it| (path, it))) {
        let (label, kind) = (&segment.label, kind_in_words(segment.label.kind));
        let [start_ns, end_ns] = [segment.start_ns, segment.end_ns].map(|time| (results.origin + Nanos(time.0)).0);
        let name = if label.name.is_empty() { kind.to_owned() } else { label.name.clone() };
        let slice =
            ExtraSlice { name, category: format!("critical path: {kind}"), step: Some(path.step), start_ns, end_ns };
        slices.entry(label.rank).or_default().push(slice);
    }
    let tracks = slices.into_iter().map(|(rank, slices)| ExtraTrack { rank, name: "Critical path".to_owned(), slices });

    let id = |row: &CollectiveResult| Some(CollectiveId { process: row.process, launch_id: row.launch_id? });
    let communications = results.collectives.chunk_by(|a, b| a.communication == b.communication);
    let flows = communications.filter_map(<[_]>::split_last).flat_map(|(last, others)| {
        others.iter().filter_map(move |other| Some(ExtraFlow { from: id(last)?, to: id(other)? }))
    });
    Overlay { clocks: clocks.collect(), tracks: tracks.collect(), flows: flows.collect() }
}

/// The collectives, or else the path's segments, and the analysis's warnings.
#[pyfunction]
fn result_table(
    py: Python,
    trace: Py<Trace>,
    of_collectives: bool,
    ranks: Ranks,
    steps: Steps,
) -> PyResult<(Batches, Vec<String>)> {
    crate::analyse(py, move || {
        let trace = trace.get();
        let chosen = selection(ranks, steps);
        chosen.processes(&trace.0).map_err(to_python)?;
        let results = marey_diagnose::results(&trace.0, chosen.steps).map_err(to_python)?;
        let is_chosen = |rank: i32| chosen.ranks.as_ref().is_none_or(|ranks| ranks.contains(&rank));
        let columns = if of_collectives { collectives(&results, is_chosen) } else { segments(&results, is_chosen) };
        let batch =
            RecordBatch::try_from_iter_with_nullable(columns.into_iter().map(|(name, array)| (name, array, true)));
        Ok((Batches(vec![batch.map_err(to_python)?]), results.warnings))
    })
}

fn column<'a, R, V, A: FromIterator<Option<V>> + arrow_array::Array + 'static>(
    rows: &'a [R],
    value: impl Fn(&'a R) -> Option<V>,
) -> ArrayRef {
    Arc::new(rows.iter().map(value).collect::<A>())
}

fn collectives(results: &Results, is_chosen: impl Fn(i32) -> bool) -> Vec<(&'static str, ArrayRef)> {
    let rows: Vec<_> = results.collectives.iter().filter(|row| is_chosen(row.rank)).collect();
    let whole = |value: fn(&CollectiveResult) -> Option<i64>| column::<_, _, Int64Array>(&rows, |row| value(row));
    vec![
        ("communication", whole(|row| Some(row.communication as i64))),
        ("rank", column::<_, _, Int32Array>(&rows, |row| Some(row.rank))),
        ("step", whole(|row| Some(row.step))),
        ("launch_id", whole(|row| row.launch_id)),
        ("op", column::<_, _, StringArray>(&rows, |row| Some(&*row.op))),
        ("group_name", column::<_, _, StringArray>(&rows, |row| row.group_name.as_deref())),
        ("bytes", whole(|row| row.bytes)),
        ("start_ns", column::<_, _, Int64Array>(&rows, |row| Some((results.origin + Nanos(row.start.0)).0))),
        ("duration_ns", whole(|row| Some(row.duration.0))),
        ("wait_ns", whole(|row| Some(row.wait?.0))),
        ("transfer_ns", whole(|row| Some(row.transfer?.0))),
        ("last_rank", column::<_, _, Int32Array>(&rows, |row| row.last_rank)),
        ("algorithm_bytes_per_second", column::<_, _, Float64Array>(&rows, |row| Some(row.bandwidths?.0))),
        ("bus_bytes_per_second", column::<_, _, Float64Array>(&rows, |row| Some(row.bandwidths?.1))),
    ]
}

fn segments(results: &Results, is_chosen: impl Fn(i32) -> bool) -> Vec<(&'static str, ArrayRef)> {
    let all = results.paths.iter().flat_map(|path| path.segments.iter().map(move |segment| (path, segment)));
    let rows: Vec<_> = all.filter(|(_, segment)| is_chosen(segment.label.rank)).collect();
    vec![
        ("step", column::<_, _, Int64Array>(&rows, |(path, _)| Some(path.step))),
        ("warm_up", column::<_, _, BooleanArray>(&rows, |(path, _)| Some(path.warm_up))),
        ("rank", column::<_, _, Int32Array>(&rows, |(_, it)| Some(it.label.rank))),
        ("device", column::<_, _, Int32Array>(&rows, |(_, it)| it.label.device)),
        ("kind", column::<_, _, StringArray>(&rows, |(_, it)| Some(kind_in_words(it.label.kind).replace(' ', "_")))),
        ("name", column::<_, _, StringArray>(&rows, |(_, it)| Some(&it.label.name))),
        ("operator", column::<_, _, StringArray>(&rows, |(_, it)| it.label.operator.as_ref())),
        ("module", column::<_, _, StringArray>(&rows, |(_, it)| it.label.module.as_ref())),
        ("start_ns", column::<_, _, Int64Array>(&rows, |(_, it)| Some((results.origin + Nanos(it.start_ns.0)).0))),
        ("duration_ns", column::<_, _, Int64Array>(&rows, |(_, it)| Some((it.end_ns - it.start_ns).0))),
    ]
}
