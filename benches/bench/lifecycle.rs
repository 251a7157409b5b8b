//! A 1 GiB volume from creation to deletion, beside ways of doing that without Bowline.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::Path;

use linux_raw_sys::loop_device as lo;
use nix::libc::ioctl;
use nix::mount::{MsFlags, mount, umount};

use crate::rig::split::Split;
use crate::rig::{Claim, GIB, MIB, Rig, Sandbox, Server, write_synced};
use crate::{cmd, in_turns, median, sh, timed, verdict};

const ROUNDS: usize = 101;
pub const CALLS: [&str; 8] =
    ["create", "attach", "stage", "publish", "unpublish", "unstage", "detach", "delete"];

pub fn run() {
    let rig = Rig::new();
    let idle = rig.server.status("VmRSS");
    let folder = rig.sandbox.path("baseline");
    fs::create_dir_all(folder.join("staging")).unwrap();

    for filesystem in ["xfs", "ext4"] {
        let mut steps = [const { Vec::new() }; 8];
        let mut bowline = || {
            let times = through_bowline(&rig.claim("bench").kind(filesystem).size(GIB));
            steps.iter_mut().zip(times).for_each(|(samples, time)| samples.push(time));
            times.iter().sum()
        };
        let mut programs = || timed(|| with_programs(&folder, filesystem, true));
        let mut bare_programs = || timed(|| with_programs(&folder, filesystem, false));
        let mut calls = || timed(|| with_system_calls(&folder, filesystem));
        let [ours, programs, bare, calls] =
            in_turns(ROUNDS, [&mut bowline, &mut programs, &mut bare_programs, &mut calls]);

        println!(
            "{filesystem}: Bowline {ours:.1} ms, (a) programs {programs:.1} ms, (b) system calls {calls:.1} ms"
        );
        println!(
            "  {:.2}x as fast as (a); at least 2x: {}",
            programs / ours,
            verdict(programs / ours >= 2.0)
        );
        println!(
            "  {:.2}x as fast as (a) without its syncs and look-ups, {bare:.1} ms",
            bare / ours
        );
        println!(
            "  {:.2}x the time of (b); at most 1.5x: {}",
            ours / calls,
            verdict(ours / calls <= 1.5)
        );
        let each =
            CALLS.iter().zip(steps).map(|(call, samples)| format!("{call} {:.2}", median(samples)));
        println!("  {}", each.collect::<Vec<_>>().join(", "));
    }
    let after = rig.server.status("VmRSS");
    println!(
        "resident: {after} KiB after all this, {idle} KiB idle; under 24 MiB: {}",
        verdict(idle < 24 * 1024)
    );
}

/// The same through a controller and a node, at other sizes, and a hundred at once.
pub fn split() {
    let split = Split::start(Sandbox::with_network(), &["--overcommit=1000"]);
    let pool = format!("--pool=default={}", split.sandbox.path("whole").display());
    let whole = Server::start(
        &split.sandbox,
        "whole",
        &["serve", "--node-id=node-a", "--overcommit=1000", &pool],
    );
    let claims =
        |name: &str| [Claim::new(&whole.csi, &split.sandbox, name), split.claim(name).on("node-a")];
    for (what, size, provisioning) in [
        ("1 GiB thick", GIB, "thick"),
        ("16 MiB thin", 16 * MIB, "thin"),
        ("1 TiB thin", 1024 * GIB, "thin"),
    ] {
        let [one, two] =
            claims("bench").map(|claim| claim.size(size).with("provisioning", provisioning));
        let [one, two] = in_turns(
            41,
            [&mut || through_bowline(&one).iter().sum(), &mut || {
                through_bowline(&two).iter().sum()
            }],
        );
        println!(
            "{what}: serve {one:.1} ms, controller and node {two:.1} ms, {:.2}x; at most 1.25x: {}",
            two / one,
            verdict(two / one <= 1.25)
        );
    }
    let all: Vec<_> =
        (0..100).map(|nth| claims(&nth.to_string()).map(|claim| claim.size(16 * MIB))).collect();
    let at_once = |which: usize| {
        timed(|| {
            std::thread::scope(|scope| {
                all.iter().for_each(|both| _ = scope.spawn(move || through_bowline(&both[which])))
            })
        })
    };
    let mut in_a_row = || timed(|| all.iter().for_each(|both| _ = through_bowline(&both[0])));
    let [one, two, row] = in_turns(3, [&mut || at_once(0), &mut || at_once(1), &mut in_a_row]);
    println!(
        "100 lives of 16 MiB at once: serve {one:.0} ms, controller and node {two:.0} ms; one after another {row:.0} ms"
    );
}

/// The time of each of [`CALLS`].
pub fn through_bowline(claim: &Claim) -> [f64; 8] {
    let mut made = None;
    let create = timed(|| made = Some(claim.create()));
    let volume = made.unwrap();
    // Kubelet's job, as it is for the others.
    fs::create_dir_all(&volume.staging).unwrap();
    [
        create,
        timed(|| volume.attach().unwrap()),
        timed(|| volume.stage().unwrap()),
        timed(|| volume.publish().unwrap()),
        timed(|| volume.unpublish().unwrap()),
        timed(|| volume.unstage().unwrap()),
        timed(|| volume.detach().unwrap()),
        timed(|| volume.delete().unwrap()),
    ]
}

fn allocate(image: &Path) -> File {
    let file = File::options().read(true).write(true).create_new(true).open(image).unwrap();
    rustix::fs::fallocate(&file, rustix::fs::FallocateFlags::empty(), 0, GIB).unwrap();
    file
}

/// Both baselines get the quickest options that keep the image allocated.
fn mkfs(filesystem: &str, device: &str) {
    match filesystem {
        "xfs" => sh!("mkfs.xfs", "-q", "-f", "-K", device),
        _ => sh!("mkfs.ext4", "-q", "-F", "-m0", "-Enodiscard,assume_storage_prezeroed=1", device),
    };
}

/// With `same_work` it also does what a repeatable, durable call must: it syncs the image and a
/// note of each change, and looks devices up. It never turns discard off, which alone would take 20
/// ms.
fn with_programs(folder: &Path, filesystem: &str, same_work: bool) {
    let [image, staging, target, record] =
        ["image", "staging", "target", "record"].map(|name| folder.join(name));
    let also = |work: &dyn Fn()| same_work.then(work);
    let note = |state: &str| also(&|| write_synced(&record, state.as_bytes()).unwrap());
    let look_up = || also(&|| drop(sh!("losetup", "--associated", image)));

    let file = allocate(&image);
    also(&|| file.sync_all().unwrap());
    drop(file);
    note("created");
    look_up();
    note("attached");
    let device = sh!("losetup", "--find", "--show", "--direct-io=on", "--sector-size=4096", image);
    assert_eq!(cmd!("blkid", "-p", device).status().unwrap().code(), Some(2));
    mkfs(filesystem, &device);
    note("formatted");
    sh!("mount", "-t", filesystem, device, staging);
    also(&|| _ = fs::remove_dir(staging.join("lost+found")));
    fs::create_dir(&target).unwrap();
    sh!("mount", "--bind", staging, target);
    sh!("umount", target);
    fs::remove_dir(&target).unwrap();
    sh!("umount", staging);
    look_up();
    sh!("losetup", "--detach", device);
    note("detached");
    fs::remove_file(&image).unwrap();
    note("deleted");
}

#[allow(unsafe_code, reason = "this baseline must share no code with the driver")]
fn with_system_calls(folder: &Path, filesystem: &str) {
    let [image, staging, target] = ["image", "staging", "target"].map(|name| folder.join(name));
    let file = allocate(&image);
    let control = File::open("/dev/loop-control").unwrap();
    // SAFETY: no argument is passed.
    let number = unsafe { ioctl(control.as_raw_fd(), lo::LOOP_CTL_GET_FREE as _) };
    let path = format!("/dev/loop{number}");
    let device = File::options().read(true).write(true).open(&path).unwrap();
    // SAFETY: the struct holds only integers, is the type this ioctl reads, and outlives the call.
    unsafe {
        let mut config = lo::loop_config {
            fd: file.as_raw_fd().cast_unsigned(),
            block_size: 4096,
            ..std::mem::zeroed()
        };
        config.info.lo_flags = lo::LO_FLAGS_DIRECT_IO as u32;
        assert_eq!(ioctl(device.as_raw_fd(), lo::LOOP_CONFIGURE as _, &raw const config), 0);
    }
    mkfs(filesystem, &path);
    mount(Some(path.as_str()), &staging, Some(filesystem), MsFlags::empty(), None::<&str>).unwrap();
    fs::create_dir(&target).unwrap();
    mount(Some(&staging), &target, None::<&str>, MsFlags::MS_BIND, None::<&str>).unwrap();
    umount(&target).unwrap();
    fs::remove_dir(&target).unwrap();
    umount(&staging).unwrap();
    // SAFETY: no argument is passed.
    assert_eq!(unsafe { ioctl(device.as_raw_fd(), lo::LOOP_CLR_FD as _) }, 0);
    drop((device, file));
    fs::remove_file(image).unwrap();
}
