//! What an event's category and name say of it.

use marey_format::internal::{NameId, words};

use crate::json::text::{Decoded, decode};
use crate::readers::communication::{carried_by, may_launch};
use crate::readers::torch_labels::{Meaning, meaning};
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
