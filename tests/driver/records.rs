//! A damaged or stale record costs no data, and `bowline repair` mends it.

use std::fs;

use crate::rig::share::Share;
use crate::rig::split::Split;
use crate::rig::{Code, KINDS, MIB, NODE, Rig, Volume, eventually, file_in, names_in, refused};
use crate::sh;

fn moved_to_the_second_node(split: &Split) -> Volume {
    let volume = split.claim("pvc-1").kind("raw").size(2 * MIB).follows().on("node-a").up();
    volume.write(1).unwrap();
    volume.down();
    let moved = split.on(1, &volume);
    moved.attach().and_then(|_| moved.detach()).unwrap();
    moved
}

#[test]
fn the_spare_is_a_copy_of_the_record_from_the_start_and_after_a_restart() {
    let mut rig = Rig::new();
    let volume = rig.claim("one").create();
    let assert_same = |rig: &Rig| {
        assert_eq!(sh!("cat", rig.file(&volume, "spare")), sh!("cat", rig.file(&volume, "json")))
    };
    assert_same(&rig);
    volume.up();
    assert_same(&rig);
    fs::write(rig.file(&volume, "spare"), [0; 4096]).unwrap();
    rig.server.restart();
    assert_same(&rig);
}

#[test]
fn a_damaged_record_is_mended_under_a_running_pod_by_any_of_its_names() {
    let mut rig = Rig::new();
    let volume = rig.claim("pvc-1").of_claim("shop", "data").up();
    volume.write(1).unwrap();
    let original = rig.record(&volume);
    for (name, damage) in [(&*volume.id, Some("{\"form")), ("PVC-1", Some("")), ("shop/data", None)]
    {
        let path = rig.file(&volume, "json");
        damage.map_or_else(|| fs::remove_file(&path), |text| fs::write(&path, text)).unwrap();
        rig.server.restart();
        refused(volume.stage(), Code::DataLoss, "bowline repair");
        assert!(rig.server.command(&["repair", name]).unwrap().contains("from its spare copy"));
        assert_eq!((rig.record(&volume), volume.condition()), (original.clone(), String::new()));
    }
    volume.assert_holds(1);
    volume.remove();
    rig.assert_nothing_left();
}

#[test]
fn a_spare_that_is_behind_never_lets_a_volume_be_formatted_or_lose_its_holder() {
    let rig = Rig::new();
    for kind in KINDS {
        let volume = rig.claim(kind).kind(kind).create();
        let when_blank = fs::read(rig.file(&volume, "json")).unwrap();
        volume.up();
        volume.write(1).unwrap();
        fs::write(rig.file(&volume, "spare"), when_blank).unwrap();
        fs::write(rig.file(&volume, "json"), "").unwrap();
        rig.server.command(&["repair", kind]).unwrap();
        assert_eq!(volume.get().unwrap().1, [NODE]);
        volume.down();
        volume.up();
        volume.assert_holds(1);
    }
}

#[test]
fn a_record_that_is_lost_with_its_spare_is_rebuilt_from_the_image() {
    let mut rig = Rig::new();
    for kind in KINDS {
        let volume = rig.claim(kind).kind(kind).up();
        volume.write(1).unwrap();
        volume.down();
        for extension in ["json", "spare"] {
            fs::write(rig.file(&volume, extension), [0; 4096]).unwrap();
        }
        rig.server.restart();
        if kind == "raw" {
            assert!(rig.server.command(&["repair", kind]).unwrap_err().contains("--block"));
        }
        let described: &[&str] = if kind == "raw" { &["--block"] } else { &[] };
        assert!(
            rig.server
                .command(&[&["repair", kind], described].concat())
                .unwrap()
                .contains("from the image")
        );
        volume.up();
        volume.assert_holds(1);
        assert_eq!(volume.get().unwrap().0, volume.size);
        volume.remove();
    }
    rig.assert_nothing_left();
}

#[test]
fn a_drafts_record_over_a_volume_that_has_moved_does_not_get_it_deleted() {
    let mut split = Split::new().insistent();
    let volume = moved_to_the_second_node(&split);
    let pool = split.sandbox.path("node-b");
    // What format 1 left in the spare after a move, copied over the record.
    let mut draft: serde_json::Value =
        serde_json::from_str(&sh!("cat", file_in(&pool, &volume.id, "json"))).unwrap();
    draft["progress"] = draft["size"].clone();
    draft["passage"] = serde_json::json!({"arriving": {"from": volume.id.split('-').nth(1), "ticket": 7, "base": null}});
    split.nodes[1].stop();
    for extension in ["json", "spare"] {
        fs::write(file_in(&pool, &volume.id, extension), draft.to_string()).unwrap();
    }
    split.nodes[1].restart();
    split.controller.restart();
    for outcome in [volume.attach().map(drop), volume.delete()] {
        refused(outcome, Code::DataLoss, "the image is finished");
    }
    split.command(&["repair", &volume.id]).unwrap();
    volume.up();
    volume.assert_holds(1);
    volume.remove();
    split.assert_nothing_left();
}

#[test]
fn mending_the_record_of_a_copy_that_was_handed_over_does_not_make_a_second_volume() {
    let mut split = Split::new().insistent();
    let volume = split.claim("pvc-1").kind("raw").size(2 * MIB).follows().on("node-a").create();
    let moved = split.on(1, &volume);
    let old_pool = split.sandbox.path("node-a");
    fs::write(&split.controller.failpoint, "move.activated").unwrap();
    Volume {
        controller: moved.controller.impatient(std::time::Duration::from_secs(60)),
        ..moved.clone()
    }
    .attach()
    .unwrap_err();
    split.nodes[0].stop();
    let mut behind: serde_json::Value =
        serde_json::from_str(&sh!("cat", file_in(&old_pool, &volume.id, "json"))).unwrap();
    behind["passage"] =
        serde_json::json!({"leaving": {"ticket": behind["passage"]["handed_over"]["ticket"]}});
    fs::write(file_in(&old_pool, &volume.id, "spare"), behind.to_string()).unwrap();
    fs::write(file_in(&old_pool, &volume.id, "json"), "").unwrap();
    split.nodes[1].stop();
    split.nodes[0].restart();
    split.controller.restart();
    assert!(split.command(&["repair", &volume.id]).unwrap_err().contains("a pool that is silent"));

    split.nodes[1].restart();
    eventually("the repair", || split.command(&["repair", &volume.id]).ok());
    split.await_images([0, 1]);
    assert_eq!(split.present_on(&volume), ["node-b"]);
}

#[test]
fn a_shared_record_is_mended_by_the_node_that_has_the_volume() {
    let split = Share::Folder.split().insistent();
    let volume = split.on(1, &split.claim("one").kind("raw").size(2 * MIB).create());
    volume.up();
    volume.write(1).unwrap();
    let folder = split.image(&volume).with_file_name("");
    // The generation before this one has no holder.
    fs::write(
        folder.join(names_in(&folder).iter().rfind(|name| name.ends_with(".json")).unwrap()),
        "{",
    )
    .unwrap();
    refused(volume.get(), Code::DataLoss, "is damaged");
    split.command(&["repair", "one"]).unwrap();
    assert_eq!(volume.get().unwrap().1, ["node-b"]);
    volume.assert_holds(1);
    volume.remove();
}

#[test]
fn an_activation_that_fails_half_way_keeps_the_source_until_it_has_been_finished() {
    let split = Split::new();
    let volume = split.claim("one").kind("raw").size(2 * MIB).follows().on("node-a").up();
    volume.write(1).unwrap();
    volume.down();
    let moved = split.on(1, &volume);
    let draft = file_in(&split.sandbox.path("node-b"), &volume.id, "draft");
    let hold = |server: &crate::rig::Server, point: &str| {
        fs::write(&server.failpoint, format!("hold {point}")).unwrap()
    };
    let await_hold = |server: &crate::rig::Server| {
        eventually("the step", || {
            fs::read_to_string(&server.failpoint).unwrap().starts_with("held").then_some(())
        });
    };
    hold(&split.controller, "move.handed_over");
    std::thread::scope(|scope| {
        let attach = scope.spawn(|| moved.attach());
        await_hold(&split.controller);
        hold(&split.nodes[1], "record.synced");
        fs::remove_file(&split.controller.failpoint).unwrap();
        await_hold(&split.nodes[1]);
        // The record now says that the volume is there, and the draft cannot be given its name.
        sh!("chattr", "+i", draft);
        fs::remove_file(&split.nodes[1].failpoint).unwrap();
        attach.join().unwrap().unwrap_err();
    });
    for _ in 0..3 {
        moved.attach().unwrap_err();
    }
    assert_eq!(split.images(), [1, 0]);

    sh!("chattr", "-i", draft);
    eventually("the attach", || moved.attach().ok());
    split.await_images([0, 1]);
    moved.up();
    moved.assert_holds(1);
}

#[test]
fn the_mark_of_a_volume_that_was_deleted_while_its_first_node_was_down_goes_later() {
    let mut split = Split::new().insistent();
    let volume = moved_to_the_second_node(&split);
    split.await_images([0, 1]);
    split.nodes[0].stop();
    volume.delete().unwrap();
    assert_eq!(split.files("node-a"), [format!("{}.left", volume.id)]);
    split.nodes[0].restart();
    eventually("the mark to go", || split.files("node-a").is_empty().then_some(()));
}

#[test]
fn the_draft_that_a_source_has_handed_over_to_outlives_its_record() {
    for damage in ["the record is gone", "the spare is behind", "both are zeros"] {
        let mut split = Split::new().insistent();
        let volume = split.claim("one").kind("raw").size(2 * MIB).follows().on("node-a").up();
        volume.write(1).unwrap();
        volume.down();
        let moved = split.on(1, &volume);
        fs::write(&split.controller.failpoint, "move.handed_over").unwrap();
        Volume {
            controller: moved.controller.impatient(std::time::Duration::from_secs(60)),
            ..moved.clone()
        }
        .attach()
        .unwrap_err();
        split.nodes[1].stop();
        let [record, spare] =
            ["json", "spare"].map(|part| file_in(&split.sandbox.path("node-b"), &volume.id, part));
        let mut behind: serde_json::Value = serde_json::from_str(&sh!("cat", record)).unwrap();
        behind["progress"] = 0.into();
        match damage {
            "the record is gone" => fs::remove_file(&record),
            "the spare is behind" => {
                fs::write(&record, "").and(fs::write(&spare, behind.to_string()))
            }
            _ => fs::write(&record, [0; 4096]).and(fs::write(&spare, [0; 4096])),
        }
        .unwrap();
        split.nodes[1].restart();
        split.controller.restart();
        refused(moved.attach(), Code::DataLoss, "bowline repair");
        assert!(
            split.command(&["repair", &volume.id]).unwrap().contains("from the source of its move"),
            "{damage}"
        );
        moved.up();
        moved.assert_holds(1);
        split.await_images([0, 1]);
    }
}
