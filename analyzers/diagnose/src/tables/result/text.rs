//! A table as text that fits a terminal. Keys for which a row has no room go on lines under it.

use std::fmt::{self, Display, Formatter};

use marey_format::internal::{Nanos, printable};
use marey_text::{LINE_WIDTH, count, keep_end, keep_start, percent, readable, time, width, with_prefix};

use super::cells::{Column, Unit, Value};
use super::finished::SummaryTable;

const GAP: &str = "  ";
const INDENT: &str = "      ";
/// A name that cannot have this much of its row gets a line of its own.
const NARROWEST_NAME: usize = 24;
const SHOWN_OF_LIST: usize = 6;

impl Display for SummaryTable {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        if self.rows.is_empty() {
            return writeln!(out, "The table has no rows.");
        }
        let Layout { in_row, under_row } = Layout::fit(self);
        write_line(out, &in_row, |column| column.title)?;
        for (row, values) in self.rows.iter().enumerate() {
            write_line(out, &in_row, |column| &column.cells[row])?;
            for column in &under_row {
                for line in column.lines_under_row(row, &values[column.index]) {
                    writeln!(out, "{INDENT}{}", keep_start(&line, LINE_WIDTH - INDENT.len()))?;
                }
            }
        }
        if self.rows_left_out > 0 {
            writeln!(out, "  and {}; --top N shows more", count(self.rows_left_out, "smaller row"))?;
        }
        Ok(())
    }
}

fn write_line<'a>(out: &mut Formatter, columns: &'a [Shown], text: impl Fn(&'a Shown) -> &'a str) -> fmt::Result {
    let mut line = String::new();
    for column in columns {
        line += GAP;
        line += &column.padded(text(column));
    }
    writeln!(out, "{}", line.trim_end())
}

struct Layout {
    in_row: Vec<Shown>,
    under_row: Vec<Shown>,
}

impl Layout {
    fn fit(table: &SummaryTable) -> Self {
        let shown = (0..table.columns.len()).filter_map(|index| Shown::new(table, index));
        let (under_row, in_row) = shown.partition(|shown| shown.column.unit == Unit::List);
        let mut layout = Self { in_row, under_row };
        while layout.in_row.iter().map(|shown| GAP.len() + shown.least_width()).sum::<usize>() > LINE_WIDTH {
            layout.remove_a_column();
        }
        layout.narrow_the_names();
        layout
    }

    /// Takes the last name out of the row if there are several, and else the last column. A figure is dropped.
    fn remove_a_column(&mut self) {
        let names: Vec<usize> = (0..self.in_row.len()).filter(|&index| self.in_row[index].is_name()).collect();
        let removed = match names[..] {
            [_, .., last] => self.in_row.remove(last),
            _ => self.in_row.remove(self.in_row.len() - 1),
        };
        if removed.is_key {
            self.under_row.insert(0, removed);
        }
    }

    fn narrow_the_names(&mut self) {
        let row_width: usize = self.in_row.iter().map(|shown| GAP.len() + shown.width).sum();
        for _ in LINE_WIDTH..row_width {
            let names = self.in_row.iter_mut().filter(|shown| shown.is_name());
            if let Some(widest) = names.max_by_key(|shown| shown.width) {
                widest.width -= 1;
            }
        }
    }
}

/// A column, with its values as text.
struct Shown {
    /// Among the table's columns.
    index: usize,
    column: Column,
    is_key: bool,
    title: &'static str,
    cells: Vec<String>,
    width: usize,
}

impl Shown {
    /// `None` for a column that has no title, and for a figure that is null in every row.
    fn new(table: &SummaryTable, index: usize) -> Option<Self> {
        let column = table.columns[index];
        let title = column.title?;
        let is_key = index < table.key_count;
        if !is_key && table.rows.iter().all(|row| row[index] == Value::Null) {
            return None;
        }
        let cells: Vec<String> = table.rows.iter().map(|row| cell(table, column, &row[index])).collect();
        let width = cells.iter().map(|cell| width(cell)).fold(title.len(), usize::max);
        Some(Self { index, column, is_key, title, cells, width })
    }

    fn is_name(&self) -> bool {
        self.column.unit == Unit::Text
    }

    fn least_width(&self) -> usize {
        if self.is_name() { self.width.min(NARROWEST_NAME) } else { self.width }
    }

    /// Names align left, and numbers right.
    fn padded(&self, text: &str) -> String {
        let text = self.shortened(text, self.width);
        let padding = " ".repeat(self.width.saturating_sub(width(&text)));
        if self.is_name() { text + &padding } else { padding + &text }
    }

    /// Modules differ at the end of their paths, and other names at their start.
    fn shortened(&self, text: &str, width: usize) -> String {
        if self.column.name == "module" { keep_end(text, width) } else { keep_start(text, width) }
    }

    fn lines_under_row(&self, row: usize, value: &Value) -> Vec<String> {
        match value {
            Value::Null => Vec::new(),
            Value::List(names) => {
                let mut lines: Vec<String> = names.iter().take(SHOWN_OF_LIST).map(|name| readable(name)).collect();
                if names.len() > SHOWN_OF_LIST {
                    lines.push(format!("and {} more", names.len() - SHOWN_OF_LIST));
                }
                lines
            }
            _ => {
                let lead = format!("{}: ", self.title);
                let room = LINE_WIDTH - INDENT.len() - lead.len();
                vec![lead + &self.shortened(&self.cells[row], room)]
            }
        }
    }
}

fn cell(table: &SummaryTable, column: Column, value: &Value) -> String {
    match (value, column.unit) {
        // Arguments that are no tensors have empty shapes.
        (Value::Text(text), _) if column.name == "shapes" => printable(&text.replace(",[]", "")),
        (Value::Text(text), _) => readable(text),
        (Value::Null | Value::List(_), _) => "-".to_owned(),
        (&Value::Integer(length), Unit::Time) => time(Nanos(length)),
        (&Value::Integer(moment), Unit::Moment) => format!("{:.3} ms", table.since_origin(moment) as f64 / 1e6),
        (&Value::Integer(bytes), Unit::Bytes) => with_prefix(bytes as f64, "B"),
        (Value::Integer(number), _) => number.to_string(),
        (&Value::Real(share), Unit::Share) => percent(share),
        (&Value::Real(rate), Unit::ByteRate) => with_prefix(rate, "B/s"),
        (&Value::Real(rate), Unit::FlopRate) => with_prefix(rate, "FLOP/s"),
        (Value::Real(number), _) => format!("{number:.1}"),
    }
}
