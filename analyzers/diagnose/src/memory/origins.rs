//! Where a block was made: in which part of the step, by which module and operator, and for what.
//!
//! The spans around an allocation and its Python stack each tell a part of that, and a trace may have only one of them.

use marey_format::internal::{NameId, Names, Tables, words};
use marey_graph::{Frame, SpanIndex, SpanTree, finished_kernels, is_autograd_node, span_tree};
use marey_text::readable;
use rustc_hash::FxHashMap;

use super::result::{Phase, Site};
use super::timeline::{Block, Event, Timeline};
use crate::look::{frames_to_name, without_numbers};

const COMMUNICATING_SPANS: [&str; 6] =
    ["FSDP::all_gather", "FSDP::post_backward_reduce", "c10d::", "_c10d_functional::", "nccl:", "gloo:"];
const COMMUNICATING_FILES: [&str; 4] =
    ["parallel/distributed.py", "_fsdp_collectives.py", "distributed_c10d.py", "_functional_collectives.py"];
const GATHERING_SPAN: &str = "FSDP::all_gather_copy_out";
const GATHERING_FILES: [&str; 3] = ["_fsdp_param.py", "_flat_param.py", "fsdp/_common_utils.py"];
/// As they are spelled in operators, in Python's functions and in the nodes of the backward pass.
const LOSSES: [&str; 5] = ["cross_entropy", "log_softmax", "nll_loss", "LogSoftmax", "NllLoss"];
/// Functions of `torch.nn` that make a model's parameters.
const MODEL_SET_UP: [&str; 4] = ["__init__", "_apply", "convert", "load_state_dict"];

#[derive(Clone, Copy, Default)]
pub(super) struct Origin {
    pub phase: Phase,
    pub purpose: Option<Purpose>,
    /// The innermost span around the allocation.
    pub span: Option<SpanIndex>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Gathering,
    Communication,
    /// The forward pass of a checkpointed module, which runs again in the backward pass.
    Recomputation,
    Loss,
    ModelSetUp,
}

/// The spans of the steps that a timeline covers.
pub(super) struct Spans {
    pub tables: Tables,
    pub tree: SpanTree,
}

impl Spans {
    pub(super) fn new(tables: Tables) -> Self {
        let main_thread = tables.steps.thread.iter().flatten().next();
        Self { tree: span_tree(&tables, main_thread, &finished_kernels(&tables)), tables }
    }

    pub(super) fn kind(&self, span: SpanIndex) -> NameId {
        self.tables.spans.kind.get(self.tree[span].row)
    }

    fn name(&self, span: SpanIndex) -> &str {
        &self.tables.names[self.tables.spans.name.get(self.tree[span].row)]
    }

    pub(super) fn module(&self, span: SpanIndex) -> Option<&str> {
        Some(&self.tables.names[self.tables.spans.module.get(self.tree[span].row)?])
    }

    /// The outermost one, since the others only carry it out.
    pub(super) fn operator(&self, span: SpanIndex) -> Option<&str> {
        let operators = self.tree.outwards(span).take_while(|&span| self.kind(span) == words::OPERATOR);
        let (nodes, others): (Vec<_>, Vec<_>) =
            operators.map(|span| self.name(span)).partition(|name| is_autograd_node(name));
        others.last().or(nodes.first()).copied()
    }

    pub(super) fn is_in_cast(&self, span: SpanIndex) -> bool {
        self.tree.outwards(span).any(|span| self.name(span) == "aten::_to_copy")
    }

    pub(super) fn origin_at(&self, event: &Event) -> Origin {
        let mut origin = Origin { span: self.tree.innermost_at(event.thread, event.time), ..Origin::default() };
        let mut is_in_module = false;
        for span in origin.span.iter().flat_map(|&innermost| self.tree.outwards(innermost)) {
            let name = self.name(span);
            is_in_module |= self.kind(span) == words::MODULE;
            if name.starts_with(GATHERING_SPAN) {
                origin.purpose = Some(Purpose::Gathering);
            } else if COMMUNICATING_SPANS.iter().any(|start| name.starts_with(start)) {
                origin.purpose.get_or_insert(Purpose::Communication);
            } else if LOSSES.iter().any(|loss| name.contains(loss)) {
                origin.purpose.get_or_insert(Purpose::Loss);
            }
            if is_autograd_node(name) {
                origin.phase = Phase::Backward;
                origin.purpose = origin.purpose.or(is_in_module.then_some(Purpose::Recomputation));
                break;
            } else if name.starts_with("Optimizer.step") {
                origin.phase = Phase::Optimizer;
                break;
            } else if is_in_module || name.starts_with("Torch-Compiled Region") {
                origin.phase = Phase::Forward;
            }
        }
        origin
    }
}

/// A timeline with the origin of each block.
pub(super) struct Traced<'a> {
    pub timeline: &'a Timeline,
    pub origins: Vec<Origin>,
    pub names: &'a Names,
    pub spans: &'a Spans,
}

impl<'a> Traced<'a> {
    pub(super) fn new(timeline: &'a Timeline, names: &'a Names, spans: &'a Spans) -> Self {
        // In a snapshot with Python's stacks, only the autograd thread allocates without one.
        let lacks_spans = spans.tree.nodes.is_empty();
        let is_stackless_backward = lacks_spans && timeline.blocks.iter().any(|block| block.stack.is_some());
        let mut by_stack = FxHashMap::<NameId, Origin>::default();
        let mut origins = Vec::with_capacity(timeline.blocks.len());
        for block in &timeline.blocks {
            let mut origin =
                if block.is_older() { Origin::default() } else { spans.origin_at(&timeline.events[block.life.start]) };
            if let Some(stack) = block.stack {
                let of_stack = by_stack.entry(stack).or_insert_with(|| origin_of_stack(&frames(&names[stack])));
                origin.purpose = origin.purpose.or(of_stack.purpose);
                if origin.phase == Phase::Outside {
                    origin.phase = of_stack.phase;
                }
            } else if is_stackless_backward && !block.is_older() {
                origin.phase = Phase::Backward;
            }
            if origin.phase == Phase::Outside && origin.purpose == Some(Purpose::Loss) {
                origin.phase = Phase::Forward;
            }
            origins.push(origin);
        }
        Self { timeline, origins, names, spans }
    }

    pub(super) fn blocks(&self) -> impl DoubleEndedIterator<Item = (&'a Block, &Origin)> {
        self.timeline.blocks.iter().zip(&self.origins)
    }

    pub(super) fn module(&self, block: usize) -> Option<&str> {
        let listed = self.timeline.blocks[block].module.map(|module| &self.names[module]);
        listed.or_else(|| self.spans.module(self.origins[block].span?))
    }

    /// The line that made a block. The backward pass has only one line, so there it is the operator and its module.
    pub(super) fn site(&self, block: usize) -> Option<Site> {
        let Origin { phase, purpose, span } = self.origins[block];
        let by_operator = || {
            let operator = readable(self.spans.operator(span?)?);
            Some(Site::named(match self.module(block) {
                Some(module) => format!("{operator} in {}", module_in_words(module)),
                None => operator,
            }))
        };
        let by_stack = || sites_in(&self.names[self.timeline.blocks[block].stack?]).into_iter().next();
        if phase == Phase::Backward && purpose != Some(Purpose::Recomputation) {
            by_operator().or_else(by_stack)
        } else {
            by_stack().or_else(by_operator)
        }
    }
}

/// All of a model's layers have one such name, and DDP's wrapper adds nothing to it.
pub(super) fn module_in_words(path: &str) -> String {
    without_numbers(path.strip_prefix("DistributedDataParallel.module.").unwrap_or(path))
}

fn without_locals(name: &str) -> &str {
    name.rsplit_once("<locals>.").map_or(name, |(_, own)| own)
}

fn frames(stack: &str) -> Vec<Frame<'_>> {
    stack.lines().map(Frame::parse).collect()
}

/// The function that a user would edit, and what it calls. A stack with none gives its innermost frame.
pub(super) fn sites_in(stack: &str) -> Vec<Site> {
    let frames = frames(stack);
    let mut named = frames_to_name(&frames);
    if named.is_empty() {
        named.extend(frames.last());
    }
    let site = |frame: Frame| Site {
        name: without_locals(frame.name).to_owned(),
        file: frame.file.map(str::to_owned),
        line: frame.line,
    };
    named.into_iter().map(site).collect()
}

/// The frames are outermost first.
fn origin_of_stack(frames: &[Frame]) -> Origin {
    let own_name = |frame: &Frame<'_>| frame.name.rsplit('.').next().unwrap_or_default().to_owned();
    let is_in = |frame: &Frame, part: &str| frame.file.is_some_and(|file| file.contains(part));
    let calls = |name: &str| frames.iter().any(|frame| own_name(frame) == name);
    let is_backward = |frame: &Frame| match frame.file {
        Some(_) => own_name(frame) == "backward" || own_name(frame) == "_engine_run_backward",
        None => is_autograd_node(frame.name),
    };
    let is_recomputed = calls("recompute_fn");
    let phase = if is_recomputed || frames.iter().any(is_backward) {
        Phase::Backward
    } else if calls("forward") {
        Phase::Forward
    } else if frames.iter().any(|frame| is_in(frame, "torch/optim/")) {
        Phase::Optimizer
    } else {
        Phase::Outside
    };

    let ends_in = |files: &[&str]| frames.last().is_some_and(|last| files.iter().any(|file| is_in(last, file)));
    let sets_up = |frame: &Frame| is_in(frame, "torch/nn/modules/") && MODEL_SET_UP.contains(&&*own_name(frame));
    let purposes = [
        (Purpose::Gathering, ends_in(&GATHERING_FILES) && phase != Phase::Outside),
        (Purpose::Communication, ends_in(&COMMUNICATING_FILES)),
        (Purpose::Recomputation, is_recomputed),
        (Purpose::Loss, frames.iter().any(|frame| LOSSES.iter().any(|loss| frame.name.contains(loss)))),
        (Purpose::ModelSetUp, frames.iter().any(sets_up)),
    ];
    Origin { phase, purpose: purposes.into_iter().find(|&(_, holds)| holds).map(|(purpose, _)| purpose), span: None }
}
