//! The entry point: reads the model, searches, and says why each layout but the best loses.

use marey_format::Trace;
use marey_gpus::check_gpus;
use marey_graph::{Selection, ratio};
use marey_text::{bytes, percent, time};
use rayon::prelude::*;

use super::candidate::Sharding;
use super::machines::Machines;
use super::options::Options;
use super::request::LayoutsRequest;
use super::result::{Layout, Layouts, MemoryParts};
use super::search::{Finalist, Search};
use super::settings::Settings;
use super::workload::{Workload, read_workload};
use crate::base::{Bytes, Error, Notes, Time, check_length, refuse};
use crate::measure::Run;

/// With more of the best step spent waiting for launches, the user is told that the recorder may be the cause.
const NOTABLE_LAUNCHING: f64 = 0.05;
/// Layouts that seemed to fill more of a device than this have run out of memory.
const SAFE_SHARE: f64 = 0.85;

pub fn layouts(trace: &Trace, selection: &Selection, request: &LayoutsRequest) -> Result<Layouts, Error> {
    request.check()?;
    check_gpus(&request.gpus)?;
    let mut notes = Notes::with_warnings(&request.warnings);
    let run = Run::read(trace, selection, request.recorded_batch_size)?;
    run.note_warnings_about_own_times(&mut notes);
    let workload = read_workload(&run, request, &mut notes)?;
    let machines = Machines::new(&run, &workload, request, &mut notes)?;

    let (candidates, ruled_out) = Options { workload: &workload, machines: &machines, only: &request.only }.list();
    let search = Search::new(&workload, &machines);
    let finalists: Vec<_> = candidates.par_iter().filter_map(|of_degrees| search.best_of(of_degrees)).collect();
    let mut layouts: Vec<_> = finalists.iter().map(|finalist| describe(finalist, &workload, &machines)).collect();
    layouts.sort_by_key(|layout| (!layout.fits, layout.predicted_step_ns));

    let Some(best) = layouts.first().cloned() else {
        refuse!("the model cannot be laid out so on {} ranks: {}", request.world_size, ruled_out.join("; "));
    };
    if !best.fits {
        let smallest = layouts.iter().min_by_key(|layout| layout.peak_memory_bytes).unwrap_or(&best);
        refuse!(
            "no layout fits. The smallest, {}, {}. Use more ranks, or GPUs with more memory",
            smallest.name,
            why_it_does_not_fit(smallest, machines.capacity)
        );
    }
    for layout in &layouts {
        check_length("a step", layout.high_step_ns)?;
    }
    for layout in &mut layouts[1..] {
        let reason =
            if layout.fits { why_it_is_slower(layout, &best) } else { why_it_does_not_fit(layout, machines.capacity) };
        layout.reason = Some(reason);
    }
    if ratio(best.breakdown.launching_ns, best.predicted_step_ns) > NOTABLE_LAUNCHING {
        notes.warn(
            "the host bounds the best layout's passes. Its time is as recorded, the recorder's own cost included",
        );
    }
    if request.memory_bytes.is_none() && Bytes::from(best.peak_memory_bytes) > machines.capacity * SAFE_SHARE {
        notes.warn(format!(
            "the best layout's memory is near the limit, and is an estimate; for one with room to spare, give --memory {:.0}MB",
            (machines.capacity * SAFE_SHARE).0 / 1e6
        ));
    }
    if !workload.is_on_gpus {
        notes.assume("each rank has as many cores to itself as the recorded one had");
    }

    Ok(Layouts {
        layouts,
        ruled_out,
        world_size: machines.cluster.ranks,
        nodes: machines.cluster.nodes,
        global_batch: workload.global_batch,
        blocks: workload.block_count,
        parameters: workload.all_weights().held(workload.recorded_cut.split).trained_elements as i64,
        gpu: workload.gpu.map(|gpu| gpu.name),
        capacity_bytes: (machines.capacity < Bytes::UNLIMITED).then(|| machines.capacity.whole()),
        assumptions: notes.assumptions,
        warnings: notes.warnings,
    })
}

fn describe(finalist: &Finalist, workload: &Workload, machines: &Machines) -> Layout {
    let Finalist { candidate, step, memory, .. } = finalist;
    let degrees = &candidate.degrees;
    let flops_per_ns = workload.model_flops() / Time::at_least_one(step.length).0 / machines.cluster.ranks as f64;
    let peak = workload.gpu.as_ref().map(|gpu| gpu.peak_flops_per_ns(workload.precision));
    Layout {
        name: degrees.in_words(),
        candidate: *candidate,
        sharded: degrees.sharding != Sharding::None,
        schedule: (degrees.pipeline > 1).then(|| candidate.schedule().in_words()),
        predicted_step_ns: step.length,
        low_step_ns: finalist.low_step,
        high_step_ns: finalist.high_step,
        breakdown: step.breakdown,
        mfu: peak.filter(|_| flops_per_ns > 0.0).map(|peak| flops_per_ns / peak),
        peak_memory_bytes: memory.total().whole(),
        memory: MemoryParts {
            parameters_bytes: memory.parameters.whole(),
            gradients_bytes: memory.gradients.whole(),
            optimizer_state_bytes: memory.optimizer_state.whole(),
            activations_bytes: memory.activations.whole(),
        },
        fits: finalist.fits,
        reason: None,
        settings: Settings::new(candidate, workload),
    }
}

fn why_it_does_not_fit(layout: &Layout, capacity: Bytes) -> String {
    let (name, size) = layout.memory.parts().into_iter().max_by_key(|&(_, size)| size).unwrap_or_default();
    let excess = layout.peak_memory_bytes - capacity.whole();
    format!(
        "needs {}, which is {} too much; {} of it is {name}",
        bytes(layout.peak_memory_bytes),
        bytes(excess),
        bytes(size)
    )
}

fn why_it_is_slower(layout: &Layout, best: &Layout) -> String {
    let slower = ratio(layout.predicted_step_ns, best.predicted_step_ns) - 1.0;
    if slower < 0.01 {
        return "within 1% of the best".to_owned();
    }
    let pairs = layout.breakdown.parts().into_iter().zip(best.breakdown.parts());
    let excesses = pairs.map(|((name, own), (_, of_best))| (name, own - of_best));
    let (name, excess) = excesses.max_by_key(|&(_, excess)| excess).unwrap_or_default();
    format!("{} slower, with {} more in {name}", percent(slower), time(excess))
}
