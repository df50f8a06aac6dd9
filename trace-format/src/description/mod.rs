//! What a trace says besides its rows: who recorded, what was lost, and the model's graph. Nothing here reads rows.

pub(crate) mod cost_graph;
pub(crate) mod gaps;
pub(crate) mod memory;
pub(crate) mod model_graph;
pub(crate) mod os_process;
pub(crate) mod process;
#[doc(hidden)]
pub mod stored;
