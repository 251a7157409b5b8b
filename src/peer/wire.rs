//! Domain types to the peer API's messages and back.

use std::str::FromStr;
use std::time::Duration;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::proto::snapshot_request::Member;
use super::proto::{conditions, detach_request};
use super::{Error, Result, proto};
use crate::node::{
    self, Access, Chunk, Condition, Copy, DetachMode, PoolReport, RangeQuery, Severity, SizeRange,
    SnapshotSpec, Summary,
};
use crate::pool::{Group, MovedImages, Record, Room};

pub fn parse<T: FromStr>(text: &str) -> Result<T> {
    text.parse().map_err(|_| Error::Garbled("a malformed id"))
}

pub fn parse_optional<T: FromStr>(text: Option<String>) -> Result<Option<T>> {
    text.as_deref().map(parse).transpose()
}

pub fn to_json(value: &impl Serialize) -> Bytes {
    serde_json::to_vec(value).expect("reports hold only strings and numbers").into()
}

pub fn from_json<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    serde_json::from_slice(json).map_err(|_| Error::Garbled("a report that cannot be read"))
}

impl proto::Document {
    pub(super) fn of(value: &impl Serialize) -> Self {
        Self { json: to_json(value) }
    }
}

impl From<SizeRange> for proto::SizeRange {
    fn from(SizeRange { required, limit }: SizeRange) -> Self {
        Self { required, limit }
    }
}

pub fn size_range(range: Option<proto::SizeRange>) -> SizeRange {
    range.map_or_else(SizeRange::default, |proto::SizeRange { required, limit }| SizeRange {
        required,
        limit,
    })
}

impl From<Access> for proto::Access {
    fn from(access: Access) -> Self {
        let filesystem =
            if let Access::Mount(Some(filesystem)) = access { filesystem.name() } else { "" };
        Self { raw: access == Access::Raw, filesystem: filesystem.into() }
    }
}

pub fn access(access: Option<proto::Access>) -> Result<Access> {
    let access = access.ok_or(Error::Garbled("no kind of access"))?;
    Ok(if access.raw { Access::Raw } else { Access::mount(&access.filesystem)? })
}

impl From<DetachMode> for detach_request::DetachMode {
    fn from(mode: DetachMode) -> Self {
        match mode {
            DetachMode::Orderly => Self::Orderly,
            DetachMode::Insisting => Self::Insisting,
            DetachMode::Forced => Self::Forced,
        }
    }
}

impl From<detach_request::DetachMode> for DetachMode {
    fn from(mode: detach_request::DetachMode) -> Self {
        match mode {
            detach_request::DetachMode::Orderly => Self::Orderly,
            detach_request::DetachMode::Insisting => Self::Insisting,
            detach_request::DetachMode::Forced => Self::Forced,
        }
    }
}

impl From<Group> for proto::Group {
    fn from(Group { id, attempt, members }: Group) -> Self {
        Self { id: id.to_string(), attempt, members }
    }
}

fn group(group: Option<proto::Group>) -> Result<Option<Group>> {
    group
        .map(|proto::Group { id, attempt, members }| {
            Ok(Group { id: parse(&id)?, attempt, members })
        })
        .transpose()
}

impl From<Summary> for proto::Image {
    fn from(
        Summary { id, size, restore_size, holders, departed, source, taken_at, group, follows }: Summary,
    ) -> Self {
        let restore_size = Some(restore_size).filter(|least| *least < size);
        let source = source.map(|id| id.to_string());
        let taken_at = taken_at.map(Into::into);
        Self {
            id: id.to_string(),
            size,
            restore_size,
            holders,
            departed,
            source,
            taken_at,
            group: group.map(Into::into),
            follows,
        }
    }
}

impl TryFrom<proto::Image> for Summary {
    type Error = Error;

    fn try_from(image: proto::Image) -> Result<Self> {
        let source = parse_optional(image.source)?;
        let taken_at = image.taken_at.and_then(|time| time.try_into().ok());
        Ok(Self {
            id: parse(&image.id)?,
            size: image.size,
            restore_size: image.restore_size.unwrap_or(image.size),
            holders: image.holders,
            departed: image.departed,
            source,
            taken_at,
            group: group(image.group)?,
            follows: image.follows,
        })
    }
}

impl proto::SnapshotRequest {
    pub(super) fn new(specs: &[SnapshotSpec], max_freeze: Duration) -> Self {
        let member = |SnapshotSpec { name, source, pool, group, is_transient }| Member {
            pool: pool.to_string(),
            name,
            source: source.to_string(),
            group: group.map(Into::into),
            is_transient,
        };
        let max_freeze_micros = max_freeze.as_micros().try_into().unwrap_or(u64::MAX);
        Self { members: specs.iter().cloned().map(member).collect(), max_freeze_micros }
    }

    pub(super) fn unpack(self) -> Result<(Vec<SnapshotSpec>, Duration)> {
        let spec = |member: Member| {
            let Member { name, is_transient, .. } = member;
            Ok(SnapshotSpec {
                name,
                source: parse(&member.source)?,
                pool: parse(&member.pool)?,
                group: group(member.group)?,
                is_transient,
            })
        };
        Ok((
            self.members.into_iter().map(spec).collect::<Result<_>>()?,
            Duration::from_micros(self.max_freeze_micros),
        ))
    }
}

impl From<RangeQuery> for proto::RangeQuery {
    fn from(RangeQuery { target, base, start, batch }: RangeQuery) -> Self {
        Self {
            target: target.to_string(),
            base: base.map(|id| id.to_string()),
            start,
            batch: batch.try_into().unwrap_or(u32::MAX),
        }
    }
}

impl TryFrom<proto::RangeQuery> for RangeQuery {
    type Error = Error;

    fn try_from(
        proto::RangeQuery { target, base, start, batch }: proto::RangeQuery,
    ) -> Result<Self> {
        Ok(Self {
            target: parse(&target)?,
            base: parse_optional(base)?,
            start,
            batch: batch as usize,
        })
    }
}

impl From<Condition> for conditions::Condition {
    fn from(Condition { severity, reason, message }: Condition) -> Self {
        let severity = match severity {
            Severity::Degraded => conditions::Severity::Degraded,
            Severity::Inaccessible => conditions::Severity::Inaccessible,
            Severity::DataLoss => conditions::Severity::DataLoss,
        };
        Self { severity: severity.into(), reason, message }
    }
}

impl From<conditions::Condition> for Condition {
    fn from(condition: conditions::Condition) -> Self {
        let severity = match condition.severity() {
            conditions::Severity::Degraded => Severity::Degraded,
            conditions::Severity::Inaccessible => Severity::Inaccessible,
            conditions::Severity::DataLoss => Severity::DataLoss,
        };
        Self { severity, reason: condition.reason, message: condition.message }
    }
}

impl From<PoolReport> for proto::PoolReport {
    fn from(PoolReport { name, is_shared, id, room, problem, moved_images }: PoolReport) -> Self {
        let room = room.map(|Room { thick, thin, largest }| proto::pool_report::Room {
            thick,
            thin,
            largest,
        });
        let MovedImages { moved_in, in_transit, ahead, departed } = moved_images;
        let [moved_in, in_transit, ahead, departed] = [moved_in, in_transit, ahead, departed]
            .map(|ids| ids.iter().map(ToString::to_string).collect());
        Self {
            name,
            is_shared,
            id: id.map(|id| id.to_string()),
            room,
            problem,
            moved_in,
            in_transit,
            ahead,
            departed,
        }
    }
}

impl TryFrom<proto::PoolReport> for PoolReport {
    type Error = Error;

    fn try_from(report: proto::PoolReport) -> Result<Self> {
        let proto::PoolReport {
            name,
            is_shared,
            id,
            room,
            problem,
            moved_in,
            in_transit,
            ahead,
            departed,
        } = report;
        let room = room.map(|proto::pool_report::Room { thick, thin, largest }| Room {
            thick,
            thin,
            largest,
        });
        let [moved_in, in_transit, ahead, departed] = [moved_in, in_transit, ahead, departed]
            .map(|ids| ids.iter().map(|id| parse(id)).collect::<Result<_>>());
        let moved_images = MovedImages {
            moved_in: moved_in?,
            in_transit: in_transit?,
            ahead: ahead?,
            departed: departed?,
        };
        Ok(Self { name, is_shared, id: parse_optional(id)?, room, problem, moved_images })
    }
}

impl From<Copy> for proto::findings::Copy {
    fn from(Copy { pool, record, allocated, idle, progress }: Copy) -> Self {
        let record = record.for_peer().into();
        let progress = progress.into_iter().flatten().collect();
        Self { pool: pool.to_string(), record, allocated, idle_seconds: idle.as_secs(), progress }
    }
}

impl TryFrom<proto::findings::Copy> for Copy {
    type Error = Error;

    fn try_from(
        proto::findings::Copy { pool, record, allocated, idle_seconds, progress }: proto::findings::Copy,
    ) -> Result<Self> {
        let record = Record::from_peer(&record).map_err(node::Error::from)?;
        let idle = Duration::from_secs(idle_seconds);
        Ok(Self {
            pool: parse(&pool)?,
            record,
            allocated,
            idle,
            progress: progress.try_into().ok(),
        })
    }
}

impl From<Chunk> for proto::Chunk {
    fn from(Chunk { offset, data, zeros, checksum }: Chunk) -> Self {
        Self { offset, data, zeros, checksum }
    }
}

impl From<proto::Chunk> for Chunk {
    fn from(proto::Chunk { offset, data, zeros, checksum }: proto::Chunk) -> Self {
        Self { offset, data, zeros, checksum }
    }
}
