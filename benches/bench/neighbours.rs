//! An image of 100,000 extents, and what long calls do to a small volume's life beside them.

use std::fs::File;
use std::os::unix::fs::FileExt;

use crate::lifecycle::through_bowline;
use crate::rig::{GIB, MIB, Rig, Volume};
use crate::{median, sh, timed};

const EXTENTS: u64 = 100_000;

fn fragmented(rig: &Rig) -> Volume {
    let volume = rig.claim("fragmented").kind("raw").thin().size(2 * GIB).create();
    let image = File::options().write(true).open(rig.image(&volume)).unwrap();
    (0..EXTENTS).for_each(|nth| image.write_all_at(&[1; 4096], nth * 16384).unwrap());
    image.sync_all().unwrap();
    rustix::fs::fadvise(&image, 0, None, rustix::fs::Advice::DontNeed).unwrap();
    volume
}

pub fn run() {
    for pool in ["ext4", "xfs"] {
        let mut rig = if pool == "xfs" { Rig::on_disk("xfs", 16 * GIB, &[]) } else { Rig::new() };
        rig.server.wrap_program("mkfs.btrfs", r#"sleep 2; exec $REAL "$@""#);
        let small = rig.claim("small").size(16 * MIB);
        let life = || through_bowline(&small).iter().sum::<f64>();
        let alone = median((0..41).map(|_| life()).collect());
        println!("{pool} pool: a small volume's life takes {alone:.1} ms alone");
        // Some of the work goes on after the answer, so lives are taken for a second at least.
        let beside = |what: &str, work: &(dyn Fn() + Sync)| {
            let (time, lives) = std::thread::scope(|scope| {
                let call = scope.spawn(|| timed(work));
                let started = std::time::Instant::now();
                let goes_on = || !call.is_finished() || started.elapsed().as_secs() < 1;
                let lives: Vec<_> = std::iter::from_fn(|| goes_on().then(life)).collect();
                (call.join().unwrap(), lives)
            });
            let slowest = lives.iter().copied().fold(0.0, f64::max);
            println!(
                "  {what} takes {time:.0} ms; lives meanwhile {:.2}x, the slowest {slowest:.0} ms",
                median(lives) / alone
            );
        };
        let volume = fragmented(&rig);
        let slow = rig.claim("slow").kind("btrfs").create();
        let snapshot = || volume.snapshot("snap").unwrap();
        beside("a slow mkfs", &|| drop(slow.up()));
        beside("100,000 extents: a snapshot", &|| drop(snapshot()));
        let image = rig.image(&volume);
        let copy = rig.pool.join("copy");
        beside("100,000 extents: cp and sync", &|| {
            drop([sh!("cp", image, copy), sh!("sync", copy)])
        });
        beside("100,000 extents: listing them", &|| {
            assert_eq!(rig.ranges(None, &snapshot(), 0, 0).unwrap().len() as u64, EXTENTS)
        });
        beside("100,000 extents: attach and detach", &|| {
            volume.attach().and_then(|_| volume.detach()).unwrap()
        });
        rig.delete_snapshot(&snapshot()).unwrap();
        beside("100,000 extents: deleting", &|| volume.delete().unwrap());
    }
}
