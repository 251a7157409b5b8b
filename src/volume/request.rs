//! What callers ask for, and whether a volume can give it.

use super::{Error, Parameters, Result};
use crate::block::{Filesystem, MkfsOptions, MountOptions};
use crate::pool::{Content, Header, ImageId, Layout, Record};
use crate::quantity::{GIB, MIB};

const DEFAULT_SIZE: u64 = GIB;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Access {
    Raw,
    /// With no filesystem named, whichever the volume has will do.
    Mount(Option<Filesystem>),
}

impl Access {
    /// Mounting the filesystem of this name, or any if the name is empty.
    pub fn mount(filesystem: &str) -> Result<Self> {
        Ok(Self::Mount((!filesystem.trim().is_empty()).then(|| filesystem.parse()).transpose()?))
    }

    /// The filesystem to mount, or `None` for raw access. Refuses whatever would need a reformat.
    pub(super) fn resolve(self, record: &Record) -> Result<Option<Filesystem>> {
        let Self::Mount(named) = self else { return Ok(None) };
        let wrong = |holds: &str| {
            let wanted = named.map_or("a filesystem", Filesystem::name).into();
            Err(Error::WrongContent { holds: holds.into(), wanted })
        };
        match record.content {
            Content::Filesystem(found) if named.is_none_or(|named| named == found) => Ok(Some(found)),
            Content::Filesystem(found) => wrong(found.name()),
            Content::Raw => wrong("raw block data"),
            Content::Blank | Content::Formatting => {
                let filesystem =
                    named.or(record.layout.filesystem).unwrap_or(Filesystem::default_for(record.capacity()));
                if record.capacity() < filesystem.minimum_size() {
                    return Err(Error::TooSmall { size: record.capacity(), filesystem });
                }
                Ok(Some(filesystem))
            }
        }
    }
}

/// How the pods on the node share the volume.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Writers,
    SingleWriter,
    Readers,
}

#[derive(Clone, Debug)]
pub struct Capability {
    pub access: Access,
    pub mode: Mode,
    pub multi_node: bool,
    pub options: MountOptions,
}

/// Zero stands for "not given".
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SizeRange {
    pub required: u64,
    pub limit: u64,
}

impl SizeRange {
    pub fn contains(self, size: u64) -> bool {
        size >= self.required && (self.limit == 0 || size <= self.limit)
    }

    /// The size of a copy. A claim as large as its source's was rounded up to `minimum` as that one was.
    pub fn for_copy(self, source: u64, minimum: u64) -> Result<u64> {
        if self.required > 0 && self.required.next_multiple_of(MIB).max(minimum) < source {
            return Err(Error::SmallerThanSource(source));
        }
        self.fit(source, "the size of its source")
    }

    /// The smallest whole number of MiB that is in the range and at least `floor`, which `why` explains.
    pub(super) fn fit(self, floor: u64, why: &str) -> Result<u64> {
        let rounded = self.required.next_multiple_of(MIB).max(MIB);
        let size = rounded.max(floor);
        if self.contains(size) {
            return Ok(size);
        }
        let reason = if size > rounded { why } else { "sizes are whole MiB" };
        Err(Error::OverLimit { needed: size, limit: self.limit, reason: reason.into() })
    }
}

#[derive(Clone, Debug)]
pub struct VolumeSpec {
    pub name: String,
    pub size: SizeRange,
    pub access: Access,
    pub parameters: Parameters,
    /// The snapshot or volume to start as a copy of.
    pub source: Option<ImageId>,
    /// The copy is only ever to be read.
    pub is_read_only: bool,
    /// Its access modes make no sense on one node's disk.
    pub needs_shared_pool: bool,
}

impl VolumeSpec {
    /// For a volume with no source, that one node writes.
    pub fn blank(name: String, size: SizeRange, access: Access, parameters: Parameters) -> Self {
        Self { name, size, access, parameters, source: None, is_read_only: false, needs_shared_pool: false }
    }

    /// The record that a new, empty volume gets.
    pub(super) fn record(&self, id: ImageId) -> Result<Record> {
        let ((size, layout), Parameters { claim, follows, limits, is_encrypted, .. }) =
            (self.plan()?, self.parameters.clone());
        let (header, size) = (is_encrypted.then_some(Header::Blank), size + self.parameters.header_size());
        Ok(Record { claim, follows, limits, header, ..Record::blank(id, self.name.clone(), size, layout) })
    }

    /// Its capacity and layout.
    pub fn plan(&self) -> Result<(u64, Layout)> {
        let mut range = self.size;
        if range.required == 0 {
            range.required = if range.limit == 0 { DEFAULT_SIZE } else { DEFAULT_SIZE.min(range.limit / MIB * MIB) };
        }
        let mut size = range.fit(0, "")?;
        let Parameters { provisioning, sector_size, mkfs_options, .. } = self.parameters.clone();
        let Access::Mount(named) = self.access else {
            let sector_size = sector_size.unwrap_or(512);
            return Ok((size, Layout { provisioning, sector_size, filesystem: None, mkfs_options }));
        };
        let filesystem = named.unwrap_or(Filesystem::default_for(size));
        size = range.fit(filesystem.minimum_size(), &format!("the minimum for {filesystem}"))?;
        MkfsOptions::parse(filesystem, &mkfs_options)?;
        let sector_size = sector_size.unwrap_or(4096);
        Ok((size, Layout { provisioning, sector_size, filesystem: Some(filesystem), mkfs_options }))
    }

    /// How an existing volume of this name fails to satisfy the request, if it does.
    pub(super) fn difference_from(&self, record: &Record) -> Option<String> {
        let layout = &record.layout;
        let serves_access = match self.access {
            Access::Raw => layout.filesystem.is_none(),
            Access::Mount(named) => layout.filesystem.is_some() && named.is_none_or(|_| named == layout.filesystem),
        };
        if !self.size.contains(record.capacity()) {
            Some(format!("a size of {} bytes", record.capacity()))
        } else if self.source != record.source {
            Some(record.source.map_or("no source".into(), |source| format!("the source {source}")))
        } else if record.read_only && !self.is_read_only {
            Some("read-only access".into())
        } else if !serves_access {
            Some(layout.filesystem.map_or("raw block access".into(), |found| format!("the filesystem {found}")))
        } else {
            self.parameters.difference_from(record, false)
        }
    }
}

impl Parameters {
    pub(super) fn difference_from(&self, record: &Record, is_shared: bool) -> Option<String> {
        let layout = &record.layout;
        if self.follows != record.follows && !is_shared {
            Some(format!("mobility {}", if record.follows { "follow" } else { "pinned" }))
        } else if self.is_encrypted != record.header.is_some() {
            Some(if self.is_encrypted { "no encryption" } else { "encryption" }.into())
        } else if self.provisioning != layout.provisioning {
            Some(format!("{:?} provisioning", layout.provisioning).to_lowercase())
        } else if self.sector_size.is_some_and(|size| size != layout.sector_size) {
            Some(format!("a sector size of {}", layout.sector_size))
        } else if self.mkfs_options != layout.mkfs_options {
            Some(format!("mkfsOptions {:?}", layout.mkfs_options))
        } else {
            None
        }
    }
}
