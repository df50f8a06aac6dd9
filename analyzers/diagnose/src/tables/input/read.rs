//! Reads the selected recordings in parallel.

use std::collections::BTreeSet;

use marey_format::Trace;
use marey_format::internal::{Warning, WarningKind, Warnings};
use marey_graph::{Error, Selection};
use rayon::prelude::*;

use super::recording::Input;

pub(crate) struct Read<T> {
    /// One for each selected recording, in their order.
    pub results: Vec<T>,
    pub warnings: Warnings,
}

/// What is kept of one recording once its rows are dropped.
struct Kept<T> {
    result: T,
    steps: Vec<i64>,
    damage: Vec<Warning>,
    notes: BTreeSet<&'static str>,
}

/// Measures each selected recording, and gathers the warnings. Only as many are held at once as there are threads.
pub(crate) fn read_each<T: Send>(
    trace: &Trace,
    selection: &Selection,
    measure: impl Fn(&Input) -> T + Sync,
) -> Result<Read<T>, Error> {
    let trace = selection.narrow(trace)?;
    let processes = selection.processes(&trace)?.into_par_iter();
    let kept: Vec<Kept<T>> =
        processes.map(|process| read_one(&trace, process, selection, &measure)).collect::<Result<_, _>>()?;
    check_steps_exist(selection, kept.iter().flat_map(|kept| &kept.steps).copied())?;

    let mut read = Read { results: Vec::new(), warnings: trace.typed_warnings().clone() };
    let mut notes = BTreeSet::new();
    for kept in kept {
        read.results.push(kept.result);
        read.warnings.extend(kept.damage);
        notes.extend(kept.notes);
    }
    for note in notes {
        read.warnings.add(WarningKind::MissingDetail, note);
    }
    Ok(read)
}

/// Fails if there are steps, and none of them is selected.
pub(crate) fn check_steps_exist(selection: &Selection, steps: impl Iterator<Item = i64>) -> Result<(), Error> {
    let steps: BTreeSet<i64> = steps.collect();
    match (steps.first(), steps.last()) {
        (Some(&first), Some(&last)) if !steps.iter().any(|&step| selection.has_step(step)) => {
            Err(Error::NoSuchStep { first, last })
        }
        _ => Ok(()),
    }
}

fn read_one<T>(
    trace: &Trace,
    process: usize,
    selection: &Selection,
    measure: impl Fn(&Input) -> T,
) -> Result<Kept<T>, Error> {
    let recording = trace.read(process)?;
    let input = Input::new(&recording, selection);
    let result = measure(&input);
    let notes = input.take_notes();
    let mut steps: Vec<i64> = recording.tables.steps.step.iter().flatten().collect();
    steps.extend(input.step_number(None));
    let mut damage = recording.damage.clone();
    damage.extend(input.unseen_work.map(|unseen| unseen.warning));
    Ok(Kept { result, steps, damage, notes })
}
