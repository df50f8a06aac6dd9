//! Sequence numbers for NCCL's operations, on which all ranks agree.

use rustc_hash::FxHashMap;

/// How many operations a communicator has run. They are counted in all the steps that want kernels, whether or not
/// CUPTI is at hand, so the numbers of its ranks agree whatever each of them has missed.
#[derive(Default)]
pub(super) struct Counts {
    /// NCCL's own counts, one for each function.
    collectives: Vec<(Box<[u8]>, u64)>,
    /// By whether it is a send, and by peer. NCCL does not number these.
    messages: FxHashMap<(bool, i32), u64>,
}

impl Counts {
    /// The place of a collective among those of all functions, from NCCL's number within its own function.
    pub(super) fn number_collective(&mut self, function: &[u8], number: u64) -> u64 {
        let count = number.wrapping_add(1);
        match self.collectives.iter_mut().find(|(known, _)| **known == *function) {
            Some((_, known_count)) => *known_count = count,
            None => self.collectives.push((function.into(), count)),
        }
        let total = self.collectives.iter().map(|(_, count)| *count).fold(0, u64::wrapping_add);
        total.wrapping_sub(1)
    }

    pub(super) fn number_message(&mut self, function: &[u8], peer: i32) -> u64 {
        let count = self.messages.entry((function == b"Send", peer)).or_default();
        *count += 1;
        *count - 1
    }
}
