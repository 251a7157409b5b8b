//! Growth, online and at the next stage.

use crate::rig::{Code, GIB, KINDS, MIB, Rig, Volume, can_grow_ext4_online, names_in, refused};
use crate::sh;

#[track_caller]
fn assert_about(volume: &Volume, size: u64) {
    let seen = volume.visible_size();
    assert!(
        seen <= size && seen > size / 10 * 9,
        "the {} volume shows {seen} of {size} bytes",
        volume.kind
    );
}

#[test]
fn every_kind_grows_while_it_is_in_use() {
    let rig = Rig::new();
    for kind in KINDS {
        let volume = rig.claim(kind).kind(kind).up();
        let reader = volume.for_pod("reader");
        reader.publish_as(true).unwrap();
        volume.write(1).unwrap();
        refused(volume.expand_on_node(GIB), Code::OutOfRange, "ControllerExpandVolume");
        assert_eq!(volume.expand(GIB - 5).unwrap(), GIB);
        assert!(rig.allocated(&volume) >= GIB);

        if kind == "ext4" && !can_grow_ext4_online() {
            refused(reader.expand_on_node(GIB), Code::FailedPrecondition, "CAP_SYS_RESOURCE");
            volume.stage().unwrap();
            reader.unpublish().unwrap();
            volume.down();
            volume.up();
            reader.publish_as(true).unwrap();
        }
        assert_eq!(reader.expand_on_node(GIB).unwrap(), GIB);
        assert_eq!(volume.expand_on_node(GIB).unwrap(), GIB);
        assert_about(&volume, GIB);
        assert_about(&reader, GIB);
        assert_eq!(volume.expand(MIB).unwrap(), GIB, "a volume never shrinks");
        volume.assert_holds(1);
        reader.unpublish().unwrap();
        volume.remove();
    }
}

#[test]
fn stage_grows_a_filesystem_unless_it_is_read_only() {
    let rig = Rig::new();
    for kind in ["xfs", "ext4", "btrfs"] {
        let volume = rig.claim(kind).kind(kind).up();
        volume.write(1).unwrap();
        let small = volume.visible_size();
        volume.down();
        volume.expand(GIB).unwrap();

        volume.with_flags(&["ro"]).up();
        refused(volume.expand_on_node(GIB), Code::FailedPrecondition, "read-only");
        assert_eq!(volume.visible_size(), small);
        volume.down();
        volume.up();
        assert_about(&volume, GIB);
        volume.assert_holds(1);
        assert_eq!(names_in(&volume.target), ["data"]);
        volume.remove();
    }
}

#[test]
fn a_repeated_stage_finishes_the_growth() {
    let rig = Rig::new();
    let volume = rig.claim("one").up();
    volume.expand(GIB).unwrap();
    volume.stage().unwrap();
    assert_about(&volume, GIB);
}

#[test]
fn an_ext4_that_cannot_use_its_last_blocks_is_not_grown_at_every_stage() {
    let mut rig = Rig::new();
    let sizes = [129, 130, 131, 257];
    let volumes = sizes.map(|size| rig.claim(&size.to_string()).kind("ext4").size(size * MIB).up());
    let grown = rig.claim("grown").kind("ext4").size(128 * MIB).up();
    grown.down();
    grown.expand(258 * MIB).unwrap();
    grown.up();
    rig.server.wrap_program("e2fsck", "exit 8");
    for volume in volumes.iter().chain([&grown]) {
        volume.down();
        volume.up();
        volume.expand_on_node(0).unwrap();
    }
}

#[test]
fn a_tiny_ext4_grows_six_thousandfold() {
    let rig = Rig::with(&["--overcommit=1000"]);
    let volume = rig.claim("one").kind("ext4").thin().size(16 * MIB).up();
    volume.write(1).unwrap();
    volume.expand(100 * GIB).unwrap();
    if can_grow_ext4_online() {
        volume.expand_on_node(100 * GIB).unwrap();
    } else {
        volume.down();
        volume.up();
    }
    assert_about(&volume, 100 * GIB);
    volume.assert_holds(1);
    volume.down();
    crate::rig::assert_clean("ext4", &rig.image(&volume));
    assert!(rig.allocated(&volume) < 100 * MIB);
}

#[test]
fn growing_a_raw_volume_leaves_its_filesystem_alone() {
    let rig = Rig::new();
    let volume = rig.claim("one").kind("raw").size(32 * MIB).up();
    sh!("mkfs.ext4", "-q", volume.target);
    let before = sh!("dumpe2fs", "-h", volume.target);
    volume.expand(64 * MIB).unwrap();
    assert_eq!(volume.for_pod("departed").expand_on_node(64 * MIB).unwrap(), 64 * MIB);
    assert_eq!((volume.visible_size(), sh!("dumpe2fs", "-h", volume.target)), (64 * MIB, before));
}

#[test]
fn growth_that_does_not_fit_changes_nothing() {
    let rig = Rig::on_disk("xfs", GIB, &[]);
    let volume = rig.claim("one").up();
    let room = rig.room(&[]);
    refused(volume.expand(GIB), Code::OutOfRange, "has room for");
    assert_eq!(
        (volume.get().unwrap().0, rig.image(&volume).metadata().unwrap().len()),
        (volume.size, volume.size)
    );
    assert_eq!(rig.room(&[]), room);
    assert_eq!(volume.expand(volume.size + room).unwrap(), volume.size + room);
}
