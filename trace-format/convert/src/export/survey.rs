//! The first pass: the ranks, the earliest time, the damage, and both ends of each flow between ranks.

use std::collections::BTreeMap;

use marey_format::internal::{Process, Table, Warning};
use rustc_hash::FxHashMap;

use super::canvas::{Extent, FlowEnd};
use super::flows;
use super::job::Job;
use super::load::Loaded;
use super::overlay::CollectiveId;
use crate::base::error::Error;
use crate::round_trip::manifest::Manifest;

pub(super) struct Survey {
    pub ranks: BTreeMap<i32, Share>,
    pub manifest: Manifest,
    /// Each process's place in the manifest.
    pub places: FxHashMap<usize, usize>,
    /// The first moment of all, on the file's clock.
    pub earliest: i64,
    pub extra_flows: FxHashMap<CollectiveId, Vec<FlowEnd>>,
    pub warnings: Vec<String>,
}

/// One rank's part of the export.
#[derive(Default)]
pub(super) struct Share {
    pub processes: Vec<usize>,
    pub rows: u64,
}

impl Survey {
    pub(super) fn take(job: &Job) -> Result<Self, Error> {
        let mut ranks = BTreeMap::<i32, Share>::new();
        let mut manifest = Manifest::new();
        let mut places = FxHashMap::default();
        let mut warnings = Vec::new();
        let mut starts = Vec::new();
        let mut step_numbers = Vec::new();
        let mut has_steps = false;
        let ends = job.overlay.flows.iter().flat_map(|flow| [flow.from, flow.to]);
        let mut extents: FxHashMap<_, Option<Extent>> = ends.map(|id| (id, None)).collect();

        for process in chosen(job)? {
            let loaded = Loaded::read(job, process)?;
            let share = ranks.entry(loaded.process.rank).or_default();
            share.processes.push(process);
            share.rows += loaded.tables.row_count() as u64;
            has_steps |= !loaded.tables.steps.is_empty();
            step_numbers.extend(loaded.step_numbers.into_iter().flat_map(<[i64; 2]>::from));
            starts.extend(loaded.bounds.map(|(first, _)| loaded.clock.apply(first)));
            for row in loaded.tables.collectives.rows() {
                let id = row.launch_id.map(|launch_id| CollectiveId { process, launch_id });
                if let Some(extent) = id.and_then(|id| extents.get_mut(&id)) {
                    *extent = loaded.extent_of_collective(&row);
                }
            }
            warnings.extend(loaded.damage.iter().map(Warning::to_string));
            places.insert(process, manifest.add(described(loaded, job)));
        }
        if job.excerpt.steps.is_some() && !has_steps {
            let reason = match step_numbers.iter().min().zip(step_numbers.iter().max()) {
                Some((first, last)) => format!("none of those steps was recorded; the steps are {first} to {last}"),
                None => "the trace marks no steps, so none can be chosen; export all of it".to_owned(),
            };
            return Err(Error::not_exported(job.path, reason));
        }

        let extra_flows = link_collectives(job, &extents);
        let tracks = job.overlay.tracks.iter().filter(|track| ranks.contains_key(&track.rank));
        let slices = tracks.flat_map(|track| &track.slices).filter(|slice| job.excerpt.has_step(slice.step));
        let earliest = slices.map(|slice| slice.start_ns).chain(starts).min().unwrap_or(0);
        Ok(Self { ranks, manifest, places, earliest, extra_flows, warnings })
    }
}

/// The ends of the overlay's flows, by collective. A flow is drawn only if both its collectives are.
fn link_collectives(
    job: &Job,
    extents: &FxHashMap<CollectiveId, Option<Extent>>,
) -> FxHashMap<CollectiveId, Vec<FlowEnd>> {
    let mut extra_flows = FxHashMap::<_, Vec<_>>::default();
    for (flow, id) in job.overlay.flows.iter().zip(1..).filter(|(flow, _)| flow.from != flow.to) {
        if let (Some(from), Some(to)) = (extents[&flow.from], extents[&flow.to]) {
            for (collective, end) in [flow.from, flow.to].into_iter().zip(flows::link(id, "collective", from, to)) {
                extra_flows.entry(collective).or_default().push(end);
            }
        }
    }
    extra_flows
}

/// The indices of the processes to export.
fn chosen(job: &Job) -> Result<Vec<usize>, Error> {
    let ranks = job.trace.ranks();
    let asked = job.excerpt.ranks.as_ref();
    if let Some(rank) = asked.into_iter().flatten().find(|rank| ranks.binary_search(rank).is_err()) {
        let [lowest, highest] = [ranks.first(), ranks.last()].map(|rank| rank.copied().unwrap_or(0));
        let reason = format!("rank {rank} was not recorded; the trace's ranks run from {lowest} to {highest}");
        return Err(Error::not_exported(job.path, reason));
    }
    let processes = job.trace.processes().iter().enumerate();
    let is_asked = |process: &Process| asked.is_none_or(|asked| asked.contains(&process.rank));
    let chosen: Vec<_> = processes.filter(|(_, process)| is_asked(process)).map(|(index, _)| index).collect();
    if chosen.is_empty() { Err(Error::not_exported(job.path, "no rank was chosen")) } else { Ok(chosen) }
}

/// The process, with what a reader of the file could not find out for itself.
fn described(Loaded { index, mut process, damage, .. }: Loaded, job: &Job) -> Process {
    process.note_damage(&damage);
    if !process.closed {
        process.warnings.push(marey_format::stored::REPAIRED.to_owned());
    }
    // Its rows are all in the file, which must not name a folder of the recording machine.
    process.spool = None;
    // Its times are no longer its host's.
    if job.overlay.clocks.contains_key(&index) {
        process.clock_origin_ns = None;
    }
    process
}
