//! Records a CUDA program from inside, with no Python and no change to the program.
//!
//! `marey record` names this library in the variables by which CUDA's driver, NVTX and NCCL load their tools. The driver
//! starts the `recording`, `nvtx` turns ranges into spans and steps, and NCCL finds the collector's own plugin here.
//! The functions below are what the driver, `marey.h` and marey's Python package call.
#![cfg(target_os = "linux")]

mod nvtx;
mod recording;
mod settings;

use std::ffi::{CStr, c_char, c_int};

use marey_collector::internal::{self as collector, Scope, contain_panic};

/// CUDA's driver calls this once, from inside `cuInit`.
#[unsafe(export_name = "InitializeInjection")]
extern "C" fn on_start_of_cuda() -> c_int {
    contain_panic(recording::start_with_gpu);
    // Any other answer could fail the program's `cuInit`.
    1
}

#[unsafe(no_mangle)]
extern "C" fn marey_injected_step() {
    contain_panic(recording::end_step);
}

/// Returns the key that ends the span. A kind that is null or unknown gives an annotation.
///
/// # Safety
/// Each argument must be null or a C string.
#[unsafe(no_mangle)]
unsafe extern "C" fn marey_injected_begin(name: *const c_char, kind: *const c_char) -> u64 {
    // SAFETY: the caller's promise.
    let [name, kind] = [name, kind].map(|text| unsafe { text.as_ref().map_or(c"", |text| CStr::from_ptr(text)) });
    let mut key = 0;
    contain_panic(|| {
        recording::start();
        let scope = Scope::of_kind(&kind.to_string_lossy()).unwrap_or(Scope::Annotation);
        key = collector::begin(&name.to_string_lossy(), scope);
    });
    key
}

#[unsafe(no_mangle)]
extern "C" fn marey_injected_end(key: u64) {
    contain_panic(|| collector::end(key, Scope::Annotation));
}

/// Leaves the process to the recorder of marey's Python package. Returns whether the program has started CUDA.
#[unsafe(no_mangle)]
extern "C" fn marey_injected_give_way() -> bool {
    contain_panic(recording::give_way);
    recording::has_cuda_started()
}
