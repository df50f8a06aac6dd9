//! Plain data, from a pickle or from JSON. Values refer to each other by index, so a shared one is never copied, and
//! looking at them is paid for from an allowance, so a small file cannot cause much work.

use std::borrow::Cow;
use std::cell::Cell;

use crate::json::decimal::integer;

pub(super) const MAX_DEPTH: usize = 64;
const MAX_VALUES: usize = 1 << 24;
/// Values and bytes that may be looked at: this many, and this many for each byte of the file.
const ALLOWANCE: (usize, usize) = (1 << 22, 64);

/// Why a dump is skipped.
#[derive(Debug, thiserror::Error)]
pub(super) enum Fault {
    #[error("it is a dump that is damaged or cut short ({0}); dump it again, or copy it again")]
    Damaged(String),
    #[error("it is a pickle that would run code (at byte {0}), as no Flight Recorder dump does; none of it was run")]
    Code(usize),
    #[error("{0}, which is the limit for a Flight Recorder dump")]
    Limit(&'static str),
    #[error("it has neither the entries nor the groups of a Flight Recorder dump")]
    Foreign,
}

pub(super) type Id = u32;

pub(super) enum Node<'a> {
    Null,
    Integer(i64),
    Float(f64),
    Text(Cow<'a, str>),
    List(Vec<Id>),
    /// Keys and values take turns.
    Map(Vec<Id>),
}

pub(super) struct Document<'a> {
    pub nodes: Vec<Node<'a>>,
    pub root: Id,
    allowance: Cell<usize>,
}

/// What is absent, or of another type, reads as nothing.
#[derive(Clone, Copy)]
pub(super) struct Value<'a> {
    document: &'a Document<'a>,
    node: &'a Node<'a>,
}

impl<'a> Document<'a> {
    pub(super) fn new(file_bytes: usize) -> Self {
        Self { nodes: Vec::new(), root: 0, allowance: Cell::new(ALLOWANCE.0 + ALLOWANCE.1 * file_bytes) }
    }

    pub(super) fn add(&mut self, node: Node<'a>) -> Result<Id, Fault> {
        if self.nodes.len() == MAX_VALUES {
            return Err(Fault::Limit("it has over 16 million values"));
        }
        self.nodes.push(node);
        Ok(self.nodes.len() as Id - 1)
    }

    pub(super) fn root(&self) -> Value<'_> {
        self.value(self.root)
    }

    pub(super) fn is_overspent(&self) -> bool {
        self.allowance.get() == 0
    }

    fn value(&self, id: Id) -> Value<'_> {
        Value { document: self, node: &self.nodes[id as usize] }
    }

    fn spend(&self, amount: usize) -> bool {
        self.allowance.set(self.allowance.get().saturating_sub(amount));
        !self.is_overspent()
    }
}

impl<'a> Value<'a> {
    pub(super) fn is_list(self) -> bool {
        matches!(self.node, Node::List(_))
    }

    pub(super) fn is_map(self) -> bool {
        matches!(self.node, Node::Map(_))
    }

    pub(super) fn get(self, key: &str) -> Self {
        let found = self.members().find(|(name, _)| matches!(name.node, Node::Text(name) if name == key));
        found.map_or(Self { node: &Node::Null, ..self }, |(_, value)| value)
    }

    pub(super) fn members(self) -> impl Iterator<Item = (Self, Self)> {
        let pairs = if let Node::Map(ids) = self.node { ids.as_chunks().0 } else { &[] };
        let paid = pairs.iter().take_while(move |_| self.document.spend(1));
        paid.map(move |&[key, value]| (self.document.value(key), self.document.value(value)))
    }

    pub(super) fn items(self) -> impl Iterator<Item = Self> {
        let ids = if let Node::List(ids) = self.node { &ids[..] } else { &[] };
        // An item may become a row, so it costs more than a byte.
        ids.iter().take_while(move |_| self.document.spend(16)).map(move |&id| self.document.value(id))
    }

    pub(super) fn text(self) -> Option<&'a str> {
        match self.node {
            Node::Text(text) if self.document.spend(text.len()) => Some(text),
            _ => None,
        }
    }

    /// Text as it is, and a number as its digits.
    pub(super) fn name(self) -> Option<Cow<'a, str>> {
        self.text().map(Cow::Borrowed).or_else(|| Some(self.integer()?.to_string().into()))
    }

    /// A boolean is 0 or 1. JSON dumps write some numbers as strings.
    pub(super) fn integer(self) -> Option<i64> {
        match *self.node {
            Node::Integer(number) => Some(number),
            Node::Float(number) => (number.fract() == 0.0 && number.abs() < 2f64.powi(63)).then_some(number as i64),
            _ => integer(self.text()?.as_bytes()),
        }
    }

    pub(super) fn float(self) -> Option<f64> {
        match *self.node {
            Node::Float(number) => Some(number),
            Node::Integer(number) => Some(number as f64),
            _ => self.text()?.parse().ok(),
        }
    }
}
