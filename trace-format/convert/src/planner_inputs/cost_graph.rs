//! The graphs of the public placement benchmark (msr-fiddle/dnn-partitioning), where "FPGA" is any accelerator.
//!
//! The graph, its nodes and its edges are read as rows of tables are, one object at a time.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use marey_format::internal::{CostEdge, CostGraph, CostNode};
use serde::de::{self, DeserializeOwned, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use crate::base::error::Error;
use crate::base::input::read_whole;
use crate::planner_inputs::sheet::{Field, Kind, MAX_COLUMNS, RecordReader, quoted};

const MAX_MIB: u64 = 64;
const MAX_NODES: usize = 20_000;
const MAX_EDGES: usize = 500_000;
const NS_PER_MS: f64 = 1e6;
const MAX_AMOUNT: f64 = 1e18;

/// Ids become indices, and milliseconds nanoseconds.
pub fn read_cost_graph(path: &Path) -> Result<CostGraph, Error> {
    let bytes = read_whole(path, MAX_MIB)?;
    let file = path.display().to_string();
    convert(&file, &bytes).map_err(|reason| Error::BadFile { place: file, reason })
}

fn convert(file: &str, bytes: &[u8]) -> Result<CostGraph, String> {
    #[derive(Deserialize)]
    struct Limits {
        #[serde(rename = "maxFPGAs")]
        gpus: Option<i64>,
        #[serde(rename = "maxCPUs")]
        cpus: Option<i64>,
        #[serde(rename = "maxSizePerFPGA")]
        gpu_bytes: Option<f64>,
    }
    let mut graph: Object =
        serde_json::from_slice(bytes).map_err(|error| format!("it is not a graph in JSON: {error}"))?;
    let listed_nodes = graph.take_list("nodes", MAX_NODES)?;
    let listed_edges = graph.take_list("edges", MAX_EDGES)?;
    let fields = [
        field("maxFPGAs", Kind::Whole, &["fpgas", "gpus", "devices"]),
        field("maxCPUs", Kind::Whole, &["cpus"]),
        field("maxSizePerFPGA", Kind::Size, &["size", "memory", "mem", "capacity"]),
    ];
    let mut reader = RecordReader::new(&fields, "key");
    let limits: Limits = graph.read(&mut reader)?;
    let mut warnings = Vec::from_iter(reader.warning(file));
    let nodes = read_nodes(file, &listed_nodes, &mut warnings)?;
    let edges = read_edges(file, &listed_edges, &nodes, &mut warnings)?;
    let checked = |key, value: Option<f64>| value.map(|value| amount(key, "the graph", Some(value))).transpose();
    Ok(CostGraph {
        gpus: checked("maxFPGAs", limits.gpus.map(|count| count as f64))?.map(|count| count as usize),
        cpus: checked("maxCPUs", limits.cpus.map(|count| count as f64))?.map_or(1, |count| count as usize),
        gpu_bytes: checked("maxSizePerFPGA", limits.gpu_bytes)?,
        nodes,
        edges,
        warnings,
    })
}

fn read_nodes(file: &str, listed: &[&RawValue], warnings: &mut Vec<String>) -> Result<Vec<CostNode>, String> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Written {
        id: Option<String>,
        fpga_latency: Option<f64>,
        cpu_latency: Option<f64>,
        size: Option<f64>,
        supported_on_fpga: Option<bool>,
        is_backward_node: Option<bool>,
        color_class: Option<String>,
    }
    let fields = [
        field("id", Kind::Text, &[]),
        field("fpgaLatency", Kind::Time, &[]),
        field("cpuLatency", Kind::Time, &[]),
        field("size", Kind::Size, &["memory"]),
        field("supportedOnFpga", Kind::Flag, &["supported"]),
        field("isBackwardNode", Kind::Flag, &["backward"]),
        field("colorClass", Kind::Text, &["color", "colour"]),
        // The format has these for people, and they change no placement.
        field("name", Kind::Text, &[]),
        field("layerId", Kind::Text, &[]),
    ];
    let mut reader = RecordReader::new(&fields, "key");
    let mut nodes = Vec::new();
    for (number, text) in (1..).zip(listed) {
        let node: Written = read_object(text, &mut reader).map_err(|why| format!("node number {number}: {why}"))?;
        let id = node.id.ok_or_else(|| format!("node number {number} has no `id`"))?;
        let whose = format!("node {id}");
        let gpu_ns = match node.supported_on_fpga {
            Some(false) => None,
            _ => Some(amount("fpgaLatency", &whose, node.fpga_latency)? * NS_PER_MS),
        };
        nodes.push(CostNode {
            id,
            gpu_ns,
            cpu_ns: amount("cpuLatency", &whose, node.cpu_latency)? * NS_PER_MS,
            bytes: amount("size", &whose, node.size)?,
            is_backward: node.is_backward_node.unwrap_or(false),
            colour: node.color_class,
        });
    }
    warnings.extend(reader.warning(&format!("{file}, nodes")));
    Ok(nodes)
}

fn read_edges(
    file: &str,
    listed: &[&RawValue],
    nodes: &[CostNode],
    warnings: &mut Vec<String>,
) -> Result<Vec<CostEdge>, String> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Written {
        source_id: Option<String>,
        dest_id: Option<String>,
        cost: Option<f64>,
    }
    let mut indices = BTreeMap::new();
    for (index, node) in nodes.iter().enumerate() {
        if indices.insert(&node.id, index).is_some() {
            return Err(format!("two nodes have the id {}", node.id));
        }
    }
    let fields = [
        field("sourceId", Kind::Text, &[]),
        field("destId", Kind::Text, &[]),
        field("cost", Kind::Time, &[]),
        // The cost is the time that these bytes take.
        field("size", Kind::Text, &[]),
    ];
    let mut reader = RecordReader::new(&fields, "key");
    let mut edges = Vec::new();
    for (number, text) in (1..).zip(listed) {
        let whose = format!("edge number {number}");
        let edge: Written = read_object(text, &mut reader).map_err(|why| format!("{whose}: {why}"))?;
        let end = |key: &str, id: Option<String>| {
            let id = id.ok_or_else(|| format!("{whose} has no `{key}`"))?;
            indices.get(&id).copied().ok_or_else(|| format!("{whose} has the `{key}` {id}, which is no node"))
        };
        edges.push(CostEdge {
            source: end("sourceId", edge.source_id)?,
            target: end("destId", edge.dest_id)?,
            cost_ns: amount("cost", &whose, edge.cost)? * NS_PER_MS,
        });
    }
    warnings.extend(reader.warning(&format!("{file}, edges")));
    Ok(edges)
}

/// The format's times are milliseconds, and its sizes bytes.
fn field(name: &str, kind: Kind, hints: &[&str]) -> Field {
    Field {
        name: name.to_owned(),
        kind,
        headings: vec![name.to_lowercase()],
        hints: hints.iter().map(|&hint| hint.to_owned()).collect(),
        unit: (kind == Kind::Time).then(|| "ms".to_owned()),
        is_of_a_format: true,
        ..Field::default()
    }
}

fn amount(key: &str, whose: &str, value: Option<f64>) -> Result<f64, String> {
    match value {
        Some(value) if (0.0..MAX_AMOUNT).contains(&value) => Ok(value),
        Some(value) if value < 0.0 => Err(format!("the `{key}` of {whose} is {value}; it must be at least 0")),
        Some(value) => Err(format!("the `{key}` of {whose} is {value:e}, which is out of range")),
        None => Err(format!("{whose} has no `{key}`")),
    }
}

fn read_object<T: DeserializeOwned>(text: &RawValue, reader: &mut RecordReader) -> Result<T, String> {
    match serde_json::from_str::<Object>(text.get()) {
        Ok(object) => object.read(reader),
        Err(_) => Err(format!("{} is no object of up to {MAX_COLUMNS} keys", quoted(text.get()))),
    }
}

/// Its values stay text until they are wanted, since a tree of them would take a hundred times the file's size.
struct Object<'a> {
    keys: Vec<String>,
    values: Vec<&'a RawValue>,
}

impl<'a> Object<'a> {
    fn take_list(&mut self, key: &str, most: usize) -> Result<Vec<&'a RawValue>, String> {
        let is_key = |other: &String| other.trim().eq_ignore_ascii_case(key);
        let missing = || {
            format!(
                "it has no list of `{key}`; give a graph of the placement benchmark, or a trace that was recorded with --graph"
            )
        };
        let at = self.keys.iter().position(is_key).ok_or_else(missing)?;
        self.keys.remove(at);
        if self.keys.iter().any(is_key) {
            return Err(format!("it has two lists of `{key}`; join them"));
        }
        let text = self.values.remove(at).get();
        // Items that are ignored take no memory, so they are counted first.
        let count = serde_json::from_str::<Vec<de::IgnoredAny>>(text).map_err(|_| missing())?.len();
        if count > most {
            return Err(format!("it has {count} {key}, which is over the limit of {most}"));
        }
        serde_json::from_str(text).map_err(|_| missing())
    }

    fn read<T: DeserializeOwned>(&self, reader: &mut RecordReader) -> Result<T, String> {
        let cells: Vec<_> = self.values.iter().map(|value| cell(value.get())).collect();
        let row = reader.read(&self.keys, &cells)?;
        serde_json::from_value(row.into()).map_err(|error| error.to_string())
    }
}

/// As a table would have it, so that the ids `7`, `7.0` and `"7"` are the same.
fn cell(json: &str) -> String {
    if json == "null" {
        return String::new();
    }
    if json.starts_with('"') {
        return serde_json::from_str::<String>(json).map_or(json.to_owned(), |text| text.trim().to_owned());
    }
    match json.parse::<f64>() {
        Ok(number) if json.contains(['.', 'e', 'E']) && number.fract() == 0.0 && number.abs() < MAX_AMOUNT => {
            number.to_string()
        }
        _ => json.to_owned(),
    }
}

impl<'a> Deserialize<'a> for Object<'a> {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self { keys: Vec::new(), values: Vec::new() })
    }
}

impl<'a> Visitor<'a> for Object<'a> {
    type Value = Self;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("an object")
    }

    fn visit_map<M: MapAccess<'a>>(mut self, mut map: M) -> Result<Self, M::Error> {
        while let Some((key, value)) = map.next_entry()? {
            if self.keys.len() == MAX_COLUMNS {
                return Err(de::Error::custom(format!("an object is over the limit of {MAX_COLUMNS} keys")));
            }
            self.keys.push(key);
            self.values.push(value);
        }
        Ok(self)
    }
}
