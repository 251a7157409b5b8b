//! Checks requests at the edge. A handler reads every field before it resolves any id, because a
//! missing field outranks an unknown volume.

use std::collections::HashMap;
use std::path::{Component, PathBuf};

use tonic::Status;

use super::proto::volume_capability::AccessType;
use super::proto::volume_capability::access_mode::Mode as AccessMode;
use super::proto::volume_content_source::Type as Source;
use super::proto::{
    CapacityRange, Topology, TopologyRequirement, VolumeCapability, VolumeContentSource,
};
use crate::block::MountOptions;
use crate::controller::{Cursor, Locality};
use crate::kubernetes::{TOPOLOGY_KEY, is_shared_key};
use crate::node::{self, Access, Capability, Mode, Modification, Parameters, SizeRange};
use crate::pool::{GroupId, ImageId, Kind};

/// The specification's limits, in bytes.
const LONGEST_STRING: usize = 128;
const LONGEST_NODE_ID: usize = 256;
const LARGEST_COLLECTION: usize = 4096;
const LONGEST_PATH: usize = 4095;

pub fn invalid(message: impl Into<String>) -> Status {
    Status::invalid_argument(message)
}

fn within(field: &str, length: usize, limit: usize) -> Result<(), Status> {
    if length > limit {
        Err(invalid(format!("{field} is {length} bytes long, and the limit is {limit}")))
    } else {
        Ok(())
    }
}

fn text<'a>(field: &str, value: &'a str, limit: usize) -> Result<&'a str, Status> {
    within(field, value.len(), limit)?;
    if value.is_empty() { Err(invalid(format!("{field} is required"))) } else { Ok(value) }
}

pub fn required<T>(field: &str, value: Option<T>) -> Result<T, Status> {
    value.ok_or_else(|| invalid(format!("{field} is required")))
}

pub fn name(value: &str) -> Result<String, Status> {
    if text("name", value, LONGEST_STRING)?
        .contains(|c: char| c.is_control() && !matches!(c, '\t' | '\n' | '\r'))
    {
        return Err(invalid("name must not contain control characters"));
    }
    tracing::Span::current().record("subject", value);
    Ok(value.into())
}

pub fn node_id(value: &str) -> Result<&str, Status> {
    text("node_id", value, LONGEST_NODE_ID)
}

/// An id as it was given. One that Bowline could not have issued is no error, only not found.
pub struct GivenId<'a> {
    kind: Kind,
    text: &'a str,
}

impl<'a> GivenId<'a> {
    pub fn new(kind: Kind, field: &str, value: &'a str) -> Result<Self, Status> {
        Ok(Self { kind, text: text(field, value, LONGEST_STRING)? })
    }

    pub fn issued(&self) -> Option<ImageId> {
        ImageId::parse(self.kind, self.text)
    }

    pub fn existing(&self) -> Result<ImageId, Status> {
        self.issued().ok_or_else(|| {
            Status::not_found(format!("{} {:?} does not exist", self.kind, self.text))
        })
    }
}

pub fn volume_id(value: &str) -> Result<GivenId<'_>, Status> {
    let id = GivenId::new(Kind::Volume, "volume_id", value)?;
    tracing::Span::current().record("subject", value);
    Ok(id)
}

pub fn snapshot_id(value: &str) -> Result<GivenId<'_>, Status> {
    let id = GivenId::new(Kind::Snapshot, "snapshot_id", value)?;
    tracing::Span::current().record("subject", value);
    Ok(id)
}

pub fn group_id(value: &str) -> Result<Option<GroupId>, Status> {
    Ok(text("group_snapshot_id", value, LONGEST_STRING)?.parse().ok())
}

pub fn content_source(source: &VolumeContentSource) -> Result<GivenId<'_>, Status> {
    match required("volume_content_source's snapshot or volume", source.r#type.as_ref())? {
        Source::Snapshot(source) => {
            GivenId::new(Kind::Snapshot, "volume_content_source's snapshot_id", &source.snapshot_id)
        }
        Source::Volume(source) => {
            GivenId::new(Kind::Volume, "volume_content_source's volume_id", &source.volume_id)
        }
    }
}

pub fn max_freeze(parameters: &HashMap<String, String>) -> Result<std::time::Duration, Status> {
    Ok(node::max_freeze(bounded("parameters", parameters)?)?)
}

/// A path that is only looked at.
pub fn any_path(field: &str, value: &str) -> Result<PathBuf, Status> {
    if text(field, value, LONGEST_PATH)?.contains('\0') {
        return Err(invalid(format!("{field} must not contain NUL")));
    }
    Ok(PathBuf::from(value).components().collect())
}

/// A path to mount on.
pub fn path(field: &str, value: &str) -> Result<PathBuf, Status> {
    let path = any_path(field, value)?;
    if !path.is_absolute()
        || path.parent().is_none()
        || path.components().any(|part| part == Component::ParentDir)
    {
        return Err(invalid(format!(
            "{field} must be an absolute path below /, without \"..\"; it is {value:?}"
        )));
    }
    Ok(path)
}

pub fn size_range(range: Option<CapacityRange>) -> Result<SizeRange, Status> {
    let CapacityRange { required_bytes, limit_bytes } = range.unwrap_or_default();
    let (Ok(required), Ok(limit)) = (required_bytes.try_into(), limit_bytes.try_into()) else {
        return Err(invalid("capacity_range must not be negative"));
    };
    if limit != 0 && required > limit {
        return Err(invalid(format!(
            "capacity_range: required_bytes, {required}, is more than limit_bytes, {limit}"
        )));
    }
    Ok(SizeRange { required, limit })
}

pub fn bounded<'a>(
    field: &str,
    map: &'a HashMap<String, String>,
) -> Result<&'a HashMap<String, String>, Status> {
    within(field, map.iter().map(|(key, value)| key.len() + value.len()).sum(), LARGEST_COLLECTION)
        .map(|()| map)
}

pub fn parameters(given: &HashMap<String, String>) -> Result<Parameters, Status> {
    Ok(Parameters::parse(bounded("parameters", given)?)?)
}

pub fn mutable_parameters(given: &HashMap<String, String>) -> Result<Modification, Status> {
    Ok(Modification::parse(bounded("mutable_parameters", given)?)?)
}

pub struct GivenCapability<'a> {
    access_type: &'a AccessType,
    mode: AccessMode,
}

pub fn capability(given: Option<&VolumeCapability>) -> Result<GivenCapability<'_>, Status> {
    let given = required("volume_capability", given)?;
    let access_type = required("volume_capability's block or mount", given.access_type.as_ref())?;
    let mode =
        given.access_mode.map(|mode| mode.mode()).filter(|mode| *mode != AccessMode::Unknown);
    if let AccessType::Mount(mount) = access_type {
        within("mount_flags", mount.mount_flags.iter().map(String::len).sum(), LARGEST_COLLECTION)?;
    }
    Ok(GivenCapability { access_type, mode: required("volume_capability's access_mode", mode)? })
}

pub fn capabilities(given: &[VolumeCapability]) -> Result<Vec<GivenCapability<'_>>, Status> {
    required("volume_capabilities", given.first())?;
    given.iter().map(|one| capability(Some(one))).collect()
}

impl GivenCapability<'_> {
    pub fn access(&self) -> Result<Access, Status> {
        self.mode()?;
        match self.access_type {
            AccessType::Block(_) => Ok(Access::Raw),
            AccessType::Mount(mount) => Ok(Access::mount(&mount.fs_type)?),
        }
    }

    pub fn mode(&self) -> Result<Mode, Status> {
        match self.mode {
            AccessMode::SingleNodeWriter | AccessMode::SingleNodeMultiWriter => Ok(Mode::Writers),
            AccessMode::SingleNodeSingleWriter => Ok(Mode::SingleWriter),
            AccessMode::SingleNodeReaderOnly | AccessMode::MultiNodeReaderOnly => Ok(Mode::Readers),
            AccessMode::MultiNodeMultiWriter
                if matches!(self.access_type, AccessType::Block(_)) =>
            {
                Ok(Mode::Writers)
            }
            AccessMode::MultiNodeSingleWriter
            | AccessMode::MultiNodeMultiWriter
            | AccessMode::Unknown => {
                let mode = self.mode.as_str_name();
                Err(invalid(format!(
                    "access mode {mode} is refused, since a filesystem that one node writes cannot \
                     be mounted on another; use ReadWriteOnce, or ReadWriteMany with volumeMode \
                     Block in a shared pool"
                )))
            }
        }
    }

    pub fn is_multi_node(&self) -> bool {
        matches!(self.mode, AccessMode::MultiNodeReaderOnly | AccessMode::MultiNodeMultiWriter)
    }

    pub fn mount_flags(&self) -> &[String] {
        if let AccessType::Mount(mount) = self.access_type { &mount.mount_flags } else { &[] }
    }

    pub fn on_node(&self) -> Result<Capability, Status> {
        let options = MountOptions::parse(self.mount_flags()).map_err(node::Error::from)?;
        let mode = self.mode().map_err(|status| Status::failed_precondition(status.message()))?;
        Ok(Capability { access: self.access()?, mode, multi_node: self.is_multi_node(), options })
    }
}

/// With `has_content`, ReadOnlyMany does not, though a local volume has only one node to be read
/// on.
pub fn needs_shared_pool(capabilities: &[GivenCapability], has_content: bool) -> bool {
    capabilities.iter().any(|given| {
        given.is_multi_node() && !(has_content && given.mode == AccessMode::MultiNodeReaderOnly)
    })
}

/// The one kind of access that a new volume is made for.
pub fn common_access(capabilities: &[GivenCapability]) -> Result<Access, Status> {
    let mut accesses = capabilities.iter().map(GivenCapability::access);
    let first = accesses.next().unwrap_or(Ok(Access::Mount(None)))?;
    accesses.try_fold(first, |so_far, next| match (so_far, next?) {
        (one, other) if one == other => Ok(one),
        (Access::Mount(None), named @ Access::Mount(_))
        | (named @ Access::Mount(_), Access::Mount(None)) => Ok(named),
        _ => Err(invalid("volume_capabilities must agree: all block, or all one filesystem")),
    })
}

/// A topology without our key names no node of ours, unless it is empty or only names shared pools.
fn node_of(topology: &Topology) -> Option<String> {
    let ours = topology.segments.iter().find(|(key, _)| key.eq_ignore_ascii_case(TOPOLOGY_KEY));
    ours.map(|(_, node)| node.clone())
        .or_else(|| (!topology.segments.keys().all(|key| is_shared_key(key))).then(String::new))
}

pub fn locality(requirement: Option<&TopologyRequirement>) -> Result<Locality, Status> {
    let Some(TopologyRequirement { requisite, preferred }) = requirement else {
        return Ok(Locality::default());
    };
    let allowed: Option<Vec<_>> = requisite.iter().map(node_of).collect();
    let allowed = allowed.filter(|nodes| !nodes.is_empty());
    let preferred = preferred.first().and_then(node_of);
    if preferred
        .as_ref()
        .zip(allowed.as_ref())
        .is_some_and(|(preferred, allowed)| !allowed.contains(preferred))
    {
        return Err(invalid(
            "accessibility_requirements: every preferred topology must also be requisite",
        ));
    }
    Ok(Locality { preferred, allowed })
}

pub fn only_at(topology: Option<&Topology>) -> Locality {
    Locality { preferred: topology.and_then(node_of), allowed: None }
}

/// Where a page starts, and how many entries it may have.
pub fn page(
    kind: Kind,
    token: &str,
    max_entries: i32,
) -> Result<(Option<Cursor>, Option<usize>), Status> {
    let most =
        usize::try_from(max_entries).map_err(|_| invalid("max_entries must not be negative"))?;
    let stale =
        || Status::aborted("starting_token is not one that was handed out; start again without it");
    let after =
        (!token.is_empty()).then(|| Cursor::parse(kind, token).ok_or_else(stale)).transpose()?;
    Ok((after, (most > 0).then_some(most)))
}
