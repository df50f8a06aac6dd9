//! A model's graph with its costs given, as the converter reads it from the placement benchmark and the planner takes
//! it.

#[derive(Debug)]
pub struct CostGraph {
    pub nodes: Vec<CostNode>,
    pub edges: Vec<CostEdge>,
    /// The devices that the graph was meant for, and the memory of each GPU.
    pub gpus: Option<usize>,
    pub cpus: usize,
    pub gpu_bytes: Option<f64>,
    pub warnings: Vec<String>,
}

#[derive(Debug)]
pub struct CostNode {
    pub id: String,
    /// `None` if no GPU can run the node.
    pub gpu_ns: Option<f64>,
    pub cpu_ns: f64,
    pub bytes: f64,
    pub is_backward: bool,
    /// Nodes of one colour share a device.
    pub colour: Option<String>,
}

/// `source` and `target` are indices into [`CostGraph::nodes`].
#[derive(Debug)]
pub struct CostEdge {
    pub source: usize,
    pub target: usize,
    /// The time that the source's result takes to reach another device.
    pub cost_ns: f64,
}
