//! Power cuts: the pool's filesystem is shut down under load, and loses whatever was not synced.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use crate::rig::client::Outcome;
use crate::rig::writer::{Writer, blocks_in};
use crate::rig::{Claim, GIB, MIB, Rig, Volume, eventually, write_synced};
use crate::sh;

fn cut_power(rig: &Rig) {
    sh!("xfs_io", "-x", "-c", "shutdown", rig.pool);
}

fn power_on(rig: &mut Rig) {
    rig.server.kill();
    rig.sandbox.drop_volumes();
    eventually("the pool to unmount", || nix::mount::umount(&rig.pool).ok());
    rig.sandbox.mount_disk("pool");
    rig.server.restart();
}

/// What can be seen of a volume: its size and whether it is attached, and whether it has a
/// snapshot.
type State = (Option<(u64, bool)>, bool);

/// Takes volumes through their lives until a call fails. Gives, for each, the state after the last
/// call that was acknowledged, and the state after the one that was under way.
fn churn(claim: &Claim, calls: &AtomicU32) -> HashMap<String, [State; 2]> {
    let mut states = HashMap::new();
    for round in 0.. {
        let mut claim = claim.clone();
        claim.request.name = format!("churn-{round}");
        let name = &claim.request.name;
        let volume = || claim.try_create();
        let Ok(made) = volume() else { break };
        let steps: [(&dyn Fn() -> Outcome, State); 5] = [
            (
                &|| made.attach().and_then(|device| Ok(write_synced(&device, made.id.as_bytes())?)),
                (Some((MIB, true)), false),
            ),
            (&|| made.expand(2 * MIB).map(drop), (Some((2 * MIB, true)), false)),
            (&|| made.detach(), (Some((2 * MIB, false)), false)),
            (&|| made.snapshot(name).map(drop), (Some((2 * MIB, false)), true)),
            (&|| made.delete(), (None, true)),
        ];
        let mut state = (Some((MIB, false)), false);
        states.insert(made.id.clone(), [state; 2]);
        // Each stops somewhere else, so that every kind of call is some volume's last.
        for (step, next) in &steps[..round % 6] {
            let is_acknowledged = step().is_ok();
            state = if is_acknowledged { *next } else { state };
            states.insert(made.id.clone(), [state, *next]);
            if !is_acknowledged {
                return states;
            }
            calls.fetch_add(1, SeqCst);
        }
    }
    states
}

#[test]
fn every_acknowledged_call_and_synced_write_survives() {
    let mut random = fastrand::Rng::with_seed(crate::rig::seed());
    for (pool, kind) in [
        ("xfs", "xfs"),
        ("xfs", "ext4"),
        ("xfs", "raw"),
        ("ext4", "xfs"),
        ("ext4", "btrfs"),
        ("ext4", "raw"),
    ] {
        let mut rig = Rig::on_disk(pool, 2 * GIB, &[]);
        let volumes =
            [rig.claim("thick").kind(kind).up(), rig.claim("thin").kind(kind).thin().up()];
        let writer = Writer::start(&volumes.each_ref());
        let calls = AtomicU32::new(0);
        let enough = random.u32(15..40);
        let claim = rig.claim("").kind("raw").size(MIB);
        let (states, acknowledged) = std::thread::scope(|scope| {
            let churning = scope.spawn(|| churn(&claim, &calls));
            eventually("some load", || (calls.load(SeqCst) > enough).then_some(()));
            cut_power(&rig);
            (churning.join().unwrap(), writer.stop().0)
        });
        power_on(&mut rig);

        let snapshots = rig.snapshots();
        for (id, possible) in states {
            let volume = Volume { id: id.clone(), ..volumes[0].used_as("raw") };
            let found = volume.get();
            assert!(
                found.as_ref().err().is_none_or(|status| status.code() == tonic::Code::NotFound),
                "{found:?}"
            );
            let has_snapshot = snapshots.iter().any(|snapshot| snapshot.source_volume_id == id);
            let state =
                (found.ok().map(|(size, holders)| (size, !holders.is_empty())), has_snapshot);
            assert!(
                possible.contains(&state),
                "{kind} on {pool}: {state:?} is not among {possible:?}"
            );
            // Its id was written to it before it was grown.
            let is_marked = |volume: &Volume| {
                std::fs::read(volume.attach().unwrap()).unwrap().starts_with(id.as_bytes())
            };
            assert!(state.0.is_none_or(|(size, _)| is_marked(&volume) || size == MIB));
            for snapshot in snapshots.iter().filter(|snapshot| snapshot.source_volume_id == id) {
                let restored = rig
                    .claim("restored")
                    .kind("raw")
                    .size(2 * MIB)
                    .from(&snapshot.snapshot_id)
                    .create();
                assert!(is_marked(&restored));
                restored.remove();
                rig.delete_snapshot(&snapshot.snapshot_id).unwrap();
            }
            volume.detach().and_then(|()| volume.delete()).unwrap();
        }
        for volume in &volumes {
            volume.stage().and_then(|()| volume.publish()).unwrap();
            assert!(blocks_in(volume) >= acknowledged, "{kind} on {pool}");
            volume.remove();
        }
        // The creation that the cut interrupted may have gone through.
        rig.list()
            .unwrap()
            .into_keys()
            .for_each(|id| Volume { id, ..volumes[0].clone() }.delete().unwrap());
        rig.assert_nothing_left();
    }
}

/// Shows that the cut can lose things, and so that the test above could fail.
#[test]
fn without_the_directorys_fsync_an_acknowledged_attach_is_lost() {
    for (pool, syncs) in [("xfs", true), ("xfs", false), ("ext4", true), ("ext4", false)] {
        let mut rig = Rig::on_disk(pool, GIB, &[]);
        if pool == "ext4" {
            sh!("mount", "-oremount,commit=600", rig.pool);
        }
        let volume = rig.claim("one").create();
        std::fs::write(&rig.server.failpoint, if syncs { "" } else { "skip directory.sync" })
            .unwrap();
        volume.attach().unwrap();
        cut_power(&rig);
        power_on(&mut rig);
        assert_eq!(volume.get().unwrap().1.len(), usize::from(syncs), "{pool}");
    }
}
