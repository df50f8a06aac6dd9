//! One event, as the text of its fields.

use crate::json::Stop;
use crate::json::scan::{Scanner, unquoted};

/// A field that the event lacks is empty. Strings have their quotes.
#[derive(Default)]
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

impl<'a> Event<'a> {
    #[inline]
    pub(super) fn read(&mut self, scanner: &mut Scanner<'a>) -> Result<(), Stop> {
        self.args.clear();
        *self = Self { args: std::mem::take(&mut self.args), ..Self::default() };
        scanner.members(|key, scanner| {
            if key == b"args" && scanner.peek()? == b'{' {
                return scanner.members(|key, scanner| scanner.value().map(|value| self.args.push((key, value))));
            }
            let value = scanner.value()?;
            match key {
                b"ph" => self.phase = value,
                b"cat" => self.category = value,
                b"name" => self.name = value,
                b"pid" => self.process = value,
                b"tid" => self.thread = value,
                b"ts" => self.time = value,
                b"dur" => self.duration = value,
                b"marey" => self.origin = value,
                _ => {}
            }
            Ok(())
        })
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
