//! One directory that two nodes have, each at the folder of its own name.

use super::gluster::Gluster;
use super::split::{NODES, Split};
use super::{Claim, GIB, MIB, Sandbox, Server};
use crate::sh;

const SERVER: &str = "10.202.0.1";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Share {
    /// A local xfs, which has reflink and is quick.
    Folder,
    Gluster,
}

impl Share {
    pub const ALL: [Self; 2] = [Self::Folder, Self::Gluster];

    /// Returns a sandbox with a network of its own, in which a little over 2 GiB are shared.
    pub fn make(self) -> (Sandbox, Option<Gluster>) {
        let sandbox = Sandbox::with_network();
        let disk = sandbox.disk("shared", "xfs", 2 * GIB + 256 * MIB);
        // Gluster refuses 127.0.0.1.
        sh!("ip", "address", "add", SERVER, "dev", "lo");
        let mut gluster = (self == Self::Gluster).then(|| Gluster::start(&sandbox, &disk, SERVER));
        for point in NODES.map(|node| sandbox.path(node)) {
            match &mut gluster {
                Some(gluster) => gluster.mount(&point),
                None => drop(sh!("mount", "--mkdir", "--bind", disk, point)),
            }
        }
        (sandbox, gluster)
    }

    /// A controller and two nodes, whose default pool is the share.
    pub fn split(self) -> Split {
        let (sandbox, gluster) = self.make();
        let mut split = Split::start_with(sandbox, "--shared-pool", [&[], &[]]);
        split.gluster = gluster;
        split
    }

    pub fn rivals(self, flags: &[&str]) -> Rivals {
        let (sandbox, gluster) = self.make();
        let servers = NODES.map(|node| {
            let pool = format!("--shared-pool=default={}", sandbox.path(node).display());
            Server::start(&sandbox, node, &[&["serve", "--node-id", node, &pool], flags].concat())
        });
        Rivals { servers, gluster, sandbox }
    }
}

/// Two of `bowline serve` on one share. They know nothing of each other, so a test decides who does
/// what.
pub struct Rivals {
    pub servers: [Server; 2],
    pub gluster: Option<Gluster>,
    pub sandbox: Sandbox,
}

impl Rivals {
    pub fn insistent(mut self) -> Self {
        self.servers.iter_mut().for_each(|server| server.csi.insists = true);
        self
    }

    pub fn claim(&self, index: usize, name: &str) -> Claim {
        Claim::new(&self.servers[index].csi, &self.sandbox, name).used_on(NODES[index])
    }

    /// Runs `work` for both at once.
    pub fn race<T: Send>(&self, work: impl Fn(usize) -> T + Sync) -> [T; 2] {
        let start = &std::sync::Barrier::new(2);
        let work = &work;
        std::thread::scope(|scope| {
            let rival = |index| {
                scope.spawn(move || {
                    start.wait();
                    work(index)
                })
            };
            [0, 1].map(rival).map(|rival| rival.join().unwrap())
        })
    }
}
