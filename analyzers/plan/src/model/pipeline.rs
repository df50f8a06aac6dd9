//! A pipeline's schedule, laid out for any number of microbatches and replayed.

use marey_format::internal::Nanos;
use marey_graph::{Moment, Pattern, Timetable, median};

use crate::measure::run::Run;
use crate::{Error, mean, nanos, refuse};

/// A backward pass computes two products for each one of the forward pass.
pub(crate) const BACKWARD_SHARE: f64 = 2.0 / 3.0;
/// A schedule that misses the recorded step by more is not the one that ran.
const WORST_FIT: f64 = 0.25;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Schedule {
    /// All forward passes, and then all backward passes.
    GPipe,
    OneForwardOneBackward,
}

/// The times of one microbatch, and the stage's work after the last.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Stage {
    pub forward: Nanos,
    pub backward: Nanos,
    /// To the next stage, or back from it.
    pub message: Nanos,
    pub update: Nanos,
}

impl Schedule {
    pub(crate) fn in_words(self) -> &'static str {
        if self == Self::GPipe { "GPipe" } else { "1F1B" }
    }

    /// The microbatches whose activations a stage holds at once.
    pub(crate) fn in_flight(self, stage: usize, stages: usize, microbatches: usize) -> usize {
        if self == Self::GPipe { microbatches } else { microbatches.min(stages - stage) }
    }

    pub(crate) fn step(self, stages: &[Stage], microbatches: usize) -> Nanos {
        let mut table = Timetable::default();
        let mut pass = |length| {
            let moments = (table.moment(), table.moment());
            table.delay(moments.0, moments.1, length);
            moments
        };
        let mut passes = |length: fn(&Stage) -> Nanos| -> Vec<Vec<(Moment, Moment)>> {
            stages.iter().map(|stage| (0..microbatches).map(|_| pass(length(stage))).collect()).collect()
        };
        let (forward, backward) = (passes(|stage| stage.forward), passes(|stage| stage.backward));
        let end = table.moment();
        for (at, stage) in stages.iter().enumerate() {
            let ahead = self.in_flight(at, stages.len(), microbatches);
            let alternating =
                (0..microbatches).flat_map(|it| [Some(&backward[at][it]), forward[at].get(it + ahead)]).flatten();
            let order: Vec<_> = forward[at][..ahead].iter().chain(alternating).collect();
            order.windows(2).for_each(|pair| table.delay(pair[0].1, pair[1].0, Nanos(0)));
            table.delay(backward[at][microbatches - 1].1, end, stage.update);
            for it in (0..microbatches).filter(|_| at + 1 < stages.len()) {
                table.delay(forward[at][it].1, forward[at + 1][it].0, stage.message);
                table.delay(backward[at + 1][it].1, backward[at][it].0, stage.message);
            }
        }
        table.replay().map_or(Nanos(0), |time_of| time_of(end))
    }
}

pub(crate) struct Pipeline<'a> {
    run: &'a Run<'a>,
    pub schedule: Schedule,
    pub microbatches: i64,
}

impl<'a> Pipeline<'a> {
    pub(crate) fn of(run: &'a Run<'a>) -> Option<Self> {
        let (stages, job) = (&run.layout.stages, &run.job);
        let first = run
            .workers
            .iter()
            .position(|it| !it.steps.is_empty() && stages.first().is_some_and(|ranks| ranks.contains(&it.rank)))?;
        let (microbatches, step) = (run.workers[first].load.passes, run.workers[first].steps[0]);
        let messages: Vec<_> =
            job.parts[first].calls.iter().filter(|call| call.step == step && call.pattern.is_message()).collect();
        let mut after_a_gradient = messages.iter().skip_while(|call| call.pattern == Pattern::Send);
        let alternates =
            after_a_gradient.any(|call| call.pattern == Pattern::Send) || microbatches as usize <= stages.len();
        Some(Self {
            run,
            microbatches,
            schedule: if alternates { Schedule::OneForwardOneBackward } else { Schedule::GPipe },
        })
    }

    pub(crate) fn stage_of(&self, rank: i32) -> usize {
        self.run.layout.stages.iter().position(|ranks| ranks.contains(&rank)).unwrap_or(0)
    }

    /// `work` gives a part's time in all its passes, and `message` an exchange's time for a recorded microbatch.
    pub(crate) fn step(
        &self,
        microbatches: i64,
        work: &dyn Fn(usize) -> f64,
        message: &dyn Fn(usize) -> Nanos,
    ) -> Nanos {
        let Run { layout, workers, exchanges, .. } = self.run;
        let messages = exchanges.iter().enumerate().filter(|(_, it)| it.is_steady && it.is_message);
        let message = median(messages.map(|(index, _)| message(index))).unwrap_or_default().0 as f64;
        let stage = |ranks: &Vec<i32>| {
            let parts = || {
                (0..workers.len())
                    .filter(|&part| !workers[part].steps.is_empty() && ranks.contains(&workers[part].rank))
            };
            let pass = mean(parts().map(work)) / microbatches as f64;
            Stage {
                forward: nanos(pass * (1.0 - BACKWARD_SHARE)),
                backward: nanos(pass * BACKWARD_SHARE),
                message: nanos(message * self.microbatches as f64 / microbatches as f64),
                update: nanos(mean(parts().map(|part| workers[part].load.fixed))),
            }
        };
        self.schedule.step(&layout.stages.iter().map(stage).collect::<Vec<_>>(), microbatches as usize)
    }

    /// Refuses a schedule that is neither of the known ones.
    pub(crate) fn check(&self) -> Result<(), Error> {
        let Run { workers, exchanges, .. } = self.run;
        let distance = |parts: &[usize]| {
            let stages = || parts.iter().map(|&part| self.stage_of(workers[part].rank));
            stages().max().unwrap_or(0) - stages().min().unwrap_or(0)
        };
        let is_interleaved = exchanges.iter().any(|it| it.is_steady && it.is_message && distance(&it.parts) > 1);
        let without_the_rest = self.run.step(&self.run.pipeline_alone());
        let laid_out = self.step(
            self.microbatches,
            &|part| workers[part].load.variable.max(workers[part].load.feeding),
            &|index| exchanges[index].length(),
        );
        if is_interleaved || (laid_out.0 as f64 / without_the_rest.0.max(1) as f64 - 1.0).abs() > WORST_FIT {
            refuse!(
                "the recorded pipeline does not behave like 1F1B or GPipe with {} microbatches, and no other schedule is \
                 modelled; record it with the count that you want",
                self.microbatches
            );
        }
        Ok(())
    }
}

impl Run<'_> {
    /// Leaves what a schedule accounts for.
    fn pipeline_alone(&self) -> marey_graph::Edits {
        use marey_graph::Cost::{Gc, Loading, Stall};
        let others = self.exchanges.iter().enumerate().filter(|(_, it)| !it.is_message);
        marey_graph::Edits {
            removed: vec![Loading, Gc, Stall],
            dropped: others.map(|(index, _)| index).collect(),
            ..Default::default()
        }
    }
}
