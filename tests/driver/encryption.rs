//! Encrypted volumes. Only the guest's kernel has device-mapper.

use std::fs;
use std::path::Path;

use crate::rig::guest::Cgroup;
use crate::rig::server::bowline;
use crate::rig::share::Share;
use crate::rig::split::Split;
use crate::rig::volume::{Mode, PASSPHRASE};
use crate::rig::{Code, GIB, KINDS, MIB, Rig, Server, Volume, refused, write_synced};
use crate::{cmd, sh};

const MARKER: &str = "a marker in the clear.";

/// Under emulation the real cost of a key is seconds. The test of memory pays it.
fn make_keys_cheap(server: &mut Server) {
    server.wrap_program(
        "cryptsetup",
        r#"case $1 in luksFormat|luksAddKey) exec $REAL "$@" --pbkdf-memory=32;; esac; exec $REAL "$@""#,
    );
}

fn rig() -> Rig {
    let mut rig = Rig::on_disk("xfs", 3 * GIB, &["--log-level=debug"]);
    make_keys_cheap(&mut rig.server);
    rig
}

fn mappings(volume: &Volume) -> usize {
    crate::rig::names_in(Path::new("/dev/mapper"))
        .iter()
        .filter(|name| name.contains(&volume.id))
        .count()
}

fn mark(volume: &Volume) {
    write_synced(&volume.data_path(), MARKER.repeat(1000).as_bytes()).unwrap();
}

#[track_caller]
fn assert_marked(volume: &Volume) {
    assert!(
        sh!("head", "-c", MARKER.len().to_string(), volume.data_path()) == MARKER,
        "{}",
        volume.kind
    );
}

/// Whether any data in a file has this text.
fn has(path: &Path, text: &str) -> bool {
    use std::os::unix::fs::FileExt;
    let file = fs::File::open(path).unwrap();
    bowline_csi::block::extents::data_ranges(&file, 0..file.metadata().unwrap().len())
        .map(Result::unwrap)
        .any(|range| {
            let mut bytes = vec![0; (range.end - range.start).try_into().unwrap()];
            file.read_exact_at(&mut bytes, range.start).unwrap();
            memchr::memmem::find(&bytes, text.as_bytes()).is_some()
        })
}

#[test]
#[ignore = "`guest` runs it"]
fn every_kind_stays_encrypted_through_growth_copies_and_a_reboot() {
    let mut rig = rig();
    for kind in KINDS {
        let (size, larger) = if matches!(kind, "ext4" | "raw") {
            (16 * MIB, 48 * MIB)
        } else {
            (300 * MIB, 400 * MIB)
        };
        let claim = |name| rig.claim(name).kind(kind).size(size).encrypted();
        let volume = claim("one").up();
        mark(&volume);
        assert!(volume.size == size && (kind != "raw" || volume.visible_size() == size));
        let snapshot = volume.snapshot("monday").unwrap();
        refused(
            claim("plain").with("encrypted", "false").from(&snapshot).try_create(),
            Code::InvalidArgument,
            "it is encrypted",
        );
        let mode = if matches!(kind, "xfs" | "raw") {
            Mode::MultiNodeReaderOnly
        } else {
            Mode::SingleNodeWriter
        };
        let copy = claim("copy").from(&snapshot).mode(mode).up();
        assert_marked(&copy);
        for id in [&volume.id, &snapshot] {
            assert!(!has(&crate::rig::file_in(&rig.pool, id, "img"), MARKER));
        }
        copy.remove();
        rig.delete_snapshot(&snapshot).unwrap();

        rig.server.restart();
        let reader = volume.for_pod("reader");
        reader.publish_as(true).unwrap();
        assert_eq!(
            volume.expand(larger).and_then(|size| volume.expand_on_node(size)).unwrap(),
            larger
        );
        assert!(
            reader.visible_size() > size
                && reader.write(1).is_err()
                && volume.stats().unwrap()[0].total.cast_unsigned() <= larger
        );
        rig.reboot();
        reader.unpublish().unwrap();
        volume.stage().and_then(|()| volume.publish()).unwrap();
        assert_marked(&volume);
        volume.unpublish().and_then(|()| volume.unstage()).unwrap();
        assert_eq!(mappings(&volume), 0);
        volume.detach().and_then(|()| volume.delete()).unwrap();
    }
    rig.assert_nothing_left();
}

#[test]
#[ignore = "`guest` runs it"]
fn only_the_passphrase_opens_it_and_it_can_be_changed_and_is_never_seen() {
    let mut rig = Rig::with(&["--log-level=debug"]);
    let seen = rig.sandbox.path("processes");
    let spy = r#"cat /proc/$$/cmdline /proc/$$/environ /proc/$PPID/cmdline"#;
    rig.server.wrap_program(
        "cryptsetup",
        &format!(r#"{spy} >>{seen:?}; case $1 in luks[FA]*) set -- "$@" --pbkdf-memory=32;; esac; exec $REAL "$@""#),
    );
    let volume = rig.claim("one").size(16 * MIB).encrypted().create();
    volume.attach().unwrap();
    refused(volume.with_secrets(&[]).stage(), Code::InvalidArgument, "no passphrase");
    volume.up();
    mark(&volume);
    volume.unpublish().and_then(|()| volume.unstage()).unwrap();
    assert!(!has(&rig.image(&volume), MARKER) && has(&seen, "luksFormat"));

    let before = fs::read(rig.image(&volume)).unwrap();
    for wrong in [
        &[("passphrase", "wrong")][..],
        &[("passphrase", "wrong"), ("previousPassphrase", "as wrong")],
    ] {
        refused(volume.with_secrets(wrong).stage(), Code::InvalidArgument, "does not open");
    }
    assert!(fs::read(rig.image(&volume)).unwrap() == before && mappings(&volume) == 0);

    let changing =
        volume.with_secrets(&[("passphrase", "the new one\n"), ("PreviousPassphrase", PASSPHRASE)]);
    for volume in [&changing, &changing, &volume.with_secrets(&[("Passphrase", "the new one")])] {
        volume.up();
        assert_marked(volume);
        volume.down();
    }
    volume.attach().unwrap();
    refused(volume.stage(), Code::InvalidArgument, "does not open");

    assert!(rig.server.command(&["repair", "one"]).unwrap_err().contains("no passphrase"));
    let mut repair = bowline();
    fs::write(rig.sandbox.path("input"), "the new one\n").unwrap();
    repair.args(["repair", "one", "--passphrase-stdin", "--endpoint"]).arg(&rig.server.socket);
    assert!(
        crate::rig::run(repair.stdin(fs::File::open(rig.sandbox.path("input")).unwrap()))
            .contains("Nothing was wrong")
    );
    for secret in [PASSPHRASE, "the new one"] {
        assert!(
            ![
                &seen,
                &rig.sandbox.path("server.log"),
                &rig.file(&volume, "json"),
                &rig.image(&volume)
            ]
            .iter()
            .any(|file| has(file, secret))
        );
    }

    assert!(rig.server.json(&["volumes", "-ojson"])[0]["passphraseChangedAt"].is_string());

    // An export is the stream that a transfer sends. It is ordinary LUKS2, and comes in again.
    volume.detach().unwrap();
    let [file, key] = ["out.img", "key"].map(|name| rig.sandbox.path(name));
    rig.server.command(&["export", "one", file.to_str().unwrap()]).unwrap();
    fs::write(&key, "the new one").unwrap();
    assert!(
        !has(&file, MARKER)
            && cmd!("cryptsetup", "open", "--test-passphrase", "-d", key, file)
                .status()
                .unwrap()
                .success()
    );
    let list = rig.server.json(&[
        "import",
        file.to_str().unwrap(),
        "--claim=x",
        "--filesystem=ext4",
        "-pencrypted=true",
    ]);
    assert_eq!(list["items"][0]["spec"]["csi"]["nodeStageSecretRef"]["name"], "bowline-passphrase");
    let imported = rig.claim("").of_manifests(&list).with_secrets(&[("passphrase", "the new one")]);
    imported.up();
    assert_marked(&imported);
    assert_eq!(imported.size, 16 * MIB);
}

#[test]
#[ignore = "`guest` runs it"]
fn it_changes_nodes_by_a_move_and_in_a_shared_pool() {
    for is_shared in [false, true] {
        let mut split = if is_shared { Share::Folder.split() } else { Split::new() };
        split.nodes.iter_mut().for_each(make_keys_cheap);
        let split = split.insistent();
        let here = split
            .claim("one")
            .size(if is_shared { 300 * MIB } else { 16 * MIB })
            .encrypted()
            .follows()
            .on("node-a")
            .up();
        let there = split.on(1, &here);
        mark(&here);
        if is_shared {
            read_on_both_nodes(&split, &here.snapshot("monday").unwrap());
            // It is taken from under its pod.
            here.detach().unwrap();
        } else {
            split.command(&["move", "one", "--to=node-b"]).unwrap();
            here.down();
        }
        there.up();
        assert_marked(&there);
        assert!(!has(&split.image(&there), MARKER) && mappings(&there) == 1);
        there.remove();
    }
}

/// The copy of a mounted xfs has a log to replay, which the first reader has to do alone.
fn read_on_both_nodes(split: &Split, snapshot: &str) {
    let copy =
        split.claim("copy").encrypted().from(snapshot).mode(Mode::MultiNodeReaderOnly).create();
    let readers = [0, 1].map(|node| split.on(node, &copy));
    readers[0].attach().unwrap();
    refused(readers[1].attach(), Code::FailedPrecondition, "attached to node");
    for reader in &readers {
        reader.up();
        assert_marked(reader);
    }
    readers.iter().for_each(Volume::down);
}

#[test]
#[ignore = "`guest` runs it"]
fn many_unlock_at_once_in_little_memory() {
    let rig = Rig::new();
    let cgroup = Cgroup::new();
    fs::write(cgroup.0.join("memory.max"), (96 * MIB).to_string()).unwrap();
    fs::write(cgroup.0.join("cgroup.procs"), rig.server.pid().to_string()).unwrap();
    let volumes =
        ["1", "2", "3", "4"].map(|name| rig.claim(name).kind("raw").size(MIB).encrypted().create());
    std::thread::scope(|scope| volumes.iter().for_each(|volume| drop(scope.spawn(|| volume.up()))));
    assert!(cgroup.read("memory.events").contains("oom_kill 0\n"));
    assert!(cgroup.read("memory.peak").trim().parse::<u64>().unwrap() > 32 * MIB);
}

#[test]
#[ignore = "`guest` runs it"]
fn a_kill_at_any_step_loses_neither_data_nor_passphrase() {
    let mut rig = rig();
    let volume = rig.claim("filesystem").size(16 * MIB).encrypted().create();
    fs::write(&rig.server.failpoint, "mkfs.finished").unwrap();
    volume.attach().and_then(|_| volume.stage()).unwrap_err();
    rig.server.restart();
    volume.up();
    mark(&volume);
    volume.remove();

    let new = [("passphrase", "new"), ("previousPassphrase", PASSPHRASE)];
    for operation in ["format", "change the passphrase", "unstage", "expand"] {
        for step in 0.. {
            let mut volume = rig.claim("one").kind("raw").size(MIB).encrypted().create();
            volume.attach().unwrap();
            if operation != "format" {
                volume.up();
                mark(&volume);
                volume.unpublish().unwrap();
            }
            if operation == "change the passphrase" {
                volume.unstage().unwrap();
                volume.secrets = new.into();
            }
            let call = || match operation {
                "unstage" => volume.unstage(),
                "expand" => volume.expand(2 * MIB).map(drop),
                _ => volume.stage(),
            };
            fs::write(&rig.server.failpoint, step.to_string()).unwrap();
            let was_spared = call().is_ok();
            fs::remove_file(&rig.server.failpoint).unwrap();
            rig.server.restart();
            // Every other time the call is reversed, and then made again by the pod.
            if step % 2 == 0 || operation == "expand" { call() } else { volume.unstage() }.unwrap();
            volume.up();
            if operation != "format" {
                assert_marked(&volume);
            }
            assert_eq!(volume.visible_size(), volume.get().unwrap().0, "{operation}, step {step}");
            volume.remove();
            assert_eq!(mappings(&volume), 0);
            rig.assert_nothing_left();
            if was_spared {
                assert!(step > 0);
                break;
            }
        }
    }
}

#[test]
fn a_node_without_device_mapper_refuses_and_writes_nothing() {
    let rig = Rig::new();
    if Path::new("/dev/mapper").exists() {
        sh!("mount", "-t", "tmpfs", "none", "/dev/mapper");
    }
    let volume = rig.claim("one").size(16 * MIB).with("Encrypted", " TRUE").create();
    assert_eq!([volume.size, rig.allocated(&volume) / MIB * MIB], [16 * MIB, 32 * MIB]);
    volume.attach().unwrap();
    refused(volume.stage(), Code::FailedPrecondition, "cannot decrypt");
    refused(rig.claim("one").size(16 * MIB).try_create(), Code::AlreadyExists, "encryption");
    assert!(bowline_csi::block::extents::is_zero(&fs::read(rig.image(&volume)).unwrap()));
    let folder = rig.sandbox.path("kubelet");
    assert!(
        rig.server
            .command(&["import", folder.to_str().unwrap(), "--claim=x", "-pencrypted=true"])
            .unwrap_err()
            .contains("only a LUKS2")
    );
}
