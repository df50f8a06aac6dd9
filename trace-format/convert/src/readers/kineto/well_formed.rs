//! The quick way through a list of events, which ends at the first that is in any doubt.

use super::event::Event;
use super::layouts::Layouts;
use super::rows::Rows;
use crate::json::Stop;
use crate::json::scan::Scanner;

/// Adds events for as long as they are in no doubt, and `is_wanted` with their offset. Returns how many bytes they
/// took, and what was wrong with the next.
#[inline]
pub(super) fn read_well_formed(
    bytes: &[u8],
    layouts: &mut Layouts,
    rows: &mut Rows,
    is_wanted: impl Fn(usize, &Event) -> bool,
) -> (usize, Stop) {
    let mut scanner = Scanner::new(bytes);
    let mut event = Event::default();
    loop {
        let start = scanner.at;
        let read = layouts.read(&bytes[start..], &mut event);
        match read.map(|length| scanner.at += length).and_then(|()| pass_comma(&mut scanner)) {
            Ok(()) if event.has_time() && is_wanted(start, &event) => rows.add(&event, false),
            outcome => return (start, outcome.err().unwrap_or(Stop::Malformed)),
        }
    }
}

/// Passes what separates two events. It stops before the bracket that ends their list.
#[inline]
pub(super) fn pass_comma(scanner: &mut Scanner) -> Result<(), Stop> {
    let has_comma = scanner.eat(b',')?;
    let expected = if has_comma { b'{' } else { b']' };
    if scanner.peek()? == expected { Ok(()) } else { Err(Stop::Malformed) }
}
