//! Domain types to the peer API's messages and back.

use std::str::FromStr;

use super::{Error, Result, proto};
use crate::pool::Room;
use crate::volume::{self, Access, PoolReport, SizeRange, Summary};

pub fn parse<T: FromStr>(text: &str) -> Result<T> {
    text.parse().map_err(|_| Error::Garbled("a malformed id"))
}

pub fn parse_optional<T: FromStr>(text: Option<String>) -> Result<Option<T>> {
    text.as_deref().map(parse).transpose()
}

impl From<SizeRange> for proto::SizeRange {
    fn from(SizeRange { required, limit }: SizeRange) -> Self {
        Self { required, limit }
    }
}

pub fn size_range(range: Option<proto::SizeRange>) -> SizeRange {
    range.map_or_else(SizeRange::default, |proto::SizeRange { required, limit }| SizeRange { required, limit })
}

impl From<Access> for proto::Access {
    fn from(access: Access) -> Self {
        let filesystem = if let Access::Mount(Some(filesystem)) = access { filesystem.name() } else { "" };
        Self { raw: access == Access::Raw, filesystem: filesystem.into() }
    }
}

pub fn access(access: Option<proto::Access>) -> Result<Access> {
    let access = access.ok_or(Error::Garbled("no kind of access"))?;
    Ok(if access.raw { Access::Raw } else { Access::mount(&access.filesystem)? })
}

impl From<Summary> for proto::Image {
    fn from(Summary { id, size, holders }: Summary) -> Self {
        Self { id: id.to_string(), size, holders }
    }
}

impl TryFrom<proto::Image> for Summary {
    type Error = Error;

    fn try_from(proto::Image { id, size, holders }: proto::Image) -> Result<Self> {
        Ok(Self { id: parse(&id)?, size, holders })
    }
}

impl From<PoolReport> for proto::PoolReport {
    fn from(PoolReport { name, id, room, problem }: PoolReport) -> Self {
        let room = room.map(|Room { thick, thin, largest }| proto::pool_report::Room { thick, thin, largest });
        Self { name, id: id.map(|id| id.to_string()), room, problem }
    }
}

impl TryFrom<proto::PoolReport> for PoolReport {
    type Error = Error;

    fn try_from(proto::PoolReport { name, id, room, problem }: proto::PoolReport) -> Result<Self> {
        let room = room.map(|proto::pool_report::Room { thick, thin, largest }| Room { thick, thin, largest });
        Ok(Self { name, id: parse_optional(id)?, room, problem })
    }
}

impl From<crate::choice::UnknownChoice> for Error {
    fn from(error: crate::choice::UnknownChoice) -> Self {
        volume::Error::from(error).into()
    }
}
