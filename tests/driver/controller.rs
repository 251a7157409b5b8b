//! Create, delete, get, list, validate and capacity.

use std::collections::BTreeSet;

use bowline_csi::csi::proto::*;

use crate::call;
use crate::rig::client::{map, topology};
use crate::rig::volume::{Mode, capability};
use crate::rig::{Code, GIB, KINDS, MIB, NODE, Rig, Volume, refused};

#[test]
fn every_kind_keeps_its_data_through_its_whole_life_and_every_call_can_be_repeated() {
    let rig = Rig::new();
    for (seed, kind) in (0..).zip(KINDS) {
        let claim = rig.claim(kind).kind(kind);
        let volume = claim.create();
        assert_eq!(claim.create().id, volume.id);
        assert_eq!(volume.up(), volume.up());
        assert_eq!((rig.sandbox.volume_devices().len(), rig.sandbox.volume_mounts().len()), (1, 2));
        volume.write(seed).unwrap();
        volume.down();
        volume.down();
        assert!(!volume.target.exists());
        volume.up();
        volume.assert_holds(seed);
        volume.remove();
        volume.remove();
        refused(volume.get(), Code::NotFound, &volume.id);
        rig.assert_nothing_left();
    }
}

#[test]
fn sizes_round_up_within_the_limit() {
    let rig = Rig::new();
    let cases = [
        ("raw", 1, 0, MIB),
        ("raw", 10_000_000, 0, 10_000_384),
        ("ext4", 20_000_000, 0, 20 * MIB),
        ("", 300 * MIB, 0, 352 * MIB),
        ("xfs", 300 * MIB, 320 * MIB, 300 * MIB),
        ("", 0, 0, GIB),
        ("", 0, 100 * MIB + 5, 100 * MIB),
        ("", 1, 0, 16 * MIB),
        ("xfs", MIB, 0, 300 * MIB),
        ("btrfs", MIB, 0, 256 * MIB),
    ];
    for (index, (kind, required, limit, size)) in cases.into_iter().enumerate() {
        let volume = rig.claim(&index.to_string()).kind(kind).range(required, limit).up();
        assert_eq!((volume.size, rig.image(&volume).metadata().unwrap().len()), (size, size));
        volume.remove();
    }
    refused(
        rig.claim("a").kind("xfs").range(MIB, 100 * MIB).try_create(),
        Code::OutOfRange,
        "minimum for xfs",
    );
    refused(
        rig.claim("a").kind("raw").range(1, 8192).try_create(),
        Code::OutOfRange,
        "no volume is smaller",
    );
    refused(rig.claim("a").range(2 * GIB, GIB).try_create(), Code::InvalidArgument, "limit_bytes");
    refused(rig.claim("a").size(u64::MAX).try_create(), Code::InvalidArgument, "negative");
    refused(
        rig.claim("a").thin().size(u64::MAX / 2).try_create(),
        Code::OutOfRange,
        "largest file",
    );
    rig.assert_nothing_left();
}

#[test]
fn a_name_is_reused_only_by_a_compatible_request() {
    let rig = Rig::new();
    let claim = rig.claim("one").kind("xfs").size(400 * MIB);
    let volume = claim.create();
    assert_eq!(claim.clone().kind("").size(350 * MIB).create().id, volume.id);
    refused(claim.clone().size(GIB).try_create(), Code::AlreadyExists, "size");
    refused(claim.clone().kind("ext4").try_create(), Code::AlreadyExists, "xfs");
    refused(claim.clone().kind("raw").try_create(), Code::AlreadyExists, "xfs");
    refused(claim.clone().thin().try_create(), Code::AlreadyExists, "thick");
    refused(claim.with("sectorSize", "512").try_create(), Code::AlreadyExists, "4096");
    assert_eq!(rig.list().unwrap().len(), 1);
}

#[test]
fn parameters_forgive_case_and_space_and_name_the_nearest_key() {
    let rig = Rig::new();
    let sloppy =
        rig.claim("one").kind(" EXT4 ").with(" Provisioning", "THIN ").with("POOL", " Default");
    let injected = sloppy
        .with("csi.storage.k8s.io/pvc/name", "data")
        .with("storage.kubernetes.io/csiProvisionerIdentity", "1");
    assert_eq!(injected.create().id, rig.claim("one").kind("ext4").thin().create().id);

    let bad = |key, value, words| {
        refused(rig.claim("two").with(key, value).try_create(), Code::InvalidArgument, words)
    };
    bad("provisoning", "thin", r#"did you mean "provisioning""#);
    bad("provisioning", "thinn", r#"did you mean "thin""#);
    bad("pool", "defualt", r#"did you mean "default""#);
    bad("sectorSize", "1024", "4096");
    bad("fsType", "xfs", "csi.storage.k8s.io/fstype");
    bad("mkfsOptions", "-l logdev=/dev/sda", "logdev");
    bad("encrypted", "yes", "encrypted");
    refused(
        rig.claim("two").thin().with("PROVISIONING", "thick").try_create(),
        Code::InvalidArgument,
        "twice",
    );
    refused(
        rig.claim("two").kind("ext3").try_create(),
        Code::InvalidArgument,
        r#"did you mean "ext4""#,
    );
    refused(
        rig.claim("two").mode(Mode::MultiNodeMultiWriter).try_create(),
        Code::InvalidArgument,
        "ReadWriteOnce",
    );
    assert_eq!(rig.list().unwrap().len(), 1);
}

#[test]
fn names_and_ids_never_become_paths() {
    let rig = Rig::new();
    let volume = rig.claim("../../outside 卷\n$(true)").size(MIB).create();
    assert!(rig.image(&volume).exists());
    let bystander = rig.pool.join("bystander.img");
    std::fs::write(&bystander, "kept").unwrap();
    for id in ["../bystander".into(), volume.id.to_uppercase(), format!("{}/.", volume.id)] {
        let fake = Volume { id, ..volume.clone() };
        fake.delete().unwrap();
        fake.detach().unwrap();
        refused(fake.attach(), Code::NotFound, "does not exist");
        refused(fake.stage(), Code::NotFound, "does not exist");
    }
    assert!(bystander.exists() && rig.image(&volume).exists());
    assert!(!rig.server.log().contains("\n$(true)"), "a name broke out of its log line");
}

#[test]
fn lists_page_through_deletions_and_restarts_and_report_holders() {
    let mut rig = Rig::new();
    let volumes: Vec<_> =
        (0..7).map(|index| rig.claim(&index.to_string()).kind("raw").size(MIB).create()).collect();
    volumes[3].attach().unwrap();
    rig.reboot();
    assert_eq!(rig.list().unwrap()[&volumes[3].id], [NODE]);
    assert_eq!(rig.list().unwrap()[&volumes[2].id], [""; 0]);
    volumes[3].detach().unwrap();

    let mut seen = BTreeSet::new();
    let mut token = String::new();
    let mut lengths = Vec::new();
    loop {
        let page = rig.list_page(3, &token).unwrap();
        lengths.push(page.entries.len());
        for entry in page.entries {
            let id = entry.volume.unwrap().volume_id;
            volumes.iter().find(|volume| volume.id == id).unwrap().delete().unwrap();
            assert!(seen.insert(id));
        }
        token = page.next_token;
        if token.is_empty() {
            break;
        }
    }
    assert_eq!(lengths, [3, 3, 1]);
    refused(rig.list_page(0, "7"), Code::Aborted, "starting_token");
    refused(rig.list_page(-1, ""), Code::InvalidArgument, "max_entries");
}

#[test]
fn validation_confirms_only_what_the_volume_can_do() {
    let rig = Rig::new();
    let volume = rig.claim("one").kind("xfs").up();
    let validate = |kind, mode, parameters: &[(&str, &str)]| {
        let request = ValidateVolumeCapabilitiesRequest {
            volume_id: volume.id.clone(),
            volume_capabilities: vec![capability(kind, mode, &[])],
            parameters: map(parameters),
            ..Default::default()
        };
        let answer = call!(rig, controller.validate_volume_capabilities(request)).unwrap();
        assert_eq!(answer.confirmed.is_some(), answer.message.is_empty());
        answer.message
    };
    assert_eq!(validate("xfs", Mode::SingleNodeSingleWriter, &[("provisioning", "thick")]), "");
    assert!(validate("ext4", Mode::SingleNodeWriter, &[]).contains("holds xfs"));
    assert!(validate("xfs", Mode::MultiNodeMultiWriter, &[]).contains("MULTI_NODE_MULTI_WRITER"));
    assert!(validate("xfs", Mode::SingleNodeWriter, &[("provisioning", "thin")]).contains("thick"));
}

#[test]
fn topology_names_this_node_and_no_other() {
    let rig = Rig::new();
    let info = call!(rig, node.node_get_info(NodeGetInfoRequest::default())).unwrap();
    assert_eq!((info.node_id.as_str(), info.accessible_topology), (NODE, Some(topology(NODE))));
    assert_eq!(rig.claim("here").size(MIB).on(NODE).create().node_id, NODE);
    refused(rig.claim("there").on("node-b").try_create(), Code::ResourceExhausted, "topology");
    let room_at = |node| {
        let request =
            GetCapacityRequest { accessible_topology: Some(topology(node)), ..Default::default() };
        call!(rig, controller.get_capacity(request)).unwrap().available_capacity
    };
    assert!(room_at(NODE) > 0);
    assert_eq!(room_at("node-b"), 0);
}
