//! Whole imports. One binary holds these tests, since each binary is compiled and linked anew.

mod changed_exports_and_dumps_never_panic;
mod kineto;
