//! The process: its socket, start-up checks, signals, logs, and how calls overlap.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::sys::signal::Signal;

use crate::rig::client::Outcome;
use crate::rig::server::bowline;
use crate::rig::split::Split;
use crate::rig::{Code, Csi, MIB, Rig, Sandbox, Server, Volume, eventually, refused};
use crate::{cmd, sh};

/// What `bowline serve` says as it refuses to start.
pub fn fails_to_start(sandbox: &Sandbox, flags: &[&str]) -> String {
    let mut command = bowline();
    command.env("BOWLINE_ENDPOINT", sandbox.path("second.sock"));
    command.env("BOWLINE_POOL", format!("default={}", sandbox.path("second").display()));
    let output = command.arg("serve").args(flags).output().unwrap();
    assert!(!output.status.success());
    String::from_utf8(output.stderr).unwrap()
}

/// A gate in front of mkfs.xfs, so that a stage can be held for as long as a test likes.
struct Gate(PathBuf);

impl Gate {
    fn new(rig: &mut Rig) -> Self {
        let path = rig.sandbox.path("gate");
        let script = format!(
            r#"echo $$ >{0}; while [ -e {0} ]; do sleep 0.02; done; exec $REAL "$@""#,
            path.display()
        );
        rig.server.wrap_program("mkfs.xfs", &script);
        Self(path)
    }

    /// The process that is waiting.
    fn reached(&self) -> u32 {
        eventually("mkfs to start", || fs::read_to_string(&self.0).ok()?.trim().parse().ok())
    }

    fn open(&self) {
        fs::remove_file(&self.0).unwrap();
    }
}

fn give_up_on_stage(volume: &Volume) {
    volume.attach().unwrap();
    Volume { node: volume.node.impatient(Duration::from_millis(500)), ..volume.clone() }
        .stage()
        .unwrap_err();
}

#[test]
fn the_socket_is_private_and_only_a_stale_one_is_replaced() {
    let mut rig = Rig::new();
    assert_eq!(rig.server.socket.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let endpoint = format!("--endpoint=unix://{}", rig.server.socket.display());
    assert!(fails_to_start(&rig.sandbox, &[&endpoint]).contains("another server is listening"));
    Csi::new(&rig.server.socket).probe().unwrap();
    rig.server.restart();
    assert!(rig.server.stop().success() && !rig.server.socket.exists());

    fs::write(&rig.server.socket, "mine").unwrap();
    assert!(fails_to_start(&rig.sandbox, &[&endpoint]).contains("is not a socket"));
    assert_eq!(fs::read(&rig.server.socket).unwrap(), b"mine");
}

#[test]
fn serve_opens_no_tcp_port() {
    let rig = Rig::new();
    assert!(
        !sh!("ss", "--tcp", "--udp", "--all", "--processes")
            .contains(&format!("pid={},", rig.server.pid()))
    );
}

#[test]
fn variables_stand_in_for_flags() {
    let sandbox = Sandbox::new();
    let socket = sandbox.path("new/folder/csi.sock");
    let pools = format!("a={},b={}", sandbox.path("a,1").display(), sandbox.path("b").display());
    let mut command = bowline();
    command
        .arg("serve")
        .env("CSI_ENDPOINT", format!("UNIX://{}", socket.display()))
        .env("BOWLINE_POOL", pools);
    let mut child = command
        .env("BOWLINE_RESERVE", "1 gi,b=99.9 %")
        .env("BOWLINE_LOG_LEVEL", "ERROR")
        .spawn()
        .unwrap();
    let csi = Csi::new(&socket);
    eventually("the server", || csi.probe().ok());
    assert!(
        csi.room(&[("pool", "a")]) > 0
            && csi.room(&[("pool", "b")]) == 0
            && sandbox.path("a,1/pool.json").exists()
    );
    drop(csi);
    sh!("kill", child.id().to_string());
    assert!(child.wait().unwrap().success());
}

#[test]
fn bad_flags_say_what_to_change() {
    let sandbox = Sandbox::new();
    let file = format!("--pool=default={}", env!("CARGO_BIN_EXE_bowline"));
    let cases = [
        ("--pool=/data", "NAME=DIR"),
        ("--pool=a=/x,A=/y", "twice"),
        (&file, "is not a directory"),
        ("--reserve=100m", "ambiguous"),
        ("--reserve=120%", "percentage"),
        ("--reserve=defalt=1Gi", r#"did you mean "default""#),
        ("--overcommit=0.5", "from 1"),
        ("--endpoint=tcp://127.0.0.1:1", "unix:///PATH"),
    ];
    for (flag, words) in cases {
        let error = fails_to_start(&sandbox, &[flag]);
        assert!(error.contains(words), "{flag}: {error}");
    }
}

#[test]
fn start_up_names_what_the_node_lacks() {
    let mut rig = Rig::new();
    let programs = rig.sandbox.path("programs");
    fs::create_dir(&programs).unwrap();
    for program in ["setpriv", "mkfs.ext4"] {
        std::os::unix::fs::symlink(
            sh!("sh", "-c", format!("command -v {program}")),
            programs.join(program),
        )
        .unwrap();
    }
    rig.server.environment = vec![("PATH".into(), programs.display().to_string())];
    rig.server.restart();
    assert!(["xfsprogs", "btrfs-progs"].iter().all(|package| rig.server.log().contains(package)));
    refused(
        rig.claim("one").try_create(),
        Code::FailedPrecondition,
        "install the xfsprogs package",
    );
    rig.claim("one").kind("ext4").up().remove();

    let copy = programs.join("bowline");
    sh!("cp", env!("CARGO_BIN_EXE_bowline"), copy);
    sh!("chmod", "a+rx", rig.sandbox.root());
    let unprivileged = cmd!("setpriv", "--reuid=65534", copy, "serve").output().unwrap();
    assert!(String::from_utf8_lossy(&unprivileged.stderr).contains("need root"));

    // A container's /dev: first without the control device, then as a copy that never gains a node.
    sh!("mount", "-t", "tmpfs", "none", programs);
    sh!("cp", "-a", "/dev/null", "/dev/loop-control", programs);
    sh!("mv", programs.join("loop-control"), programs.join("hidden"));
    sh!("mount", "--bind", programs, "/dev");
    let without_control = fails_to_start(&rig.sandbox, &[]);
    fs::rename("/dev/hidden", "/dev/loop-control").unwrap();
    let with_static_dev = fails_to_start(&rig.sandbox, &[]);
    nix::mount::umount2("/dev", nix::mount::MntFlags::MNT_DETACH).unwrap();
    assert!(without_control.contains("modprobe loop"), "{without_control}");
    assert!(with_static_dev.contains("mount the host's /dev"), "{with_static_dev}");
}

#[test]
fn work_outlives_its_caller_and_keeps_out_only_calls_on_its_own_volume() {
    let mut rig = Rig::new();
    let gate = Gate::new(&mut rig);
    let volume = rig.claim("slow").create();
    give_up_on_stage(&volume);
    gate.reached();
    for outcome in [volume.stage(), volume.unstage(), volume.detach(), volume.delete()] {
        refused(outcome, Code::Aborted, "another call");
    }
    volume.get().unwrap();
    rig.claim("other").kind("ext4").up().remove();
    gate.open();
    eventually("the stage to finish", || volume.publish().ok());
    assert!(rig.server.log().contains("the caller gave up"));
}

#[test]
fn sigterm_waits_for_work_under_way() {
    let mut rig = Rig::new();
    let gate = Gate::new(&mut rig);
    let volume = rig.claim("slow").create();
    give_up_on_stage(&volume);
    gate.reached();
    rig.server.signal(Signal::SIGTERM);
    eventually("the socket to go", || {
        rig.tend();
        (!rig.server.socket.exists()).then_some(())
    });
    gate.open();
    assert!(rig.server.stop().success());
    assert_eq!(rig.sandbox.volume_mounts(), [volume.staging]);
}

#[test]
fn a_child_does_not_outlive_the_driver() {
    let mut rig = Rig::new();
    let gate = Gate::new(&mut rig);
    give_up_on_stage(&rig.claim("slow").create());
    let child = gate.reached();
    rig.server.kill();
    let is_running = || {
        fs::read_to_string(format!("/proc/{child}/stat")).is_ok_and(|stat| !stat.contains(") Z"))
    };
    eventually("the child to die", || (!is_running()).then_some(()));
}

#[test]
fn no_device_is_left_free_with_discard_off_or_left_at_all_after_a_stop() {
    let mut rig = Rig::new();
    let volumes: Vec<_> =
        (0..5).map(|n| rig.claim(&n.to_string()).kind("raw").size(MIB).create()).collect();
    let folder = |device: PathBuf| Path::new("/sys/block").join(device.file_name().unwrap());
    // The inode tells a device from a later one of the same number, which may be another test's.
    let inode = |folder: &Path| {
        folder.metadata().ok().map(|found| std::os::unix::fs::MetadataExt::ino(&found))
    };
    let used: Vec<_> = volumes
        .iter()
        .map(|volume| folder(volume.attach().unwrap()))
        .map(|folder| (inode(&folder), folder))
        .collect();
    volumes.iter().for_each(Volume::remove);
    let left =
        || used.iter().filter(|(was, folder)| inode(folder) == *was).map(|(_, folder)| folder);
    eventually("unbound devices to go", || {
        left().all(|folder| folder.join("loop").exists()).then_some(())
    });
    rig.server.stop();
    eventually("the spares to go", || (left().count() == 0).then_some(()));
}

#[test]
fn each_call_gets_one_log_line_and_secrets_get_none() {
    let sandbox = Sandbox::new();
    let pool = format!("--pool=default={}", sandbox.path("pool").display());
    let server = Server::start(
        &sandbox,
        "server",
        &["serve", &pool, "--log-format=JSON", "--log-level=debug"],
    );
    let mut claim = crate::rig::Claim::new(&server.csi, &sandbox, "one");
    claim.request.secrets.insert("passphrase".into(), "hunter2".into());
    let volume = claim.create();
    let error = volume.stage().unwrap_err();

    let lines: Vec<serde_json::Value> =
        server.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let of = |method: &str| {
        lines.iter().filter(|line| line["span"]["method"] == method).collect::<Vec<_>>()
    };
    let ([create], [stage]) = (&of("CreateVolume")[..], &of("NodeStageVolume")[..]) else {
        panic!("{lines:#?}")
    };
    assert!(
        create["code"] == "Ok" && create["span"]["subject"] == "one" && create["ms"].is_number()
    );
    assert!(
        stage["code"] == "FailedPrecondition"
            && stage["span"]["subject"] == *volume.id
            && stage["error"] == error.message()
    );
    const NO_MATCH: i32 = 1;
    let search =
        cmd!("grep", "-r", "--devices=skip", "--exclude=*.img", "hunter2", sandbox.root()).status();
    assert_eq!(search.unwrap().code(), Some(NO_MATCH));
}

#[test]
fn oversized_requests_are_refused() {
    let rig = Rig::new();
    refused(rig.claim(&"n".repeat(129)).try_create(), Code::InvalidArgument, "the limit is 128");
    refused(
        rig.claim("one").with("mkfsOptions", &" ".repeat(5000)).try_create(),
        Code::InvalidArgument,
        "the limit is 4096",
    );
    refused(rig.claim(&"n".repeat(2 << 20)).try_create(), Code::OutOfRange, "too large");
    rig.assert_nothing_left();
    assert!(rig.server.log().len() < 5000);
}

/// Stops a server, which must end by itself and not because its time to drain ran out.
#[track_caller]
fn assert_drains(server: &mut Server) {
    assert!(server.stop().success());
    assert!(!server.log().contains("calls still under way"), "{}", server.log());
}

#[test]
fn sigterm_does_not_wait_for_idle_connections() {
    let mut split = Split::start(Sandbox::with_network(), &[]);
    split.claim("one").kind("raw").size(MIB).on("node-a").create();
    let connect = |server: &Server| {
        let idle = UnixStream::connect(&server.socket).unwrap();
        // Connections are accepted in order, so the idle one has been when this call is answered.
        let deaf = Csi::new(&server.socket);
        deaf.probe().unwrap();
        (idle, deaf)
    };
    let _connections = [&split.controller, &split.nodes[0]].map(connect);
    // Its connection to the peer port stays open, and answers nothing.
    split.controller.signal(Signal::SIGSTOP);
    assert_drains(&mut split.nodes[0]);
    split.controller.signal(Signal::SIGCONT);
    assert_drains(&mut split.controller);
}

#[test]
fn a_call_under_way_at_sigterm_gets_its_answer() {
    let mut rig = Rig::new();
    let gate = Gate::new(&mut rig);
    let volume = rig.claim("slow").create();
    volume.attach().unwrap();
    let _idle = UnixStream::connect(&rig.server.socket).unwrap();
    std::thread::scope(|scope| {
        let stage = scope.spawn(|| volume.stage());
        gate.reached();
        rig.server.signal(Signal::SIGTERM);
        eventually("the socket to close", || UnixStream::connect(&rig.server.socket).err());
        gate.open();
        stage.join().unwrap().unwrap();
    });
    assert_drains(&mut rig.server);
}

#[test]
fn a_stopping_controller_lets_go_of_calls_that_wait_for_a_transfer() {
    let mut split = Split::start(Sandbox::with_network(), &[]);
    let volume = split.claim("one").kind("raw").size(16 * MIB).follows().on("node-a").up();
    volume.write(1).unwrap();
    volume.down();
    let restore = split
        .claim("copy")
        .kind("raw")
        .size(16 * MIB)
        .on("node-b")
        .from(&volume.snapshot("snap").unwrap());
    let there = split.on(1, &volume);
    let calls: [&(dyn Fn() -> Outcome + Sync); 2] =
        [&|| restore.try_create().map(drop), &|| there.attach().map(drop)];
    for call in calls {
        let failpoint = split.nodes[1].failpoint.clone();
        fs::write(&failpoint, "hold 0").unwrap();
        std::thread::scope(|scope| {
            let held = scope.spawn(call);
            eventually("the copy to begin", || {
                fs::read_to_string(&failpoint).ok()?.starts_with("held").then_some(())
            });
            split.controller.signal(Signal::SIGTERM);
            refused(held.join().unwrap(), Code::Unavailable, "the controller is stopping");
        });
        assert_drains(&mut split.controller);
        fs::remove_file(failpoint).unwrap();
        split.controller.restart();
        eventually("the repeated call", || call().ok());
    }
    there.up();
    there.assert_holds(1);
    restore.up().assert_holds(1);
}
