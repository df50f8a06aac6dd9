//! The lists, dictionaries, numbers and strings that PyTorch dumps, from a pickle or from JSON.

mod document;
pub(super) mod json;
pub(super) mod pickle;

pub(super) use document::{Fault, Id, Value};
