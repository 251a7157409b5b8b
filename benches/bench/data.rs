//! fio and pgbench on a default volume, (a) directly in its pool, and (b) on the usual loop set-up
//! there.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use crate::rig::postgres::Postgres;
use crate::rig::{GIB, Rig, Sandbox, Volume};
use crate::{in_turns, sh, verdict};

const SIZE: u64 = 4 * GIB;
const DIRECT: &str = "--name=data --size=512M --direct=1 --ioengine=libaio";
const APPEND: &str = "--name=log --size=1G --fallocate=none --create_on_open=1 --unlink=1 --rw=write --bs=8k --fdatasync=1";

/// What is done, how, and the share of (a) that is aimed for.
const WORK: [(&str, &str, f64); 5] = [
    ("4 KiB random read, depth 1", "--rw=randread --bs=4k --iodepth=1", 0.8),
    ("4 KiB random read, depth 32", "--rw=randread --bs=4k --iodepth=32", 0.9),
    ("4 KiB random write, depth 32", "--rw=randwrite --bs=4k --iodepth=32", 0.95),
    ("1 MiB sequential read", "--rw=read --bs=1M --iodepth=8", 0.95),
    ("1 MiB sequential write", "--rw=write --bs=1M --iodepth=8", 0.95),
];

/// Returns the operations a second.
pub fn fio(folder: &Path, options: &str) -> f64 {
    let mut fio = std::process::Command::new("fio");
    let report = crate::rig::run(
        fio.arg("--output-format=json").arg("--directory").arg(folder).args(options.split(' ')),
    );
    let job = &serde_json::from_str::<serde_json::Value>(&report).unwrap()["jobs"][0];
    ["read", "write"].iter().map(|direction| job[direction]["iops"].as_f64().unwrap()).sum()
}

fn briefly(options: &str) -> impl Fn(&Path) -> f64 {
    move |folder| fio(folder, &format!("{options} --time_based --runtime=1500ms"))
}

/// With one disk, an xfs pool has to be a loop device itself. That one does direct I/O, to space
/// that is written.
fn xfs_pool(sandbox: &Sandbox) -> PathBuf {
    let disk = sandbox.path("pool.disk");
    let point = sandbox.path("pool");
    sh!(
        "dd",
        "if=/dev/zero",
        format!("of={}", disk.display()),
        "bs=16M",
        "count=768",
        "oflag=direct",
        "status=none"
    );
    sh!("mkfs.xfs", "-qK", disk);
    sh!("mount", "--mkdir", sh!("losetup", "--find", "--show", "--direct-io=on", disk), point);
    point
}

fn usual_loop(rig: &Rig) -> PathBuf {
    let image = rig.pool.join("usual.disk");
    let point = rig.sandbox.path("usual");
    File::create(&image).unwrap().set_len(SIZE).unwrap();
    let device = sh!("losetup", "--find", "--show", "--direct-io=on", image);
    sh!("mkfs.ext4", "-q", device);
    sh!("mount", "--mkdir", device, point);
    point
}

pub fn run() {
    for pool in ["ext4", "xfs"] {
        let sandbox = Sandbox::with_network();
        sh!("chmod", "a+rx", sandbox.root());
        let rig = Rig::serving(
            if pool == "xfs" { xfs_pool(&sandbox) } else { sandbox.path("pool") },
            sandbox,
            &[],
        );
        let volume = rig.claim("bench").size(SIZE).up();
        let folders = [volume.target.clone(), rig.pool.join("direct"), usual_loop(&rig)];
        fs::create_dir(&folders[1]).unwrap();
        sh!("chmod", "a+rx", rig.pool);
        let compare = |rounds, work: &dyn Fn(&Path) -> f64| {
            in_turns(
                rounds,
                [&mut || work(&folders[0]), &mut || work(&folders[1]), &mut || work(&folders[2])],
            )
        };
        let line = |what: &str, [ours, direct, usual]: [f64; 3]| {
            format!(
                "  {what}: {ours:.0} a second, {:.2} of (a), {:.2}x (b), which is {:.2} of (a)",
                ours / direct,
                ours / usual,
                usual / direct
            )
        };

        println!("{pool} pool");
        let found @ [ours, _, usual] = compare(5, &briefly(APPEND));
        println!(
            "{}; 2x (b): {}",
            line("8 KiB append with fdatasync", found),
            verdict(ours >= 2.0 * usual)
        );
        folders.iter().for_each(|folder| _ = fio(folder, &format!("{DIRECT} --rw=write --bs=1M")));
        for (what, how, aim) in WORK {
            let found @ [ours, direct, _] = compare(5, &briefly(&format!("{DIRECT} {how}")));
            println!("{}; {aim} of (a): {}", line(what, found), verdict(ours >= aim * direct));
        }
        folders.iter().for_each(|folder| drop(database_in(folder)));
        println!("{}", line("pgbench, 4 clients", compare(3, &transactions)));
        if pool == "xfs" {
            after_a_snapshot(&rig, &volume);
        }
    }
}

fn database_in(folder: &Path) -> Postgres {
    let [data, log] = ["pg", "wal"].map(|name| folder.join(name));
    match fs::create_dir(&data).and_then(|()| fs::create_dir(&log)) {
        Ok(()) => Postgres::create(&data, &log, 10),
        Err(_) => Postgres::start(&data, &log),
    }
}

fn transactions(folder: &Path) -> f64 {
    let database = database_in(folder);
    let report = crate::rig::run(database.client("pgbench").args(["--client=4", "--time=4"]));
    report.split("tps = ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap()
}

/// Each block that is shared has to be copied at its first write.
fn after_a_snapshot(rig: &Rig, volume: &Volume) {
    let options = format!("{DIRECT} {}", WORK[2].1);
    let write = || briefly(&options)(&volume.target);
    let mut shared = || {
        let snapshot = volume.snapshot("snap").unwrap();
        let rate = write();
        rig.delete_snapshot(&snapshot).unwrap();
        rate
    };
    let [before, after] = in_turns(5, [&mut || write(), &mut shared]);
    println!(
        "  {}, just after a snapshot: {after:.0} a second, {:.2} of the rate once that is deleted",
        WORK[2].0,
        after / before
    );
}
