//! A real controller, and 500 simulated nodes of 100 volumes each, over TLS on loopback.

use std::fs;

use bowline_csi::csi::proto::ControllerGetVolumeRequest;
use bowline_csi::peer::proto::peer_server::{Peer, PeerServer};
use bowline_csi::peer::proto::{
    DescribeRequest, Image, ImageRequest, Images, ListRequest, NodeReport, PoolReport,
};
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Certificate, Identity, ServerTlsConfig};
use tonic::{Request, Response, Status};

use crate::rig::server::bowline;
use crate::rig::split::Split;
use crate::rig::{GIB, Sandbox, eventually};
use crate::{call, median, timed, verdict};

const NODES: usize = 500;
const VOLUMES_EACH: usize = 100;

struct Simulated(usize);

fn id_of(node: usize, volume: usize) -> String {
    format!("vol-{:016x}-{volume:032x}", node + 1)
}

impl Simulated {
    fn image(&self, id: String) -> Image {
        Image { id, size: GIB, holders: vec![format!("node-{}", self.0)], ..Default::default() }
    }
}

#[tonic::async_trait]
impl Peer for Simulated {
    async fn describe(&self, _: Request<DescribeRequest>) -> Result<Response<NodeReport>, Status> {
        let pool = PoolReport {
            name: "default".into(),
            id: Some(format!("{:016x}", self.0 + 1)),
            ..Default::default()
        };
        Ok(Response::new(NodeReport { node: format!("node-{}", self.0), pools: vec![pool] }))
    }

    async fn get(&self, request: Request<ImageRequest>) -> Result<Response<Image>, Status> {
        Ok(Response::new(self.image(request.into_inner().id)))
    }

    async fn list(&self, request: Request<ListRequest>) -> Result<Response<Images>, Status> {
        let ListRequest { after, most, .. } = request.into_inner();
        let ids = (1..=VOLUMES_EACH)
            .map(|volume| id_of(self.0, volume))
            .filter(|id| after.as_ref().is_none_or(|after| id > after));
        Ok(Response::new(Images {
            images: ids.take(most as usize).map(|id| self.image(id)).collect(),
        }))
    }
}

pub fn run() {
    let sandbox = Sandbox::with_network();
    crate::rig::run(bowline().arg("certs").arg(sandbox.path("tls")));
    let [authority, certificate, key] = ["ca.crt", "tls.crt", "tls.key"]
        .map(|name| fs::read(sandbox.path("tls/node").join(name)).unwrap());
    let tls = ServerTlsConfig::new()
        .identity(Identity::from_pem(certificate, key))
        .client_ca_root(Certificate::from_pem(authority));
    let files = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit { current: files.maximum, ..files },
    )
    .unwrap();
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let addresses: Vec<_> = (0..NODES).map(|node| format!("127.0.0.1:{}", 10_000 + node)).collect();
    for (node, address) in addresses.iter().enumerate() {
        let _inside = runtime.enter();
        let incoming =
            TcpIncoming::bind(address.parse().unwrap()).unwrap().with_nodelay(Some(true));
        let mut server = tonic::transport::Server::builder().tls_config(tls.clone()).unwrap();
        runtime.spawn(
            server.add_service(PeerServer::new(Simulated(node))).serve_with_incoming(incoming),
        );
    }

    let mut controller = None;
    let start = timed(|| {
        let started = controller.insert(Split::controller(
            &sandbox,
            "controller",
            &addresses,
            &sandbox.path("tls/controller"),
        ));
        eventually("every node", || {
            (started.log().matches("node answers").count() >= NODES).then_some(())
        });
    });
    let controller = controller.unwrap();
    // In pages of the size that the chart gives the attacher.
    let list = timed(|| {
        let mut count = 0;
        let mut token = String::new();
        while count == 0 || !token.is_empty() {
            let page = controller.csi.list_page(1000, &token).unwrap();
            count += page.entries.len();
            token = page.next_token;
        }
        assert_eq!(count, NODES * VOLUMES_EACH);
    });
    let get = |nth: usize| {
        let request = ControllerGetVolumeRequest {
            volume_id: id_of(nth * 7 % NODES, 1 + nth % VOLUMES_EACH),
        };
        timed(|| call!(controller.csi, controller.controller_get_volume(request)).unwrap())
    };
    let route = median((0..2000).map(get).collect());
    let peak = controller.status("VmHWM") / 1024;
    println!("{NODES} nodes are all heard {start:.0} ms after the start");
    println!(
        "listing {} volumes: {list:.0} ms; under 15 s: {}",
        NODES * VOLUMES_EACH,
        verdict(list < 15e3)
    );
    println!("a call to a node and back: {route:.2} ms; under 1 ms: {}", verdict(route < 1.0));
    println!("peak resident: {peak} MiB; under 150: {}", verdict(peak < 150));
}
