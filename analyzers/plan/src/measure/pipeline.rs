//! The schedule that a recorded pipeline follows.

use marey_graph::{Job, Pattern};

use super::rank_layout::Layout;
use super::worker::Worker;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Schedule {
    /// All forward passes, and then all backward passes.
    GPipe,
    OneForwardOneBackward,
    /// 1F1B in which each rank holds several stages, a whole round of ranks apart.
    Interleaved {
        chunks: usize,
    },
}

impl Schedule {
    pub(crate) fn in_words(self) -> &'static str {
        match self {
            Self::GPipe => "GPipe",
            Self::OneForwardOneBackward => "1F1B",
            Self::Interleaved { .. } => "interleaved",
        }
    }

    /// How many stages each rank holds.
    pub(crate) fn chunks(self) -> usize {
        if let Self::Interleaved { chunks } = self { chunks } else { 1 }
    }

    /// The forward passes, each through one stage, whose activations a rank holds at once.
    pub(crate) fn in_flight(self, rank: usize, ranks: usize, microbatches: usize) -> usize {
        match self {
            Self::GPipe => microbatches,
            Self::OneForwardOneBackward => microbatches.min(ranks - rank),
            Self::Interleaved { chunks } => (microbatches * chunks).min(2 * (ranks - rank) + (chunks - 1) * ranks - 1),
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Pipeline {
    pub schedule: Schedule,
    pub microbatches: i64,
}

impl Pipeline {
    /// The first stage tells: under 1F1B it sends again after a gradient has come back. `None` if there are no stages.
    pub(super) fn measure(job: &Job, layout: &Layout, workers: &[Worker]) -> Option<Self> {
        let first_stage = layout.stages.first()?;
        let worker = workers.iter().find(|worker| worker.is_steady() && first_stage.contains(&worker.rank))?;
        let microbatches = worker.load.passes;

        let calls = job.process(worker.process).calls.iter().filter(|call| call.step == worker.steady_steps[0]);
        let messages = calls.map(|call| call.pattern).filter(|pattern| pattern.is_message());
        let sends_again =
            messages.skip_while(|&pattern| pattern == Pattern::Send).any(|pattern| pattern == Pattern::Send);
        // With so few microbatches, the first stage does the same under both schedules.
        let cannot_tell = microbatches as usize <= layout.stages.len();

        let schedule = if sends_again || cannot_tell { Schedule::OneForwardOneBackward } else { Schedule::GPipe };
        Some(Self { schedule, microbatches })
    }
}
