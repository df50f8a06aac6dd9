//! Whole imports and exports. One binary holds these tests, since each binary is compiled and linked anew, and a unit
//! test that imported a file would have the whole crate compiled a second time.

mod changed_exports_and_dumps_never_panic;
mod exports;
mod kineto;
