//! Snapshots of a 10 GiB volume that holds 2 GiB, and their way to another node.

use std::fs;
use std::path::Path;
use std::process::Stdio;

use crate::rig::split::Split;
use crate::rig::writer::Writer;
use crate::rig::{GIB, MIB, Rig, Sandbox, Volume, eventually, noise, write_synced};
use crate::{cmd, in_turns, sh, timed, verdict};

fn filled(volume: Volume) -> Volume {
    let data = noise(1, 64 * MIB);
    (0..32).for_each(|index| {
        write_synced(&volume.target.join(format!("file-{index}")), &data).unwrap()
    });
    volume
}

pub fn reflink() {
    let rig = Rig::on_disk("xfs", 16 * GIB, &[]);
    let volume = filled(rig.claim("source").size(10 * GIB).up());
    let take = || {
        let mut id = String::new();
        let time = timed(|| id = volume.snapshot("snap").unwrap());
        rig.delete_snapshot(&id).unwrap();
        time
    };
    let [idle] = in_turns(21, [&mut || take()]);
    let writer = Writer::start(&[&volume]);
    let pause_during = |work: &dyn Fn()| {
        writer.await_progress();
        writer.longest_pause();
        work();
        writer.await_progress();
        writer.longest_pause().as_secs_f64() * 1000.0
    };
    let mut bowline = || {
        let pause = pause_during(&|| drop(volume.snapshot("snap").unwrap()));
        rig.delete_snapshot(&volume.snapshot("snap").unwrap()).unwrap();
        pause
    };
    let mut kernel =
        || pause_during(&|| drop(sh!("xfs_io", "-x", "-c", "freeze", "-c", "thaw", volume.target)));
    let [pause, floor] = in_turns(21, [&mut bowline, &mut kernel]);
    writer.stop().1.unwrap();
    println!("xfs pool: an idle volume takes {idle:.1} ms; under 50 ms: {}", verdict(idle < 50.0));
    println!(
        "  a writer's longest synced write meanwhile: {pause:.1} ms; under 20 ms: {}",
        verdict(pause < 20.0)
    );
    println!("  the same across a bare freeze and thaw, with nothing in between: {floor:.1} ms");
}

/// Neither the source nor an earlier copy is in the cache when a contender starts.
fn timed_cold(source: &Path, work: impl FnOnce()) -> f64 {
    sh!("sync", "--file-system", source);
    rustix::fs::fadvise(fs::File::open(source).unwrap(), 0, None, rustix::fs::Advice::DontNeed)
        .unwrap();
    timed(work)
}

pub fn copy() {
    let rig = Rig::new();
    assert!(
        rig.server.log().contains("reflink=false"),
        "this needs /var/tmp on a filesystem without reflink"
    );
    let volume = filled(rig.claim("source").size(10 * GIB).up());
    let image = rig.image(&volume);
    let copy = rig.sandbox.path("copy");
    let mut bowline = || {
        let mut id = String::new();
        let time = timed_cold(&image, || {
            id = volume.snapshot_with("snap", &[("maxFreeze", "10m")]).unwrap()
        });
        rig.delete_snapshot(&id).unwrap();
        time
    };
    let mut cp = || {
        let time = timed_cold(&image, || drop(sh!("cp", "--sparse=always", image, copy)));
        fs::remove_file(&copy).unwrap();
        time
    };
    let [ours, cp] = in_turns(5, [&mut bowline, &mut cp]);
    println!("no reflink: Bowline {ours:.0} ms, synced; cp --sparse=always {cp:.0} ms, not synced");
    println!("  {:.2}x as fast; at least 1x: {}", cp / ours, verdict(cp >= ours));
}

pub fn transfer() {
    let split = Split::start(Sandbox::with_network(), &[]);
    let volume = filled(split.claim("source").size(10 * GIB).thin().on("node-a").up());
    let snapshot = volume.snapshot_with("snap", &[("maxFreeze", "10m")]).unwrap();
    let image = split.sandbox.path(&format!("node-a/images/{snapshot}.img"));
    let copy = split.sandbox.path("copy");

    let key = split.sandbox.path("key");
    sh!("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key);
    sh!("mount", "-t", "tmpfs", "none", "/run");
    fs::create_dir("/run/sshd").unwrap();
    let authorized = format!("-oAuthorizedKeysFile={}.pub", key.display());
    let options = [
        "-D",
        "-f/dev/null",
        "-oListenAddress=127.0.0.1",
        "-oStrictModes=no",
        "-oUsePAM=yes",
        &authorized,
        "-h",
    ];
    let mut sshd = cmd!("setpriv", "--pdeathsig=KILL", "/usr/sbin/sshd")
        .args(options)
        .arg(&key)
        .spawn()
        .unwrap();
    let ssh = format!(
        "ssh -q -F/dev/null -oBatchMode=yes -oStrictHostKeyChecking=no -oUserKnownHostsFile=/dev/null -i {}",
        key.display()
    );
    let answers = || {
        cmd!("sh", "-c", format!("{ssh} 127.0.0.1 true"))
            .stdin(Stdio::null())
            .status()
            .unwrap()
            .success()
    };
    eventually("sshd", || answers().then_some(()));

    let mut bowline = || {
        let claim = split.claim("copy").size(10 * GIB).thin().on("node-b").from(&snapshot);
        let mut made = None;
        let time = timed_cold(&image, || made = Some(claim.create()));
        made.unwrap().delete().unwrap();
        time
    };
    let mut rsync = || {
        let time = timed_cold(&image, || {
            drop(sh!(
                "rsync",
                "--sparse",
                "-e",
                ssh,
                image,
                format!("127.0.0.1:{}", copy.display())
            ))
        });
        fs::remove_file(&copy).unwrap();
        time
    };
    let [ours, rsync] = in_turns(3, [&mut bowline, &mut rsync]);
    sshd.kill().and_then(|()| sshd.wait()).unwrap();
    let [sender, receiver] = split.nodes.each_ref().map(|node| node.status("VmHWM") / 1024);
    println!(
        "between nodes: Bowline {ours:.0} ms, synced; rsync --sparse over ssh {rsync:.0} ms, not synced"
    );
    println!("  {:.2}x as fast; at least 2x: {}", rsync / ours, verdict(rsync / ours >= 2.0));
    println!(
        "  peak resident: sender {sender} MiB, receiver {receiver} MiB; under 32 MiB: {}",
        verdict(sender.max(receiver) < 32)
    );
}
