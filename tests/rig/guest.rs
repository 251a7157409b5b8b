//! Runs tests of the calling program on Debian's 6.1 kernel, in QEMU. Root has every capability
//! there, and the kernel has NFS, device-mapper and cgroup v2.

use std::fs;
use std::path::Path;

use super::{Sandbox, names_in};
use crate::{cmd, sh};

const MODULES: [&str; 15] = [
    "virtio_pci",
    "virtio_blk",
    "9pnet_virtio",
    "9p",
    "crc32c_generic",
    "loop",
    "ext4",
    "xfs",
    "btrfs",
    "ecb",
    "xts",
    "dm-crypt",
    "veth",
    "nfsd",
    "nfsv4",
];

pub fn is_inside() -> bool {
    std::env::var_os("BOWLINE_IN_GUEST").is_some()
}

const INIT: &str = r#"#!/busybox sh
set -e
for module in $(/busybox cat /modules); do /busybox insmod "/$module"; done
mount() { /busybox mount -t "$1" -o "$2" "$3" "/host$4"; }
mount 9p ro,trans=virtio,msize=524288,cache=loose host
# The project may lie under a folder that is about to be covered.
project=/host$(/busybox cat /project)
/busybox mkdir /kept; /busybox mount -o bind "$project" /kept
mount devtmpfs rw dev /dev; mount proc rw proc /proc; mount sysfs rw sys /sys; mount tmpfs rw tmp /tmp; mount tmpfs rw run /run
mount cgroup2 rw cgroup2 /sys/fs/cgroup; echo +io +memory >/host/sys/fs/cgroup/cgroup.subtree_control
mount ext4 rw /host/dev/vda /var/tmp
/busybox mkdir -p "$project"; /busybox mount -o move /kept "$project"
/busybox cp /job /host/run/job
exec /busybox switch_root /host /bin/sh /run/job
"#;

/// The modules' files, each after those that it needs.
fn modules_in_order(folder: &Path) -> Vec<String> {
    let table = fs::read_to_string(folder.join("modules.dep")).unwrap();
    let mut ordered = Vec::new();
    for module in MODULES {
        let line = table.lines().find(|line| line.contains(&format!("/{module}.ko:"))).unwrap();
        for file in line.split([':', ' ']).rev().filter(|file| !file.is_empty()).map(String::from) {
            if !ordered.contains(&file) {
                ordered.push(file);
            }
        }
    }
    ordered
}

/// Asserts that the tests which `selection` picks pass, and gives what they printed.
pub fn run(selection: &str) -> String {
    let report = run_program(&format!("--test-threads=2 --color=never {selection}"));
    let verdict = report
        .lines()
        .find(|line| line.starts_with("test result: ok.") && !line.contains(" 0 passed"));
    println!(
        "on Linux 6.1: {}",
        verdict.unwrap_or_else(|| panic!("{report}")).trim_start_matches("test result: ")
    );
    report
}

/// Returns all that the calling program prints there.
pub fn run_program(arguments: &str) -> String {
    let sandbox = Sandbox::new();
    let kernel = Path::new(env!("CARGO_MANIFEST_DIR")).join("target/tools/kernel");
    let version = names_in(&kernel.join("lib/modules")).pop().unwrap();
    assert!(version.starts_with("6.1."), "{version}");
    let modules = kernel.join("lib/modules").join(&version);
    let initramfs = sandbox.path("initramfs");
    fs::create_dir_all(initramfs.join("host")).unwrap();
    let files = modules_in_order(&modules);
    crate::rig::run(cmd!("cp", "--parents", "-t", initramfs).args(&files).current_dir(&modules));
    fs::copy("/bin/busybox", initramfs.join("busybox")).unwrap();

    let program = std::env::current_exe().unwrap();
    let settings = "PATH=/usr/sbin:/usr/bin:/sbin:/bin BOWLINE_IN_GUEST=1";
    let job = format!(
        "export {settings}\n'{}' {arguments}\n/bin/busybox poweroff -f\n",
        program.display()
    );
    for (name, text) in [
        ("init", INIT),
        ("job", &job),
        ("project", env!("CARGO_MANIFEST_DIR")),
        ("modules", &files.join("\n")),
    ] {
        fs::write(initramfs.join(name), text).unwrap();
    }
    sh!(
        "sh",
        "-ec",
        r#"cd "$0"; chmod +x init; find . | /bin/busybox cpio -o -H newc >../initrd"#,
        initramfs
    );
    let disk = sandbox.path("scratch");
    sh!("mkfs.ext4", "-q", "-m0", "-Eassume_storage_prezeroed=1", disk, "40G");

    let mut qemu = std::process::Command::new("timeout");
    qemu.args(
        "30m setpriv --pdeathsig=KILL qemu-system-x86_64 -M q35 -accel tcg -smp 2 -m 4G".split(' '),
    );
    qemu.args("-nodefaults -nic none -no-reboot -display none -serial stdio".split(' '));
    qemu.args([
        "-virtfs",
        "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap",
    ]);
    qemu.args([
        "-drive",
        &format!("file={},if=virtio,format=raw,cache=unsafe,discard=unmap", disk.display()),
    ]);
    qemu.arg("-kernel")
        .arg(kernel.join(format!("boot/vmlinuz-{version}")))
        .arg("-initrd")
        .arg(sandbox.path("initrd"));
    // With programs at fixed addresses, QEMU need not translate each one again at every run.
    qemu.args([
        "-append",
        "console=ttyS0 loglevel=1 panic=-1 mitigations=off cryptomgr.notests tsc=reliable no_timer_check \
         norandmaps init_on_alloc=0",
    ]);
    let console = sandbox.path("console.log");
    assert!(
        qemu.stdin(std::process::Stdio::null())
            .stdout(fs::File::create(&console).unwrap())
            .status()
            .unwrap()
            .success()
    );
    fs::read_to_string(console).unwrap()
}

/// A cgroup in the guest.
pub struct Cgroup(pub std::path::PathBuf);

impl Cgroup {
    pub fn new() -> Self {
        assert!(is_inside(), "`guest` runs this test");
        let folder = Path::new("/sys/fs/cgroup").join(uuid::Uuid::new_v4().to_string());
        fs::create_dir(&folder).map(|()| Self(folder)).unwrap()
    }

    pub fn read(&self, file: &str) -> String {
        fs::read_to_string(self.0.join(file)).unwrap()
    }
}
