//! A row as bytes, for this process's own scratch files: a bit for each column, and the values that are not null.

use crate::tables::cell::{Cell, Stored};

/// A table has at most 32 columns, of at most 8 bytes.
const LONGEST: usize = 4 + 32 * 8;

pub trait Packed: Sized {
    fn pack<T>(&self, take: impl FnOnce(&[u8]) -> T) -> T;
    fn unpack(bytes: &[u8]) -> Option<Self>;
}

pub(crate) struct Packer {
    bytes: [u8; LONGEST],
    length: usize,
    column: u32,
    present: u32,
}

impl Packer {
    #[inline(always)]
    pub(crate) fn new() -> Self {
        Self { bytes: [0; LONGEST], length: 4, column: 0, present: 0 }
    }

    #[inline(always)]
    pub(crate) fn put<C: Cell>(&mut self, cell: C) {
        let (stored, is_present) = (cell.store(), cell.store() != Stored::NULL);
        self.bytes[self.length..][..8].copy_from_slice(&stored.to_bits().to_le_bytes());
        self.length += usize::from(is_present) * size_of::<C::Stored>();
        self.present |= u32::from(is_present) << self.column;
        self.column += 1;
    }

    #[inline(always)]
    pub(crate) fn finish(&mut self) -> &[u8] {
        self.bytes[..4].copy_from_slice(&self.present.to_le_bytes());
        &self.bytes[..self.length]
    }
}

pub(crate) struct Unpacker<'a> {
    rest: &'a [u8],
    present: u32,
}

impl<'a> Unpacker<'a> {
    #[inline(always)]
    pub(crate) fn new(bytes: &'a [u8]) -> Option<Self> {
        bytes.split_first_chunk().map(|(&present, rest)| Self { rest, present: u32::from_le_bytes(present) })
    }

    #[inline(always)]
    pub(crate) fn take<C: Cell>(&mut self) -> Option<C> {
        let (is_present, mut bits) = (self.present & 1 == 1, [0; 8]);
        self.present >>= 1;
        if !is_present {
            return Some(C::load(Stored::NULL));
        }
        bits[..size_of::<C::Stored>()].copy_from_slice(self.rest.split_off(..size_of::<C::Stored>())?);
        Some(C::load(Stored::from_bits(u64::from_le_bytes(bits))))
    }
}
