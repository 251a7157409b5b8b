//! `bowline import` and `bowline export`.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::rig::server::program;
use crate::rig::split::Split;
use crate::rig::{GIB, KINDS, MIB, Rig, Server, Volume, assert_clean, eventually, noise};
use crate::{cmd, sh};

/// All that a copy has to keep.
fn describe(tree: &Path) -> String {
    let script = r#"cd "$0"; find . -printf '%p %y %m %U:%G %T@ %l\n' -type f -printf '%p %n %s\n' -exec cksum {} + | sort
        find . | sort | xargs -d '\n' getfattr -hdm- -ehex"#;
    sh!("sh", "-ec", script, tree)
}

fn make_tree(rig: &Rig) -> PathBuf {
    let tree = rig.sandbox.path("-old volume; $(x)");
    fs::create_dir_all(tree.join("deep/er")).unwrap();
    fs::write(tree.join("deep/er/données"), noise(1, 3 * MIB)).unwrap();
    let script = r#"cd "$0"; ln deep/er/* hard; ln -s /etc/passwd soft; mkfifo pipe; truncate -s 64M sparse; touch .hidden
        chown -h 999:998 . hard soft; chmod 2750 .; chmod 4711 hard; setfattr -n user.note -v kept hard deep .
        setfattr -n security.capability -v 0x0100000200040000000000000000000000000000 .hidden"#;
    sh!("sh", "-ec", script, tree);
    tree
}

fn import(rig: &Rig, source: &Path, flags: &[&str]) -> Result<Volume, String> {
    let printed = rig
        .server
        .command(&[&["import", source.to_str().unwrap(), "--claim=Shop/data"], flags].concat())?;
    let list: serde_json::Value = serde_json::from_str(&printed).unwrap();
    assert_eq!(list["items"][1]["spec"]["volumeName"], list["items"][0]["metadata"]["name"]);
    assert_eq!(
        list["items"][1]["metadata"],
        serde_json::json!({"namespace": "shop", "name": "data"})
    );
    Ok(rig.claim("").of_manifests(&list))
}

#[test]
fn a_directory_comes_in_with_all_that_it_has_and_stays_as_it_was() {
    let rig = Rig::on_disk("xfs", 2 * GIB, &[]);
    let tree = make_tree(&rig);
    let before = describe(&tree);
    assert!(before.contains("user.note") && before.contains("security.capability"));
    for (kind, size) in
        [("XFS", None), ("ext4", Some("--size=32 mi")), ("btrfs", Some("--size=300M"))]
    {
        let volume =
            import(&rig, &tree, &[&["--filesystem", kind], size.as_slice()].concat()).unwrap();
        assert!(rig.allocated(&volume) >= volume.size && (size.is_some() || volume.size == GIB));
        assert_clean(&volume.kind, &rig.image(&volume));
        volume.up();
        assert_eq!([describe(&volume.target), describe(&tree)], [&*before; 2], "{kind}");
        volume.remove();
    }
    rig.assert_nothing_left();
}

#[test]
fn an_image_from_elsewhere_comes_in_and_grows() {
    let rig = Rig::new();
    let image = rig.sandbox.path("disk.img");
    // With the usual options and 512-byte sectors, and a length that is no whole block.
    for (mkfs, length) in [
        ("mkfs.ext4 -qF", 20 * MIB + 512),
        ("mkfs.xfs -qf", 300 * MIB),
        ("mkfs.btrfs -qf", 256 * MIB),
    ] {
        fs::File::create(&image).unwrap().set_len(length).unwrap();
        let fill = r#"$2 "$0"; mount --mkdir -oloop "$0" "$1"; echo old >"$1/name"; umount "$1""#;
        sh!("sh", "-ec", fill, image, rig.sandbox.path("old"), mkfs);
        let changed = || {
            image
                .metadata()
                .map(|found| (found.ctime(), found.ctime_nsec(), found.atime_nsec()))
                .unwrap()
        };
        let before = changed();
        let volume = import(&rig, &image, &["--size=400Mi", "-p", "provisioning=thin"]).unwrap();
        volume.up();
        assert_eq!(fs::read_to_string(volume.target.join("name")).unwrap(), "old\n");
        assert!(volume.visible_size() > 320 * MIB, "{mkfs}");
        assert!(changed() == before && rig.allocated(&volume) < 100 * MIB);
        volume.remove();
    }
}

#[test]
fn a_plain_ext4_is_grown_a_long_way_as_it_is_imported_or_restored() {
    let rig = Rig::new();
    let image = rig.sandbox.path("disk.img");
    let tree = make_tree(&rig);
    sh!("mkfs.ext4", "-q", "-b4096", "-d", tree, image, "16M");
    let small = import(&rig, &image, &["-pprovisioning=thin"]).unwrap();
    let restored = rig.claim("restored").thin().size(100 * GIB).from(&small.id).create();
    for volume in
        [import(&rig, &image, &["--size=100Gi", "-pprovisioning=thin"]).unwrap(), restored]
    {
        assert_clean("ext4", &rig.image(&volume));
        volume.up();
        assert!(volume.visible_size() > 95 * GIB);
        assert!(fs::read(volume.target.join("hard")).unwrap() == noise(1, 3 * MIB));
    }
}

#[test]
fn a_container_of_a_disk_is_refused_with_the_way_to_convert_it() {
    let rig = Rig::new();
    let disk = rig.sandbox.path("disk.raw");
    fs::write(&disk, noise(1, MIB)).unwrap();
    let convert = |format: &str| {
        (format!(r#"qemu-img convert -f raw -O {format} "$0" "$1""#), "qemu-img convert".to_owned())
    };
    let pack =
        |command: &str, remedy: &str| (format!(r#"{command} "$0" >"$1""#), remedy.to_owned());
    let formats =
        ["qcow2", "qed", "vmdk", "vdi", "vhdx", "vpc", "vpc -o subformat=fixed", "parallels"];
    let packed = [pack("gzip -c", "gunzip"), pack("xz -c", "unxz"), pack("tar -cP", "tar -xf")];
    let container = rig.sandbox.path("disk.img");
    for (script, remedy) in formats.map(convert).into_iter().chain(packed) {
        sh!("sh", "-ec", script, disk, container);
        for flags in [&["--block"][..], &["--block", "--size=20Gi"], &[]] {
            let Err(refusal) = import(&rig, &container, flags) else {
                panic!("{script} was taken")
            };
            assert!(
                refusal.contains("not a raw disk") && refusal.contains(&remedy),
                "{script}: {refusal}"
            );
        }
        let piped = format!(
            r#"cat {container:?} | bowline import - --claim=data --block --size=$(stat -c%s {container:?})"#
        );
        let refusal = String::from_utf8(pipe([&rig.server; 2], &piped).stderr).unwrap();
        assert!(refusal.contains("not a raw disk"), "{script}: {refusal}");
        rig.assert_nothing_left();
    }
    let volume = import(&rig, &container, &["--block", "--verbatim"]).unwrap();
    assert!(fs::read(rig.image(&volume)).unwrap() == fs::read(container).unwrap());
}

/// Runs a shell script in which `bowline` asks the first server and `bowline_on_node` the second.
fn pipe(servers: [&Server; 2], script: &str) -> std::process::Output {
    let functions = r#"p=$0 a=$1 b=$2; bowline() { "$p" "$@" --endpoint "$a"; }; bowline_on_node() { "$p" "$@" --endpoint "$b"; }"#;
    cmd!(
        "bash",
        "-o",
        "pipefail",
        "-c",
        format!("{functions}; {script}"),
        program(),
        servers[0].socket,
        servers[1].socket
    )
    .output()
    .unwrap()
}

#[test]
fn what_is_exported_is_imported_again_as_a_file_or_a_stream() {
    let split = Split::new();
    let servers = [&split.controller, &split.nodes[1]];
    let file = split.sandbox.path("out.img");
    for (kind, streams) in KINDS.into_iter().zip([true, false, false, true]) {
        let volume = split.claim("pvc-1").kind(kind).on("node-a").up();
        volume.write(1).unwrap();
        let snapshot = volume.snapshot("monday").unwrap();
        volume.write(2).unwrap();
        assert!(
            split.command(&["export", "pvc-1", "-"]).unwrap_err().contains("is attached to node")
        );
        let block = if kind == "raw" { "--block" } else { "" };
        let script = match streams {
            true => format!(
                "bowline export monday - | bowline_on_node import - --claim=copy --size=300Mi {block}"
            ),
            false => format!(
                "bowline export {snapshot} {file:?} && bowline_on_node import {file:?} --claim=copy"
            ),
        };
        let output = pipe(servers, &script);
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let copy = split
            .claim("")
            .used_on("node-b")
            .of_manifests(&serde_json::from_slice(&output.stdout).unwrap());
        copy.up();
        copy.assert_holds(1);
        copy.remove();

        volume.down();
        let export = || split.command(&["export", "PVC-1", file.to_str().unwrap()]);
        if !streams {
            assert!(export().unwrap_err().contains("exists"));
            fs::remove_file(&file).unwrap();
        }
        export().unwrap();
        sh!("cmp", file, split.image(&volume));
        assert!(file.metadata().unwrap().blocks() * 512 < 100 * MIB);
        fs::remove_file(&file).unwrap();
        volume.delete().and_then(|()| split.controller.csi.delete_snapshot(&snapshot)).unwrap();
    }
    assert!(
        split.command(&["import", "/", "--claim=x"]).unwrap_err().contains("node plugin's pod")
    );
    split.assert_nothing_left();
}

#[test]
fn a_bad_source_is_refused_and_leaves_nothing() {
    let mut rig = Rig::on_disk("xfs", 2 * GIB, &[]);
    let tree = make_tree(&rig);
    let blob = rig.sandbox.path("blob");
    fs::write(&blob, noise(2, 20 * MIB)).unwrap();
    fs::copy(&blob, tree.join("blob")).unwrap();
    for (source, flag, words) in [
        (&*blob, "--size=20Mi", "add --block"),
        (&blob, "--size=1Mi", "more than --size"),
        (&tree, "--size=16Mi", "more than --size"),
        (&tree, "--size=24Mi", "No space left"),
        (&tree, "--size=1Ti", "has room for"),
        (&tree, "--block", "cannot be a raw block"),
        (&tree, "-ppool=defualt", r#"did you mean "default""#),
        (Path::new("/nowhere"), "--block", "No such file"),
    ] {
        let refusal = import(&rig, source, &[flag]).err().unwrap();
        assert!(refusal.contains(words), "{refusal}");
    }
    for (size, words) in
        [("", "exact length"), ("--size=21Mi", "shorter than"), ("--size=19Mi", "longer than")]
    {
        let output = pipe(
            [&rig.server; 2],
            &format!("cat {blob:?} | bowline import - --block --claim=x {size}"),
        );
        assert!(String::from_utf8(output.stderr).unwrap().contains(words), "{words}");
    }
    rig.server
        .wrap_program("cp", &format!(r#"$REAL "$@" && echo more >>'{}/hard'"#, tree.display()));
    assert!(import(&rig, &tree, &[]).err().unwrap().contains("it changed while"));
    rig.assert_nothing_left();
}

#[test]
fn an_import_that_is_killed_at_any_step_is_whole_or_not_there() {
    let mut rig = Rig::new();
    let tree = make_tree(&rig);
    for step in 0.. {
        fs::write(&rig.server.failpoint, step.to_string()).unwrap();
        let outcome = import(&rig, &tree, &["--size=16Mi"]);
        fs::remove_file(&rig.server.failpoint).unwrap();
        rig.server.restart();
        for id in rig.list().unwrap().into_keys() {
            let volume = rig.claim("").volume(id, 16 * MIB, "node-a");
            volume.up();
            assert_eq!(describe(&volume.target), describe(&tree));
            volume.remove();
        }
        eventually("the device to go", || rig.sandbox.volume_devices().is_empty().then_some(()));
        rig.assert_nothing_left();
        if outcome.is_ok() {
            return assert!(step > 5);
        }
    }
}

#[test]
fn on_a_terminal_both_draw_bars() {
    let rig = Rig::new();
    let [blob, copy] = ["blob", "copy"].map(|name| rig.sandbox.path(name));
    fs::write(&blob, noise(1, 8 * MIB)).unwrap();
    for words in
        [format!("import {blob:?} --block --claim=data"), format!("export default/data {copy:?}")]
    {
        let screen = rig.server.on_terminal(&words);
        assert!(screen.contains("/8.00 MiB"), "{screen}");
    }
    sh!("cmp", blob, copy);
}

#[test]
fn an_imported_image_gets_small_sectors_and_a_damaged_one_can_still_be_copied() {
    let rig = Rig::new();
    let image = rig.sandbox.path("disk.img");
    sh!("mkfs.ext4", "-q", "-b4096", image, "16M");
    let volume = import(&rig, &image, &[]).unwrap();
    assert_eq!(super::attach::attribute(&volume.up(), "queue/logical_block_size"), "512");
    volume.down();
    sh!("debugfs", "-w", "-R", "clri <2>", rig.image(&volume));
    assert_eq!(rig.claim("copy").size(GIB).from(&volume.id).create().size, GIB);
}

#[test]
fn a_copy_of_an_ext4_that_journals_its_data_by_default_cannot_get_a_write_limit() {
    let rig = Rig::new();
    let image = rig.sandbox.path("disk.img");
    sh!("mkfs.ext4", "-q", "-b4096", image, "32M");
    sh!("tune2fs", "-o", "journal_data", image);
    let volume = import(&rig, &image, &[]).unwrap();
    let limited = rig.claim("copy").size(32 * MIB).with("writeIops", "100").from(&volume.id);
    crate::rig::refused(limited.try_create(), crate::rig::Code::InvalidArgument, "data=journal");
}
