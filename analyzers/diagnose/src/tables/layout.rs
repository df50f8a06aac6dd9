//! A table as text of 80 columns.

use std::fmt::{self, Display, Formatter};

use marey_format::internal::{Nanos, printable};
use marey_text::{count, keep_end, keep_start, percent, readable, time, with_prefix};

use super::output::{Column, SummaryTable, Unit, Value};

const WIDTH: usize = 80;
const GAP: usize = 2;
/// A name that cannot have this much of its row gets a line of its own.
const NARROWEST_NAME: usize = 24;
const LISTED: usize = 6;

struct Shown {
    at: usize,
    column: Column,
    cells: Vec<String>,
    width: usize,
}

impl Display for SummaryTable {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        if self.rows.is_empty() {
            return writeln!(out, "The table has no rows.");
        }
        let (beside, below) = self.arrange();
        let line = |row: Option<usize>| {
            let pad = |shown: &Shown| {
                let (cell, width) = (row.map_or(shown.column.title, |row| &shown.cells[row]), shown.width);
                match shown.column.unit {
                    Unit::Text => format!("  {:<width$}", fit(cell, width, shown.column.name == "module")),
                    _ => format!("  {cell:>width$}"),
                }
            };
            beside.iter().map(pad).collect::<String>().trim_end().to_owned()
        };
        writeln!(out, "{}", line(None))?;
        for (index, row) in self.rows.iter().enumerate() {
            writeln!(out, "{}", line(Some(index)))?;
            for Shown { at, column, cells, .. } in &below {
                let lines = match &row[*at] {
                    Value::Null => continue,
                    Value::List(names) => {
                        let more = (names.len() > LISTED).then(|| format!("and {} more", names.len() - LISTED));
                        names.iter().take(LISTED).map(|name| readable(name)).chain(more).collect()
                    }
                    _ => {
                        let room = WIDTH - 8 - column.title.len();
                        vec![format!("{}: {}", column.title, fit(&cells[index], room, column.name == "module"))]
                    }
                };
                lines.iter().try_for_each(|line| writeln!(out, "      {}", fit(line, WIDTH - 6, false)))?;
            }
        }
        if self.left_out > 0 {
            writeln!(out, "  and {}; --top N shows more", count(self.left_out, "smaller row"))?;
        }
        Ok(())
    }
}

impl SummaryTable {
    /// The columns that fit in a row, and the keys that go under it.
    fn arrange(&self) -> (Vec<Shown>, Vec<Shown>) {
        let is_filled = |at: usize| at < self.key_count || self.rows.iter().any(|row| row[at] != Value::Null);
        let show = |(at, &column): (usize, &Column)| {
            let cells: Vec<_> = self.rows.iter().map(|row| self.cell(&row[at], column)).collect();
            let width = cells.iter().map(|cell| cell.chars().count()).fold(column.title.len(), usize::max);
            Shown { at, column, cells, width }
        };
        let titled = self.columns.iter().enumerate().filter(|(at, column)| !column.title.is_empty() && is_filled(*at));
        let (mut below, mut beside): (Vec<_>, Vec<_>) = titled.map(show).partition(|it| it.column.unit == Unit::List);

        let is_text = |shown: &Shown| shown.column.unit == Unit::Text;
        let least = |shown: &Shown| GAP + if is_text(shown) { shown.width.min(NARROWEST_NAME) } else { shown.width };
        while beside.iter().map(least).sum::<usize>() > WIDTH {
            match beside.iter().rposition(is_text).filter(|&last| beside[..last].iter().any(is_text)) {
                Some(last) => below.insert(0, beside.remove(last)),
                None => {
                    if let Some(key) = beside.pop().filter(|shown| shown.at < self.key_count) {
                        below.insert(0, key);
                    }
                }
            }
        }
        let excess = beside.iter().map(|shown| GAP + shown.width).sum::<usize>().saturating_sub(WIDTH);
        for _ in 0..excess {
            if let Some(widest) = beside.iter_mut().filter(|shown| is_text(shown)).max_by_key(|shown| shown.width) {
                widest.width -= 1;
            }
        }
        (beside, below)
    }

    fn cell(&self, value: &Value, column: Column) -> String {
        match (value, column.unit) {
            (Value::Text(text), _) if column.name == "shapes" => printable(&text.replace(",[]", "")),
            (Value::Null | Value::List(_), _) => "-".to_owned(),
            (Value::Text(text), _) => readable(text),
            (&Value::Integer(length), Unit::Time) => time(Nanos(length)),
            (&Value::Integer(moment), Unit::Moment) => format!("{:.3} ms", self.since_origin(moment) as f64 / 1e6),
            (&Value::Integer(bytes), Unit::Bytes) => with_prefix(bytes as f64, "B"),
            (Value::Integer(number), _) => number.to_string(),
            (&Value::Real(share), Unit::Share) => percent(share),
            (&Value::Real(rate), Unit::ByteRate) => with_prefix(rate, "B/s"),
            (&Value::Real(rate), Unit::FlopRate) => with_prefix(rate, "FLOP/s"),
            (Value::Real(number), _) => format!("{number:.1}"),
        }
    }
}

fn fit(text: &str, width: usize, is_module: bool) -> String {
    if is_module { keep_end(text, width) } else { keep_start(text, width) }
}
