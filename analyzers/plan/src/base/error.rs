//! Why a planner gives no answer.

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Graph(#[from] marey_graph::Error),
    #[error(transparent)]
    Format(#[from] marey_format::Error),
    /// The question has no answer from this input. The text says what to supply.
    #[error("{0}")]
    Refused(String),
}

impl Error {
    /// Puts `context`, such as the file and line that asked, before the reason.
    pub(crate) fn with_context(self, context: &str) -> Self {
        Self::Refused(format!("{context}: {self}"))
    }
}

impl From<marey_gpus::Error> for Error {
    fn from(error: marey_gpus::Error) -> Self {
        Self::Refused(error.to_string())
    }
}

/// Returns [`Error::Refused`], with a text that is formatted as by `format!`.
macro_rules! refuse {
    ($($text:tt)*) => { return Err($crate::base::error::Error::Refused(format!($($text)*))) };
}
pub(crate) use refuse;
