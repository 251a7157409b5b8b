//! Makes a volume of a directory or a raw image. It is a draft until it is whole, and its source is
//! only read.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use crate::block::copy::{Buffer, CHUNK, copy_data, data_size, go_direct};
use crate::block::extents::is_zero;
use crate::block::mkfs::{self, Target};
use crate::block::{
    self, Filesystem, MkfsOptions, Mount, MountOptions, btrfs, container, ext4, luks, probe, tree,
};
use crate::failpoint;
use crate::node::executor::Place;
use crate::node::spec::limits::check_enforceable;
use crate::node::spec::options::blame_mkfs_options;
use crate::node::{Access, Error, Node, Parameters, Result, SizeRange, VolumeSpec};
use crate::os::{Context, together};
use crate::pool::{Content, Draft, Header, ImageId, Key, Kind, Pool, Record};
use crate::quantity::{Bytes, GIB, MIB};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);
/// How far ahead of a stream room is promised.
const PROMISE_STEP: u64 = 64 * MIB;
const HAS_CHANGED: &str =
    "it changed while it was being copied; stop whatever uses it, and try again";
const CANNOT_ENCRYPT: &str = "only a LUKS2 image comes in encrypted, with the usual 16 MiB header \
    and keys that take at most 64 MiB to derive (see `cryptsetup luksConvertKey`); copy other data \
    into a new claim with a pod";
const CALLED_OFF: &str = "the command was interrupted";

pub struct Import {
    pub source: PathBuf,
    /// For a stream, its exact length.
    pub size: Option<u64>,
    pub access: Access,
    pub parameters: Parameters,
    /// Take the bytes for a disk even if they look like an archive or a virtual machine's image.
    pub is_verbatim: bool,
}

/// Is told the bytes that are copied and those that are to be. Returns whether to go on.
type Observer<'a> = &'a (dyn Fn(u64, u64) -> bool + Sync);

struct Job<'a> {
    node: &'a Node,
    pool: &'a Pool,
    id: ImageId,
    name: String,
    import: Import,
    observer: Observer<'a>,
}

impl Node {
    pub async fn import(
        self: &Arc<Self>,
        import: Import,
        observer: impl Fn(u64, u64) -> bool + Send + Sync + 'static,
    ) -> Result<Record> {
        self.on_pool(Place::Slot(self.slot_named(&import.parameters.pool)?), move |node, pool| {
            let name = format!("imported-{}", uuid::Uuid::new_v4());
            let id = ImageId { kind: Kind::Volume, pool: pool.id(), key: Key::of(&name) };
            let _locks = (node.locks.take(id)?, pool.lock_across_nodes(id)?);
            let observer = |done, total| observer(done, total) && !node.stopping.is_cancelled();
            let outcome = Job { node, pool, id, name, import, observer: &observer }.run();
            outcome.map_err(|error| node.check_not_stopping().err().unwrap_or(error))
        })
        .await
    }
}

impl<'a> Job<'a> {
    fn run(&self) -> Result<Record> {
        let source =
            File::options().read(true).custom_flags(nix::libc::O_NOATIME).open(&self.import.source);
        let source = source.map_err(|error| self.refusal(error))?;
        let draft = match source.metadata().doing("inspect the source")?.file_type() {
            kind if kind.is_dir() => self.copy_tree(&source)?,
            kind if kind.is_file() => self.identify(self.copy_image(&source)?)?,
            _ => self.identify(self.copy_stream(&source)?)?,
        };
        failpoint::reached("import.filled");
        if !(self.observer)(draft.record.size, draft.record.size) {
            return Err(self.refusal(CALLED_OFF));
        }
        Ok(draft.finish()?)
    }

    fn refusal(&self, problem: impl ToString) -> Error {
        Error::CannotImport { path: self.import.source.clone(), problem: problem.to_string() }
    }

    fn draft(&self, size: u64, access: Access, data: u64) -> Result<Draft<'a>> {
        // An image that is encrypted has its header among its bytes.
        let follows = self.import.parameters.follows && !self.pool.is_shared();
        // Programs that worked on the source may need direct I/O in 512-byte sectors.
        let sector_size = self.import.parameters.sector_size.or(Some(512));
        let parameters = Parameters {
            follows,
            is_encrypted: false,
            sector_size,
            ..self.import.parameters.clone()
        };
        // Only a raw disk has to keep its exact length.
        let size =
            if self.import.access == Access::Raw { size } else { size.next_multiple_of(MIB) };
        let spec = VolumeSpec::blank(
            self.name.clone(),
            SizeRange { required: size, limit: 0 },
            access,
            parameters,
        );
        let draft = self.pool.draft(Record { requested: None, ..spec.record(self.id)? }, data)?;
        Ok(draft.extend().map(|()| draft)?)
    }

    fn copy_tree(&self, source: &File) -> Result<Draft<'a>> {
        if self.import.parameters.is_encrypted {
            return Err(self.refusal(CANNOT_ENCRYPT));
        }
        let count = || tree::census(source).map_err(|error| self.refusal(error));
        let census = count()?;
        // An ext4 has an inode for each 16 KiB, and the others make them as they are needed.
        let for_entry = if self.import.access == Access::Mount(Some(Filesystem::Ext4)) {
            20 * 1024
        } else {
            2048
        };
        let roomy = (census.bytes / 2 * 3 + census.entries * for_entry).next_multiple_of(GIB);
        let mut draft =
            self.draft(self.import.size.unwrap_or(roomy), self.import.access, census.bytes)?;
        let size = draft.record.size;
        let layout = &draft.record.layout;
        let filesystem = layout
            .filesystem
            .ok_or_else(|| self.refusal("a directory cannot be a raw block volume"))?;
        if census.bytes > size {
            return Err(self.refusal(format!("it holds {}, more than --size", Bytes(census.bytes))));
        }
        let options = MkfsOptions::parse(filesystem, &layout.mkfs_options)?;
        let copied = self.node.with_draft_device(&draft, |device| {
            mkfs::format(
                filesystem,
                Target::Device { device, is_zeroed: true },
                layout.sector_size,
                &options,
            )?;
            let mount = Mount::new(filesystem, device, &MountOptions::default())?;
            ext4::remove_lost_and_found(&mount, true)?;
            let (is_copying, ticks) = mpsc::channel::<()>();
            let copy = || (tree::copy(source, &mount), drop(is_copying)).0;
            together(copy, || self.watch(&mount, census.bytes, &ticks)).0?;
            Ok(rustix::fs::syncfs(mount.root()?).doing("write the copy out")?)
        });
        copied.map_err(|error| blame_mkfs_options(error, filesystem, &layout.mkfs_options))?;
        draft.record.content = Content::Filesystem(filesystem);
        if count()? == census { Ok(draft) } else { Err(self.refusal(HAS_CHANGED)) }
    }

    /// Reports how a filesystem fills, until the sender of `ticks` is dropped.
    fn watch(&self, mount: &Mount, total: u64, ticks: &mpsc::Receiver<()>) {
        let free = || mount.statistics().map_or(0, |found| found.f_bfree * found.f_frsize);
        let at_first = free();
        while (self.observer)(total.min(at_first.saturating_sub(free())), total) {
            if ticks.recv_timeout(PROGRESS_INTERVAL) != Err(mpsc::RecvTimeoutError::Timeout) {
                return;
            }
        }
        mount.shut_down();
    }

    fn check_is_disk(&self, start: &[u8], footer: &[u8]) -> Result<()> {
        match container::describe(start, footer).filter(|_| !self.import.is_verbatim) {
            Some(problem) => Err(self
                .refusal(format!("{problem}, or add --verbatim if a disk is to hold just that"))),
            None => Ok(()),
        }
    }

    fn copy_image(&self, source: &File) -> Result<Draft<'a>> {
        let state =
            || source.metadata().map(|found| (found.len(), found.ctime(), found.ctime_nsec()));
        let before @ (length, ..) = state().doing("inspect the source")?;
        if length == 0 || self.import.size.is_some_and(|size| size < length) {
            return Err(self.refusal(format!(
                "it is {length} bytes long, which is nothing or more than --size"
            )));
        }
        let sample = length.min(container::FOOTER_SIZE as u64);
        let [start, footer] = [0, length - sample].map(|offset| {
            let mut bytes = [0; container::FOOTER_SIZE];
            source.read_at(&mut bytes, offset).map(|_| bytes).doing("read the source")
        });
        self.check_is_disk(&start?, &footer?)?;
        let data = data_size(source, length).doing("measure the source")?;
        let draft = self.draft(self.import.size.unwrap_or(length), Access::Raw, data)?;
        let is_whole = copy_data(source, &draft.image, length, |done| (self.observer)(done, data))
            .doing("copy the source")?;
        match (is_whole, state().doing("inspect the source")? == before) {
            (true, true) => Ok(draft),
            (true, false) => Err(self.refusal(HAS_CHANGED)),
            (false, _) => Err(self.refusal(CALLED_OFF)),
        }
    }

    /// A stream that was cut off ends like any other, so its length has to be known.
    fn copy_stream(&self, mut source: &File) -> Result<Draft<'a>> {
        let length = self.import.size.filter(|size| *size > 0);
        let length = length
            .ok_or_else(|| self.refusal("give a stream's or device's exact length with --size"))?;
        let draft = self.draft(length, Access::Raw, 0)?;
        let mut buffer = Buffer::default();
        let mut data = 0;
        let misfit = |how| self.refusal(format!("it is {how} than --size, {length} bytes"));
        go_direct(&draft.image);
        for start in (0..length).step_by(usize::try_from(CHUNK).expect("a chunk fits in memory")) {
            let part = usize::try_from(CHUNK.min(length - start)).expect("a chunk fits in memory");
            let read = source.read_exact(buffer.resize(part));
            // A container's length is seldom the one that was given, and that it is one says more.
            let is_last = start + CHUNK >= length;
            let footer =
                if is_last { &buffer[part.saturating_sub(container::FOOTER_SIZE)..] } else { &[] };
            self.check_is_disk(if start == 0 { &buffer } else { &[] }, footer)?;
            match read {
                Err(error) if error.kind() == std::io::ErrorKind::UnexpectedEof => {
                    return Err(misfit("shorter"));
                }
                read => read.doing("read the source")?,
            }
            if !is_zero(&buffer) {
                if data % PROMISE_STEP == 0 {
                    draft.promise(draft.record.size.min(data + PROMISE_STEP))?;
                }
                buffer.write(&draft.image, start).doing("write the image")?;
                data += CHUNK;
            }
            if !(self.observer)(start, length) {
                return Err(self.refusal(CALLED_OFF));
            }
        }
        if source.read(&mut [0]).doing("read the source")? > 0 {
            Err(misfit("longer"))
        } else {
            Ok(draft)
        }
    }

    /// Without the passphrase, the operator's word on what it holds has to do.
    fn take_as_encrypted(&self, mut draft: Draft<'a>) -> Result<Draft<'a>> {
        let sector_size = luks::sector_size_of(&draft.image)?;
        let size = draft.record.size;
        let sector_size = sector_size
            .filter(|sector| size > luks::HEADER_SIZE && size.is_multiple_of((*sector).into()));
        let record = &mut draft.record;
        record.layout.sector_size = sector_size.ok_or_else(|| self.refusal(CANNOT_ENCRYPT))?;
        (record.header, record.content) = match self.import.access {
            Access::Raw => (Some(Header::Written), Content::Raw),
            Access::Mount(None) => {
                return Err(self.refusal("say what it holds, with --filesystem or --block"));
            }
            Access::Mount(Some(filesystem)) => {
                record.layout.filesystem = Some(filesystem);
                record.needs_new_id = filesystem == Filesystem::Btrfs;
                (Some(Header::Written), Content::Filesystem(filesystem))
            }
        };
        Ok(draft)
    }

    /// Records what a copied image holds, makes sure that a pod could mount it, and grows it to the
    /// volume's size.
    fn identify(&self, mut draft: Draft<'a>) -> Result<Draft<'a>> {
        if self.import.parameters.is_encrypted {
            return self.take_as_encrypted(draft);
        }
        let Access::Mount(named) = self.import.access else {
            draft.record.content = Content::Raw;
            return Ok(draft);
        };
        let kind = probe::signature(&draft.image)?.unwrap_or("no filesystem".into());
        let filesystem = kind
            .parse()
            .ok()
            .filter(|found| named.is_none_or(|named| named == *found))
            .ok_or_else(|| {
                let wanted = named.map_or("xfs, ext4 or btrfs", Filesystem::name);
                self.refusal(format!(
                    "it holds {kind}, not {wanted}; for a raw block volume add --block"
                ))
            })?;

        draft.record.content = Content::Filesystem(filesystem);
        draft.record.layout.filesystem = Some(filesystem);
        draft.record.journals_data = self.node.with_draft_device(&draft, |disk| {
            (filesystem == Filesystem::Btrfs)
                .then(|| btrfs::replay_and_renew_id(disk))
                .transpose()?;
            block::grow_copy(filesystem, disk)?;
            let _mount = Mount::new(filesystem, disk, &MountOptions::default())?;
            Ok(filesystem == Filesystem::Ext4 && ext4::journals_data(disk)?)
        })?;
        check_enforceable(&draft.record, draft.record.limits).map(|()| draft)
    }
}
