//! The process that a session's gateway runs in. What it serves is `fence-gateway`'s business.
//!
//! It is no child of the supervisor's, so no process of the session ever has a secret in its memory.

use crate::host_handles::open_folder;
use crate::{log_file, privileges, process};
use anyhow::{Result, ensure};
use rustix::fs::{Mode, OFlags};
use rustix::process::{DumpableBehavior, Resource, Rlimit};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

const LIFELINE: &str = "lifeline";

/// Reads a job on stdin, prints what `start` makes of it as a `Result<_, String>`, both as JSON, and exits.
pub fn main<Job: serde::de::DeserializeOwned, Started: serde::Serialize>(
    start: fn(Job) -> Result<Started>,
) -> ! {
    let work = || {
        ensure!(process::has_one_thread()?, "a gateway must be started before any thread is");
        rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        // SAFETY: there is no other thread, and this never returns to whoever opened them.
        unsafe { process::close_all_but(&[]) }?;
        log_file::install();
        let job = serde_json::from_reader(io::stdin().lock());
        // The error could quote a secret.
        start(job.map_err(|_| anyhow::anyhow!("cannot read the gateway's job"))?)
    };
    let report = work().map_err(|error| format!("{error:#}"));
    let printed = writeln!(io::stdout(), "{}", serde_json::json!(report));
    process::exit(i32::from(report.is_err() || printed.is_err()))
}

/// Forks a child into `cgroup`, with only `kept` open, and runs `serve` there. That must call what it
/// is given, which drops every privilege and runs `sealed`, before it reads a packet. This returns
/// once it has.
pub fn detach(
    cgroup: &Path,
    folder: &Path,
    kept: &[std::os::fd::RawFd],
    sealed: impl FnOnce() -> Result<()>,
    serve: impl FnOnce(Box<dyn FnOnce() -> Result<()> + '_>) -> Result<()>,
) -> Result<()> {
    ensure!(process::has_one_thread()?, "a gateway must be started before any thread is");
    let (cgroup, (mut reader, writer)) = (open_folder(cgroup)?, io::pipe()?);
    // SAFETY: there is one thread.
    if unsafe { process::fork_into(cgroup.as_fd(), 0) }?.is_some() {
        drop(writer);
        let mut answer = String::new();
        reader.read_to_string(&mut answer)?;
        ensure!(answer == "+", "the gateway cannot start: {answer}");
        return Ok(());
    }
    let mut writer = Some(writer);
    let run = || {
        rustix::process::setsid()?;
        rustix::thread::set_name(c"fence-gateway")?;
        let null = File::options().read(true).write(true).open("/dev/null")?;
        rustix::stdio::dup2_stdin(&null)?;
        rustix::stdio::dup2_stdout(&null)?;
        let log = File::options().create(true).append(true).open(folder.join(log_file::NAME));
        rustix::stdio::dup2_stderr(log.unwrap_or(null))?;
        // SAFETY: the caller has them open until `serve` returns.
        let kept = kept.iter().map(|&it| unsafe { BorrowedFd::borrow_raw(it) });
        // SAFETY: the child uses nothing else of its parent's, and exits without dropping it.
        unsafe {
            process::close_all_but(&Vec::from_iter(kept.chain(writer.as_ref().map(AsFd::as_fd))))
        }?;
        let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
        rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
        rustix::process::setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
        privileges::forbid_gaining()
    };
    let served = run().and_then(|()| {
        serve(Box::new(|| {
            privileges::restrict_gateway()?;
            sealed()?;
            Ok(writer.take().map_or(Ok(()), |mut it| it.write_all(b"+"))?)
        }))
    });
    match (served, writer) {
        (Err(error), Some(mut writer)) => drop(write!(writer, "{error:#}")),
        (Err(error), None) => log::error!("the gateway has stopped: {error:#}"),
        _ => {}
    }
    process::exit(1)
}

/// A pipe in the session's folder, which comes to its end when the session does.
pub fn make_lifeline(folder: &Path) -> io::Result<OwnedFd> {
    rustix::fs::mkfifoat(rustix::fs::CWD, folder.join(LIFELINE), Mode::RUSR | Mode::WUSR)?;
    open_lifeline(folder, OFlags::RDONLY)
}

pub(crate) fn open_lifeline(folder: &Path, side: OFlags) -> io::Result<OwnedFd> {
    let flags = side | OFlags::NONBLOCK | OFlags::CLOEXEC;
    Ok(rustix::fs::open(folder.join(LIFELINE), flags, Mode::empty())?)
}
