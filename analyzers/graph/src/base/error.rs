//! Why a trace cannot be analysed.

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Format(#[from] marey_format::Error),
    #[error("the trace has no rank {asked}; its ranks are from {lowest} to {highest}")]
    NoSuchRank { asked: i32, lowest: i32, highest: i32 },
    #[error("the trace has none of the steps asked for; its steps are from {first} to {last}")]
    NoSuchStep { first: i64, last: i64 },
    #[error("the detail before step {first_whole} was retired, to keep within --max-size; ask for later steps")]
    StepsDeleted { first_whole: i64 },
    #[error("the trace holds no finished work to analyse; `marey check` says whether it is damaged")]
    Empty,
    #[error("the files of rank {0} changed while they were analysed; try again")]
    Changed(i32),
    #[error("{0}")]
    Engine(String),
}
