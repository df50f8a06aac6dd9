//! Numbers with a decimal point or comma, and perhaps marks between their thousands.

use std::collections::BTreeSet;

const AMBIGUOUS: &str =
    "which may have decimals or thousands; write it with no mark between thousands, or with one more decimal";
const NO_NUMBER: &str = "which is no number";

#[derive(Clone, Copy)]
pub(super) enum Notation {
    /// As programs write numbers.
    Plain,
    /// As people and spreadsheets do.
    Local {
        /// The decimal mark, if the numbers that leave no doubt agree on one.
        shown: Option<char>,
        /// The one that goes with the file's separator.
        usual: char,
    },
}

impl Notation {
    pub(super) fn of<'a>(cells: impl Iterator<Item = &'a str>, separator: u8) -> Self {
        let mut marks = BTreeSet::new();
        for cell in cells {
            let (number, unit) = split_unit(cell);
            if !is_typed(unit) {
                marks.extend(bare(number).as_deref().and_then(decimal_mark));
            }
        }
        let shown = if marks.len() == 1 { marks.first().copied() } else { None };
        Self::Local { shown, usual: if separator == b';' { ',' } else { '.' } }
    }

    /// `unit` is what followed the number in its cell.
    pub(super) fn read(self, number: &str, unit: &str, is_whole: bool) -> Result<f64, &'static str> {
        let plain = match self {
            Self::Plain => number.to_owned(),
            Self::Local { shown, usual } => {
                let text = bare(number).ok_or(NO_NUMBER)?;
                let decimal = match (decimal_mark(&text), text.chars().find(|c| matches!(c, '.' | ','))) {
                    (Some(mark), _) => mark,
                    (None, None) => usual,
                    (None, Some(mark)) if is_typed(unit) && mark != shown.unwrap_or(usual) => return Err(AMBIGUOUS),
                    (None, Some(mark)) => match shown {
                        Some(shown) => shown,
                        None if is_whole && (mark != usual || !text.ends_with("000")) => other(mark),
                        None if mark != usual => return Err(AMBIGUOUS),
                        None => usual,
                    },
                };
                let (whole_part, decimals) = text.split_once(decimal).unwrap_or((&text, ""));
                if !is_grouped(whole_part.split(other(decimal))) || decimals.contains(other(decimal)) {
                    return Err(NO_NUMBER);
                }
                text.replace(other(decimal), "").replace(',', ".")
            }
        };
        plain.parse().ok().filter(|number: &f64| number.is_finite()).ok_or(NO_NUMBER)
    }
}

/// `1.5e3 MB` is `1.5e3` and `MB`.
pub(super) fn split_unit(cell: &str) -> (&str, &str) {
    let end = cell.rfind(|c: char| c.is_ascii_digit()).map_or(0, |last_digit| last_digit + 1);
    let (number, unit) = cell.split_at(end);
    (number, unit.strip_prefix('.').unwrap_or(unit).trim_start())
}

/// A spreadsheet keeps a cell like `1.5 GB` as it was typed, so its marks need not be those of the numbers around it.
fn is_typed(unit: &str) -> bool {
    !unit.is_empty() && unit != "%"
}

fn other(mark: char) -> char {
    if mark == '.' { ',' } else { '.' }
}

fn is_grouped<'a>(groups: impl Iterator<Item = &'a str>) -> bool {
    groups.skip(1).all(|group| group.bytes().take_while(u8::is_ascii_digit).count() == 3)
}

/// Without the spaces or apostrophes between its thousands. `None` for two numbers, such as `4 8`.
fn bare(number: &str) -> Option<String> {
    // A spreadsheet puts an apostrophe before a number that it keeps as text.
    let groups = number.trim_start_matches('\'').split(|c: char| c.is_whitespace() || matches!(c, '\'' | '\u{2019}'));
    is_grouped(groups.clone()).then(|| groups.collect::<String>().replace('\u{2212}', "-"))
}

/// `None` for a number with no mark, and for one like `1,234`.
fn decimal_mark(text: &str) -> Option<char> {
    let at = text.rfind(['.', ','])?;
    let before = text[..at].trim_start_matches(['-', '+']);
    let mark = char::from(text.as_bytes()[at]);
    let after = &text[at + 1..];
    if !after.starts_with(|c: char| c.is_ascii_digit()) {
        return None;
    }
    if before.contains(mark) {
        return Some(other(mark));
    }
    let may_be_thousands = (1..=3).contains(&before.len()) && !before.starts_with('0');
    let has_three_digits = after.len() == 3 && after.bytes().all(|byte| byte.is_ascii_digit());
    if may_be_thousands && has_three_digits { None } else { Some(mark) }
}
