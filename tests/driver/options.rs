//! A class's options fail the claim and not the pod, and mean the same at every size.

use crate::rig::{Code, GIB, MIB, Rig, refused};
use crate::sh;

fn filesystem_of(volume: &crate::rig::Volume) -> String {
    sh!("findmnt", "--noheadings", "--output=FSTYPE", volume.target)
}

#[test]
fn mkfs_options_that_the_kernel_cannot_mount_fail_the_claim() {
    let rig = Rig::new();
    // No kernel mounts an xfs whose blocks are larger than its own limit, nor an ext4 with this
    // feature writable.
    for (kind, options) in
        [("ext4", "-O replica"), ("ext4", "-O read-only,compression"), ("xfs", "-b size=131072")]
    {
        let claim = rig.claim("one").kind(kind).with("mkfsOptions", options);
        for claim in [claim.clone(), claim.encrypted()] {
            refused(claim.try_create(), Code::InvalidArgument, "mkfsOptions");
            rig.assert_nothing_left();
        }
    }
    // This one depends on how the kernel was built. If it binds, it mounts.
    match rig.claim("folded").kind("ext4").with("mkfsOptions", "-O casefold").try_create() {
        Ok(volume) => drop(volume.up()),
        refusal => refused(refusal, Code::InvalidArgument, "kernel cannot mount"),
    }
}

#[test]
fn bad_mount_options_fail_the_claim_for_new_volumes_and_copies() {
    let rig = Rig::new();
    let source = rig.claim("source").kind("ext4").size(16 * MIB).up();
    source.write(1).unwrap();
    let snapshot = source.snapshot("snap").unwrap();
    let claim = || rig.claim("one").kind("ext4").size(16 * MIB);
    for flags in [&["noatme"][..], &["bind"], &["journal_async_commit", "data=ordered"]] {
        for claim in
            [claim(), claim().encrypted(), claim().from(&snapshot), claim().from(&source.id)]
        {
            refused(
                claim.mounted_with(flags).try_create(),
                Code::InvalidArgument,
                "bad mount option",
            );
        }
    }
    assert_eq!(rig.list().unwrap().len(), 1);
    claim().from(&snapshot).mounted_with(&["commit=30"]).up().assert_holds(1);
}

#[test]
fn options_with_no_filesystem_named_are_for_xfs_at_every_size() {
    let rig = Rig::new();
    for size in [16 * MIB, GIB] {
        let claim = |name: &str| rig.claim(&format!("{name} {size}")).thin().size(size);
        for claim in [
            claim("mkfs").with("mkfsOptions", "-i maxpct=50"),
            claim("mount").mounted_with(&["logbufs=4"]),
        ] {
            assert_eq!(filesystem_of(&claim.up()), "xfs");
        }
        refused(
            claim("ext4's").with("mkfsOptions", "-O ^metadata_csum").try_create(),
            Code::InvalidArgument,
            "for xfs",
        );
        refused(
            claim("ext4's").mounted_with(&["commit=30"]).try_create(),
            Code::InvalidArgument,
            "commit=30",
        );
    }
    let small = rig.claim("either").size(16 * MIB).mounted_with(&["noatime", "discard"]).up();
    assert_eq!((small.size, filesystem_of(&small)), (16 * MIB, "ext4".into()));
}

#[test]
fn a_journal_for_data_and_a_write_limit_are_refused_together_whichever_comes_last() {
    let rig = Rig::new();
    let claim = || rig.claim("one").kind("ext4").size(64 * MIB).mounted_with(&["data=journal"]);
    refused(
        claim().with("writeBytesPerSecond", "2Mi").try_create(),
        Code::InvalidArgument,
        "data=journal",
    );
    let volume = claim().create();
    refused(volume.modify(&[("writeIops", "100")]), Code::InvalidArgument, "data=journal");

    // A PV's own options are first seen when it is mounted.
    let volume =
        rig.claim("static").kind("ext4").size(64 * MIB).create().with_flags(&["data=journal"]);
    volume.up();
    volume.down();
    refused(volume.modify(&[("writeIops", "100")]), Code::InvalidArgument, "data=journal");
    volume.with_flags(&[]).up();
    volume.down();
    volume.modify(&[("writeIops", "100")]).unwrap();
}

#[test]
fn trying_options_never_formats_a_copy_of_data_that_its_record_does_not_know_of() {
    let rig = Rig::new();
    let claim = |name: &str| rig.claim(name).kind("ext4").size(16 * MIB);
    let source = claim("source").create();
    sh!("mkfs.ext4", "-q", "-Enodiscard", "-Lprecious", rig.image(&source));
    let copy = claim("copy").from(&source.id).mounted_with(&["commit=30"]).create();
    assert_eq!(sh!("e2label", rig.image(&copy)), "precious");
}
