//! A rank's graph under one edit, reduced to the moments that other ranks can see.

use std::ops::Range;

use marey_format::internal::{NameId, Nanos, RankTime};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::costs::{Cost, Costs, Edit, Edits, scaled};
use crate::device::Work;
use crate::hooks::Anchor;
use crate::nesting::ContextId;
use crate::observed::Observed;
use crate::rank_graph::{CallNodes, Edge, Lane, RankGraph, StepNodes};

/// A moment that depends on more of the kept ones than this is kept too.
const MOST_ANCHORS: usize = 3;

/// Communication points, step ends and the points where many paths meet, with the longest delays between them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Skeleton {
    /// As recorded.
    pub(crate) times: Vec<RankTime>,
    /// What each node is in the whole graph.
    pub(crate) origins: Vec<u32>,
    pub(crate) delays: Vec<Delay>,
    pub(crate) call_nodes: Vec<CallNodes>,
    pub(crate) step_nodes: Vec<StepNodes>,
    /// For each of the edit's hooks, a node and the time between that and the hook.
    pub(crate) hooks: Vec<Option<(usize, Nanos)>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Delay {
    pub from: usize,
    pub to: usize,
    pub length: Nanos,
}

impl Skeleton {
    pub fn node_count(&self) -> usize {
        self.times.len()
    }
}

/// The kept nodes that a moment depends on, each with the longest delay from there.
#[derive(Clone, Copy, Default)]
struct Anchors {
    count: u32,
    nodes: [u32; MOST_ANCHORS],
    delays: [Nanos; MOST_ANCHORS],
}

impl RankGraph {
    /// With `keeps_all` it is the whole graph in a skeleton's form, to test the reduction against.
    pub(crate) fn reduce(&self, observed: &Observed, edits: &Edits, part: usize, keeps_all: bool) -> Skeleton {
        let mut is_kept = vec![keeps_all; self.times.len()];
        let calls = self.call_nodes.iter().flat_map(|call| [call.start, call.ready, call.end]);
        let steps = self.step_nodes.iter().flat_map(|step| step.opening.into_iter().chain([step.end]));
        let hooks = self.anchor(observed, edits.parts.get(&part).map_or(&[], |edit| &edit.hooks));
        calls.chain(steps).chain(hooks.iter().flatten().map(|hook| hook.node)).for_each(|node| is_kept[node] = true);

        let mut editor = Editor::new(self, observed, edits, part);
        let (mut origins, mut delays, mut reached) = (Vec::new(), Vec::new(), Vec::<(u32, Nanos)>::new());
        let (mut anchors, mut edges) = (Vec::<Anchors>::with_capacity(self.times.len()), self.edges.iter().peekable());
        for (node, is_kept) in (0..).zip(is_kept) {
            // A host that has waited for the device is kept. Else it would pass several anchors on to each kernel
            // that it launches, and all of those would be.
            let mut most_anchors = MOST_ANCHORS;
            while let Some(edge) = edges.next_if(|edge| edge.to == node) {
                most_anchors = if edge.lane == Lane::Synchronisation { 1 } else { most_anchors };
                let Some(length) = editor.length(edge) else { continue };
                let from = &anchors[edge.from as usize];
                for (&anchor, &delay) in from.nodes.iter().zip(&from.delays).take(from.count as usize) {
                    match reached.iter_mut().rev().take(8).find(|(known, _)| *known == anchor) {
                        Some((_, longest)) => *longest = (delay + length).max(*longest),
                        None => reached.push((anchor, delay + length)),
                    }
                }
            }
            if is_kept || !(1..=most_anchors).contains(&reached.len()) {
                let to = origins.len();
                origins.push(node);
                delays.extend(reached.drain(..).map(|(from, length)| Delay { from: from as usize, to, length }));
                reached.push((to as u32, Nanos(0)));
            }
            let mut own = Anchors { count: reached.len() as u32, ..Anchors::default() };
            reached.drain(..).enumerate().for_each(|(at, found)| (own.nodes[at], own.delays[at]) = found);
            anchors.push(own);
        }
        let renumber = |node: usize| anchors[node].nodes[0] as usize;
        let call = |nodes: &CallNodes| CallNodes {
            start: renumber(nodes.start),
            ready: renumber(nodes.ready),
            end: renumber(nodes.end),
        };
        let step = |nodes: &StepNodes| StepNodes { opening: nodes.opening.map(renumber), end: renumber(nodes.end) };
        let mut hook = |Anchor { node, rest }| {
            (renumber(node), rest.map_or(Nanos(0), |(step, time)| editor.host(step, time, None)))
        };
        origins.shrink_to_fit();
        delays.shrink_to_fit();
        Skeleton {
            hooks: hooks.into_iter().map(|anchor| anchor.map(&mut hook)).collect(),
            times: origins.iter().map(|&node| self.times[node as usize]).collect(),
            origins,
            delays,
            call_nodes: self.call_nodes.iter().map(call).collect(),
            step_nodes: self.step_nodes.iter().map(step).collect(),
        }
    }
}

struct Editor<'a> {
    graph: &'a RankGraph,
    observed: &'a Observed,
    edits: &'a Edits,
    edit: Option<&'a Edit>,
    /// For each step its factors, and those of its phases; then the same for what is in no step. Empty with no change.
    steps: Vec<(Costs<f64>, &'a [f64])>,
    scales: FxHashMap<(ContextId, [Option<NameId>; 3]), f64>,
}

impl<'a> Editor<'a> {
    fn new(graph: &'a RankGraph, observed: &'a Observed, edits: &'a Edits, part: usize) -> Self {
        let edit = edits.parts.get(&part);
        let of_step = |number: Option<i64>| {
            let phases = edit.zip(number).and_then(|(edit, number)| edit.phase_factors.get(&number));
            (edits.factors(part, number), phases.map_or(&[][..], Vec::as_slice))
        };
        let numbers = observed.marks.steps.iter().map(|step| Some(step.number)).chain([None]);
        let steps = if edits.changes(part) { numbers.map(of_step).collect() } else { Vec::new() };
        Self { graph, observed, edits, edit, steps, scales: FxHashMap::default() }
    }

    /// `None` if the edit removes the edge.
    #[inline]
    fn length(&mut self, edge: &Edge) -> Option<Nanos> {
        let Self { graph, observed, edits, edit, .. } = *self;
        if self.steps.is_empty() {
            return Some(edge.length);
        }
        Some(match edge.lane {
            Lane::Synchronisation if edits.without_synchronisation => return None,
            Lane::Host { step, is_work } => {
                let time = graph.times[edge.from as usize]..graph.times[edge.to as usize];
                self.host(step as usize, time, Some((edge.length, is_work)))
            }
            Lane::Run { work: index } => {
                let work = &observed.device.works[index as usize];
                let device = observed.device.streams[work.stream].device;
                let given = edit.and_then(|edit| edit.kernel_lengths.get(&observed.names[work.name]));
                let on_device =
                    edit.and_then(|edit| edit.device_factors.get(&(observed.marks.steps[work.step?].number, device)));
                let scale = self.scale_of_work(work)
                    * on_device.unwrap_or(&1.0)
                    * edit.and_then(|edit| edit.task_factors.get(index as usize)).unwrap_or(&1.0)
                    * self.in_phase(work.step, work.asked_at()).unwrap_or(1.0);
                let factors = &self.steps[work.step.unwrap_or(self.steps.len() - 1)].0;
                scaled(given.copied().unwrap_or(edge.length), factors[Cost::Device] * scale)
            }
            // The gaps between kernels go with the kernels.
            Lane::Launch { work } | Lane::Gap { work } if !edits.removed_breaks.is_empty() => {
                let context = self.context_of(&observed.device.works[work as usize]);
                if self.is_removed(context) { Nanos(0) } else { edge.length }
            }
            _ => edge.length,
        })
    }

    /// The edited costs of some time on the host. `recorded` is their sum, if that is known, and whether all is work.
    fn host(&mut self, step: usize, time: Range<RankTime>, recorded: Option<(Nanos, bool)>) -> Nanos {
        let (Self { observed, edits, edit, .. }, mut factors) = (&*self, self.steps[step].0);
        let (observed, by_time) = (*observed, edit.filter(|edit| !edit.host_factors.is_empty()));
        if observed.device.works.is_empty() {
            factors[Cost::Work] *= self.in_phase(Some(step), time.start).unwrap_or(1.0);
        }
        match recorded.filter(|_| !edits.aims_at_spans() && by_time.is_none()) {
            Some((length, true)) => return scaled(length, factors[Cost::Work]),
            Some((length, false)) if !factors.changes_host() => return length,
            _ => {}
        }
        let costs = observed.costs(time, |piece, start| {
            let by_time = by_time.filter(|_| piece.activity.is_work()).map_or(1.0, |edit| edit.host_factor_at(start));
            self.scale_of(piece.context, [None; 3]) * by_time
        });
        Cost::ON_HOST.into_iter().map(|cost| scaled(costs[cost], factors[cost])).sum()
    }

    fn in_phase(&self, step: Option<usize>, time: RankTime) -> Option<f64> {
        let factors = Some(self.steps[step?].1).filter(|factors| !factors.is_empty())?;
        factors.get(self.observed.phase_at(step?, time)).copied()
    }

    fn context_of(&self, work: &Work) -> ContextId {
        match work.launch {
            Some(launch) if !work.is_background => self.observed.timeline.launching_context(launch),
            _ => ContextId::ROOT,
        }
    }

    fn is_removed(&self, context: ContextId) -> bool {
        let in_break = self.observed.timeline.nesting[context].in_break;
        in_break.is_some_and(|kind| self.edits.removed_breaks.contains(&kind))
    }

    fn scale_of_work(&mut self, work: &Work) -> f64 {
        if !self.edits.aims_at_spans() {
            return 1.0;
        }
        self.scale_of(self.context_of(work), [Some(work.name), work.operator, work.outermost_operator])
    }

    /// The factor on what runs, or is launched, inside these spans and has these names of its own.
    fn scale_of(&mut self, context: ContextId, own: [Option<NameId>; 3]) -> f64 {
        if !self.edits.aims_at_spans() {
            return 1.0;
        }
        if self.is_removed(context) {
            return 0.0;
        }
        let names = own.into_iter().flatten().chain(self.observed.timeline.nesting.names_around(context));
        let texts = names.map(|name| &self.observed.names[name]);
        *self.scales.entry((context, own)).or_insert_with(|| self.edits.scale_of(texts))
    }
}
