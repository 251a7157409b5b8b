//! A real PostgreSQL on the sandbox's loopback.

use std::path::Path;
use std::process::{Child, Command, Stdio};

use super::{eventually, names_in, run};
use crate::sh;

pub struct Postgres {
    server: Child,
}

fn postgres(program: &str) -> Command {
    let versions = Path::new("/usr/lib/postgresql");
    let mut command = Command::new("setpriv");
    command
        .args(["--reuid=postgres", "--regid=postgres", "--clear-groups", "--pdeathsig=QUIT"])
        .current_dir("/");
    command.arg(versions.join(names_in(versions).pop().unwrap()).join("bin").join(program));
    command
}

impl Postgres {
    /// Makes a database with pgbench's tables in two empty folders, and starts it.
    pub fn create(data: &Path, log: &Path, scale: u32) -> Self {
        sh!("chown", "postgres:", data, log);
        run(postgres("initdb")
            .args(["--auth=trust", "--locale=C", "--data-checksums", "-D"])
            .arg(data)
            .arg("-X")
            .arg(log));
        let database = Self::start(data, log);
        run(database.client("pgbench").args([
            "--initialize",
            "--quiet",
            &format!("--scale={scale}"),
        ]));
        database
    }

    pub fn start(data: &Path, log: &Path) -> Self {
        sh!("ln", "-sfn", log, data.join("pg_wal"));
        sh!("rm", "-f", data.join("postmaster.pid"));
        let mut command = postgres("postgres");
        command.arg("-D").arg(data).args(["-h", "127.0.0.1", "-k", ""]);
        let database = Self { server: command.stderr(Stdio::null()).spawn().unwrap() };
        eventually("PostgreSQL", || {
            database.client("pg_isready").output().unwrap().status.success().then_some(())
        });
        database
    }

    pub fn client(&self, program: &str) -> Command {
        let mut command = postgres(program);
        command.env("PGHOST", "127.0.0.1").env("PGUSER", "postgres");
        command
    }

    pub fn ask(&self, query: &str) -> i64 {
        run(self.client("psql").args(["-Atc", query])).parse().unwrap()
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        sh!("kill", "-QUIT", self.server.id().to_string());
        self.server.wait().unwrap();
    }
}
