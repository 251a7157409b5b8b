//! Runs a child that cannot outlive the driver, and that gets none of its descriptors.
//!
//! `std::process` can arm the death signal only by way of `fork`, which write-protects every page
//! of the driver and so slows the calls that follow. This child borrows the driver's memory until
//! `exec`.
//!
//! A child has to close the descriptors that it inherits, and closing one on FUSE waits for the
//! server, so one hung pool would stop mkfs in all. Children are therefore started by a thread that
//! has none.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::{LazyLock, mpsc};

use nix::errno::Errno;
use nix::libc;
use nix::sched::CloneFlags;
use nix::sys::signal::SIGKILL;
use rustix::process::{Pid, WaitOptions, waitpid};

const STACK_SIZE: usize = 64 * 1024;

/// A child, and why it could not become the program, if it could not.
type Started = (Option<Pid>, Option<Errno>);

struct Order {
    words: Vec<CString>,
    output: String,
    answer: mpsc::Sender<io::Result<Started>>,
}

static STARTER: LazyLock<mpsc::Sender<Order>> = LazyLock::new(|| {
    let (sender, orders) = mpsc::channel::<Order>();
    std::thread::spawn(move || {
        // SAFETY: this closes only the thread's own copies, and it uses no descriptor but those
        // that it opens.
        unsafe {
            libc::syscall(libc::SYS_close_range, 3, libc::c_uint::MAX, libc::CLOSE_RANGE_UNSHARE)
        };
        orders
            .into_iter()
            .for_each(|order| _ = order.answer.send(start(&order.words, &order.output)));
    });
    sender
});

/// Runs `program` from `PATH` to its end, with both of its output streams going to the file at
/// `output`.
pub fn run(program: &str, arguments: &[&str], output: String) -> io::Result<ExitStatus> {
    let words = std::iter::once(&program).chain(arguments).map(|word| CString::new(*word));
    let (words, (answer, answered)) = (words.collect::<Result<_, _>>()?, mpsc::channel());
    _ = STARTER.send(Order { words, output, answer });
    let (child, failure) = answered.recv().map_err(io::Error::other)??;
    match (failure, rustix::io::retry_on_intr(|| waitpid(child, WaitOptions::empty()))?) {
        (None, Some((_, status))) => Ok(ExitStatus::from_raw(status.as_raw())),
        (failure, _) => Err(failure.unwrap_or(Errno::ECHILD).into()),
    }
}

fn start(words: &[CString], output: &str) -> io::Result<Started> {
    let path = CString::new(format!("PATH={}", std::env::var("PATH").unwrap_or_default()))?;
    // In a container, cryptsetup would wait for ever to hear from the host's udev.
    let variables = [c"LC_ALL=C", c"DM_DISABLE_UDEV=1", &path];
    let argv = pointers(words.iter().map(AsRef::as_ref));
    let envp = pointers(variables);
    let input = File::open("/dev/null")?;
    let output = File::options().append(true).open(output)?;
    let parent = nix::unistd::getpid();
    let mut failure = None;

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
    // valid. The child makes only system calls, allocates nothing, and needs far less stack than
    // this.
    let child = unsafe {
        nix::sched::clone(Box::new(start), &mut vec![0; STACK_SIZE], flags, Some(libc::SIGCHLD))
    }?;

    Ok((Pid::from_raw(child.as_raw()), failure))
}

fn pointers<'a>(strings: impl IntoIterator<Item = &'a CStr>) -> Vec<*const libc::c_char> {
    strings.into_iter().map(CStr::as_ptr).chain([std::ptr::null()]).collect()
}
