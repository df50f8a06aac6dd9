//! What PyTorch's labels and shapes say, whichever profiler recorded them.

use marey_format::internal::{NameId, words};

use super::communication::operation;
use crate::stage::{Repeat, Texts};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Meaning {
    Plain,
    Step(i64),
    /// A span that a training loop makes in each iteration.
    Repeats(Repeat),
    /// A span of this kind.
    Kind(NameId),
    Module(NameId),
    Backward,
    /// The dispatcher's operator for this communication.
    Dispatch(NameId),
    /// `record_param_comms`, whose arguments describe a communication.
    Parameters,
    /// With the peer's place in the group.
    Nccl(NameId, Option<i32>),
    Gloo(NameId),
}

pub(super) fn meaning(name: &str, texts: &mut Texts) -> Meaning {
    if let Some(step) = name.strip_prefix("ProfilerStep#").and_then(|number| number.parse::<u32>().ok()) {
        Meaning::Step(step.into())
    } else if let Some(module) = name.strip_prefix("nn.Module: ") {
        Meaning::Module(texts.intern(module))
    } else if name.starts_with("enumerate(DataLoader)#") {
        Meaning::Kind(words::DATA_LOADING)
    } else if name.starts_with("Optimizer.step#") {
        Meaning::Repeats(Repeat::Update)
    } else if names_an_iteration(name) {
        Meaning::Repeats(Repeat::Iteration)
    } else if name == "Python GC" {
        Meaning::Kind(words::GC)
    } else if name.ends_with("(dynamo_timed)") {
        Meaning::Kind(words::COMPILATION)
    } else if name.starts_with("autograd::engine::evaluate_function") {
        Meaning::Backward
    } else if name == "record_param_comms" {
        Meaning::Parameters
    } else if let Some(call) = name.strip_prefix("nccl:") {
        let peer = call.rsplit_once("->").or(call.rsplit_once("<-")).and_then(|(_, peer)| peer.parse().ok());
        Meaning::Nccl(operation(call), peer)
    } else if let Some(work) = name.strip_prefix("gloo:").filter(|work| !work.starts_with(':')) {
        Meaning::Gloo(operation(work))
    } else {
        // A monitored barrier is made of messages that leave no events.
        let op = name.strip_prefix("c10d::").filter(|name| !name.contains("monitored")).map(operation);
        op.filter(|&op| op != words::UNKNOWN).map_or(Meaning::Plain, Meaning::Dispatch)
    }
}

/// Such as `iteration 12` or `train_step`.
fn names_an_iteration(name: &str) -> bool {
    const NAMES: [&str; 5] = ["iter", "iteration", "step", "train_step", "training_step"];
    let without_number = name.trim_end_matches(|letter: char| letter.is_ascii_digit() || " _#:-".contains(letter));
    NAMES.iter().any(|known| known.eq_ignore_ascii_case(without_number))
}

/// The elements of all tensors in a list of shapes, which may nest.
pub(super) fn elements(shapes: &str) -> i64 {
    if !shapes.starts_with('[') {
        return 0;
    }
    let innermost = shapes.split('[').filter_map(|rest| rest.split_once(']'));
    let count = |sizes: &str| sizes.split(',').try_fold(1_i64, |count, size| count.checked_mul(size.parse().ok()?));
    innermost.filter_map(|(sizes, _)| count(sizes)).filter(|&count| count > 0).fold(0, i64::saturating_add)
}
