use tonic::{Code, Status};

use crate::pool::{GroupId, ImageId, PoolId};
use crate::quantity::Bytes;
use crate::{kubernetes, node, peer};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Peer(#[from] peer::Error),
    #[error(transparent)]
    Kubernetes(#[from] kubernetes::Error),
    /// What a node has said is wrong with a pool that the call needs.
    #[error("{0}")]
    PoolProblem(String),
    /// The same, where a pool on another node would do.
    #[error("{0}")]
    PoolUnfit(String),
    #[error("{kind} {0} is gone with its pool, which was retired or whose Node was \
        deleted", kind = .0.kind)]
    Lost(ImageId),
    #[error("the controller is stopping; the nodes go on copying, so repeat the call")]
    Stopping,
    #[error("the snapshot is part of {0}; delete the group")]
    InGroup(GroupId),
    #[error("snapshot_ids are not the members of {0}")]
    WrongMembers(GroupId),
    #[error("group snapshot {0} does not exist")]
    NoSuchGroup(GroupId),

    #[error("pool {pool} is on no node that answers; \
        {}", .clue.as_deref().unwrap_or("start its node or mount its disk"))]
    PoolOutOfReach { pool: PoolId, clue: Option<String> },
    #[error("node {0:?} does not exist")]
    NoSuchNode(String),
    #[error("no volume has the id or name {0:?}")]
    NoSuchVolume(String),
    #[error(
        "no deleted volume that is still kept has the id or name {0:?}; `bowline volumes \
         --deleted` lists them"
    )]
    NotKept(String),
    #[error("{given:?} could mean any of {}; name one by its id", .ids.join(", "))]
    Ambiguous { given: String, ids: Vec<String> },
    #[error("that is no orphan: {0}")]
    NoOrphan(String),
    #[error("the volume is in a local pool on node {0:?}, so no other node could take it over")]
    NothingToForce(String),
    #[error("node {node:?} cannot reach the shared pool {pool:?}: {clue}")]
    PoolNotOnNode { pool: String, node: String, clue: String },
    #[error("the volume is in a pool on node {home:?}, so it cannot be attached on {wanted:?}")]
    Pinned { home: String, wanted: String },
    #[error("node {node:?} has no local pool called {pool:?}, so the volume cannot move there")]
    NoCounterpart { pool: String, node: String },
    #[error("node {0:?} is cordoned, or the volume's class does not allow it")]
    NodeNotAllowed(String),
    #[error("the move was abandoned, since the volume is wanted on that node no more")]
    Unwanted,
    #[error("no other node that takes pods has the pool and room")]
    NoTaker,
    #[error("the volume is in the shared pool {0:?}, so it need not move: attach it on any node")]
    NothingToMove(String),
    #[error("{0} volumes are moving already; this one starts when one of them has arrived")]
    TooManyMoves(usize),
    #[error(
        "{id} was moving when the pool at one end was lost; the copy in pool {pool} may lack the \
         latest writes, so it is used only on your word: run `bowline repair {id} --yes`, or \
         delete the volume"
    )]
    Stranded { id: ImageId, pool: PoolId },
    #[error("{subject} still holds {left} volumes or snapshots")]
    NotEmpty { subject: String, left: usize },
    #[error(
        "no pool has the id {0:?}; it is the middle part of a volume's id, and is in the pool's \
         pool.json"
    )]
    NoSuchPool(String),
    #[error(
        "without Kubernetes there is nowhere to note that; take the pool off its node, and restart \
         the controller"
    )]
    NowhereToNote,
    #[error("mobility: follow needs rights that the chart grants only with mobility.enabled=true")]
    MobilityOff,
    #[error("no node that the topology allows has a pool called {0:?}")]
    NoCandidate(String),
    #[error("no pool called {pool:?} has room for {}; the most is \
        {}", Bytes(*.wanted), Bytes(*.most))]
    NoRoom { pool: String, wanted: u64, most: u64 },
}

impl Error {
    /// Callers act on the code, so this match has no wildcard.
    pub fn code(&self) -> Code {
        use Error::*;
        match self {
            Peer(error) => error.code(),
            Kubernetes(_)
            | PoolProblem(_)
            | PoolOutOfReach { .. }
            | PoolNotOnNode { .. }
            | Stopping => Code::Unavailable,
            TooManyMoves(_) => Code::Aborted,
            Ambiguous { .. } | InGroup(_) | WrongMembers(_) | MobilityOff => Code::InvalidArgument,
            NoSuchNode(_) | NoSuchVolume(_) | NoSuchPool(_) | NotKept(_) | NoSuchGroup(_)
            | Lost(_) => Code::NotFound,
            Pinned { .. }
            | NothingToForce(_)
            | NothingToMove(_)
            | NoCounterpart { .. }
            | NodeNotAllowed(_)
            | NotEmpty { .. }
            | NowhereToNote
            | NoOrphan(_)
            | Unwanted
            | Stranded { .. } => Code::FailedPrecondition,
            NoCandidate(_) | NoTaker | NoRoom { .. } | PoolUnfit(_) => Code::ResourceExhausted,
        }
    }

    pub fn is(&self, code: Code) -> bool {
        self.code() == code
    }

    /// Whether the work may still be going on, so that a repeated call could finish it.
    pub(super) fn is_inconclusive(&self) -> bool {
        matches!(self.code(), Code::Unavailable | Code::Aborted)
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        Self::new(error.code(), error.to_string())
    }
}

impl From<node::Error> for Error {
    fn from(error: node::Error) -> Self {
        Self::Peer(error.into())
    }
}

impl From<crate::choice::UnknownChoice> for Error {
    fn from(error: crate::choice::UnknownChoice) -> Self {
        Self::Peer(error.into())
    }
}
