//! Ids. Only text that parses as one is ever used as a file name.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

#[derive(Debug, thiserror::Error)]
#[error("not an id that Bowline issues")]
pub struct ForeignId;

/// Accepts only the spelling that `Display` gives, so that one image has one id.
fn hexadecimal(text: &str, digits: usize) -> Result<u128, ForeignId> {
    let is_canonical = text.len() == digits
        && text.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'));
    u128::from_str_radix(text, 16).ok().filter(|_| is_canonical).ok_or(ForeignId)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PoolId(u64);

impl PoolId {
    pub fn random() -> Self {
        let (high, low) = Uuid::new_v4().as_u64_pair();
        Self(high ^ low)
    }
}

impl FromStr for PoolId {
    type Err = ForeignId;

    fn from_str(text: &str) -> Result<Self, ForeignId> {
        hexadecimal(text, 16)?.try_into().map(Self).map_err(|_| ForeignId)
    }
}

impl fmt::Display for PoolId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:016x}", self.0)
    }
}

/// The hash of a name. A repeated request finds its image by this, with no index to keep.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(Uuid);

impl Key {
    pub fn of(name: &str) -> Self {
        const NAMESPACE: Uuid = Uuid::from_u128(0xb0e1_11e0_5c1a_4d0b_9a7e_6c3f_2f1d_8e54);
        Self(Uuid::new_v5(&NAMESPACE, name.as_bytes()))
    }

    pub fn hash(self) -> i64 {
        let (high, low) = self.0.as_u64_pair();
        (high ^ low).cast_signed()
    }

    pub(super) fn first_byte(self) -> u8 {
        self.0.as_bytes()[0]
    }
}

impl FromStr for Key {
    type Err = ForeignId;

    fn from_str(text: &str) -> Result<Self, ForeignId> {
        Ok(Self(Uuid::from_u128(hexadecimal(text, 32)?)))
    }
}

impl fmt::Display for Key {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.simple().fmt(out)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    Volume,
    Snapshot,
}

impl Kind {
    fn prefix(self) -> &'static str {
        match self {
            Self::Volume => "vol",
            Self::Snapshot => "snap",
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(if *self == Self::Volume { "volume" } else { "snapshot" })
    }
}

/// The id of a volume or snapshot: `vol-POOL-KEY`. It is short enough to be a Kubernetes label.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ImageId {
    pub kind: Kind,
    /// The pool where the image was made.
    pub pool: PoolId,
    pub key: Key,
}

impl ImageId {
    pub fn parse(kind: Kind, text: &str) -> Option<Self> {
        text.parse().ok().filter(|id: &Self| id.kind == kind)
    }

    /// Sorts before every real id of its kind.
    pub(super) fn lowest(kind: Kind) -> Self {
        Self { kind, pool: PoolId(0), key: Key(Uuid::nil()) }
    }

    /// The id that a file's name starts with.
    pub fn of_file(name: &str) -> Option<Self> {
        name.split_once('.')?.0.parse().ok()
    }
}

impl FromStr for ImageId {
    type Err = ForeignId;

    fn from_str(text: &str) -> Result<Self, ForeignId> {
        let (prefix, rest) = text.split_once('-').ok_or(ForeignId)?;
        let (pool, key) = rest.split_once('-').ok_or(ForeignId)?;
        let kind = [Kind::Volume, Kind::Snapshot]
            .into_iter()
            .find(|kind| kind.prefix() == prefix)
            .ok_or(ForeignId)?;
        Ok(Self { kind, pool: pool.parse()?, key: key.parse()? })
    }
}

impl fmt::Display for ImageId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}-{}-{}", self.kind.prefix(), self.pool, self.key)
    }
}

/// The id of a group snapshot: `group-KEY`. Its members may be in any pools.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GroupId(Key);

impl GroupId {
    pub fn of(name: &str) -> Self {
        Self(Key::of(name))
    }
}

impl FromStr for GroupId {
    type Err = ForeignId;

    fn from_str(text: &str) -> Result<Self, ForeignId> {
        text.strip_prefix("group-").ok_or(ForeignId)?.parse().map(Self)
    }
}

impl fmt::Display for GroupId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "group-{}", self.0)
    }
}

macro_rules! stored_as_text {
    ($($id:ty),*) => {$(
        impl Serialize for $id {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $id {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }
    )*};
}

stored_as_text!(PoolId, ImageId, GroupId);
