//! The parts of CUPTI and of the CUDA driver that marey uses, loaded at run time.
//!
//! bindgen's output is private. Every constant and every field that marey relies on is declared in `constants.rs` or
//! `records.rs`, which also list them, so that the tests can compare each with the headers of every supported CUPTI.
#![cfg(target_os = "linux")]

#[allow(non_camel_case_types, non_snake_case, non_upper_case_globals, dead_code, unreachable_pub)]
#[allow(clippy::all, clippy::undocumented_unsafe_blocks)]
mod bindings;
mod constants;
mod driver;
mod events;
mod library;
mod loader;
pub mod records;

pub use constants::*;
pub use driver::{DeviceProperties, Driver};
pub use events::{Context, Event, Events, Refusal, Stream};
pub use library::{Cupti, Failure, version_name};
pub use loader::loaded_libraries;
