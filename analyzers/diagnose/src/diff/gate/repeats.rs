//! Whether the runs were repeated in a way that shows how much machines differ.

use crate::diff::runs::{Run, Sides};

/// With fewer runs on a side, a slow spell of the machine too often falls on that side alone.
const FEWEST_REPEATS: usize = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Repeats {
    TooFew,
    NotInTurn,
    OnOtherMachines,
    /// Both sides met the same machines in the same spells, so what differs between them is the code.
    InTurn,
}

impl Repeats {
    pub(super) fn judge(Sides { before, after }: &Sides) -> Self {
        if before.len().min(after.len()) < FEWEST_REPEATS {
            Self::TooFew
        } else if all_precede(before, after) || all_precede(after, before) {
            Self::NotInTurn
        } else if on_one_machine(before) && on_one_machine(after) && !before[0].setup.has_same_machine(&after[0].setup)
        {
            Self::OnOtherMachines
        } else {
            Self::InTurn
        }
    }

    /// What would help a gate that cannot decide.
    pub(super) fn advice(self) -> &'static str {
        match self {
            Self::TooFew => "record three runs of each side in turn, and add them with --also-before and --also-after",
            Self::NotInTurn => "all runs of one side came before those of the other, so record them in turn",
            Self::OnOtherMachines => "each side has a machine of its own, so record both on the same one",
            Self::InTurn => "record more runs, use a quieter machine, or raise the threshold",
        }
    }
}

fn all_precede(earlier: &[Run], later: &[Run]) -> bool {
    earlier.iter().map(|run| run.began).max() < later.iter().map(|run| run.began).min()
}

fn on_one_machine(runs: &[Run]) -> bool {
    runs.iter().all(|run| run.setup.has_same_machine(&runs[0].setup))
}
