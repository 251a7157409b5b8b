//! A Ceph cluster of one node, which keeps one filesystem in memory. Each FUSE mount of it stands
//! for a node.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use rustix::fs::{XattrFlags, setxattr, statvfs};

use super::{Sandbox, eventually, run};
use crate::{cmd, sh};

const OSD_UUID: &str = "0b0b0b0b-0000-4000-8000-000000000002";

const SETTINGS: &str = "[global]
fsid = 0b0b0b0b-0000-4000-8000-000000000001
mon host = v2:127.0.0.1:3300
public addr = 127.0.0.1
auth cluster required = none
auth service required = none
auth client required = none
ms mon client mode = crc

# Nothing goes to the machine's own folders.
run dir = $home
crash dir = $home
keyring = $home/keyring
mon data = $home/mon
mgr data = $home
osd data = $home/osd
mds data = $home
admin socket =
log file =
mon cluster log to file = false

osd objectstore = memstore
memstore device bytes = 4294967296
osd pool default size = 1
osd pool default pg autoscale mode = off
osd crush chooseleaf type = 0

# For a quick start. The manager is there only because statvfs shows no blocks without one.
paxos propose interval = 0.01
paxos min wait = 0.001
osd class update on start = false
osd class load list = cephfs
mds beacon interval = 1
mgr module path = $home/no-modules
mgr initial modules =
mgr stats period = 1
mgr tick period = 1

# A folder's usage still lags, but by a few seconds in place of ten.
mds tick interval = 1
mds scatter nudge interval = 1
";

pub struct Ceph {
    settings: PathBuf,
    logs: PathBuf,
    /// The daemons, and then the clients.
    processes: Vec<Child>,
}

impl Ceph {
    /// Listens on the loopback, so the sandbox needs a network of its own.
    pub fn start(sandbox: &Sandbox) -> Self {
        let home = sandbox.path("ceph");
        // The monitor syncs every change, and stops if its disk is nearly full.
        sh!("mount", "--mkdir", "-t", "tmpfs", "none", home);
        for folder in ["mon", "osd", "no-modules"] {
            fs::create_dir(home.join(folder)).unwrap();
        }
        let mut ceph = Self {
            settings: home.join("ceph.conf"),
            logs: sandbox.root().into(),
            processes: Vec::new(),
        };
        fs::write(&ceph.settings, SETTINGS.replace("$home", home.to_str().unwrap())).unwrap();

        run(ceph.command("ceph-mon").args(["--id=a", "--mkfs"]));
        ceph.spawn("ceph-mon", &["--id=a"]);
        run(ceph.command("ceph-osd").args([
            "--id=0",
            "--mkfs",
            "--no-mon-config",
            "--osd-uuid",
            OSD_UUID,
        ]));
        ceph.ask(&format!("osd new {OSD_UUID}"));
        for (daemon, id) in [("ceph-osd", "--id=0"), ("ceph-mgr", "--id=a"), ("ceph-mds", "--id=a")]
        {
            ceph.spawn(daemon, &[id]);
        }
        for request in ["osd pool create meta 1", "osd pool create data 1", "fs new pool meta data"]
        {
            ceph.ask(request);
        }
        // A client that comes sooner gives up.
        ceph.wait_for("the metadata server", |ceph| ceph.ask("mds stat").contains("up:active"));
        ceph
    }

    pub fn mount(&mut self, point: &Path) {
        fs::create_dir_all(point).unwrap();
        self.spawn("ceph-fuse", &[point.to_str().unwrap()]);
        self.wait_for("the Ceph mount", |_| {
            cmd!("mountpoint", "-q", point).status().unwrap().success()
        });
        self.wait_for("Ceph to report its size", |_| statvfs(point).unwrap().f_blocks > 0);
    }

    /// Only a later mount is sure to know of it.
    pub fn set_max_file_size(&self, bytes: u64) {
        self.ask(&format!("fs set pool max_file_size {bytes}"));
    }

    fn ask(&self, request: &str) -> String {
        run(self.command("ceph").arg("--connect-timeout=120").args(request.split(' ')))
    }

    /// One of Ceph's programs, set to die with the thread that starts it.
    fn command(&self, program: &str) -> Command {
        let mut command = Command::new("setpriv");
        command.args(["--pdeathsig=KILL", program, "--conf"]).arg(&self.settings);
        command
    }

    fn spawn(&mut self, program: &str, arguments: &[&str]) {
        let log = File::options()
            .create(true)
            .append(true)
            .open(self.logs.join(format!("{program}.log")))
            .unwrap();
        let mut command = self.command(program);
        command
            .args(["-f", "--log-to-stderr=true"])
            .args(arguments)
            .stdout(log.try_clone().unwrap())
            .stderr(log);
        self.processes.push(command.spawn().unwrap());
    }

    fn wait_for(&mut self, what: &str, is_ready: impl Fn(&Self) -> bool) {
        eventually(what, || {
            assert!(
                self.processes.iter_mut().all(|process| process.try_wait().unwrap().is_none()),
                "Ceph failed"
            );
            is_ready(self).then_some(())
        });
    }
}

impl Drop for Ceph {
    fn drop(&mut self) {
        for mut process in self.processes.drain(..).rev() {
            process.kill().and_then(|()| process.wait()).unwrap();
        }
    }
}

/// Limits the summed lengths of the files anywhere below `folder`.
pub fn set_quota(folder: &Path, bytes: u64) {
    setxattr(folder, "ceph.quota.max_bytes", bytes.to_string().as_bytes(), XattrFlags::empty())
        .unwrap();
}
