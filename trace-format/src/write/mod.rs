//! One process's rows on their way to the disk: appended to journals, which are then sealed into Parquet parts. Nothing
//! here looks at another process's files.

pub(crate) mod append;
pub(crate) mod encode;
pub(crate) mod seal;
