//! The control plane, as plain processes in a network namespace with no way out.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use rcgen::{CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use serde_json::json;

use crate::rig::{eventually, print_logs_on_failure, tool};
use crate::{cmd, sh};

/// The hub's address on the nodes' network.
pub const HUB: &str = "10.200.0.1";
/// The API server's service address. The hub answers on it directly, so no kube-proxy is needed.
const SERVICE: &str = "10.96.0.1";
pub const BRIDGE: &str = "hub";

pub struct Hub {
    /// Certificates and kubeconfigs.
    pub folder: PathBuf,
    processes: Vec<Child>,
}

impl Hub {
    /// Moves the calling thread into the hub's network.
    pub fn start(folder: &Path, nodes: &[&str]) -> Self {
        let mut hub = Self::prepare(folder, nodes);
        hub.start_control_plane();
        hub
    }

    /// The same with the API server alone, so that objects stay as a test makes them.
    pub fn start_api_server(folder: &Path) -> Self {
        let mut hub = Self::prepare(folder, &[]);
        hub.serve_api();
        hub
    }

    fn prepare(folder: &Path, nodes: &[&str]) -> Self {
        nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNET).unwrap();
        sh!("ip", "link", "set", "lo", "up");
        // Otherwise it takes the address of a port, and changes it whenever a node comes or goes.
        sh!("ip", "link", "add", BRIDGE, "address", "02:00:00:00:00:01", "up", "type", "bridge");
        sh!("ip", "address", "add", format!("{HUB}/24"), "dev", BRIDGE);
        sh!("ip", "address", "add", SERVICE, "dev", "lo");
        fs::write("/proc/sys/net/ipv4/ip_forward", "1").unwrap();

        fs::create_dir_all(folder).unwrap();
        let hub = Self { folder: folder.into(), processes: Vec::new() };
        hub.write_credentials(nodes);
        hub
    }

    /// The control plane starts again, and remembers nothing.
    pub fn lose_everything(&mut self) {
        self.stop();
        fs::remove_dir_all(self.folder.join("etcd")).unwrap();
        self.start_control_plane();
    }

    fn stop(&mut self) {
        for mut process in self.processes.drain(..).rev() {
            process.kill().unwrap();
            process.wait().unwrap();
        }
    }

    fn serve_api(&mut self) {
        self.spawn(Path::new("etcd"), &["--data-dir=etcd", "--logger=zap", "--log-level=warn"]);
        self.spawn(
            &tool("kube-apiserver"),
            &[
                "--etcd-servers=http://127.0.0.1:2379",
                &format!("--advertise-address={HUB}"),
                "--secure-port=443",
                "--service-cluster-ip-range=10.96.0.0/24",
                "--tls-cert-file=server.crt",
                "--tls-private-key-file=server.key",
                "--token-auth-file=tokens.csv",
                "--authorization-mode=Node,RBAC",
                "--service-account-issuer=https://kubernetes.default.svc",
                "--service-account-key-file=server.crt",
                "--service-account-signing-key-file=server.key",
                "--allow-privileged",
                "--kubelet-preferred-address-types=InternalIP",
            ],
        );
        let is_ready = || {
            self.tool("kubectl").args(["get", "--raw=/readyz"]).output().unwrap().status.success()
        };
        eventually("the API server", || is_ready().then_some(()));
    }

    fn start_control_plane(&mut self) {
        self.serve_api();
        let common = [
            "--kubeconfig=admin.conf",
            "--leader-elect=false",
            "--secure-port=0",
            "--kube-api-qps=500",
            "--kube-api-burst=1000",
        ];
        self.spawn(&tool("kube-scheduler"), &common);
        let own = [
            "--root-ca-file=ca.crt",
            "--service-account-private-key-file=server.key",
            "--flex-volume-plugin-dir=flex",
        ];
        self.spawn(&tool("kube-controller-manager"), &[&common[..], &own].concat());
    }

    fn write_credentials(&self, nodes: &[&str]) {
        let write = |name: &str, text: String| fs::write(self.folder.join(name), text).unwrap();
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        authority.distinguished_name.push(rcgen::DnType::CommonName, "test cluster");
        let authority =
            CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
        let key = KeyPair::generate().unwrap();
        let server = CertificateParams::new([HUB, SERVICE].map(String::from)).unwrap();
        write("ca.crt", authority.pem());
        write("server.crt", server.signed_by(&key, &authority).unwrap().pem());
        write("server.key", key.serialize_pem());

        let mut tokens = String::new();
        let users = nodes.iter().map(|node| (*node, format!("system:node:{node}"), "system:nodes"));
        for (name, user, group) in users.chain([("admin", "admin".into(), "system:masters")]) {
            let token = uuid::Uuid::new_v4().to_string();
            tokens += &format!("{token},{user},{user},{group}\n");
            let config = json!({
                "apiVersion": "v1", "kind": "Config", "current-context": "test",
                "clusters": [{"name": "test", "cluster": {"server": format!("https://{HUB}"), "certificate-authority": "ca.crt"}}],
                "users": [{"name": "test", "user": {"token": token}}],
                "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            });
            write(&format!("{name}.conf"), config.to_string());
        }
        write("tokens.csv", tokens);
    }

    pub fn spawn(&mut self, program: &Path, arguments: &[&str]) {
        let log =
            File::create(self.folder.join(program.file_name().unwrap()).with_extension("log"))
                .unwrap();
        let child = cmd!("setpriv", "--pdeathsig=KILL", program)
            .args(arguments)
            .current_dir(&self.folder)
            .stderr(log)
            .spawn();
        self.processes.push(child.unwrap());
    }

    /// kubectl or helm, as the cluster's administrator.
    pub fn tool(&self, name: &str) -> Command {
        self.as_administrator(Command::new(tool(name)))
    }

    /// A shell that has both on its path.
    pub fn bash(&self) -> Command {
        let mut bash = self.as_administrator(Command::new("/bin/bash"));
        bash.env("PATH", format!("{}:/usr/bin:/bin", tool("kubectl").parent().unwrap().display()));
        bash
    }

    fn as_administrator(&self, mut command: Command) -> Command {
        command
            .env_clear()
            .env("KUBECONFIG", self.folder.join("admin.conf"))
            .env("HOME", &self.folder);
        command
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        print_logs_on_failure(&self.folder);
        self.stop();
    }
}
