//! Volumes that follow their pods, and moves by hand.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::Duration;

use crate::rig::split::Split;
use crate::rig::{
    Code, GIB, KINDS, MIB, Volume, assert_clean, eventually, noise, refused, write_synced,
};
use crate::sh;

#[test]
fn a_volume_keeps_its_id_and_data_wherever_it_is_attached() {
    let mut split = Split::new();
    for (kind, provisioning) in KINDS.into_iter().zip(["thick", "thin"].into_iter().cycle()) {
        let claim =
            split.claim("one").kind(kind).with("provisioning", provisioning).follows().on("node-a");
        let ends = [claim.up(), split.on(1, &claim.create())];
        ends[0].write(0).unwrap();
        for (seed, (from, to)) in (0..).zip([(0, 1), (1, 0), (0, 1)]) {
            refused(
                ends[to].attach(),
                Code::FailedPrecondition,
                &format!("attached to node {:?}", ends[from].node_id),
            );
            ends[from].down();
            ends[to].up();
            ends[to].assert_holds(seed);
            ends[to].write(seed + 1).unwrap();
            assert_eq!(split.images(), [from, to]);
            assert_eq!(
                split.image(&ends[to]).metadata().unwrap().blocks() * 512 >= 300 * MIB,
                provisioning == "thick"
            );
            split.controller.restart();
        }
        assert_eq!(claim.create().id, ends[0].id);
        assert_eq!(
            split.controller.csi.list().unwrap(),
            [(ends[0].id.clone(), vec!["node-b".into()])].into()
        );
        assert_eq!(ends[1].expand(400 * MIB).unwrap(), 400 * MIB);
        ends[1].remove();
        refused(ends[1].get(), Code::NotFound, "");
        ends[1].delete().unwrap();
        split.assert_nothing_left();
    }
}

#[test]
fn a_controller_that_missed_a_move_finds_the_volume_and_lists_it_once() {
    let split = Split::new();
    let replica = split.replica("replica");
    let volumes: Vec<_> = (0..6)
        .map(|index| {
            split
                .claim(&index.to_string())
                .kind("raw")
                .size(MIB)
                .follows()
                .on(["node-a", "node-b"][index % 2])
                .create()
        })
        .collect();
    for (index, volume) in volumes.iter().enumerate().take(4) {
        let there = split.on(1 - index % 2, volume);
        there.attach().unwrap();
        assert_eq!(
            Volume { controller: replica.csi.clone(), ..there.clone() }.get().unwrap().1,
            [there.node_id]
        );
    }
    let mut listed = Vec::new();
    let mut token = String::new();
    while listed.is_empty() || !token.is_empty() {
        let page = replica.csi.list_page(2, &token).unwrap();
        listed.extend(page.entries.into_iter().map(|entry| entry.volume.unwrap().volume_id));
        token = page.next_token;
    }
    assert!(
        listed.len() == 6 && volumes.iter().all(|volume| listed.contains(&volume.id)),
        "{listed:?}"
    );
}

#[test]
fn the_id_outlives_the_pool_that_made_it_and_a_silent_holder_is_waited_for() {
    let mut split = Split::new();
    let claim = split.claim("one").size(16 * MIB).follows().on("node-a");
    let first = claim.create();
    let second = split.on(1, &claim.create());
    second.up();
    second.write(1).unwrap();
    second.down();

    split.nodes[1].kill();
    for _ in 0..2 {
        refused(first.attach(), Code::Unavailable, "node");
        refused(first.delete(), Code::Unavailable, "node");
        refused(claim.try_create(), Code::Unavailable, "node");
        assert_eq!(split.images(), [0, 1]);
        split.controller.restart();
    }

    split.nodes[0].kill();
    sh!("find", split.sandbox.path("node-a"), "-mindepth", "1", "-delete");
    (0..3).for_each(|nth| split.process(nth).restart());
    assert_eq!(claim.create().id, first.id);
    first.up();
    first.assert_holds(1);
    first.remove();
    split.assert_nothing_left();
}

#[test]
fn snapshots_stay_usable_after_their_volume_has_moved() {
    let mut split = Split::new();
    let first = split.claim("one").kind("raw").size(16 * MIB).follows().on("node-a").up();
    let second = split.on(1, &first);
    first.write(1).unwrap();
    let before = first.snapshot("before").unwrap();
    first.down();
    second.up();
    second.write(2).unwrap();
    // Nothing remembers where the name went.
    (0..3).for_each(|nth| split.process(nth).restart());
    assert_eq!(second.snapshot("before").unwrap(), before);
    let after = second.snapshot("after").unwrap();
    for (source, seed, node) in [
        (&before, 1, "node-b"),
        (&after, 2, "node-a"),
        (&first.id, 2, "node-a"),
        (&first.id, 2, "node-b"),
    ] {
        let copy = split.claim("copy").kind("raw").size(16 * MIB).on(node).from(source).up();
        copy.assert_holds(seed);
        copy.remove();
    }
    let changed = split.controller.csi.ranges(Some(&before), &after, 0, 0).unwrap();
    assert_eq!((changed.len(), changed[0].start, changed[0].end), (1, 0, 16 * MIB));
    assert_eq!(split.controller.csi.snapshots().len(), 2);
}

#[test]
fn with_no_room_or_no_such_pool_nothing_changes() {
    let mut split = Split::new();
    split.nodes[1].arguments.push(format!("--pool=only={}", split.sandbox.path("only").display()));
    [1, 2].into_iter().for_each(|nth| split.process(nth).restart());
    let large = split.claim("large").size(2 * GIB).follows().on("node-b").create();
    refused(split.on(0, &large).attach(), Code::ResourceExhausted, "has room for");
    let lonely =
        split.claim("lonely").with("pool", "only").size(16 * MIB).follows().on("node-b").create();
    refused(
        split.on(0, &lonely).attach(),
        Code::FailedPrecondition,
        r#"no local pool called "only""#,
    );
    assert_eq!(split.files("node-a"), [""; 0]);
    [large, lonely].iter().for_each(|volume| drop(volume.up()));
}

const DATA: u64 = 96 * MIB;

/// A detached volume on node-a, which sends slowly enough to be caught at it, and the same on
/// node-b.
fn slow_volume(split: &Split, name: &str) -> [Volume; 2] {
    let volume = split.claim(name).kind("raw").size(DATA).follows().on("node-a").up();
    write_synced(&volume.target, &noise(1, DATA)).unwrap();
    volume.down();
    [volume.clone(), split.on(1, &volume)]
}

fn slow_nodes(flags: &[&str]) -> Split {
    Split::on_disks([("xfs", GIB), ("ext4", GIB)], &[&["--transfer-limit=48Mi"], flags].concat())
}

/// Starts a move, and gives up on the call.
fn set_off(split: &Split, there: &Volume) {
    let impatient = Volume {
        controller: there.controller.impatient(Duration::from_millis(100)),
        ..there.clone()
    };
    eventually("the move to begin", || {
        impatient.attach().unwrap_err();
        split.files("node-b").contains(&format!("{}.json", there.id)).then_some(())
    });
}

#[track_caller]
fn assert_whole(volume: &Volume) {
    volume.up();
    assert!(fs::read(&volume.target).unwrap().starts_with(&noise(1, DATA)));
}

#[test]
fn whatever_is_done_to_a_volume_during_its_move_is_safe() {
    let split = slow_nodes(&[]).insistent();
    for interference in ["delete", "grow", "snapshot", "attach at the source", "detach"] {
        let [here, there] = slow_volume(&split, "one");
        set_off(&split, &there);
        match interference {
            "delete" => here.delete().unwrap(),
            "grow" => {
                here.expand(2 * DATA).unwrap();
                assert_whole(&there);
                assert_eq!(there.visible_size(), 2 * DATA);
            }
            "snapshot" => {
                let snapshot = here.snapshot("snap").unwrap();
                assert_whole(&there);
                let restored = split
                    .claim("restored")
                    .kind("raw")
                    .size(DATA)
                    .on("node-a")
                    .from(&snapshot)
                    .create();
                assert_whole(&restored);
                restored.remove();
                split.controller.csi.delete_snapshot(&snapshot).unwrap();
            }
            "attach at the source" => {
                assert_whole(&here);
                here.write(2).unwrap();
                here.down();
                there.up();
                there.assert_holds(2);
            }
            _ => {
                there.detach().unwrap();
                assert_eq!(split.files("node-b"), [""; 0], "the move was not abandoned");
                assert_whole(&here);
                here.down();
            }
        }
        if there.get().is_ok_and(|(_, holders)| !holders.is_empty()) {
            there.down();
        }
        there.delete().unwrap();
        split.await_images([0, 0]);
        split.assert_nothing_left();
    }
}

#[test]
fn a_move_goes_on_where_a_cut_link_stopped_it() {
    let split = slow_nodes(&[]).insistent();
    let [_, there] = slow_volume(&split, "one");
    set_off(&split, &there);
    let draft =
        File::open(split.sandbox.path(&format!("node-b/images/{}.draft", there.id))).unwrap();
    eventually("some data", || {
        (bowline_csi::block::copy::data_size(&draft, DATA).unwrap() > MIB).then_some(())
    });
    sh!("ip", "link", "set", "lo", "down");
    eventually("the transfer to stop", || {
        let record =
            fs::read_to_string(split.sandbox.path(&format!("node-b/images/{}.json", there.id)))
                .unwrap();
        (!record.contains(r#""progress": 0"#)).then_some(())
    });
    assert_eq!(split.present_on(&there), ["node-a"]);
    sh!("ip", "link", "set", "lo", "up");
    assert_whole(&there);
    assert_eq!(split.nodes[1].log().matches("receiving from=0 ").count(), 1);
    split.await_images([0, 1]);
}

#[test]
fn moves_take_turns_and_hold_up_no_other_attachment() {
    let split = slow_nodes(&["--max-moves=1"]);
    let moving = ["one", "two"].map(|name| slow_volume(&split, name)[1].clone());
    std::thread::scope(|scope| {
        let calls = moving.each_ref().map(|there| scope.spawn(|| there.attach().unwrap()));
        eventually("a move", || split.nodes[1].log().contains("receiving").then_some(()));
        ["node-a", "node-b"]
            .into_iter()
            .for_each(|node| split.claim(node).size(16 * MIB).on(node).up().remove());
        assert!(!calls.iter().all(|call| call.is_finished()));
    });
    let log = split.nodes[1].log();
    let events: Vec<_> = log
        .lines()
        .filter_map(|line| ["receiving", "received"].into_iter().find(|word| line.contains(word)))
        .collect();
    assert_eq!(events, ["receiving", "received", "receiving", "received"]);
}

#[test]
fn on_a_terminal_move_and_evacuate_draw_bars() {
    let split = slow_nodes(&[]);
    slow_volume(&split, "one");
    for words in ["move one --to=node-b", "evacuate node-b"] {
        let screen = split.controller.on_terminal(words);
        assert!(
            screen.contains("/96.00 MiB") && screen.contains('█') && screen.contains("has moved"),
            "{screen}"
        );
    }
}

#[test]
fn after_copying_ahead_only_the_changes_are_sent() {
    let mut split = Split::new();
    let mut here =
        split.claim("pvc-1").kind("raw").thin().size(64 * MIB).follows().on("node-a").up();
    write_synced(&here.target, &noise(1, 48 * MIB)).unwrap();
    // First from the pool with reflink, and then from the one without.
    for (round, to) in [(0, 1), (1, 0)] {
        let there = split.on(to, &here);
        let said =
            split.command(&["move", "pvc-1", "--to", &there.node_id.to_uppercase()]).unwrap();
        assert!(said.contains("restart its pod"), "{said}");
        let size =
            here.expand((65 + round) * MIB).and_then(|size| here.expand_on_node(size)).unwrap();
        let device = File::options().write(true).open(&here.target).unwrap();
        for offset in [4096, 10 * MIB + round * 8192, 60 * MIB, size - 8192] {
            device
                .write_all_at(&noise(offset + round, 8192), offset)
                .and_then(|()| device.sync_data())
                .unwrap();
        }
        drop(device);
        sh!(
            "blkdiscard",
            "--force",
            "--offset",
            ((20 + round * 8) * MIB).to_string(),
            "--length=4M",
            here.target
        );
        let expected = fs::read(&here.target).unwrap();
        here.down();
        there.up();
        assert!(fs::read(&there.target).unwrap() == expected, "round {round}");
        assert!(
            split.nodes[to]
                .log()
                .trim_end()
                .rsplit("received=")
                .next()
                .unwrap()
                .starts_with("32768\n")
        );
        split.await_images([1 - to, to]);
        here = there;
    }

    split.command(&["move", "pvc-1", "--to=node-b"]).unwrap();
    assert!(
        split
            .command(&["move", "pvc-1", "--to=node-a"])
            .unwrap()
            .contains("no longer to move to node-b")
    );
    split.await_images([1, 0]);
    assert!(
        split.command(&["move", "pvc-1", "--to=node-c"]).unwrap_err().contains("does not exist")
    );
    split.command(&["move", "pvc-1", "--to=node-b"]).unwrap();
    here.remove();
    split.controller.restart();
    split.await_images([0, 0]);
}

#[test]
fn evacuating_moves_everything_that_can_move_and_says_what_is_left() {
    let split = Split::new();
    let [follows, pinned] = [split.claim("follows").follows(), split.claim("pinned")]
        .map(|claim| claim.kind("ext4").size(16 * MIB).on("node-a").up());
    [(&follows, 1), (&pinned, 2)]
        .into_iter()
        .for_each(|(volume, seed)| volume.write(seed).unwrap());
    let group = split.controller.csi.snapshot_group("group", &[&follows, &pinned], &[]).unwrap();
    let pool = pinned.id.split('-').nth(1).unwrap();
    assert!(split.command(&["retire", pool, "--yes"]).unwrap_err().contains("still holds 4"));

    let said = split.command(&["evacuate", "node-a"]).unwrap_err();
    assert!(
        said.contains("(pinned) stays: the volume is attached")
            && said.contains("(follows) is copied ahead"),
        "{said}"
    );
    assert!(said.contains("node-a still holds 2") && !said.contains("safe"), "{said}");
    [&follows, &pinned].into_iter().for_each(Volume::down);
    assert!(
        split
            .command(&["evacuate", "node-a", "--pool=defualt"])
            .unwrap_err()
            .contains(r#"did you mean "default""#)
    );
    assert!(
        split
            .command(&["evacuate", "node-a", "--pool=Default"])
            .unwrap()
            .contains("is safe to remove")
    );
    split.await_images([0, 4]);

    assert_eq!(split.controller.csi.get_group(&group).unwrap(), group);
    refused(pinned.attach(), Code::FailedPrecondition, r#"pool on node "node-b""#);
    for (volume, seed) in [(&follows, 1), (&pinned, 2)] {
        let restored = split
            .claim("restored")
            .size(16 * MIB)
            .on("node-a")
            .from(crate::rig::snapshot::member(&group, volume))
            .create();
        for volume in [split.on(1, volume), restored] {
            volume.up();
            volume.assert_holds(seed);
            volume.down();
            assert_clean("ext4", &split.image(&volume));
            volume.delete().unwrap();
        }
    }
    split.controller.csi.delete_group(&group).unwrap();
    split.assert_nothing_left();
}
