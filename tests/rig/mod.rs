//! What tests and benchmarks stand on: a private sandbox, the real program, and a client for it.
#![allow(dead_code, reason = "each test program uses a part of the rig")]

pub mod ageing;
pub mod ceph;
pub mod client;
pub mod gluster;
pub mod guest;
pub mod kubernetes;
pub mod link;
pub mod manual;
pub mod nfs;
pub mod postgres;
pub mod sandbox;
pub mod sanity;
pub mod server;
pub mod share;
pub mod snapshot;
pub mod split;
pub mod volume;
pub mod writer;

use std::io::Write;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

pub use client::Csi;
pub use sandbox::Sandbox;
pub use server::Server;
pub use tonic::Code;
pub use volume::{Claim, Volume};

pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;
pub const NODE: &str = "node-a";
/// Every kind of volume. `raw` stands for a block volume.
pub const KINDS: [&str; 4] = ["xfs", "ext4", "btrfs", "raw"];

/// `bowline serve` with one pool, in a sandbox.
pub struct Rig {
    pub server: Server,
    pub pool: PathBuf,
    pub sandbox: Sandbox,
}

impl Rig {
    /// The pool is a plain folder.
    pub fn new() -> Self {
        Self::with(&[])
    }

    pub fn with(flags: &[&str]) -> Self {
        let sandbox = Sandbox::new();
        Self::serving(sandbox.path("pool"), sandbox, flags)
    }

    /// The pool is a filesystem of its own, which can be filled or shut down.
    pub fn on_disk(filesystem: &str, size: u64, flags: &[&str]) -> Self {
        let sandbox = Sandbox::new();
        Self::serving(sandbox.disk("pool", filesystem, size), sandbox, flags)
    }

    /// The same on a disk in memory, for scattered writes: a real one takes minutes to free so many
    /// extents.
    pub fn on_fast_disk(filesystem: &str, size: u64, flags: &[&str]) -> Self {
        let sandbox = Sandbox::new();
        sandbox.memory("memory", size + GIB);
        Self::serving(sandbox.disk("memory/pool", filesystem, size), sandbox, flags)
    }

    pub fn serving(pool: PathBuf, sandbox: Sandbox, flags: &[&str]) -> Self {
        Self::serving_as("--pool", pool, sandbox, flags)
    }

    /// `kind` is the flag that names the pool.
    pub fn serving_as(kind: &str, pool: PathBuf, sandbox: Sandbox, flags: &[&str]) -> Self {
        let default = format!("{kind}=default={}", pool.display());
        let server = Server::start(
            &sandbox,
            "server",
            &[&["serve", "--node-id", NODE, &default], flags].concat(),
        );
        Self { server, pool, sandbox }
    }

    pub fn claim(&self, name: &str) -> Claim {
        Claim::new(&self.server.csi, &self.sandbox, name)
    }

    pub fn file(&self, volume: &Volume, extension: &str) -> PathBuf {
        file_in(&self.pool, &volume.id, extension)
    }

    pub fn image(&self, volume: &Volume) -> PathBuf {
        self.file(volume, "img")
    }

    pub fn allocated(&self, volume: &Volume) -> u64 {
        std::os::unix::fs::MetadataExt::blocks(&self.image(volume).metadata().unwrap()) * 512
    }

    pub fn record(&self, volume: &Volume) -> serde_json::Value {
        serde_json::from_slice(&std::fs::read(self.file(volume, "json")).unwrap()).unwrap()
    }

    /// Changes a record behind the driver's back.
    pub fn edit_record(&self, volume: &Volume, change: impl FnOnce(&mut serde_json::Value)) {
        let mut record = self.record(volume);
        change(&mut record);
        std::fs::write(self.file(volume, "json"), record.to_string()).unwrap();
    }

    /// What a reboot does: the driver, its mounts and its devices go, and the disks stay.
    pub fn reboot(&mut self) {
        self.server.kill();
        self.sandbox.drop_volumes();
        self.server.restart();
    }

    #[track_caller]
    pub fn assert_nothing_left(&self) {
        assert_eq!(names_in(&self.pool.join("images")), [""; 0], "files are left");
        self.sandbox.assert_no_volumes();
    }
}

impl Deref for Rig {
    type Target = Csi;

    fn deref(&self) -> &Csi {
        &self.server.csi
    }
}

pub fn file_in(pool: &Path, id: &str, extension: &str) -> PathBuf {
    let folder =
        if pool.join("books").exists() { format!("images/{id}.d") } else { "images".into() };
    pool.join(folder).join(format!("{id}.{extension}"))
}

/// Asserts that a call failed with this code, and a message that contains `words`.
#[track_caller]
pub fn refused<T>(outcome: Result<T, tonic::Status>, code: Code, words: &str) {
    let Err(status) = outcome else {
        panic!("the call succeeded; expected {code:?} with {words:?}")
    };
    assert!(
        status.code() == code && status.message().contains(words),
        "expected {code:?} with {words:?}: {status}"
    );
}

/// Runs a program, and gives what it printed.
#[track_caller]
pub fn run(command: &mut Command) -> String {
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("{command:?}: {error}; `make test` installs it"));
    let [out, err] = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(output.status.success(), "{command:?}: {}\n{out}\n{err}", output.status);
    out.trim().into()
}

/// A command from words of any type: `cmd!("mount", "-o", "ro", path)`.
#[macro_export]
macro_rules! cmd {
    ($program:expr $(, $word:expr)* $(,)?) => { std::process::Command::new($program)$(.arg(&$word))* };
}

/// Runs [`cmd!`], asserts that it succeeds, and gives what it printed.
#[macro_export]
macro_rules! sh {
    ($($word:expr),+ $(,)?) => { $crate::rig::run($crate::cmd!($($word),+)) };
}

/// A pinned tool that `make test` has installed.
pub fn tool(name: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("target/tools/bin").join(name);
    assert!(path.exists(), "{path:?} is missing; `make test` installs it");
    path
}

/// Polls until `check` gives a value. The limit only keeps a failure from hanging.
#[track_caller]
pub fn eventually<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    let limit =
        std::env::var("BOWLINE_TEST_PATIENCE").map_or(180, |seconds| seconds.parse().unwrap());
    loop {
        if let Some(value) = check() {
            return value;
        }
        assert!(started.elapsed() < Duration::from_secs(limit), "gave up waiting for {what}");
        std::thread::sleep(
            (started.elapsed() / 10).clamp(Duration::from_millis(2), Duration::from_millis(200)),
        );
    }
}

pub fn free_space(path: &Path) -> u64 {
    let found = rustix::fs::statvfs(path).unwrap();
    found.f_bavail * found.f_frsize
}

pub fn names_in(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> = folder
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    names.sort();
    names
}

/// Bytes that depend on the seed and do not compress.
pub fn noise(seed: u64, length: u64) -> Vec<u8> {
    let mut bytes = vec![0; length.try_into().unwrap()];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

pub fn write_synced(path: &Path, bytes: &[u8]) -> std::io::Result<()> {
    let mut file = std::fs::File::options().write(true).create(true).truncate(false).open(path)?;
    file.write_all(bytes)?;
    file.sync_all()?;
    std::fs::File::open(path.parent().unwrap())?.sync_all()
}

/// Whether this kernel lets root grow a mounted ext4, which takes CAP_SYS_RESOURCE.
pub fn can_grow_ext4_online() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let effective = status.lines().find_map(|line| line.strip_prefix("CapEff:")).unwrap();
    let can = u64::from_str_radix(effective.trim(), 16).unwrap() >> 24 & 1 == 1;
    assert!(can || !guest::is_inside());
    can
}

/// Asserts that the filesystem's own checker finds nothing wrong with an unmounted image.
#[track_caller]
pub fn assert_clean(filesystem: &str, image: &Path) {
    match filesystem {
        "xfs" => drop(sh!("xfs_repair", "-n", "-f", image)),
        "btrfs" => drop(sh!("btrfs", "check", "--readonly", "--force", image)),
        _ => {
            // Every finding is a question, and the missing lost+found is meant.
            let report =
                String::from_utf8(cmd!("e2fsck", "-fn", image).output().unwrap().stdout).unwrap();
            let is_finding = |line: &&str| {
                line.contains("? no") && !line.contains("lost+found") && !line.contains("Optimize")
            };
            assert!(
                report.contains("Pass 5") && !report.lines().any(|line| is_finding(&line)),
                "{report}"
            );
        }
    }
}

/// Prints the end of each log in `folder`, if the test is failing.
pub fn print_logs_on_failure(folder: &Path) {
    for name in
        names_in(folder).iter().filter(|name| std::thread::panicking() && name.ends_with(".log"))
    {
        let log = std::fs::read_to_string(folder.join(name)).unwrap_or_default();
        let lines: Vec<_> = log.lines().collect();
        lines[lines.len().saturating_sub(6)..]
            .iter()
            .for_each(|line| eprintln!("{name}: {line:.400}"));
    }
}

/// The seed of a random test: `BOWLINE_SEED`, or else always the same. A failure prints it.
pub fn seed() -> u64 {
    let seed = std::env::var("BOWLINE_SEED").map_or(1, |seed| seed.parse().unwrap());
    println!("BOWLINE_SEED={seed}");
    seed
}
