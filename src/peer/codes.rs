//! The one place where a node's errors get their gRPC codes. Callers act on the code, so no match
//! has a wildcard.

use rustix::io::Errno;
use tonic::{Code, Status};

use crate::os::OsError;
use crate::{block, node, pool};

impl From<node::Error> for Status {
    fn from(error: node::Error) -> Self {
        Self::new(of_node(&error), error.to_string())
    }
}

pub(super) fn of_node(error: &node::Error) -> Code {
    use node::Error::*;
    match error {
        Block(error) => of_block(error),
        Pool(error) => of_pool(error),
        Os(error) => of_os(error),
        TooSlow { .. } | Overran(_) | BeingWritten(_) | CalledOff | Sealed | ShutDown => {
            Code::FailedPrecondition
        }
        Relocked | TurnedReadOnly | FoundDamage | Buffered(_) | HalfRepaired(_) | NoFilesystem
        | InUse | NotStray(_) => Code::FailedPrecondition,
        CannotMend { .. } | MappedElsewhere => Code::FailedPrecondition,
        NoPassphrase
        | JournalEscapesLimits
        | WrongPassphrase
        | CannotImport { .. }
        | Unknown(_)
        | BadParameter { .. }
        | UnfitSource(_)
        | UnrelatedSnapshots
        | NotShared => Code::InvalidArgument,
        OverLimit { .. } | NotExpanded { .. } | SmallerThanSource(_) | PastTheEnd { .. } => {
            Code::OutOfRange
        }
        NotFound(_) | NotMountedAt(_) => Code::NotFound,
        Busy(_) | MoveCalledOff | GaveWay => Code::Aborted,
        PoolUnavailable { .. } | PoolAbsent { .. } | TransferBroken { .. } | Stopping => {
            Code::Unavailable
        }
        NameTaken { .. } | AttachedDifferently(_) | Occupied(_) | MountedDifferently { .. } => {
            Code::AlreadyExists
        }
        AttachLimit { .. } => Code::ResourceExhausted,
        DraftMissing(_) => Code::DataLoss,
        WrongContent { .. }
        | TooSmall { .. }
        | NotBlank(_)
        | AttachedTo(_)
        | LockLives(_)
        | AwaitsWord { .. }
        | StillRunning { .. }
        | HeldElsewhere(_)
        | NoDirectIo(_)
        | NotAttached(_)
        | StillMounted(_)
        | NotStaged(_)
        | BadMountPoint { .. }
        | SingleWriter(_) => Code::FailedPrecondition,
    }
}

fn of_pool(error: &pool::Error) -> Code {
    use pool::Error::*;
    match error {
        Os(error) => of_os(error),
        Block(error) => of_block(error),
        Contended(_) => Code::Aborted,
        NoPool(_)
        | Elsewhere(_)
        | OtherKind { .. }
        | Unshareable { .. }
        | NotADirectory(_)
        | Owned(_)
        | NotAMountPoint(_)
        | DiskNotMounted(_)
        | Displaced { .. }
        | DamagedPool { .. } => Code::Unavailable,
        NewerFormat { .. } | Locked(_) => Code::FailedPrecondition,
        DamagedRecord { .. } | ImageMissing(_) | ImageShort { .. } => Code::DataLoss,
        Full { .. } | Overdrawn { .. } | NearlyFull { .. } => Code::ResourceExhausted,
        TooLarge { .. } => Code::OutOfRange,
    }
}

fn of_block(error: &block::Error) -> Code {
    use block::Error::*;
    match error {
        Os(error) => of_os(error),
        BadMkfsOption { .. } | BadMountOption { .. } => Code::InvalidArgument,
        NoFreeDevice => Code::ResourceExhausted,
        NfsRefused { .. } => Code::Unavailable,
        ToolFailed { .. } | Unmountable { .. } => Code::Internal,
        NoLoopSupport(_)
        | NoDeviceMapper(_)
        | NoIoController(_)
        | StaticDev(_)
        | ReadOnlySys
        | DeviceInUse { .. }
        | MountInUse(_)
        | ToolMissing { .. }
        | NeedsRepair { .. }
        | OnlineGrowthRefused { .. }
        | UnreplayedLog
        | ReadOnlyGrowth => Code::FailedPrecondition,
    }
}

fn of_os(error: &OsError) -> Code {
    match error.errno() {
        Some(Errno::NOSPC | Errno::DQUOT) => Code::ResourceExhausted,
        Some(Errno::FBIG) => Code::OutOfRange,
        Some(Errno::NAMETOOLONG | Errno::LOOP) => Code::InvalidArgument,
        // A failing disk may or may not have done the work, so callers must not take this as final.
        Some(Errno::IO | Errno::ROFS | Errno::STALE | Errno::NOTCONN) => Code::Unavailable,
        Some(_) | None => Code::Internal,
    }
}
