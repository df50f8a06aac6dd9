//! Remembers the module of each forward operator, so that its backward operator can be given the same one.

use marey_format::internal::NameId;

/// How many forward operators are remembered.
const SLOTS: usize = 1 << 17;

/// By autograd's sequence number, modulo [`SLOTS`].
#[derive(Default)]
pub(super) struct ForwardOperators(Vec<ForwardOperator>);

/// The sequence number and the thread tell an operator from an earlier one that had its slot.
#[derive(Clone, Copy)]
pub(super) struct ForwardOperator {
    pub sequence: i64,
    pub torch_thread: u8,
    pub module: Option<NameId>,
}

impl ForwardOperators {
    #[inline]
    pub(super) fn slot(&mut self, sequence: i64) -> &mut ForwardOperator {
        let index = sequence as usize % SLOTS;
        if index >= self.0.len() {
            let empty = ForwardOperator { sequence: -1, torch_thread: 0, module: None };
            self.0.resize((index + 1).next_power_of_two(), empty);
        }
        &mut self.0[index]
    }
}
