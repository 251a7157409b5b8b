//! The kernel's NFS server, and machines that are its clients. Only the guest's kernel has NFS.

use std::fs;
use std::path::Path;
use std::process::Child;

use super::{Sandbox, eventually, run};
use crate::{cmd, sh};

pub const SERVER: &str = "10.201.0.1";
pub const LEASE_SECONDS: u64 = 10;

pub struct Nfs {
    newest_version: &'static str,
    helpers: Vec<Child>,
    /// Each is a client of its own, by its network and its host name.
    machines: Vec<Child>,
}

impl Nfs {
    /// Serves in the sandbox's own network.
    pub fn start(sandbox: &Sandbox, newest_version: &'static str) -> Self {
        for (kind, place) in [
            ("tmpfs", "/var/lib/nfs"),
            ("tmpfs", "/run"),
            ("rpc_pipefs", "/run/rpc_pipefs"),
            ("nfsd", "/proc/fs/nfsd"),
        ] {
            sh!("mount", "--mkdir", "-t", kind, kind, place);
        }
        fs::write("/var/lib/nfs/etab", "").unwrap();
        sh!("ip", "address", "add", SERVER, "dev", "lo");
        let helper = |words: &[&str]| {
            let log = fs::File::create(sandbox.path(&format!("{}.log", words[0]))).unwrap();
            // The kernel gives nfsdcld a second to show up, and without it lets no client reclaim
            // its locks.
            cmd!("setpriv", "--pdeathsig=KILL", "nice", "-n-20")
                .args(words)
                .stderr(log)
                .spawn()
                .unwrap()
        };
        let helpers = vec![helper(&["nfsdcld", "-F"]), helper(&["rpc.mountd", "-F", "-N2", "-N3"])];
        eventually("nfsdcld", || {
            Path::new("/var/lib/nfs/nfsdcld/main.sqlite").exists().then_some(())
        });
        let nfs = Self { newest_version, helpers, machines: Vec::new() };
        nfs.serve();
        nfs
    }

    fn serve(&self) {
        let lease = LEASE_SECONDS.to_string();
        let version = if self.newest_version == "4.1" { "-N4.2" } else { "-V4.2" };
        sh!("rpc.nfsd", "-N3", "-U", version, "--lease-time", lease, "--grace-time", "30", "4");
        assert!(
            Path::new("/run/rpc_pipefs/nfsd/cld").exists(),
            "the server keeps no record of its clients"
        );
    }

    pub fn restart(&self) {
        sh!("rpc.nfsd", "0");
        self.serve();
    }

    /// Clients see `folder` as `/`.
    pub fn export(&self, folder: &Path, options: &str) {
        sh!(
            "exportfs",
            "-i",
            "-o",
            format!("rw,sync,fsid=0,no_subtree_check,{options}"),
            format!("10.201.0.0/16:{}", folder.display())
        );
    }

    /// Returns the pid of a new machine's only process.
    pub fn add_machine(&mut self, name: &str) -> String {
        let script = format!("hostname {name}; exec sleep infinity");
        let machine =
            cmd!("setpriv", "--pdeathsig=KILL", "unshare", "--net", "--uts", "sh", "-c", script)
                .spawn()
                .unwrap();
        let pid = machine.id().to_string();
        let address = format!("10.201.0.{}", 10 + self.machines.len());
        self.machines.push(machine);
        eventually("the machine", || {
            fs::read_to_string(format!("/proc/{pid}/comm"))
                .unwrap()
                .starts_with("sleep")
                .then_some(())
        });
        sh!("ip", "link", "add", name, "up", "type", "veth", "peer", "name", "eth0", "netns", pid);
        sh!("ip", "route", "add", address, "dev", name);
        let steps = format!("ip link set eth0 up; ip address add {address}/24 dev eth0");
        run(cmd!("nsenter", "--target", pid, "--net", "sh", "-ec", steps));
        pid
    }

    /// The server's answers stop reaching the Nth machine, and so it stops being heard, or they
    /// resume.
    pub fn set_link(&self, nth: usize, state: &str) {
        sh!(
            "nsenter",
            "--target",
            self.machines[nth].id().to_string(),
            "--net",
            "ip",
            "link",
            "set",
            "eth0",
            state
        );
    }

    /// What the server knows of its clients.
    pub fn clients(&self) -> String {
        sh!("sh", "-c", "cat /proc/fs/nfsd/clients/*/info")
    }
}

impl Drop for Nfs {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", sh!("sh", "-c", "dmesg | grep -i nfs | tail -n 30"));
        }
        for mut process in self.machines.drain(..).chain(self.helpers.drain(..)) {
            process.kill().and_then(|()| process.wait()).unwrap();
        }
    }
}
