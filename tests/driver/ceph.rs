//! A shared pool on CephFS, which has limits that statvfs does not show.

use std::fs::{self, File};
use std::path::Path;

use crate::rig::ceph::{Ceph, set_quota};
use crate::rig::{Claim, Code, MIB, NODE, Sandbox, Server, eventually, refused};

const QUOTA: u64 = 600 * MIB;
const RESERVE: u64 = 64 * MIB;
const SIZE: u64 = 250 * MIB;
const MAX_FILE_SIZE: u64 = 128 * MIB;

/// One test, because a cluster takes seconds to start.
#[test]
fn a_pool_on_cephfs_promises_no_more_than_its_quota_and_its_largest_file() {
    let sandbox = Sandbox::with_network();
    let mut ceph = Ceph::start(&sandbox);
    let top = sandbox.path("cephfs");
    ceph.mount(&top);
    a_volume_lives(&sandbox, &top.join("plain"));

    for (limited, pool) in [("own", "own"), ("above", "above/team/pool")] {
        the_quota_is_kept(&sandbox, &top.join(limited), &top.join(pool));
    }

    ceph.set_max_file_size(MAX_FILE_SIZE);
    let top = sandbox.path("cephfs-of-small-files");
    ceph.mount(&top);
    the_largest_file_is_kept(&sandbox, &top.join("small"));
}

fn serve(sandbox: &Sandbox, pool: &Path) -> Server {
    let name = pool.file_name().unwrap().to_str().unwrap();
    let pool = format!("--shared-pool=default={}", pool.display());
    Server::start(
        sandbox,
        name,
        &["serve", "--node-id", NODE, &pool, &format!("--reserve={}Mi", RESERVE / MIB)],
    )
}

fn a_volume_lives(sandbox: &Sandbox, pool: &Path) {
    fs::create_dir(pool).unwrap();
    let server = serve(sandbox, pool);
    let volume = Claim::new(&server.csi, sandbox, "plain").kind("ext4").size(32 * MIB).up();
    volume.write(1).unwrap();
    volume.down();
    volume.up();
    volume.assert_holds(1);
    volume.remove();
    sandbox.assert_no_volumes();
}

/// `limited` gets the quota, and is the pool's folder or one above it.
fn the_quota_is_kept(sandbox: &Sandbox, limited: &Path, pool: &Path) {
    println!("the quota is on {limited:?}, and the pool in {pool:?}");
    fs::create_dir_all(pool).unwrap();
    set_quota(limited, QUOTA);
    let server = serve(sandbox, pool);
    let room = || server.csi.room(&[]);
    // The pool's own files count too, and the room is rounded.
    let is_about = |bytes: u64| (bytes - 8 * MIB..=bytes).contains(&room()).then_some(());

    for provisioning in ["thick", "thin"] {
        let offered = server.csi.room(&[("provisioning", provisioning)]);
        assert!(
            offered <= QUOTA - RESERVE,
            "{} MiB are offered to {provisioning} volumes",
            offered / MIB
        );
        let claim = |name: &str| {
            let claim = Claim::new(&server.csi, sandbox, &format!("{provisioning}-{name}"));
            claim.kind("raw").size(SIZE).with("provisioning", provisioning)
        };
        // With no pause, so that Ceph's own count is behind.
        let volumes = ["one", "two"].map(|name| claim(name).create());
        refused(claim("three").try_create(), Code::ResourceExhausted, "has room for");

        for (seed, volume) in (1..).zip(&volumes) {
            volume.up();
            volume.write(seed).unwrap();
        }
        let refusal = volumes[0].snapshot("snap").unwrap_err();
        assert!(refusal.message().contains("has room for"), "{refusal}");
        for (seed, volume) in (1..).zip(&volumes) {
            // A new device has nothing cached.
            volume.down();
            volume.up();
            volume.assert_holds(seed);
            volume.remove();
        }
        eventually("the volumes' room to come back", || is_about(QUOTA - RESERVE));
    }

    // A quota counts a file's length, written or not.
    let foreign = limited.join("foreign");
    File::create(&foreign).unwrap().set_len(200 * MIB).unwrap();
    eventually("another program's file to count", || is_about(QUOTA - RESERVE - 200 * MIB));
    fs::remove_file(foreign).unwrap();
    eventually("that file's room to come back", || is_about(QUOTA - RESERVE));

    set_quota(limited, 2 * QUOTA);
    eventually("the larger quota to count", || is_about(2 * QUOTA - RESERVE));
    sandbox.assert_no_volumes();
}

fn the_largest_file_is_kept(sandbox: &Sandbox, pool: &Path) {
    fs::create_dir(pool).unwrap();
    let server = serve(sandbox, pool);
    let claim = |name, size| Claim::new(&server.csi, sandbox, name).kind("raw").size(size);
    let largest = server.csi.capacity(&[]).unwrap().maximum_volume_size.unwrap().cast_unsigned();
    assert!(
        (MAX_FILE_SIZE / 2..=MAX_FILE_SIZE).contains(&largest),
        "the largest volume is {} MiB",
        largest / MIB
    );

    let volume = claim("largest", largest).up();
    assert_eq!(volume.visible_size(), largest);
    volume.write(1).unwrap();
    volume.assert_holds(1);
    volume.remove();
    refused(claim("larger", largest + MIB).try_create(), Code::OutOfRange, "");
}
