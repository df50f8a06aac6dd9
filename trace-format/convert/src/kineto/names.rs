//! What an event's category and name say of it.

use marey_format::internal::{NameId, words};

use crate::communication::{carried_by, may_launch, operation};
use crate::json::text::{Decoded, decode};
use crate::stage::Texts;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Category {
    /// With its kind of span.
    Host(NameId),
    /// With its kind of device work.
    Device(NameId),
    Sync,
    /// It only repeats other events, as an annotation drawn over its kernels does.
    Derived,
    /// It is kept as a span of the kind `other`.
    Unknown {
        names_accelerator: bool,
    },
}

/// Words in the categories that the backends of other accelerators write.
const ACCELERATORS: &[&str] =
    &["mtia", "hpu", "npu", "xpu", "tpu", "mlu", "mps", "musa", "neuron", "privateuse1", "kernel"];

impl Category {
    pub(super) fn of(raw: &[u8]) -> Self {
        match decode(raw).text.to_ascii_lowercase().as_str() {
            "cpu_op" | "operator" | "" => Self::Host(words::OPERATOR),
            "user_annotation" => Self::Host(words::ANNOTATION),
            "python_function" => Self::Host(words::PYTHON),
            "overhead" => Self::Host(words::OVERHEAD),
            api if api.ends_with("runtime") || api.ends_with("_driver") => Self::Host(words::API),
            "kernel" => Self::Device(words::KERNEL),
            "gpu_memcpy" | "memcpy" => Self::Device(words::MEMCPY),
            "gpu_memset" | "memset" => Self::Device(words::MEMSET),
            "cuda_sync" => Self::Sync,
            "gpu_user_annotation" | "trace" => Self::Derived,
            other => {
                let names_accelerator = other.split(['_', ' ', '-']).any(|word| ACCELERATORS.contains(&word));
                Self::Unknown { names_accelerator }
            }
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Name {
    pub id: NameId,
    pub is_mended: bool,
    /// If it is an operator's, an annotation's or a Python frame's.
    pub meaning: Meaning,
    /// If it is an API call's.
    pub may_launch: bool,
    /// If it is a kernel's: the operation that it seems to carry.
    pub communicates: Option<NameId>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Meaning {
    Plain,
    Step(i64),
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

impl Name {
    pub(super) fn of(raw: &[u8], texts: &mut Texts) -> Self {
        let Decoded { text, is_mended } = decode(raw);
        Self {
            id: texts.intern(&text),
            is_mended,
            meaning: meaning(&text, texts),
            may_launch: text.len() > 64 || may_launch(&text),
            communicates: carried_by(&text),
        }
    }
}

pub(crate) fn meaning(name: &str, texts: &mut Texts) -> Meaning {
    if let Some(step) = name.strip_prefix("ProfilerStep#").and_then(|number| number.parse::<u32>().ok()) {
        Meaning::Step(step.into())
    } else if let Some(module) = name.strip_prefix("nn.Module: ") {
        Meaning::Module(texts.intern(module))
    } else if name.starts_with("enumerate(DataLoader)#") {
        Meaning::Kind(words::DATA_LOADING)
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
