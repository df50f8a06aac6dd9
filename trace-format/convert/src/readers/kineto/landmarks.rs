//! Places in a file that can be recognised without knowing what came before, whatever its layout.

use super::event;
use crate::json::Stop;
use crate::json::scan::Scanner;

/// Those of the outermost object's keys that occur nowhere else.
const MEMBERS: &[&[u8]] = &[
    b"traceEvents",
    b"distributedInfo",
    b"baseTimeNanoseconds",
    b"deviceProperties",
    b"displayTimeUnit",
    b"traceName",
];
const LONGEST_KEY: usize = 64;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Landmark {
    Event,
    Member,
}

/// The first after the start of these bytes, and its offset.
pub(super) fn next(bytes: &[u8], is_among_events: bool) -> Option<(usize, Landmark)> {
    let found = memchr::memchr_iter(b'"', bytes).filter_map(|quote| at(bytes, quote));
    found.into_iter().find(|&(offset, landmark)| offset > 0 && (is_among_events || landmark == Landmark::Member))
}

/// Whether this quote is in a later event or member, rather than in a string that merely holds some JSON.
pub(super) fn is_beyond(bytes: &[u8], quote: usize) -> bool {
    at(bytes, quote).is_some_and(|(offset, landmark)| {
        let before = bytes[..offset].trim_ascii_end();
        landmark == Landmark::Member || before.strip_suffix(b",").unwrap_or(before).trim_ascii_end().ends_with(b"}")
    })
}

fn at(bytes: &[u8], quote: usize) -> Option<(usize, Landmark)> {
    let key = Scanner::new(&bytes[quote..bytes.len().min(quote + LONGEST_KEY)]).key().ok()?;
    if MEMBERS.contains(&key) {
        return Some((quote, Landmark::Member));
    }
    let before = bytes[..quote].trim_ascii_end().strip_suffix(b"{").filter(|_| event::is_key(key))?;
    (!before.trim_ascii_end().ends_with(b":")).then_some((before.len(), Landmark::Event))
}

/// Whether these bytes can follow an event.
pub(super) fn ends_event(after: &[u8], are_last: bool) -> Result<bool, Stop> {
    let look = || {
        let mut scanner = past_commas(after)?;
        match scanner.peek()? {
            b'{' => Ok(matches!(Scanner::new(&after[scanner.at + 1..]).peek()?, b'"' | b'}' | b',')),
            b']' => ends_member(&after[scanner.at + 1..], are_last),
            _ => Ok(false),
        }
    };
    or_end_of_file(look(), are_last)
}

/// Whether these bytes can follow a value of the outermost object.
pub(super) fn ends_member(after: &[u8], are_last: bool) -> Result<bool, Stop> {
    let look = || {
        let mut scanner = past_commas(after)?;
        if scanner.eat(b'}')? {
            return Ok(!b",]}\"".contains(&scanner.peek()?));
        }
        match scanner.key() {
            Err(Stop::Incomplete) => Err(Stop::Incomplete),
            key => Ok(key.is_ok()),
        }
    };
    or_end_of_file(look(), are_last)
}

/// Whether these last bytes close the list of events, as those of a file that was not cut short do.
pub(super) fn ends_file(bytes: &[u8]) -> bool {
    let without = |bytes: &'_ [u8], last: &[u8]| bytes.trim_ascii_end().strip_suffix(last).map(<[u8]>::len);
    let list = &bytes[..without(bytes, b"}").unwrap_or(bytes.len())];
    without(list, b"]").is_some_and(|length| without(&list[..length], b"}").is_some())
}

fn past_commas(bytes: &[u8]) -> Result<Scanner<'_>, Stop> {
    let mut scanner = Scanner::new(bytes);
    while scanner.eat(b',')? {}
    Ok(scanner)
}

fn or_end_of_file(seen: Result<bool, Stop>, are_last: bool) -> Result<bool, Stop> {
    if are_last { seen.or(Ok(true)) } else { seen }
}
