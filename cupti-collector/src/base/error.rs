//! The one error of the crate.

/// Why a recording could not start, or is incomplete.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("this process is already recording; finish that recording first")]
    AlreadyRecording,
    #[error("cannot record into {0}; choose a folder that can be written")]
    Folder(#[from] marey_format::Error),
    #[error("cannot start a thread to record with: {0}")]
    Thread(std::io::Error),
    #[error(
        "the trace is incomplete, because its folder failed or blocked; `marey check --repair` seals what is there"
    )]
    Incomplete,
}
