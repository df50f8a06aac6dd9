//! An elastic plan as text.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use marey_format::internal::Nanos;
use marey_graph::ratio;
use marey_text::{numbered, paragraph, table, time};

use super::result::{Elastic, Period, Plan, RankPlan, Resize};
use crate::base::write_assumptions;

const MOST_ROWS: usize = 16;

impl Display for Elastic {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        paragraph(out, "", &headline(self))?;
        writeln!(out)?;
        write_shares(out, &self.plan)?;
        if let Some(finish) = self.finish_ns {
            writeln!(out, "\nThe job finishes in {}.", wall_time(finish))?;
        }
        if !self.resizes.is_empty() {
            writeln!(out)?;
            table(out, ["from", "steps", "step", "<batch sizes by rank"], self.periods.iter().map(period_row))?;
            writeln!(out)?;
        }
        for resize in &self.resizes {
            let when = wall_time(resize.time_ns);
            paragraph(
                out,
                "  - ",
                &format!("after {when}, {}: {}", who_moves(resize), advice(resize, self.finish_ns)),
            )?;
        }
        write_assumptions(out, &self.assumptions)
    }
}

fn headline(elastic: &Elastic) -> String {
    let step = elastic.plan.predicted_step_ns;
    let comparison = match ratio(elastic.even_step_ns, step) {
        ..1.02 => "about as long as".to_owned(),
        speedup => format!("{speedup:.2} times as fast as"),
    };
    format!(
        "Split as below, a step of {} samples takes {}: {comparison} the even split's {}.",
        elastic.global_batch,
        time(step),
        time(elastic.even_step_ns)
    )
}

/// Ranks with the same samples and passes share a row.
fn write_shares(out: &mut Formatter, plan: &Plan) -> fmt::Result {
    let mut alike = BTreeMap::<_, Vec<&RankPlan>>::new();
    for rank in plan.ranks.iter().filter(|rank| rank.batch_size > 0) {
        alike.entry((rank.batch_size, rank.accumulation)).or_default().push(rank);
    }
    let mut groups: Vec<_> = alike.into_values().collect();
    groups.sort_by_key(|group| group[0].rank);
    let rows = groups.iter().take(MOST_ROWS).map(|group| share_row(group));
    table(out, ["<", "samples", "passes", "own time"], rows)?;
    if groups.len() > MOST_ROWS {
        writeln!(out, "  and {} more sizes, which --json lists", groups.len() - MOST_ROWS)?;
    }
    if !plan.left_out.is_empty() {
        writeln!(out)?;
        paragraph(out, "", &format!("Run it without {}.", numbered("rank", &plan.left_out)))?;
    }
    Ok(())
}

fn share_row(group: &[&RankPlan]) -> [String; 4] {
    let ranks: Vec<_> = group.iter().map(|plan| plan.rank).collect();
    let busiest = group.iter().map(|plan| plan.busy_ns).fold(Nanos(0), Nanos::max);
    [numbered("rank", &ranks), group[0].batch_size.to_string(), group[0].accumulation.to_string(), time(busiest)]
}

fn period_row(period: &Period) -> [String; 4] {
    let step = period.plan.predicted_step_ns;
    let sizes: Vec<_> = period.plan.batch_sizes.iter().map(i64::to_string).collect();
    let sizes = if step > Nanos(0) { sizes.join(",") } else { "no device".to_owned() };
    [wall_time(period.start_ns), period.steps.to_string(), time(step), sizes]
}

fn who_moves(resize: &Resize) -> String {
    let mut moves = Vec::new();
    if !resize.joining.is_empty() {
        moves.push(format!("{} joining", numbered("rank", &resize.joining)));
    }
    if !resize.leaving.is_empty() {
        moves.push(format!("{} leaving", numbered("rank", &resize.leaving)));
    }
    moves.join(" and ")
}

fn advice(resize: &Resize, finish: Option<Nanos>) -> String {
    if finish.is_some_and(|finish| finish <= resize.time_ns) {
        return "the job is over by then".to_owned();
    }
    if resize.pays {
        return match resize.gain_ns {
            Some(gain) => format!("restart, which gains {}", wall_time(gain)),
            None => "restart, or the job cannot finish".to_owned(),
        };
    }
    let instead =
        if resize.leaving.is_empty() { "go on as before" } else { "do without those that leave from the start" };
    format!("{instead}; a restart would lose {}", wall_time(resize.gain_ns.unwrap_or_default()))
}

/// Such as `2 h 05 min`, with no sign.
fn wall_time(length: Nanos) -> String {
    let length = Nanos(length.0.abs());
    let seconds = (length.0 + 500_000_000) / 1_000_000_000;
    match seconds {
        ..120 => time(length),
        120..3600 => format!("{} min {:02} s", seconds / 60, seconds % 60),
        _ => format!("{} h {:02} min", seconds / 3600, seconds % 3600 / 60),
    }
}
