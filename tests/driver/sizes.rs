//! Sizes and sector sizes as people really give them.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use super::attach::attribute;
use crate::call;
use crate::rig::ageing::{open_direct, write_noise};
use crate::rig::split::Split;
use crate::rig::volume::range;
use crate::rig::{
    Code, GIB, KINDS, MIB, Rig, Sandbox, Volume, eventually, free_space, noise, refused,
};
use crate::sh;

const GB: u64 = 1_000_000_000;
/// A whole number of sectors, and not of 4 KiB blocks.
const ODD: u64 = 2 * MIB + 1536;

/// The provisioner refuses a claim that asks for less than the snapshot says it needs.
fn restore_size(rig: &Rig, snapshot: &str) -> u64 {
    rig.snapshots()
        .iter()
        .find(|found| found.snapshot_id == snapshot)
        .unwrap()
        .size_bytes
        .cast_unsigned()
}

#[test]
fn every_claim_is_restored_and_cloned_at_its_own_request() {
    let rig = Rig::new();
    let cases = [
        ("", GB),
        ("", 300 * MIB),
        ("xfs", 100 * MIB),
        ("ext4", 1_500_000),
        ("raw", 100_000_001),
        ("raw", 1),
    ];
    for (index, (kind, request)) in cases.into_iter().enumerate() {
        let claim =
            |role: &str| rig.claim(&format!("{role} {index}")).kind(kind).thin().size(request);
        let volume = claim("source").create();
        let snapshot = volume.snapshot(&volume.id).unwrap();
        assert_eq!(restore_size(&rig, &snapshot), request);
        let restored = claim("restored").from(&snapshot).create();
        assert_eq!(
            [restored.size, claim("clone").from(&volume.id).create().size],
            [volume.size; 2]
        );
        assert_eq!(restore_size(&rig, &restored.snapshot(&restored.id).unwrap()), request);

        volume.expand(3 * GB + 1).unwrap();
        let grown = volume.snapshot(&format!("grown {index}")).unwrap();
        assert_eq!(restore_size(&rig, &grown), 3 * GB + 1);
        refused(claim("too small").from(&grown).try_create(), Code::OutOfRange, "ask for at least");
    }
}

#[test]
fn a_snapshot_of_format_1_is_restored_at_the_decimal_size_that_it_was_rounded_from() {
    let rig = Rig::new();
    let volume = rig.claim("old").thin().size(GB).create();
    rig.edit_record(&volume, |record| {
        record.as_object_mut().unwrap().remove("requested").unwrap();
        record["format"] = 1.into();
    });
    assert_eq!(restore_size(&rig, &volume.snapshot("snap").unwrap()), GB);
}

#[test]
fn a_request_whose_minimum_and_maximum_are_one_decimal_size_works() {
    let rig = Rig::new();
    for (kind, size) in
        KINDS.map(|kind| (kind, GB)).into_iter().chain([("raw", GB / 10), ("", GB / 10)])
    {
        let claim = rig.claim(&format!("{kind} {size}")).kind(kind).thin().range(size, size);
        let volume = claim.up();
        assert_eq!([volume.size, claim.create().size], [size; 2]);
        volume.write(1).unwrap();
        let snapshot = volume.snapshot(&volume.id).unwrap();
        rig.claim(&snapshot)
            .kind(kind)
            .thin()
            .range(size, size)
            .from(&snapshot)
            .up()
            .assert_holds(1);

        let request = bowline_csi::csi::proto::ControllerExpandVolumeRequest {
            volume_id: volume.id.clone(),
            capacity_range: range(3 * size, 3 * size),
            ..Default::default()
        };
        let grown =
            call!(rig, controller.controller_expand_volume(request)).unwrap().capacity_bytes;
        assert_eq!(grown.cast_unsigned(), 3 * size);
        if kind == "raw" {
            assert_eq!(volume.visible_size(), (3 * size).next_multiple_of(512));
        }
    }
}

#[test]
fn a_raw_disk_keeps_its_exact_length_and_last_sector_wherever_it_is_copied() {
    let split = Split::new();
    let assert_whole = |volume: &Volume, seed| {
        volume.up();
        assert!(fs::read(&volume.target).unwrap() == noise(seed, ODD), "{}", volume.id);
        assert_eq!(split.image(volume).metadata().unwrap().len(), ODD);
    };
    let source = split.sandbox.path("disk.raw");
    fs::write(&source, noise(1, ODD)).unwrap();
    // The first node has reflinks, and the second has none.
    for (index, node) in crate::rig::split::NODES.into_iter().enumerate() {
        let words =
            ["import", source.to_str().unwrap(), "--claim=disk", "--block", "-pmobility=follow"];
        let volume = split.claim("").used_on(node).of_manifests(&split.nodes[index].json(&words));
        assert_whole(&volume, 1);
        let first = volume.snapshot(&format!("first on {node}")).unwrap();
        for target in crate::rig::split::NODES {
            assert_whole(
                &split
                    .claim(&format!("{first} to {target}"))
                    .kind("raw")
                    .size(ODD)
                    .on(target)
                    .from(&first)
                    .create(),
                1,
            );
        }

        let elsewhere = split.on(1 - index, &volume);
        split.command(&["move", &volume.id, "--to", &elsewhere.node_id]).unwrap();
        crate::rig::write_synced(&volume.target, &noise(2, ODD)).unwrap();
        let second = volume.snapshot(&format!("second on {node}")).unwrap();
        assert_eq!(
            split.controller.csi.ranges(Some(&first), &second, 0, 0).unwrap().last().unwrap().end,
            ODD
        );
        volume.down();
        assert_whole(&elsewhere, 2);
        elsewhere.down();
        let exported = split.sandbox.path(&format!("{node}.raw"));
        split.command(&["export", &volume.id, exported.to_str().unwrap()]).unwrap();
        assert!(fs::read(exported).unwrap() == noise(2, ODD));
    }
}

#[test]
fn a_larger_claim_never_holds_less_and_a_small_one_has_inodes_to_spare() {
    let rig = Rig::new();
    let by_default = [16, 100, 127, 128, 129, 140, 255, 257, 299, 300, 351, 353, 1024];
    for (kind, sizes) in [("", &by_default[..]), ("ext4", &[500, 511, 512, 1000, 1024, 2040, 2048])]
    {
        let mut before = (0, 0);
        for size in sizes {
            let volume = rig.claim("one").kind(kind).thin().size(size * MIB).up();
            let now =
                (free_space(&volume.target), volume.stats().unwrap()[1].available.cast_unsigned());
            // The ext4 journal grows a MiB at a time, which is a little more than one more MiB of
            // volume gives.
            assert!(
                now.0 + MIB / 4 >= before.0 && now.1 + 512 >= before.1,
                "{kind} {size}: {now:?} after {before:?}"
            );
            assert!(
                *size > 512 || now.1 + 16 >= size * 250,
                "{size} MiB has only {} inodes",
                now.1
            );
            before = now;
            volume.remove();
        }
    }
}

#[test]
fn a_tiny_ext4_that_has_grown_has_as_many_inodes_as_a_new_one_and_doctor_names_its_journal() {
    let rig = Rig::new();
    let volume = rig.claim("tiny").of_claim("shop", "tiny").thin().size(16 * MIB).up();
    volume.down();
    volume.expand(16 * GIB).unwrap();
    volume.up();
    assert!(volume.stats().unwrap()[1].total.cast_unsigned() >= 16 * GIB / 16384);
    assert!(rig.server.command(&["doctor"]).unwrap().contains("shop/tiny has outgrown its layout"));
}

#[test]
fn an_xfs_that_has_grown_a_thousandfold_is_named_by_doctor_and_repaired_with_few_threads() {
    let mut rig = Rig::on_disk("xfs", 4 * GIB, &["--overcommit=1000"]);
    let [volume, _modest] = ["grown", "modest"]
        .map(|name| rig.claim(name).of_claim("shop", name).thin().size(GIB).up());
    volume.expand(1024 * GIB).and_then(|size| volume.expand_on_node(size)).unwrap();
    // It also finds that a pool so overcommitted has no room for a thick volume's snapshot.
    let findings = rig.server.command(&["doctor"]).unwrap_err();
    assert!(
        findings.contains("shop/grown has outgrown") && findings.contains("4096 allocation groups"),
        "{findings}"
    );
    assert!(!findings.contains("shop/modest"));

    volume.down();
    let counts = rig.sandbox.path("threads");
    let count = format!(
        r#"$REAL "$@" & while kill -0 $!; do ls /proc/$!/task | wc -l >>{counts:?}; sleep 0.01; done 2>&-; wait $!"#
    );
    rig.server.wrap_program("xfs_repair", &count);
    assert!(rig.server.command(&["repair", "grown"]).unwrap().contains("Nothing was wrong"));
    assert!(
        fs::read_to_string(counts)
            .unwrap()
            .lines()
            .all(|threads| threads.parse::<u32>().unwrap() < 100)
    );
}

#[test]
fn a_btrfs_that_cannot_grow_during_a_balance_says_so() {
    let rig = Rig::on_disk("ext4", 2 * GIB, &[]);
    let volume = rig.claim("one").kind("btrfs").up();
    volume.write(1).unwrap();
    volume.expand(GIB).unwrap();
    let id = sh!("blkid", "--probe", "-sUUID", "-ovalue", rig.image(&volume));
    // While the pool is frozen, the balance cannot end.
    sh!("fsfreeze", "--freeze", rig.pool);
    let mut balance =
        crate::cmd!("btrfs", "-q", "balance", "start", "--full-balance", volume.target)
            .spawn()
            .unwrap();
    let operation =
        || fs::read_to_string(format!("/sys/fs/btrfs/{id}/exclusive_operation")).unwrap();
    let attempt = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        eventually("the balance", || operation().starts_with("balance").then_some(()));
        volume.expand_on_node(GIB)
    }));
    sh!("fsfreeze", "--unfreeze", rig.pool);
    balance.wait().unwrap();
    refused(attempt.unwrap(), Code::FailedPrecondition, "a balance");
    volume.expand_on_node(GIB).unwrap();
    assert_eq!(volume.visible_size(), GIB);
}

#[track_caller]
fn assert_takes_small_direct_writes(volume: &Volume) {
    assert_eq!(attribute(&volume.up(), "queue/logical_block_size"), "512");
    volume.assert_holds(1);
    let path = volume.target.join("small");
    File::create(&path).unwrap().write_all_at(&[0; 4096], 0).unwrap();
    write_noise(&open_direct(&path).unwrap(), 1, 512, 512).unwrap();
}

#[test]
fn a_restore_a_clone_or_an_attributes_class_lowers_the_sector_size() {
    let rig = Rig::new();
    for kind in ["xfs", "ext4", "btrfs"] {
        let volume = rig.claim(kind).kind(kind).thin().up();
        volume.write(1).unwrap();
        for source in [volume.snapshot(kind).unwrap(), volume.id.clone()] {
            let copy = rig
                .claim(&source)
                .kind(kind)
                .thin()
                .with("sectorSize", "512")
                .from(&source)
                .create();
            assert_takes_small_direct_writes(&copy);
            let raised = rig.claim("raised").kind(kind).with("sectorSize", "4096").from(&copy.id);
            refused(raised.try_create(), Code::InvalidArgument, "lowered but not raised");
        }
        volume.modify(&[("SectorSize", " 512")]).unwrap();
        // Kubelet repeats these on a live mount, and then mounts the volume afresh with no detach
        // in between.
        volume.up();
        volume.unpublish().and_then(|()| volume.unstage()).unwrap();
        assert_takes_small_direct_writes(&volume);
        refused(
            volume.modify(&[("sectorSize", "4096")]),
            Code::InvalidArgument,
            "lowered but not raised",
        );
    }
    let raw = rig.claim("raw").kind("raw").with("sectorSize", "4096").size(MIB).up();
    refused(raw.modify(&[("sectorSize", "512")]), Code::InvalidArgument, "may count in sectors");
}

#[test]
fn an_imported_directory_takes_small_direct_writes() {
    let rig = Rig::new();
    let tree = rig.sandbox.path("tree");
    fs::create_dir(&tree).unwrap();
    fs::write(tree.join("data"), noise(1, MIB)).unwrap();
    let manifests =
        rig.server.json(&["import", tree.to_str().unwrap(), "--claim=data", "-pprovisioning=thin"]);
    assert_takes_small_direct_writes(&rig.claim("").of_manifests(&manifests));
}

#[test]
fn an_xfs_of_small_sectors_mounts_on_an_xfs_pool_of_large_ones() {
    let sandbox = Sandbox::new();
    let rig = Rig::serving(sandbox.disk_of_large_sectors("pool", "xfs"), sandbox, &[]);
    let volume = rig.claim("one").kind("xfs").with("sectorSize", "512").up();
    volume.write(1).unwrap();
    assert_takes_small_direct_writes(&volume);
}
