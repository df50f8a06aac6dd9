//! What a reader should know of a trace's processes, in words.

use std::collections::{BTreeMap, BTreeSet};

use crate::base::warning::{WarningKind, Warnings};
use crate::description::process::Process;
use crate::description::stored::{kind_of_loss, kind_of_warning};

const NOT_CLOSED: &str =
    "the recording was cut short, and its last moments may be missing (`marey check --repair` seals it)";

/// Each fact once, with the ranks that it holds for, so that a thousand ranks do not give a thousand lines.
pub(crate) fn describe_gaps(processes: &[Process]) -> Warnings {
    let mut facts = BTreeMap::<(&str, WarningKind), BTreeSet<i32>>::new();
    let mut losses = BTreeMap::<&str, (u64, BTreeSet<i32>)>::new();
    for process in processes {
        for text in &process.warnings {
            facts.entry((text, kind_of_warning(text))).or_default().insert(process.rank);
        }
        for text in &process.damage {
            facts.entry((text, WarningKind::DamagedFile)).or_default().insert(process.rank);
        }
        if process.is_recording() {
            facts.entry(("still recording", WarningKind::StillRecording)).or_default().insert(process.rank);
        } else if !process.closed {
            facts.entry((NOT_CLOSED, WarningKind::CutShort)).or_default().insert(process.rank);
        }
        for (name, &count) in process.losses.iter().filter(|(_, count)| **count > 0) {
            let (total, ranks) = losses.entry(name).or_default();
            *total = total.saturating_add(count);
            ranks.insert(process.rank);
        }
    }
    let present: BTreeSet<_> = processes.iter().map(|process| process.rank).collect();
    let world = processes.iter().filter_map(|process| process.world_size).max().unwrap_or(0);
    let missing = (world.max(0) as usize).saturating_sub(present.range(..world).count());
    let mut warnings = Warnings::default();
    if missing > 0 {
        let first = (0..world).filter(|rank| !present.contains(rank));
        warnings.add(WarningKind::MissingRanks, format!("{} of {world} left no recording", name_ranks(first, missing)));
    }
    let who = |ranks: &BTreeSet<i32>| name_ranks(ranks.iter().copied(), ranks.len());
    for ((text, kind), ranks) in facts {
        warnings.add(kind, format!("{}: {text}", who(&ranks)));
    }
    for (name, (total, ranks)) in losses {
        warnings.add(kind_of_loss(name), format!("{}: {total} {}", who(&ranks), name.replace('_', " ")));
    }
    warnings
}

/// Such as `ranks 0, 1, 2`. There are `count` of them, and only the first are read.
pub fn name_ranks(ranks: impl Iterator<Item = i32>, count: usize) -> String {
    const SHOWN: usize = 8;
    let shown = ranks.take(SHOWN).map(|rank| rank.to_string()).collect::<Vec<_>>().join(", ");
    match count {
        1 => format!("rank {shown}"),
        ..=SHOWN => format!("ranks {shown}"),
        _ => format!("ranks {shown} and {} more", count - SHOWN),
    }
}
