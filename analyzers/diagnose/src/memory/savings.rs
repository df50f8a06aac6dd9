//! What would lower the peak. Each remedy is an edit of the blocks' sizes and lifetimes, after which the peak is found
//! anew, since it may move to another part of the step.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use marey_format::internal::{Nanos, Process, Table, words};
use marey_graph::{SpanIndex, length, median, share};
use marey_text::{bytes, count, time};
use rustc_hash::{FxHashMap, FxHashSet};

use super::origins::{Origin, Purpose, module_in_words};
use super::peak::Judged;
use super::result::{Category, Phase, Saving};
use super::timeline::Block;

/// Of the peak.
const LEAST_SAVING: f64 = 0.05;
const LEAST_UNUSED: f64 = 0.15;
/// A loss in pieces holds the logits of one of so many at a time.
const LOSS_PIECES: i64 = 8;
/// A larger batch is proposed only if it is so many times the present one.
const LEAST_BATCH_FACTOR: f64 = 1.25;
const MOST_BATCH_FACTOR: f64 = 16.0;

/// What a rank has to work with.
pub(super) struct Room {
    /// The most that its tensors can take.
    pub for_tensors: Option<i64>,
    /// Reserved beyond the peak.
    pub unused: Option<i64>,
    /// The step ended early, so its whole need is not known.
    pub has_run_out: bool,
}

/// The largest first, and then the largest batch that fits.
pub(super) fn find_savings(judged: &Judged, process: &Process, room: &Room) -> Vec<Saving> {
    let planner = Planner::new(judged, process);
    let proposed = [
        planner.checkpointing(),
        planner.sharded_optimizer(),
        planner.fused_optimizer(),
        planner.fused_loss(),
        planner.half_batch(),
        planner.expandable_segments(room),
    ];
    let mut savings: Vec<_> = proposed.into_iter().flatten().collect();
    savings.retain(|saving| saving.saved_bytes as f64 >= planner.peak as f64 * LEAST_SAVING);
    savings.sort_by_key(|saving| Reverse(saving.saved_bytes));
    savings.extend(planner.largest_batch(room));
    savings
}

struct Planner<'a> {
    judged: &'a Judged<'a>,
    process: &'a Process,
    peak: i64,
    /// Of each block, whether its size follows the batch's.
    is_per_sample: Vec<bool>,
}

/// One call of a repeated module, with the positions of the blocks that it made and that outlive it.
struct Call {
    span: SpanIndex,
    /// The first moment after it.
    end: usize,
    kept: Vec<usize>,
}

impl<'a> Planner<'a> {
    fn new(judged: &'a Judged<'a>, process: &'a Process) -> Self {
        let all = || judged.traced.blocks().zip(&judged.categories);
        let of_parameters = all().filter(|&(_, &category)| category == Category::Parameters);
        let parameter_sizes: FxHashSet<_> = of_parameters.map(|((block, _), _)| block.bytes).collect();
        let is_per_sample = |((block, origin), &category): ((&Block, &Origin), &Category)| {
            // Autocast keeps a copy of each weight in half the bits.
            let is_cast = || origin.span.is_some_and(|span| judged.traced.spans.is_in_cast(span));
            let is_weight = parameter_sizes.contains(&(block.bytes * 2)) && is_cast();
            matches!(category, Category::Activations | Category::Temporaries)
                && origin.phase != Phase::Optimizer
                && !is_weight
        };
        Self {
            judged,
            process,
            peak: judged.traced.timeline.peak().1,
            is_per_sample: all().map(is_per_sample).collect(),
        }
    }

    fn blocks(&self) -> &'a [Block] {
        &self.judged.traced.timeline.blocks
    }

    fn peak_with(&self, blocks: impl Iterator<Item = (Range<usize>, i64)>) -> i64 {
        self.judged.traced.timeline.peak_with(blocks).1
    }

    /// `factor` takes the position of a block.
    fn peak_if_scaled(&self, factor: impl Fn(usize) -> f64) -> i64 {
        let scaled =
            |(position, block): (usize, &Block)| (block.life.clone(), (block.bytes as f64 * factor(position)) as i64);
        self.peak_with(self.blocks().iter().enumerate().map(scaled))
    }

    fn peak_with_batch(&self, factor: f64) -> i64 {
        self.peak_if_scaled(|block| if self.is_per_sample[block] { factor } else { 1.0 })
    }

    fn saving(&self, kind: &'static str, peak: i64, text: String, example: &'static str) -> Saving {
        Saving { kind, saved_bytes: self.peak - peak, cost_ns: None, text, example }
    }

    fn checkpointing(&self) -> Option<Saving> {
        let priced =
            self.repeated_modules().into_iter().map(|(name, calls)| (self.peak_if_checkpointed(&calls), name, calls));
        let (peak, name, calls) = priced.min_by_key(|&(peak, ..)| peak)?;
        let spans = self.judged.traced.spans;
        let mut by_step = BTreeMap::<_, Nanos>::new();
        for call in calls.iter().map(|call| &spans.tree[call.span]) {
            let running = if call.kernel_count > 0 { call.device_time } else { length(&call.time) };
            *by_step.entry(spans.tables.spans.step.get(call.row)).or_default() += running;
        }
        let cost = median(by_step.into_values())?;
        let text =
            format!("checkpoint {name}, whose forward pass then runs twice and adds about {} to a step", time(cost));
        let example = "x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)";
        Some(Saving { cost_ns: Some(cost), ..self.saving("checkpoint", peak, text, example) })
    }

    /// The calls of the outermost modules that are numbered, as a model's layers are, by their path without the number.
    fn repeated_modules(&self) -> BTreeMap<String, Vec<Call>> {
        let traced = &self.judged.traced;
        let is_numbered = |&span: &SpanIndex| {
            let last_name = traced.spans.module(span).and_then(|path| path.rsplit('.').next());
            traced.spans.kind(span) == words::MODULE && last_name.is_some_and(|name| name.parse::<u32>().is_ok())
        };
        let mut calls = BTreeMap::<SpanIndex, Call>::new();
        for (position, (block, origin)) in traced.blocks().enumerate() {
            let around = origin.span.filter(|_| origin.phase == Phase::Forward && self.is_per_sample[position]);
            let Some(span) = around.and_then(|span| traced.spans.tree.outwards(span).filter(is_numbered).last()) else {
                continue;
            };
            let end = traced.timeline.moment_at(traced.spans.tree[span].time.end) + 1;
            let call = calls.entry(span).or_insert(Call { span, end, kept: Vec::new() });
            call.kept.extend((block.life.end > end).then_some(position));
        }
        let mut by_path = BTreeMap::<String, Vec<Call>>::new();
        for call in calls.into_values() {
            by_path.entry(module_in_words(traced.spans.module(call.span).unwrap_or_default())).or_default().push(call);
        }
        by_path
    }

    /// A call keeps only its output, which is the last block that it makes. The others go at its end, and come back
    /// when the backward pass first needs one. Its input, the output of the call before, stays until then too.
    fn peak_if_checkpointed(&self, calls: &[Call]) -> i64 {
        let blocks = self.blocks();
        let mut lives = FxHashMap::<usize, [Range<usize>; 2]>::default();
        let mut input = None::<usize>;
        for call in calls {
            let Some((&output, inner)) = call.kept.split_last() else { continue };
            let saved =
                || inner.iter().copied().filter(|&block| self.judged.categories[block] == Category::Activations);
            let ends = || saved().map(|block| blocks[block].life.end);
            if let (Some(first_freed), Some(last_freed)) = (ends().min(), ends().max()) {
                let has_backward = first_freed < self.judged.traced.timeline.events.len();
                for block in saved() {
                    let life = &blocks[block].life;
                    lives.insert(
                        block,
                        [life.start..call.end, if has_backward { first_freed - 1..life.end } else { 0..0 }],
                    );
                }
                if let Some(input) = input.filter(|&input| blocks[input].life.end > blocks[call.kept[0]].life.start) {
                    lives.insert(input, [blocks[input].life.start..blocks[input].life.end.max(last_freed), 0..0]);
                }
            }
            input = Some(output);
        }
        let edited = blocks.iter().enumerate().flat_map(|(position, block)| {
            let lives = lives.get(&position).cloned().unwrap_or([block.life.clone(), 0..0]);
            lives.map(|life| (life, block.bytes))
        });
        self.peak_with(edited)
    }

    /// For plain data parallelism, where every rank holds the same state.
    fn sharded_optimizer(&self) -> Option<Saving> {
        let tables = &self.judged.traced.spans.tables;
        let has_span = |start: &str| tables.spans.name.iter().any(|name| tables.names[name].starts_with(start));
        if !has_span("DistributedDataParallel") || has_span("Optimizer.step#ZeroRedundancy") {
            return None;
        }
        let reductions = || tables.collectives.rows().filter(|row| row.op == words::ALL_REDUCE);
        let group = reductions().max_by_key(|row| row.bytes)?.group_name?;
        let ranks = self.process.groups.get(&tables.names[group])?.ranks.len();
        let is_state = |block: usize| self.judged.categories[block] == Category::OptimizerState;
        let is_sharded = |block: usize| is_state(block) || self.is_temporary_of_optimizer(block);
        let peak = self.peak_if_scaled(|block| if is_sharded(block) { 1.0 / ranks.max(1) as f64 } else { 1.0 });

        // The updated shards must be sent round, which is half the traffic of the gradients' all-reduce.
        let mut by_step = BTreeMap::<_, Nanos>::new();
        for row in reductions().filter(|row| row.group_name == Some(group) && row.step.is_some()) {
            *by_step.entry(row.step).or_default() += row.duration_ns.unwrap_or_default();
        }
        let cost_ns = by_step.into_values().min().filter(|&least| least > Nanos(0)).map(|least| share(least, 0.5));
        let cost = cost_ns
            .map_or(String::new(), |cost| format!(", for about {} a step to send the updates round", time(cost)));
        let text = format!("shard the optimizer's state over the {}{cost}", count(ranks, "rank"));
        let example = "ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)  # or fully_shard";
        Some(Saving { cost_ns, ..self.saving("shard_optimizer", peak, text, example) })
    }

    fn is_temporary_of_optimizer(&self, block: usize) -> bool {
        self.judged.categories[block] == Category::Temporaries
            && self.judged.traced.origins[block].phase == Phase::Optimizer
    }

    fn fused_optimizer(&self) -> Option<Saving> {
        let peak = self.peak_if_scaled(|block| if self.is_temporary_of_optimizer(block) { 0.0 } else { 1.0 });
        let text = "use a fused optimizer, which needs no temporaries and is no slower".to_owned();
        let saving = self.saving("fuse_optimizer", peak, text, "torch.optim.AdamW(model.parameters(), fused=True)");
        Some(Saving { cost_ns: Some(Nanos(0)), ..saving })
    }

    fn fused_loss(&self) -> Option<Saving> {
        let origins = &self.judged.traced.origins;
        let is_loss = |block: usize| origins[block].purpose == Some(Purpose::Loss) && self.is_per_sample[block];
        let largest =
            (0..origins.len()).filter(|&block| is_loss(block)).map(|block| self.blocks()[block].bytes).max()?;
        // The logits are the last block of that size, or of half of it in 16 bits, before the loss begins.
        let mut logits = FxHashSet::default();
        let mut latest = None;
        for (position, block) in self.blocks().iter().enumerate() {
            if is_loss(position) {
                logits.extend(latest.take());
            } else if origins[position].phase == Phase::Forward && [largest, largest / 2].contains(&block.bytes) {
                latest = Some(position).filter(|&block| self.is_per_sample[block]);
            }
        }
        let is_in_pieces = |block: usize| is_loss(block) || logits.contains(&block);
        let peak = self.peak_if_scaled(|block| if is_in_pieces(block) { 1.0 / LOSS_PIECES as f64 } else { 1.0 });
        let text = format!(
            "fuse the loss with the last layer, or compute both in {LOSS_PIECES} pieces, at about the same speed"
        );
        Some(self.saving(
            "fuse_loss",
            peak,
            text,
            "loss = LigerFusedLinearCrossEntropyLoss()(head.weight, hidden, labels)",
        ))
    }

    fn half_batch(&self) -> Option<Saving> {
        let text = "halve the batch and accumulate two, which takes twice the launches".to_owned();
        let example = "for part in batch.chunk(2): (loss_of(part) / 2).backward()";
        Some(self.saving("halve_batch", self.peak_with_batch(0.5), text, example))
    }

    fn expandable_segments(&self, room: &Room) -> Option<Saving> {
        let unused = room.unused.filter(|&unused| unused as f64 >= self.peak as f64 * LEAST_UNUSED)?;
        // With room to spare, the allocator rightly keeps what it has once had.
        let is_tight = room.has_run_out || room.for_tensors.is_some_and(|most| self.peak + unused > most / 10 * 9);
        if !is_tight || has_expandable_segments(self.process) {
            return None;
        }
        let text =
            "use expandable segments, which can give back up to this much of what is reserved and unused".to_owned();
        let saving = self.saving("expandable_segments", self.peak - unused, text, EXPANDABLE_SEGMENTS);
        Some(Saving { cost_ns: Some(Nanos(0)), ..saving })
    }

    fn largest_batch(&self, room: &Room) -> Option<Saving> {
        let most = room.for_tensors.filter(|_| !room.has_run_out)?;
        let fits = |factor: f64| self.peak_with_batch(factor) <= most;
        if !fits(LEAST_BATCH_FACTOR) || fits(MOST_BATCH_FACTOR) {
            return None;
        }
        let mut range = LEAST_BATCH_FACTOR..MOST_BATCH_FACTOR;
        while range.end - range.start > 0.01 {
            let middle = range.start.midpoint(range.end);
            range = if fits(middle) { middle..range.end } else { range.start..middle };
        }
        let (factor, batch) = match self.process.batch_size.filter(|&size| size > 0) {
            Some(size) => {
                let largest = (size as f64 * range.start).floor();
                (largest / size as f64, format!("a batch of up to {largest} samples"))
            }
            None => {
                let factor = (range.start * 10.0).floor() / 10.0;
                (factor, format!("a batch of up to {factor:.1} times this one"))
            }
        };
        let peak = self.peak_with_batch(factor);
        (factor > 1.0).then(|| {
            self.saving("largest_batch", peak, format!("{batch} would fit, with a peak of {}", bytes(peak)), "")
        })
    }
}

pub(super) const EXPANDABLE_SEGMENTS: &str = "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True python train.py";

pub(super) fn has_expandable_segments(process: &Process) -> bool {
    let mut settings = process.environment.iter().filter(|(name, _)| name.ends_with("_ALLOC_CONF"));
    settings.any(|(_, value)| value.replace(' ', "").contains("expandable_segments:True"))
}
