//! Why a question about a trace cannot be answered.

use marey_graph::RankNumber;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Graph(#[from] marey_graph::Error),
    #[error("rank {0} has no steady step to fix; `marey summary` lists the ranks and their steps")]
    NothingToFix(RankNumber),
    #[error(
        "no kernel, collective, annotation, module or outermost operator is named like {0}; a pattern must fit the whole name, as *gemm* does"
    )]
    NothingToScale(String),
    #[error("there is no bottleneck of the kind {kind:?}; choose from {known}")]
    NoSuchKind { kind: String, known: String },
    #[error("no change of costs stands for a fix of {0}; `marey predict --microbatches` lays the schedule out again")]
    NoEditFor(&'static str),
    #[error(
        "the trace says nothing of memory; record the job with marey, profile it with profile_memory=True, or give a memory snapshot"
    )]
    NoMemory,
    #[error("a memory snapshot has no steps or times to analyse; give it to `marey memory`")]
    OnlyMemory,
}
