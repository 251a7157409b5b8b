//! What mkfs makes, and when it may run at all.

use std::fs::File;
use std::os::unix::fs::FileExt;

use crate::rig::{Code, MIB, Rig, Volume, names_in, noise, refused};
use crate::sh;

fn filesystem_at(volume: &Volume) -> String {
    sh!("findmnt", "-n", "-o", "FSTYPE", volume.target)
}

fn field(report: &str, name: &str) -> String {
    report.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim().into()
}

#[test]
fn the_default_is_xfs_or_ext4_when_too_small() {
    let rig = Rig::new();
    assert_eq!(filesystem_at(&rig.claim("large").size(300 * MIB).up()), "xfs");
    assert_eq!(filesystem_at(&rig.claim("small").size(299 * MIB).up()), "ext4");
}

#[test]
fn ext4_has_the_layout_that_is_safe_to_grow_and_starts_empty() {
    let rig = Rig::new();
    let volume = rig.claim("one").kind("ext4").size(16 * MIB).up();
    assert_eq!(names_in(&volume.target), [""; 0]);
    volume.down();
    let report = sh!("dumpe2fs", "-h", rig.image(&volume));
    assert_eq!(
        [field(&report, "Block size:"), field(&report, "Reserved block count:")],
        ["4096", "0"]
    );
    assert_eq!(
        field(&report, "Filesystem features:"),
        "has_journal ext_attr dir_index filetype meta_bg extent 64bit flex_bg sparse_super large_file huge_file \
         dir_nlink extra_isize metadata_csum"
    );
}

#[test]
fn xfs_and_btrfs_have_no_feature_newer_than_linux_5_14() {
    let rig = Rig::new();
    let [xfs, btrfs] = ["xfs", "btrfs"].map(|kind| rig.claim(kind).kind(kind).up());
    xfs.down();
    btrfs.down();
    let bits = |volume, offset| {
        let mut bytes = [0; 4];
        File::open(rig.image(volume)).unwrap().read_exact_at(&mut bytes, offset).unwrap();
        bytes
    };
    // The read-only-compatible and the incompatible feature words, against the masks of that
    // kernel.
    assert_eq!(
        [u32::from_be_bytes(bits(&xfs, 212)) & !0xf, u32::from_be_bytes(bits(&xfs, 216)) & !0x1f],
        [0, 0]
    );
    assert_eq!(
        [
            u32::from_le_bytes(bits(&btrfs, 0x100b4)) & !0x3,
            u32::from_le_bytes(bits(&btrfs, 0x100bc)) & !0x1fff
        ],
        [0, 0]
    );
}

#[test]
fn mkfs_options_reach_mkfs_as_text() {
    let rig = Rig::new();
    for (kind, options) in [
        ("ext4", "-E stride=4 -O ^dir_index"),
        ("xfs", "-m bigtime=0 -i size=1024"),
        ("btrfs", "-m single"),
    ] {
        let volume = rig
            .claim(kind)
            .kind(kind)
            .with("mkfsOptions", &format!("{options} -L '$(id);a b'"))
            .up();
        volume.down();
        assert_eq!(
            sh!("blkid", "-p", "-o", "value", "-s", "LABEL", rig.image(&volume)),
            "$(id);a b"
        );
    }
    let bad = rig.claim("bad").kind("xfs").with("mkfsOptions", "-i nonsense=1");
    refused(bad.try_create(), Code::InvalidArgument, "unknown option -i nonsense");
    assert_eq!(rig.list().unwrap().len(), 3);
}

#[test]
fn a_filesystem_is_never_replaced_by_another() {
    let rig = Rig::new();
    let volume = rig.claim("one").kind("ext4").up();
    volume.write(1).unwrap();
    volume.unpublish().and_then(|()| volume.unstage()).unwrap();
    refused(volume.used_as("xfs").stage(), Code::FailedPrecondition, "holds ext4");
    volume.used_as("").up();
    volume.assert_holds(1);
}

#[test]
fn a_volume_that_was_handed_out_raw_is_never_formatted_even_if_it_reads_as_zeros() {
    let rig = Rig::new();
    let volume = rig.claim("one").create();
    volume.used_as("raw").attach().unwrap();
    volume.detach().unwrap();
    refused(volume.attach(), Code::FailedPrecondition, "raw block data");
}

#[test]
fn a_lost_superblock_is_left_for_repair() {
    let rig = Rig::new();
    for kind in ["xfs", "ext4", "btrfs"] {
        let volume = rig.claim(kind).kind(kind).up();
        volume.down();
        let image = File::options().read(true).write(true).open(rig.image(&volume)).unwrap();
        let zeros = vec![0; 128 * 1024];
        image.write_all_at(&zeros, 0).unwrap();
        volume.attach().unwrap();
        refused(volume.stage(), Code::Internal, "nothing was reformatted");
        let mut start = noise(0, 128 * 1024);
        image.read_exact_at(&mut start, 0).unwrap();
        assert!(start == zeros);
    }
}

#[test]
fn data_in_an_image_recorded_as_blank_stops_mkfs() {
    let rig = Rig::new();
    let volume = rig.claim("one").create();
    sh!("mkswap", rig.image(&volume));
    volume.attach().unwrap();
    refused(volume.stage(), Code::FailedPrecondition, "nothing was formatted");
    assert_eq!(sh!("blkid", "-p", "-o", "value", "-s", "TYPE", rig.image(&volume)), "swap");
}

#[test]
fn an_interrupted_mkfs_is_done_again_from_zeros() {
    let mut rig = Rig::new();
    let volume = rig.claim("one").kind("ext4").size(32 * MIB).create();
    volume.attach().unwrap();
    rig.server.wrap_program(
        "mkfs.ext4",
        r#"for image; do :; done; head -c 30M /dev/urandom 1<>"$image"; exit 1"#,
    );
    refused(volume.stage(), Code::Internal, "mkfs.ext4 failed");
    rig.server.environment.clear();
    rig.server.restart();
    volume.up();
    volume.down();
    assert!(rig.allocated(&volume) >= volume.size);
    let data = std::fs::read(rig.image(&volume)).unwrap();
    assert!(
        data.iter().filter(|byte| **byte != 0).count() < 1 << 20,
        "the first attempt shows through"
    );
}

#[test]
fn an_ext4_with_recorded_errors_is_checked_before_it_is_mounted() {
    let rig = Rig::new();
    let volume = rig.claim("one").kind("ext4").up();
    volume.write(1).unwrap();
    volume.down();
    let state = || field(&sh!("dumpe2fs", "-h", rig.image(&volume)), "Filesystem state:");
    sh!("debugfs", "-w", "-R", "ssv state 3", rig.image(&volume));

    volume.with_flags(&["ro"]).up();
    volume.down();
    assert_eq!(state(), "clean with errors", "a read-only stage must not repair");
    volume.up();
    volume.assert_holds(1);
    assert_eq!(names_in(&volume.target), ["data"]);
    volume.down();
    assert_eq!(state(), "clean");

    sh!("debugfs", "-w", "-R", "clri <2>", rig.image(&volume));
    sh!("debugfs", "-w", "-R", "ssv state 3", rig.image(&volume));
    volume.attach().unwrap();
    refused(volume.stage(), Code::FailedPrecondition, "needs `bowline repair`");
}
