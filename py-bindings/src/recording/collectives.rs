//! The native kernels in front of c10d's operators, and what Python tells them of torch and of its groups.

use std::ffi::CString;

use marey_collector::internal::{
    self as collector, CollectiveCall, CollectiveOperator, CollectiveProbe, DispatchKeys, GroupOnDevice, Route,
};
use pyo3::prelude::*;

use super::words::carrier;
use crate::calling::to_python;

pub(super) fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(test_collective_hook, module)?)?;
    module.add_function(wrap_pyfunction!(hook_collectives, module)?)?;
    module.add_function(wrap_pyfunction!(unhook_collectives, module)?)?;
    module.add_function(wrap_pyfunction!(meet_group, module)?)?;
    module.add_function(wrap_pyfunction!(forget_group, module)?)?;
    module.add_function(wrap_pyfunction!(launch_collective, module)?)?;
    module.add_function(wrap_pyfunction!(collective_returned, module)?)?;
    module.add_function(wrap_pyfunction!(plugin_communicators, module)?)?;
    Ok(())
}

/// The fields of these three are those of the collector's types, and Python has named tuples for them.
#[derive(FromPyObject)]
struct Keys {
    backend_select: u16,
    unused: u16,
    later: u64,
    backend_bits: u32,
    routes: Vec<Vec<KeyRoute>>,
}

#[derive(FromPyObject)]
struct KeyRoute {
    key: u16,
    is_on_gpu: bool,
    is_dense: bool,
    is_meta: bool,
}

#[derive(FromPyObject)]
struct Operator {
    name: String,
    op: String,
    argument_count: usize,
    group_at: usize,
    payload_at: Option<usize>,
    peer_at: Option<usize>,
    tag_at: Option<usize>,
    blocks: bool,
}

#[pyfunction]
fn test_collective_hook(tensors: [usize; 2], group: usize, keys: Keys, call_probe: &Bound<PyAny>) -> PyResult<()> {
    let Keys { backend_select, unused, later, backend_bits, routes } = keys;
    let route = |KeyRoute { key, is_on_gpu, is_dense, is_meta }| Route { key, is_on_gpu, is_dense, is_meta };
    let routes = routes.into_iter().map(|backends| backends.into_iter().map(route).collect()).collect();
    let keys = DispatchKeys { backend_select, unused, later, backend_bits, routes };
    let call_probe = || call_probe.call0()?.is_truthy();
    collector::test_collective_hook(CollectiveProbe { tensors, group }, keys, call_probe)?.map_err(to_python)
}

#[pyfunction]
fn hook_collectives(operators: Vec<Operator>) -> PyResult<()> {
    let mut described = Vec::new();
    for Operator { name, op, argument_count, group_at, payload_at, peer_at, tag_at, blocks } in operators {
        let name = CString::new(name)?;
        described.push(CollectiveOperator { name, op, argument_count, group_at, payload_at, peer_at, tag_at, blocks });
    }
    collector::hook_collectives(described).map_err(to_python)
}

/// It may sleep for a moment, to see whether other threads make calls. Those need the GIL.
#[pyfunction]
fn unhook_collectives(py: Python) {
    py.detach(collector::unhook_collectives);
}

/// The carriers are those of its collectives, and of its sends and receives.
#[pyfunction]
fn meet_group(address: usize, is_on_gpu: bool, name: String, ranks: Vec<i32>, carriers: [String; 2]) -> PyResult<()> {
    let carriers = [carrier(&carriers[0])?, carrier(&carriers[1])?];
    collector::meet_group(address, is_on_gpu, GroupOnDevice { name, ranks, carriers });
    Ok(())
}

#[pyfunction]
fn forget_group(address: usize) {
    collector::forget_group(address);
}

/// This and the next stand in for the kernels where there is no torch, as in the tests of the GPU's sources. The
/// payload is the bytes and their type.
#[pyfunction]
fn launch_collective(
    op: &str,
    group: &str,
    payload: (i64, String),
    peer: Option<i32>,
    carried_by: &str,
    is_batched: bool,
) -> PyResult<()> {
    let (bytes, dtype) = (payload.0, payload.1.as_str());
    let carrier = carrier(carried_by)?;
    collector::launch_collective(&CollectiveCall { op, group, dtype, bytes, peer, tag: 0, carrier, is_batched });
    Ok(())
}

#[pyfunction]
fn collective_returned() {
    collector::collective_returned(collector::Carrier::Device, false);
}

#[pyfunction]
fn plugin_communicators() -> u64 {
    collector::plugin_communicators()
}
