//! Writing, reading and repairing traces. One binary holds these tests, since each binary is compiled and linked anew.

mod attempts;
mod common;
#[cfg(unix)]
mod crashes;
mod damage_is_never_silent;
mod reading;
mod released;
mod specification;
