//! An encrypted volume beside plain cryptsetup on the same image. It runs in the guest, which has
//! device-mapper.

use std::path::Path;

use crate::data::fio;
use crate::rig::volume::PASSPHRASE;
use crate::rig::{MIB, Rig, guest};
use crate::{cmd, in_turns, sh};

pub fn run() {
    if !guest::is_inside() {
        let report = guest::run_program("encrypted");
        assert!(report.contains("cryptsetup"), "{report}");
        return report
            .lines()
            .filter(|line| line.contains("cryptsetup"))
            .for_each(|line| println!("{line}"));
    }
    let rig = Rig::new();
    let volume = rig.claim("bench").kind("raw").size(64 * MIB).encrypted().up();
    let key = rig.sandbox.path("key");
    std::fs::write(&key, PASSPHRASE).unwrap();
    volume.down();
    let cryptsetup = |words: &[&str]| {
        crate::rig::run(cmd!("cryptsetup").args(words).env("DM_DISABLE_UDEV", "1"))
    };
    for direction in ["write", "read"] {
        let options = format!(
            "--name=data --direct=1 --ioengine=libaio --iodepth=4 --bs=1M --rw={direction}"
        );
        let rate = |device: &Path| {
            fio(
                device.parent().unwrap(),
                &format!("{options} --filename={}", device.file_name().unwrap().display()),
            )
        };
        let mut bowline = || {
            volume.up();
            (rate(&volume.target), volume.down()).0
        };
        let mut plain = || {
            let device = sh!("losetup", "--find", "--show", "--direct-io=on", rig.image(&volume));
            cryptsetup(&["open", "--key-file", key.to_str().unwrap(), &device, "plain"]);
            let rate = rate(Path::new("/dev/mapper/plain"));
            cryptsetup(&["close", "plain"]);
            sh!("losetup", "--detach", device);
            rate
        };
        let [ours, plain] = in_turns(3, [&mut bowline, &mut plain]);
        println!(
            "emulated, sequential {direction}: Bowline {ours:.1} MiB/s, cryptsetup {plain:.1} MiB/s, {:.2}x",
            ours / plain
        );
    }
}
