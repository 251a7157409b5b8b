//! Attach and detach are real: a recorded holder, a locked image and a loop device.

use std::fs::{self, File};
use std::path::Path;
use std::process::Stdio;

use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;

use crate::rig::{Code, KINDS, MIB, NODE, Rig, Volume, eventually, refused};
use crate::{cmd, sh};

pub fn attribute(device: &Path, name: &str) -> String {
    fs::read_to_string(Path::new("/sys/block").join(device.file_name().unwrap()).join(name))
        .unwrap()
        .trim()
        .into()
}

/// The open image, if its lock could be had.
fn lock(image: &Path) -> Option<File> {
    let file = File::options().write(true).open(image).unwrap();
    let whole = libc::flock {
        l_type: libc::F_WRLCK.try_into().unwrap(),
        l_whence: 0,
        l_start: 0,
        l_len: 0,
        l_pid: 0,
    };
    fcntl(&file, FcntlArg::F_OFD_SETLK(&whole)).ok().map(|_| file)
}

#[test]
fn attach_maps_the_image_with_direct_io_and_the_chosen_sector_size() {
    let rig = Rig::on_disk("xfs", 2048 * MIB, &[]);
    for (name, kind, asked, sectors) in
        [("a", "xfs", None, "4096"), ("b", "raw", None, "512"), ("c", "raw", Some("4096"), "4096")]
    {
        let claim = rig.claim(name).kind(kind);
        let volume = asked.map_or(claim.clone(), |size| claim.with("sectorSize", size)).create();
        let device = volume.attach().unwrap();
        assert_eq!(Path::new(&attribute(&device, "loop/backing_file")), rig.image(&volume));
        assert_eq!(
            [attribute(&device, "loop/dio"), attribute(&device, "queue/logical_block_size")],
            ["1", sectors]
        );
        assert_eq!(volume.get().unwrap().1, [NODE]);
        volume.detach().unwrap();
        assert_eq!(volume.get().unwrap().1, [""; 0]);
        rig.sandbox.assert_no_volumes();
    }
}

#[test]
fn the_lock_lives_exactly_as_long_as_the_device() {
    let mut rig = Rig::new();
    let volume = rig.claim("one").kind("raw").create();
    volume.attach().unwrap();
    rig.server.kill();
    assert!(lock(&rig.image(&volume)).is_none());
    rig.server.restart();
    volume.detach().unwrap();

    let held = lock(&rig.image(&volume)).unwrap();
    refused(volume.attach(), Code::FailedPrecondition, "locked");
    refused(volume.delete(), Code::FailedPrecondition, "locked");
    assert_eq!(volume.get().unwrap().1, [""; 0], "a failed attach left its holder");
    drop(held);
    volume.attach().unwrap();
}

#[test]
fn a_different_attachment_or_a_deletion_is_refused() {
    let rig = Rig::new();
    let volume = rig.claim("one").create();
    let elsewhere = Volume { node_id: "node-b".into(), ..volume.clone() };
    refused(elsewhere.attach(), Code::NotFound, "node-b");
    refused(volume.stage(), Code::FailedPrecondition, "not attached");
    volume.attach().unwrap();
    refused(volume.attach_as(true), Code::AlreadyExists, "writable");
    refused(volume.used_as("raw").attach(), Code::AlreadyExists, "to mount");
    refused(volume.used_as("raw").stage(), Code::FailedPrecondition, "not attached");
    refused(volume.delete(), Code::FailedPrecondition, NODE);
    elsewhere.detach().unwrap();
    assert_eq!(rig.sandbox.volume_devices().len(), 1);
    Volume { node_id: String::new(), ..volume }.detach().unwrap();
    rig.sandbox.assert_no_volumes();
}

#[test]
fn the_attach_limit_holds_across_restarts_and_races() {
    let mut rig = Rig::with(&["--max-volumes=3"]);
    let volumes: Vec<_> =
        (0..8).map(|index| rig.claim(&index.to_string()).kind("raw").size(MIB).create()).collect();
    let attached: Vec<_> = std::thread::scope(|scope| {
        let attempts: Vec<_> =
            volumes.iter().map(|volume| scope.spawn(|| volume.attach().is_ok())).collect();
        attempts.into_iter().map(|attempt| attempt.join().unwrap()).collect()
    });
    assert_eq!(attached.iter().filter(|attached| **attached).count(), 3);
    let one = |wanted| &volumes[attached.iter().position(|attached| *attached == wanted).unwrap()];
    rig.reboot();
    refused(one(false).attach(), Code::ResourceExhausted, "--max-volumes");
    one(true).attach().unwrap();
    one(true).detach().unwrap();
    one(false).attach().unwrap();
}

#[test]
fn a_read_only_attachment_cannot_change_the_image_and_does_not_linger() {
    let rig = Rig::new();
    for kind in KINDS {
        let volume = rig.claim(kind).kind(kind).up();
        volume.write(1).unwrap();
        volume.down();
        let modified = || rig.image(&volume).metadata().unwrap().modified().unwrap();
        let before = modified();

        assert_eq!(attribute(&volume.attach_as(true).unwrap(), "ro"), "1");
        volume.stage().unwrap();
        volume.publish().unwrap();
        volume.assert_holds(1);
        volume.write(2).unwrap_err();
        volume.down();
        assert_eq!(modified(), before);

        sh!("blockdev", "--setro", volume.attach().unwrap());
        volume.detach().unwrap();
        volume.up();
        volume.write(3).unwrap();
        volume.remove();
    }
}

#[test]
fn a_blank_or_unclean_filesystem_can_be_attached_read_only() {
    let rig = Rig::new();
    for kind in ["xfs", "ext4"] {
        let volume = rig.claim(kind).kind(kind).create();
        let read_only = || {
            volume
                .attach_as(true)
                .and_then(|_| volume.stage())
                .and_then(|()| volume.publish())
                .unwrap()
        };
        read_only();
        assert_eq!(volume.target.read_dir().unwrap().count(), 0);
        volume.down();

        volume.up();
        volume.write(1).unwrap();
        sh!("xfs_io", "-x", "-c", "shutdown", volume.target);
        volume.down();
        read_only();
        volume.assert_holds(1);
        volume.remove();
    }
}

#[test]
fn detach_refuses_while_the_volume_is_staged() {
    let mut rig = Rig::new();
    for kind in ["xfs", "raw"] {
        let volume = rig.claim(kind).kind(kind).up();
        rig.server.restart();
        refused(volume.detach(), Code::FailedPrecondition, &volume.id);
        volume.write(1).unwrap();
        volume.remove();
    }
}

#[test]
fn detach_names_a_mount_in_another_namespace() {
    let rig = Rig::new();
    let volume = rig.claim("one").up();
    let mut other = cmd!("unshare", "--mount", "cat").stdin(Stdio::piped()).spawn().unwrap();
    eventually("the namespace", || {
        (fs::read_to_string(format!("/proc/{}/comm", other.id())).ok()? == "cat\n").then_some(())
    });
    volume.unpublish().unwrap();
    volume.unstage().unwrap();
    refused(
        volume.detach(),
        Code::FailedPrecondition,
        &format!("namespace of process {} (cat)", other.id()),
    );
    assert_eq!(volume.get().unwrap().1, [NODE]);

    // This is what kubelet does next, and it frees the stray copy.
    fs::remove_dir(&volume.staging).unwrap();
    volume.detach().unwrap();
    drop(other.stdin.take());
    other.wait().unwrap();
}

#[test]
fn detach_names_a_process_and_leaves_the_device_as_it_was() {
    let rig = Rig::new();
    let volume = rig.claim("one").kind("raw").create();
    let device = volume.attach().unwrap();
    let holder = File::open(&device).unwrap();
    refused(volume.detach(), Code::FailedPrecondition, &format!("process {}", std::process::id()));
    drop(holder);
    assert_eq!(
        [attribute(&device, "loop/autoclear"), attribute(&device, "queue/discard_max_bytes")],
        ["0", "0"]
    );

    let upper = sh!("losetup", "--find", "--show", device);
    refused(volume.detach(), Code::FailedPrecondition, &format!("{upper}, which is stacked on it"));
    sh!("losetup", "-d", upper);
    volume.detach().unwrap();
    rig.sandbox.assert_no_volumes();
}

#[test]
fn a_restart_adopts_devices_and_never_interrupts_io() {
    let mut rig = Rig::new();
    for kind in KINDS {
        let volume = rig.claim(kind).kind(kind).create();
        let device = volume.up();
        rig.server.kill();
        volume.write(1).unwrap();
        rig.server.restart();
        assert_eq!(volume.up(), device);
        assert_eq!((rig.sandbox.volume_devices().len(), rig.sandbox.volume_mounts().len()), (1, 2));
        volume.assert_holds(1);
        volume.remove();
    }
    rig.assert_nothing_left();
}

#[test]
fn after_a_reboot_stage_maps_each_volume_again_whatever_its_old_device_now_is() {
    let mut rig = Rig::new();
    let volumes = KINDS.map(|kind| rig.claim(kind).kind(kind).up());
    (0..).zip(&volumes).for_each(|(seed, volume)| volume.write(seed).unwrap());
    rig.reboot();
    for (seed, volume) in volumes.iter().enumerate().rev() {
        refused(volume.publish(), Code::FailedPrecondition, "NodeStageVolume");
        volume.stage().unwrap();
        volume.publish().unwrap();
        volume.assert_holds(seed as u64);
    }
}

#[test]
fn without_an_attacher_stage_attaches_and_unstage_detaches() {
    let mut rig = Rig::with(&["--attach=false"]);
    let volume = rig.claim("one").create();
    volume.stage().unwrap();
    rig.reboot();
    refused(volume.with_flags(&["nonsense"]).stage(), Code::InvalidArgument, "nonsense");
    rig.sandbox.assert_no_volumes();
    volume.stage().unwrap();
    assert_eq!(volume.get().unwrap().1, [NODE]);
    refused(volume.delete(), Code::FailedPrecondition, NODE);
    volume.unstage().unwrap();
    volume.delete().unwrap();
    rig.assert_nothing_left();
}
