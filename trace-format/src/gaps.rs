//! What a reader should know of a trace's processes, in words.

use std::collections::{BTreeMap, BTreeSet};

use crate::process::Process;

/// Each fact once, with the ranks that it holds for, so that a thousand ranks do not give a thousand lines.
pub(crate) fn describe_gaps(processes: &[Process]) -> Vec<String> {
    let mut facts = BTreeMap::<&str, BTreeSet<i32>>::new();
    let mut losses = BTreeMap::<&str, (u64, BTreeSet<i32>)>::new();
    for process in processes {
        let unclosed = (!process.closed).then(|| match process.is_recording() {
            true => "still recording",
            false => {
                "the recording was cut short, and its last moments may be missing (`marey check --repair` seals it)"
            }
        });
        for fact in process.warnings.iter().map(String::as_str).chain(unclosed) {
            facts.entry(fact).or_default().insert(process.rank);
        }
        for (kind, &count) in process.losses.iter().filter(|(_, count)| **count > 0) {
            let (total, ranks) = losses.entry(kind).or_default();
            *total = total.saturating_add(count);
            ranks.insert(process.rank);
        }
    }
    let present: BTreeSet<_> = processes.iter().map(|process| process.rank).collect();
    let world = processes.iter().filter_map(|process| process.world_size).max().unwrap_or(0);
    let missing = (world.max(0) as usize).saturating_sub(present.range(..world).count());
    let mut warnings = Vec::new();
    if missing > 0 {
        let first = (0..world).filter(|rank| !present.contains(rank));
        warnings.push(format!("{} of {world} left no recording", name_ranks(first, missing)));
    }
    let name = |ranks: &BTreeSet<i32>| name_ranks(ranks.iter().copied(), ranks.len());
    warnings.extend(facts.iter().map(|(fact, ranks)| format!("{}: {fact}", name(ranks))));
    for (kind, (total, ranks)) in losses {
        warnings.push(format!("{}: {total} {}", name(&ranks), kind.replace('_', " ")));
    }
    warnings
}

pub(crate) fn name_ranks(ranks: impl Iterator<Item = i32>, count: usize) -> String {
    const SHOWN: usize = 8;
    let shown = ranks.take(SHOWN).map(|rank| rank.to_string()).collect::<Vec<_>>().join(", ");
    match count {
        1 => format!("rank {shown}"),
        ..=SHOWN => format!("ranks {shown}"),
        _ => format!("ranks {shown} and {} more", count - SHOWN),
    }
}
