//! Layouts as text: the best in words, the next in a table, and why they lose.

use std::fmt::{self, Display, Formatter};

use marey_graph::ratio;
use marey_text::{bytes, count, from_to, paragraph, percent, table, time, with_prefix};

use super::result::{Layout, Layouts};
use crate::base::write_assumptions;

/// The JSON has them all.
const MOST_SHOWN: usize = 8;
const MOST_SHOWN_THAT_DO_NOT_FIT: usize = 2;

impl Display for Layouts {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let Some(best) = self.layouts.first() else { return Ok(()) };
        self.write_best(out, best)?;

        let fitting = self.layouts.iter().filter(|layout| layout.fits).take(MOST_SHOWN);
        let too_large = self.layouts.iter().filter(|layout| !layout.fits).take(MOST_SHOWN_THAT_DO_NOT_FIT);
        let shown: Vec<_> = fitting.chain(too_large).collect();
        if shown.len() > 1 {
            writeln!(out)?;
            write_table(out, &shown)?;
        }
        self.write_reasons(out, &shown)?;

        writeln!(out, "\nFor torchtitan:")?;
        for line in &best.settings.torchtitan {
            writeln!(out, "  {line}")?;
        }
        writeln!(out, "For Megatron-LM:")?;
        let quoted = |word: &String| if word.contains('|') { format!("'{word}'") } else { word.clone() };
        paragraph(out, "  ", &best.settings.megatron.iter().map(quoted).collect::<Vec<_>>().join(" "))?;
        write_assumptions(out, &self.assumptions)
    }
}

impl Layouts {
    fn write_best(&self, out: &mut Formatter, best: &Layout) -> fmt::Result {
        let candidate = &best.candidate;
        let microbatches = if candidate.microbatches == 1 { "microbatch" } else { "microbatches" };
        let mut how = format!("{} {microbatches} of {}", candidate.microbatches, candidate.microbatch_size);
        if candidate.chunks > 1 {
            how += &format!(", interleaved in {} chunks", candidate.chunks);
        }
        if candidate.checkpointing {
            how += ", and activation checkpointing";
        }
        let likely = from_to(best.low_step_ns, best.high_step_ns);
        let mfu = best.mfu.map(|mfu| format!(", at an MFU of {}", percent(mfu))).unwrap_or_default();
        let capacity =
            self.capacity_bytes.map(|capacity| format!(" of a usable {}", bytes(capacity))).unwrap_or_default();
        let headline = format!(
            "For {} parameters and a batch of {} on {}, the best layout is {}, with {how}. A step takes {} (likely \
             {}){mfu}. The fullest device holds {}{capacity}.",
            with_prefix(self.parameters as f64, "").replace(' ', "").replace('G', "B"),
            self.global_batch,
            count(self.world_size as usize, "rank"),
            best.name,
            time(best.predicted_step_ns),
            likely.trim_start_matches("from "),
            bytes(best.peak_memory_bytes),
        );
        paragraph(out, "", &headline)?;
        writeln!(out)?;

        let parts =
            best.breakdown.parts().into_iter().filter(|(_, part)| ratio(*part, best.predicted_step_ns) >= 0.005);
        let rows =
            parts.map(|(name, part)| [name.to_owned(), time(part), percent(ratio(part, best.predicted_step_ns))]);
        table(out, ["<its busiest rank's step", "time", "share"], rows)
    }

    fn write_reasons(&self, out: &mut Formatter, shown: &[&Layout]) -> fmt::Result {
        if shown.len() > 1 || !self.ruled_out.is_empty() {
            writeln!(out, "\nWhy not another")?;
        }
        for layout in shown {
            if let Some(reason) = &layout.reason {
                paragraph(out, "  - ", &format!("{}: {reason}", layout.name))?;
            }
        }
        for reason in &self.ruled_out {
            paragraph(out, "  - ", reason)?;
        }
        if let hidden @ 1.. = self.layouts.len() - shown.len() {
            writeln!(out, "  --json has {}.", count(hidden, "more layout"))?;
        }
        Ok(())
    }
}

fn write_table(out: &mut Formatter, layouts: &[&Layout]) -> fmt::Result {
    let row = |layout: &&Layout| {
        let candidate = &layout.candidate;
        let degrees = &candidate.degrees;
        let mut also: Vec<_> = degrees.sharding_in_words().into_iter().collect();
        if candidate.chunks > 1 {
            also.push(format!("{} chunks", candidate.chunks));
        }
        if candidate.checkpointing {
            also.push("ckpt".to_owned());
        }
        [
            degrees.data.to_string(),
            degrees.tensor.to_string(),
            degrees.pipeline.to_string(),
            format!("{} x {}", candidate.microbatches, candidate.microbatch_size),
            also.join(", "),
            time(layout.predicted_step_ns),
            layout.mfu.map(percent).unwrap_or_else(|| "-".to_owned()),
            bytes(layout.peak_memory_bytes) + if layout.fits { "" } else { "!" },
        ]
    };
    table(out, ["data", "tensor", "pipe", "passes", "<with", "step", "MFU", "memory"], layouts.iter().map(row))
}
