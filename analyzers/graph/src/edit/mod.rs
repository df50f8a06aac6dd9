//! What a rank's time goes to, and the changes to it that a replay can price.
//!
//! These are plain data, which can be sent to another machine. They know nothing of the graphs that they are applied
//! to.

mod costs;
mod job_edits;
mod process_edit;
mod shortening;

pub use costs::{Break, Cost, Costs};
pub use job_edits::{AddedMember, AddedTransfer, Edits, Price};
pub use process_edit::{Hook, ProcessEdit};
pub(crate) use shortening::Shortenings;
