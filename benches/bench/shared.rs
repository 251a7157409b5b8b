//! A shared pool on GlusterFS: the move between nodes, and small work on a volume beside the same
//! on the share.

use std::fs;
use std::path::Path;

use crate::rig::share::Share;
use crate::rig::{GIB, noise};
use crate::{in_turns, sh, timed, verdict};

pub fn run() {
    let mut split = Share::Gluster.split();
    for node in &mut split.nodes {
        node.arguments.push("--overcommit=1000".into());
        node.restart();
    }
    let [mut small, mut large] = [GIB, 1024 * GIB].map(|size| {
        let volume = crate::rig::eventually("the nodes", || {
            split.claim(&size.to_string()).thin().size(size).try_create().ok()
        });
        let mut ends = [split.on(0, &volume), split.on(1, &volume)];
        ends[0].attach().unwrap();
        move || {
            let time = timed(|| ends[0].detach().and_then(|()| ends[1].attach()).unwrap());
            ends.swap(0, 1);
            time
        }
    });
    let [small, large] = in_turns(41, [&mut small, &mut large]);
    println!(
        "detach and attach on the other node: {small:.1} ms for 1 GiB, {large:.1} ms for 1 TiB; under 100 ms: {}",
        verdict(small.max(large) < 100.0)
    );

    let volume = split.claim("work").thin().size(GIB).up();
    let share = split.sandbox.path("node-a");
    type Work = (&'static str, fn(&Path));
    let works: [Work; 3] = [
        ("500 SQLite inserts, each its own transaction", |folder| insert(folder, "DELETE")),
        ("the same with a write-ahead log", |folder| insert(folder, "WAL")),
        ("2,000 files of 4 KiB, synced at the end", small_files),
    ];
    for (name, work) in works {
        let time_in = |place: &Path| {
            let folder = tempfile::tempdir_in(place).unwrap();
            timed(|| work(folder.path()))
        };
        let [ours, direct] =
            in_turns(5, [&mut || time_in(&volume.target), &mut || time_in(&share)]);
        println!(
            "{name}: {ours:.0} ms on a volume, {direct:.0} ms on the share; {:.2}x; 2x: {}",
            direct / ours,
            verdict(direct / ours >= 2.0)
        );
    }
}

fn insert(folder: &Path, journal: &str) {
    let inserts = "INSERT INTO t VALUES (randomblob(100));".repeat(500);
    sh!(
        "sqlite3",
        folder.join("db"),
        format!("PRAGMA journal_mode={journal}; CREATE TABLE t (x); {inserts}")
    );
}

fn small_files(folder: &Path) {
    let data = noise(1, 4096);
    (0..2000).for_each(|index| fs::write(folder.join(index.to_string()), &data).unwrap());
    sh!("sync", "--file-system", folder);
}
