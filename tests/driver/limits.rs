//! I/O limits. Only the guest has cgroup v2.

use std::fs;
use std::time::Duration;

use crate::rig::guest::Cgroup;
use crate::rig::split::Split;
use crate::rig::{Code, GIB, MIB, Rig, Volume, refused};
use crate::sh;

fn flag(pods: &Cgroup) -> String {
    format!("--pod-cgroup={}", pods.0.display())
}

/// What fio gets in a pod, all at once: reads and writes a second of the first volume, and bytes of
/// the second.
fn rates(pods: &Cgroup, [by_count, by_size]: &[Volume; 2]) -> [f64; 4] {
    let pod = pods.0.join("pod");
    fs::create_dir_all(&pod).unwrap();
    let job = |volume: &Volume, block, how| {
        format!("--name={how} --rw={how} --bs={block} --filename={}", volume.data_path().display())
    };
    let jobs = [
        job(by_count, "4k", "randread"),
        job(by_count, "4k", "randwrite"),
        job(by_size, "32k", "read"),
        job(by_size, "32k", "write"),
    ];
    let common = "--output-format=json --thread --direct=1 --ioengine=libaio --iodepth=8 --size=1M --time_based --ramp_time=1 --runtime=4";
    let script = format!(r#"echo $$ >"$0/cgroup.procs"; exec fio {common} {}"#, jobs.join(" "));
    let report: serde_json::Value = serde_json::from_str(&sh!("sh", "-ec", script, pod)).unwrap();
    [(0, "read", "iops"), (1, "write", "iops"), (2, "read", "bw_bytes"), (3, "write", "bw_bytes")]
        .map(|(job, direction, figure)| report["jobs"][job][direction][figure].as_f64().unwrap())
}

/// An emulated processor can be kept from running, so falling short gets two more tries. Going over
/// gets none.
#[track_caller]
fn assert_held_to(pods: &Cgroup, volumes: &[Volume; 2], limits: [f64; 4]) {
    let is_reached = |_| {
        let found = rates(pods, volumes);
        println!("limits {limits:?}: fio gets {found:.0?}");
        assert!(found.iter().zip(limits).all(|(found, limit)| *found <= limit * 1.1));
        found.iter().zip(limits).all(|(found, limit)| *found >= limit * 0.9)
    };
    assert!((0..3).any(is_reached));
}

#[test]
#[ignore = "`guest` runs it"]
fn fio_stays_within_a_tenth_of_each_limit_before_and_after_a_live_change() {
    let pods = Cgroup::new();
    fs::write(pods.0.join("cgroup.subtree_control"), "+io").unwrap();
    let mut rig = Rig::with(&[&flag(&pods)]);
    rig.server.wrap_program(
        "cryptsetup",
        r#"[ $1 != luksFormat ] || set -- "$@" --pbkdf-memory=32; exec $REAL "$@""#,
    );
    let by_count = rig
        .claim("count")
        .kind("raw")
        .size(MIB)
        .encrypted()
        .with("readIops", "60")
        .with("WriteIOPS", "40");
    let mut by_size = rig
        .claim("size")
        .size(16 * MIB)
        .with("readBytesPerSecond", "2Mi")
        .with("writeBytesPerSecond", "9G");
    by_size.request.mutable_parameters.insert("writeBytesPerSecond".into(), "1 Mi".into());
    let volumes = [by_count.up(), by_size.up()];
    volumes[1].write(1).unwrap();
    let mapping = std::os::unix::fs::MetadataExt::rdev(&volumes[0].target.metadata().unwrap());
    assert!(pods.read("io.max").contains(&format!(
        "{}:{} ",
        rustix::fs::major(mapping),
        rustix::fs::minor(mapping)
    )));
    assert_held_to(&pods, &volumes, [60.0, 40.0, 2097152.0, 1048576.0]);
    volumes[0].modify(&[("readIops", "30"), ("writeIops", "80")]).unwrap();
    volumes[1].modify(&[("readBytesPerSecond", "1M")]).unwrap();
    assert_held_to(&pods, &volumes, [30.0, 80.0, 1e6, 1048576.0]);
}

#[test]
#[ignore = "`guest` runs it"]
fn limits_are_there_exactly_while_the_volume_is_staged_whatever_happens() {
    let pods = Cgroup::new();
    let mut split = Split::on_disks([("xfs", GIB), ("ext4", GIB)], &[&flag(&pods)]).insistent();
    let limits = || {
        pods.read("io.max")
            .lines()
            .map(|line| line.split_once(' ').unwrap().1.to_owned())
            .collect::<Vec<_>>()
    };
    let only = |iops| [format!("rbps=max wbps=max riops=max wiops={iops}")];
    let seen = split.sandbox.path("seen");
    for program in ["e2fsck", "mkfs.ext4"] {
        split.nodes[0].wrap_program(
            program,
            &format!(
                r#"echo {program} | cat - {:?} >>{seen:?}; exec $REAL "$@""#,
                pods.0.join("io.max")
            ),
        );
    }
    let here =
        split.claim("one").size(16 * MIB).follows().on("node-a").with("writeIops", "100").up();
    assert_eq!(limits(), only(100));
    fs::write(&split.nodes[0].failpoint, "cut.frozen").unwrap();
    Volume { controller: here.controller.impatient(Duration::from_secs(60)), ..here.clone() }
        .snapshot("monday")
        .unwrap_err();
    assert_eq!(limits(), [""; 0], "a freeze has to run free");
    split.nodes[0].restart();
    assert_eq!(limits(), only(100));
    here.snapshot("monday").unwrap();
    assert_eq!(limits(), only(100));

    // Each of these is killed at every step, and then repeated.
    type Call = fn(&Volume) -> bool;
    let steps: [(Call, &[String]); 3] = [
        (|volume| volume.modify(&[("writeIops", "200")]).is_ok(), &only(200)),
        (|volume| volume.unstage().is_ok(), &[]),
        (|volume| volume.stage().is_ok(), &only(100)),
    ];
    let patience = Duration::from_secs(60);
    let once = Volume {
        controller: here.controller.impatient(patience),
        node: here.node.impatient(patience),
        ..here.clone()
    };
    here.unpublish().unwrap();
    for (nth, (call, expected)) in steps.into_iter().enumerate() {
        for step in 0.. {
            here.modify(&[("writeIops", "100")])
                .and_then(|()| if nth == 2 { here.unstage() } else { here.stage() })
                .unwrap();
            fs::write(&split.nodes[0].failpoint, step.to_string()).unwrap();
            let was_spared = call(&once);
            fs::remove_file(&split.nodes[0].failpoint).unwrap();
            split.nodes[0].restart();
            assert!(call(&here) && limits() == expected, "call {nth}, step {step}: {:?}", limits());
            if was_spared {
                break;
            }
        }
    }

    here.unstage().unwrap();
    split.command(&["repair", "one"]).unwrap();
    assert!(fs::read_to_string(seen).unwrap().split_whitespace().eq(["mkfs.ext4", "e2fsck"]));
    // As after a reboot, which takes the devices, the mounts and the cgroup.
    here.up();
    split.nodes[0].kill();
    split.sandbox.drop_volumes();
    fs::remove_dir(&pods.0).and_then(|()| fs::create_dir(&pods.0)).unwrap();
    split.nodes[0].restart();
    here.stage().unwrap();
    assert_eq!(limits(), only(100));
    here.down();
    let there = split.on(1, &here);
    there.up();
    assert_eq!(limits(), only(100));
    // Someone else unmounts it, so only the detach is left to take them off.
    sh!("umount", there.target, there.staging);
    there.detach().unwrap();
    assert_eq!(limits(), [""; 0]);
}

#[test]
fn bad_limits_and_those_that_a_node_cannot_enforce_are_refused() {
    let rig = Rig::with(&["--pod-cgroup=/nowhere"]);
    let volume = rig.claim("one").size(16 * MIB).up();
    for (key, value, words) in [
        ("readIops", "1", "is not from 10"),
        ("readBytesPerSecond", "100", "65536"),
        ("readIops", "-5", "not a size"),
        ("readIop", "50", "did you mean"),
        ("pool", "other", "unknown parameter"),
    ] {
        refused(volume.modify(&[(key, value)]), Code::InvalidArgument, words);
    }
    refused(volume.modify(&[("readIops", "50")]), Code::InvalidArgument, "cannot enforce");
    volume.down();
    volume.up();
    volume.down();
    volume
        .modify(&[(" ReadIOPS ", "2k")])
        .and_then(|()| volume.modify(&[]))
        .and_then(|()| volume.attach())
        .unwrap();
    refused(volume.stage(), Code::FailedPrecondition, "cannot enforce");
    volume.modify(&[("readIops", "Unlimited")]).unwrap();
    volume.up();
}
