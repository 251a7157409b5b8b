//! Changed-block tracking.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::FallocateFlags;

use crate::rig::{Code, GIB, MIB, Rig, noise, refused};

/// What a backup tool does: lays the reported ranges of `target` over what it has.
fn apply(backup: &mut Vec<u8>, target: &[u8], ranges: &[Range<u64>]) {
    backup.resize(target.len(), 0);
    for range in ranges {
        let range = usize::try_from(range.start).unwrap()..usize::try_from(range.end).unwrap();
        backup[range.clone()].copy_from_slice(&target[range]);
    }
}

#[test]
fn base_and_changed_ranges_make_the_target() {
    let seed = crate::rig::seed();
    for (pool, provisioning) in
        [("xfs", "thin"), ("xfs", "thick"), ("btrfs", "thin"), ("btrfs", "thick"), ("ext4", "thin")]
    {
        let rig = Rig::on_disk(pool, 2 * GIB, &[]);
        let mut random = fastrand::Rng::with_seed(seed);
        let volume =
            rig.claim("one").kind("raw").size(8 * MIB).with("provisioning", provisioning).up();
        let device = File::options().read(true).write(true).open(&volume.target).unwrap();
        let mut size = 8 * MIB;
        let mut history: Vec<(String, Vec<u8>)> = Vec::new();
        for round in 0..8 {
            if round == 5 {
                size = volume.expand(11 * MIB).unwrap();
            }
            for _ in 0..random.u32(0..40) {
                let offset = random.u64(0..size / 512) * 512;
                let most = [8, 64, 1024][random.usize(0..3)];
                let length = (random.u64(1..=most) * 512).min(size - offset);
                match random.u8(0..6) {
                    0 if provisioning == "thin" => {
                        rustix::fs::fallocate(
                            &device,
                            FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
                            offset,
                            length,
                        )
                        .unwrap();
                    }
                    1 => rustix::fs::fallocate(&device, FallocateFlags::ZERO_RANGE, offset, length)
                        .unwrap(),
                    _ => device.write_all_at(&noise(random.u64(..), length), offset).unwrap(),
                }
            }
            let id = volume.snapshot(&round.to_string()).unwrap();
            let content = fs::read(&volume.target).unwrap();
            assert!(fs::read(rig.pool.join(format!("images/{id}.img"))).unwrap() == content);

            for base in history.iter().map(Some).chain([None]) {
                let mut backup = base.map(|(_, content)| content.clone()).unwrap_or_default();
                let base = base.map(|(id, _)| id.as_str());
                // In two parts, as after an interruption.
                let resumed_at = random.u64(0..size);
                let mut first = rig.ranges(base, &id, 0, random.i32(0..4)).unwrap();
                first.iter_mut().for_each(|range| {
                    *range = range.start.min(resumed_at)..range.end.min(resumed_at)
                });
                apply(&mut backup, &content, &first);
                apply(
                    &mut backup,
                    &content,
                    &rig.ranges(base, &id, resumed_at.cast_signed(), 0).unwrap(),
                );
                assert!(
                    backup == content,
                    "{provisioning} on {pool}, round {round}, base {base:?}"
                );
            }
            history.push((id, content));
        }
    }
}

#[test]
fn little_more_than_the_change_is_reported() {
    for pool in ["xfs", "btrfs", "ext4"] {
        let rig = Rig::on_disk(pool, GIB, &[]);
        let volume = rig.claim("one").kind("raw").size(64 * MIB).up();
        let other = rig.claim("other").size(MIB).create();
        volume.write(1).unwrap();
        let base = volume.snapshot("base").unwrap();
        File::options()
            .write(true)
            .open(&volume.target)
            .unwrap()
            .write_all_at(&[1; 4096], 8192)
            .unwrap();
        let target = volume.snapshot("target").unwrap();
        assert_eq!(
            rig.ranges(Some(&base), &target, 0, 0).unwrap(),
            [Range { start: 8192, end: 12288 }],
            "{pool}"
        );
        assert_eq!(
            rig.ranges(None, &target, 0, 0).unwrap(),
            [Range { start: 0, end: MIB }],
            "{pool}"
        );
        assert_eq!(rig.ranges(Some(&target), &target, 0, 0).unwrap(), []);

        refused(rig.ranges(None, &target, 65 << 20, 0), Code::OutOfRange, "past");
        refused(rig.ranges(None, &target, -1, 0), Code::OutOfRange, "negative");
        refused(rig.ranges(Some("unknown"), &target, 0, 0), Code::NotFound, "unknown");
        refused(
            rig.ranges(Some(&other.snapshot("other").unwrap()), &target, 0, 0),
            Code::InvalidArgument,
            "same volume",
        );
    }
}
