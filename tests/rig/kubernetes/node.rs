//! A Kubernetes node: containerd and kubelet on a machine of its own.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use bowline_csi::block::{LoopNumber, Owner};
use bowline_csi::pool::{self, ImageId, Key};
use serde_json::json;

use super::hub::{BRIDGE, HUB};
use super::machine::Machine;
use crate::rig::sandbox::tear_down;
use crate::rig::{Sandbox, eventually, names_in, run};
use crate::sh;

pub struct Node {
    /// The name that kubelet registers at its next boot.
    pub name: String,
    /// The pool's disk, which the machine has at /var/lib/bowline.
    pub pool: PathBuf,
    /// Where the file server keeps the shared pool, if there is one.
    pub shared_pool: Option<PathBuf>,
    pub home: PathBuf,
    /// How often kubelet reports its status, which is also how soon it mounts an attached volume.
    pub status_interval: &'static str,
    number: usize,
    shared: PathBuf,
    machine: Option<Machine>,
}

impl Node {
    pub fn new(
        sandbox: &Sandbox,
        name: &str,
        number: usize,
        (filesystem, size): (&str, u64),
        shared: &Path,
    ) -> Self {
        let home = sandbox.path(name);
        for folder in ["var/lib/cni-config", "var/log", "var/tmp"] {
            fs::create_dir_all(home.join(folder)).unwrap();
        }
        std::os::unix::fs::symlink("/run", home.join("var/run")).unwrap();
        let pool = home.join("var/lib/bowline");
        fs::create_dir(&pool).unwrap();
        sh!("mount", "--move", sandbox.disk(&format!("{name}-pool"), filesystem, size), pool);
        Self {
            name: name.into(),
            pool,
            shared_pool: None,
            home,
            status_interval: "1s",
            number,
            shared: shared.into(),
            machine: None,
        }
    }

    pub fn machine(&self) -> &Machine {
        self.machine.as_ref().unwrap()
    }

    pub fn boot(&mut self) {
        self.boot_with(|_| {});
    }

    /// `early` runs once the network is up.
    pub fn boot_with(&mut self, early: impl FnOnce(&Self)) {
        let is_first_boot = !self.home.join("var/lib/containerd").exists();
        self.machine = Some(Machine::boot(&self.home, &self.shared));
        self.connect();
        early(self);
        self.write_configuration();
        let machine = self.machine();
        machine.start("containerd", &["--config=/var/lib/containerd.toml"]);
        eventually("containerd", || {
            machine.command("ctr").arg("version").output().unwrap().status.success().then_some(())
        });
        let images = names_in(&Path::new(env!("CARGO_MANIFEST_DIR")).join("target/images"));
        for image in images.iter().filter(|name| is_first_boot && name.ends_with(".tar")) {
            run(machine.command("ctr").args([
                "-n",
                "k8s.io",
                "images",
                "import",
                &format!("/run/target/images/{image}"),
            ]));
        }
        self.start_kubelet();
    }

    fn connect(&self) {
        let machine = self.machine();
        let number = self.number;
        let link = format!("node{}", machine.pid);
        let address = format!("10.200.0.1{number}");
        sh!(
            "ip",
            "link",
            "add",
            link,
            "master",
            BRIDGE,
            "up",
            "type",
            "veth",
            "peer",
            "name",
            "eth0",
            "netns",
            machine.pid
        );
        sh!("ip", "route", "replace", format!("10.244.{number}.0/24"), "via", address);
        sh!("ip", "neighbour", "flush", "all");
        for step in [
            "link set lo up".into(),
            "link set eth0 up".into(),
            format!("address add {address}/24 dev eth0"),
            format!("route add default via {HUB}"),
        ] {
            run(machine.command("ip").args(step.split(' ')));
        }
    }

    fn write_configuration(&self) {
        let write = |name: &str, text: String| {
            fs::write(self.home.join("var/lib").join(name), text).unwrap()
        };
        let containerd = r#"version = 2
            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "localhost/busybox:test"
            restrict_oom_score_adj = true
            disable_apparmor = true
            cni = { bin_dir = "/usr/lib/cni", conf_dir = "/var/lib/cni-config" }"#;
        write("containerd.toml", containerd.into());
        let addresses =
            json!({"type": "host-local", "subnet": format!("10.244.{}.0/24", self.number)});
        let bridge = json!({"type": "bridge", "bridge": "pods", "isDefaultGateway": true, "ipam": addresses});
        write(
            "cni-config/pods.conflist",
            json!({"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]}).to_string(),
        );
        let kubelet = json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
            "cgroupDriver": "cgroupfs", "failSwapOn": false, "resolvConf": "", "clusterDNS": ["10.96.0.10"], "oomScoreAdj": 0,
            "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
            "authorization": {"mode": "AlwaysAllow"},
            "evictionHard": {"memory.available": "10Mi", "nodefs.available": "10Mi", "imagefs.available": "10Mi"},
            "imageGCHighThresholdPercent": 100, "volumePluginDir": "/var/lib/flex", "makeIPTablesUtilChains": false,
            "nodeStatusUpdateFrequency": self.status_interval, "volumeStatsAggPeriod": "2s", "syncFrequency": "5s",
            "kubeAPIQPS": 200, "kubeAPIBurst": 400,
        });
        write("kubelet.json", kubelet.to_string());
    }

    fn start_kubelet(&self) {
        let identity = [
            format!("--kubeconfig=/run/shared/{}.conf", self.name),
            format!("--hostname-override={}", self.name),
        ];
        let address = format!("--node-ip=10.200.0.1{}", self.number);
        let kubelet = "/run/target/tools/conda/kubelet/bin/kubelet";
        self.machine().start(
            kubelet,
            &["--config=/var/lib/kubelet.json", &identity[0], &identity[1], &address],
        );
    }

    /// Every process dies at once, and the loop devices go as they would with the kernel.
    pub fn power_off(&mut self) {
        // A dead machine's network can linger, and would answer for the address that its next boot
        // takes.
        if let Some(machine) = self.machine.take() {
            sh!("ip", "link", "delete", format!("node{}", machine.pid));
        }
        tear_down(Vec::new(), self.devices());
        eventually("the node's loop devices to go", || self.devices().is_empty().then_some(()));
    }

    /// Loop devices over the pool's images, and those stacked on them, lowest first. Paths would
    /// mislead here.
    pub fn devices(&self) -> Vec<PathBuf> {
        let table = sh!("losetup", "--noheadings", "--output=NAME,BACK-MAJ:MIN,BACK-INO");
        let rows: Vec<Vec<_>> =
            table.lines().map(|line| line.split_whitespace().collect()).collect();
        let disk_of = |file: &fs::Metadata| {
            format!("{}:{}", rustix::fs::major(file.dev()), rustix::fs::minor(file.dev()))
        };
        let pool = disk_of(&self.pool.metadata().unwrap());
        let mut found: Vec<PathBuf> = rows
            .iter()
            .filter(|row| row.get(1) == Some(&&*pool))
            .map(|row| row[0].into())
            .collect();
        found.extend(self.shared_devices());
        let mut next = 0;
        while let Some(lower) = found.get(next).map(|device| device.metadata()) {
            let identity =
                lower.map(|node| [disk_of(&node), node.ino().to_string()]).unwrap_or_default();
            found.extend(
                rows.iter().filter(|row| row[1..] == identity).map(|row| PathBuf::from(row[0])),
            );
            next += 1;
        }
        found
    }

    /// Those over the shared pool have its id in their names, and the node's mark.
    fn shared_devices(&self) -> impl Iterator<Item = PathBuf> {
        let pool = self.shared_pool.as_ref().and_then(|folder| pool::id_at(folder).unwrap());
        let is_own = move |number: &LoopNumber| {
            let image = number.backing_name().and_then(|name| ImageId::of_file(&name));
            number.owner() == Some(Owner::new(Key::of(&self.name).hash()))
                && image.is_some_and(|id| Some(id.pool) == pool)
        };
        LoopNumber::all().unwrap().into_iter().filter(is_own).map(LoopNumber::path)
    }

    /// Whatever volumes have left here: files, loop devices and mounts.
    pub fn remains(&self) -> Vec<String> {
        let table = fs::read_to_string(format!("/proc/{}/mountinfo", self.machine().pid)).unwrap();
        let mounts = table.lines().filter(|line| {
            line.contains("kubernetes.io~csi") || line.contains("kubernetes.io/csi")
        });
        let devices = self.devices().into_iter().map(|device| device.display().to_string());
        names_in(&self.pool.join("images"))
            .into_iter()
            .chain(devices)
            .chain(mounts.map(String::from))
            .collect()
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        crate::rig::print_logs_on_failure(&self.home);
        self.power_off();
    }
}
