use std::path::PathBuf;

use super::{ImageId, PoolId};
use crate::os::OsError;
use crate::quantity::Bytes;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Os(#[from] OsError),
    #[error(transparent)]
    Block(#[from] crate::block::Error),
    #[error("{0:?} is not a directory")]
    NotADirectory(PathBuf),
    #[error("{0:?} holds no pool; is its disk mounted?")]
    NoPool(PathBuf),
    #[error("{0:?} is already in use as a pool, by another process or under another name")]
    Owned(PathBuf),
    #[error("{path:?} is a {} pool; give it with \
        {}", if *.is_shared { "shared" } else { "local" }, if *.is_shared { "--shared-pool" } else { "--pool" })]
    OtherKind { path: PathBuf, is_shared: bool },
    #[error("{path:?} cannot be a shared pool: {cause}")]
    Unshareable { path: PathBuf, cause: String },
    #[error("{} {} has moved to another pool, or is on its way", .0.kind, .0)]
    Elsewhere(ImageId),
    #[error("another node is working on {0}; try again when it has finished")]
    Contended(ImageId),
    #[error("{0:?} is not a mount point; mount the pool's disk there")]
    NotAMountPoint(PathBuf),
    #[error(
        "a disk that held a pool belongs at {0:?} and is not mounted; mount it or, to use this \
         place without it, run `setfattr -x trusted.bowline.disk` on that directory"
    )]
    DiskNotMounted(PathBuf),
    #[error(
        "{path:?} no longer holds pool {expected}; mount its disk again, or restart the driver if \
         it was replaced"
    )]
    Displaced { path: PathBuf, expected: PoolId },
    #[error(
        "{path:?} cannot be used: {cause}; restore it, since the pool is not repaired by guesswork"
    )]
    DamagedPool { path: PathBuf, cause: String },
    #[error(
        "{what} has format {found}, and this version of Bowline knows only up to {known}; upgrade \
         Bowline"
    )]
    NewerFormat { what: String, found: u64, known: u64 },
    #[error(
        "the record {path:?} is damaged: {cause}; the image is untouched, and `bowline repair` \
         mends the record"
    )]
    DamagedRecord { path: PathBuf, cause: String },
    #[error("the image {0:?} is missing; put it back, or delete the volume")]
    ImageMissing(PathBuf),
    #[error(
        "the image {path:?} is {length} bytes long, shorter than the recorded {recorded}; put the \
         whole image back"
    )]
    ImageShort { path: PathBuf, length: u64, recorded: u64 },
    #[error("the image of {0} is locked: it is attached, or being exported or copied")]
    Locked(ImageId),
    #[error("pool {pool:?} has room for {}, not {}; free some space or use another \
        pool", Bytes(*.room), Bytes(*.wanted))]
    Full { pool: String, wanted: u64, room: u64 },
    #[error("pool {pool:?} is {} short of what it has promised and reserved; free some \
        space", Bytes(*.short))]
    Overdrawn { pool: String, short: u64 },
    #[error(
        "pool {pool:?} has only {} free, and could drop a write without an error, so volumes that \
         may need new blocks are stopped; free some space",
        Bytes(*.free).rounded()
    )]
    NearlyFull { pool: String, free: u64 },
    #[error("{} is more than the largest file this pool's filesystem can hold, \
        {}", Bytes(*.size), Bytes(*.largest))]
    TooLarge { size: u64, largest: u64 },
}
