//! What a peer call can fail with, and how that crosses the wire.

use tonic::{Code, Status};

use super::codes;
use crate::{node, pool};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Marks a status as the node's own answer. Any other failure leaves the outcome unknown.
const ANSWERED: &str = "bowline-answered";
/// Marks a status as saying that another node may have the image.
const ELSEWHERE: &str = "bowline-elsewhere";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Node(#[from] node::Error),
    /// A node's own refusal, which passes through with its code.
    #[error("{message}")]
    Refused { code: Code, message: String },
    /// The node does not have the image, and another may.
    #[error("{0}")]
    Elsewhere(String),
    #[error("node {node} is not answering: {cause}")]
    Silent { node: String, cause: String },
    #[error(
        "node {node} runs an older version of Bowline, which lacks the call {call}; upgrade it"
    )]
    Unsupported { node: String, call: &'static str },
    #[error("the peer API carried {0}; do controller and node run the same version?")]
    Garbled(&'static str),
    #[error("only the controller's certificate may ask this")]
    NotTheController,
    #[error("the controller has given no leave to read this, or it was used or has run out")]
    NoPermit,
    #[error("this is node {found:?}, not {wanted:?}")]
    WrongNode { found: String, wanted: String },
}

impl Error {
    pub fn code(&self) -> Code {
        match self {
            Self::Node(error) => codes::of_node(error),
            Self::Refused { code, .. } => *code,
            Self::Elsewhere(_) | Self::Silent { .. } | Self::WrongNode { .. } => Code::Unavailable,
            Self::Unsupported { .. } => Code::FailedPrecondition,
            Self::Garbled(_) => Code::Internal,
            Self::NotTheController | Self::NoPermit => Code::PermissionDenied,
        }
    }

    pub fn is(&self, code: Code) -> bool {
        self.code() == code
    }

    /// The status with which a node gives this error as its own answer.
    pub(super) fn into_answer(self) -> Status {
        let is_elsewhere = matches!(
            self,
            Self::Node(
                node::Error::Pool(pool::Error::Elsewhere(_)) | node::Error::PoolAbsent { .. }
            )
        );
        let mut status = Status::from(self);
        if is_elsewhere {
            status.metadata_mut().insert(ELSEWHERE, 1.into());
        }
        status.metadata_mut().insert(ANSWERED, 1.into());
        status
    }

    /// Returns `None` if the status is not a node's own answer.
    pub(super) fn from_answer(status: &Status) -> Option<Self> {
        let message = status.message().into();
        if status.metadata().contains_key(ELSEWHERE) {
            return Some(Self::Elsewhere(message));
        }
        status
            .metadata()
            .contains_key(ANSWERED)
            .then(|| Self::Refused { code: status.code(), message })
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        Self::new(error.code(), error.to_string())
    }
}

impl From<crate::choice::UnknownChoice> for Error {
    fn from(error: crate::choice::UnknownChoice) -> Self {
        node::Error::from(error).into()
    }
}
