//! What callers ask for, and whether a volume can give it.

use crate::block::{Filesystem, MkfsOptions, MountOptions};
use crate::node::{Error, Parameters, Result};
use crate::pool::{Content, Header, ImageId, Layout, Record};
use crate::quantity::{GIB, MIB};

const DEFAULT_SIZE: u64 = GIB;
/// Images are sized in these where a whole number of MiB would be over the limit.
const BLOCK: u64 = 4096;
/// With its large log, an xfs needs this size to hold as much as the largest ext4 that is made by
/// default.
const SMALLEST_DEFAULT_XFS: u64 = 352 * MIB;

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
    pub(in crate::node) fn resolve(self, record: &Record) -> Result<Option<Filesystem>> {
        let Self::Mount(named) = self else { return Ok(None) };
        let wrong = |holds: &str| {
            let wanted = named.map_or("a filesystem", Filesystem::name).into();
            Err(Error::WrongContent { holds: holds.into(), wanted })
        };
        match record.content {
            Content::Filesystem(found) if named.is_none_or(|named| named == found) => {
                Ok(Some(found))
            }
            Content::Filesystem(found) => wrong(found.name()),
            Content::Raw => wrong("raw block data"),
            Content::Blank | Content::Formatting => {
                let filesystem = named
                    .or(record.layout.filesystem)
                    .unwrap_or(Filesystem::default_for(record.capacity()));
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
    /// A limit that leaves no room to round up to a whole block gives way by that much.
    pub fn contains(self, size: u64) -> bool {
        size >= self.required
            && (self.limit == 0 || size <= self.limit.max(self.required.next_multiple_of(BLOCK)))
    }

    /// A volume's size as its caller is told it, which is never over the limit.
    pub fn reported(self, size: u64) -> u64 {
        if self.limit == 0 { size } else { size.min(self.limit) }
    }

    /// Fails unless a claim of this range can be a copy of a source of `size`, whose own claim
    /// asked for `requested`.
    pub fn check_for_copy(self, size: u64, requested: u64, minimum: u64) -> Result<()> {
        let rounds_up_to_it = self.required.next_multiple_of(MIB).max(minimum) >= size;
        if self.required > 0 && self.required < requested && !rounds_up_to_it {
            return Err(Error::SmallerThanSource(requested));
        }
        self.fit(Unit::Sector(512), size, "the size of its source").map(drop)
    }

    /// The smallest size that is in the range and at least `floor`, which `why` explains.
    pub(in crate::node) fn fit(self, unit: Unit, floor: u64, why: &str) -> Result<u64> {
        let rounded = match unit {
            Unit::Sector(size) => self.required.next_multiple_of(size.into()),
            Unit::Mebibyte if self.contains(self.required.next_multiple_of(MIB)) => {
                self.required.next_multiple_of(MIB)
            }
            Unit::Mebibyte => self.required.next_multiple_of(BLOCK),
        };
        // A volume that was rounded less than this request would be is large enough all the same.
        let size = if floor >= self.required.max(MIB) { floor } else { rounded.max(MIB) };
        if self.contains(size) {
            return Ok(size);
        }
        let reason = if size == floor { why } else { "no volume is smaller" };
        Err(Error::OverLimit { needed: size, limit: self.limit, reason: reason.into() })
    }
}

/// What a size is rounded up to.
#[derive(Clone, Copy)]
pub(in crate::node) enum Unit {
    /// For a raw disk, whose last sectors may mean something to what is on it.
    Sector(u32),
    Mebibyte,
}

impl Unit {
    pub fn of(layout: &Layout) -> Self {
        if layout.filesystem.is_some() { Self::Mebibyte } else { Self::Sector(layout.sector_size) }
    }
}

#[derive(Clone, Debug)]
pub struct VolumeSpec {
    pub name: String,
    pub size: SizeRange,
    pub access: Access,
    pub parameters: Parameters,
    /// The options that it is going to be mounted with, as they were written.
    pub mount_flags: Vec<String>,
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
        Self {
            name,
            size,
            access,
            parameters,
            mount_flags: Vec::new(),
            source: None,
            is_read_only: false,
            needs_shared_pool: false,
        }
    }

    /// The record that a new, empty volume gets.
    pub(in crate::node) fn record(&self, id: ImageId) -> Result<Record> {
        let (size, layout) = self.plan()?;
        let Parameters { claim, follows, limits, is_encrypted, .. } = self.parameters.clone();
        let header = is_encrypted.then_some(Header::Blank);
        let size = size + self.parameters.header_size();
        let mut record = Record {
            claim,
            follows,
            limits,
            header,
            ..Record::blank(id, self.name.clone(), size, layout)
        };
        record.set_requested(self.size.required);
        Ok(record)
    }

    pub(in crate::node) fn mount_options(&self) -> Result<MountOptions> {
        Ok(MountOptions::parse(&self.mount_flags)?)
    }

    /// Its capacity and layout.
    pub fn plan(&self) -> Result<(u64, Layout)> {
        let mut range = self.size;
        if range.required == 0 {
            range.required = if range.limit == 0 {
                DEFAULT_SIZE
            } else {
                DEFAULT_SIZE.min(range.limit / MIB * MIB)
            };
        }
        let Parameters { provisioning, sector_size, mkfs_options, .. } = self.parameters.clone();
        let Access::Mount(named) = self.access else {
            let layout = Layout {
                provisioning,
                sector_size: sector_size.unwrap_or(512),
                filesystem: None,
                mkfs_options,
            };
            return Ok((range.fit(Unit::of(&layout), 0, "")?, layout));
        };
        // Options are written for one filesystem, so with any the choice must not depend on the
        // size.
        let has_options = !mkfs_options.is_empty() || !self.mount_options()?.suit_any_filesystem();
        let has_room_for_log = range.limit == 0 || range.limit >= SMALLEST_DEFAULT_XFS;
        let by_size = Filesystem::default_for(range.fit(Unit::Mebibyte, 0, "")?);
        let by_size = if has_room_for_log { by_size } else { Filesystem::Ext4 };
        let filesystem = named.unwrap_or(if has_options { Filesystem::Xfs } else { by_size });
        let is_default_xfs = named.is_none() && filesystem == Filesystem::Xfs;
        let minimum = if is_default_xfs && has_room_for_log {
            SMALLEST_DEFAULT_XFS
        } else {
            filesystem.minimum_size()
        };
        let size = range.fit(Unit::Mebibyte, minimum, &format!("the minimum for {filesystem}"))?;
        MkfsOptions::parse(filesystem, &mkfs_options)?;
        let sector_size = sector_size.unwrap_or(4096);
        Ok((size, Layout { provisioning, sector_size, filesystem: Some(filesystem), mkfs_options }))
    }

    /// How an existing volume of this name fails to satisfy the request, if it does.
    pub(in crate::node) fn difference_from(&self, record: &Record) -> Option<String> {
        let layout = &record.layout;
        let serves_access = match self.access {
            Access::Raw => layout.filesystem.is_none(),
            Access::Mount(named) => {
                layout.filesystem.is_some() && named.is_none_or(|_| named == layout.filesystem)
            }
        };
        if !self.size.contains(record.capacity()) {
            Some(format!("a size of {} bytes", record.capacity()))
        } else if self.source != record.source {
            Some(record.source.map_or("no source".into(), |source| format!("the source {source}")))
        } else if record.read_only && !self.is_read_only {
            Some("read-only access".into())
        } else if !serves_access {
            Some(
                layout
                    .filesystem
                    .map_or("raw block access".into(), |found| format!("the filesystem {found}")),
            )
        } else {
            self.parameters.difference_from(record, false)
        }
    }
}

/// Fails unless the volume's content would work on a device with sectors of this size.
pub(in crate::node) fn check_sector_size(record: &Record, wanted: u32) -> Result<()> {
    let present = record.layout.sector_size;
    let obstacle = match record.content {
        _ if wanted == present => return Ok(()),
        _ if wanted > present => "it can be lowered but not raised",
        _ if record.header.is_some() => "that of an encrypted volume is part of its header",
        Content::Raw => "what a raw block volume holds may count in sectors",
        Content::Filesystem(_) if record.layout.filesystem.is_none() => {
            "a raw block volume's user may count in sectors"
        }
        Content::Blank | Content::Formatting | Content::Filesystem(_) => return Ok(()),
    };
    Err(Error::BadParameter {
        key: "sectorSize",
        problem: format!("the volume's sector size is {present}, and {obstacle}"),
    })
}

impl Parameters {
    pub(in crate::node) fn difference_from(
        &self,
        record: &Record,
        is_shared: bool,
    ) -> Option<String> {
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
