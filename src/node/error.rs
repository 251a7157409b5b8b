use std::path::PathBuf;
use std::time::Duration;

use crate::block::{self, Filesystem};
use crate::choice::UnknownChoice;
use crate::os::OsError;
use crate::pool::{self, ImageId, PoolId};
use crate::quantity::Bytes;

pub type Result<T, E = Error> = std::result::Result<T, E>;

const WAYS_OUT: &str = "stop the pod first, raise maxFreeze in the VolumeSnapshotClass, or use a \
    pool with reflink (xfs or btrfs)";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Block(#[from] block::Error),
    #[error(transparent)]
    Pool(#[from] pool::Error),
    #[error(transparent)]
    Os(#[from] OsError),

    #[error(transparent)]
    Unknown(#[from] UnknownChoice),
    #[error("parameter {key}: {problem}")]
    BadParameter { key: &'static str, problem: String },
    #[error(
        "the size must be at least {} ({reason}), which is over the limit of {limit} bytes; raise \
         the limit",
        Bytes(*.needed)
    )]
    OverLimit { needed: u64, limit: u64, reason: String },

    #[error("{} {} does not exist", .0.kind, .0)]
    NotFound(ImageId),
    #[error("another call is working on {0}; try again when it has finished")]
    Busy(String),
    #[error("pool {pool:?} is out of reach: {cause}")]
    PoolUnavailable { pool: String, cause: String },
    #[error(
        "pool {pool} is not on node {node:?} at present; mount its disk, or add it with --pool"
    )]
    PoolAbsent { pool: PoolId, node: String },
    #[error(
        "{name:?} already exists, with {difference}; use another name, or repeat the first request"
    )]
    NameTaken { name: String, difference: String },

    #[error(
        "the volume holds {holds}, so it cannot be mounted as {wanted}; it is never reformatted"
    )]
    WrongContent { holds: String, wanted: String },
    #[error("the volume is {}, too small for {filesystem}; grow it to \
        {}", Bytes(*.size), Bytes(.filesystem.minimum_size()))]
    TooSmall { size: u64, filesystem: Filesystem },
    #[error(
        "the record of {0} says that it is blank, but its image holds data; nothing was formatted"
    )]
    NotBlank(ImageId),

    #[error("the volume is attached to node {0:?}; detach it there first")]
    AttachedTo(String),
    #[error(
        "node {0:?} never confirmed its detach and still has the image locked; stop the pod that \
         uses it there, or power that node off and wait for its lock to lapse"
    )]
    LockLives(String),
    #[error(
        "node {node:?} never confirmed its detach, and this pool's locks do not fence; make sure \
         that the node is off, and then give it the taint node.kubernetes.io/out-of-service or run \
         `bowline force-detach {id} --node {node}`"
    )]
    AwaitsWord { node: String, id: ImageId },
    #[error(
        "the volume is shut down on node {node:?}, but stays locked while it is in use by {users}; \
         stop that pod, or power that node off"
    )]
    StillRunning { node: String, users: String },
    #[error("the volume is attached to node {0:?}, which alone can hold it still to be copied")]
    HeldElsewhere(String),
    #[error(
        "this access mode needs a shared pool; on one node's disk use ReadWriteOnce, or \
         ReadOnlyMany with a content source"
    )]
    NotShared,
    #[error(
        "writers on several nodes need direct I/O, which this pool cannot do with a sectorSize of \
         {0}"
    )]
    NoDirectIo(u32),
    #[error("the volume is already attached {0}; detach it first")]
    AttachedDifferently(String),
    #[error(
        "the volume is not attached to node {0:?} for this kind of access; call \
         ControllerPublishVolume first"
    )]
    NotAttached(String),
    #[error(
        "node {node:?} has its limit of {limit} volumes attached; detach one or raise --max-volumes"
    )]
    AttachLimit { node: String, limit: usize },

    #[error("the volume is still mounted at {0:?}; unpublish or unstage it there first")]
    StillMounted(PathBuf),
    #[error("{0:?} does not hold this volume; call NodeStageVolume first")]
    NotStaged(PathBuf),
    #[error("the volume is not mounted at {0:?}")]
    NotMountedAt(PathBuf),
    #[error("something else is mounted at {0:?}; unmount it or use another path")]
    Occupied(PathBuf),
    #[error("the volume is already mounted at {path:?}, \
        {}", if *.read_only { "read-only" } else { "writable" })]
    MountedDifferently { path: PathBuf, read_only: bool },
    #[error("{path:?} cannot be a mount point: {cause}")]
    BadMountPoint { path: PathBuf, cause: std::io::Error },
    #[error("the volume allows a single writer, and is published at {0:?}")]
    SingleWriter(PathBuf),
    #[error("the volume is {}, not {}; call ControllerExpandVolume \
        first", Bytes(*.size), Bytes(*.wanted))]
    NotExpanded { size: u64, wanted: u64 },

    #[error(
        "copying {} would keep the volume frozen for about {estimate:.1?}, and the limit is \
         {limit:?}; {WAYS_OUT}",
        Bytes(*.data)
    )]
    TooSlow { data: u64, estimate: Duration, limit: Duration },
    #[error(
        "the copy did not finish in the {0:?} that the volume may stay frozen, and is not tried \
         again for an hour; {WAYS_OUT}"
    )]
    Overran(Duration),
    #[error(
        "{0} is being written and cannot be frozen, so a copy could be torn; stop its writer, or \
         snapshot it alone in a pool with reflink"
    )]
    BeingWritten(ImageId),
    #[error(
        "the snapshot was called off: the controller or another node did not go on in time, or \
         someone thawed the volume"
    )]
    CalledOff,
    #[error("the source is {}, larger than the size that was asked for; ask for at least \
        that", Bytes(*.0))]
    SmallerThanSource(u64),
    #[error("the source does not suit this request: {0}")]
    UnfitSource(String),
    #[error(
        "the volume was restored only to be read; restore it again with a writable access mode"
    )]
    Sealed,
    #[error(
        "the transfer stopped at byte {position}, and goes on from there when the call is \
         repeated: {cause}"
    )]
    TransferBroken { position: u64, cause: String },
    #[error("the move was called off: the volume was attached, grown, deleted or moved meanwhile")]
    MoveCalledOff,
    #[error(
        "another pool of the group is not ready, and another call needs one of this pool's volumes"
    )]
    GaveWay,
    #[error(
        "the draft of {0} is missing, though its source has handed it over; the source still has \
         the data"
    )]
    DraftMissing(ImageId),
    #[error(
        "the filesystem has shut down after an error; restart its pod, so that it is mounted afresh"
    )]
    ShutDown,
    #[error(
        "the filesystem has turned read-only after an error; restart its pod and, if it recurs, \
         run `bowline repair`"
    )]
    TurnedReadOnly,
    #[error(
        "the ext4 has found damage, and may refuse writes; stop its pod and run `bowline repair`"
    )]
    FoundDamage,
    #[error(
        "the pool cannot do direct I/O at a sector size of {0}, so pages are cached twice; delete \
         the volume's snapshots and restart its pod, or use sectorSize 4096, on a filesystem that \
         has direct I/O"
    )]
    Buffered(u32),
    #[error("a repair is under way or was cut off; run `bowline repair {0}` to its end")]
    HalfRepaired(ImageId),
    #[error("the volume holds no filesystem that the driver made or imported")]
    NoFilesystem,
    #[error(
        "the volume is encrypted, and no passphrase was given; its class must name a node-stage \
         secret that has the key \"passphrase\""
    )]
    NoPassphrase,
    #[error(
        "the volume has to be unlocked again; stop all its pods on this node, and wait for it to \
         be detached"
    )]
    Relocked,
    #[error(
        "the passphrase does not open this volume, which is untouched; if it was changed, add \
         previousPassphrase"
    )]
    WrongPassphrase,
    #[error("the volume is mounted; stop its pod first")]
    InUse,
    #[error("{0} is not a stray device; `bowline check` lists those")]
    NotStray(String),
    #[error("cannot import {path:?}: {problem}")]
    CannotImport { path: PathBuf, problem: String },
    #[error("the node plugin is stopping; try again when it is back")]
    Stopping,
    #[error(
        "with data=journal the kernel's own thread writes the data, which no write limit can hold; \
         leave out the mount option or the limit"
    )]
    JournalEscapesLimits,
    #[error("the record of {id} cannot be mended: {problem}")]
    CannotMend { id: ImageId, problem: String },
    #[error("another node has the volume mapped, and only that one can mend its record")]
    MappedElsewhere,
    #[error("the two snapshots are not of the same volume")]
    UnrelatedSnapshots,
    #[error("starting_offset {offset} is past the snapshot's end, {size}")]
    PastTheEnd { offset: u64, size: u64 },
}
