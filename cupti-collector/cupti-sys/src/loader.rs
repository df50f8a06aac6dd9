//! What the dynamic loader has loaded, and why it could not load something.

use std::path::PathBuf;

/// The files whose code is mapped into this process, the program included, in the order of their addresses.
pub fn loaded_libraries() -> Vec<PathBuf> {
    let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
    let mut libraries = Vec::new();
    for line in String::from_utf8_lossy(&maps).lines() {
        let is_code = line.split(' ').nth(1).is_some_and(|permissions| permissions.contains('x'));
        if is_code && let Some(start) = line.find('/') {
            libraries.push(PathBuf::from(&line[start..]));
        }
    }
    libraries.dedup();
    // A driver may map its device as code.
    libraries.retain(|path| path.is_file());
    libraries
}

/// The loader's own words, which name the missing symbol. The error itself says only "dlsym failed".
pub(crate) fn reason(error: &libloading::Error) -> String {
    std::error::Error::source(error).unwrap_or(error).to_string()
}
