//! How results are written as text: quantities with units, counted nouns, paragraphs and tables.
//!
//! This crate knows nothing of graphs or of what a result means. It serves marey's analyzers, and changes without notice.
#![forbid(unsafe_code)]

mod nouns;
mod quantities;
mod terminal;

pub use nouns::{count, numbered};
pub use quantities::{bandwidth, bytes, from_to, percent, rate, time};
pub use terminal::{paragraph, table, table_of};
