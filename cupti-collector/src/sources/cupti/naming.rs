//! Names for device work.

use std::ffi::{CStr, CString, c_char, c_int};
use std::mem::ManuallyDrop;
use std::sync::LazyLock;

/// Copies are named as torch.profiler names them, so that traces from both can be compared.
pub(super) fn copy_name(direction: u8, memory: [u8; 2]) -> String {
    const DIRECTIONS: &[&str] = &["", "HtoD", "DtoH", "HtoA", "AtoH", "AtoA", "AtoD", "DtoA", "DtoD", "HtoH", "PtoP"];
    const MEMORY: &[&str] =
        &["Unknown", "Pageable", "Pinned", "Device", "Array", "Managed", "Device Static", "Managed Static"];
    let [from, to] = memory.map(|kind| MEMORY.get(usize::from(kind)).unwrap_or(&MEMORY[0]));
    format!("Memcpy {} ({from} -> {to})", DIRECTIONS.get(usize::from(direction)).unwrap_or(&DIRECTIONS[0]))
}

type Demangle = unsafe extern "C" fn(*const c_char, *mut c_char, *mut usize, *mut c_int) -> *mut c_char;

/// Uses the C++ library's own demangler, which torch has loaded, so that names are spelt as in torch.profiler.
pub(super) fn demangle(mangled: &[u8]) -> Option<String> {
    static DEMANGLE: LazyLock<Option<Demangle>> = LazyLock::new(load_demangler);
    if !mangled.starts_with(b"_Z") {
        return None;
    }
    let mangled = CString::new(mangled).ok()?;
    // SAFETY: given no buffer, it returns null or a C string from `malloc`, which is freed once copied.
    unsafe {
        let name = (*DEMANGLE)?(mangled.as_ptr(), std::ptr::null_mut(), std::ptr::null_mut(), &mut 0);
        let text = name.as_ref().map(|name| CStr::from_ptr(name).to_string_lossy().into_owned());
        libc::free(name.cast());
        text
    }
}

fn load_demangler() -> Option<Demangle> {
    // SAFETY: the signature is the C++ ABI's, and the library is never closed, so the function stays mapped.
    unsafe {
        let library = ManuallyDrop::new(libloading::Library::new("libstdc++.so.6").ok()?);
        Some(*library.get("__cxa_demangle").ok()?)
    }
}
