//! The all-reduces that DDP would make with another bucket size, or in a job that had one rank.

use std::collections::BTreeMap;

use marey_graph::{
    AddedMember, AddedTransfer, CollectiveIndex, Edits, Hook, JobStep, JobTime, Parallelism, StepMember, query,
};

use super::link::Link;
use super::network::Network;
use crate::base::{Bytes, Error, Notes, refuse};
use crate::measure::{Collective, Gradient, Role, Run};

/// DDP's defaults.
pub(crate) const FIRST_BUCKET: Bytes = Bytes((1 << 20) as f64);
pub(crate) const LATER_BUCKETS: Bytes = Bytes((25 << 20) as f64);
const FLOAT: Bytes = Bytes(4.0);
/// Smaller all-reduces carry losses and norms.
const SMALLEST_BUCKET: Bytes = Bytes(1024.0);

/// Drops the recorded all-reduces of gradients, and adds those that the asked job would make.
///
/// Returns the factor on the bytes that are sent while the backward pass still runs. On a CPU, Gloo's threads take time
/// from that pass in proportion.
pub(crate) fn rebucket(run: &Run, network: &Network, edits: &mut Edits, notes: &mut Notes) -> Result<f64, Error> {
    if run.layout.has(Parallelism::ShardedData) {
        refuse!("the job shards its parameters, and only DDP has a bucket size");
    }
    let copies = network.cluster.ranks / run.layout.model_ranks;
    if copies < 2 {
        return Ok(1.0);
    }
    let mut by_leader = BTreeMap::<StepMember, Vec<CollectiveIndex>>::new();
    for (index, collective) in run.collectives.iter_enumerated().filter(|(_, collective)| is_bucket(collective)) {
        by_leader.entry(collective.leader).or_default().push(index);
    }
    let link = network.link(network.cluster.reach(), notes)?;
    let mut reducer = Reducer { run, network, copies, link, recorded_early: Bytes::ZERO, new_early: Bytes::ZERO };
    for step in run.job.steps() {
        for &leader in &step.members {
            match by_leader.get(&leader) {
                Some(recorded) => reducer.replace(step, leader, recorded, edits, notes)?,
                None if run.layout.has_one_copy() => reducer.replace(step, leader, &[], edits, notes)?,
                None => {}
            }
        }
    }
    if edits.added.is_empty() {
        refuse!("the trace shows no all-reduces of gradients to put into other buckets");
    }
    Ok(if reducer.recorded_early > Bytes::ZERO { reducer.new_early / reducer.recorded_early } else { 1.0 })
}

fn is_bucket(collective: &Collective) -> bool {
    let is_large = collective.size.is_none_or(|size| size >= SMALLEST_BUCKET);
    collective.is_all_reduce() && collective.role == Role::Replicas && is_large
}

struct Reducer<'a> {
    run: &'a Run<'a>,
    network: &'a Network<'a>,
    copies: i64,
    link: Link,
    /// The bytes of all buckets but each step's last.
    recorded_early: Bytes,
    new_early: Bytes,
}

struct Bucket {
    /// The position of the gradient that closes it.
    last_gradient: usize,
    size: Bytes,
}

impl Reducer<'_> {
    /// Replaces the buckets of one group of ranks in one step. With none recorded, the leader is a group of its own.
    fn replace(
        &mut self,
        step: &JobStep,
        leader: StepMember,
        recorded: &[CollectiveIndex],
        edits: &mut Edits,
        notes: &mut Notes,
    ) -> Result<(), Error> {
        let collectives = &self.run.collectives;
        let processes =
            recorded.first().map_or(std::slice::from_ref(&leader.process), |&first| &collectives[first].processes);
        let members = || step.members.iter().copied().filter(|member| processes.contains(&member.process));

        let gradients = self.summed_gradients(leader);
        if gradients.is_empty() || members().any(|member| self.summed_gradients(member).len() != gradients.len()) {
            if step.steady {
                refuse!(
                    "step {} does not show each gradient and its size, which buckets are made from; record at full detail, \
                     or with record_shapes=True in torch.profiler",
                    step.number
                );
            }
            return Ok(());
        }

        let sent: Option<Bytes> = recorded.iter().map(|&index| collectives[index].size).sum();
        let element_size = match sent {
            Some(sent) if sent > Bytes::ZERO => sent / gradients.iter().map(|it| it.elements as f64).sum::<f64>(),
            _ => {
                notes.assume("DDP sums the gradients of every step, at four bytes each");
                FLOAT
            }
        };
        edits.dropped.extend(recorded);
        let buckets = fill(gradients, element_size, self.network.asked.bucket_bytes.map(Bytes::from));
        self.new_early += buckets.iter().rev().skip(1).map(|bucket| bucket.size).sum();
        self.recorded_early += recorded.iter().rev().skip(1).filter_map(|&index| collectives[index].size).sum();
        for bucket in buckets {
            let members = members().map(|member| self.hook(member, &bucket, edits)).collect();
            let price = self.network.price(self.link, "all_reduce", self.copies, bucket.size, Role::Replicas);
            edits.added.push(AddedTransfer { members, price });
        }
        Ok(())
    }

    /// DDP sums only what the last pass of a step leaves.
    fn summed_gradients(&self, member: StepMember) -> &[Gradient] {
        let job = &self.run.job;
        if !job.profile(member).has_operators {
            return &[];
        }
        let worker = &self.run.workers[member.process];
        let all = &worker.operators.gradients;
        let ready_before =
            |edge: JobTime| all.partition_point(|gradient| job.align(member.process, gradient.ready) < edge);
        let step_time = query::marked_time(job, member);
        let in_step = &all[ready_before(step_time.start)..ready_before(step_time.end)];

        let passes = worker.load.passes as usize;
        let in_last_pass = if in_step.len().is_multiple_of(passes) { in_step.len() / passes } else { in_step.len() };
        &in_step[in_step.len() - in_last_pass..]
    }

    /// A bucket follows its last gradient, and precedes the optimizer. With no optimizer, the end of the pass waits for
    /// it.
    fn hook(&self, member: StepMember, bucket: &Bucket, edits: &mut Edits) -> AddedMember {
        let gradients = self.summed_gradients(member);
        let pass_end = gradients[gradients.len() - 1].ready;
        let updates = self.run.workers[member.process].operators.updates.as_slice();
        let next_update = updates.get(updates.partition_point(|update| update.start < pass_end));
        let is_in_step = |&start: &_| self.run.job.process(member.process).step_at(start) == Some(member.step);
        let needed_at = next_update.map(|update| update.start).filter(is_in_step).unwrap_or(pass_end);

        let hooks = &mut edits.process(member.process).hooks;
        AddedMember {
            process: member.process,
            follows: hooks.push_and_get_key(Hook::After(gradients[bucket.last_gradient].ready)),
            precedes: hooks.push_and_get_key(Hook::Before(needed_at)),
        }
    }
}

/// A bucket closes with the gradient that fills it.
fn fill(gradients: &[Gradient], element_size: Bytes, limit: Option<Bytes>) -> Vec<Bucket> {
    let mut buckets = Vec::new();
    let mut size = Bytes::ZERO;
    for (position, gradient) in gradients.iter().enumerate() {
        size += element_size * gradient.elements as f64;
        let default_limit = if buckets.is_empty() { FIRST_BUCKET } else { LATER_BUCKETS };
        if size >= limit.unwrap_or(default_limit) || position + 1 == gradients.len() {
            buckets.push(Bucket { last_gradient: position, size: std::mem::take(&mut size) });
        }
    }
    buckets
}
