//! Starts `bowline serve` in a temporary folder, and takes a volume through its life over gRPC.
//! `make demo` builds and runs this. It borrows the tests' client, which makes each call as kubelet
//! would.

#[path = "../tests/rig/mod.rs"]
mod rig;

use std::time::Instant;

use rig::{GIB, MIB, Rig};

fn step<T>(name: &str, work: impl FnOnce() -> T, describe: impl FnOnce(&T) -> String) -> T {
    let started = Instant::now();
    let outcome = work();
    println!(
        "{name:<26}{:>7.1} ms  {}",
        started.elapsed().as_secs_f64() * 1000.0,
        describe(&outcome)
    );
    outcome
}

fn main() {
    let rig = step("bowline serve", Rig::new, |rig| format!("pool in {}", rig.pool.display()));
    let volume = step(
        "CreateVolume",
        || rig.claim("demo").size(GIB).create(),
        |volume| format!("1 GiB, {}", volume.id),
    );
    let says = |text: &'static str| move |_: &()| text.to_owned();
    let seen = |_: &u64| format!("the pod now sees {} MiB", volume.visible_size() / MIB);

    step(
        "ControllerPublishVolume",
        || volume.attach().unwrap(),
        |device| format!("attached as {}", device.display()),
    );
    step("NodeStageVolume", || volume.stage().unwrap(), says("formatted as xfs, and mounted"));
    step("NodePublishVolume", || volume.publish().unwrap(), says("mounted for a pod"));
    step("write", || volume.write(1).unwrap(), says("1 MiB, synced"));
    step(
        "NodeGetVolumeStats",
        || volume.stats().unwrap(),
        |usage| format!("{} of {} MiB used", usage[0].used >> 20, usage[0].total >> 20),
    );
    step(
        "ControllerExpandVolume",
        || volume.expand(2 * GIB).unwrap(),
        |size| format!("{} GiB", size / GIB),
    );
    step("NodeExpandVolume", || volume.expand_on_node(2 * GIB).unwrap(), seen);
    step("read", || volume.assert_holds(1), says("the data is unchanged"));
    step("NodeUnpublishVolume", || volume.unpublish().unwrap(), says(""));
    step("NodeUnstageVolume", || volume.unstage().unwrap(), says(""));
    step(
        "ControllerUnpublishVolume",
        || volume.detach().unwrap(),
        says("the loop device is released"),
    );
    step("DeleteVolume", || volume.delete().unwrap(), says(""));
    rig.assert_nothing_left();
    step("clean up", || drop(rig), says("no image, device or mount is left"));
}
