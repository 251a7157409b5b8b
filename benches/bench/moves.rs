//! A volume that holds 2 GiB follows its pod between two nodes with xfs pools.

use std::fs::File;
use std::os::unix::fs::FileExt;

use crate::rig::split::Split;
use crate::rig::{GIB, MIB, Volume, noise};
use crate::{in_turns, timed, verdict};

const DATA: u64 = 2 * GIB;

/// Rewrites a hundredth of the data, in pieces of this size at random places.
fn change(volume: &Volume, piece: u64, random: &mut fastrand::Rng) {
    let device = File::options().write(true).open(&volume.target).unwrap();
    let data = noise(random.u64(..), piece);
    (0..DATA / 100 / piece)
        .for_each(|_| device.write_all_at(&data, random.u64(0..DATA / piece) * piece).unwrap());
    device.sync_data().unwrap();
}

pub fn run() {
    let split = Split::on_disks([("xfs", 16 * GIB); 2], &[]);
    let first = split.claim("volume").kind("raw").size(3 * GIB).follows().on("node-a").up();
    let device = File::options().write(true).open(&first.target).unwrap();
    let data = noise(1, 64 * MIB);
    (0..DATA).step_by(data.len()).for_each(|at| device.write_all_at(&data, at).unwrap());
    device.sync_data().unwrap();
    drop(device);
    let snapshot = first.snapshot("snap").unwrap();

    let state = std::cell::RefCell::new((
        [first.clone(), split.on(1, &first)],
        fastrand::Rng::with_seed(1),
    ));
    let follow = |piece: Option<u64>| {
        let (ends, random) = &mut *state.borrow_mut();
        if let Some(piece) = piece {
            split.command(&["move", &first.id, "--to", &ends[1].node_id]).unwrap();
            change(&ends[0], piece, random);
        }
        ends[0].unpublish().and_then(|()| ends[0].unstage()).unwrap();
        let time = timed(|| ends[0].detach().and_then(|()| ends[1].attach()).unwrap());
        ends.swap(0, 1);
        ends[0].up();
        time
    };
    let mut transfer = || {
        let claim = split.claim("copy").kind("raw").size(3 * GIB).on("node-b").from(&snapshot);
        let mut made = None;
        let time = timed(|| made = Some(claim.create()));
        made.unwrap().delete().unwrap();
        time
    };
    let [bare, full, large, small] = in_turns(
        5,
        [&mut transfer, &mut || follow(None), &mut || follow(Some(MIB)), &mut || {
            follow(Some(8192))
        }],
    );
    println!(
        "from detach to attached: {full:.0} ms; the bare transfer: {bare:.0} ms; within 3 s: {}",
        verdict(full - bare <= 3000.0)
    );
    for (time, pieces) in [(large, "1 MiB"), (small, "8 KiB")] {
        println!(
            "  copied ahead, 1% changed in pieces of {pieces}: {time:.0} ms; {:.1}x shorter; 10x: {}",
            full / time,
            verdict(full / time >= 10.0)
        );
    }
}
