//! Shared pools, while all goes well.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::time::Duration;

use bowline_csi::block::copy::Buffer;
use bowline_csi::csi::proto::NodeGetInfoRequest;
use nix::sys::signal::Signal;

use crate::rig::client::Outcome;
use crate::rig::server::bowline;
use crate::rig::share::Share;
use crate::rig::split::{NODES, Split};
use crate::rig::volume::Mode;
use crate::rig::{Code, GIB, KINDS, MIB, Rig, Sandbox, Volume, eventually, noise, refused, sanity};
use crate::{call, cmd, sh};

#[test]
fn csi_sanity_passes_on_glusterfs() {
    let split = Share::Gluster.split().insistent();
    for access in ["mount", "block"] {
        let flag = format!("--csi.testvolumeaccesstype={access}");
        // Its largest tests make five volumes at once.
        let parameters = split.sandbox.path("parameters.yaml");
        fs::write(&parameters, "provisioning: thin").unwrap();
        let parameters = format!("--csi.testvolumeparameters={}", parameters.display());
        sanity::pass(&split.sandbox, &split.controller, &split.nodes[0], &[&flag, &parameters]);
    }
    split.assert_nothing_left();
}

#[test]
fn a_volume_moves_between_nodes_without_a_copy() {
    for share in Share::ALL {
        let split = share.split().insistent();
        for kind in KINDS {
            let here = split.claim("one").kind(kind).up();
            let there = split.on(1, &here);
            let inode = split.image(&here).metadata().unwrap().ino();
            here.write(1).unwrap();
            refused(there.attach(), Code::FailedPrecondition, r#"attached to node "node-a""#);
            refused(there.stage(), Code::FailedPrecondition, "not attached");
            refused(there.delete(), Code::FailedPrecondition, "node-a");
            there.detach().unwrap();
            assert_eq!(here.get().unwrap().1, ["node-a"]);
            here.down();
            here.expand(500 * MIB).unwrap();

            there.up();
            there.assert_holds(1);
            assert!(
                there.visible_size() > 400 * MIB
                    && split.image(&there).metadata().unwrap().ino() == inode
            );
            assert_eq!(
                split.controller.csi.list().unwrap(),
                [(here.id, vec!["node-b".into()])].into()
            );
            there.remove();
        }
        split.assert_nothing_left();
    }
}

#[test]
fn the_pool_counts_once_and_its_nodes_are_known_by_a_label() {
    let mut split = Share::Gluster.split().insistent();
    let before = split.controller.csi.room(&[]);
    assert!((GIB..2 * GIB).contains(&before));
    let volume = split.claim("one").on("node-b").create();
    assert!((before - split.controller.csi.room(&[])).abs_diff(volume.size) < 8 * MIB);
    assert_eq!(split.claim("one").on("node-a").create().id, volume.id);
    for node in &split.nodes {
        let info = call!(node.csi, node.node_get_info(NodeGetInfoRequest::default())).unwrap();
        assert_eq!(
            info.accessible_topology.unwrap().segments["bowline.csi/shared-default"],
            "true"
        );
    }
    let pool = format!("--shared-pool=default={}", split.sandbox.path("node-a").display());
    assert!(crate::rig::run(bowline().args(["pvs", &pool])).contains("bowline.csi/shared-default"));

    // Either node can do it all.
    for down in [0, 1] {
        split.nodes[down].kill();
        let other =
            eventually("the other node to make it", || split.claim("other").try_create().ok());
        other.expand(400 * MIB).unwrap();
        assert_eq!(split.controller.csi.list().unwrap().len(), 2);
        other.delete().unwrap();
        split.nodes[down].restart();
    }
}

#[test]
fn an_attached_volume_is_grown_by_any_node_and_copied_only_by_its_holder() {
    let rivals = Share::Gluster.rivals(&[]);
    let held = rivals.claim(1, "one").kind("xfs").up();
    let other = rivals.claim(0, "one").kind("xfs").create();
    held.write(1).unwrap();
    other.expand(500 * MIB).unwrap();
    assert_eq!(held.expand_on_node(500 * MIB).unwrap(), 500 * MIB);
    refused(other.snapshot("snap"), Code::FailedPrecondition, r#""node-b", which alone"#);
    let clone = rivals.claim(0, "clone").size(500 * MIB).from(&held.id);
    refused(clone.try_create(), Code::FailedPrecondition, "which alone");
    rivals
        .claim(0, "restored")
        .size(500 * MIB)
        .from(&held.snapshot("snap").unwrap())
        .up()
        .assert_holds(1);
}

#[test]
fn the_controller_has_the_holder_make_copies() {
    for share in Share::ALL {
        let split = share.split().insistent();
        let volumes = [0, 1]
            .map(|index| split.on(index, &split.claim(&index.to_string()).size(16 * MIB).create()));
        for (seed, volume) in (0..).zip(&volumes) {
            volume.up();
            // Only a freeze gets this into the image.
            fs::write(volume.data_path(), noise(seed, MIB)).unwrap();
        }
        let group = split.controller.csi.snapshot_group("group", &volumes.each_ref(), &[]).unwrap();
        for (seed, volume) in (0..).zip(&volumes) {
            let snapshot = volume.snapshot("snap").unwrap();
            for source in [&snapshot, &volume.id, crate::rig::snapshot::member(&group, volume)] {
                let copy = split.claim("copy").size(16 * MIB).from(source).up();
                copy.assert_holds(seed);
                copy.remove();
            }
            split.controller.csi.delete_snapshot(&snapshot).unwrap();
            volume.remove();
        }
        split.controller.csi.delete_group(&group).unwrap();
        split.assert_nothing_left();
    }
}

#[test]
fn many_nodes_can_read_but_not_beside_a_writer() {
    let split = Share::Gluster.split().insistent();
    for kind in ["xfs", "ext4", "raw"] {
        let writer = split.claim("one").kind(kind).up();
        writer.write(1).unwrap();
        let readers = [0, 1]
            .map(|index| Volume { mode: Mode::MultiNodeReaderOnly, ..split.on(index, &writer) });
        refused(readers[1].attach(), Code::FailedPrecondition, "node-a");
        writer.down();
        readers.iter().for_each(|reader| drop(reader.up()));
        for reader in &readers {
            reader.assert_holds(1);
            reader.write(2).unwrap_err();
        }
        assert_eq!(writer.get().unwrap().1, ["node-a", "node-b"]);
        readers[0].down();
        refused(writer.attach(), Code::FailedPrecondition, "node-b");
        readers[1].remove();
    }
    split.assert_nothing_left();
}

#[test]
fn two_nodes_write_one_raw_volume_and_each_reads_the_others_blocks_at_once() {
    let split = Share::Gluster.split().insistent();
    let claim = split.claim("one").mode(Mode::MultiNodeMultiWriter).size(16 * MIB);
    refused(claim.try_create(), Code::InvalidArgument, "cannot be mounted on another");
    let volume = claim.kind("raw").create();
    let writers = [0, 1].map(|index| split.on(index, &volume));
    let devices = writers.each_ref().map(|writer| {
        assert_eq!(super::attach::attribute(&writer.up(), "loop/dio"), "1");
        File::options()
            .read(true)
            .write(true)
            .custom_flags(nix::libc::O_DIRECT)
            .open(&writer.target)
            .unwrap()
    });
    std::thread::scope(|scope| {
        for own in [0, 1] {
            let devices = &devices;
            let mut buffer = Buffer::default();
            scope.spawn(move || {
                for round in 0..200 {
                    let block = noise(round * 2 + own as u64, 4096);
                    let at = (round % 4 * 2 + own as u64) * 4096;
                    buffer.resize(4096).copy_from_slice(&block);
                    devices[own].write_all_at(&buffer, at).unwrap();
                    buffer.read(&devices[1 - own], &(at..at + 4096)).unwrap();
                    assert!(buffer[..] == block, "round {round}");
                }
            });
        }
    });
    refused(volume.snapshot("snap"), Code::FailedPrecondition, "which alone");
    drop(devices);
    writers[0].down();
    refused(
        Volume { mode: Mode::SingleNodeWriter, ..volume }.attach(),
        Code::FailedPrecondition,
        "node-b",
    );
    writers[1].remove();
    split.assert_nothing_left();
}

#[test]
fn writers_on_several_nodes_are_refused_without_direct_io() {
    let sandbox = Sandbox::new();
    let pool = sandbox.disk_of_large_sectors("pool", "ext4");
    let rig = Rig::serving_as("--shared-pool", pool, sandbox, &[]);
    let claim = |name| rig.claim(name).kind("raw").mode(Mode::MultiNodeMultiWriter).size(MIB);
    let volume = claim("small").create();
    refused(volume.attach(), Code::FailedPrecondition, "need direct I/O");
    volume.delete().unwrap();
    claim("large").with("sectorSize", "4096").up().remove();
    rig.assert_nothing_left();
}

#[test]
fn a_hung_file_server_stalls_only_the_calls_on_its_pool() {
    let mut rivals = Share::Gluster.rivals(&[]);
    rivals.servers[0]
        .arguments
        .push(format!("--pool=local={}", rivals.sandbox.path("local").display()));
    rivals.servers[0].restart();
    let volume = rivals.claim(0, "one").size(16 * MIB).create();
    let gluster = rivals.gluster.as_ref().unwrap();
    gluster.signal_client(0, "STOP");
    let impatient = Volume {
        controller: volume.controller.impatient(Duration::from_millis(50)),
        ..volume.clone()
    };
    let refusal = eventually("calls to fail at once", || {
        impatient.get().err().filter(|status| status.code() == Code::Unavailable)
    });
    assert!(refusal.message().contains("file server is not answering"), "{refusal}");
    rivals.claim(0, "local").with("pool", "local").size(16 * MIB).up().remove();
    gluster.signal_client(0, "CONT");
    eventually("the pool to return", || volume.attach().ok());
    volume.remove();
}

#[test]
fn a_full_pool_still_lets_volumes_attach_detach_and_go() {
    let rivals = Share::Folder.rivals(&[]);
    let volumes =
        [0, 1].map(|index| rivals.claim(index, "one").kind("raw").size(16 * MIB).create());
    rivals.sandbox.fill(&rivals.sandbox.path("shared"));
    for volume in &volumes {
        volume.up();
        volume.write(1).unwrap();
        volume.down();
    }
    // This takes the room that was kept for records too.
    rivals.sandbox.fill(&rivals.sandbox.path("shared"));
    volumes[0].delete().unwrap();
    assert_eq!(rivals.servers[1].csi.list().unwrap().len(), 0);
}

#[test]
fn lost_books_are_rebuilt_from_the_records() {
    let mut rivals = Share::Folder.rivals(&["--overcommit=1"]);
    rivals.claim(0, "one").thin().size(GIB).create();
    let room = rivals.servers[0].csi.room(&[]);
    rivals.servers.iter_mut().for_each(|server| server.kill());
    fs::remove_dir_all(rivals.sandbox.path("shared/books")).unwrap();
    for server in &mut rivals.servers {
        server.restart();
        assert!(
            server.csi.room(&[]).abs_diff(room) <= MIB && server.csi.list().unwrap().len() == 1
        );
    }
}

#[test]
fn a_mount_whose_locks_stay_on_one_node_is_reported_and_not_used() {
    let sandbox = Sandbox::new();
    let [below, pool] = ["below", "pool"].map(|name| sandbox.path(name));
    [&below, &pool].into_iter().for_each(|folder| fs::create_dir(folder).unwrap());
    let mut bindfs =
        cmd!("setpriv", "--pdeathsig=KILL", "bindfs", "-f", below, pool).spawn().unwrap();
    eventually("the mount", || {
        cmd!("mountpoint", "-q", pool).status().unwrap().success().then_some(())
    });
    let rig = Rig::serving_as("--shared-pool", pool, sandbox, &[]);
    assert!(rig.server.log().contains("do not reach other nodes"), "{}", rig.server.log());
    refused(rig.claim("one").try_create(), Code::Unavailable, "do not reach other nodes");
    bindfs.kill().and_then(|()| bindfs.wait()).unwrap();
}

#[test]
fn a_pool_is_either_local_or_shared_and_is_named_once() {
    let mut rivals = Share::Folder.rivals(&[]);
    rivals.servers.iter_mut().for_each(|server| server.kill());
    let [shared, local] =
        ["shared", "local"].map(|name| rivals.sandbox.path(name).display().to_string());
    sh!("mkdir", "-p", format!("{local}/images"));
    fs::write(format!("{local}/pool.json"), r#"{"format": 1, "id": "0123456789abcdef"}"#).unwrap();
    for (flags, words) in [
        (format!("--pool=a={shared}"), "give it with --shared-pool"),
        (format!("--shared-pool=a={local}"), "give it with --pool"),
        (format!("--shared-pool=a={shared},b={shared}"), "under another name"),
        (format!("--shared-pool=a-={shared}"), "part of a label"),
        (format!("--shared-pool=a={shared} --nfs=a=nas:/x?soft"), "drops writes"),
        (format!("--shared-pool=fast={shared} --nfs=fats=nas:/x"), r#"did you mean "fast""#),
    ] {
        let output = bowline()
            .arg("serve")
            .args(flags.split(' '))
            .env("BOWLINE_ENDPOINT", rivals.sandbox.path("x.sock"))
            .output()
            .unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && said.contains(words), "{flags}: {said}");
    }
}

/// The Nth node's plugin restarts while its export shows an empty folder. The controller has yet to
/// hear of that.
fn restart_on_an_empty_export(split: &mut Split, index: usize) {
    split.nodes[index].kill();
    sh!("mount", "-t", "tmpfs", "none", split.sandbox.path(NODES[index]));
    split.nodes[index].restart();
}

#[test]
fn a_node_that_sees_an_empty_export_does_not_make_images_count_as_gone() {
    let mut split = Share::Folder.split();
    let volume = split.claim("one").kind("raw").size(MIB).create();
    let snapshot = volume.snapshot("snap").unwrap();
    volume.attach().unwrap();
    let csi = split.controller.csi.clone();
    let calls: [&dyn Fn() -> Outcome; 4] =
        [&|| volume.get().map(drop), &|| volume.detach(), &|| volume.delete(), &|| {
            csi.delete_snapshot(&snapshot)
        }];
    for call in calls {
        split.controller.restart();
        eventually("both nodes to be known", || csi.list().ok());
        // No heartbeat must tell the controller before the call does.
        split.controller.signal(Signal::SIGSTOP);
        (0..2).for_each(|index| restart_on_an_empty_export(&mut split, index));
        split.controller.signal(Signal::SIGCONT);
        refused(call(), Code::Unavailable, "");
        for (node, name) in split.nodes.iter_mut().zip(NODES) {
            node.kill();
            sh!("umount", split.sandbox.path(name));
            node.restart();
        }
    }

    split.controller.restart();
    eventually("both nodes to be known", || csi.list().ok());
    restart_on_an_empty_export(&mut split, 1);
    for call in calls {
        eventually("the other node to do it", || {
            call().inspect_err(|status| assert_eq!(status.code(), Code::Unavailable)).ok()
        });
    }
    assert_eq!(split.files("node-a"), [""; 0]);
    split.sandbox.assert_no_volumes();
}

#[test]
fn limits_that_one_holder_cannot_enforce_are_taken_back_from_all() {
    let (sandbox, _) = Share::Folder.make();
    let io_max = sandbox.path("io.max");
    fs::write(&io_max, "").unwrap();
    let able = format!("--pod-cgroup={}", sandbox.root().display());
    let split = Split::start_with(sandbox, "--shared-pool", [&[&able], &["--pod-cgroup=/nowhere"]])
        .insistent();
    let volume = split.claim("one").kind("raw").mode(Mode::MultiNodeMultiWriter).size(MIB).create();
    let holders = [0, 1].map(|index| split.on(index, &volume));
    holders.iter().for_each(|holder| drop(holder.up()));
    // The nodes take turns at being asked first.
    eventually("the able node to be asked first", || {
        refused(volume.modify(&[("readIops", "50")]), Code::InvalidArgument, "cannot enforce");
        holders[1].down();
        holders[1].up();
        fs::read_to_string(&io_max).unwrap().contains("riops=").then_some(())
    });
    assert!(fs::read_to_string(&io_max).unwrap().contains("riops=max"));
}
