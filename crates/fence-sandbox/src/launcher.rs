//! `fence-daemon supervise`: starts a supervisor, says how that went, and leaves.

use super::amending::Amending;
use super::host_handles::{HostHandles, open_folder};
use super::name_server::{NameServer, OpenNameServer};
use super::process;
use super::serve::Supervisor;
use super::spec::{Ready, Spec};
use super::{confine, log_file, privileges};
use anyhow::{Context, Result, anyhow, ensure};
use rustix::process::{Resource, Rlimit, WaitOptions};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;

const NAMESPACES: i32 = libc::CLONE_NEWNS | libc::CLONE_NEWPID | libc::CLONE_NEWIPC;

type Report = Result<Ready, String>;

/// Reads a [`Spec`] on stdin, prints a `Result<Ready, String>`, both as JSON, and exits.
pub fn main(open_name_server: OpenNameServer) -> ! {
    let report: Report = launch(open_name_server).map_err(|error| format!("{error:#}"));
    let printed = writeln!(io::stdout(), "{}", serde_json::json!(report));
    process::exit(i32::from(report.is_err() || printed.is_err()))
}

fn launch(open_name_server: OpenNameServer) -> Result<Ready> {
    ensure!(process::has_one_thread()?, "a supervisor must be started before any thread is");
    // SAFETY: there is no other thread, and `main` never returns to whoever opened them.
    unsafe { process::close_all_but(&[]) }?;
    log_file::install();
    process::block_signals()?;
    let text = io::read_to_string(io::stdin())?;
    let spec: Spec =
        serde_json::from_str(&text).context("cannot read the session's description")?;
    drop(text);

    let host = HostHandles::open(&spec)?;
    let resolver = open_name_server(&spec).context("cannot start the session's resolver")?;
    let cgroup = open_folder(&spec.supervisor_cgroup)?;
    let (mut reader, mut writer) = io::pipe()?;
    // SAFETY: it had one thread above, and has started none.
    let forked = unsafe { process::fork_into(cgroup.as_fd(), NAMESPACES) }
        .context("cannot make the session's mount, PID and IPC namespaces")?;
    let Some(pid) = forked else {
        drop((reader, cgroup));
        let started = become_supervisor(spec, host, resolver);
        let report: Report = match &started {
            Ok((_, ready)) => Ok(ready.clone()),
            Err(error) => Err(format!("{error:#}")),
        };
        let told = writer.write_all(serde_json::json!(report).to_string().as_bytes());
        drop(writer);
        // The kernel takes a while over a filter, in which the daemon can do its part.
        if let (Ok((supervisor, _)), Ok(())) = (started, told) {
            match privileges::seal_supervisor() {
                Ok(()) => supervisor.serve(),
                Err(error) => supervisor.refuse_first_caller(error),
            }
        }
        process::exit(1)
    };
    drop(writer);
    let mut answer = Vec::new();
    reader.read_to_end(&mut answer)?;
    let died = |_| Err("the supervisor died while it confined the session".to_owned());
    match serde_json::from_slice::<Report>(&answer).unwrap_or_else(died) {
        Ok(ready) => Ok(Ready { pid: pid.as_raw_pid() as u32, ..ready }),
        Err(why) => {
            // Its cgroup cannot be removed until it has gone.
            rustix::process::waitpid(Some(pid), WaitOptions::empty())?;
            Err(anyhow!(why))
        }
    }
}

fn become_supervisor(
    spec: Spec,
    host: HostHandles,
    resolver: Box<dyn NameServer>,
) -> Result<(Supervisor, Ready)> {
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
            pid: 0,
            resolver_port,
            abstract_sockets_scoped,
            assessment,
            status,
            redacted_files,
            warnings,
        },
    ))
}
