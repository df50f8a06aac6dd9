//! The passes that are independent across recordings, on this machine's threads or as an engine's tasks.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use marey_format::Trace;
use marey_format::internal::{Engine, TaskKind, Ticket, Warning};
use rayon::prelude::*;
use rustc_hash::FxHashSet;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::costs::Edits;
use crate::job::Error;
use crate::part::{Detail, Part};
use crate::skeleton::Skeleton;

pub(crate) const KEPT_ROWS: usize = 6_000_000;
/// In a job of more times the budget than this, the graphs that fit are rarely the ones needed, and its skeletons need the room.
const MOST_BUDGETS: usize = 8;
/// Enough to outweigh the cost of a task, and few enough to spread a job over a cluster.
const RECORDINGS_PER_TASK: usize = 32;
const FEWEST_TASKS: usize = 16;

/// A part, unless its recording has no step, and the damage met on the way.
pub(crate) type Made = (Option<Part>, Vec<Warning>);

#[derive(Serialize, Deserialize)]
enum Order {
    Make { process: usize },
    Reduce { index: usize, node_count: usize, edits: Box<Edits> },
}

/// Ends an analysis whose graph cannot be had again, however deep in a replay that shows. No result is better than
/// one without the edit.
pub(crate) fn give_up(error: Error) -> ! {
    resume_unwind(Box::new(error))
}

/// Every analysis of a folder runs inside this, which turns giving up into an error.
pub fn guarded<T>(analysis: impl FnOnce() -> T) -> Result<T, Error> {
    catch_unwind(AssertUnwindSafe(analysis)).map_err(|why| *why.downcast().unwrap_or_else(|other| resume_unwind(other)))
}

pub(crate) fn make_parts(trace: &Arc<Trace>, processes: &[usize], kept_rows: usize) -> Result<Vec<Made>, Error> {
    if let Some(engine) = trace.engine()
        && let Some(orders) =
            processes.iter().map(|&process| Some((trace.ticket(process)?, Order::Make { process }))).collect()
    {
        let mut texts = FxHashSet::default();
        let adopt = |(mut part, damage): Made| {
            part.iter_mut().for_each(|part| {
                part.drop_detail(trace);
                share_texts(part, &mut texts);
            });
            (part, damage)
        };
        return run_on(engine, orders, adopt);
    }
    let rows = AtomicUsize::new(0);
    let make = |&process: &usize| {
        // The files of a running process would not read the same a second time.
        let is_fixed = !trace.processes()[process].is_recording();
        let recording = trace.read_times(process)?;
        let own = recording.tables.row_count();
        let (mut part, damage) = Part::of(process, recording);
        let is_hopeless = own.saturating_mul(processes.len()) / MOST_BUDGETS > kept_rows;
        if is_fixed && (is_hopeless || rows.fetch_add(own, Relaxed) >= kept_rows) {
            part.iter_mut().for_each(|part| part.drop_detail(trace));
        }
        Ok((part, damage))
    };
    processes.par_iter().map(make).collect()
}

/// For each part, its skeleton if the edits change that.
pub(crate) fn reduce_edited(trace: &Trace, parts: &[Part], edits: &Edits) -> Vec<Option<Skeleton>> {
    let order = |index: usize| {
        let (source, node_count) =
            parts[index].absent_detail().filter(|_| trace.engine().is_some() && edits.changes(index))?;
        Some((
            index,
            (
                source.ticket(parts[index].process)?,
                Order::Reduce { index, node_count, edits: edits.of_part(index).into() },
            ),
        ))
    };
    let (sent, orders): (Vec<_>, Vec<_>) = (0..parts.len()).filter_map(order).unzip();
    let reduce = |(index, part): (usize, &Part)| {
        let is_left = edits.changes(index) && sent.binary_search(&index).is_err();
        is_left.then(|| part.with_detail(|detail| detail.reduce(edits, index, false)))
    };
    let mut skeletons: Vec<_> = parts.par_iter().enumerate().map(reduce).collect();
    if let Some(engine) = trace.engine().filter(|_| !sent.is_empty()) {
        let received = run_on(engine, orders, Some).unwrap_or_else(|error| give_up(error));
        sent.into_iter().zip(received).for_each(|(index, skeleton)| skeletons[index] = skeleton);
    }
    skeletons
}

fn run_on<T: DeserializeOwned, U>(
    engine: &dyn Engine,
    orders: Vec<(Ticket, Order)>,
    mut take: impl FnMut(T) -> U,
) -> Result<Vec<U>, Error> {
    let tasks = orders.chunks(orders.len().div_ceil(FEWEST_TASKS).clamp(1, RECORDINGS_PER_TASK)).map(encode);
    let (tasks, mut results) = (tasks.collect::<Result<_, _>>()?, Vec::with_capacity(orders.len()));
    drop(orders);
    for outcome in engine.run(TaskKind::Reduction, tasks).map_err(Error::Engine)? {
        for bytes in decode::<Vec<Vec<u8>>>(&outcome)? {
            results.push(take(decode(&bytes)?));
        }
    }
    Ok(results)
}

/// A worker's side.
pub fn run_task(task: &[u8]) -> Result<Vec<u8>, Error> {
    let carry_out = |(ticket, order): (Ticket, Order)| match order {
        Order::Make { process } => encode(&Part::of(process, ticket.read_times()?)),
        Order::Reduce { index, node_count, edits } => {
            encode(&Detail::again(ticket.read_times()?, node_count)?.reduce(&edits, index, false))
        }
    };
    encode(&decode::<Vec<_>>(task)?.into_iter().map(carry_out).collect::<Result<Vec<_>, _>>()?)
}

fn encode<T: Serialize + ?Sized>(value: &T) -> Result<Vec<u8>, Error> {
    postcard::to_stdvec(value)
        .map_err(|_| Error::Engine("a task cannot be sent; the trace's path must be UTF-8".to_owned()))
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Error> {
    postcard::from_bytes(bytes)
        .map_err(|error| Error::Engine(format!("a task cannot be read ({error}); all nodes need the same marey")))
}

/// Each name arrives as a copy of its own.
fn share_texts(part: &mut Part, known: &mut FxHashSet<Arc<str>>) {
    let in_calls =
        part.calls.iter_mut().flat_map(|call| [Some(&mut call.op), call.group.as_mut(), call.kernel.as_mut()]);
    let in_steps = part.profile.iter_mut().flat_map(|step| step.operators.iter_mut().chain(&mut step.kernels));
    for text in in_calls.flatten().chain(in_steps.map(|(name, _)| name)) {
        match known.get(text) {
            Some(shared) => *text = shared.clone(),
            None => _ = known.insert(text.clone()),
        }
    }
}
