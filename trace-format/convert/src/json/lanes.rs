//! Questions to 32 bytes at once. Each answer has a bit for each byte, the first byte's lowest.
//!
//! The vector instructions used here are those that every x86-64 and 64-bit Arm processor has. Keys, numbers and most
//! strings are too short to pay for a call that chooses wider ones.

use wide::u8x16;

pub(crate) const LANES: usize = 32;

#[derive(Clone, Copy, Default)]
pub(crate) struct Lanes([u8x16; 2]);

impl Lanes {
    /// `None` if fewer bytes are left.
    #[inline(always)]
    pub(crate) fn at(bytes: &[u8], offset: usize) -> Option<Self> {
        Some(Self::new(bytes.get(offset..offset + LANES)?.first_chunk()?))
    }

    #[inline(always)]
    pub(crate) fn new(bytes: &[u8; LANES]) -> Self {
        let halves = bytes.as_chunks().0;
        Self([u8x16::from(halves[0]), u8x16::from(halves[1])])
    }

    #[inline(always)]
    pub(crate) fn equal_to(self, other: Self) -> u32 {
        bits([0, 1].map(|half| self.0[half].simd_eq(other.0[half])))
    }

    #[inline(always)]
    pub(super) fn quotes_and_backslashes(self) -> u32 {
        bits(self.0.map(|half| half.simd_eq(u8x16::splat(b'"')) | half.simd_eq(u8x16::splat(b'\\'))))
    }

    #[inline(always)]
    pub(super) fn digits_and_points(self) -> u32 {
        bits(self.0.map(|half| {
            let value = half - u8x16::splat(b'0');
            value.min(u8x16::splat(9)).simd_eq(value) | half.simd_eq(u8x16::splat(b'.'))
        }))
    }
}

#[inline(always)]
fn bits([low, high]: [u8x16; 2]) -> u32 {
    low.to_bitmask() | high.to_bitmask() << 16
}
