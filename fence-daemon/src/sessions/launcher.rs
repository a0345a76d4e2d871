//! Starting a session's supervisor, its gateway, or a sidecar, by way of the fork server.

use super::cgroup::Cgroup;
use crate::service::{START_TIME, too_slow_to_start};
use anyhow::{Context, Result, anyhow, bail, ensure};
use fence_sandbox::fork_server::{self, Role};
use fence_sandbox::protocol::Channel;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::fs::File;
use std::io::{self, BufRead, BufReader, PipeReader, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

/// For a fork server to take a request, and to leave.
const PATIENCE: Duration = Duration::from_secs(2);
const MAX_COMPLAINT_BYTES: u64 = 4096;

pub struct Launcher {
    through_systemd: bool,
    server: Mutex<Option<ForkServer>>,
    /// Why the last one has gone, and when that was noticed.
    last_loss: Mutex<Option<(Instant, String)>>,
}

struct ForkServer {
    channel: Channel,
    /// Under systemd, the `systemd-run` that stands for it.
    process: Child,
}

/// A process that waits for its job. It exits if this is dropped first.
pub struct Launch<'a> {
    launcher: &'a Launcher,
    role: Role,
    since: Instant,
    stdin: io::PipeWriter,
    stdout: PipeReader,
    stderr: PipeReader,
}

impl Launcher {
    /// If the fork server cannot be started now, the first session tries again and says why.
    pub fn new(through_systemd: bool) -> Self {
        let server = Mutex::new(ForkServer::start(through_systemd).ok());
        Self { through_systemd, server, last_loss: Mutex::default() }
    }

    /// A supervisor is born in `cgroup`.
    pub fn spawn(&self, role: Role, cgroup: Option<&Cgroup>) -> Result<Launch<'_>> {
        let spawn = || {
            let cgroup = cgroup.map(|it| File::open(&it.0)).transpose()?;
            let ((input, stdin), (stdout, output), (stderr, errors)) =
                (io::pipe()?, io::pipe()?, io::pipe()?);
            let mut given = vec![input.as_fd(), output.as_fd(), errors.as_fd()];
            given.extend(cgroup.as_ref().map(AsFd::as_fd));
            self.send(role, &given)?;
            anyhow::Ok(Launch {
                launcher: self,
                role,
                since: Instant::now(),
                stdin,
                stdout,
                stderr,
            })
        };
        spawn().with_context(|| format!("cannot start a {}", role.name()))
    }

    fn send(&self, role: Role, descriptors: &[BorrowedFd]) -> Result<()> {
        let mut server = self.server.lock();
        if server.as_ref().is_some_and(|it| it.channel.send(&role, descriptors).is_ok()) {
            return Ok(());
        }
        self.bury(server.take());
        let new = ForkServer::start(self.through_systemd)?;
        if new.channel.send(&role, descriptors).is_err() {
            bail!("the fork server did not start: {}", new.end());
        }
        *server = Some(new);
        Ok(())
    }

    fn bury(&self, gone: Option<ForkServer>) {
        if let Some(why) = gone.map(ForkServer::end) {
            log::warn!("the fork server is gone, so the next start gets another: {why}");
            *self.last_loss.lock() = Some((Instant::now(), why));
        }
    }

    /// Why the fork server has gone, if it has since then.
    fn loss_since(&self, since: Instant) -> Option<String> {
        let has_hung_up = |server: &mut ForkServer| {
            is_readable(server.channel.as_fd(), Instant::now()).unwrap_or(false)
        };
        let mut server = self.server.lock();
        self.bury(server.take_if(has_hung_up));
        self.last_loss.lock().clone().filter(|(when, _)| *when >= since).map(|(_, why)| why)
    }

    /// What the fork server has started goes on. A later start gets another.
    pub fn close(&self) {
        self.server.lock().take().map(ForkServer::end);
    }
}

impl ForkServer {
    fn start(through_systemd: bool) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_write_timeout(Some(PATIENCE))?;
        let mut command = if through_systemd { as_service() } else { as_child() };
        command.args(["supervise", fork_server::FLAG]).stdin(OwnedFd::from(theirs));
        let process = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn();
        let program = command.get_program().display();
        let process = process.with_context(|| format!("cannot run {program}"))?;
        Ok(Self { channel: Channel::new(ours), process })
    }

    /// Gives its last words.
    fn end(self) -> String {
        let Self { channel, mut process } = self;
        drop(channel);
        let words = process.stderr.take().map(last_words).unwrap_or_default();
        let _ = process.kill();
        let status = process.wait().map_or_else(|it| it.to_string(), |it| it.to_string());
        if words.is_empty() { status } else { words }
    }
}

impl Launch<'_> {
    /// Returns once the process has answered. `meanwhile` runs as it works on its job.
    pub fn run<Ready: DeserializeOwned>(
        self,
        job: &impl Serialize,
        meanwhile: impl FnOnce(),
    ) -> Result<Ready> {
        let Self { launcher, role, since, stdin, stdout, stderr } = self;
        let (name, deadline) = (role.name(), Instant::now() + START_TIME);
        // If it has gone, its output says why.
        let _ = write_by(stdin, &serde_json::to_vec(job)?, deadline);
        meanwhile();
        if !is_readable(stdout.as_fd(), deadline)? {
            // The fork server itself may be what hangs.
            launcher.close();
            bail!("{}; or else the fork server was, which is now replaced", too_slow_to_start());
        }
        let mut line = String::new();
        BufReader::new(stdout)
            .read_line(&mut line)
            .with_context(|| format!("cannot hear from the {name}"))?;
        if let Ok(answer) = serde_json::from_str::<Result<Ready, String>>(&line) {
            return answer.map_err(|why| anyhow!(why));
        }
        let why = Some(last_words(stderr)).filter(|it| !it.is_empty());
        let why = why.or_else(|| Some(format!("the fork server: {}", launcher.loss_since(since)?)));
        bail!("the {name} did not start: {}", why.as_deref().unwrap_or("it died"))
    }
}

/// A job may be more than a pipe holds.
fn write_by(mut pipe: io::PipeWriter, mut bytes: &[u8], deadline: Instant) -> Result<()> {
    rustix::io::ioctl_fionbio(&pipe, true)?;
    while !bytes.is_empty() {
        ensure!(is_ready(pipe.as_fd(), PollFlags::OUT, deadline)?, "nobody reads the job");
        bytes = &bytes[pipe.write(bytes)?..];
    }
    Ok(())
}

fn is_readable(source: BorrowedFd, deadline: Instant) -> io::Result<bool> {
    is_ready(source, PollFlags::IN, deadline)
}

fn is_ready(end: BorrowedFd, wanted: PollFlags, deadline: Instant) -> io::Result<bool> {
    let mut polled = [PollFd::new(&end, wanted)];
    loop {
        fence_sandbox::process::poll_until(&mut polled, Some(deadline))?;
        if !polled[0].revents().is_empty() || deadline <= Instant::now() {
            return Ok(!polled[0].revents().is_empty());
        }
    }
}

/// What a process that is leaving writes to `pipe`.
fn last_words(pipe: impl Read + AsFd) -> String {
    let (mut pipe, deadline) = (pipe.take(MAX_COMPLAINT_BYTES), Instant::now() + PATIENCE);
    let (mut words, mut piece) = (Vec::new(), [0; 512]);
    while is_readable(pipe.get_ref().as_fd(), deadline).unwrap_or(false)
        && let Ok(length @ 1..) = pipe.read(&mut piece)
    {
        words.extend(&piece[..length]);
    }
    String::from_utf8_lossy(&words).trim().into()
}

/// By way of /proc, since an upgrade may have replaced the file.
fn as_child() -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("fence-daemon").env_clear();
    command
}

/// A child would inherit the daemon's hardening, and hand it to the agent.
fn as_service() -> Command {
    let mut command = Command::new("systemd-run");
    command
        .args(["--pipe", "--wait", "--collect", "--quiet", "--property=KillMode=process"])
        .arg("--description=fence: starts the processes of its sessions")
        .arg(format!("--unit=fence-fork-{}", ulid::Ulid::generate()))
        .arg(format!("/proc/{}/exe", std::process::id()))
        .env_remove("NOTIFY_SOCKET");
    command
}
