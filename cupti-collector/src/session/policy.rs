//! How much of each step is recorded. It reads no clock and knows no source.
//!
//! A step's detail follows from its number and from the requests in the folder, so all ranks choose alike without
//! talking to each other.

use std::ops::Range;

use crate::events::host::Detail;

/// `Auto` records this many steps in full, which is all of a short run.
const FIRST_FULL_STEPS: u64 = 64;
/// Late enough to be past most warm-up, early enough for a short run to have one.
const FIRST_SAMPLED_STEP: i64 = 10;

/// Of a run of full steps, allocations are tracked in the first so many of every so many. Steps are alike in their
/// memory, so more would only cost more.
const TRACKED_STEPS: u64 = 16;
const TRACKING_PERIOD: u64 = 256;
/// The first step makes the optimizer's state, and DDP makes its buckets anew in the second.
const STEPS_OF_SET_UP: u64 = 2;

/// What the user asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    /// Nothing, until steps are requested.
    Off,
    Light,
    /// Full at first, and then light but for the steps that the ranks request themselves.
    Auto,
    Full,
}

#[derive(Clone, Debug)]
pub struct Policy {
    pub level: Level,
    /// The steps that are recorded. It ends at `i64::MAX` if the user gave no end.
    pub steps: Range<i64>,
    /// Among light steps, one in so many has its operators. 0 is none.
    pub full_every: i64,
    /// Past this size of the process's files, only requested and sampled steps are full.
    pub full_budget_bytes: u64,
}

impl Default for Policy {
    fn default() -> Self {
        Self { level: Level::Full, steps: 0..i64::MAX, full_every: 0, full_budget_bytes: u64::MAX }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Choice {
    pub detail: Detail,
    /// Whether the step is worth attaching CUPTI for, which leaves a cost behind.
    pub wants_kernels: bool,
}

impl Choice {
    pub(crate) const OFF: Self = Self { detail: Detail::Off, wants_kernels: false };
    const LIGHT: Self = Self { detail: Detail::Light, wants_kernels: false };
    const HOST_IN_FULL: Self = Self { detail: Detail::Full, wants_kernels: false };
    const FULL: Self = Self { detail: Detail::Full, wants_kernels: true };
}

/// A policy as it is carried out.
pub(crate) struct Chooser {
    policy: Policy,
    /// How many more steps are full without being requested or sampled.
    full_steps_left: u64,
    /// Of the step that is under way.
    current: Choice,
    /// How many full steps have gone before it without a gap.
    full_in_a_row: u64,
    is_tracking: bool,
    /// Whether the model's tensors should be listed now, to name the blocks of the steps that were tracked.
    pub is_listing_due: bool,
}

impl Chooser {
    pub(crate) fn new(policy: Policy) -> Self {
        let full_steps_left = match policy.level {
            Level::Off | Level::Light => 0,
            Level::Auto if !policy.has_end() => FIRST_FULL_STEPS,
            Level::Auto | Level::Full => u64::MAX,
        };
        Self {
            policy,
            full_steps_left,
            current: Choice::OFF,
            full_in_a_row: 0,
            is_tracking: false,
            is_listing_due: false,
        }
    }

    pub(crate) fn current(&self) -> Choice {
        self.current
    }

    pub(crate) fn begin(&mut self, choice: Choice) {
        let was_tracking = self.is_tracking;
        let is_early = self.full_in_a_row <= STEPS_OF_SET_UP;
        if choice.detail != Detail::Full {
            self.full_in_a_row = 0;
        }
        self.current = choice;
        self.is_tracking = choice.detail == Detail::Full && self.full_in_a_row % TRACKING_PERIOD < TRACKED_STEPS;
        self.is_listing_due = was_tracking && (is_early || !self.is_tracking);
    }

    pub(crate) fn tracks_allocations(&self) -> bool {
        self.is_tracking
    }

    pub(crate) fn end_step(&mut self) {
        self.full_in_a_row += u64::from(self.current.detail == Detail::Full);
        if self.current.detail != Detail::Off {
            self.full_steps_left = self.full_steps_left.saturating_sub(1);
        }
    }

    /// Returns the budget, once, when `size_bytes` has passed it.
    pub(crate) fn note_size(&mut self, size_bytes: u64) -> Option<u64> {
        let budget = self.policy.full_budget_bytes;
        if self.full_steps_left == 0 || self.policy.has_end() || size_bytes <= budget {
            return None;
        }
        self.full_steps_left = 0;
        Some(budget)
    }

    pub(crate) fn choose(&self, step: i64, is_requested: bool) -> Choice {
        let Policy { level, ref steps, full_every, .. } = self.policy;
        if is_requested {
            Choice::FULL
        } else if level == Level::Off || !steps.contains(&step) {
            Choice::OFF
        } else if self.full_steps_left > 0 {
            Choice::FULL
        } else if (step - steps.start - FIRST_SAMPLED_STEP).checked_rem(full_every) == Some(0) {
            Choice::HOST_IN_FULL
        } else {
            Choice::LIGHT
        }
    }
}

impl Policy {
    /// Steps that were asked for by number are recorded as asked, however many and however large.
    fn has_end(&self) -> bool {
        self.steps.end < i64::MAX
    }

    /// Whether the ranks ask for full steps by themselves.
    pub(crate) fn captures_trouble(&self) -> bool {
        self.level == Level::Auto && !self.has_end()
    }

    /// Whether steps with their kernels are part of the plan, and not only possible on request.
    pub(crate) fn expects_kernels(&self) -> bool {
        matches!(self.level, Level::Auto | Level::Full)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A letter for each step: `.` is off, `l` light, `h` the host in full, and `F` full.
    fn letters(policy: Policy, steps: Range<i64>, requested: Range<i64>) -> String {
        let mut chooser = Chooser::new(policy);
        let letter = |step| {
            chooser.end_step();
            chooser.begin(chooser.choose(step, requested.contains(&step)));
            match chooser.current {
                Choice::OFF => '.',
                Choice::LIGHT => 'l',
                Choice::HOST_IN_FULL => 'h',
                _ => 'F',
            }
        };
        steps.map(letter).collect()
    }

    fn at(level: Level) -> Policy {
        Policy { level, full_every: 101, ..Policy::default() }
    }

    #[test]
    fn auto_is_full_for_its_first_steps_wherever_they_are_numbered_from() {
        for first in [0, 5000] {
            assert_eq!(letters(at(Level::Auto), first..first + 67, 0..0).replace('h', "l"), "F".repeat(64) + "lll");
        }
        let from_3 = Policy { steps: 3..i64::MAX, ..at(Level::Auto) };
        assert_eq!(letters(from_3, 0..68, 0..0), format!("...{}l", "F".repeat(64)));
    }

    #[test]
    fn steps_that_were_asked_for_by_number_are_all_full() {
        assert_eq!(
            letters(Policy { steps: 1..101, ..at(Level::Auto) }, 0..102, 0..0),
            format!(".{}.", "F".repeat(100))
        );
    }

    #[test]
    fn allocations_are_tracked_at_the_start_of_each_run_of_full_steps() {
        let mut chooser = Chooser::new(at(Level::Auto));
        let (mut tracked, mut listed_before) = (Vec::new(), Vec::new());
        for step in 0..200 {
            chooser.end_step();
            chooser.begin(chooser.choose(step, false));
            tracked.extend(chooser.tracks_allocations().then_some(step));
            listed_before.extend(chooser.is_listing_due.then_some(step));
        }
        assert_eq!(tracked, (0..16).chain([111]).collect::<Vec<_>>());
        assert_eq!(listed_before, [1, 2, 16, 112]);
    }

    #[test]
    fn light_and_off_have_kernels_only_on_request() {
        assert_eq!(letters(at(Level::Light), 8..15, 12..14), "llhlFFl");
        assert_eq!(letters(at(Level::Off), 8..15, 12..14), "....FF.");
    }
}
