//! The crate's one error type. It can cross the wire, so that every rank raises the same.

use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Each message says what is wrong, where, and what to do.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Error {
    /// Tables or layouts that cannot be used. Nothing has changed.
    #[error("{0}")]
    Plan(String),
    /// A batch, or a forward call, that cannot be served. Nothing has changed.
    #[error("{0}")]
    Batch(String),
    /// A move that did not happen, or stopped at a valid layout.
    #[error("{0}")]
    Reshard(String),
    /// A file that is missing, damaged or unfit, or that could not be written.
    #[error("{0}")]
    Checkpoint(String),
    /// The ranks are in different calls. Nothing has changed.
    #[error("{0}")]
    Mismatch(String),
    /// Any other call that cannot be honoured.
    #[error("{0}")]
    Call(String),
    /// The transport failed. This rank's state is intact, but it can reach no other again.
    #[error("{0}")]
    Lost(String),
}

impl Error {
    /// The same message as another kind of error. A mismatched call stays one.
    pub(crate) fn recast(self, kind: fn(String) -> Self) -> Self {
        if matches!(self, Self::Mismatch(_)) { self } else { kind(self.to_string()) }
    }

    /// The same kind of error, with its message rewritten.
    pub(crate) fn reworded(self, reword: impl FnOnce(String) -> String) -> Self {
        match self {
            Self::Plan(text) => Self::Plan(reword(text)),
            Self::Batch(text) => Self::Batch(reword(text)),
            Self::Reshard(text) => Self::Reshard(reword(text)),
            Self::Checkpoint(text) => Self::Checkpoint(reword(text)),
            Self::Mismatch(text) => Self::Mismatch(reword(text)),
            Self::Call(text) => Self::Call(reword(text)),
            Self::Lost(text) => Self::Lost(reword(text)),
        }
    }
}

/// Returns the given kind of error, with a formatted message, unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::Error::$kind(format!($($message)+)));
        }
    };
}
pub(crate) use ensure;
