//! A move is broken off after each step of the source, the target and the controller. Then it is
//! repeated, or reversed.

use std::fs;
use std::time::Duration;

use crate::rig::client::Outcome;
use crate::rig::link::Link;
use crate::rig::split::{NODES, Split};
use crate::rig::{Code, MIB, Volume, eventually};

/// Makes the attach call, and breaks the move at a step of the Nth process. Returns the fail
/// point's last word.
type Mishap<'a> = &'a dyn Fn(&mut Split, usize, u32, &Volume) -> (String, Outcome);

fn kill(split: &mut Split, victim: usize, step: u32, there: &Volume) -> (String, Outcome) {
    let failpoint = split.process(victim).failpoint.clone();
    fs::write(&failpoint, step.to_string()).unwrap();
    let outcome = there.attach().map(drop);
    let point = fs::read_to_string(&failpoint).unwrap();
    fs::remove_file(&failpoint).unwrap();
    assert!(split.present_on(there).len() <= 1);
    if point.starts_with("killed") {
        split.process(victim).restart();
    }
    (point, outcome)
}

/// `sources` are the nodes to move from. The first made the volume, so a move from the second is a
/// return.
fn broken_anywhere(split: Split, sources: &[usize], is_copied_ahead: bool, mishap: Mishap) {
    let mut split = split.insistent();
    let mut breaks = 0;
    for (victim, &from) in (0..3).flat_map(|victim| sources.iter().map(move |from| (victim, from)))
    {
        for (step, reverses) in (0..).flat_map(|step| [(step, false), (step, true)]) {
            let volume =
                split.claim("one").kind("raw").size(2 * MIB).follows().on("node-a").create();
            let here = split.on(from, &volume);
            let there = split.on(1 - from, &volume);
            here.up();
            if is_copied_ahead {
                here.write(0).unwrap();
                eventually("the copy", || {
                    split.command(&["move", &volume.id, "--to", &there.node_id]).ok()
                });
            }
            here.write(1).unwrap();
            here.down();

            let once = Volume {
                controller: there.controller.impatient(Duration::from_secs(60)),
                ..there.clone()
            };
            let (point, outcome) = mishap(&mut split, victim, step, &once);
            let was_broken = point.contains(" at ");
            println!(
                "process {victim} {point}, then {}",
                if reverses { "reversed" } else { "repeated" }
            );
            // It can meet the tidying of the last round, or a node that is not heard again yet.
            let is_open =
                |status: &tonic::Status| matches!(status.code(), Code::Aborted | Code::Unavailable);
            assert!(was_broken || outcome.as_ref().err().is_none_or(is_open), "{outcome:?}");

            let winner = if reverses { there.detach().map(|()| &here).unwrap() } else { &there };
            winner.up();
            winner.assert_holds(1);
            assert_eq!(split.present_on(&volume), [&winner.node_id]);
            if is_copied_ahead {
                eventually("the copy to be called off", || {
                    split.command(&["move", &volume.id, "--to", &winner.node_id]).ok()
                });
            }
            split.await_images(NODES.map(|node| usize::from(node == winner.node_id)));
            winner.remove();
            split.assert_nothing_left();
            if !was_broken && outcome.is_ok() {
                break;
            }
            breaks += usize::from(was_broken);
            assert!(step < 100);
        }
    }
    assert!(breaks > 50 * sources.len());
}

#[test]
fn a_kill_leaves_one_copy() {
    broken_anywhere(Split::new(), &[0, 1], false, &kill);
}

#[test]
fn a_kill_in_the_last_step_after_copying_ahead_leaves_one_copy() {
    broken_anywhere(Split::new(), &[0, 1], true, &kill);
}

#[test]
fn a_cut_link_leaves_one_copy() {
    let mut split = Split::new();
    let links = split.addresses.each_ref().map(|address| Link::to(address));
    split.addresses = links.each_ref().map(|link| link.address.to_string());
    split.controller.kill();
    split.controller = split.replica("relayed");
    broken_anywhere(split, &[0], false, &|split, victim, step, there| {
        let failpoint = split.process(victim).failpoint.clone();
        fs::write(&failpoint, format!("hold {step}")).unwrap();
        let ending = std::thread::scope(|scope| {
            let call = scope.spawn(|| there.attach().map(drop));
            let point = eventually("the step", || {
                fs::read_to_string(&failpoint)
                    .ok()
                    .filter(|point| point.starts_with("held") || call.is_finished())
            });
            links.iter().filter(|_| point.starts_with("held")).for_each(Link::cut);
            fs::remove_file(&failpoint).unwrap();
            (point, call.join().unwrap())
        });
        assert!(split.present_on(there).len() <= 1);
        links.iter().for_each(Link::mend);
        ending
    });
}
