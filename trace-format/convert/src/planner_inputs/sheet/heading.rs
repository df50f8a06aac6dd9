//! Which field each column gives, in which unit, and so what its cells are worth.

use std::ops::Range;

use serde_json::Value;

use super::messages::{names_of, quoted};
use super::numbers::{Notation, split_unit};
use super::schema::{Field, MAX_NAME_CHARS, Row};
use super::units::Kind;

const NO_VALUE: [&str; 11] = ["", "-", "na", "n/a", "#n/a", "[n/a]", "<na>", "nan", "null", "none", "\u{2014}"];
/// A longer title is a sentence.
const MAX_TITLE_BYTES: usize = 80;
/// As in `GiB per second`, where `GiB` counts as two.
const MAX_UNIT_WORDS: usize = 4;
/// Shorter words are a slip away from others (`nodes` and `notes`), and lie inside others (`count` in `account`).
const DISTINCTIVE_LETTERS: usize = 6;
/// Past this, a float no longer holds every whole number.
const MAX_WHOLE: f64 = 9e15;

pub(super) struct Heading<'a> {
    pub columns: Vec<Column<'a>>,
    /// The places of the titles that give no field.
    pub unused: Vec<usize>,
}

pub(super) struct Column<'a> {
    pub field: &'a Field,
    pub at: usize,
    /// Of the unit in its title.
    factor: Option<f64>,
    /// Whether it has one of the field's own headings, or is only spelled like one.
    is_exact: bool,
}

impl<'a> Heading<'a> {
    /// `example` has the cells of a row, whose units may give an unknown column away. `noun` is what messages call a
    /// column.
    pub(super) fn of(titles: &[String], example: &[String], fields: &'a [Field], noun: &str) -> Result<Self, String> {
        let mut columns = recognise(titles, fields);
        for field in fields {
            // Logs have many times, such as a step's mean beside its own. Two counts or limits leave a real doubt.
            let is_time = matches!(field.kind, Kind::Time | Kind::LongTime);
            if is_time && columns.iter().any(|column| column.gives(field) && column.is_exact) {
                columns.retain(|column| !column.gives(field) || column.is_exact);
            }
            let mut own = columns.iter().filter(|column| column.gives(field));
            if let (Some(first), Some(second)) = (own.next(), own.next()) {
                let [first, second] = [first, second].map(|column| quoted(&titles[column.at]));
                return Err(format!("several {noun}s give {}: {first} and {second}; keep one", field.name));
            }
        }
        let unused: Vec<_> = (0..titles.len()).filter(|&at| columns.iter().all(|column| column.at != at)).collect();
        let absent: Vec<_> = fields.iter().filter(|field| !columns.iter().any(|column| column.gives(field))).collect();
        for &at in &unused {
            let (title, cell) = (Title::of(&titles[at]), example.get(at).map_or("", String::as_str));
            if let Some(field) = absent.iter().find(|field| title.hints_at(field, cell)) {
                return Err(format!(
                    "the {noun} {} may give {}, but cannot be read as that for sure; name it like {} if it does, and \
                     otherwise remove it",
                    quoted(&titles[at]),
                    field.name,
                    quoted(&suggestion(field)),
                ));
            }
        }
        let missing = names_of(absent.into_iter().filter(|field| field.is_needed));
        if !missing.is_empty() {
            return Err(format!("it has no {noun} for {missing}"));
        }
        Ok(Self { columns, unused })
    }

    /// `cells` has one for each of the columns.
    pub(super) fn read(&self, cells: &[String], notation: Notation) -> Result<Row, String> {
        let mut row = Row::new();
        for (column, cell) in self.columns.iter().zip(cells) {
            let Field { name, kind, is_needed, is_of_a_format, .. } = column.field;
            if cell.is_empty() || (*kind != Kind::Text && !is_of_a_format && is_no_value(cell)) {
                if *is_needed {
                    return Err(format!("it has no {name}; fill it in, or delete the row"));
                }
                continue;
            }
            let value = column.read(cell, notation).map_err(|why| format!("{name} is {}, {why}", quoted(cell)))?;
            row.insert(name.clone(), value);
        }
        Ok(row)
    }

    /// Takes the units from a second line of the heading, and says whether these cells are one.
    pub(super) fn take_units(&mut self, cells: &[String]) -> Result<bool, String> {
        let cells = self.pick(cells);
        let factor_of =
            |column: &Column, cell: &str| column.field.kind.unit_factor(cell.trim_matches(['(', ')', '[', ']']));
        let is_unit = |(column, cell): (&Column, &String)| is_no_value(cell) || factor_of(column, cell).is_some();
        if !self.columns.iter().zip(&cells).all(is_unit) || cells.iter().all(String::is_empty) {
            return Ok(false);
        }
        for (column, cell) in self.columns.iter_mut().zip(&cells) {
            let Some(factor) = factor_of(column, cell) else { continue };
            if *column.factor.get_or_insert(factor) != factor {
                return Err(format!(
                    "it gives {} the unit {}, and the heading another",
                    column.field.name,
                    quoted(cell)
                ));
            }
        }
        Ok(true)
    }

    /// Of a whole row, the cell of each column.
    pub(super) fn pick(&self, cells: &[String]) -> Vec<String> {
        self.columns.iter().map(|column| cells.get(column.at).cloned().unwrap_or_default()).collect()
    }
}

impl Column<'_> {
    fn gives(&self, field: &Field) -> bool {
        self.field.name == field.name
    }

    fn read(&self, cell: &str, notation: Notation) -> Result<Value, String> {
        if cell.chars().nth(MAX_NAME_CHARS).is_some() {
            return Err(format!("which is over the limit of {MAX_NAME_CHARS} characters"));
        }
        match self.field.kind {
            Kind::Text => Ok(cell.into()),
            Kind::Flag => match cell.to_lowercase().as_str() {
                "yes" | "y" | "true" | "1" | "1.0" => Ok(true.into()),
                "no" | "n" | "false" | "0" | "0.0" => Ok(false.into()),
                _ => Err("and must be yes or no".to_owned()),
            },
            Kind::Whole => match self.read_number(cell, notation)? {
                number if number.fract() != 0.0 => Err("which is not whole".to_owned()),
                number if number.abs() > MAX_WHOLE => Err("which is out of range".to_owned()),
                number => Ok((number as i64).into()),
            },
            _ => Ok(self.read_number(cell, notation)?.into()),
        }
    }

    /// In the field's unit.
    fn read_number(&self, cell: &str, notation: Notation) -> Result<f64, String> {
        let Field { kind, unit, is_of_a_format, .. } = self.field;
        let (digits, own_unit) = split_unit(cell);
        let number = notation.read(digits, own_unit, *kind == Kind::Whole)?;
        let wanted = unit.as_ref().and_then(|unit| kind.unit_factor(unit)).unwrap_or(1.0);
        let written = if own_unit.is_empty() { self.factor } else { kind.unit_factor(own_unit) };
        let factor = match (written, kind.usual_unit()) {
            (Some(factor), _) => factor,
            (None, None) if own_unit.is_empty() => wanted,
            (None, None) => return Err("which is no number".to_owned()),
            (None, Some(usual)) if !own_unit.is_empty() => {
                return Err(format!("whose unit is unknown or could be read in two ways; write one like {usual}"));
            }
            (None, Some(_)) if *is_of_a_format || number == 0.0 => wanted,
            (None, Some(_)) => {
                let heading = quoted(&suggestion(self.field));
                return Err(format!(
                    "which has no unit; write one after the number, or in the heading as in {heading}"
                ));
            }
        };
        // Dividing by a whole number keeps 35 ms the same float as 0.035 s.
        let value = if factor < wanted { number / (wanted / factor) } else { number * (factor / wanted) };
        if value.is_finite() { Ok(value) } else { Err("which is out of range".to_owned()) }
    }
}

fn is_no_value(cell: &str) -> bool {
    NO_VALUE.iter().any(|word| word.eq_ignore_ascii_case(cell))
}

fn suggestion(field: &Field) -> String {
    let heading = field.headings.first().unwrap_or(&field.name);
    match field.kind.usual_unit() {
        _ if field.is_of_a_format => field.name.clone(),
        Some(unit) => format!("{heading} ({unit})"),
        None => heading.clone(),
    }
}

/// The columns whose titles give a field, however many give the same one.
pub(super) fn recognise<'a>(titles: &[String], fields: &'a [Field]) -> Vec<Column<'a>> {
    let mut columns = Vec::new();
    for (at, text) in titles.iter().enumerate() {
        if text.len() <= MAX_TITLE_BYTES && text.contains(char::is_alphabetic) {
            let title = Title::of(text);
            let found = fields.iter().filter_map(|field| title.column_of(field, at));
            columns.extend(found.min_by_key(|column| !column.is_exact));
        }
    }
    columns
}

/// `Step (ms)` is `stepms`.
pub(super) fn key(text: &str) -> String {
    text.chars().filter(|&c| is_in_word(c)).flat_map(char::to_lowercase).collect()
}

fn is_in_word(character: char) -> bool {
    character.is_alphanumeric() || character == '%'
}

struct Title<'a> {
    text: &'a str,
    key: String,
    /// Where each word lies in the text. A capital after a small letter begins one.
    words: Vec<Range<usize>>,
}

/// A way to read a title.
struct Reading {
    /// The words that are not the unit, in lower case.
    name: Vec<String>,
    factor: Option<f64>,
}

impl<'a> Title<'a> {
    fn of(text: &'a str) -> Self {
        let text = text.char_indices().nth(MAX_NAME_CHARS).map_or(text, |(end, _)| &text[..end]);
        let mut words = Vec::<Range<usize>>::new();
        let mut previous = ' ';
        for (at, character) in text.char_indices() {
            let is_new_word =
                !is_in_word(previous) || character == '%' || (previous.is_lowercase() && character.is_uppercase());
            let end = at + character.len_utf8();
            match words.last_mut() {
                _ if !is_in_word(character) => {}
                Some(word) if !is_new_word => word.end = end,
                _ => words.push(at..end),
            }
            previous = character;
        }
        Self { text, key: key(text), words }
    }

    fn word(&self, place: &Range<usize>) -> String {
        self.text[place.clone()].to_lowercase()
    }

    fn column_of<'f>(&self, field: &'f Field, at: usize) -> Option<Column<'f>> {
        let mut first_words = field.headings.iter().filter_map(|heading| heading.split(' ').next());
        if !first_words.any(|word| self.key.contains(word)) {
            return None;
        }
        let is_heading = |name: String| field.headings.iter().any(|heading| heading.replace(' ', "") == name);
        for Reading { mut name, factor } in self.readings(field.kind) {
            name.retain(|word| factor.is_none() || word != "in");
            if is_heading(name.concat()) {
                // A plain `step` or `time` is as often a counter or a date.
                let is_vague = matches!(field.kind, Kind::Time | Kind::LongTime) && factor.is_none();
                return Some(Column { field, at, factor, is_exact: !is_vague });
            }
            name.retain(|word| !field.qualifiers.contains(word));
            if is_heading(name.concat()) {
                return Some(Column { field, at, factor, is_exact: false });
            }
        }
        None
    }

    /// With no unit, and with each run of words that is a unit of this kind.
    fn readings(&self, kind: Kind) -> Vec<Reading> {
        let mut units = Vec::new();
        for (first, word) in self.words.iter().enumerate() {
            // In `steps/s`, the seconds are no unit of the step.
            let before = self.text[..word.start].trim_end_matches([' ', '_']).to_lowercase();
            if !before.ends_with('/') && !before.ends_with("per") {
                units.extend(self.words[first..].iter().take(MAX_UNIT_WORDS).map(|last| word.start..last.end));
            }
        }
        // A unit may be joined to the last word, as in `stepms`. One letter is not enough, or `steps` would be a time.
        if let Some(last) = self.words.last().filter(|last| self.text[(*last).clone()].is_ascii()) {
            units.extend((last.start + 3..last.end.saturating_sub(1)).map(|start| start..last.end));
        }
        let mut readings = vec![Reading { name: self.words.iter().map(|it| self.word(it)).collect(), factor: None }];
        for unit in units {
            let text = &self.text[unit.clone()];
            let may_be_minimum = kind == Kind::Time && text.eq_ignore_ascii_case("min");
            if let Some(factor) = kind.unit_factor(text).filter(|_| !may_be_minimum) {
                let rest = format!("{} {}", &self.text[..unit.start], &self.text[unit.end..]);
                let rest = Title::of(&rest);
                readings
                    .push(Reading { name: rest.words.iter().map(|it| rest.word(it)).collect(), factor: Some(factor) });
            }
        }
        readings
    }

    /// Whether a column that gives no field for sure may be meant to give this one.
    fn hints_at(&self, field: &Field, cell: &str) -> bool {
        let words: Vec<_> = self.words.iter().map(|word| self.word(word)).collect();
        let is_mentioned = |hint: &String| match hint.len() {
            ..DISTINCTIVE_LETTERS => words.contains(hint),
            _ => self.key.contains(hint) || words.iter().any(|word| strsim::osa_distance(word, hint) <= 1),
        };
        if field.hints.iter().any(is_mentioned) {
            return true;
        }
        // Whatever its name, a column of sizes is likely to be a memory limit.
        if !field.hints.iter().any(|hint| hint == "memory") {
            return false;
        }
        let is_size = |unit: &str| unit.len() > 1 && Kind::Size.unit_factor(unit).is_some();
        let last_word = self.text.trim_end_matches([')', ']']).rsplit([' ', '_', '(', '[']).next();
        let (number, unit) = split_unit(cell);
        last_word.is_some_and(is_size) || (is_size(unit) && !number.contains(char::is_alphabetic))
    }
}
