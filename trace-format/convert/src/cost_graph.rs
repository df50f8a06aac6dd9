//! The graphs of the public placement benchmark (msr-fiddle/dnn-partitioning), where "FPGA" is any accelerator.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Value, json};

use crate::Error;
use crate::import::input::read_whole;

const MOST_MIB: u64 = 64;
const NS_PER_MS: f64 = 1e6;

/// In the form that the planner takes, with indices for ids and nanoseconds for milliseconds.
pub fn read_cost_graph(path: &Path) -> Result<Value, Error> {
    let bad = |reason: String| Error::BadFile { place: path.display().to_string(), reason };
    let graph = serde_json::from_slice(&read_whole(path, MOST_MIB)?)
        .map_err(|error| bad(format!("it is not JSON: {error}")))?;
    convert(&graph).map_err(bad)
}

fn convert(graph: &Value) -> Result<Value, String> {
    let list = |key: &str| {
        let remedy = "give a graph of the placement benchmark, or a trace that was recorded with --graph";
        graph[key].as_array().ok_or(format!("it has no list of `{key}`; {remedy}"))
    };
    let (mut nodes, mut indices) = (Vec::new(), BTreeMap::new());
    for (index, node) in list("nodes")?.iter().enumerate() {
        let id = label(&node["id"]).ok_or(format!("node number {} has no `id`", index + 1))?;
        let amount = |key| amount(node, key, &format!("node {id}"));
        if indices.insert(id.clone(), index).is_some() {
            return Err(format!("two nodes have the id {id}"));
        }
        let is_supported = flag(&node["supportedOnFpga"]).unwrap_or(true);
        nodes.push(json!({
            "id": id,
            "gpu_ns": if is_supported { Some(amount("fpgaLatency")? * NS_PER_MS) } else { None },
            "cpu_ns": amount("cpuLatency")? * NS_PER_MS,
            "bytes": amount("size")?,
            "is_backward": flag(&node["isBackwardNode"]).unwrap_or(false),
            "colour": label(&node["colorClass"]),
        }));
    }
    let edge = |(index, edge): (usize, &Value)| {
        let whose = format!("edge number {}", index + 1);
        let end = |key: &str| {
            let known = label(&edge[key]).and_then(|id| indices.get(&id));
            known.ok_or_else(|| format!("{whose} has the `{key}` {}, which is no node", edge[key]))
        };
        Ok(
            json!({"source": end("sourceId")?, "target": end("destId")?, "cost_ns": amount(edge, "cost", &whose)? * NS_PER_MS}),
        )
    };
    let edges = list("edges")?.iter().enumerate().map(edge).collect::<Result<Vec<_>, String>>()?;
    let optional = |key| (!graph[key].is_null()).then(|| amount(graph, key, "the graph")).transpose();
    Ok(json!({
        "nodes": nodes,
        "edges": edges,
        "gpus": optional("maxFPGAs")?.map(|count| count as u64),
        "cpus": optional("maxCPUs")?.map_or(1, |count| count as u64),
        "gpu_bytes": optional("maxSizePerFPGA")?,
    }))
}

fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.trim().parse().ok())
}

fn amount(owner: &Value, key: &str, whose: &str) -> Result<f64, String> {
    let found = number(&owner[key]).filter(|amount| (0.0..1e18).contains(amount));
    found.ok_or_else(|| format!("the `{key}` of {whose} is {}; it must be a number, at least 0", owner[key]))
}

/// `7`, `7.0` and `"7"` are the same.
fn label(value: &Value) -> Option<String> {
    match value {
        Value::Number(number) if !number.is_f64() => Some(number.to_string()),
        _ => value.as_str().map(str::to_owned).or_else(|| value.as_f64().map(|number| number.to_string())),
    }
}

fn flag(value: &Value) -> Option<bool> {
    let written = || value.as_str()?.to_ascii_lowercase().parse().ok();
    value.as_bool().or_else(written).or_else(|| number(value).map(|number| number != 0.0))
}
