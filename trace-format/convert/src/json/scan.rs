//! Steps through well-formed JSON without decoding or copying any of it.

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
        self.peek()?;
        let start = self.at;
        self.skip(0)?;
        Ok(&self.bytes[start..self.at])
    }

    #[inline(always)]
    fn skip(&mut self, depth: u32) -> Result<(), Stop> {
        match self.peek()? {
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
        loop {
            // Eight digits at a time: a byte is one if neither it nor six more has other high bits than 3.
            while let Some(word) = self.word() {
                let others =
                    ((word & each(0xF0)) ^ each(0x30)) | ((word.wrapping_add(each(6)) & each(0xF0)) ^ each(0x30));
                self.at += others.trailing_zeros() as usize / 8;
                if others != 0 {
                    break;
                }
            }
            match *self.bytes.get(self.at).ok_or(Stop::Incomplete)? {
                b'0'..=b'9' | b'.' | b'-' | b'+' | b'e' | b'E' => self.at += 1,
                _ => return Ok(()),
            }
        }
    }

    fn skip_other(&mut self, depth: u32) -> Result<(), Stop> {
        let word: &[u8] = match self.peek()? {
            b'[' | b'{' if depth == MAX_DEPTH => return Err(Stop::TooDeep),
            b'{' => return self.members(|_, value| value.skip(depth + 1)),
            b'[' => {
                self.at += 1;
                if self.eat(b']')? {
                    return Ok(());
                }
                loop {
                    self.skip(depth + 1)?;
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

    /// Most strings are a few bytes long, so this beats a call to memchr.
    #[inline(always)]
    fn finish_string(&mut self) -> Result<(), Stop> {
        let start = self.at;
        loop {
            while let Some(word) = self.word() {
                let found = zero_bytes(word ^ each(b'"')) | zero_bytes(word ^ each(b'\\'));
                self.at += found.trailing_zeros() as usize / 8;
                if found != 0 {
                    break;
                }
            }
            if self.at - start > MAX_STRING_BYTES {
                return Err(Stop::LongString);
            }
            let byte = *self.bytes.get(self.at).ok_or(Stop::Incomplete)?;
            self.at += 1 + usize::from(byte == b'\\');
            if byte == b'"' {
                return Ok(());
            }
        }
    }

    #[inline(always)]
    fn word(&self) -> Option<u64> {
        Some(u64::from_le_bytes(*self.bytes.get(self.at..)?.first_chunk()?))
    }
}

pub(super) const fn each(byte: u8) -> u64 {
    u64::from_le_bytes([byte; 8])
}

/// The lowest bit that is set marks the first zero byte.
#[inline(always)]
fn zero_bytes(word: u64) -> u64 {
    word.wrapping_sub(each(1)) & !word & each(0x80)
}

/// A value's text without its quotes, if it has any.
#[inline]
pub(crate) fn unquoted(value: &[u8]) -> &[u8] {
    match value {
        [b'"', inside @ .., b'"'] => inside,
        other => other,
    }
}
