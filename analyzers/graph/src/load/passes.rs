//! The passes that are independent across processes, on this machine's threads or on the trace's engine.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use marey_format::Trace;
use marey_format::internal::{Engine, Recording};
use rayon::prelude::*;
use rustc_hash::FxHashSet;

use super::process::{JobProcess, Loaded, Processes};
use super::remote::{Order, Request, run_orders};
use crate::base::{Cores, Error, ProcessIndex};
use crate::edit::Edits;
use crate::rank::graph::{Keep, Skeleton};

/// A job of more than this many times the budget keeps no detail. What would fit is rarely what is needed, and its
/// skeletons need the room.
const MOST_BUDGETS: usize = 8;

/// Reads the processes at these positions in the trace, and keeps the detail of about `kept_rows` rows.
pub(crate) fn load_processes(trace: Trace, chosen: &[usize], kept_rows: usize) -> Result<Vec<Loaded>, Error> {
    let trace = Arc::new(trace);
    let order = |&index_in_trace: &usize| {
        Some(Order { ticket: trace.ticket(index_in_trace)?, request: Request::Load { index_in_trace } })
    };
    if let Some(engine) = trace.engine()
        && let Some(orders) = chosen.iter().map(order).collect()
    {
        return load_on_engine(&trace, engine, orders);
    }
    let rows_so_far = AtomicUsize::new(0);
    let load = |&index_in_trace: &usize| {
        // The files of a running process would not read the same a second time.
        let can_be_read_again = !trace.processes()[index_in_trace].is_recording();
        let recording = trace.read_times(index_in_trace)?;
        let rows = recording.tables.row_count();
        let mut loaded = Loaded::new(index_in_trace, &recording, Cores::for_processes(chosen.len()));
        let is_far_over_budget = rows.saturating_mul(chosen.len()) / MOST_BUDGETS > kept_rows;
        if can_be_read_again
            && (is_far_over_budget || rows_so_far.fetch_add(rows, Relaxed) >= kept_rows)
            && let Some(process) = &mut loaded.process
        {
            process.drop_detail(&trace);
        }
        Ok(loaded)
    };
    chosen.par_iter().map(load).collect()
}

fn load_on_engine(trace: &Arc<Trace>, engine: &dyn Engine, orders: Vec<Order>) -> Result<Vec<Loaded>, Error> {
    let mut known_texts = FxHashSet::default();
    let mut processes = Vec::with_capacity(orders.len());
    run_orders(engine, orders, |mut loaded: Loaded| {
        if let Some(process) = &mut loaded.process {
            process.drop_detail(trace);
            share_texts(process, &mut known_texts);
        }
        processes.push(loaded);
    })?;
    Ok(processes)
}

/// Each name arrives from an engine as a copy of its own. This makes equal names share their memory again.
fn share_texts(process: &mut JobProcess, known: &mut FxHashSet<Arc<str>>) {
    let mut share = |text: &mut Arc<str>| {
        if let Some(shared) = known.get(text) {
            *text = shared.clone();
        } else {
            known.insert(text.clone());
        }
    };
    for call in &mut process.calls {
        for text in [Some(&mut call.op), call.group.as_mut(), call.kernel_name.as_mut()].into_iter().flatten() {
            share(text);
        }
    }
    for step in &mut process.profile {
        for (name, _) in step.operators.iter_mut().chain(&mut step.kernels) {
            share(name);
        }
    }
}

/// Reads these processes with all their columns, and keeps all their detail. Gives each with what `extract` finds in
/// it.
pub(crate) fn load_with_extracts<T: Send>(
    trace: &Trace,
    chosen: &[usize],
    extract: impl Sync + Fn(&Recording) -> T,
) -> Result<Vec<(Loaded, T)>, Error> {
    let load = |&index_in_trace: &usize| {
        let recording = trace.read(index_in_trace)?;
        let extracted = extract(&recording);
        Ok((Loaded::new(index_in_trace, &recording, Cores::for_processes(chosen.len())), extracted))
    };
    chosen.par_iter().map(load).collect()
}

/// For each set of edits, the skeletons of the processes that it changes. A process whose detail is not in memory goes
/// to the engine if there is one, and is else read once for all the sets.
pub(crate) fn reduce_edited(
    processes: &Processes,
    sets: &[&Edits],
    engine: Option<&dyn Engine>,
) -> Result<Vec<BTreeMap<ProcessIndex, Skeleton>>, Error> {
    let sets_changing = |index: ProcessIndex| (0..sets.len()).filter(move |&set| sets[set].changes(index));
    let mut local = Vec::new();
    let mut sent = Vec::new();
    let mut orders = Vec::new();
    for (index, process) in processes.iter_enumerated() {
        for set in sets_changing(index) {
            let Some(ticket) = engine.and_then(|_| process.ticket_for_detail()) else {
                local.push(index);
                break;
            };
            let edits = Box::new(sets[set].for_process(index));
            let request = Request::Reduce { process: index, node_count: process.node_count, edits };
            orders.push(Order { ticket, request });
            sent.push((set, index));
        }
    }
    let cores = Cores::for_processes(local.len());
    let reduce = |index: ProcessIndex| {
        let detail = processes[index].load_detail_briefly()?;
        let under = |set: usize| ((set, index), detail.reduce(sets[set], index, Keep::NeededNodes));
        Ok(match cores {
            Cores::OneEach => sets_changing(index).map(under).collect(),
            Cores::Spare => sets_changing(index).collect::<Vec<_>>().into_par_iter().map(under).collect(),
        })
    };
    let reduced_here = local.into_par_iter().map(reduce).collect::<Result<Vec<Vec<_>>, Error>>()?;
    let mut received = Vec::new();
    if let Some(engine) = engine.filter(|_| !orders.is_empty()) {
        run_orders(engine, orders, |skeleton| received.push(skeleton))?;
    }
    let mut skeletons: Vec<_> = sets.iter().map(|_| BTreeMap::new()).collect();
    for ((set, index), skeleton) in reduced_here.into_iter().flatten().chain(sent.into_iter().zip(received)) {
        skeletons[set].insert(index, skeleton);
    }
    Ok(skeletons)
}
