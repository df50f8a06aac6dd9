//! The tables, in memory. `schema` declares them, with the macro in `declare`. Nothing here touches a file.

pub(crate) mod cell;
pub(crate) mod column;
pub(crate) mod declare;
pub(crate) mod kernel_class;
pub(crate) mod names;
pub(crate) mod null_columns;
pub(crate) mod packed;
pub(crate) mod schema;
pub(crate) mod step_summary;
