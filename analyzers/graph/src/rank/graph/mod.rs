//! The execution graph of one process, and its reduction to a skeleton under an edit.
//!
//! The graph knows that a collective starts and ends, but not how long its transfer takes or whom it waits for. That is
//! for the job's replay to say.

mod build;
mod editor;
mod hooks;
mod moments;
mod rank_graph;
mod skeleton;
mod streams;

pub(crate) use build::build_graph;
pub(crate) use rank_graph::{Edge, Lane, NodeIndex, RankGraph};
pub use skeleton::Skeleton;
pub(crate) use skeleton::{Keep, SkeletonNode, reduce};
