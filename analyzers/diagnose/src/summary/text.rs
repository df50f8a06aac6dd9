//! The summary as text: a table of steps and, for a job on GPUs, two of the devices' time.

use std::fmt::{self, Display, Formatter};

use marey_format::internal::Nanos;
use marey_graph::ratio;
use marey_text::{percent, table, time};

use super::result::{RankSummary, Summary};

const LONGEST_HOST: usize = 32;

impl Display for Summary {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let titles = ["rank", "<host", "steps", "its median step", "collectives"];
        table(out, titles, self.ranks.iter().map(steps_row))?;
        if self.ranks.iter().all(|rank| rank.kernel_count == 0 && rank.gpu_busy_ns == Nanos(0)) {
            return Ok(());
        }

        writeln!(out)?;
        let titles = ["rank", "kernels", "kernel time", "GPU busy", "compute", "communication", "overlap"];
        table(out, titles, self.ranks.iter().map(totals_row))?;

        writeln!(out)?;
        let titles = ["rank", "GPU time", "compute", "exposed comm", "memory", "idle", "comm hidden"];
        table(out, titles, self.ranks.iter().filter_map(shares_row))
    }
}

fn steps_row(rank: &RankSummary) -> [String; 5] {
    [
        rank.rank.to_string(),
        rank.host.as_deref().unwrap_or("-").chars().take(LONGEST_HOST).collect(),
        rank.steps.to_string(),
        rank.median_step_ns.map_or("-".to_owned(), time),
        rank.collective_count.to_string(),
    ]
}

fn totals_row(rank: &RankSummary) -> [String; 7] {
    [
        rank.rank.to_string(),
        rank.kernel_count.to_string(),
        time(rank.kernel_ns),
        time(rank.gpu_busy_ns),
        time(rank.compute_ns),
        time(rank.comm_ns),
        time(rank.overlap_ns),
    ]
}

fn shares_row(rank: &RankSummary) -> Option<[String; 7]> {
    let split = rank.time_split?;
    let share = |part: Nanos| percent(ratio(part, split.total_ns));
    Some([
        rank.rank.to_string(),
        time(split.total_ns),
        share(split.compute_ns),
        share(split.exposed_comm_ns),
        share(split.memory_ns),
        if split.unknown_ns > Nanos(0) { "unknown".to_owned() } else { share(split.idle_ns) },
        split.overlap_share().map_or("-".to_owned(), percent),
    ])
}
