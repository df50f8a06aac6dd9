//! `marey._native`. It is private: the Python package around it is the interface.
//!
//! `calling` is how any call crosses from Python and back, and `trace` is what most calls take. Each of the other
//! modules offers one family of calls, and imports only from those two and from `allocator`.

mod allocator;
mod analysis;
mod calling;
mod exporting;
mod importing;
mod live;
mod plan;
#[cfg(target_os = "linux")]
mod recording;
mod tables;
mod trace;

use pyo3::prelude::*;

#[pymodule(name = "_native")]
fn native(module: &Bound<PyModule>) -> PyResult<()> {
    // A panic is caught where it crosses into Python or C, and reported from there.
    if std::env::var_os("MAREY_TRACEBACK").is_none() {
        std::panic::set_hook(Box::new(|_| {}));
    }
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    analysis::register(module)?;
    calling::register(module)?;
    exporting::register(module)?;
    importing::register(module)?;
    live::register(module)?;
    plan::register(module)?;
    tables::register(module)?;
    trace::register(module)?;
    #[cfg(target_os = "linux")]
    recording::register(module)?;
    Ok(())
}
