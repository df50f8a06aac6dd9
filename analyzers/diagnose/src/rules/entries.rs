//! The rules' entries in the manual. Each is the comment at the top of a rule's file, which `build.rs` copies.
//!
//! An entry is Markdown, in three parts:
//!
//! 1. The rule's kind in backticks, a colon, one sentence that says what is wrong, and what to do about it.
//! 2. A `diff` block of Python: the code before and after the fix. The tests run both sides.
//! 3. How the rule finds and prices its cause. `marey explain` prints this too, and `docs/rules.md` leaves it out.

/// Those of the rules in `job`.
pub const BOTTLENECK_ENTRIES: &[&str] = include!(concat!(env!("OUT_DIR"), "/job_entries.rs"));
/// Those of the rules in `rank`. Several rules may have one cause.
pub const STRAGGLER_ENTRIES: &[&str] = include!(concat!(env!("OUT_DIR"), "/rank_entries.rs"));
