//! A controller and two nodes over TLS on loopback, with no Kubernetes.

use std::path::Path;

use super::server::bowline;
use super::{Claim, GIB, Sandbox, Server, Volume, names_in, run};

pub const NODES: [&str; 2] = ["node-a", "node-b"];

pub struct Split {
    pub controller: Server,
    pub nodes: [Server; 2],
    pub addresses: [String; 2],
    pub gluster: Option<super::gluster::Gluster>,
    pub sandbox: Sandbox,
}

impl Split {
    /// node-a has 2 GiB of xfs, and node-b 3 GiB of ext4.
    pub fn new() -> Self {
        Self::on_disks([("xfs", 2 * GIB), ("ext4", 3 * GIB)], &[])
    }

    pub fn on_disks(disks: [(&str, u64); 2], node_flags: &[&str]) -> Self {
        let sandbox = Sandbox::with_network();
        NODES
            .iter()
            .zip(disks)
            .for_each(|(node, (filesystem, size))| drop(sandbox.disk(node, filesystem, size)));
        Self::start(sandbox, node_flags)
    }

    /// Each node's pool is the folder of its name. The sandbox must have a network.
    pub fn start(sandbox: Sandbox, node_flags: &[&str]) -> Self {
        Self::start_with(sandbox, "--pool", [node_flags; 2])
    }

    pub fn start_with(sandbox: Sandbox, pool_flag: &str, node_flags: [&[&str]; 2]) -> Self {
        run(bowline().arg("certs").arg(sandbox.path("tls")));
        let addresses = ["127.0.0.1:7001", "127.0.0.1:7002"].map(String::from);
        let nodes = [0, 1].map(|index| {
            let node = NODES[index];
            let address = &addresses[index];
            let pool = format!("{pool_flag}=default={}", sandbox.path(node).display());
            let tls = format!("--tls-dir={}", sandbox.path("tls/node").display());
            Server::start(
                &sandbox,
                node,
                &[
                    &["node", "--node-id", node, &pool, "--listen", address, &tls],
                    node_flags[index],
                ]
                .concat(),
            )
        });
        let controller =
            Self::controller(&sandbox, "controller", &addresses, &sandbox.path("tls/controller"));
        Self { controller, nodes, addresses, gluster: None, sandbox }
    }

    pub fn controller(sandbox: &Sandbox, name: &str, peers: &[String], tls: &Path) -> Server {
        Server::start(
            sandbox,
            name,
            &["controller", "--peer", &peers.join(","), "--tls-dir", tls.to_str().unwrap()],
        )
    }

    /// With clients that repeat each call until it has an answer.
    pub fn insistent(mut self) -> Self {
        (0..3).for_each(|nth| self.process(nth).csi.insists = true);
        self
    }

    pub fn replica(&self, name: &str) -> Server {
        Self::controller(&self.sandbox, name, &self.addresses, &self.sandbox.path("tls/controller"))
    }

    pub fn claim(&self, name: &str) -> Claim {
        let mut claim = Claim::new(&self.controller.csi, &self.sandbox, name);
        claim.nodes = NODES
            .iter()
            .zip(&self.nodes)
            .map(|(id, node)| (id.to_string(), node.csi.clone()))
            .collect();
        claim
    }

    pub fn image(&self, volume: &Volume) -> std::path::PathBuf {
        super::file_in(&self.sandbox.path(&volume.node_id), &volume.id, "img")
    }

    /// The same volume, as the Nth node's kubelet would use it.
    pub fn on(&self, index: usize, volume: &Volume) -> Volume {
        volume.moved_to(NODES[index], &self.nodes[index].csi)
    }

    pub fn command(&self, words: &[&str]) -> Result<String, String> {
        self.controller.command(words)
    }

    /// How many images each node has.
    pub fn images(&self) -> [usize; 2] {
        NODES.map(|node| self.files(node).iter().filter(|name| name.ends_with(".img")).count())
    }

    /// The nodes on which a volume's record says that it can be attached.
    pub fn present_on(&self, volume: &Volume) -> Vec<&str> {
        let is_present = |node: &&str| {
            let record =
                std::fs::read(super::file_in(&self.sandbox.path(node), &volume.id, "json"));
            record
                .is_ok_and(|text| bowline_csi::pool::Record::from_peer(&text).unwrap().is_present())
        };
        NODES.into_iter().filter(is_present).collect()
    }

    /// Waits until no draft and no copy that was handed over is left.
    #[track_caller]
    pub fn await_images(&self, counts: [usize; 2]) {
        let has_settled = || {
            let files = NODES.map(|node| {
                self.files(node).into_iter().filter(|name| !name.ends_with(".left")).count()
            });
            self.images() == counts && files == counts.map(|count| 3 * count)
        };
        super::eventually("the leftovers to go", || has_settled().then_some(()));
    }

    /// The Nth of the two nodes and the controller.
    pub fn process(&mut self, nth: usize) -> &mut Server {
        self.nodes.get_mut(nth).unwrap_or(&mut self.controller)
    }

    pub fn files(&self, node: &str) -> Vec<String> {
        names_in(&self.sandbox.path(node).join("images"))
    }

    #[track_caller]
    pub fn assert_nothing_left(&self) {
        assert_eq!(NODES.map(|node| self.files(node)).concat(), [""; 0]);
        self.sandbox.assert_no_volumes();
    }
}
