//! The advice for causes that can slow all ranks or only some, so that both kinds of rule say the same.

use super::candidate::Advice;

pub(super) const FOR_THE_ALLOCATOR: Advice = Advice {
    text: "Remove any call of empty_cache(). If memory is nearly full, the allocator frees its cache and tries again: let its \
           segments grow with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or run the largest batch first.",
    example: "",
};

/// Whether an API call of this name gets memory from the driver or gives it back.
pub(super) fn is_allocator_call(name: &str) -> bool {
    let is_runtime_call = name.starts_with("cu") || name.starts_with("hip");
    is_runtime_call && !name.contains("Async") && ["Malloc", "Free", "HostAlloc"].iter().any(|part| name.contains(part))
}
