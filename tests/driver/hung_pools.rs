//! With one pool hung, everything goes on for the others.

use std::fs;
use std::path::PathBuf;

use crate::rig::gluster::Gluster;
use crate::rig::split::{NODES, Split};
use crate::rig::{Code, GIB, MIB, Rig, Sandbox, Volume, eventually, refused};
use crate::sh;

/// Keeps a pool from answering until it is dropped.
enum Hang<'a> {
    /// Writes wait, and reads go on.
    Frozen(PathBuf),
    /// Everything waits.
    StoppedFuse(&'a Gluster),
}

impl Hang<'_> {
    fn begin(self) -> Self {
        match &self {
            Self::Frozen(disk) => drop(sh!("fsfreeze", "--freeze", disk)),
            Self::StoppedFuse(gluster) => gluster.signal_client(0, "STOP"),
        }
        self
    }
}

impl Drop for Hang<'_> {
    fn drop(&mut self) {
        match self {
            Self::Frozen(disk) => drop(sh!("fsfreeze", "--unfreeze", disk)),
            Self::StoppedFuse(gluster) => gluster.signal_client(0, "CONT"),
        }
    }
}

/// Both nodes have a healthy default pool, and node-a also has the pool `bad`.
fn with_bad_pool(sandbox: Sandbox) -> Split {
    NODES.iter().for_each(|node| drop(sandbox.disk(node, "xfs", GIB)));
    let bad = format!("--pool=bad={}", sandbox.path("bad").display());
    Split::start_with(sandbox, "--pool", [&[&bad], &[]])
}

fn everything_else_goes_on<'a>(
    split: &Split,
    hang: impl FnOnce() -> Hang<'a>,
    meanwhile: impl FnOnce(&Volume),
) {
    let csi = &split.controller.csi;
    let claim = |name: &str| split.claim(name).kind("ext4").size(16 * MIB);
    let stuck = claim("stuck").with("pool", "bad").on("node-a").up();
    stuck.write(1).unwrap();
    // Any program that asks the kernel about a loop device waits for that device's file, and the
    // other tests on this machine run many.
    stuck.down();
    let healthy = NODES.map(|node| claim(node).on(node).up());
    std::thread::scope(|scope| {
        let _hang = hang();
        let group =
            scope.spawn(|| csi.snapshot_group("group", &[&stuck, &healthy[0], &healthy[1]], &[]));
        let has_draft = |node: &&str| split.files(node).iter().any(|name| name.ends_with(".draft"));
        eventually("the group to begin", || {
            (group.is_finished() || NODES.iter().all(has_draft)).then_some(())
        });
        for volume in &healthy {
            eventually("its pod to end", || volume.unpublish().ok());
        }
        let status = group.join().unwrap().unwrap_err();
        assert!(matches!(status.code(), Code::Aborted | Code::Unavailable), "{status}");

        for (index, node) in NODES.into_iter().enumerate() {
            let volume = claim("new").follows().on(node).up();
            volume.write(2).unwrap();
            volume.expand(32 * MIB).unwrap();
            let snapshot = volume.snapshot("snapshot").unwrap();
            let restored =
                claim("restored").size(32 * MIB).from(&snapshot).on(NODES[1 - index]).up();
            restored.assert_holds(2);
            volume.down();
            let moved = split.on(1 - index, &volume);
            moved.up();
            moved.assert_holds(2);
            [&restored, &moved].into_iter().for_each(Volume::remove);
            csi.delete_snapshot(&snapshot).unwrap();
        }
        assert!(csi.room(&[]) > GIB);
        assert_eq!(split.controller.json(&["pools", "--output=json"]).as_array().unwrap().len(), 3);
        healthy.iter().for_each(Volume::remove);
        meanwhile(&stuck);
    });
    eventually("the pool to recover", || stuck.attach().ok());
    stuck.up();
    stuck.assert_holds(1);
    stuck.remove();
    eventually("the group's parts to go", || {
        crate::rig::names_in(&split.sandbox.path("bad/images")).is_empty().then_some(())
    });
}

#[test]
fn a_frozen_pool_holds_up_only_its_own_volumes() {
    let sandbox = Sandbox::with_network();
    let disk = sandbox.disk("bad", "xfs", GIB);
    everything_else_goes_on(&with_bad_pool(sandbox), || Hang::Frozen(disk).begin(), |_| {});
}

#[test]
fn a_stopped_fuse_server_holds_up_only_its_own_volumes_and_those_get_an_answer() {
    const SERVER: &str = "10.202.0.1";
    let sandbox = Sandbox::with_network();
    sh!("ip", "address", "add", SERVER, "dev", "lo");
    let mut gluster = Gluster::start(&sandbox, &sandbox.disk("brick", "xfs", GIB), SERVER);
    gluster.mount(&sandbox.path("bad"));
    let mut split = with_bad_pool(sandbox);
    split.gluster = Some(gluster);
    let hang = || Hang::StoppedFuse(split.gluster.as_ref().unwrap()).begin();
    everything_else_goes_on(&split, hang, |stuck| {
        refused(stuck.get(), Code::Unavailable, r#"pool "bad" is out of reach"#);
        refused(stuck.expand(32 * MIB), Code::Unavailable, r#"pool "bad" is out of reach"#);
    });
}

#[test]
fn tools_that_wait_for_a_frozen_pool_keep_none_from_running_on_another() {
    let sandbox = Sandbox::new();
    let [bad, good] = ["bad", "good"].map(|name| sandbox.disk(name, "xfs", GIB));
    let rig = Rig::serving(bad.clone(), sandbox, &[&format!("--pool=good={}", good.display())]);
    // The stage of such a volume goes straight to mkfs, and there are as many as may run at once.
    let half_formatted = |index: usize| {
        let volume =
            rig.claim(&index.to_string()).kind("xfs").thin().with("sectorSize", "512").create();
        volume.attach().unwrap();
        rig.edit_record(&volume, |record| record["content"] = "formatting".into());
        volume
    };
    let volumes: Vec<_> = (0..8).map(half_formatted).collect();
    let tools = || {
        let threads = fs::read_dir(format!("/proc/{}/task", rig.server.pid())).unwrap().flatten();
        let children =
            threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok());
        children.map(|list| list.split_whitespace().count()).sum::<usize>()
    };
    std::thread::scope(|scope| {
        let _hang = Hang::Frozen(bad).begin();
        volumes.iter().for_each(|volume| drop(scope.spawn(|| volume.stage().unwrap())));
        eventually("every mkfs to start", || (tools() == volumes.len()).then_some(()));
        let other = scope.spawn(|| rig.claim("other").with("pool", "good").size(16 * MIB).up());
        eventually("the other pool's volume", || other.is_finished().then_some(()));
    });
}

/// Starts a move to node-b, whose source then stops sending as if its disk had hung.
fn stall_a_move(split: &Split) -> Volume {
    let source = &split.nodes[0];
    let volume = split.claim("stalled").kind("raw").size(16 * MIB).follows().on("node-a").up();
    volume.write(1).unwrap();
    volume.down();
    let moved = split.on(1, &volume);
    fs::write(&source.failpoint, "stall chunk.sent").unwrap();
    eventually("the transfer to stall", || {
        let impatient = moved.controller.impatient(std::time::Duration::from_millis(500));
        Volume { controller: impatient, ..moved.clone() }.attach().unwrap_err();
        fs::read_to_string(&source.failpoint).unwrap().starts_with("held").then_some(())
    });
    moved
}

#[test]
fn a_stalled_move_can_be_called_off() {
    let split = Split::new();
    let moved = stall_a_move(&split);
    moved.detach().unwrap();
    assert_eq!(split.files("node-b"), [""; 0]);
    fs::remove_file(&split.nodes[0].failpoint).unwrap();
}

#[test]
fn a_stalled_move_gives_way_to_the_next_and_goes_on_later() {
    let split = Split::on_disks([("xfs", GIB); 2], &["--max-moves=1"]).insistent();
    let next = split.claim("next").kind("raw").size(MIB).follows().on("node-a").create();
    let stalled = stall_a_move(&split);
    std::thread::scope(|scope| {
        let attach = scope.spawn(|| split.on(1, &next).attach().unwrap());
        eventually("the next move", || attach.is_finished().then_some(()));
    });
    assert_eq!(split.present_on(&stalled), ["node-a"]);
    fs::remove_file(&split.nodes[0].failpoint).unwrap();
    stalled.up();
    stalled.assert_holds(1);
}
