//! What a stage holds: rows, and what each means for the rows around it.

use marey_format::internal::{
    Allocation, Collective, DeviceSample, Kernel, LiveBlock, NameId, RankTime, Span, StackSample, Synchronization,
    ThreadTime, words,
};
use serde::{Deserialize, Serialize};

/// A row that is sorted by its time.
#[derive(Serialize, Deserialize)]
pub(crate) enum Timed {
    Span(Span, Role),
    Sync(Synchronization),
    Allocation(Allocation),
    Collective(Box<Collective>),
    ThreadTime(ThreadTime),
    DeviceSample(DeviceSample),
    StackSample(StackSample),
    LiveBlock(LiveBlock),
}

/// What is sorted by its correlation id.
#[derive(Serialize, Deserialize)]
pub(crate) enum Launched {
    Launch(Launch),
    /// With what it says of itself, if it communicates.
    Kernel(Kernel, Option<Box<Call>>),
}

/// What a span means for the rows in and around it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) enum Role {
    #[default]
    Plain,
    /// An API call that may put work on a device.
    Launch,
    /// A module's forward pass, with the module's own name.
    Module(NameId),
    /// An autograd node, which takes the module of the forward operator with its sequence number.
    Backward,
    /// A request for a collective. Such spans nest, and each knows some of the facts.
    Call(Box<Call>),
    /// A collective that runs on the host. It becomes a row of `collectives`, and no span.
    Communicates(Box<Call>),
    /// A whole row, which neither gives nor takes anything.
    Verbatim,
}

/// What one span or kernel says of a collective.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Call {
    pub row: Collective,
    /// The peer's place in the group, where its global rank is not given.
    pub peer_in_group: Option<i32>,
    pub elements: Option<i64>,
    /// The collective is known to be NCCL's.
    pub is_on_device: bool,
}

impl Call {
    pub(crate) fn new(op: NameId) -> Self {
        let row = Collective { op, source: Some(words::TORCH), ..Collective::default() };
        Self { row, peer_in_group: None, elements: None, is_on_device: false }
    }

    /// Fills the gaps from what another span or kernel says.
    pub(crate) fn or(self, other: &Self) -> Self {
        let ours = self.row;
        let theirs = other.row;
        let row = Collective {
            op: if ours.op == words::UNKNOWN { theirs.op } else { ours.op },
            group_name: ours.group_name.or(theirs.group_name),
            sequence: ours.sequence.or(theirs.sequence),
            bytes: ours.bytes.or(theirs.bytes),
            peer: ours.peer.or(theirs.peer),
            dtype: ours.dtype.or(theirs.dtype),
            tag: ours.tag.or(theirs.tag),
            algorithm: ours.algorithm.or(theirs.algorithm),
            protocol: ours.protocol.or(theirs.protocol),
            communicator: ours.communicator.or(theirs.communicator),
            group_rank: ours.group_rank.or(theirs.group_rank),
            ..ours
        };
        Self {
            row,
            peer_in_group: self.peer_in_group.or(other.peer_in_group),
            elements: self.elements.or(other.elements),
            is_on_device: self.is_on_device || other.is_on_device,
        }
    }
}

/// An API call, with what its thread was doing.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Launch {
    pub start: RankTime,
    pub end: RankTime,
    pub step: Option<i64>,
    pub thread: Option<i64>,
    pub operator: Option<NameId>,
    pub module: Option<NameId>,
    /// What it carries, if its kernel communicates.
    pub calls: Vec<Call>,
}
