//! The commands that look: listings, `doctor` and `check`.

use std::fs;

use serde_json::{Value, json};

use crate::rig::server::{bowline, program};
use crate::rig::split::Split;
use crate::rig::{GIB, MIB, Rig, Sandbox, eventually, manual, run};
use crate::{cmd, sh};

/// The cells of the row of a table that has `key`.
fn row<'a>(table: &'a str, key: &str) -> Vec<&'a str> {
    table
        .lines()
        .find(|line| line.contains(key))
        .expect(table)
        .split("  ")
        .map(str::trim)
        .filter(|cell| !cell.is_empty())
        .collect()
}

#[test]
fn listings_cover_every_node_and_say_what_they_leave_out() {
    let mut split = Split::new();
    let used = split.claim("pvc-1").of_claim("shop", "data").on("node-a").up();
    let idle = split.claim("two\nlines").kind("raw").thin().size(GIB).on("node-b").create();
    used.write(1).unwrap();
    let snapshot = used.snapshot("monday").unwrap();

    let table = split.command(&["volumes"]).unwrap();
    assert_eq!(table.lines().count(), 3, "{table}");
    assert_eq!(
        row(&table, &idle.id),
        ["-", "-", r"two\nlines", "node-b", "default", "1 GiB", "0 B", "detached", &idle.id]
    );
    let cells = row(&table, &used.id);
    assert_eq!(
        [&cells[..6], &cells[7..8]].concat(),
        ["shop", "data", "pvc-1", "node-a", "default", "352 MiB", "in use"]
    );
    let listed = &split.controller.json(&["volumes", "--output=JSON"])[1];
    assert_eq!(listed["used"], used.stats().unwrap()[0].used);
    assert!(listed["io"]["writtenBytes"].as_u64() >= Some(MIB));
    let snapshots = split.controller.json(&["snapshots", "-ojson"]);
    assert_eq!(
        [&snapshots[0]["id"], &snapshots[0]["source"], &snapshots[1]],
        [&json!(snapshot), &json!(used.id), &Value::Null]
    );
    let pools = split.command(&["pools"]).unwrap();
    assert_eq!([3, 6, 8].map(|column| row(&pools, "node-a")[column]), ["352 MiB", "yes", "ready"]);
    assert_eq!([3, 6, 8].map(|column| row(&pools, "node-b")[column]), ["0 B", "no", "ready"]);
    assert!(split.nodes[0].command(&["volumes"]).unwrap_err().contains("controller's pod"));

    split.nodes[1].kill();
    let partial = split.command(&["volumes"]).unwrap_err();
    assert!(
        partial.contains(&used.id) && partial.contains(r#"on node "node-b" is left out"#),
        "{partial}"
    );
    assert!(row(&split.command(&["pools"]).unwrap(), "node-b").contains(&"PoolOutOfReach"));
    assert!(split.command(&["repair", "shop/data"]).unwrap_err().contains("name it by its id"));
    assert!(split.command(&["check"]).unwrap_err().contains("cannot be checked"));
    assert!(split.command(&["doctor"]).unwrap_err().contains("see that its plugin runs"));
}

#[test]
fn a_shared_pools_volumes_are_listed_once_and_each_node_is_tried() {
    let split = crate::rig::share::Share::Folder.split();
    let volume = split.on(1, &split.claim("used").size(16 * MIB).create());
    volume.up();
    split.claim("idle").size(16 * MIB).create();
    let listed = split.controller.json(&["volumes", "-ojson"]);
    let states: Vec<_> = listed
        .as_array()
        .unwrap()
        .iter()
        .map(|entry| json!([entry["state"], entry["node"]]))
        .collect();
    assert_eq!(states, [json!(["detached", null]), json!(["in use", "node-b"])]);
    assert_eq!(split.controller.json(&["pools", "-ojson"])[1]["fencing"], false);
    let report = split.command(&["doctor"]).unwrap();
    assert!(
        report.matches("snapshotted and deleted").count() == 2 && report.contains("do not fence"),
        "{report}"
    );
}

#[test]
fn doctor_names_the_fix_and_leaves_nothing_even_when_it_is_killed() {
    let sandbox = Sandbox::new();
    let away = format!("--pool=away={}", sandbox.path("away").display());
    let mut rig =
        Rig::serving(sandbox.disk("pool", "ext4", GIB), sandbox, &[&away, "--require-mount=away"]);
    let report = rig.server.command(&["doctor"]).unwrap_err();
    assert_eq!(row(&report, "mount the pool's disk")[..2], ["fault", "node-a/away"]);
    assert_eq!(row(&report, "snapshotted and deleted")[..2], ["ok", "node-a/default"]);
    assert_eq!(row(&report, "no reflink")[0], "advice");
    rig.sandbox.disk("away", "xfs", GIB);
    assert_eq!(
        rig.server.command(&["doctor"]).unwrap().matches("snapshotted and deleted").count(),
        2
    );

    rig.server.wrap_program("mkfs.xfs", "echo broken; exit 1");
    assert!(
        rig.server.command(&["doctor"]).unwrap_err().contains("cannot be mounted: mkfs.xfs failed")
    );
    rig.assert_nothing_left();
    rig.server.environment.clear();
    for point in ["mount.attached", "cut.frozen"] {
        rig.server.restart();
        fs::write(&rig.server.failpoint, point).unwrap();
        rig.server.command(&["doctor"]).unwrap_err();
        rig.server.restart();
        assert_eq!(rig.list().unwrap().len(), 0);
        let is_clear = || {
            ["pool", "away"]
                .iter()
                .all(|pool| crate::rig::names_in(&rig.sandbox.path(pool).join("images")).is_empty())
        };
        eventually("the trial to be cleared up", || is_clear().then_some(()));
        rig.assert_nothing_left();
    }
}

#[test]
fn check_finds_a_stray_device_and_releases_it_only_on_a_word() {
    let rig = Rig::new();
    let volume = rig.claim("one").create();
    let other = rig.claim("other").up();
    rig.server.command(&["check"]).unwrap();
    let device = sh!("losetup", "--find", "--show", rig.image(&volume));
    let found = rig.server.json(&["check", "-ojson"]);
    assert_eq!(
        [&found[0]["subject"], &found[1]],
        [&json!(format!("node-a:{device}")), &Value::Null]
    );

    let refusal =
        |words: &[&str]| rig.server.command(&[&["remove-orphan"], words].concat()).unwrap_err();
    assert!(refusal(&[&device]).contains("Add --yes"));
    assert!(refusal(&[other.attach().unwrap().to_str().unwrap(), "--yes"]).contains("not a stray"));
    assert!(refusal(&["one", "--yes"]).contains("without Kubernetes"));
    assert!(refusal(&[&other.snapshot("monday").unwrap(), "--yes"]).contains("without Kubernetes"));
    let opened = fs::File::open(&device).unwrap();
    assert!(refusal(&[&device, "--yes"]).contains("still in use"));
    drop(opened);
    rig.server.command(&["remove-orphan", &device, "--yes"]).unwrap();
    rig.server.command(&["check"]).unwrap();
    assert_eq!(rig.sandbox.volume_devices().len(), 1);
}

#[test]
fn the_folder_alone_is_enough() {
    let mut rig = Rig::new();
    let volume = rig.claim("pvc-1").kind("raw").size(4 * MIB).of_claim("shop", "data").up();
    volume.write(1).unwrap();
    let snapshot = volume.snapshot("monday").unwrap();
    rig.server.kill();
    let folder = format!("--folder={}", rig.pool.display());
    assert!(
        rig.server.command(&["export", "pvc-1", "-", &folder]).unwrap_err().contains("is locked")
    );
    rig.sandbox.drop_volumes();

    let state = || sh!("find", rig.pool, "-printf", "%p %s %C@\n");
    let before = state();
    let mut bash = std::process::Command::new("bash");
    bash.current_dir(rig.sandbox.root());
    let script = format!(
        r#"bowline() {{ "$PROGRAM" "$@"; }}; {}"#,
        manual::blocks("recovery#With only the folder", "sh")[0]
    );
    let program = program().canonicalize().unwrap();
    let variables = [
        ("PROGRAM", program.to_str().unwrap()),
        ("FOLDER", rig.pool.to_str().unwrap()),
        ("CLAIM", "shop/data"),
        ("NODE", "new"),
    ];
    let said = manual::follow(bash, &script, &variables);
    assert!(
        [&volume.id, &snapshot, r#""PersistentVolumeClaim""#, r#""new""#]
            .iter()
            .all(|text| said.contains(*text)),
        "{said}"
    );
    sh!("cmp", rig.image(&volume), rig.sandbox.path("data.img"));
    assert_eq!(state(), before);
}

#[test]
fn bash_completes_commands_and_flags() {
    let script = run(bowline().args(["completions", "Bash"]));
    let complete = |words: &str| {
        let ask = format!("COMP_WORDS=({words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))");
        let mut bash = std::process::Command::new("bash");
        let call =
            r#"_bowline bowline "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}""#;
        run(bash.arg("-c").arg(format!(r#"eval "$0"; {ask}; {call}"#)).arg(&script))
    };
    assert_eq!(
        [complete("bowline doc"), complete("bowline volumes --del")],
        ["doctor", "--deleted"]
    );
}

#[test]
fn the_messages_that_the_manual_explains_exist() {
    let page = fs::read_to_string(manual::folder().join("troubleshooting.md")).unwrap();
    let messages: Vec<_> =
        page.lines().filter_map(|line| line.strip_prefix("| `")?.split("` |").next()).collect();
    assert!(messages.len() > 10);
    for message in messages {
        assert!(cmd!("grep", "-qF", message, program()).status().unwrap().success(), "{message}");
    }
}
