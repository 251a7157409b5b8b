//! The real `bowline` program, as a child process.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::{Csi, Sandbox, eventually};

/// The program that Cargo built, unless `BOWLINE_UNDER_TEST` names another.
pub fn program() -> PathBuf {
    let named = std::env::var_os("BOWLINE_UNDER_TEST").map(PathBuf::from);
    named
        .or(option_env!("CARGO_BIN_EXE_bowline").map(PathBuf::from))
        .expect("set BOWLINE_UNDER_TEST to the program")
}

/// The program, set to die with the thread that starts it.
pub fn bowline() -> Command {
    launched_with(&[])
}

fn launched_with(options: &[String]) -> Command {
    let mut command = Command::new("setpriv");
    command.args(["--pdeathsig", "KILL"]).args(options).arg(program());
    command
}

pub struct Server {
    pub csi: Csi,
    pub socket: PathBuf,
    pub arguments: Vec<String>,
    pub environment: Vec<(String, String)>,
    /// Options for `setpriv`.
    pub launcher: Vec<String>,
    /// See `src/failpoint.rs`.
    pub failpoint: PathBuf,
    log: PathBuf,
    child: Option<Child>,
}

impl Server {
    pub fn start(sandbox: &Sandbox, name: &str, arguments: &[&str]) -> Self {
        let [socket, log, failpoint] =
            ["sock", "log", "failpoint"].map(|end| sandbox.path(&format!("{name}.{end}")));
        let arguments = arguments.iter().map(ToString::to_string).collect();
        let mut server = Self {
            csi: Csi::new(&socket),
            socket,
            arguments,
            environment: Vec::new(),
            launcher: Vec::new(),
            failpoint,
            log,
            child: None,
        };
        server.restart();
        server
    }

    /// Kills the server if it runs, and starts it.
    pub fn restart(&mut self) {
        self.kill();
        let mut command = launched_with(&self.launcher);
        command.args(&self.arguments).arg(format!("--endpoint=unix://{}", self.socket.display()));
        command.envs(self.environment.clone()).env("BOWLINE_FAILPOINT_FILE", &self.failpoint);
        let log = File::options().create(true).append(true).open(&self.log).unwrap();
        let child = self.child.insert(command.stderr(log).spawn().unwrap());
        eventually("the server to answer", || {
            assert!(child.try_wait().unwrap().is_none(), "the server exited");
            self.csi.impatient(std::time::Duration::from_secs(60)).probe().ok()
        });
    }

    pub fn pid(&self) -> u32 {
        self.child.as_ref().unwrap().id()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid().cast_signed()), signal).unwrap();
    }

    pub fn kill(&mut self) {
        if let Some(mut child) = self.child.take() {
            child.kill().unwrap();
            child.wait().unwrap();
        }
    }

    /// Sends SIGTERM and waits.
    pub fn stop(&mut self) -> ExitStatus {
        self.signal(Signal::SIGTERM);
        let mut child = self.child.take().unwrap();
        eventually("the server to drain", || {
            self.csi.tend();
            child.try_wait().unwrap()
        })
    }

    /// Runs a command against this server. Returns what it printed, as an error if it failed.
    pub fn command(&self, words: &[&str]) -> Result<String, String> {
        let output = bowline().args(words).env("BOWLINE_ENDPOINT", &self.socket).output().unwrap();
        let text = |bytes: Vec<u8>| String::from_utf8(bytes).unwrap();
        if output.status.success() {
            Ok(text(output.stdout))
        } else {
            Err(text([output.stdout, output.stderr].concat()))
        }
    }

    /// What a command prints as JSON, whether or not it succeeds.
    #[track_caller]
    pub fn json(&self, words: &[&str]) -> serde_json::Value {
        let text = self.command(words).unwrap_or_else(|text| text);
        serde_json::Deserializer::from_str(&text)
            .into_iter()
            .next()
            .and_then(Result::ok)
            .expect(&text)
    }

    /// All that a command draws on a terminal.
    pub fn on_terminal(&self, words: &str) -> String {
        let line = format!("stty cols 120 rows 40; exec '{}' {words}", program().display());
        let mut script = Command::new("script");
        super::run(
            script
                .args(["-qec", &line, "/dev/null"])
                .env("BOWLINE_ENDPOINT", &self.socket)
                .env("TERM", "xterm"),
        )
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    /// A number from `/proc/PID/status`, such as `VmRSS` (in KiB) or `Threads`.
    pub fn status(&self, field: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let line =
            status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')).unwrap();
        line.split_whitespace().next().unwrap().parse().unwrap()
    }

    /// Restarts the server with a shell script in the place of `program`. In it, `$REAL` is the
    /// real one.
    pub fn wrap_program(&mut self, program: &str, script: &str) {
        let folder = self.socket.with_extension("bin");
        fs::create_dir_all(&folder).unwrap();
        let real = crate::sh!("sh", "-c", format!("command -v {program}"));
        let text = format!("#!/bin/sh\nREAL={real}\n[ \"$1\" = -V ] && exec $REAL -V\n{script}\n");
        // Written by another process: a descriptor of ours could leak into a fork and make it "text
        // busy".
        crate::sh!(
            "sh",
            "-c",
            r#"printf %s "$1" >"$0" && chmod +x "$0""#,
            folder.join(program),
            text
        );
        self.environment = vec![(
            "PATH".into(),
            format!("{}:{}", folder.display(), std::env::var("PATH").unwrap()),
        )];
        self.restart();
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.kill();
        } else if self.child.is_some() {
            assert!(self.stop().success(), "the server did not stop cleanly");
        }
    }
}
