//! The largest questions and answers whose arithmetic is safe.

use marey_format::internal::Nanos;

use super::error::{Error, refuse};

pub(crate) const MOST_RANKS: i64 = 1 << 20;
pub(crate) const MOST_SAMPLES: i64 = 1 << 40;
/// A hundred years. Sums of nanoseconds stop growing at 292.
pub(crate) const LONGEST: Nanos = Nanos(100 * 365 * 86_400 * 1_000_000_000);

/// Refuses a count that is not from 1 to `most`. `name` is such as "world size".
pub(crate) fn check_count(name: &str, count: i64, most: i64) -> Result<(), Error> {
    if !(1..=most).contains(&count) {
        refuse!("the {name} is {count}; it must be from 1 to {most}");
    }
    Ok(())
}

/// Refuses a result that is too long to be counted. `what` is such as "a step".
pub(crate) fn check_length(what: &str, length: Nanos) -> Result<(), Error> {
    if length > LONGEST {
        refuse!("{what} would take over 100 years; check the sizes, the rates and their units");
    }
    Ok(())
}
