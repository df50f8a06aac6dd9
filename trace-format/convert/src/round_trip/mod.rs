//! What an exported JSON file holds so that it can be imported again with nothing lost. The export and its reader both
//! take it from here, and know nothing else of each other.

pub(crate) mod columns;
pub(crate) mod manifest;
