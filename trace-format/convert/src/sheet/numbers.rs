//! Numbers with a decimal point or comma, and perhaps marks between their thousands.

const AMBIGUOUS: &str =
    "which may have decimals or thousands; write it with no mark between thousands, or with one more decimal";

pub(super) struct Notation {
    /// The decimal mark, if the numbers that leave no doubt agree on one.
    shown: Option<char>,
    /// The one that goes with the file's separator.
    usual: char,
}

impl Notation {
    pub(super) fn of<'a>(cells: impl Iterator<Item = &'a str>, separator: u8) -> Self {
        let marks: std::collections::BTreeSet<_> = cells.filter_map(|cell| decimal_mark(&bare(cell))).collect();
        Self {
            shown: marks.first().copied().filter(|_| marks.len() == 1),
            usual: if separator == b';' { ',' } else { '.' },
        }
    }

    pub(super) fn read(&self, cell: &str, is_whole: bool) -> Result<f64, &'static str> {
        let text = bare(cell);
        let decimal = match (decimal_mark(&text).or(self.shown), text.chars().find(|c| matches!(c, '.' | ','))) {
            (Some(mark), _) => mark,
            (None, Some(mark)) if is_whole && (mark != self.usual || !text.ends_with("000")) => other(mark),
            (None, Some(mark)) if mark != self.usual => return Err(AMBIGUOUS),
            (None, _) => self.usual,
        };
        let whole_part = text.split(decimal).next().unwrap_or_default();
        let is_grouped = whole_part.split(other(decimal)).skip(1).all(|group| group.len() == 3);
        let number = text.replace(other(decimal), "").replace(',', ".").parse::<f64>().ok();
        let number = number.filter(|number| number.is_finite() && is_grouped).ok_or("which is no number")?;
        let number = if cell.ends_with('%') { number / 100.0 } else { number };
        if is_whole && number.fract() != 0.0 { Err("which is not whole") } else { Ok(number) }
    }
}

fn other(mark: char) -> char {
    if mark == '.' { ',' } else { '.' }
}

fn bare(cell: &str) -> String {
    let is_kept = |c: &char| !c.is_whitespace() && !matches!(c, '\'' | '\u{2019}');
    cell.trim_end_matches('%').chars().filter(is_kept).map(|c| if c == '\u{2212}' { '-' } else { c }).collect()
}

/// `None` for a number with no mark, and for one like `1,234`.
fn decimal_mark(text: &str) -> Option<char> {
    let at = text.rfind(['.', ','])?;
    let (before, mark, after) =
        (text[..at].trim_start_matches(['-', '+']), char::from(text.as_bytes()[at]), &text[at + 1..]);
    let are_digits = |part: &str| part.bytes().all(|byte| byte.is_ascii_digit());
    if !after.starts_with(|c: char| c.is_ascii_digit()) {
        None
    } else if before.contains(mark) {
        Some(other(mark))
    } else {
        let may_group =
            (1..=3).contains(&before.len()) && !before.starts_with('0') && after.len() == 3 && are_digits(after);
        (!may_group).then_some(mark)
    }
}
