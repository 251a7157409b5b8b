//! The remaining calls and commands, on the smallest xfs and on a huge one. Each holds a MiB.

use crate::rig::{GIB, MIB, Rig};
use crate::{median, timed};

const STEPS: [&str; 8] =
    ["grow", "snapshot", "restore", "clone", "group of two", "modify", "repair", "undelete"];

pub fn run() {
    let rig = Rig::on_disk("xfs", 64 * GIB, &["--overcommit=10000", "--keep-deleted=1h"]);
    let other = rig.claim("other").thin().up();
    for (what, size) in [("300 MiB", 300 * MIB), ("1 TiB", 1024 * GIB)] {
        let mut samples = [const { Vec::new() }; STEPS.len()];
        for round in 0..5 {
            let name = |part: &str| format!("{part} {size} {round}");
            let volume = rig.claim(&name("volume")).thin().size(size).up();
            volume.write(1).unwrap();
            let copy = |part, source: &str| {
                rig.claim(&name(part)).thin().size(2 * size).from(source).create()
            };
            let snapshot = || volume.snapshot(&name("snapshot")).unwrap();
            let times = [
                timed(|| {
                    volume.expand(2 * size).and_then(|size| volume.expand_on_node(size)).unwrap()
                }),
                timed(snapshot),
                timed(|| copy("restored", &snapshot())),
                timed(|| copy("clone", &volume.id)),
                timed(|| rig.snapshot_group(&name("group"), &[&volume, &other], &[]).unwrap()),
                timed(|| volume.modify(&[("readIops", "0")]).unwrap()),
                (volume.down(), timed(|| rig.server.command(&["repair", &volume.id]).unwrap())).1,
                (
                    volume.delete().unwrap(),
                    timed(|| rig.server.command(&["undelete", &volume.id]).unwrap()),
                )
                    .1,
            ];
            samples.iter_mut().zip(times).for_each(|(all, time)| all.push(time));
        }
        let each =
            STEPS.iter().zip(samples).map(|(step, all)| format!("{step} {:.1}", median(all)));
        println!("{what}, in ms: {}", each.collect::<Vec<_>>().join(", "));
    }
}
