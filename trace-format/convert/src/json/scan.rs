//! Steps through well-formed JSON without decoding or copying any of it.

use super::lanes::Lanes;
use super::{MAX_DEPTH, MAX_STRING_BYTES, Stop};

#[derive(Clone, Copy)]
pub(crate) struct Scanner<'a> {
    bytes: &'a [u8],
    pub at: usize,
}

impl<'a> Scanner<'a> {
    pub(crate) fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, at: 0 }
    }

    /// The next byte that is not white space.
    #[inline(always)]
    pub(crate) fn peek(&mut self) -> Result<u8, Stop> {
        loop {
            match *self.bytes.get(self.at).ok_or(Stop::Incomplete)? {
                b' ' | b'\n' | b'\r' | b'\t' => self.at += 1,
                byte => return Ok(byte),
            }
        }
    }

    #[inline(always)]
    pub(crate) fn eat(&mut self, wanted: u8) -> Result<bool, Stop> {
        let is_there = self.peek()? == wanted;
        self.at += usize::from(is_there);
        Ok(is_there)
    }

    #[inline(always)]
    pub(crate) fn expect(&mut self, wanted: u8) -> Result<(), Stop> {
        if self.eat(wanted)? { Ok(()) } else { Err(Stop::Malformed) }
    }

    /// Reads up to and with a key's colon, and returns what is between its quotes.
    #[inline(always)]
    pub(crate) fn key(&mut self) -> Result<&'a [u8], Stop> {
        self.expect(b'"')?;
        let start = self.at;
        self.finish_string()?;
        let key = &self.bytes[start..self.at - 1];
        self.expect(b':').map(|()| key)
    }

    /// Calls `member` with each key of an object. It must read the value.
    #[inline(always)]
    pub(crate) fn members(
        &mut self,
        mut member: impl FnMut(&'a [u8], &mut Self) -> Result<(), Stop>,
    ) -> Result<(), Stop> {
        self.expect(b'{')?;
        if self.eat(b'}')? {
            return Ok(());
        }
        loop {
            member(self.key()?, self)?;
            if !self.eat(b',')? {
                return self.expect(b'}');
            }
        }
    }

    /// The text of any value, a string with its quotes.
    #[inline(always)]
    pub(crate) fn value(&mut self) -> Result<&'a [u8], Stop> {
        let first = self.peek()?;
        let start = self.at;
        self.skip(first, 0)?;
        Ok(&self.bytes[start..self.at])
    }

    #[inline(always)]
    fn skip_next(&mut self, depth: u32) -> Result<(), Stop> {
        let first = self.peek()?;
        self.skip(first, depth)
    }

    /// Passes the value that starts here, with the byte `first`.
    #[inline(always)]
    fn skip(&mut self, first: u8, depth: u32) -> Result<(), Stop> {
        match first {
            b'"' => {
                self.at += 1;
                self.finish_string()
            }
            b'0'..=b'9' | b'-' => self.skip_number(),
            _ => {
                // On a copy, so that the caller's position can stay in a register.
                let mut copy = *self;
                let outcome = copy.skip_other(depth);
                self.at = copy.at;
                outcome
            }
        }
    }

    #[inline(always)]
    fn skip_number(&mut self) -> Result<(), Stop> {
        if let Some(lanes) = Lanes::at(self.bytes, self.at) {
            self.at += lanes.digits_and_points().trailing_ones() as usize;
        }
        while matches!(
            *self.bytes.get(self.at).ok_or(Stop::Incomplete)?,
            b'0'..=b'9' | b'.' | b'-' | b'+' | b'e' | b'E'
        ) {
            self.at += 1;
        }
        Ok(())
    }

    fn skip_other(&mut self, depth: u32) -> Result<(), Stop> {
        let word: &[u8] = match self.peek()? {
            b'[' | b'{' if depth == MAX_DEPTH => return Err(Stop::TooDeep),
            b'{' => return self.members(|_, value| value.skip_next(depth + 1)),
            b'[' => {
                self.at += 1;
                if self.eat(b']')? {
                    return Ok(());
                }
                loop {
                    self.skip_next(depth + 1)?;
                    if !self.eat(b',')? {
                        return self.expect(b']');
                    }
                }
            }
            b't' => b"true",
            b'f' => b"false",
            _ => b"null",
        };
        let rest = &self.bytes[self.at..];
        if rest.starts_with(word) {
            self.at += word.len();
            return Ok(());
        }
        Err(if word.starts_with(rest) { Stop::Incomplete } else { Stop::Malformed })
    }

    #[inline(always)]
    fn finish_string(&mut self) -> Result<(), Stop> {
        if let Some(lanes) = Lanes::at(self.bytes, self.at) {
            let end = self.at + lanes.quotes_and_backslashes().trailing_zeros() as usize;
            if self.bytes.get(end) == Some(&b'"') {
                self.at = end + 1;
                return Ok(());
            }
        }
        self.at = end_of_long_string(self.bytes, self.at)?;
        Ok(())
    }
}

/// Where a string that begins at `start` has ended. memchr uses the widest vectors that the processor has.
fn end_of_long_string(bytes: &[u8], start: usize) -> Result<usize, Stop> {
    let mut at = start;
    loop {
        let rest = bytes.get(at..).ok_or(Stop::Incomplete)?;
        at += memchr::memchr2(b'"', b'\\', rest).unwrap_or(rest.len());
        if at - start > MAX_STRING_BYTES {
            return Err(Stop::LongString);
        }
        if *bytes.get(at).ok_or(Stop::Incomplete)? == b'"' {
            return Ok(at + 1);
        }
        at += 2;
    }
}

/// A value's text without its quotes, if it has any.
#[inline]
pub(crate) fn unquoted(value: &[u8]) -> &[u8] {
    match value {
        [b'"', inside @ .., b'"'] => inside,
        other => other,
    }
}
