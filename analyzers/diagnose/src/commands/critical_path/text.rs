//! A critical path as text.

use std::fmt::{self, Display, Formatter};

use marey_format::internal::Nanos;
use marey_graph::{mean, ratio};
use marey_text::{count, numbered, paragraph, percent, table, time};

use super::result::CriticalPath;

const SHOWN_RANKS: usize = 10;
const SHOWN_PARTS: usize = 10;
const SHOWN_NAMES: usize = 5;

impl Display for CriticalPath {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let whole = mean(self.steps.iter().filter(|step| step.steady).map(|step| step.duration_ns));
        let row = |name: &str, length| [name.to_owned(), time(length), percent(ratio(length, whole))];
        paragraph(out, "", &heading(self, whole))?;

        writeln!(out)?;
        let kinds = self.kinds.iter().map(|share| row(share.kind.in_words(), share.duration_ns));
        table(out, ["<kind", "time", "share"], kinds)?;

        if self.ranks.len() > 1 {
            let ranks = self.ranks.iter().take(SHOWN_RANKS).map(|share| {
                let [rank, length, percentage] = row(&share.rank.to_string(), share.duration_ns);
                [rank, length, percentage, time(share.slack_ns)]
            });
            writeln!(out)?;
            table(out, ["rank", "time", "share", "slack"], ranks)?;
        }

        let parts = self.parts.iter().take(SHOWN_PARTS);
        let parts = parts.map(|part| {
            [part.rank.to_string(), time(part.duration), part.kind.in_words().to_owned(), part.name.clone()]
        });
        writeln!(out)?;
        table(out, ["rank", "time", "<kind", "<largest parts"], parts)?;

        for (title, shares) in [("<operator", &self.operators), ("<module", &self.modules)] {
            if shares.len() > 1 {
                let rows = shares.iter().take(SHOWN_NAMES).map(|share| row(&share.name, share.duration_ns));
                writeln!(out)?;
                table(out, [title, "time", "share"], rows)?;
            }
        }
        Ok(())
    }
}

fn heading(path: &CriticalPath, mean_step: Nanos) -> String {
    let steady: Vec<_> = path.steps.iter().filter(|step| step.steady).collect();
    let length = time(mean_step);
    let mut heading = match steady[..] {
        [only] => format!("The critical path of step {} takes {length}.", only.step),
        _ => format!("The critical path takes {length} a step, on average over {}.", count(steady.len(), "step")),
    };
    let warm_up: Vec<_> = path.steps.iter().filter(|step| step.warm_up).map(|step| step.step).collect();
    if !warm_up.is_empty() {
        heading += &format!(" Left out as warm-up: {}.", numbered("step", &warm_up));
    }
    heading
}
