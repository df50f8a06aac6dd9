//! An elastic plan as text.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use marey_format::internal::Nanos;
use marey_text::{numbered, paragraph, table, time};

use super::{Elastic, Plan, Resize};
use crate::predict::text::assumptions;

const MOST_ROWS: usize = 16;

/// Such as `2 h 05 min`.
fn wall_time(length: Nanos) -> String {
    match (length.0.abs() + 500_000_000) / 1_000_000_000 {
        ..120 => time(Nanos(length.0.abs())),
        seconds @ ..3600 => format!("{} min {:02} s", seconds / 60, seconds % 60),
        seconds => format!("{} h {:02} min", seconds / 3600, seconds % 3600 / 60),
    }
}

impl Display for Elastic {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let (step, even) = (self.plan.predicted_step_ns, self.even_step_ns);
        let gain = match even.0 as f64 / step.0.max(1) as f64 {
            ..1.02 => "about as long as".to_owned(),
            ratio => format!("{ratio:.2} times as fast as"),
        };
        let text = format!(
            "Split as below, a step of {} samples takes {}: {gain} the even split's {}.",
            self.global_batch,
            time(step),
            time(even)
        );
        paragraph(out, "", &text)?;
        writeln!(out)?;
        shares(out, &self.plan)?;
        if let Some(finish) = self.finish_ns {
            writeln!(out, "\nThe job finishes in {}.", wall_time(finish))?;
        }
        if !self.resizes.is_empty() {
            writeln!(out)?;
            let rows = self.periods.iter().map(|period| {
                let sizes: Vec<_> = period.plan.batch_sizes.iter().map(i64::to_string).collect();
                let step = period.plan.predicted_step_ns;
                [
                    wall_time(period.start_ns),
                    period.steps.to_string(),
                    time(step),
                    if step.0 > 0 { sizes.join(",") } else { "no device".to_owned() },
                ]
            });
            table(out, ["from", "steps", "step", "<batch sizes by rank"], rows)?;
            writeln!(out)?;
        }
        self.resizes.iter().try_for_each(|resize| paragraph(out, "  - ", &advice(resize, self.finish_ns)))?;
        assumptions(out, &self.assumptions)
    }
}

fn shares(out: &mut Formatter, plan: &Plan) -> fmt::Result {
    let mut alike = BTreeMap::<_, (Vec<i32>, Nanos)>::new();
    for rank in plan.ranks.iter().filter(|rank| rank.batch_size > 0) {
        let (ranks, busy) = alike.entry((rank.batch_size, rank.accumulation)).or_default();
        ranks.push(rank.rank);
        *busy = rank.busy_ns.max(*busy);
    }
    let mut rows: Vec<_> = alike.into_iter().collect();
    rows.sort_by_key(|(_, (ranks, _))| ranks[0]);
    let hidden = rows.len().saturating_sub(MOST_ROWS);
    let row = |((size, passes), (ranks, busy)): ((i64, i64), (Vec<i32>, Nanos))| {
        [numbered("rank", &ranks), size.to_string(), passes.to_string(), time(busy)]
    };
    table(out, ["<", "samples", "passes", "own time"], rows.into_iter().take(MOST_ROWS).map(row))?;
    if hidden > 0 {
        writeln!(out, "  and {hidden} more sizes, which --json lists")?;
    }
    if !plan.left_out.is_empty() {
        writeln!(out)?;
        paragraph(out, "", &format!("Run it without {}.", numbered("rank", &plan.left_out)))?;
    }
    Ok(())
}

fn advice(resize: &Resize, finish: Option<Nanos>) -> String {
    let moves =
        [(&resize.joining, "joining"), (&resize.leaving, "leaving")].into_iter().filter(|(ranks, _)| !ranks.is_empty());
    let moves: Vec<_> = moves.map(|(ranks, verb)| format!("{} {verb}", numbered("rank", ranks))).collect();
    let advice = match (resize.pays, resize.gain_ns) {
        _ if finish.is_some_and(|finish| finish <= resize.time_ns) => "the job is over by then".to_owned(),
        (true, Some(gain)) => format!("restart, which gains {}", wall_time(gain)),
        (true, None) => "restart, or the job cannot finish".to_owned(),
        (false, gain) => {
            let verb = if resize.leaving.is_empty() {
                "go on as before"
            } else {
                "do without those that leave from the start"
            };
            format!("{verb}; a restart would lose {}", wall_time(gain.unwrap_or_default()))
        }
    };
    format!("after {}, {}: {advice}", wall_time(resize.time_ns), moves.join(" and "))
}
