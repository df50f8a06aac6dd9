//! Plain data in a few flat arrays. Equal values are kept once, so a dump whose stacks repeat takes less memory than
//! disk. Looking at values is paid for from an allowance, so a small file cannot cause much work.

use std::borrow::Cow;
use std::cell::Cell;
use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::json::decimal::integer;

pub(super) const MAX_DEPTH: usize = 64;
/// The most that a document may take. Its offsets then fit 32 bits, and its ids 30.
const MAX_MEMORY_BYTES: usize = 3 << 30;
/// Values and bytes that may be looked at: this many, and this many for each byte of the file.
const ALLOWANCE: (usize, usize) = (1 << 22, 64);

/// Why a dump is skipped.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Fault {
    #[error("it is a dump that is damaged or cut short ({0}); dump it again, or copy it again")]
    Damaged(String),
    #[error("it is a pickle that would run code (at byte {0}), as no dump of PyTorch's does; none of it was run")]
    Code(u64),
    #[error("{0}, which is the limit for such a dump")]
    Limit(&'static str),
    #[error("it has {0}")]
    Foreign(&'static str),
}

impl Fault {
    pub(super) const TOO_DEEP: Self = Self::Limit("its values nest over 64 deep");
    pub(super) const TOO_LARGE: Self = Self::Limit("its values take over 3 GiB of memory");
}

/// A node's index or, with the highest bit set, a small number that needs no node.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct Id(u32);

const SMALL_NUMBER: u32 = 1 << 31;

impl Id {
    pub(super) const NULL: Self = Self(0);
    /// No value has it.
    pub(super) const UNKNOWN: Self = Self(SMALL_NUMBER - 1);
}

#[derive(Clone, Copy)]
enum Node {
    Null,
    Integer(i64),
    Float(f64),
    Text(Extent),
    List(Extent),
    /// Keys and values take turns.
    Map(Extent),
}

/// A part of a document's `text` or of its `items`.
#[derive(Clone, Copy)]
struct Extent {
    start: u32,
    end: u32,
}

impl Extent {
    fn new(start: usize, length: usize) -> Self {
        Self { start: start as u32, end: (start + length) as u32 }
    }

    fn range(self) -> std::ops::Range<usize> {
        self.start as usize..self.end as usize
    }
}

pub(crate) struct Document {
    nodes: Vec<Node>,
    items: Vec<Id>,
    text: String,
    /// By the hash of its content, a node that may be used again.
    known: FxHashMap<u64, Id>,
    root: Id,
    allowance: Cell<usize>,
}

/// What is absent, or of another type, reads as nothing.
#[derive(Clone, Copy)]
pub(crate) struct Value<'a> {
    document: &'a Document,
    /// Values that have the same are equal.
    pub id: Id,
}

impl Document {
    pub(super) fn new() -> Self {
        let (items, text, known, allowance) = Default::default();
        Self { nodes: vec![Node::Null], items, text, known, root: Id::NULL, allowance }
    }

    pub(super) fn finish(self, root: Id, file_bytes: usize) -> Self {
        let allowance = Cell::new(ALLOWANCE.0 + ALLOWANCE.1 * file_bytes);
        Self { root, allowance, known: FxHashMap::default(), ..self }
    }

    /// `more_bytes` is what the parser holds besides.
    pub(super) fn check_size(&self, more_bytes: usize) -> Result<(), Fault> {
        let own = size_of_val(&self.nodes[..]) + size_of_val(&self.items[..]) + self.text.len();
        let index = self.known.capacity() * size_of::<(u64, Id)>();
        if own + index + more_bytes > MAX_MEMORY_BYTES { Err(Fault::TOO_LARGE) } else { Ok(()) }
    }

    pub(super) fn add_integer(&mut self, number: i64) -> Id {
        match u32::try_from(number) {
            Ok(small @ ..SMALL_NUMBER) => Id(SMALL_NUMBER | small),
            _ => self.add(Node::Integer(number)),
        }
    }

    pub(super) fn add_float(&mut self, number: f64) -> Id {
        self.add(Node::Float(number))
    }

    pub(super) fn add_text(&mut self, text: &str) -> Id {
        let hash = FxBuildHasher.hash_one(text);
        if let Some(&id) = self.known.get(&hash)
            && matches!(self.node(id), Node::Text(known) if self.text[known.range()] == *text)
        {
            return id;
        }
        let id = self.add(Node::Text(Extent::new(self.text.len(), text.len())));
        self.text.push_str(text);
        self.known.insert(hash, id);
        id
    }

    /// In a map, keys and values take turns.
    pub(super) fn add_container(&mut self, items: &[Id], is_map: bool) -> Id {
        // A large number has a node of its own, so a map that holds one is like no other.
        let is_unique = is_map && items.iter().any(|&item| self.is_large_number(item));
        let hash = (!is_unique).then(|| FxBuildHasher.hash_one((items, is_map)));
        if let Some(&id) = hash.and_then(|hash| self.known.get(&hash))
            && let (Node::Map(known), true) | (Node::List(known), false) = (self.node(id), is_map)
            && self.items[known.range()] == *items
        {
            return id;
        }
        let extent = Extent::new(self.items.len(), items.len());
        let id = self.add(if is_map { Node::Map(extent) } else { Node::List(extent) });
        self.items.extend_from_slice(items);
        self.known.extend(hash.map(|hash| (hash, id)));
        id
    }

    fn add(&mut self, node: Node) -> Id {
        self.nodes.push(node);
        Id(self.nodes.len() as u32 - 1)
    }

    fn is_large_number(&self, id: Id) -> bool {
        id.0 < SMALL_NUMBER && matches!(self.node(id), Node::Integer(_) | Node::Float(_))
    }

    #[inline]
    fn node(&self, Id(id): Id) -> Node {
        if id < SMALL_NUMBER { self.nodes[id as usize] } else { Node::Integer((id - SMALL_NUMBER).into()) }
    }

    pub(crate) fn root(&self) -> Value<'_> {
        Value { document: self, id: self.root }
    }

    /// To be asked once all has been looked at, since values read as nothing from the moment that it fails.
    pub(crate) fn check_allowance(&self) -> Result<(), Fault> {
        match self.allowance.get() {
            0 => Err(Fault::Limit("its references repeat over 64 times its size")),
            _ => Ok(()),
        }
    }

    fn spend(&self, amount: usize) -> bool {
        self.allowance.set(self.allowance.get().saturating_sub(amount));
        self.allowance.get() > 0
    }
}

impl<'a> Value<'a> {
    fn node(self) -> Node {
        self.document.node(self.id)
    }

    pub(crate) fn is_list(self) -> bool {
        matches!(self.node(), Node::List(_))
    }

    pub(crate) fn is_map(self) -> bool {
        matches!(self.node(), Node::Map(_))
    }

    pub(crate) fn get(self, key: &str) -> Self {
        let is_key = |name: &Self| matches!(name.node(), Node::Text(text) if self.document.text[text.range()] == *key);
        self.members().find(|(name, _)| is_key(name)).map_or(Self { id: Id::NULL, ..self }, |(_, value)| value)
    }

    pub(crate) fn members(self) -> impl Iterator<Item = (Self, Self)> {
        let pairs = if let Node::Map(ids) = self.node() { self.document.items[ids.range()].as_chunks().0 } else { &[] };
        let paid = pairs.iter().take_while(move |_| self.document.spend(1));
        paid.map(move |&[key, value]| (Self { id: key, ..self }, Self { id: value, ..self }))
    }

    pub(crate) fn items(self) -> impl Iterator<Item = Self> {
        let ids = if let Node::List(ids) = self.node() { &self.document.items[ids.range()] } else { &[] };
        // An item may become a row, so it costs more than a byte.
        ids.iter().take_while(move |_| self.document.spend(16)).map(move |&id| Self { id, ..self })
    }

    pub(crate) fn text(self) -> Option<&'a str> {
        match self.node() {
            Node::Text(text) if self.document.spend(text.range().len()) => Some(&self.document.text[text.range()]),
            _ => None,
        }
    }

    /// Text as it is, and a number as its digits.
    pub(crate) fn name(self) -> Option<Cow<'a, str>> {
        self.text().map(Cow::Borrowed).or_else(|| Some(self.integer()?.to_string().into()))
    }

    /// A boolean is 0 or 1. JSON dumps write some numbers as strings.
    pub(crate) fn integer(self) -> Option<i64> {
        match self.node() {
            Node::Integer(number) => Some(number),
            Node::Float(number) => (number.fract() == 0.0 && number.abs() < 2f64.powi(63)).then_some(number as i64),
            _ => integer(self.text()?.as_bytes()),
        }
    }

    pub(crate) fn float(self) -> Option<f64> {
        match self.node() {
            Node::Float(number) => Some(number),
            Node::Integer(number) => Some(number as f64),
            _ => self.text()?.parse().ok(),
        }
    }
}
