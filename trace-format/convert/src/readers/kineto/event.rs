//! One event, as the text of its fields.

use crate::json::Stop;
use crate::json::scan::{Scanner, unquoted};

/// A field that the event lacks is empty. Strings have their quotes.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Event<'a> {
    pub phase: &'a [u8],
    pub category: &'a [u8],
    pub name: &'a [u8],
    pub process: &'a [u8],
    pub thread: &'a [u8],
    pub time: &'a [u8],
    pub duration: &'a [u8],
    /// Only in marey's own exports.
    pub origin: &'a [u8],
    /// Keys without their quotes.
    pub args: Vec<(&'a [u8], &'a [u8])>,
}

/// Whether Chrome's format gives an event this key.
pub(super) fn is_key(key: &[u8]) -> bool {
    matches!(key, b"ph" | b"cat" | b"name" | b"pid" | b"tid" | b"ts" | b"dur" | b"args" | b"id" | b"s" | b"bp")
        || key == b"marey"
}

/// Where a value goes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Field {
    Phase,
    Category,
    Name,
    Process,
    Thread,
    Time,
    Duration,
    Origin,
    Argument,
    Nowhere,
}

impl<'a> Event<'a> {
    pub(super) fn read(&mut self, scanner: &mut Scanner<'a>) -> Result<(), Stop> {
        self.read_observed(scanner, |_, _, _| {})
    }

    /// Shows each key and value to `observe`.
    pub(super) fn read_observed(
        &mut self,
        scanner: &mut Scanner<'a>,
        mut observe: impl FnMut(Field, &'a [u8], &'a [u8]),
    ) -> Result<(), Stop> {
        self.clear();
        let mut take = |field, key, value| {
            observe(field, key, value);
            self.set(field, key, value);
        };
        scanner.members(|key, scanner| {
            let field = match key {
                b"args" if scanner.peek()? == b'{' => {
                    return scanner.members(|key, scanner| scanner.value().map(|it| take(Field::Argument, key, it)));
                }
                b"ph" => Field::Phase,
                b"cat" => Field::Category,
                b"name" => Field::Name,
                b"pid" => Field::Process,
                b"tid" => Field::Thread,
                b"ts" => Field::Time,
                b"dur" => Field::Duration,
                b"marey" => Field::Origin,
                _ => Field::Nowhere,
            };
            scanner.value().map(|value| take(field, key, value))
        })
    }

    #[inline(always)]
    pub(super) fn clear(&mut self) {
        self.args.clear();
        [self.phase, self.category, self.name, self.process, self.thread, self.time, self.duration, self.origin] =
            [&[]; 8];
    }

    #[inline(always)]
    pub(super) fn set(&mut self, field: Field, key: &'a [u8], value: &'a [u8]) {
        match field {
            Field::Phase => self.phase = value,
            Field::Category => self.category = value,
            Field::Name => self.name = value,
            Field::Process => self.process = value,
            Field::Thread => self.thread = value,
            Field::Time => self.time = value,
            Field::Duration => self.duration = value,
            Field::Origin => self.origin = value,
            Field::Argument => self.args.push((key, value)),
            Field::Nowhere => {}
        }
    }

    /// Metadata needs none.
    #[inline]
    pub(super) fn has_time(&self) -> bool {
        !self.time.is_empty() || unquoted(self.phase) == b"M"
    }

    pub(super) fn arg(&self, key: &str) -> Option<&'a [u8]> {
        self.args.iter().find(|(found, _)| *found == key.as_bytes()).map(|&(_, value)| value)
    }
}
