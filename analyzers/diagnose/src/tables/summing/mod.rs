//! Adds up a table's facts by the keys that the caller chose. Nothing here knows any one table.

mod figures;
mod groups;
mod keys;
mod request;

pub(crate) use figures::{ByteCount, Figures, Sample, Throughput};
pub(crate) use groups::{GroupIndex, Groups, Row};
pub(crate) use keys::{Key, Label};
pub(crate) use request::{Request, Spec};
