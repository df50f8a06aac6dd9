//! The numbers by which the ranks' parts of one collective find each other.

use std::sync::Arc;

use marey_format::internal::{Collective, Names, words};
use rustc_hash::FxHashMap;

/// The next sequence number of each group, and of each channel within a group.
#[derive(Clone, Default)]
pub(crate) struct Sequences(FxHashMap<(Arc<str>, Option<Channel>), i64>);

/// Sends and receives are counted apart from the group's collectives.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Channel {
    is_send: bool,
    peer: i32,
    tag: Option<i64>,
}

impl Sequences {
    /// `None` if the group, or a message's peer, is not known.
    pub(super) fn next(&mut self, row: &Collective, names: &Names) -> Option<i64> {
        let channel = match row.op {
            words::SEND | words::RECV => {
                Some(Channel { is_send: row.op == words::SEND, peer: row.peer?, tag: row.tag })
            }
            _ => None,
        };
        let next = self.0.entry((names.share(row.group_name?), channel)).or_default();
        Some(std::mem::replace(next, *next + 1))
    }
}
