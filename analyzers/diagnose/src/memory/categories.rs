//! What each block is for. A block that the recorder has listed is known; the others are judged by when they were made
//! and how long they live.

use marey_format::internal::NameId;
use rustc_hash::FxHashSet;

use super::origins::{Origin, Purpose, Traced};
use super::result::{Category, Phase};
use super::timeline::Block;

pub(super) fn categories(traced: &Traced) -> Vec<Category> {
    let judge = Judge::new(traced);
    traced.blocks().map(|(block, origin)| judge.listed(block).unwrap_or_else(|| judge.by_life(block, origin))).collect()
}

struct Judge<'a> {
    traced: &'a Traced<'a>,
    /// The moments of the allocations in backward passes, and of those outside them.
    in_backward: Vec<usize>,
    outside_backward: Vec<usize>,
    /// The moments of each backward pass's first allocation.
    backward_starts: Vec<usize>,
    /// A sharded gradient is what a collective has written to, and only its stack tells it from a buffer.
    gradient_stacks: FxHashSet<NameId>,
}

impl<'a> Judge<'a> {
    fn new(traced: &'a Traced<'a>) -> Self {
        let mut judge = Self {
            traced,
            in_backward: Vec::new(),
            outside_backward: Vec::new(),
            backward_starts: Vec::new(),
            gradient_stacks: FxHashSet::default(),
        };
        for (block, origin) in traced.blocks().filter(|(block, _)| !block.is_older()) {
            if origin.purpose == Some(Purpose::Communication) {
                if judge.listed(block) == Some(Category::Gradients) {
                    judge.gradient_stacks.extend(block.stack);
                }
            } else if origin.phase == Phase::Backward {
                if judge.in_backward.last() <= judge.outside_backward.last() {
                    judge.backward_starts.push(block.life.start);
                }
                judge.in_backward.push(block.life.start);
            } else {
                judge.outside_backward.push(block.life.start);
            }
        }
        judge
    }

    fn listed(&self, block: &Block) -> Option<Category> {
        Category::listed_as(&self.traced.names[block.category?])
    }

    fn by_life(&self, block: &Block, origin: &Origin) -> Category {
        let is_never_freed = self.traced.timeline.is_never_freed(block);
        match (origin.purpose, origin.phase) {
            (Some(Purpose::Gathering), _) => Category::GatheredParameters,
            (Some(Purpose::Communication), _) if block.stack.is_some_and(|it| self.gradient_stacks.contains(&it)) => {
                Category::Gradients
            }
            (Some(Purpose::Communication), _) => Category::CommunicationBuffers,
            (Some(Purpose::ModelSetUp), _) if is_never_freed => Category::Parameters,
            (Some(Purpose::Recomputation), _) => Category::Activations,
            (_, Phase::Backward) if self.outlives_its_backward_pass(block) => Category::Gradients,
            (_, Phase::Optimizer) if self.is_long_lived(block) || is_never_freed => Category::OptimizerState,
            (_, Phase::Backward | Phase::Optimizer) => Category::Temporaries,
            _ if self.is_long_lived(block) => Category::Other,
            (_, Phase::Outside) if is_never_freed || block.is_older() => Category::Other,
            _ if is_never_freed || self.reaches_backward_pass(block) => Category::Activations,
            _ => Category::Temporaries,
        }
    }

    fn reaches_backward_pass(&self, block: &Block) -> bool {
        next_after(&self.in_backward, block.life.start).is_some_and(|next| next < block.life.end)
    }

    fn outlives_its_backward_pass(&self, block: &Block) -> bool {
        let Traced { timeline, spans, .. } = self.traced;
        match timeline.events.get(block.life.end) {
            None => true,
            Some(freeing) if !spans.tree.nodes.is_empty() => {
                let Origin { phase, purpose, .. } = spans.origin_at(freeing);
                phase != Phase::Backward && purpose != Some(Purpose::Communication)
            }
            Some(_) => next_after(&self.outside_backward, block.life.start).is_some_and(|next| next < block.life.end),
        }
    }

    /// It outlasts the step after its own or, in a trace without steps, two more backward passes.
    fn is_long_lived(&self, block: &Block) -> bool {
        let timeline = self.traced.timeline;
        if timeline.steps().nth(1).is_some() {
            let last_step = timeline.events[block.life.end - 1].step;
            return last_step.saturating_sub(timeline.events[block.life.start].step) > 1;
        }
        let passes_before = self.backward_starts.partition_point(|&start| start <= block.life.start);
        timeline.is_never_freed(block) && self.backward_starts.len() - passes_before >= 2
    }
}

fn next_after(moments: &[usize], moment: usize) -> Option<usize> {
    moments.get(moments.partition_point(|&other| other <= moment)).copied()
}
