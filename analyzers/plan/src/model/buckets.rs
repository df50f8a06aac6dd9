//! The all-reduces that DDP would make with another bucket size, or in a job that had one rank.

use std::collections::BTreeMap;

use marey_diagnose::Parallelism;
use marey_graph::{AddedTransfer, Edits, Hook};

use crate::measure::collectives::{Exchange, Network};
use crate::measure::layout::Role;
use crate::measure::operators::Gradient;
use crate::measure::run::Run;
use crate::{Error, Notes, refuse};

/// DDP's defaults.
const FIRST_BUCKET_BYTES: f64 = (1 << 20) as f64;
const BUCKET_BYTES: f64 = (25 << 20) as f64;
const FLOAT_BYTES: f64 = 4.0;
/// Smaller all-reduces carry losses and norms.
const SMALLEST_BYTES: f64 = 1024.0;

pub(crate) fn rebucket(run: &Run, network: &Network, edits: &mut Edits, notes: &mut Notes) -> Result<(), Error> {
    let (job, layout) = (&run.job, &run.layout);
    if layout.has(Parallelism::ShardedData) {
        refuse!("the job shards its parameters, and only DDP has a bucket size");
    }
    let ranks = network.cluster.ranks / layout.model_ranks;
    if ranks < 2 {
        return Ok(());
    }
    let mut recorded = BTreeMap::<_, Vec<(usize, &Exchange)>>::new();
    let is_bucket = |it: &Exchange| {
        &*it.op == "all_reduce" && it.role == Role::Replicas && it.size.is_none_or(|size| size >= SMALLEST_BYTES)
    };
    for (index, exchange) in run.exchanges.iter().enumerate().filter(|(_, it)| is_bucket(it)) {
        recorded.entry((exchange.part, exchange.step)).or_default().push((index, exchange));
    }
    let link = network.link(network.outermost(), notes)?;
    for step in &job.steps {
        let groups = step.members.iter().filter_map(|&(part, at)| match recorded.get(&(part, at)) {
            Some(buckets) => Some((part, buckets[0].1.parts.clone(), buckets.as_slice())),
            None => (layout.cluster.ranks == layout.model_ranks).then(|| (part, vec![part], &[][..])),
        });
        for (leader, parts, buckets) in groups {
            let members = step.members.iter().filter(|(part, _)| parts.contains(part));
            let members: Vec<_> = members.map(|&(part, at)| (part, at, last_pass(run, part, at))).collect();
            let gradients = members.iter().find(|member| member.0 == leader).map_or(&[][..], |member| member.2);
            if gradients.is_empty() || members.iter().any(|member| member.2.len() != gradients.len()) {
                if step.steady {
                    refuse!(
                        "step {} does not show each gradient and its size, which buckets are made from; record at full \
                         detail, or with record_shapes=True in torch.profiler",
                        step.number
                    );
                }
                continue;
            }
            let elements: f64 = gradients.iter().map(|gradient| gradient.elements as f64).sum();
            let sent = buckets.iter().map(|(_, bucket)| bucket.size).sum::<Option<f64>>().filter(|&bytes| bytes > 0.0);
            if sent.is_none() {
                notes.assume("DDP sums the gradients of every step, at four bytes each");
            }
            edits.dropped.extend(buckets.iter().map(|&(index, _)| index));
            let width = sent.map_or(FLOAT_BYTES, |bytes| bytes / elements);
            for (last, size) in fill(gradients, width, network.asked.bucket_bytes) {
                let join = |&(part, at, own): &(usize, usize, &[Gradient])| {
                    let (updates, ready) = (&run.workers[part].operators.updates.0, own[own.len() - 1].ready);
                    let update = updates.get(updates.partition_point(|time| time.start < ready)).map(|time| time.start);
                    let needed = update.filter(|&time| job.parts[part].step_at(time) == Some(at)).unwrap_or(ready);
                    let hooks = &mut edits.parts.entry(part).or_default().hooks;
                    hooks.extend([Hook::After(own[last].ready), Hook::Before(needed)]);
                    (part, hooks.len() - 2, hooks.len() - 1)
                };
                let price = network.price(link, "all_reduce", ranks, size, Role::Replicas);
                edits.added.push(AddedTransfer { members: members.iter().map(join).collect(), price });
            }
        }
    }
    if edits.added.is_empty() {
        refuse!("the trace shows no all-reduces of gradients to put into other buckets");
    }
    Ok(())
}

/// DDP sums only what the last pass of a step leaves.
fn last_pass<'a>(run: &'a Run, part: usize, step: usize) -> &'a [Gradient] {
    let (worker, own) = (&run.workers[part], &run.job.parts[part]);
    let gradients = &worker.operators.gradients;
    let marked = run.job.marked_time(part, step);
    let [first, end] =
        [marked.start, marked.end].map(|edge| gradients.partition_point(|it| run.job.align(part, it.ready) < edge));
    let count = if own.profile[step].has_operators { end - first } else { 0 };
    let passes = worker.load.passes as usize;
    &gradients[end - if count % passes == 0 { count / passes } else { count }..end]
}

/// Each bucket's last gradient, and its bytes. A bucket closes with the gradient that fills it.
fn fill(gradients: &[Gradient], width: f64, limit: Option<i64>) -> Vec<(usize, f64)> {
    let (mut buckets, mut size) = (Vec::new(), 0.0);
    for (index, gradient) in gradients.iter().enumerate() {
        size += gradient.elements as f64 * width;
        let usual = if buckets.is_empty() { FIRST_BUCKET_BYTES } else { BUCKET_BYTES };
        if size >= limit.map_or(usual, |limit| limit as f64) || index + 1 == gradients.len() {
            buckets.push((index, std::mem::take(&mut size)));
        }
    }
    buckets
}
