//! The Chrome JSON of torch.profiler and of JAX: the file's outline, and the way back onto it after damage.

mod ahead;
mod calls;
mod event;
mod exported;
mod header;
mod jax;
mod landmarks;
mod layouts;
mod names;
mod rows;
mod well_formed;

use std::io::Read;
use std::path::Path;

use marey_format::stored::{FILE_CORRUPT, FILE_CUT_SHORT};

use crate::base::error::Error;
use crate::json::mend::{Expectations, mend};
use crate::json::scan::Scanner;
use crate::json::text::compact;
use crate::json::window::{MAX_ITEM_BYTES, Window};
use crate::json::{MAX_DEPTH, MAX_STRING_BYTES, Stop};
use crate::round_trip::manifest;
use crate::stage::Stage;
use ahead::{Ahead, Stretch};
use event::Event;
use header::Header;
use landmarks::Landmark;
use layouts::Layouts;
use rows::{Memos, Rows};
use well_formed::{pass_comma, read_well_formed};

const MORE_AFTER: &str = "its file goes on after the end of the trace, and that was not read";

/// Work that mending may take: this much, and then this much for each byte read.
const MENDING_BUDGET: usize = 1 << 24;
const MENDING_BUDGET_PER_BYTE: usize = 32;

/// Whether a file that starts with these bytes is torch.profiler's. `None` if more of it may tell.
pub(crate) fn recognises(head: &[u8]) -> Option<bool> {
    let has = |key: &str| memchr::memmem::find(head, format!("\"{key}\"").as_bytes()).is_some();
    let mut scanner = Scanner::new(head);
    match scanner.peek() {
        Ok(b'{') => {
            ["traceEvents", "schemaVersion", "deviceProperties", manifest::KEY].into_iter().any(has).then_some(true)
        }
        Ok(b'[') => (has("ph") && has("ts")).then_some(true),
        Ok(_) => Some(false),
        Err(_) => None,
    }
}

/// Adds no capture if the file has no list of events.
pub(crate) fn read(path: &Path, source: impl Read + Send, stage: &mut Stage, threads: usize) -> Result<(), Error> {
    stage.add_capture();
    let mut memos = Memos::default();
    let mut reader = Reader {
        path,
        window: Window::new(Ahead::new(source, stage, threads)),
        rows: Rows::new(stage, &mut memos),
        header: Header::default(),
        layouts: Layouts::default(),
        effort: 0,
    };
    let opening = reader.scan(|bytes, _| {
        let mut scanner = Scanner::new(bytes);
        scanner.peek().map(|byte| (scanner.at + 1, byte))
    })?;
    let is_bare_list = opening == Ok(b'[');
    let mut place = if is_bare_list { Place::Events } else { Place::Header };
    let mut has_events = false;
    let is_whole = loop {
        has_events |= place == Place::Events;
        place = match place {
            Place::Header => reader.read_member()?,
            Place::Events => reader.read_events()?,
            Place::AfterEvents if !is_bare_list => Place::Header,
            Place::AfterEvents | Place::End => break true,
            Place::Cut => break false,
        };
    };
    let has_more = is_whole && reader.scan(|bytes, _| Scanner::new(bytes).peek().map(|_| (0, ())))?.is_ok();
    let Reader { window, mut rows, mut header, .. } = reader;
    let exported = std::mem::take(&mut rows.exported);
    let manifest = header.manifest.take();
    if rows.tally.has_steps_of_several_processes {
        return Err(Error::refused(path, "it merges the steps of several processes; give each rank's own file"));
    }
    let id = rows.finish();
    if !has_events {
        stage.captures.clear();
        return Ok(());
    }
    header.describe(stage, id, is_whole);
    let warnings = &mut stage.capture(id).process.warnings;
    if !is_whole {
        warnings.push(FILE_CUT_SHORT.to_owned());
    } else if has_more {
        warnings.push(MORE_AFTER.to_owned());
    } else if window.is_corrupt {
        warnings.push(FILE_CORRUPT.to_owned());
    }
    exported.finish(manifest.as_deref(), stage, id).map_err(|reason| Error::refused(path, reason))
}

/// Where in the file's outline the reader is.
#[derive(Clone, Copy, PartialEq)]
enum Place {
    Header,
    Events,
    AfterEvents,
    End,
    Cut,
}

struct Reader<'a, R> {
    path: &'a Path,
    window: Window<Ahead<R>>,
    rows: Rows<'a>,
    header: Header,
    layouts: Layouts,
    /// The work spent on mending so far.
    effort: usize,
}

impl<R: Read + Send> Reader<'_, R> {
    /// Reads one member of the outermost object.
    fn read_member(&mut self) -> Result<Place, Error> {
        let key = self.scan(|bytes, _| {
            let mut scanner = Scanner::new(bytes);
            let mut commas = 0;
            while scanner.eat(b',')? {
                commas += 1;
            }
            let key = if scanner.eat(b'}')? { None } else { Some(scanner.key()?.to_vec()) };
            let opens_events = key.as_deref() == Some(b"traceEvents") && scanner.eat(b'[')?;
            Ok((scanner.at, (commas > usize::from(key.is_some()), key, opens_events)))
        })?;
        let (has_stray_comma, key, opens_events) = match key {
            Ok(found) => found,
            Err(stop) => return self.recover(stop, Place::Header),
        };
        self.rows.tally.mended += u64::from(has_stray_comma);
        if opens_events {
            return Ok(Place::Events);
        }
        let Some(key) = key else { return Ok(Place::End) };
        let scanned = self.scan(|bytes, are_last| {
            let mut scanner = Scanner::new(bytes);
            let value = scanner.value()?;
            let ends = landmarks::ends_member(&bytes[scanner.at..], are_last)?;
            ends.then(|| (scanner.at, value.to_vec())).ok_or(Stop::Malformed)
        })?;
        let is_broken = scanned.is_err();
        let value = match scanned {
            Ok(value) => value,
            Err(stop) => match self.mend(landmarks::ends_member, |_| true, b"")? {
                Some(value) => value,
                None => return self.recover(stop, Place::Header),
            },
        };
        let value = compact(&value);
        self.rows.tally.mended += u64::from(is_broken || value.is_mended);
        self.header.note(&key, &value.text);
        Ok(Place::Header)
    }

    /// Reads all events up to and with the next that is in doubt.
    fn read_events(&mut self) -> Result<Place, Error> {
        loop {
            let offset = self.window.offset;
            self.window.source.is_parsing = self.rows.takes_pieces();
            if let Some(Stretch { place, piece, tally }) = self.window.source.take_stretch_at(offset)
                && self.rows.takes_pieces()
            {
                self.rows.absorb(piece, tally);
                let unread = self.window.jump_to(place.end);
                self.window.source.pass_over(unread);
                continue;
            }
            let until = self.window.source.next_start(offset).map_or(usize::MAX, |start| (start - offset) as usize);
            let (read, stop) =
                read_well_formed(self.window.bytes(), &mut self.layouts, &mut self.rows, |start, _| start < until);
            self.window.consume(read);
            match stop {
                _ if read >= until => {}
                Stop::Incomplete if !self.window.is_last => self.grow()?,
                _ => return self.read_in_doubt(),
            }
        }
    }

    fn read_in_doubt(&mut self) -> Result<Place, Error> {
        let first = self.scan(|bytes, _| {
            let mut scanner = Scanner::new(bytes);
            scanner.peek().map(|byte| (scanner.at + usize::from(b",]".contains(&byte)), byte))
        })?;
        match first {
            Ok(b']') => return Ok(Place::AfterEvents),
            Ok(b',') => self.rows.tally.mended += 1,
            Ok(_) => return self.read_event_in_doubt(),
            Err(_) => return Ok(Place::Cut),
        }
        Ok(Place::Events)
    }

    fn read_event_in_doubt(&mut self) -> Result<Place, Error> {
        let as_it_is = self.scan(|bytes, are_last| {
            let mut scanner = Scanner::new(bytes);
            let mut event = Event::default();
            event.read(&mut scanner)?;
            let ends = landmarks::ends_event(&bytes[scanner.at..], are_last)?;
            ends.then(|| (0, (bytes[..scanner.at].to_vec(), event.has_time()))).ok_or(Stop::Malformed)
        })?;
        // An event with no time may be the first half of one whose name holds a quote and a brace.
        let mended = match as_it_is {
            Ok((_, true)) | Err(Stop::Incomplete) => None,
            _ => self.mend(landmarks::ends_event, event::is_key, b"\"ts\":")?,
        };
        let (json, is_mended) = match (mended, as_it_is) {
            (Some(json), _) => (json, true),
            (None, Ok((json, _))) => {
                self.window.consume(json.len());
                (json, false)
            }
            (None, Err(Stop::Incomplete)) => return self.recover(Stop::Incomplete, Place::Events),
            (None, Err(stop)) => match self.mend(landmarks::ends_event, |_| true, b"\"ph\":")? {
                Some(json) => (json, true),
                None => return self.recover(stop, Place::Events),
            },
        };
        let has_separator = self.scan(|bytes, are_last| {
            let mut scanner = Scanner::new(bytes);
            let is_there = scanner.peek()? != b'{';
            match pass_comma(&mut scanner) {
                // A file that ends after its comma is cut short, and no worse.
                Err(Stop::Incomplete) if !are_last => Err(Stop::Incomplete),
                Err(Stop::Malformed) => Ok((0, is_there)),
                _ => Ok((scanner.at, is_there)),
            }
        })?;
        let mut event = Event::default();
        match event.read(&mut Scanner::new(&json)) {
            Ok(()) => self.rows.add(&event, is_mended || has_separator == Ok(false)),
            Err(_) => self.rows.tally.unreadable += 1,
        }
        Ok(Place::Events)
    }

    /// Consumes the value that comes next, if it has a reading that holds `needed` and ends where it should.
    fn mend(
        &mut self,
        ends: fn(&[u8], bool) -> Result<bool, Stop>,
        may_have: fn(&[u8]) -> bool,
        needed: &[u8],
    ) -> Result<Option<Vec<u8>>, Error> {
        let allowed = MENDING_BUDGET + MENDING_BUDGET_PER_BYTE * self.window.offset as usize;
        let mut budget = allowed.saturating_sub(self.effort);
        let mended =
            self.scan(|bytes, are_last| {
                let expectations = Expectations {
                    is_beyond: &|quote| landmarks::is_beyond(bytes, quote),
                    may_end: &|end, json| {
                        Ok(ends(&bytes[end..], are_last)? && memchr::memmem::find(json, needed).is_some())
                    },
                    may_have: &may_have,
                };
                mend(bytes, are_last, &expectations, &mut budget).map(|(json, length)| (length, json))
            })?;
        self.effort = allowed - budget;
        Ok(mended.ok())
    }

    /// Gives up on what comes next, and skips to the next thing that is known.
    fn recover(&mut self, stop: Stop, from: Place) -> Result<Place, Error> {
        match stop {
            Stop::TooDeep => return Err(self.past_limit(&format!("values nest over {MAX_DEPTH} deep"))),
            Stop::LongString => {
                return Err(self.past_limit(&format!("a string is over {} MiB", MAX_STRING_BYTES >> 20)));
            }
            Stop::Incomplete | Stop::Malformed => {}
        }
        let found = self.scan(|bytes, _| landmarks::next(bytes, from == Place::Events).ok_or(Stop::Incomplete))?;
        let is_closed = stop == Stop::Malformed && landmarks::ends_file(self.window.bytes());
        self.rows.tally.unreadable += u64::from(found.is_ok() || is_closed);
        Ok(match found {
            Ok(Landmark::Event) => Place::Events,
            Ok(Landmark::Member) => Place::Header,
            Err(_) if is_closed => {
                self.window.consume(self.window.bytes().len());
                Place::End
            }
            Err(_) => Place::Cut,
        })
    }

    /// Gives `read` the unread bytes, and more of them for as long as it asks and there are any. It returns how many
    /// to consume.
    fn scan<T>(
        &mut self,
        mut read: impl FnMut(&[u8], bool) -> Result<(usize, T), Stop>,
    ) -> Result<Result<T, Stop>, Error> {
        loop {
            match read(self.window.bytes(), self.window.is_last) {
                Ok((count, found)) => {
                    self.window.consume(count);
                    return Ok(Ok(found));
                }
                Err(Stop::Incomplete) if !self.window.is_last => self.grow()?,
                Err(stop) => return Ok(Err(stop)),
            }
        }
    }

    fn grow(&mut self) -> Result<(), Error> {
        if self.window.bytes().len() >= MAX_ITEM_BYTES {
            return Err(self.past_limit(&format!("one event is over {} MiB", MAX_ITEM_BYTES >> 20)));
        }
        self.rows.check()?;
        self.window.grow().map_err(Error::io(self.path))
    }

    fn past_limit(&self, what: &str) -> Error {
        let offset = self.window.offset;
        Error::refused(self.path, format!("after byte {offset}, {what}, which is the limit; no profiler writes that"))
    }
}
