//! JSON as profilers write it, which is often not JSON.
//!
//! `scan` checks structure only, and is fast. `mend` rewrites a value whose structure is broken. What is wrong inside
//! a string is left to `text`, which runs once for each distinct string.

pub(crate) mod decimal;
pub(crate) mod lanes;
pub(crate) mod mend;
pub(crate) mod scan;
pub(crate) mod text;
pub(crate) mod window;

pub(crate) const MAX_DEPTH: u32 = 64;
pub(crate) const MAX_STRING_BYTES: usize = 16 << 20;

/// Why a value could not be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stop {
    /// The bytes ended first.
    Incomplete,
    Malformed,
    TooDeep,
    LongString,
}
