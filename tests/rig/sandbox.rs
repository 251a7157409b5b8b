//! A folder and a mount namespace for one test, cleaned up whether it passes or fails.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use bowline_csi::block::LoopNumber;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};

use super::{MIB, names_in};
use crate::{cmd, sh};

pub struct Sandbox(tempfile::TempDir);

impl Sandbox {
    /// Moves the calling thread, and whatever it starts, into a new mount namespace.
    pub fn new() -> Self {
        assert!(
            nix::unistd::geteuid().is_root(),
            "this makes loop devices and mounts, so it needs root"
        );
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>)
            .unwrap();
        Self(tempfile::Builder::new().prefix("bowline-").tempdir_in("/var/tmp").unwrap())
    }

    /// With a loopback of its own too, a test can use fixed ports.
    pub fn with_network() -> Self {
        unshare(CloneFlags::CLONE_NEWNET).unwrap();
        sh!("ip", "link", "set", "lo", "up");
        Self::new()
    }

    pub fn root(&self) -> &Path {
        self.0.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root().join(name)
    }

    /// Makes a filesystem on a loop device, and mounts it at `name`.
    pub fn disk(&self, name: &str, filesystem: &str, size: u64) -> PathBuf {
        let backing = self.path(&format!("{name}.disk"));
        File::create(&backing).unwrap().set_len(size).unwrap();
        match filesystem {
            "ext4" => {
                sh!("mkfs.ext4", "-q", "-b4096", "-m0", "-Eassume_storage_prezeroed=1", backing)
            }
            other => sh!(format!("mkfs.{other}"), "-q", backing),
        };
        self.mount_disk(name)
    }

    /// Mounts a tmpfs at `name`.
    pub fn memory(&self, name: &str, size: u64) -> PathBuf {
        let point = self.path(name);
        sh!("mount", "--mkdir", "-t", "tmpfs", format!("-osize={size}"), "none", point);
        point
    }

    /// An ext4 or xfs on which direct I/O has to come in whole 4 KiB sectors.
    pub fn disk_of_large_sectors(&self, name: &str, filesystem: &str) -> PathBuf {
        let disk = self.path(&format!("{name}.disk"));
        let point = self.path(name);
        File::create(&disk).unwrap().set_len(1024 * MIB).unwrap();
        let sectors = if filesystem == "xfs" { "-ssize=4096" } else { "-b4096" };
        sh!(format!("mkfs.{filesystem}"), "-q", sectors, disk);
        sh!(
            "mount",
            "--mkdir",
            sh!("losetup", "--find", "--show", "--sector-size=4096", disk),
            point
        );
        point
    }

    pub fn mount_disk(&self, name: &str) -> PathBuf {
        let point = self.path(name);
        fs::create_dir_all(&point).unwrap();
        // mount(8) takes a free loop device, which a driver under test may remove at that moment.
        let mounts = |_| {
            cmd!("mount", "-oloop", self.path(&format!("{name}.disk")), point)
                .status()
                .unwrap()
                .success()
        };
        assert!((0..3).any(mounts), "cannot mount {name}");
        point
    }

    /// Takes all the free space of the filesystem at `point`. Removing the returned file gives it
    /// back.
    pub fn fill(&self, point: &Path) -> PathBuf {
        let path = point.join("filler");
        let mut file = File::options().create(true).append(true).open(&path).unwrap();
        for step in [256 * MIB, MIB, 4096] {
            let extend = || {
                rustix::fs::fallocate(
                    &file,
                    rustix::fs::FallocateFlags::empty(),
                    file.metadata().unwrap().len(),
                    step,
                )
            };
            while extend().is_ok() {}
        }
        while file.write_all(&[1; 4096]).and_then(|()| file.sync_data()).is_ok() {}
        path
    }

    /// Loop devices over files in the sandbox, and those stacked on them, lowest first, with their
    /// files.
    fn loops(&self) -> Vec<(PathBuf, PathBuf)> {
        let backing =
            |name: &String| fs::read_to_string(format!("/sys/block/{name}/loop/backing_file")).ok();
        let all = names_in(Path::new("/sys/block")).into_iter();
        let all: Vec<_> = all
            .filter_map(|name| {
                Some((Path::new("/dev").join(&name), PathBuf::from(backing(&name)?.trim_end())))
            })
            .collect();
        let beneath = |file: &Path| Some(LoopNumber::beneath(file.file_name()?.to_str()?)?.path());
        let mut own: Vec<_> =
            all.iter().filter(|(_, file)| file.starts_with(self.root())).cloned().collect();
        own.extend(
            all.iter()
                .filter(|(_, file)| {
                    own.iter().any(|(lower, _)| Some(lower) == beneath(file).as_ref())
                })
                .cloned()
                .collect::<Vec<_>>(),
        );
        own
    }

    /// The loop devices of volumes, as opposed to disks.
    pub fn volume_devices(&self) -> Vec<PathBuf> {
        let is_disk = |file: &Path| file.extension().is_some_and(|extension| extension == "disk");
        self.loops()
            .into_iter()
            .filter(|(_, file)| !is_disk(file))
            .map(|(device, _)| device)
            .collect()
    }

    fn mounts(&self) -> Vec<PathBuf> {
        let table = bowline_csi::block::mount_table::own().unwrap();
        table
            .into_iter()
            .map(|mount| mount.point)
            .filter(|point| point.starts_with(self.root()))
            .collect()
    }

    /// Mounts under the folder that stands for kubelet's.
    pub fn volume_mounts(&self) -> Vec<PathBuf> {
        self.mounts().into_iter().filter(|point| point.starts_with(self.path("kubelet"))).collect()
    }

    #[track_caller]
    pub fn assert_no_volumes(&self) {
        assert_eq!(self.volume_mounts(), Vec::<PathBuf>::new(), "mounts are left");
        assert_eq!(self.volume_devices(), Vec::<PathBuf>::new(), "loop devices are left");
    }

    /// What a node has mounted.
    pub fn mounts_of(&self, node: &str) -> Vec<PathBuf> {
        self.mounts()
            .into_iter()
            .filter(|point| point.starts_with(self.path("kubelet").join(node)))
            .collect()
    }

    /// Removes every volume's mounts and devices without the driver.
    pub fn drop_volumes(&self) {
        tear_down(self.volume_mounts(), self.volume_devices());
        super::eventually("the devices to go", || self.volume_devices().is_empty().then_some(()));
    }
}

/// What is still busy goes by itself once the things on top of it have gone.
pub fn tear_down(mounts: Vec<PathBuf>, devices: Vec<PathBuf>) {
    for point in mounts.iter().filter(|point| point.is_dir()) {
        _ = cmd!("fsfreeze", "-u", point).output();
    }
    for device in devices.iter().rev() {
        let holders =
            fs::read_dir(Path::new("/sys/block").join(device.file_name().unwrap()).join("holders"));
        for name in holders
            .into_iter()
            .flatten()
            .flatten()
            .flat_map(|holder| fs::read_to_string(holder.path().join("dm/name")))
        {
            _ = cmd!("cryptsetup", "close", "--deferred", name.trim())
                .env("DM_DISABLE_UDEV", "1")
                .output();
        }
        _ = cmd!("losetup", "-d", device).output();
    }
    for point in mounts.iter().rev() {
        _ = umount2(point, MntFlags::MNT_DETACH);
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        super::print_logs_on_failure(self.root());
        tear_down(self.mounts(), self.loops().into_iter().map(|(device, _)| device).collect());
    }
}
