//! Runs a child that cannot outlive the driver.
//!
//! `std::process` can arm the death signal only by way of `fork`, which write-protects every page of
//! the driver and so slows the calls that follow. This child borrows the driver's memory until `exec`.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use nix::errno::Errno;
use nix::libc;
use nix::sched::CloneFlags;
use nix::sys::signal::SIGKILL;
use rustix::process::{Pid, WaitOptions, waitpid};

const STACK_SIZE: usize = 64 * 1024;

/// Runs `program` from `PATH` to its end, with both of its output streams going to `output`.
pub fn run(program: &str, arguments: &[&str], output: &File) -> io::Result<ExitStatus> {
    let words = std::iter::once(&program).chain(arguments).map(|word| CString::new(*word));
    let words = words.collect::<Result<Vec<_>, _>>()?;
    let path = CString::new(format!("PATH={}", std::env::var("PATH").unwrap_or_default()))?;
    let (argv, envp) = (pointers(words.iter().map(AsRef::as_ref)), pointers([c"LC_ALL=C", &path]));
    let (input, parent, mut failure) = (File::open("/dev/null")?, nix::unistd::getpid(), None);

    let start = || {
        // The signal comes when this thread ends. The parent may have died before it was armed.
        if nix::sys::prctl::set_pdeathsig(SIGKILL).is_ok() && nix::unistd::getppid() == parent {
            // SAFETY: the descriptors are open, and both lists are of C strings and end in null.
            unsafe {
                libc::dup2(input.as_raw_fd(), 0);
                libc::dup2(output.as_raw_fd(), 1);
                libc::dup2(output.as_raw_fd(), 2);
                libc::execvpe(argv[0], argv.as_ptr(), envp.as_ptr());
            }
        }
        failure = Some(Errno::last());
        127
    };
    let flags = CloneFlags::CLONE_VM | CloneFlags::CLONE_VFORK;
    // SAFETY: this thread is suspended until the child execs or exits, so all that it borrows stays
    // valid. The child makes only system calls, allocates nothing, and needs far less stack than this.
    let child = unsafe { nix::sched::clone(Box::new(start), &mut vec![0; STACK_SIZE], flags, Some(libc::SIGCHLD)) }?;

    let ended = rustix::io::retry_on_intr(|| waitpid(Pid::from_raw(child.as_raw()), WaitOptions::empty()))?;
    match (failure, ended) {
        (None, Some((_, status))) => Ok(ExitStatus::from_raw(status.as_raw())),
        (failure, _) => Err(failure.unwrap_or(Errno::ECHILD).into()),
    }
}

fn pointers<'a>(strings: impl IntoIterator<Item = &'a CStr>) -> Vec<*const libc::c_char> {
    strings.into_iter().map(CStr::as_ptr).chain([std::ptr::null()]).collect()
}
