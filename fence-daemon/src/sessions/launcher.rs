//! Starting a session's supervisor, its gateway, or a sidecar.

use crate::service::{START_TIME, too_slow_to_start};
use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::event::{PollFd, PollFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Instant;

/// A process that waits for the session that it is to confine.
pub struct Launcher(Option<Child>, &'static str);

#[derive(Clone, Copy)]
pub enum Role<'a> {
    /// Of the session with this id.
    Supervisor(&'a str),
    Sidecar,
    Gateway,
}

impl Launcher {
    /// Called early, so that the program loads while the daemon prepares the session.
    pub fn spawn(role: Role, through_systemd: bool) -> Result<Self> {
        let (argument, name, id) = match role {
            Role::Supervisor(id) => ("supervise", "supervisor", id.to_owned()),
            Role::Sidecar => ("sidecar", "sidecar", ulid::Ulid::generate().to_string()),
            Role::Gateway => ("gateway", "gateway", ulid::Ulid::generate().to_string()),
        };
        let unit = format!("fence-{name}-{id}");
        let mut command = if through_systemd { as_service(&unit) } else { as_child() };
        command.arg(argument).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        Ok(Self(Some(command.spawn().with_context(|| format!("cannot start a {name}"))?), name))
    }

    /// Returns once the session is confined and its supervisor listens. `meanwhile` runs as it does so.
    pub fn launch<Ready: DeserializeOwned>(
        mut self,
        spec: &impl Serialize,
        meanwhile: impl FnOnce(),
    ) -> Result<Ready> {
        let launcher = self.0.as_mut().context("the launcher has gone")?;
        let (mut stdin, stdout) =
            launcher.stdin.take().zip(launcher.stdout.take()).context("it has no pipes")?;
        // If it has gone, its output says why.
        let _ = stdin.write_all(&serde_json::to_vec(spec)?);
        drop(stdin);
        meanwhile();
        let (mut answer, deadline) =
            ([PollFd::new(&stdout, PollFlags::IN)], Instant::now() + START_TIME);
        while answer[0].revents().is_empty() {
            ensure!(Instant::now() < deadline, too_slow_to_start());
            fence_sandbox::process::poll_until(&mut answer, Some(deadline))?;
        }
        let mut line = String::new();
        BufReader::new(stdout)
            .read_line(&mut line)
            .with_context(|| format!("cannot hear from the {}", self.1))?;
        if let Ok(answer) = serde_json::from_str::<Result<Ready, String>>(&line) {
            return answer.map_err(|why| anyhow!(why));
        }
        let output = self.0.take().context("the launcher has gone")?.wait_with_output()?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        bail!("the {} did not start ({}): {}", self.1, output.status, complaint.trim())
    }
}

impl Drop for Launcher {
    /// The launcher exits once its stdin is closed. Another thread reaps it.
    fn drop(&mut self) {
        if let Some(launcher) = self.0.take() {
            let _ = std::thread::Builder::new().spawn(|| launcher.wait_with_output());
        }
    }
}

/// By way of /proc, since an upgrade may have replaced the file.
fn as_child() -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("fence-daemon").env_clear();
    command
}

/// A child would inherit the daemon's hardening, and hand it to the agent.
fn as_service(unit: &str) -> Command {
    let mut command = Command::new("systemd-run");
    command
        .args(["--pipe", "--wait", "--collect", "--quiet", "--property=KillMode=process"])
        .arg(format!("--unit={unit}"))
        .arg(format!("/proc/{}/exe", std::process::id()))
        .env_remove("NOTIFY_SOCKET");
    command
}
