//! Pools that were written in formats 1 and 2, which every later build must open whole. Never make
//! them again.

use std::fs;
use std::path::Path;

use crate::rig::{MIB, NODE, Rig, Sandbox, Volume};
use crate::sh;

/// A record of format 1 with every field set.
pub const RECORD: &str = include_str!("../fixtures/format-1-record.json");

/// Each volume holds its own name: in the file `name`, or at the start of the device.
#[track_caller]
fn assert_named(volume: &Volume, name: &str) {
    let path =
        if volume.kind == "raw" { volume.target.clone() } else { volume.target.join("name") };
    assert!(fs::read(path).unwrap().starts_with(name.as_bytes()), "{name}");
}

fn serving_fixture(name: &str) -> Rig {
    let sandbox = Sandbox::new();
    let pool = sandbox.disk("pool", "xfs", 4096 * MIB);
    sh!(
        "tar",
        "-xJf",
        Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name),
        "-C",
        pool
    );
    Rig::serving(pool, sandbox, &[])
}

#[test]
fn a_pool_of_format_1_opens_whole() {
    let rig = serving_fixture("format-1.tar.xz");
    let listed = rig.list().unwrap();
    let snapshots = rig.snapshots();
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
fn a_pool_with_records_of_format_2_opens_whole() {
    let rig = serving_fixture("format-2.tar.xz");
    let claims = [
        rig.claim("decimal").kind("ext4").size(20_000_000),
        rig.claim("journal").kind("ext4").size(16 * MIB).mounted_with(&["data=journal"]),
        rig.claim("odd").kind("raw").size(MIB + 512),
    ];
    let listed = rig.list().unwrap();
    let snapshots = rig.snapshots();
    assert_eq!((listed.len(), snapshots.len()), (3, 3));
    for claim in claims {
        let volume = claim.up();
        assert_named(&volume, &claim.request.name);
        let snapshot =
            snapshots.iter().find(|snapshot| snapshot.source_volume_id == volume.id).unwrap();
        assert_eq!(snapshot.size_bytes, claim.request.capacity_range.unwrap().required_bytes);
        let mut restore = claim.clone().from(&snapshot.snapshot_id);
        restore.request.name += " restored";
        assert_named(&restore.up(), &claim.request.name);
    }
}

#[test]
fn records_of_each_format_are_read_and_written_without_loss() {
    for text in [RECORD, include_str!("../fixtures/format-2-record.json")] {
        let record = bowline_csi::pool::Record::from_peer(text.as_bytes()).unwrap();
        let value = |text: &[u8]| serde_json::from_slice::<serde_json::Value>(text).unwrap();
        assert_eq!(value(&record.for_peer()), value(text.as_bytes()));
    }
}

#[test]
fn a_record_says_format_2_only_while_it_needs_to() {
    let rig = Rig::on_disk("xfs", 2048 * MIB, &[]);
    let [round, decimal] =
        [512 * MIB, 400_000_000].map(|size| rig.claim(&size.to_string()).size(size).up());
    let odd = rig.claim("odd").kind("raw").size(MIB + 512).up();
    round.snapshot("snap").unwrap();
    assert_eq!(
        [&round, &decimal, &odd].map(|volume| rig.record(volume)["format"].clone()),
        [1, 2, 2]
    );
    decimal.expand(512 * MIB).unwrap();
    assert_eq!(rig.record(&decimal)["format"], 1);
    assert!(fs::read_to_string(rig.pool.join("pool.json")).unwrap().contains(r#""format": 1"#));
}
