//! `fence-daemon supervise --fork`: starts the daemon's supervisors, gateways and sidecars.
//!
//! Under systemd it is a service of its own, so that they inherit none of the daemon's hardening. It
//! reads nothing of any session's, and leaves when the daemon closes its socket.

use crate::name_server::OpenNameServer;
use crate::protocol::Channel;
use crate::{launcher, process};
use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

pub const FLAG: &str = "--fork";

/// It comes with the process's three streams, and for a supervisor its cgroup.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Role {
    Supervisor,
    Sidecar,
    Gateway,
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Supervisor => "supervisor",
            Self::Sidecar => "sidecar",
            Self::Gateway => "gateway",
        }
    }
}

/// Its stdin is a unix socket. It fails unless the process has one thread.
pub fn main(open_name_server: OpenNameServer) -> ! {
    let failure = serve(open_name_server).err();
    let told = failure.map(|error| writeln!(io::stderr(), "{error:#}"));
    process::exit(told.is_some().into())
}

fn serve(open_name_server: OpenNameServer) -> Result<()> {
    launcher::prepare_process()?;
    rustix::thread::set_name(c"fence-fork")?;
    // The thread that started it may be one of the daemon's that are above agents.
    if rustix::process::getpriority_process(None)? < 0 {
        rustix::process::setpriority_process(None, 0)?;
    }
    // SAFETY: it runs no code. The kernel then reaps the children.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
    // The daemon may have given up on a start, and closed its pipes.
    process::block_only(&[libc::SIGPIPE])?;
    let mut daemon = Channel::new(io::stdin().as_fd().try_clone_to_owned()?.into());
    loop {
        let (role, mut streams): (Role, Vec<OwnedFd>) = match daemon.receive() {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(()),
            request => request.context("cannot hear from the daemon")?,
        };
        let cgroup = streams.pop_if(|_| role == Role::Supervisor);
        ensure!(streams.len() == 3, "a request needs three streams");
        let forked = match &cgroup {
            // SAFETY: there is one thread.
            Some(cgroup) => unsafe { launcher::fork(cgroup.as_fd()) },
            // SAFETY: as above.
            None => unsafe { process::fork() }.context("cannot fork"),
        };
        match forked {
            Ok(Some(_)) => {}
            Ok(None) => become_child(role, &streams, open_name_server),
            Err(error) => drop(write!(File::from(streams.remove(2)), "{error:#}")),
        }
    }
}

fn become_child(role: Role, streams: &[OwnedFd], open_name_server: OpenNameServer) -> ! {
    let settle = || {
        rustix::stdio::dup2_stderr(&streams[2])?;
        rustix::stdio::dup2_stdout(&streams[1])?;
        rustix::stdio::dup2_stdin(&streams[0])?;
        // SAFETY: this process ends in an exec or in `exit`, and so drops nothing.
        unsafe { process::close_all_but(&[]) }?;
        if role == Role::Supervisor {
            process::block_signals()
        } else {
            process::unblock_signals(&[])
        }
    };
    let error = match settle() {
        Ok(()) if role == Role::Supervisor => launcher::supervise(open_name_server),
        // A new image, so that what parses a session's packets has addresses of its own.
        Ok(()) => Command::new("/proc/self/exe").arg0("fence-daemon").arg(role.name()).exec(),
        Err(error) => error,
    };
    let _ = write!(io::stderr(), "{error}");
    process::exit(1)
}
