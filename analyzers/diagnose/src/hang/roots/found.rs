//! The ranks at which the waiting begins.

use std::collections::BTreeMap;

use crate::hang::result::State;

#[derive(Default)]
pub(crate) struct Roots {
    pub by_rank: BTreeMap<i32, Root>,
}

pub(crate) struct Root {
    pub state: State,
    /// True for a culprit, and false for a suspect.
    pub is_sure: bool,
    /// The rest of a sentence that starts with the rank.
    pub text: String,
}

impl Root {
    pub(super) fn culprit(state: State, text: impl Into<String>) -> Self {
        Self { state, is_sure: true, text: text.into() }
    }

    pub(super) fn suspect(state: State, text: impl Into<String>) -> Self {
        Self { state, is_sure: false, text: text.into() }
    }
}

impl Roots {
    /// In rising order.
    pub(crate) fn culprits(&self) -> Vec<i32> {
        self.by_rank.iter().filter(|(_, root)| root.is_sure).map(|(&rank, _)| rank).collect()
    }

    /// In rising order.
    pub(crate) fn suspects(&self) -> Vec<i32> {
        self.by_rank.iter().filter(|(_, root)| !root.is_sure).map(|(&rank, _)| rank).collect()
    }

    pub(crate) fn doubt_all(&mut self) {
        for root in self.by_rank.values_mut() {
            root.is_sure = false;
        }
    }

    /// A launcher kills the other ranks as soon as one fails, before their journals hold their last calls.
    pub(crate) fn doubt_the_killed(&mut self) {
        let has_several_culprits = self.culprits().len() > 1;
        for root in self.by_rank.values_mut() {
            root.is_sure &= match root.state {
                State::Dead => !has_several_culprits,
                State::Exited | State::Mismatch => true,
                _ => false,
            };
        }
    }
}
