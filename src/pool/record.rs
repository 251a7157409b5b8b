//! What a pool knows about one image.

use std::time::{Duration, SystemTime};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Error, GroupId, ImageId, Kind, MoveState};
use crate::block::{Filesystem, Limits, luks};
use crate::quantity::MIB;

/// The newest version of a record. Anything newer is refused and left alone.
pub const RECORD_FORMAT: u64 = 2;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Record {
    /// Always 1 in memory. A record is stored in the oldest format that can hold it.
    pub format: u64,
    pub id: ImageId,
    pub name: String,
    pub size: u64,
    /// What the claim asked for, if that was rounded up. Since format 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub requested: Option<u64>,
    pub layout: Layout,
    pub content: Content,
    /// Set if the image is encrypted. Then `size` includes the header, and `content` is what lies
    /// behind it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub header: Option<Header>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub passphrase_changed_at: Option<SystemTime>,
    /// An encrypted volume has been mounted from a read-only device since it was last writable, so
    /// others can be too.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_prepared: bool,
    #[serde(default, skip_serializing_if = "Limits::is_none")]
    pub limits: Limits,
    /// The volume is mounted with `data=journal`, whose writes no limit can hold. Since format 2.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub journals_data: bool,
    /// A copy of an encrypted btrfs, which can get an id of its own only once it is unlocked.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub needs_new_id: bool,
    /// The nodes that the volume is attached to. A local pool has at most one.
    pub holders: Vec<Holder>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub claim: Option<Claim>,
    /// The volume or snapshot that this is a copy of. It need not exist any more.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<ImageId>,
    /// The instant that a copy shows.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub taken_at: Option<SystemTime>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group: Option<Group>,
    /// The volume moves to whichever node it is attached on.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub follows: bool,
    #[serde(rename = "passage", default, skip_serializing_if = "Option::is_none")]
    pub move_state: Option<MoveState>,
    /// The image may share blocks with another, and then needs new ones to be rewritten.
    #[serde(rename = "shares", default, skip_serializing_if = "std::ops::Not::not")]
    pub has_shared_blocks: bool,
    /// In a pool that cannot tell which blocks are shared, only images of one family share any.
    /// Since format 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub family: Option<u64>,
    /// A copy that was made only to be read, and so was promised no room to be written.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub read_only: bool,
    /// A snapshot that only carries a clone to another pool.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub transient: bool,
    /// Set for as long as the driver may have the filesystem frozen, so that a restart thaws it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub frozen: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub overrun: Option<Overrun>,
    /// The image is still a draft, and durable up to this offset.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub progress: Option<u64>,
    /// Set for as long as `resize2fs` may be at work, so that an interruption is followed by a
    /// check.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub resizing: bool,
    /// The copy from before a repair, until its tool has ended by itself. Meanwhile nothing may use
    /// the image.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub repairing: Option<ImageId>,
    /// Kubelet takes the volume for staged, but the driver has unmounted it, so the next publish
    /// stages it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub restaging: bool,
    /// This snapshot is a volume that was deleted, and can be brought back until then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kept_until: Option<SystemTime>,
    /// The image is as good as gone; only its files remain to be removed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub deleted: bool,
}

/// What is chosen when a volume is made.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Layout {
    pub provisioning: Provisioning,
    /// Never rises: a filesystem made for small sectors may not mount on larger ones.
    pub sector_size: u32,
    /// `None` for a raw block volume.
    pub filesystem: Option<Filesystem>,
    pub mkfs_options: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Provisioning {
    #[default]
    Thick,
    Thin,
}

/// What the image holds. Only the first two allow mkfs, and nothing ever leads back to them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Content {
    /// Nothing was ever stored.
    Blank,
    /// mkfs was started, and its result was never handed out.
    Formatting,
    Filesystem(Filesystem),
    /// It was handed out as a raw device, so it may hold anything.
    Raw,
}

/// How far an image's LUKS header has got. Only the first two allow writing one, and nothing leads
/// back to them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Header {
    Blank,
    /// It was started, and was never opened.
    Formatting,
    Written,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Holder {
    pub node: String,
    pub read_only: bool,
    /// Attached as a raw device, not to be mounted.
    pub raw: bool,
    /// Other nodes may hold it in the same way.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub multi_node: bool,
    /// On that node, a device whose lock has lapsed can never write again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub fenced_by_lock: bool,
    /// Set once the volume counts as detached there, until the node is known to have stopped.
    #[serde(rename = "departure", default, skip_serializing_if = "Option::is_none")]
    pub pending_detach: Option<PendingDetach>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PendingDetach {
    Unconfirmed,
    /// An operator has vouched that the node writes no more.
    Forced,
}

/// The Kubernetes claim that the volume was made for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Claim {
    pub namespace: String,
    pub name: String,
}

/// What the members of a group snapshot have in common.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Group {
    pub id: GroupId,
    /// Tells one try from the next. Only members of the same try show the same instant.
    pub attempt: u64,
    pub members: u64,
}

/// A copy that did not finish within the time that the volume could stay frozen.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Overrun {
    pub data: u64,
    pub limit: Duration,
    pub at: SystemTime,
}

impl Record {
    pub fn blank(id: ImageId, name: String, size: u64, layout: Layout) -> Self {
        Self {
            format: 1,
            requested: None,
            journals_data: false,
            family: None,
            id,
            name,
            size,
            layout,
            content: Content::Blank,
            header: None,
            passphrase_changed_at: None,
            is_prepared: false,
            limits: Limits::default(),
            needs_new_id: false,
            holders: Vec::new(),
            claim: None,
            source: None,
            taken_at: None,
            group: None,
            follows: false,
            move_state: None,
            has_shared_blocks: false,
            read_only: false,
            transient: false,
            frozen: false,
            overrun: None,
            progress: None,
            resizing: false,
            repairing: None,
            restaging: false,
            kept_until: None,
            deleted: false,
        }
    }

    /// The record for a copy of this image. What is true of the bytes goes with them.
    pub fn copy(&self, id: ImageId, name: String) -> Self {
        let Self {
            content,
            header,
            passphrase_changed_at,
            needs_new_id,
            resizing,
            repairing,
            taken_at,
            ..
        } = *self;
        Self {
            content,
            header,
            passphrase_changed_at,
            needs_new_id,
            resizing,
            repairing,
            taken_at,
            requested: self.requested,
            source: Some(self.id),
            ..Self::blank(id, name, self.size, self.layout.clone())
        }
    }

    /// Where in the image its user's bytes start.
    pub fn data_start(&self) -> u64 {
        if self.header.is_some() { luks::HEADER_SIZE } else { 0 }
    }

    /// The size that its user gets.
    pub fn capacity(&self) -> u64 {
        self.size - self.data_start()
    }

    /// The least that a claim for a copy of it has to ask for: what its own claim did.
    pub fn restore_size(&self) -> u64 {
        // Records of format 1 do not say, but a size that is just above a round decimal one was
        // rounded up from it.
        let capacity = self.capacity();
        let decimal = capacity - capacity % 100_000_000;
        let was_rounded =
            decimal.next_multiple_of(MIB) == capacity && !capacity.is_multiple_of(256 * MIB);
        self.requested.unwrap_or(if was_rounded { decimal } else { capacity })
    }

    /// Notes what the claim asks for, once the size is set. Zero stands for no request.
    pub fn set_requested(&mut self, required: u64) {
        self.requested = Some(required).filter(|required| (1..self.capacity()).contains(required));
    }

    /// The holders that still count as attached.
    pub fn attachments(&self) -> impl Iterator<Item = &Holder> {
        self.holders.iter().filter(|holder| holder.pending_detach.is_none())
    }

    pub fn attachment_on(&self, node: &str) -> Option<&Holder> {
        self.attachments().find(|holder| holder.node == node)
    }

    /// Writers on several nodes share their lock with each other, and so with readers.
    pub fn has_joint_writers(&self) -> bool {
        self.holders.iter().any(|holder| holder.multi_node && !holder.read_only)
    }

    /// Whether this is the one copy that counts.
    pub fn is_present(&self) -> bool {
        !self.deleted && self.progress.is_none() && !self.is_in_transit()
    }

    /// What its claim has it as: this filesystem, or with none a raw device.
    pub fn filesystem(&self) -> Option<Filesystem> {
        match self.content {
            Content::Filesystem(found) => self.layout.filesystem.and(Some(found)),
            Content::Blank | Content::Formatting => self.layout.filesystem,
            Content::Raw => None,
        }
    }

    /// Whether it is the driver's own affair, and no caller's.
    pub fn is_unlisted(&self) -> bool {
        self.transient || self.kept_until.is_some()
    }

    /// Whether the image is never to be written.
    pub fn is_sealed(&self) -> bool {
        self.read_only || self.id.kind == Kind::Snapshot
    }

    /// The space that is set aside for the image, whatever it holds.
    pub fn promised_outright(&self) -> u64 {
        if self.is_sealed() || self.layout.provisioning == Provisioning::Thin {
            0
        } else {
            self.size
        }
    }

    /// A record travels between nodes as it is stored, so its format's version covers that too.
    pub fn for_peer(&self) -> Vec<u8> {
        self.encode()
    }

    pub fn from_peer(text: &[u8]) -> Result<Self, Error> {
        let damaged = |cause| Error::DamagedRecord { path: "a peer's".into(), cause };
        let checked =
            decode(text, RECORD_FORMAT).and_then(|Self { id, .. }| Self::decode(id, text));
        checked.map_err(|fault| fault.into_error("a peer's record", damaged))
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let needs_format_2 = self.requested.is_some()
            || self.family.is_some()
            || self.journals_data
            || !self.size.is_multiple_of(4096);
        encode(&Self { format: if needs_format_2 { 2 } else { 1 }, ..self.clone() })
    }

    pub(super) fn decode(id: ImageId, text: &[u8]) -> Result<Self, Unreadable> {
        let record = Self { format: 1, ..decode(text, RECORD_FORMAT)? };
        let is_sane = record.id == id
            && (record.data_start() + 1..1 << 63).contains(&record.size)
            && matches!(record.layout.sector_size, 512 | 4096)
            && record.size.is_multiple_of(record.layout.sector_size.into());
        if is_sane {
            Ok(record)
        } else {
            Err(Unreadable::Damaged("its id, size or sector size is impossible".into()))
        }
    }
}

#[derive(Debug)]
pub(super) enum Unreadable {
    Newer { found: u64, known: u64 },
    Damaged(String),
}

impl Unreadable {
    pub fn into_error(self, what: impl ToString, damaged: impl FnOnce(String) -> Error) -> Error {
        match self {
            Self::Newer { found, known } => {
                Error::NewerFormat { what: what.to_string(), found, known }
            }
            Self::Damaged(cause) => damaged(cause),
        }
    }
}

pub(super) fn encode(value: &impl Serialize) -> Vec<u8> {
    let mut text = serde_json::to_vec_pretty(value).expect("records hold only strings and numbers");
    text.push(b'\n');
    text
}

/// Looks at the format first, because a newer one may differ in everything else.
pub(super) fn decode<T: DeserializeOwned>(text: &[u8], known: u64) -> Result<T, Unreadable> {
    #[derive(Deserialize)]
    struct Version {
        format: u64,
    }
    let damaged = |error: serde_json::Error| Unreadable::Damaged(error.to_string());
    match serde_json::from_slice::<Version>(text).map_err(damaged)?.format {
        0 => Err(Unreadable::Damaged("there is no format 0".into())),
        found if found > known => Err(Unreadable::Newer { found, known }),
        _ => serde_json::from_slice(text).map_err(damaged),
    }
}
