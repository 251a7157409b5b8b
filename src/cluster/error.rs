use crate::pool::{GroupId, PoolId};
use crate::quantity::Bytes;
use crate::volume;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Volume(#[from] volume::Error),
    /// A node's own refusal, which passes through with its code.
    #[error("{message}")]
    Refused { code: tonic::Code, message: String },
    #[error("node {node} is not answering: {cause}")]
    Silent { node: String, cause: String },
    #[error("the peer API carried {0}; do controller and node run the same version?")]
    Garbled(&'static str),
    #[error("the Kubernetes API failed: {0}")]
    Kubernetes(String),
    #[error("only the controller's certificate may ask this")]
    NotTheController,
    #[error("the controller has given no leave to read this, or it was used or has run out")]
    NoPermit,
    #[error("the snapshot is part of {0}; delete the group")]
    InGroup(GroupId),
    #[error("snapshot_ids are not the members of {0}")]
    WrongMembers(GroupId),
    #[error("group snapshot {0} does not exist")]
    NoSuchGroup(GroupId),
    #[error("this is node {found:?}, not {wanted:?}")]
    WrongNode { found: String, wanted: String },
    #[error("pool {pool} is on no node that answers; {}", .clue.as_deref().unwrap_or("start its node or mount its disk"))]
    PoolOutOfReach { pool: PoolId, clue: Option<String> },
    #[error("node {0:?} does not exist")]
    NoSuchNode(String),
    #[error("no volume has the id or name {0:?}")]
    NoSuchVolume(String),
    #[error("the volume is in a local pool on node {0:?}, so no other node could take it over")]
    NothingToForce(String),
    #[error("node {node:?} cannot reach the shared pool {pool:?}: {clue}")]
    PoolNotOnNode { pool: String, node: String, clue: String },
    #[error("the volume is in a pool on node {home:?}, so it cannot be attached on {wanted:?}")]
    Pinned { home: String, wanted: String },
    #[error("no node that the topology allows has a pool called {0:?}")]
    NoCandidate(String),
    #[error("no pool called {pool:?} has room for {}; the most is {}", Bytes(*.wanted), Bytes(*.most))]
    NoRoom { pool: String, wanted: u64, most: u64 },
}

impl Error {
    pub(super) fn is(&self, code: tonic::Code) -> bool {
        super::codes::of_cluster(self) == code
    }
}
