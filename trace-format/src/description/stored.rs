//! The kinds of the losses and warnings that a process's file stores.
//!
//! Released traces hold these very words, so they are identifiers: a writer takes them from here, and none may be
//! reworded.

use crate::base::warning::WarningKind;

pub const TORN_BATCHES: &str = "torn_batches_dropped";
pub const UNFINISHED_KERNELS: &str = "kernels_or_copies_were_not_seen_to_finish";
pub const UNNAMED_KERNELS: &str = "kernels_lack_their_name_because_there_were_too_many_different_ones";
pub const UNNAMED_SPANS: &str = "spans_lack_their_name_because_there_were_too_many_different_ones";
pub const MISSING_SHAPES: &str = "operators_lack_shapes_because_there_were_too_many_different_ones";
pub const MENDED_JSON: &str = "faults_in_the_JSON_were_mended";
pub const FOREIGN_EVENTS: &str = "events_were_left_out_because_torch.profiler_writes_none_of_their_kind";
pub const UNKNOWN_ACCELERATOR: &str = "events_are_of_an_accelerator_that_marey_does_not_know";

/// A loss that is not listed may be anything, so it counts as the worst.
pub fn kind_of_loss(name: &str) -> WarningKind {
    match name {
        TORN_BATCHES | UNFINISHED_KERNELS => WarningKind::CutShort,
        UNNAMED_KERNELS | UNNAMED_SPANS | MISSING_SHAPES | FOREIGN_EVENTS => WarningKind::MissingDetail,
        MENDED_JSON => WarningKind::Mended,
        UNKNOWN_ACCELERATOR => WarningKind::UnseenDeviceWork,
        _ => WarningKind::DroppedEvents,
    }
}

/// What a repair leaves in a process that it closes.
pub const REPAIRED: &str = "the recording was cut short, and its last moments may be missing";
pub const FILE_CUT_SHORT: &str = "its file is cut short, so its later events are missing";
pub const FILE_CORRUPT: &str = "its file's compression is damaged, so some of its events may be wrong";
pub const EXPORT_CORRUPT: &str = "its export's compression is damaged, so some of its events may be wrong";
pub const WHOLE_GRAPHS: &str = "its CUDA graphs were traced whole, so the kernels and collectives in them are missing; \
                                record with `--cuda-graph-trace=node`";
pub const ONLY_FOR_HANG: &str = "a Flight Recorder dump holds only the last communications, with rough times; \
                                 it is for `marey hang`";
/// The `format` of a process's `source`, if it was imported from a memory snapshot.
pub const MEMORY_SNAPSHOT: &str = "memory_snapshot";
pub const CUPTI_TAKEN_OVER: &str = "another tool has taken over CUPTI, so GPU work is missing; host recording goes on";
pub const MISSING_KERNELS: &str = "several steps in a row lack kernels, so the GPU looks idle in them. Unless it was, \
                                   another tool in this process has turned CUPTI's kernel records off; run the job \
                                   without that tool";
// Only older recordings have these two.
const CUPTI_LENT: &str = "GPU work is missing wherever torch.profiler was running, since it needs CUPTI for itself";
const CUPTI_GIVEN_UP: &str = "GPU work is missing from when marey left CUPTI to another tool";

pub(crate) fn kind_of_warning(text: &str) -> WarningKind {
    match text {
        REPAIRED => WarningKind::CutShort,
        FILE_CUT_SHORT | FILE_CORRUPT | EXPORT_CORRUPT => WarningKind::DamagedFile,
        WHOLE_GRAPHS => WarningKind::MissingDetail,
        CUPTI_TAKEN_OVER | MISSING_KERNELS | CUPTI_LENT | CUPTI_GIVEN_UP => WarningKind::UnseenDeviceWork,
        ONLY_FOR_HANG => WarningKind::WrongCommand,
        _ => WarningKind::Other,
    }
}

/// The component in `versions` that marks a program which was recorded without Python.
pub const INJECTED_LIBRARY: &str = "marey_inject";
