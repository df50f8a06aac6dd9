//! Words and tables for a terminal of 80 columns. All text passes through here, so none can drive the terminal.

use std::fmt::{self, Formatter};

use marey_format::internal::{Nanos, printable};

const WIDTH: usize = 80;
const WIDEST_CELL: usize = 44;

/// Two or three digits, with a unit.
pub fn time(length: Nanos) -> String {
    let nanos = length.0 as f64;
    let (value, unit) = match nanos.abs() {
        0.0 => return "0".to_owned(),
        ..999.5 => return format!("{nanos} ns"),
        ..999.5e3 => (nanos / 1e3, "us"),
        ..9999.5e6 => (nanos / 1e6, "ms"),
        ..600e9 => (nanos / 1e9, "s"),
        ..7200e9 => (nanos / 60e9, "min"),
        _ => (nanos / 3600e9, "h"),
    };
    format!("{value:.0$} {unit}", usize::from(value.abs() < 9.95))
}

pub fn bytes(count: i64) -> String {
    with_prefix(count as f64) + "B"
}

pub fn rate(bytes_per_second: f64) -> String {
    with_prefix(bytes_per_second) + "B/s"
}

pub(crate) fn bandwidth(bytes: i64, length: Nanos) -> String {
    rate(bytes as f64 * 1e9 / length.0.max(1) as f64)
}

/// Decimal, as links are rated.
fn with_prefix(number: f64) -> String {
    let (value, prefix) = match number.abs() {
        ..999.5 => return format!("{number:.0} "),
        ..999.5e3 => (number / 1e3, "k"),
        ..999.5e6 => (number / 1e6, "M"),
        _ => (number / 1e9, "G"),
    };
    format!("{value:.0$} {prefix}", usize::from(value.abs() < 9.95))
}

/// Such as `from 104 to 54 ms`.
pub fn from_to(before: Nanos, after: Nanos) -> String {
    let (before, after) = (time(before), time(after));
    let unit = after.find(' ').map_or("", |space| &after[space..]);
    format!("from {} to {after}", before.strip_suffix(unit).unwrap_or(&before))
}

pub fn percent(fraction: f64) -> String {
    format!("{:.0}%", fraction * 100.0)
}

/// Such as `rank 3` or `steps 1-20, 30 and 40`. The numbers must rise.
pub fn numbered<T: Copy + Into<i64>>(noun: &str, numbers: &[T]) -> String {
    const SHOWN: usize = 5;
    let numbers: Vec<i64> = numbers.iter().map(|&number| number.into()).collect();
    let (mut words, mut told) = (Vec::new(), 0);
    for run in numbers.chunk_by(|a, b| a.checked_add(1) == Some(*b)).take(SHOWN) {
        match run {
            [first, _, .., last] => words.push(format!("{first}-{last}")),
            _ => words.extend(run.iter().map(i64::to_string)),
        }
        told += run.len();
    }
    words.extend((told < numbers.len()).then(|| format!("{} more", numbers.len() - told)));
    let last = words.pop().unwrap_or_default();
    match (numbers.len(), words.is_empty()) {
        (1, _) => format!("{noun} {last}"),
        (_, true) => format!("{noun}s {last}"),
        (_, false) => format!("{noun}s {} and {last}", words.join(", ")),
    }
}

pub fn count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Wraps the text, with `lead` before its first line and as much space before the others.
pub fn paragraph(out: &mut Formatter, lead: &str, text: &str) -> fmt::Result {
    let mut column = lead.len();
    out.write_str(lead)?;
    for word in printable(text).split_whitespace() {
        let length = word.chars().count();
        if column > lead.len() && column + 1 + length > WIDTH {
            write!(out, "\n{:1$}", "", lead.len())?;
            column = lead.len();
        }
        let gap = if column > lead.len() { " " } else { "" };
        write!(out, "{gap}{word}")?;
        column += gap.len() + length;
    }
    writeln!(out)
}

/// A title that starts with `<` aligns its column left. The others align right.
pub fn table<const N: usize>(
    out: &mut Formatter,
    titles: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> fmt::Result {
    table_of(out, &titles, rows.into_iter().map(Vec::from))
}

/// The same, for columns that are chosen while running.
pub fn table_of(out: &mut Formatter, titles: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> fmt::Result {
    let heading = titles.iter().map(|title| title.trim_start_matches('<').to_owned()).collect();
    let clean = |row: Vec<String>| row.iter().map(|cell| shorten(printable(cell))).collect::<Vec<_>>();
    let rows: Vec<_> = [heading].into_iter().chain(rows).map(clean).collect();
    let widths: Vec<_> =
        (0..titles.len()).map(|at| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0)).collect();
    for row in rows {
        let pad = |at: usize| match titles[at].starts_with('<') {
            true => format!("  {:<1$}", row[at], widths[at]),
            false => format!("  {:>1$}", row[at], widths[at]),
        };
        writeln!(out, "{}", (0..titles.len()).map(pad).collect::<String>().trim_end())?;
    }
    Ok(())
}

fn shorten(cell: String) -> String {
    match cell.chars().count() {
        ..=WIDEST_CELL => cell,
        _ => cell.chars().take(WIDEST_CELL - 3).chain("...".chars()).collect(),
    }
}
