//! How results are written as text: quantities with units, counted nouns, short names, paragraphs and tables.
//!
//! This crate knows nothing of graphs or of what a result means. It serves marey's analyzers, and changes without
//! notice.
#![forbid(unsafe_code)]

mod names;
mod nouns;
mod quantities;
mod terminal;

pub use names::{keep_end, keep_start, readable, width};
pub use nouns::{count, numbered};
pub use quantities::{bandwidth, bytes, from_to, percent, rate, time, with_prefix};
pub use terminal::{LINE_WIDTH, paragraph, table, table_of};
