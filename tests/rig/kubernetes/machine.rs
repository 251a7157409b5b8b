//! A make-believe machine: namespaces and cgroups of its own, over a read-only view of this one.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use crate::rig::{eventually, run};
use crate::{cmd, sh};

/// What kubelet insists on setting. It gets plain files, so nothing changes on the real machine.
const SYSCTLS: [(&str, &str); 6] = [
    ("vm/overcommit_memory", "1"),
    ("vm/panic_on_oom", "0"),
    ("kernel/panic", "10"),
    ("kernel/panic_on_oops", "1"),
    ("kernel/keys/root_maxkeys", "1000000"),
    ("kernel/keys/root_maxbytes", "25000000"),
];

/// A mounted cgroup hierarchy, and the machine's cgroup in it.
struct Cgroup {
    mount_point: PathBuf,
    /// The controllers, or nothing for cgroup v2.
    controllers: String,
    folder: PathBuf,
}

pub struct Machine {
    /// Its PID 1, as this namespace numbers it.
    pub pid: String,
    launcher: Child,
    cgroups: Vec<Cgroup>,
    home: PathBuf,
}

impl Machine {
    /// `home/var` is the machine's `/var`, and lasts. `shared` appears at `/run/shared`, and
    /// `target` at `/run/target`.
    pub fn boot(home: &Path, shared: &Path) -> Self {
        let cgroups = make_cgroups();
        let mut launcher = in_cgroups(&cgroups);
        launcher.args([
            "setpriv",
            "--pdeathsig=KILL",
            "unshare",
            "--mount",
            "--uts",
            "--ipc",
            "--net",
            "--cgroup",
            "--pid",
        ]);
        let launcher = launcher
            .args(["--kill-child", "bash", "-c", "while :; do sleep 1h & wait; done"])
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let children = format!("/proc/{0}/task/{0}/children", launcher.id());
        let is_init = |pid: &String| {
            fs::read_to_string(format!("/proc/{pid}/cmdline"))
                .is_ok_and(|line| line.starts_with("bash"))
        };
        let pid = eventually("the machine's init", || {
            fs::read_to_string(&children).ok()?.split(' ').map(String::from).find(is_init)
        });
        let machine = Self { pid, launcher, cgroups, home: home.into() };
        machine.mount_filesystems(shared);
        machine
    }

    fn mount_filesystems(&self, shared: &Path) {
        let root = self.home.join("root");
        fs::create_dir_all(&root).unwrap();
        let mount = |options: &[&str], source: &Path, target: &str| {
            run(self
                .command("mount")
                .args(options)
                .arg(source)
                .arg(root.join(target.trim_start_matches('/'))));
        };
        let fresh = |kind: &str, options: &str, target: &str| {
            mount(&["--mkdir", "-t", kind, "-o", options], Path::new(kind), target)
        };
        let text = |value: &str, target: &str| {
            let file = self.home.join(target.replace('/', "-"));
            fs::write(&file, format!("{value}\n")).unwrap();
            mount(&["--bind"], &file, target);
        };

        mount(&["--bind", "-oro"], Path::new("/"), "");
        mount(&["--rbind"], &self.home.join("var"), "var");
        mount(&["--bind"], Path::new("/dev"), "dev");
        for (kind, target) in [
            ("tmpfs", "run"),
            ("tmpfs", "tmp"),
            ("tmpfs", "dev/shm"),
            ("devpts", "dev/pts"),
            ("proc", "proc"),
            ("sysfs", "sys"),
        ] {
            fresh(kind, "rw", target);
        }
        mount(&["--mkdir", "--bind", "-oro"], shared, "run/shared");
        mount(
            &["--mkdir", "--bind", "-oro"],
            &Path::new(env!("CARGO_MANIFEST_DIR")).join("target"),
            "run/target",
        );
        fresh("tmpfs", "mode=755", "sys/fs/cgroup");
        for Cgroup { mount_point, controllers, .. } in &self.cgroups {
            let (kind, options) = if controllers.is_empty() {
                ("cgroup2", "rw")
            } else {
                ("cgroup", controllers.as_str())
            };
            fresh(kind, options, mount_point.to_str().unwrap());
        }

        mount(&["--bind"], &root.join("proc/sys/net"), "proc/sys/net");
        mount(&["--rbind", "-oro"], &root.join("proc/sys"), "proc/sys");
        for (name, value) in
            SYSCTLS.iter().filter(|(name, _)| Path::new("/proc/sys").join(name).exists())
        {
            text(value, &format!("proc/sys/{name}"));
        }
        text(&uuid::Uuid::new_v4().to_string(), "proc/sys/kernel/random/boot_id");

        run(self
            .command("sh")
            .arg("-c")
            .arg(r#"cd "$0" && mkdir run/old && pivot_root . run/old"#)
            .arg(&root));
        run(self.command("umount").args(["--lazy", "/run/old"]));
        run(self.command("mount").args(["--make-rshared", "/"]));
    }

    /// A command that runs on the machine.
    pub fn command(&self, program: &str) -> Command {
        let mut command = in_cgroups(&self.cgroups);
        command.env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
        command.args([
            "nsenter", "--target", &self.pid, "--mount", "--uts", "--ipc", "--net", "--cgroup",
            "--pid", program,
        ]);
        command
    }

    /// Starts a service that is started again whenever it exits, as systemd would, and ends with
    /// the machine.
    pub fn start(&self, program: &str, arguments: &[&str]) {
        let name = program.rsplit('/').next().unwrap();
        let log = File::options()
            .create(true)
            .append(true)
            .open(self.home.join(format!("{name}.log")))
            .unwrap();
        let mut command = self.command("setsid");
        command
            .args(["--fork", "sh", "-c", r#"while :; do "$@"; sleep 1; done"#, "service", program])
            .args(arguments);
        assert!(command.stdout(log.try_clone().unwrap()).stderr(log).status().unwrap().success());
    }

    /// Kills the machine's processes whose command line matches, and asserts that there were some.
    pub fn kill(&self, pattern: &str) {
        run(self.command("pkill").args(["-KILL", "--full", pattern]));
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        sh!("kill", "-KILL", self.pid);
        self.launcher.wait().unwrap();
        for cgroup in &self.cgroups {
            let remove = || {
                cmd!("find", cgroup.folder, "-depth", "-type", "d", "-delete")
                    .output()
                    .unwrap()
                    .status
                    .success()
            };
            eventually("the machine's cgroups to empty", || remove().then_some(()));
        }
    }
}

/// A new cgroup below this process's own, in every hierarchy.
fn make_cgroups() -> Vec<Cgroup> {
    let name = format!("bowline-{}", uuid::Uuid::new_v4().simple());
    let mounts = sh!(
        "findmnt",
        "--raw",
        "--noheadings",
        "--types=cgroup,cgroup2",
        "--output=TARGET,FSTYPE,FS-OPTIONS"
    );
    let make = |membership: &str| {
        let [_, controllers, own] = membership.splitn(3, ':').collect::<Vec<_>>()[..] else {
            return None;
        };
        let serves = |fields: &Vec<&str>| match controllers.split(',').next() {
            Some("") => fields[1] == "cgroup2",
            first => fields[2].split(',').any(|option| Some(option) == first),
        };
        let mount_point =
            PathBuf::from(mounts.lines().map(|line| line.split(' ').collect()).find(serves)?[0]);
        let parent = mount_point.join(own.trim_start_matches('/'));
        let folder = parent.join(&name);
        fs::create_dir(&folder).unwrap();
        for setting in
            ["cpuset.cpus", "cpuset.mems"].iter().filter(|_| controllers.contains("cpuset"))
        {
            fs::write(folder.join(setting), fs::read(parent.join(setting)).unwrap()).unwrap();
        }
        Some(Cgroup { mount_point, controllers: controllers.into(), folder })
    };
    fs::read_to_string("/proc/self/cgroup").unwrap().lines().filter_map(make).collect()
}

/// A command line that joins the cgroups, and then becomes the words that follow.
fn in_cgroups(cgroups: &[Cgroup]) -> Command {
    let mut command = Command::new("sh");
    command.args([
        "-ec",
        r#"while [ "$1" != -- ]; do echo $$ >"$1/cgroup.procs"; shift; done; shift; exec "$@""#,
        "join",
    ]);
    command.args(cgroups.iter().map(|cgroup| &cgroup.folder)).arg("--");
    command
}
