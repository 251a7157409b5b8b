//! What a pool knows about one image.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Error, ImageId};
use crate::block::Filesystem;

/// The version of `pool.json` and of records. Anything newer is refused and left alone.
pub const FORMAT: u64 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Record {
    pub format: u64,
    pub id: ImageId,
    pub name: String,
    pub size: u64,
    pub layout: Layout,
    pub content: Content,
    /// The nodes that the volume is attached to. A local pool has at most one.
    pub holders: Vec<Holder>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub claim: Option<Claim>,
    /// Set for as long as `resize2fs` may be at work, so that an interruption is followed by a check.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub resizing: bool,
    /// The image is as good as gone; only its files remain to be removed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub deleted: bool,
}

/// What is chosen when a volume is made.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Layout {
    pub provisioning: Provisioning,
    /// Never changes: a filesystem made for one sector size may not mount on another.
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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Holder {
    pub node: String,
    pub read_only: bool,
    /// Attached as a raw device, not to be mounted.
    pub raw: bool,
}

/// The Kubernetes claim that the volume was made for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Claim {
    pub namespace: String,
    pub name: String,
}

impl Record {
    pub fn blank(id: ImageId, name: String, size: u64, layout: Layout) -> Self {
        let (content, holders) = (Content::Blank, Vec::new());
        Self { format: FORMAT, id, name, size, layout, content, holders, claim: None, resizing: false, deleted: false }
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        encode(self)
    }

    pub(super) fn decode(id: ImageId, text: &[u8]) -> Result<Self, Unreadable> {
        let record: Self = decode(text)?;
        let is_sane = record.id == id
            && (1..1 << 63).contains(&record.size)
            && record.size.is_multiple_of(4096)
            && matches!(record.layout.sector_size, 512 | 4096);
        if is_sane { Ok(record) } else { Err(Unreadable::Damaged("its id, size or sector size is impossible".into())) }
    }
}

#[derive(Debug)]
pub(super) enum Unreadable {
    Newer(u64),
    Damaged(String),
}

impl Unreadable {
    pub fn into_error(self, what: impl ToString, damaged: impl FnOnce(String) -> Error) -> Error {
        match self {
            Self::Newer(found) => Error::NewerFormat { what: what.to_string(), found },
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
pub(super) fn decode<T: DeserializeOwned>(text: &[u8]) -> Result<T, Unreadable> {
    #[derive(Deserialize)]
    struct Version {
        format: u64,
    }
    let damaged = |error: serde_json::Error| Unreadable::Damaged(error.to_string());
    match serde_json::from_slice::<Version>(text).map_err(damaged)?.format {
        0 => Err(Unreadable::Damaged("there is no format 0".into())),
        FORMAT => serde_json::from_slice(text).map_err(damaged),
        newer => Err(Unreadable::Newer(newer)),
    }
}
