//! A pool that was written in format 1, which every later build must open whole. Never make it again.

use std::fs;
use std::path::Path;

use crate::rig::{MIB, NODE, Rig, Sandbox, Volume};
use crate::sh;

/// A record of format 1 with every field set.
pub const RECORD: &str = include_str!("../fixtures/format-1-record.json");

/// Each volume holds its own name: in the file `name`, or at the start of the device.
#[track_caller]
fn assert_named(volume: &Volume, name: &str) {
    let path = if volume.kind == "raw" { volume.target.clone() } else { volume.target.join("name") };
    assert!(fs::read(path).unwrap().starts_with(name.as_bytes()), "{name}");
}

#[test]
fn a_pool_of_format_1_opens_whole() {
    let sandbox = Sandbox::new();
    let pool = sandbox.disk("pool", "xfs", 4096 * MIB);
    sh!("tar", "-xJf", Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/format-1.tar.xz"), "-C", pool);
    let rig = Rig::serving(pool, sandbox, &[]);
    let (listed, snapshots) = (rig.list().unwrap(), rig.snapshots());
    assert_eq!((listed.len(), snapshots.len()), (5, 3));

    let claims = [
        rig.claim("xfs").kind("xfs"),
        rig.claim("ext4").kind("ext4").size(16 * MIB),
        rig.claim("btrfs").kind("btrfs").thin(),
        rig.claim("raw").kind("raw").size(MIB),
    ];
    let volumes = claims.map(|claim| claim.create());
    for volume in &volumes {
        assert_eq!(listed[&volume.id], Vec::from_iter((volume.kind == "ext4").then_some(NODE)));
        volume.up();
        assert_named(volume, &volume.kind);
    }
    let blank = rig.claim("blank").size(16 * MIB).up();
    assert!(listed.contains_key(&blank.id) && blank.write(1).is_ok());

    for snapshot in &snapshots {
        let source = volumes.iter().find(|volume| volume.id == snapshot.source_volume_id).unwrap();
        assert_named(
            &rig.claim(&snapshot.snapshot_id).kind(&source.kind).from(&snapshot.snapshot_id).up(),
            &source.kind,
        );
    }
    let group = rig.snapshot_group("group", &[&volumes[1], &volumes[3]], &[]).unwrap();
    assert!(group.snapshots.iter().all(|member| snapshots.contains(member)));
}

#[test]
fn a_record_of_format_1_is_read_and_written_without_loss() {
    let record = bowline_csi::pool::Record::from_peer(RECORD.as_bytes()).unwrap();
    let value = |text: &[u8]| serde_json::from_slice::<serde_json::Value>(text).unwrap();
    assert_eq!(value(&record.for_peer()), value(RECORD.as_bytes()));
}
