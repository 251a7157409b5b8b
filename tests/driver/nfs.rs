//! Shared pools on a real NFS server, where the lock is the fence. The test runs itself in the
//! guest.

use std::fs;
use std::time::Instant;

use nix::sys::signal::Signal;

use crate::rig::nfs::{LEASE_SECONDS, Nfs, SERVER};
use crate::rig::split::{NODES, Split};
use crate::rig::writer::{Writer, blocks_in};
use crate::rig::{
    Code, GIB, MIB, Rig, Sandbox, Volume, assert_clean, eventually, file_in, guest, names_in,
    refused,
};
use crate::sh;

#[test]
fn the_lock_fences_a_node_that_is_cut_off() {
    if !guest::is_inside() {
        let report = guest::run("--nocapture nfs::");
        return report
            .lines()
            .filter(|line| line.contains("NFS 4."))
            .for_each(|line| println!("{line}"));
    }
    // They spend most of their time waiting for leases.
    std::thread::scope(|scope| {
        scope.spawn(|| assert!(survives_a_cut("4.2", true)));
        scope.spawn(|| assert!(survives_a_cut("4.1", true)));
        scope.spawn(|| assert!(!survives_a_cut("4.2", false), "without the lock this has to fail"));
        scope.spawn(unfit_mounts_are_reported);
        scope.spawn(a_full_server_loses_no_acknowledged_write);
        scope.spawn(thick_volumes_can_be_rewritten_whole_as_they_age);
    });
    a_client_that_recovers_lost_locks_is_not_taken_to_be_fenced();
}

/// The driver mounts the export itself, in each node's own network and not in the one that it runs
/// in.
fn two_clients(version: &'static str) -> (Nfs, Split) {
    let sandbox = Sandbox::with_network();
    let mut nfs = Nfs::start(&sandbox, version);
    nfs.export(&sandbox.disk("export", "xfs", GIB), "no_root_squash");
    let [a, b] = NODES.map(|node| format!("--host-pid={}", nfs.add_machine(node)));
    let export = format!("--nfs=default={SERVER}:/");
    let split =
        Split::start_with(sandbox, "--shared-pool", [&[&export, &a], &[&export, &b]]).insistent();
    eventually("both pools", || {
        split.nodes.iter().all(|node| node.log().contains("fences=true")).then_some(())
    });
    let clients = nfs.clients();
    assert!(
        NODES.iter().all(|node| clients.contains(&format!("NFSv{version} {node}"))),
        "{clients}"
    );
    (nfs, split)
}

/// Returns whether the old holder's late writes were kept out.
fn survives_a_cut(version: &'static str, locks: bool) -> bool {
    let (nfs, split) = two_clients(version);
    if locks {
        space_and_copies_work(&split, version);
    } else {
        split.nodes.iter().for_each(|node| fs::write(&node.failpoint, "skip image.lock").unwrap());
    }
    let old = split.claim("one").kind("ext4").size(32 * MIB).create();
    let new = split.on(1, &old);
    let image = file_in(&split.sandbox.path("export"), &old.id, "img");
    old.up();
    let writer = Writer::start(&[&old]);

    // With its plugin stopped, nothing but the fence keeps the old holder out.
    nfs.set_link(0, "down");
    split.nodes[0].signal(Signal::SIGSTOP);
    let cut_at = Instant::now();
    old.detach().unwrap();
    let device = eventually("the takeover", || new.attach().ok());
    println!(
        "NFS {version}, locks {locks}: taken over {:.1?} after the cut; the lease is {LEASE_SECONDS} s",
        cut_at.elapsed()
    );
    new.up();
    let taken_over = blocks_in(&new);
    assert!(taken_over >= writer.acknowledged());
    new.unpublish().and_then(|()| new.unstage()).unwrap();
    let before = fs::read(&image).unwrap();

    nfs.set_link(0, "up");
    // A block that landed just before the cut may be acknowledged only now. The new holder has that
    // one.
    eventually("the old holder's next write", || {
        (writer.has_failed() || writer.acknowledged() > taken_over).then_some(())
    });
    let (acknowledged, outcome) = writer.stop();
    let is_unchanged = fs::read(&image).unwrap() == before;
    println!(
        "NFS {version}, locks {locks}: {acknowledged} of {taken_over} blocks, {outcome:?}, unchanged: {is_unchanged}"
    );
    let is_fenced = outcome.is_err() && acknowledged <= taken_over && is_unchanged;
    if !locks {
        split.nodes[0].signal(Signal::SIGCONT);
        return is_fenced;
    }

    // The old device is still there, and reclaims its lock.
    new.up();
    nfs.restart();
    crate::rig::write_synced(&new.target.join("later"), b"later").unwrap();
    let stale = split.sandbox.volume_devices().into_iter().find(|other| *other != device).unwrap();
    let written = crate::cmd!(
        "dd",
        "if=/dev/zero",
        format!("of={}", stale.display()),
        "bs=4k",
        "count=1",
        "oflag=direct"
    )
    .output();
    assert!(!written.unwrap().status.success());

    split.nodes[0].signal(Signal::SIGCONT);
    eventually("node-a to clear up", || (split.sandbox.volume_devices().len() == 1).then_some(()));
    assert!(split.sandbox.mounts_of("node-a").is_empty());
    old.unpublish().and_then(|()| old.unstage()).unwrap();
    new.down();
    assert_clean("ext4", &image);
    eventually("the volume to go back", || old.attach().ok());
    old.up();
    assert!(
        blocks_in(&old) >= acknowledged && fs::read(old.target.join("later")).unwrap() == b"later"
    );
    old.remove();
    split.assert_nothing_left();
    is_fenced
}

fn space_and_copies_work(split: &Split, version: &str) {
    let log = split.nodes[0].log();
    let is_newest = version == "4.2";
    assert_eq!(
        [log.contains("reflink=true"), !log.contains("cannot reserve space")],
        [is_newest; 2],
        "{log}"
    );
    let large = split.claim("large").size(500 * MIB).create();
    refused(
        split.claim("another").size(500 * MIB).try_create(),
        Code::ResourceExhausted,
        "has room for",
    );
    large.delete().unwrap();

    let volume = split.claim("source").kind("raw").size(4 * MIB).create();
    volume.up();
    volume.write(1).unwrap();
    let snapshot = volume.snapshot("snap").unwrap();
    volume.write(2).unwrap();
    volume.expand(8 * MIB).unwrap();
    let restored =
        split.on(1, &split.claim("restored").kind("raw").size(4 * MIB).from(&snapshot).create());
    restored.up();
    restored.assert_holds(1);
    // Two volumes that had a snapshot in common still share blocks when that has gone.
    let pool = split.sandbox.path("export");
    let shares = |volume: &Volume| {
        let folder = file_in(&pool, &volume.id, "img").with_file_name("");
        let newest = names_in(&folder)
            .iter()
            .filter_map(|name| name.strip_suffix(".json")?.parse::<u32>().ok())
            .max();
        fs::read_to_string(folder.join(format!("{}.json", newest.unwrap())))
            .map_or(true, |record| record.contains("shares"))
    };
    split.controller.csi.delete_snapshot(&snapshot).unwrap();
    let bystander = split.claim("bystander").kind("raw").size(100 * MIB).create();
    let room = split.controller.csi.room(&[]);
    split.controller.csi.delete_snapshot(&bystander.snapshot("brief").unwrap()).unwrap();
    eventually("the room to come back", || {
        (split.controller.csi.room(&[]) + 2 * MIB >= room).then_some(())
    });
    assert_eq!([&bystander, &volume, &restored].map(shares), [false, is_newest, is_newest]);
    restored.remove();
    eventually("the last relative to count once", || (!shares(&volume)).then_some(()));
    [volume, bystander].iter().for_each(|volume| volume.remove());
}

fn a_full_server_loses_no_acknowledged_write() {
    for (filesystem, is_guarded) in [("ext4", true), ("ext4", false), ("btrfs", true)] {
        let sandbox = Sandbox::with_network();
        let nfs = Nfs::start(&sandbox, "4.2");
        let export = sandbox.disk("export", filesystem, GIB);
        nfs.export(&export, "no_root_squash");
        let mut rig = Rig::serving_as(
            "--shared-pool",
            sandbox.path("pool"),
            sandbox,
            &[&format!("--nfs=default={SERVER}:/")],
        );
        rig.server.csi.insists = true;
        let room = eventually("the pool", || {
            rig.capacity(&[]).ok().filter(|room| room.available_capacity > 0)
        });
        assert_eq!(rig.capacity(&[("provisioning", "thin")]).unwrap(), room);
        if filesystem == "btrfs" {
            // Its allocated blocks are good for one write, so there even a thick volume may need
            // new ones.
            assert!(rig.server.log().contains("cannot reserve space"));
            continue;
        }
        let volume = rig.claim("thin").kind("raw").thin().size(64 * MIB).up();
        if !is_guarded {
            fs::write(&rig.server.failpoint, "skip room.guard").unwrap();
        }
        let (acknowledged, lost) = super::lost_writes::fill_under_a_writer(&volume, &export);
        println!(
            "NFS 4.2, filled, guard {is_guarded}: {lost} of {acknowledged} acknowledged writes lost"
        );
        assert!(
            acknowledged > 0 && (lost == 0) == is_guarded,
            "without the guard this has to fail"
        );
        volume.remove();
    }
}

fn thick_volumes_can_be_rewritten_whole_as_they_age() {
    let sandbox = Sandbox::with_network();
    let nfs = Nfs::start(&sandbox, "4.2");
    nfs.export(&sandbox.disk("export", "xfs", 640 * MIB), "no_root_squash");
    let export = format!("--nfs=default={SERVER}:/");
    let rig = Rig::serving_as("--shared-pool", sandbox.path("pool"), sandbox, &[&export]);
    eventually("the pool", || rig.capacity(&[]).ok().filter(|room| room.available_capacity > 0));
    super::model::age(rig, 30);
}

fn unfit_mounts_are_reported() {
    let sandbox = Sandbox::with_network();
    let nfs = Nfs::start(&sandbox, "4.2");
    let export = sandbox.disk("export", "ext4", 512 * MIB);
    let pool = sandbox.path("pool");
    nfs.export(&export, "root_squash");
    // Nothing listens on that port, and the driver starts all the same.
    let flags = [
        format!(
            "--shared-pool=dead={},squashed={}",
            sandbox.path("dead").display(),
            sandbox.path("squashed").display()
        ),
        format!("--nfs=dead={SERVER}:/?port=9,squashed={SERVER}:/?nosharecache"),
    ];
    sh!("mount", "--mkdir", "-t", "nfs4", "-osoft", format!("{SERVER}:/"), pool);
    let mut rig =
        Rig::serving_as("--shared-pool", pool, sandbox, &flags.each_ref().map(String::as_str));
    eventually("the squashing to be reported", || {
        rig.server.log().contains("no_root_squash").then_some(())
    });
    nfs.export(&export, "no_root_squash");
    eventually("the soft mount to be reported", || {
        rig.server.log().contains("mount it hard").then_some(())
    });
    refused(rig.claim("one").try_create(), Code::Unavailable, "");
    rig.server.kill();
}

/// The setting is the guest kernel's own, so this runs alone. It also shows that a mount outlives
/// the driver.
fn a_client_that_recovers_lost_locks_is_not_taken_to_be_fenced() {
    let sandbox = Sandbox::with_network();
    let nfs = Nfs::start(&sandbox, "4.2");
    nfs.export(&sandbox.disk("export", "ext4", 512 * MIB), "no_root_squash");
    let mut rig = Rig::serving_as(
        "--shared-pool",
        sandbox.path("pool"),
        sandbox,
        &[&format!("--nfs=default={SERVER}:/")],
    );
    eventually("the pool", || rig.server.log().contains("fences=true").then_some(()));
    fs::write("/sys/module/nfs/parameters/recover_lost_locks", "Y").unwrap();
    rig.server.restart();
    eventually("the pool again", || rig.server.log().contains("fences=false").then_some(()));
    assert_eq!(sh!("findmnt", "--noheadings", "--output=FSTYPE", rig.pool), "nfs4");
}
