//! Two nodes that act on one shared pool at the same moment, each through its own caches.

use std::os::unix::fs::MetadataExt;

use crate::rig::share::Share;
use crate::rig::{Code, MIB, Volume, eventually, file_in, names_in};

#[test]
fn racing_to_attach_grow_and_delete_never_gives_two_writers() {
    let rivals = Share::Gluster.rivals(&[]).insistent();
    let mut random = fastrand::Rng::with_seed(crate::rig::seed());
    let mut contested = 0;
    for round in 0..200 {
        // One name throughout, so that what a node has cached of the last volume could mislead it.
        let volumes = rivals.race(|index| {
            rivals.claim(index, "one").kind("raw").thin().size(MIB).try_create().unwrap()
        });
        let plans = [(); 2].map(|()| {
            let mut plan = vec!["attach", "grow"];
            plan.extend((random.u8(0..4) == 0).then_some("delete"));
            random.shuffle(&mut plan);
            plan
        });
        let outcomes = rivals.race(|index| {
            let volume: &Volume = &volumes[index];
            let succeeds = |step: &&str| {
                let outcome = match *step {
                    "attach" => volume.attach().map(drop),
                    "grow" => volume.expand((2 + index as u64) * MIB).map(drop),
                    _ => volume.delete(),
                };
                let is_fair = |status: &tonic::Status| {
                    matches!(status.code(), Code::NotFound | Code::FailedPrecondition)
                };
                assert!(
                    outcome.as_ref().err().is_none_or(is_fair),
                    "round {round}, {step}: {outcome:?}"
                );
                outcome.is_ok()
            };
            plans[index].iter().copied().filter(succeeds).collect::<Vec<_>>()
        });

        let done = |step| outcomes.iter().filter(|done| done.contains(&step)).count();
        assert_eq!(
            rivals.sandbox.volume_devices().len(),
            done("attach"),
            "round {round}: {outcomes:?}"
        );
        assert_eq!(done("attach") + done("delete").min(1), 1, "round {round}: {outcomes:?}");
        for volume in &volumes {
            let Some(winner) = outcomes.iter().position(|done| done.contains(&"attach")) else {
                assert_eq!(volume.get().unwrap_err().code(), Code::NotFound);
                continue;
            };
            assert_eq!(volume.get().unwrap(), (3 * MIB, vec![volumes[winner].node_id.clone()]));
            assert_eq!(
                file_in(&rivals.sandbox.path("shared/brick"), &volume.id, "img")
                    .metadata()
                    .unwrap()
                    .size(),
                3 * MIB
            );
            contested += 1;
        }
        rivals.race(|index| volumes[index].detach().unwrap());
        rivals.race(|index| volumes[index].delete().unwrap());
        assert_eq!(names_in(&rivals.sandbox.path("shared/brick/images")), [""; 0]);
    }
    assert!(contested > 200);
    rivals.sandbox.assert_no_volumes();
}

#[test]
fn nodes_that_reserve_at_once_never_promise_the_same_space() {
    let rivals = Share::Gluster.rivals(&["--overcommit=1"]).insistent();
    let room = rivals.servers[0].csi.room(&[]);
    for provisioning in ["thin", "thick"].repeat(10) {
        let claim = |index| {
            rivals
                .claim(index, &index.to_string())
                .with("provisioning", provisioning)
                .size(room * 2 / 3)
        };
        let outcomes = rivals.race(|index| claim(index).try_create());
        let (made, refused): (Vec<_>, Vec<_>) = outcomes.into_iter().partition(Result::is_ok);
        assert_eq!(made.len(), 1, "{provisioning}");
        assert_eq!(refused[0].as_ref().err().unwrap().code(), Code::ResourceExhausted);
        made[0].as_ref().unwrap().delete().unwrap();
        eventually("the room to return", || {
            rivals.servers.iter().all(|server| server.csi.room(&[]) + 4 * MIB > room).then_some(())
        });
    }
    // Every one of these fits, and none may be lost from the books.
    rivals.race(|index| {
        (0..20).for_each(|count| {
            drop(
                rivals
                    .claim(index, &format!("{index} {count}"))
                    .thin()
                    .size(16 * MIB)
                    .try_create()
                    .unwrap(),
            )
        })
    });
    for server in &rivals.servers {
        assert_eq!(server.csi.list().unwrap().len(), 40);
        assert!((room - server.csi.room(&[])).abs_diff(640 * MIB) < 8 * MIB);
    }
}
