//! A GlusterFS server with one brick and default settings. Each FUSE mount of it stands for a node.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use super::{Sandbox, eventually, run};
use crate::{cmd, sh};

pub struct Gluster {
    address: String,
    logs: PathBuf,
    /// The server's whole PID namespace, and then the clients.
    pub processes: Vec<Child>,
}

impl Gluster {
    /// Serves `brick` at an address of the calling thread's own network.
    pub fn start(sandbox: &Sandbox, brick: &Path, address: &str) -> Self {
        let home = sandbox.path("gluster");
        fs::create_dir(&home).unwrap();
        // Its state and sockets have fixed places.
        let script = r#"for place in /var/lib/glusterd /var/log/glusterfs /run; do mount --mkdir -t tmpfs none $place; done
            glusterd
            gluster volume create pool "$1:$2/brick" force
            gluster volume start pool
            touch "$0/ready"
            exec sleep infinity"#;
        let mut server = Command::new("setpriv");
        server.args(
            "--pdeathsig=KILL unshare --mount --propagation=slave --pid --mount-proc --kill-child sh -ec".split(' '),
        );
        let log = fs::File::create(sandbox.path("gluster.log")).unwrap();
        server
            .arg(script)
            .arg(&home)
            .arg(address)
            .arg(brick)
            .stdout(log.try_clone().unwrap())
            .stderr(log);
        let mut gluster = Self {
            address: address.into(),
            logs: home.clone(),
            processes: vec![server.spawn().unwrap()],
        };
        eventually("the Gluster volume", || {
            assert!(gluster.processes[0].try_wait().unwrap().is_none(), "glusterd failed");
            home.join("ready").exists().then_some(())
        });
        gluster
    }

    /// What `glusterfs` needs besides a mount point.
    pub fn client_arguments(&self) -> [String; 2] {
        [format!("--volfile-server={}", self.address), "--volfile-id=pool".into()]
    }

    pub fn mount(&mut self, point: &Path) {
        fs::create_dir_all(point).unwrap();
        let log = format!("--log-file={}/{}.log", self.logs.display(), self.processes.len());
        let client = cmd!("setpriv", "--pdeathsig=KILL", "glusterfs", "--no-daemon", log, point)
            .args(self.client_arguments())
            .spawn();
        self.processes.push(client.unwrap());
        eventually("the Gluster mount", || {
            cmd!("mountpoint", "-q", point).status().unwrap().success().then_some(())
        });
        run(cmd!("ls", point));
    }

    /// Stops or continues the Nth client, which is how a hung server looks to that node.
    pub fn signal_client(&self, nth: usize, signal: &str) {
        sh!("kill", format!("-{signal}"), self.processes[1 + nth].id().to_string());
    }
}

impl Drop for Gluster {
    fn drop(&mut self) {
        for mut process in self.processes.drain(..).rev() {
            process.kill().and_then(|()| process.wait()).unwrap();
        }
    }
}
