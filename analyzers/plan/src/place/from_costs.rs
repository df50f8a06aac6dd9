//! A problem from a graph whose costs are given.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use fastrand::Rng;
use marey_format::internal::{CostEdge, CostGraph};
use marey_text::bytes;

use super::devices::{Defaults, DeviceSpec, MOST_DEVICES, note_unlimited};
use super::intervals::random_order;
use super::problem::{Device, Goal, MOST_BYTES, Node, Phase, Problem, Tensor};
use super::{Label, MOST_NODES, Objective, PlaceRequest, Placer};
use crate::{Error, Notes, refuse};

impl Placer {
    pub fn of_costs(graph: &CostGraph, request: &PlaceRequest) -> Result<Self, Error> {
        if !(1..=MOST_NODES).contains(&graph.nodes.len()) {
            refuse!("the graph has {} nodes; it must have from 1 to {MOST_NODES}", graph.nodes.len());
        }
        if request.microbatches.is_some() || request.devices.iter().any(|it| it.bandwidth_bytes_per_second.is_some()) {
            refuse!(
                "this graph gives each transfer's time and has no schedule, so a bandwidth and microbatches do not apply"
            );
        }
        let mut notes = Notes { warnings: request.warnings.clone(), ..Notes::default() };
        notes.warnings.extend_from_slice(&graph.warnings);
        if graph.nodes.iter().map(|node| node.bytes).sum::<f64>() > MOST_BYTES {
            refuse!("the nodes' sizes come to over {}; they must be in bytes", bytes(MOST_BYTES as i64));
        }
        // An edge's cost stands in for its bytes, and only a GPU pays it.
        let gpu = Device {
            is_cpu: false,
            speed: 1.0,
            memory_bytes: graph.gpu_bytes.unwrap_or(f64::INFINITY),
            byte_ns: 1.0,
            hop_ns: 0.0,
        };
        let cpu = Device { is_cpu: true, memory_bytes: f64::INFINITY, byte_ns: 0.0, ..gpu };
        let kinds = [("gpu", graph.gpus.unwrap_or(0)), ("cpu", graph.cpus * usize::from(graph.gpus.is_some()))];
        let own_count = kinds[0].1.saturating_add(kinds[1].1);
        if request.devices.is_empty() && own_count > MOST_DEVICES {
            refuse!(
                "`maxFPGAs` and `maxCPUs` come to {own_count} devices, and the limit is {MOST_DEVICES}; give --devices"
            );
        }
        let spec = |(kind, count): (&str, usize)| {
            vec![DeviceSpec { device: Some(kind.to_owned()), ..DeviceSpec::default() }; count]
        };
        let specs = if request.devices.is_empty() { kinds.map(spec).concat() } else { request.devices.clone() };
        let devices =
            Defaults { gpu, cpu, was_on_cpu: None, speed_of: &|_| None }.devices(&specs, &request.gpus, &mut notes)?;
        note_unlimited(&devices, |device| !device.is_cpu, &mut notes);
        if let Some(node) = graph.nodes.iter().find(|node| node.gpu_ns.is_none() && !devices.iter().any(|it| it.is_cpu))
        {
            refuse!("node {} runs on no GPU, and the devices have no CPU", node.id);
        }

        let order = sort(graph, request.objective == Objective::Latency)?;
        let (mut places, mut groups, mut labels, mut nodes) =
            (vec![0; order.len()], BTreeMap::new(), Vec::new(), Vec::new());
        for (place, &index) in order.iter().enumerate() {
            let (node, count) = (&graph.nodes[index], groups.len());
            let group = *groups.entry(node.colour.as_ref().ok_or(index)).or_insert(count);
            let phase = if node.is_backward { Phase::Backward } else { Phase::Forward };
            places[index] = place;
            nodes.push(Node {
                group,
                phase,
                time_ns: [node.gpu_ns, Some(node.cpu_ns)],
                resting_bytes: node.bytes,
                activation_bytes: 0.0,
                working_bytes: 0.0,
            });
            labels.push(Label { id: node.id.clone(), group, nodes: vec![place], is_layer: true });
        }
        let mut tensors = BTreeMap::new();
        for &CostEdge { source, target, cost_ns } in &graph.edges {
            let tensor =
                tensors.entry(source).or_insert(Tensor { source: places[source], consumers: Vec::new(), bytes: 0.0 });
            tensor.consumers.push(places[target]);
            tensor.bytes = tensor.bytes.max(cost_ns);
        }
        let goal = if request.objective == Objective::Latency { Goal::Latency } else { Goal::Load };
        if matches!(goal, Goal::Load) {
            notes.assume(
                "samples stream through, so that each takes the busiest device's time; a device may hold several parts",
            );
        }
        let problem = Problem::new(nodes, tensors.into_values().collect(), Vec::new(), devices, goal);
        // A file may list all its weights first, which is no order to split evenly or to learn from.
        let mut numbers = vec![0; problem.groups.len()];
        random_order(&problem, &mut Rng::with_seed(0)).into_iter().zip(0..).for_each(|(group, at)| numbers[group] = at);
        let nodes = problem.nodes.into_iter().map(|node| Node { group: numbers[node.group], ..node }).collect();
        let problem = Problem::new(nodes, problem.tensors, problem.shared, problem.devices, problem.goal);
        labels.iter_mut().for_each(|label| label.group = numbers[label.group]);
        labels.sort_by_key(|label| label.group);
        Ok(Self { problem, labels, model: None, objective: request.objective, notes })
    }
}

/// A topological order: as near as can be to the file's, or else with the longest remaining path first.
fn sort(graph: &CostGraph, by_urgency: bool) -> Result<Vec<usize>, Error> {
    let (mut after, mut before) = (vec![Vec::new(); graph.nodes.len()], vec![Vec::new(); graph.nodes.len()]);
    for edge in &graph.edges {
        after[edge.source].push(edge);
        before[edge.target].push(edge.source);
    }
    let by = |priority: &dyn Fn(usize) -> i64| {
        let mut waiting: Vec<_> = before.iter().map(Vec::len).collect();
        let entry = |node: usize| (priority(node), Reverse(node));
        let mut ready: BinaryHeap<_> = (0..waiting.len()).filter(|&node| waiting[node] == 0).map(entry).collect();
        let mut order = Vec::new();
        while let Some((_, Reverse(node))) = ready.pop() {
            order.push(node);
            for edge in &after[node] {
                waiting[edge.target] -= 1;
                ready.extend((waiting[edge.target] == 0).then(|| entry(edge.target)));
            }
        }
        (order, waiting)
    };
    let (order, waiting) = by(&|node| -i64::from(graph.nodes[node].is_backward));
    if let Some(stuck) = waiting.iter().position(|&count| count > 0) {
        // Every node that still waits does so for another, so a walk back must come round.
        let back = |&node: &usize| before[node].iter().copied().find(|&source| waiting[source] > 0);
        let inside = std::iter::successors(Some(stuck), back).nth(waiting.len()).unwrap_or(stuck);
        let mut cycle: Vec<_> =
            std::iter::successors(back(&inside), back).take_while(|&node| node != inside).chain([inside]).collect();
        cycle.reverse();
        let shown: Vec<_> = cycle.iter().chain([&inside]).take(12).map(|&node| graph.nodes[node].id.as_str()).collect();
        refuse!("the graph has a cycle of {} node(s), so none of them can start: {}", cycle.len(), shown.join(" -> "));
    }
    if !by_urgency {
        return Ok(order);
    }
    let mut remaining = vec![0.0; order.len()];
    for &node in order.iter().rev() {
        let rest = after[node].iter().map(|edge| edge.cost_ns + remaining[edge.target]).fold(0.0, f64::max);
        remaining[node] = rest + graph.nodes[node].gpu_ns.unwrap_or(graph.nodes[node].cpu_ns);
    }
    Ok(by(&|node| remaining[node] as i64).0)
}
