//! Rewrites one broken value as well-formed JSON.
//!
//! Where quotes were not escaped, any quote may be the end of its string. So this tries the nearest, and goes back for
//! the next whenever the rest of the value makes no sense.

use super::text::{decode, quoted};
use super::{MAX_DEPTH, MAX_STRING_BYTES, Stop};

/// What the dialect knows, which tells a right reading from one that merely parses.
pub(crate) struct Expectations<'a> {
    /// Whether the quote at this offset belongs to what comes after the value, so that no string reaches past it.
    pub is_beyond: &'a dyn Fn(usize) -> bool,
    /// Whether the value may end at this offset, having been read as this JSON.
    pub may_end: &'a EndTest<'a>,
    /// Whether the outermost object may have this key.
    pub may_have: &'a dyn Fn(&[u8]) -> bool,
}

type EndTest<'a> = dyn Fn(usize, &[u8]) -> Result<bool, Stop> + 'a;

#[derive(Clone, Copy, PartialEq)]
enum Next {
    Key,
    Colon,
    Value,
    Element,
    Separator,
}

#[derive(Clone, Copy)]
struct Place {
    at: usize,
    next: Next,
    depth: u32,
    /// A bit for each open container, innermost lowest: set for a list.
    lists: u128,
}

/// A string whose end is still open to doubt.
struct Choice {
    /// The place at the string's first byte.
    place: Place,
    /// How much JSON had been written before the string.
    written: usize,
    /// No quote before this offset is left to try.
    tried_until: usize,
}

struct Mender<'a> {
    bytes: &'a [u8],
    expectations: &'a Expectations<'a>,
    json: Vec<u8>,
    place: Place,
    choices: Vec<Choice>,
    effort: usize,
}

/// Returns the JSON, and how many bytes it stands for. `Incomplete` asks for more bytes, unless these are the last.
/// The work done is taken from `budget`, and none is done without it.
pub(crate) fn mend(
    bytes: &[u8],
    are_last: bool,
    expectations: &Expectations,
    budget: &mut usize,
) -> Result<(Vec<u8>, usize), Stop> {
    let place = Place { at: 0, next: Next::Value, depth: 0, lists: 0 };
    let mut mender = Mender { bytes, expectations, json: Vec::new(), place, choices: Vec::new(), effort: 0 };
    let outcome = mender.search(are_last, *budget);
    *budget = budget.saturating_sub(mender.effort);
    outcome.map(|()| (mender.json, mender.place.at))
}

impl Mender<'_> {
    fn search(&mut self, are_last: bool, budget: usize) -> Result<(), Stop> {
        let mut outcome = Ok(false);
        let mut furthest = 0;
        loop {
            furthest = furthest.max(self.place.at);
            // Readings multiply with each doubtful string, so a hopeless value gets a share in line with its length.
            if self.effort >= budget.min(256 * furthest + (1 << 16)) {
                return Err(Stop::Malformed);
            }
            self.effort += 1;
            outcome = match outcome {
                Ok(true) => return Ok(()),
                Ok(false) => self.advance(),
                Err(Stop::Incomplete) if !are_last => return Err(Stop::Incomplete),
                Err(_) => match self.choices.pop() {
                    Some(choice) => self.end_string(choice),
                    None => return Err(Stop::Malformed),
                },
            };
        }
    }

    /// Reads one token. True once the value is whole.
    fn advance(&mut self) -> Result<bool, Stop> {
        let Place { next, depth, lists, .. } = self.place;
        if (next, depth) == (Next::Separator, 0) {
            self.effort += self.json.len();
            let may_end = (self.expectations.may_end)(self.place.at, &self.json)?;
            return if may_end { Ok(true) } else { Err(Stop::Malformed) };
        }
        let before = self.place.at;
        let is_in_list = lists & 1 == 1;
        self.place.at = self.bytes.len() - self.bytes[before..].trim_ascii_start().len();
        self.effort += self.place.at - before;
        let byte = *self.bytes.get(self.place.at).ok_or(Stop::Incomplete)?;
        match (next, byte) {
            (Next::Key | Next::Element | Next::Separator, b',') => {
                self.step(None, if is_in_list { Next::Element } else { Next::Key });
            }
            (Next::Key | Next::Element | Next::Separator, b'}' | b']') if is_in_list == (byte == b']') => {
                self.place.depth = depth - 1;
                self.place.lists = lists >> 1;
                self.step(Some(byte), Next::Separator);
            }
            // A missing comma. After a string it would be just as likely that the string goes on.
            (Next::Separator, b'"') if !is_in_list && self.place.at > before && !self.json.ends_with(b"\"") => {
                self.place.next = Next::Key;
            }
            (Next::Colon, b':') => self.step(Some(byte), Next::Value),
            (Next::Value, b',' | b'}') => {
                self.json.extend(b"null");
                self.place.next = Next::Separator;
            }
            (Next::Key | Next::Value | Next::Element, b'"') => {
                self.separate();
                self.place.at += 1;
                return self.end_string(Choice {
                    place: self.place,
                    written: self.json.len(),
                    tried_until: self.place.at,
                });
            }
            (Next::Value | Next::Element, b'{' | b'[') if depth < MAX_DEPTH => {
                self.separate();
                self.place.depth = depth + 1;
                self.place.lists = lists << 1 | u128::from(byte == b'[');
                self.step(Some(byte), if byte == b'[' { Next::Element } else { Next::Key });
            }
            (Next::Value | Next::Element, _) => self.read_word(is_in_list)?,
            _ => return Err(Stop::Malformed),
        }
        Ok(false)
    }

    fn step(&mut self, written: Option<u8>, next: Next) {
        self.json.extend(written);
        self.place.at += 1;
        self.place.next = next;
    }

    fn separate(&mut self) {
        if !matches!(self.json.last(), None | Some(b'{' | b'[' | b':')) {
            self.json.push(b',');
        }
    }

    /// Ends the string at the next quote that has not been tried.
    fn end_string(&mut self, Choice { place, written, tried_until }: Choice) -> Result<bool, Stop> {
        let is_key = place.next == Next::Key;
        let mut end = tried_until;
        loop {
            let found = memchr::memchr(b'"', &self.bytes[end..]);
            self.effort += found.unwrap_or(self.bytes.len() - end) / 16 + 1;
            end += found.ok_or(Stop::Incomplete)?;
            if end - place.at > MAX_STRING_BYTES || (self.expectations.is_beyond)(end) {
                return Err(Stop::Malformed);
            }
            match self.bytes[end + 1..].trim_ascii_start().first() {
                Some(b':') if is_key => break,
                Some(b',' | b'}' | b']') | None if !is_key => break,
                _ => end += 1,
            }
        }
        let inside = match &self.bytes[place.at..end] {
            [b'"', doubled @ .., b'"'] => doubled,
            inside => inside,
        };
        self.effort += inside.len();
        self.choices.push(Choice { place, written, tried_until: end + 1 });
        self.place = Place { at: end + 1, next: if is_key { Next::Colon } else { Next::Separator }, ..place };
        if is_key && place.depth == 1 && !(self.expectations.may_have)(inside) {
            return Err(Stop::Malformed);
        }
        self.json.truncate(written);
        self.json.extend(quoted(&decode(inside).text).bytes());
        Ok(false)
    }

    /// A number, or a word without quotes.
    fn read_word(&mut self, is_in_list: bool) -> Result<(), Stop> {
        let rest = &self.bytes[self.place.at..];
        let belongs = |at: usize| match rest[at] {
            // In an object only a key can follow a true comma.
            b',' => !is_in_list && at > 0 && rest.get(at + 1).is_none_or(u8::is_ascii_digit),
            byte => byte.is_ascii_alphanumeric() || b"+-._()#".contains(&byte),
        };
        let length = (0..rest.len()).find(|&at| !belongs(at)).ok_or(Stop::Incomplete)?;
        self.effort += length;
        let word = String::from_utf8_lossy(&rest[..length]);
        let number = without_locale(&word);
        let lower = word.trim_start_matches(['-', '+']).to_ascii_lowercase();
        let json = match lower.as_str() {
            _ if word.is_empty() => return Err(Stop::Malformed),
            _ if number.parse::<serde_json::Number>().is_ok() => number,
            "true" | "false" => lower,
            "null" | "none" | "nan" | "nan(ind)" | "inf" | "infinity" => "null".to_owned(),
            _ => quoted(&word),
        };
        self.separate();
        self.json.extend(json.bytes());
        self.place.at += length;
        self.place.next = Next::Separator;
        Ok(())
    }
}

/// The last mark is the decimal point, unless it is one of several alike, which can only group thousands.
fn without_locale(word: &str) -> String {
    let point = word.rfind(['.', ',']).filter(|&last| !word[..last].contains(&word[last..=last]));
    let unmarked = |(at, character)| match character {
        '.' | ',' => (Some(at) == point).then_some('.'),
        other => Some(other),
    };
    word.char_indices().filter_map(unmarked).collect()
}
