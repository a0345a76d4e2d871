//! A supervisor's first steps: it reads its session's description, confines it, and says how that went.

use super::amending::Amending;
use super::host_handles::{HostHandles, open_folder};
use super::name_server::OpenNameServer;
use super::process;
use super::serve::Supervisor;
use super::spec::{Ready, Spec};
use super::{confine, log_file, privileges};
use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Resource, Rlimit};
use rustix::thread::UnshareFlags;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};

/// `fence-daemon supervise`: starts one supervisor without a fork server. That prints a
/// `Result<Ready, String>` for the [`Spec`] on stdin, both as JSON.
pub fn main(open_name_server: OpenNameServer) -> ! {
    let start = || {
        prepare_process()?;
        let spec = read_spec()?;
        // SAFETY: there is one thread.
        if unsafe { fork(open_folder(&spec.supervisor_cgroup)?.as_fd()) }?.is_none() {
            run(Ok(spec), open_name_server)
        }
        Ok(())
    };
    process::exit(start().map_or_else(|error| run(Err(error), open_name_server), |()| 0))
}

pub(crate) fn prepare_process() -> Result<()> {
    ensure!(process::has_one_thread()?, "a supervisor must be started before any thread is");
    // SAFETY: there is no other thread, and no caller returns to whoever opened them.
    unsafe { process::close_all_but(&[]) }?;
    log_file::install();
    Ok(process::block_signals()?)
}

/// `None` in the child, which is to be the supervisor.
///
/// # Safety
/// As for [`process::fork`].
pub(crate) unsafe fn fork(cgroup: BorrowedFd) -> Result<Option<Pid>> {
    // SAFETY: the caller has seen to the locks.
    unsafe { process::fork_into(cgroup, libc::CLONE_NEWPID | libc::CLONE_NEWIPC) }
        .context("cannot make the session's PID and IPC namespaces")
}

/// In the child of [`fork`].
pub(crate) fn supervise(open_name_server: OpenNameServer) -> ! {
    run(read_spec(), open_name_server)
}

fn read_spec() -> Result<Spec> {
    let text = io::read_to_string(io::stdin())?;
    serde_json::from_str(&text).context("cannot read the session's description")
}

fn run(spec: Result<Spec>, open_name_server: OpenNameServer) -> ! {
    let Ok(answer) = io::stdout().as_fd().try_clone_to_owned() else { process::exit(1) };
    let (supervisor, report) = match spec.and_then(|it| become_supervisor(it, open_name_server)) {
        Ok((supervisor, ready)) => (Some(supervisor), Ok(ready)),
        Err(error) => (None, Err(format!("{error:#}"))),
    };
    let line = serde_json::to_string(&report).unwrap_or_default() + "\n";
    let told = File::from(answer).write_all(line.as_bytes());
    // The kernel takes a while over a filter, in which the daemon can do its part.
    if let (Some(supervisor), Ok(())) = (supervisor, told) {
        match privileges::seal_supervisor() {
            Ok(()) => supervisor.serve(),
            Err(error) => supervisor.refuse_first_caller(error),
        }
    }
    process::exit(1)
}

fn become_supervisor(spec: Spec, open_name_server: OpenNameServer) -> Result<(Supervisor, Ready)> {
    let host = HostHandles::open(&spec)?;
    let pid = host.pid_of(rustix::process::getpid()).context("cannot find its own pid")?;
    let resolver = open_name_server(&spec).context("cannot start the session's resolver")?;
    // SAFETY: there is one thread.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }
        .context("cannot make the session's mount namespace")?;
    rustix::process::setsid()?;
    rustix::thread::set_name(c"fence-session")?;
    let null = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    // A full disk is no reason to refuse the session.
    rustix::stdio::dup2_stderr(host.open_log().unwrap_or(null))?;
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;

    let amending = Amending::open(&spec).context("cannot open the session's grants")?;
    let hold = |_| super::gatehouse::open_lifeline(&spec.folder, rustix::fs::OFlags::WRONLY);
    let lifeline = spec.gateway_ca.as_ref().map(hold).transpose().context("its gateway is gone")?;
    let confinement = confine::enter(&spec)?;
    super::trust::install(&spec)?;
    privileges::restrict_supervisor()?;
    let (resolver_port, abstract_sockets_scoped) =
        (resolver.port(), confinement.abstract_sockets_scoped());
    let assessment = confinement.assessment().clone();
    let (redacted_files, warnings) = (confinement.redacted_files(), confinement.warnings.clone());
    let supervisor = Supervisor::new(spec, host, resolver, confinement, amending, lifeline)?;
    let status = supervisor.status().clone();
    Ok((
        supervisor,
        Ready {
            pid,
            resolver_port,
            abstract_sockets_scoped,
            assessment,
            status,
            redacted_files,
            warnings,
        },
    ))
}
