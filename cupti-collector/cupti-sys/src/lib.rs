//! The part of CUPTI's activity API that marey uses, loaded at run time.
//!
//! The structs are those of the newest CUPTI. From 12.1 on, records have only grown at the tail, so an older
//! record is a prefix of them: take offsets from these types, and never read one whole.
#![cfg(target_os = "linux")]

#[allow(non_camel_case_types, non_snake_case, non_upper_case_globals, clippy::all, clippy::undocumented_unsafe_blocks)]
mod bindings;
mod driver;
mod library;
mod loader;

pub use bindings::*;
pub use driver::{DeviceProperties, Driver};
pub use library::{Cupti, Failure, version_name};
pub use loader::loaded_libraries;
