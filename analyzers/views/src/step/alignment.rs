//! Says which operation of one rank is which of another, by a diff of their sequences.
//!
//! Counting calls would not do: after one extra call, such as a rank's logging, every later one would be mistaken for
//! its neighbour.

use std::hash::Hash;

use imara_diff::{Algorithm, Diff, Token};
use rustc_hash::FxHashMap;

/// The sequence with which others are lined up.
pub(super) struct Reference<Name> {
    tokens: Vec<Token>,
    known: FxHashMap<Name, Token>,
}

/// Operations of one name are the same operation if they have the same slot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Slot {
    /// The position in the reference or, if that lacks the operation, the position that it comes before.
    pub position: usize,
    /// Zero if the reference has the operation. Otherwise it counts those of its name there, from one.
    pub extra: usize,
}

impl<Name: Copy + Eq + Hash> Reference<Name> {
    pub(super) fn new(names: &[Name]) -> Self {
        let mut known = FxHashMap::default();
        let mut tokens = Vec::new();
        for &name in names {
            let next = Token(known.len() as u32);
            tokens.push(*known.entry(name).or_insert(next));
        }
        Self { tokens, known }
    }

    /// One for each name.
    pub(super) fn slots(&self, names: &[Name]) -> Vec<Slot> {
        let unknown = Token(self.known.len() as u32);
        let tokens: Vec<_> = names.iter().map(|name| self.known.get(name).copied().unwrap_or(unknown)).collect();
        let mut diff = Diff::default();
        diff.compute_with(Algorithm::Myers, &self.tokens, &tokens, unknown.0 + 1);

        let mut slots = Vec::with_capacity(names.len());
        let mut position = 0;
        let mut extras = FxHashMap::<(usize, Name), usize>::default();
        for (&name, index) in names.iter().zip(0..) {
            if diff.is_added(index) {
                let extra = extras.entry((position, name)).or_default();
                *extra += 1;
                slots.push(Slot { position, extra: *extra });
                continue;
            }
            while diff.is_removed(position as u32) {
                position += 1;
            }
            slots.push(Slot { position, extra: 0 });
            position += 1;
        }
        slots
    }
}
