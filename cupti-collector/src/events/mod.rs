//! What sources report, as plain data. These types are all that the assembler knows of any source, so none of them may
//! name a vendor's type.

pub(crate) mod device;
pub(crate) mod host;
pub(crate) mod labels;
