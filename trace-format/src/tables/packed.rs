//! A row as bytes, for this process's own scratch files: a word that gives each column's width, and then the values.
//!
//! A value takes 2, 4 or 8 bytes, and a null none. Neither direction branches on that, since it is hard to predict.

use crate::tables::cell::{Cell, Stored};

const WORD: usize = 8;
/// The word has two bits for each column.
const LONGEST: usize = WORD + 32 * WORD;

pub trait Packed: Sized {
    fn pack<T>(&self, take: impl FnOnce(&[u8]) -> T) -> T;
    fn unpack(bytes: &[u8]) -> Option<Self>;
}

pub(crate) struct Packer {
    bytes: [u8; LONGEST],
    length: usize,
    column: u32,
    width_codes: u64,
}

impl Packer {
    #[inline(always)]
    pub(crate) fn new() -> Self {
        Self { bytes: [0; LONGEST], length: WORD, column: 0, width_codes: 0 }
    }

    #[inline(always)]
    pub(crate) fn put<C: Cell>(&mut self, cell: C) {
        let stored = cell.store();
        let value = stored.to_bits().cast_signed();
        let code = 1 + u64::from(i16::try_from(value).is_err()) + u64::from(i32::try_from(value).is_err());
        let code = if stored == Stored::NULL { 0 } else { code };
        self.bytes[self.length..][..WORD].copy_from_slice(&value.to_le_bytes());
        self.length += width_of(code);
        self.width_codes |= code << (2 * self.column);
        self.column += 1;
    }

    #[inline(always)]
    pub(crate) fn finish(&mut self) -> &[u8] {
        self.bytes[..WORD].copy_from_slice(&self.width_codes.to_le_bytes());
        &self.bytes[..self.length]
    }
}

pub(crate) struct Unpacker<'a> {
    bytes: &'a [u8],
    /// How many of the values' bytes have been taken.
    taken: usize,
    width_codes: u64,
}

impl<'a> Unpacker<'a> {
    #[inline(always)]
    pub(crate) fn new(bytes: &'a [u8]) -> Option<Self> {
        Some(Self { bytes, taken: 0, width_codes: u64::from_le_bytes(*bytes.first_chunk()?) })
    }

    #[inline(always)]
    pub(crate) fn take<C: Cell>(&mut self) -> Option<C> {
        let width = width_of(self.width_codes & 0b11);
        self.width_codes >>= 2;
        self.taken += width;
        // This word ends where the value does. Shifting the value down from its top also restores the sign.
        let word = i64::from_le_bytes(*self.bytes.get(self.taken..)?.first_chunk()?);
        let value = word.wrapping_shr(8 * (WORD - width) as u32);
        Some(C::load(if width == 0 { Stored::NULL } else { Stored::from_bits(value.cast_unsigned()) }))
    }
}

/// In bytes.
#[inline(always)]
fn width_of(code: u64) -> usize {
    (1 << code) & !1
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::time::{Nanos, RankTime};
    use crate::tables::names::NameId;
    use crate::tables::schema::Kernel;

    #[test]
    fn values_on_the_edge_of_each_width_come_back() {
        let edges = [0, 1 << 15, 1 << 16, 1 << 31, 1 << 32, i64::MAX - 1];
        for value in edges.into_iter().flat_map(|edge| [edge - 1, edge, -edge, -edge - 1]) {
            let row = Kernel {
                start_ns: Some(RankTime(value)),
                duration_ns: Some(Nanos(-value)),
                device: Some((value as i32).max(i32::MIN + 1)),
                name: NameId((value as u32).min(u32::MAX - 1)),
                ..Kernel::default()
            };
            assert_eq!(row.pack(Kernel::unpack), Some(row));
            assert_eq!(row.pack(|bytes| Kernel::unpack(&bytes[..bytes.len() - 1])), None);
        }
    }
}
