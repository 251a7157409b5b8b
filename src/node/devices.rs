//! Finds each volume's loop devices and mounts.
//!
//! The kernel is searched once, at start-up. What is kept afterwards are hints, each checked
//! against the kernel whenever it is used, so no call's cost grows with the number of volumes.

use std::collections::HashMap;
use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use super::Result;
use crate::block::mount::Source;
use crate::block::{
    Disk, Limits, LoopDevice, LoopNumber, LoopSupply, Mapping, Mount, Owner, PodCgroup, luks,
    mount_table,
};
use crate::os::Context;
use crate::pool::{ImageId, Key};

pub(super) struct Devices {
    pub supply: Arc<LoopSupply>,
    /// The mark on this node's devices for volumes that change nodes.
    pub owner: Owner,
    pub pods: PodCgroup,
    hints: Mutex<HashMap<ImageId, Hints>>,
}

#[derive(Clone, Default)]
struct Hints {
    devices: Vec<LoopNumber>,
    /// Each with whether it was made writable.
    mounts: Vec<(PathBuf, bool)>,
}

/// A loop device's part in a volume, going by its backing file's name alone.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Image(ImageId),
    /// A read-only device stacked on the image's.
    View(ImageId, LoopNumber),
}

impl Role {
    fn of(number: LoopNumber) -> Option<Self> {
        let name = number.backing_name()?;
        match LoopNumber::beneath(&name) {
            Some(lower) => Some(Self::View(ImageId::of_file(&lower.backing_name()?)?, lower)),
            None => ImageId::of_file(&name).map(Self::Image),
        }
    }

    fn volume(self) -> ImageId {
        let (Self::Image(id) | Self::View(id, _)) = self;
        id
    }
}

/// Whether a mount shows this volume. It needs neither the record nor a working disk, so that pods
/// can always end. Handing a volume out takes more: [`Devices::find`].
pub(super) fn shows(source: Source, id: ImageId) -> bool {
    source.device().and_then(Role::of).map(Role::volume) == Some(id)
}

/// Every device that goes by a volume's name, and does not have another node's mark.
pub(super) fn in_kernel(owner: Owner) -> Result<Vec<(LoopNumber, ImageId)>> {
    let unmarked = LoopNumber::all()?
        .into_iter()
        .filter(|number| number.owner().is_none_or(|mark| mark == owner));
    Ok(unmarked.filter_map(|number| Some((number, Role::of(number)?.volume()))).collect())
}

/// A copy of the pool has images of the same names, and its devices are not ours.
pub(super) fn is_anothers(number: LoopNumber, image: Option<&Metadata>) -> bool {
    let is_in_place = number.owner().is_none()
        && number.backing_name().is_some_and(|name| name.ends_with(".img"));
    let maps_another =
        |image| matches!(LoopDevice::open(number), Ok(Some(device)) if !device.maps(image));
    is_in_place && image.is_some_and(maps_another)
}

impl Devices {
    pub fn discover(node: &str, pods: PodCgroup) -> Result<Self> {
        let owner = Owner::new(Key::of(node).hash());
        let mut hints = HashMap::<_, Hints>::new();
        let mut volumes = HashMap::new();
        for (number, id) in in_kernel(owner)? {
            hints.entry(id).or_default().devices.push(number);
            volumes.insert(number, id);
        }
        for mount in mount_table::own()? {
            // Mounts of a subfolder are kubelet's, for subPath.
            if let Some(id) = mount.loop_device().and_then(|number| volumes.get(&number))
                && (mount.is_device_node() || mount.root == Path::new("/"))
            {
                hints.entry(*id).or_default().mounts.push((mount.point, mount.is_writable));
            }
        }
        Ok(Self { supply: LoopSupply::new()?, owner, pods, hints: Mutex::new(hints) })
    }

    pub fn close(&self) {
        self.supply.close();
    }

    fn hints(&self, id: ImageId) -> Hints {
        self.hints.lock().get(&id).cloned().unwrap_or_default()
    }

    fn edit(&self, id: ImageId, change: impl FnOnce(&mut Hints)) {
        let mut all = self.hints.lock();
        let hints = all.entry(id).or_default();
        change(hints);
        if hints.devices.is_empty() && hints.mounts.is_empty() {
            all.remove(&id);
        }
    }

    fn in_role(&self, role: Role) -> impl Iterator<Item = LoopNumber> {
        self.hints(role.volume())
            .devices
            .into_iter()
            .filter(move |number| Role::of(*number) == Some(role))
    }

    /// The device that maps this very file, by device and inode.
    pub fn find(&self, id: ImageId, image: &Metadata) -> Result<Option<LoopDevice>> {
        for number in self.in_role(Role::Image(id)) {
            if let Some(device) = LoopDevice::open(number)?.filter(|device| device.maps(image)) {
                return Ok(Some(device));
            }
        }
        Ok(None)
    }

    pub fn volumes(&self) -> Vec<ImageId> {
        self.hints.lock().keys().copied().collect()
    }

    pub fn any_volume(&self, is_meant: impl Fn(ImageId) -> bool) -> bool {
        self.hints.lock().keys().copied().any(is_meant)
    }

    pub fn is_mapped(&self, id: ImageId) -> bool {
        self.in_role(Role::Image(id)).next().is_some()
    }

    pub fn map(&self, id: ImageId, backing: &File, mapping: Mapping) -> Result<LoopDevice> {
        let device = self.supply.map(backing, mapping)?;
        self.edit(id, |hints| hints.devices.push(device.number()));
        Ok(device)
    }

    /// The read-only device stacked on the disk of `lower`, if there is one.
    pub fn view(&self, id: ImageId, lower: LoopNumber, disk: &Disk) -> Result<Option<LoopDevice>> {
        let node = disk.file().metadata().doing("inspect the device")?;
        for number in self.in_role(Role::View(id, lower)) {
            if let Some(view) =
                LoopDevice::open(number)?.filter(|view| view.is_read_only() && view.maps(&node))
            {
                return Ok(Some(view));
            }
        }
        Ok(None)
    }

    /// Releases the read-only views that no mount shows any more.
    pub fn release_unused_views(&self, id: ImageId) -> Result<()> {
        let mut views = self.hints(id).devices;
        views.retain(
            |number| matches!(Role::of(*number), Some(Role::View(owner, _)) if owner == id),
        );
        if !views.is_empty() {
            let mounts = self.mounts(id)?;
            views.retain(|view| mounts.iter().all(|(_, source)| *source != Source::Device(*view)));
        }
        views.into_iter().try_for_each(|view| self.release(id, view))
    }

    /// The devices on the volume's image, including any on one that has been removed or replaced.
    pub fn of_image(&self, id: ImageId, image: Option<&Metadata>) -> Vec<LoopNumber> {
        self.in_role(Role::Image(id)).filter(|number| !is_anothers(*number, image)).collect()
    }

    pub fn knows(&self, id: ImageId, number: LoopNumber) -> bool {
        self.hints(id).devices.contains(&number)
    }

    pub fn release_all(&self, id: ImageId, image: Option<&Metadata>) -> Result<()> {
        self.release_unused_views(id)?;
        self.of_image(id, image).into_iter().try_for_each(|number| self.release(id, number))?;
        self.edit(id, |hints| hints.devices.clear());
        Ok(())
    }

    pub fn release(&self, id: ImageId, number: LoopNumber) -> Result<()> {
        self.pods.set(number, Limits::default())?;
        luks::close(number)?;
        self.supply.release(number)?;
        self.edit(id, |hints| hints.devices.retain(|known| *known != number));
        Ok(())
    }

    /// Undoes what staging did to the volume's device.
    pub fn lock_and_unlimit(&self, id: ImageId) -> Result<()> {
        for number in self.in_role(Role::Image(id)) {
            self.pods.set(number, Limits::default())?;
            luks::close_when_unused(number)?;
        }
        Ok(())
    }

    pub fn note_mount(&self, id: ImageId, path: &Path, is_writable: bool) {
        self.edit(id, |hints| match hints.mounts.iter_mut().find(|(known, _)| known == path) {
            Some((_, was_writable)) => *was_writable = is_writable,
            None => hints.mounts.push((path.into(), is_writable)),
        });
    }

    /// Whether the mount at `path` was made writable, and its filesystem has since turned
    /// read-only.
    pub fn has_turned_read_only(&self, id: ImageId, path: &Path, mount: &Mount) -> bool {
        self.hints(id).mounts.contains(&(path.into(), true))
            && mount.is_read_only().unwrap_or(false)
    }

    /// Where the volume is staged or published.
    pub fn mounts(&self, id: ImageId) -> Result<Vec<(PathBuf, Source)>> {
        let mut live = Vec::new();
        for (path, _) in self.hints(id).mounts {
            match Mount::at(&path)? {
                Some((_, source)) if shows(source, id) => live.push((path, source)),
                _ => self.edit(id, |hints| hints.mounts.retain(|(known, _)| *known != path)),
            }
        }
        Ok(live)
    }

    /// A place other than `known` where the volume is staged or published.
    pub fn mount_besides(&self, id: ImageId, known: &[&Path]) -> Result<Option<PathBuf>> {
        let mut paths = self.mounts(id)?.into_iter().map(|(path, _)| path);
        Ok(paths.find(|path| !known.iter().any(|known| is_same_place(known, path))))
    }
}

/// One mount point can go by many paths, through symlinks and bind mounts of the folders above it.
fn is_same_place(one: &Path, other: &Path) -> bool {
    let place = |path: &Path| {
        let path = path.canonicalize().ok()?;
        let parent = path.parent()?.metadata().ok()?;
        Some((parent.dev(), parent.ino(), path.file_name()?.to_owned()))
    };
    one == other || place(one).is_some_and(|one| Some(one) == place(other))
}
