//! Finding the daemon, or starting one that leaves when it is idle.

use crate::client::{self, Address, Client};
use anyhow::{Context, Result, bail, ensure};
use fence_model::socket_owner::SocketOwner;
use std::io::{ErrorKind, Read};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

pub use fence_model::exit_status::ALREADY_RUNNING;

/// How long another daemon may take to come up or to leave.
const PATIENCE: Duration = Duration::from_secs(30);
/// How long a daemon that is not started on demand may take to restart.
const RESTART_TIME: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_millis(50);

/// Only a daemon on this machine is started.
pub fn reach(daemon: &Address) -> Result<Client> {
    match daemon {
        Address::Socket(socket) => connect(socket),
        Address::Remote(_) => Ok(Client::at(daemon.clone())),
    }
}

pub fn connect(socket: &Path) -> Result<Client> {
    let name = socket.to_string_lossy();
    ensure!(
        !name.contains("://") && !name.starts_with("unix:"),
        "`{name}` is a URL; --socket and FENCE_SOCKET take the path of a unix socket, and --url a URL"
    );
    let began = Instant::now();
    while is_absent(socket) {
        if awaits_owner(socket, began)? {
            std::thread::sleep(RETRY_PAUSE);
            continue;
        }
        ensure!(
            rustix::process::geteuid().is_root(),
            "no daemon answers at {}, and only root can start one; use sudo, or start the service",
            socket.display()
        );
        if let Some(complaint) = start(socket)? {
            ensure!(began.elapsed() < PATIENCE, "{complaint}");
            std::thread::sleep(RETRY_PAUSE);
        }
    }
    Ok(Client::new(socket))
}

/// Whether the socket is another daemon's, which may be about to come back. One with a config keeps
/// its socket for good, since a daemon without that would drop its attach rules and its retention.
fn awaits_owner(socket: &Path, since: Instant) -> Result<bool> {
    let note = SocketOwner::path_for(socket);
    let Ok(text) = std::fs::read(&note) else { return Ok(false) };
    // A daemon that stops removes its socket, and renews the note.
    let stopped_for = || note.metadata().ok()?.modified().ok()?.elapsed().ok();
    let away_for = stopped_for().filter(|_| !socket.exists()).unwrap_or_default();
    if away_for.max(since.elapsed()) < RESTART_TIME {
        return Ok(true);
    }
    match serde_json::from_slice(&text) {
        Ok(SocketOwner { config: Some(config), .. }) if Path::new(&config).exists() => bail!(
            "the daemon that {config} sets up is not running at {}. Start it; if that fails, its \
             log says why, as in `journalctl -u fence`. Or remove {} to have fencectl start one \
             without that config",
            socket.display(),
            note.display()
        ),
        Ok(SocketOwner { state_dir, .. }) if has_other_sessions(Path::new(&state_dir)) => bail!(
            "the daemon whose sessions are in {state_dir} is not running at {}. Start it, or set \
             FENCE_STATE_DIR to that folder",
            socket.display()
        ),
        _ => Ok(false),
    }
}

/// Whether a daemon that was started on demand would not find the sessions in this state folder.
fn has_other_sessions(state_dir: &Path) -> bool {
    !fence_policy::host::state_folder().canonicalize().is_ok_and(|own| own == state_dir)
        && state_dir.is_absolute()
        && state_dir.join("sessions").read_dir().is_ok_and(|mut all| all.next().is_some())
}

/// Any other trouble is left for the first request to explain.
fn is_absent(socket: &Path) -> bool {
    client::connect(socket, RETRY_PAUSE).is_err_and(|error| {
        matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused)
    })
}

/// Returns once the daemon is ready, or with its complaint if another stood in its way.
fn start(socket: &Path) -> Result<Option<String>> {
    let program = daemon_program();
    let mut command = Command::new(&program);
    command.arg("--on-demand").arg("--socket").arg(std::path::absolute(socket)?);
    command.arg("--state-dir").arg(std::path::absolute(fence_policy::host::state_folder())?);
    command.env_clear().envs(std::env::vars_os().filter(|(name, _)| name == "PATH"));
    command.current_dir("/").stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
    // SAFETY: the closure makes only system calls.
    unsafe { command.pre_exec(leave_the_caller) };
    let mut daemon =
        command.spawn().with_context(|| format!("cannot start {}", program.display()))?;
    // A daemon that is ready turns from this pipe to its log file.
    let mut complaint = String::new();
    daemon.stderr.take().context("the daemon has no stderr")?.read_to_string(&mut complaint)?;
    // One that failed has closed its socket by now.
    if !is_absent(socket) {
        return Ok(None);
    }
    let status = daemon.wait()?;
    // Lines of its log may come first.
    let last_words = complaint.split_once("fence-daemon: ").map_or(&*complaint, |(_, why)| why);
    let complaint = last_words.trim().to_owned();
    match status.code() {
        Some(ALREADY_RUNNING) => Ok(Some(complaint)),
        _ if complaint.is_empty() => bail!("the daemon ended as it started ({status})"),
        _ => bail!("cannot start the daemon: {complaint}"),
    }
}

/// The daemon must keep neither the caller's terminal nor its pipes.
fn leave_the_caller() -> std::io::Result<()> {
    rustix::process::setsid()?;
    // SAFETY: this only marks descriptors.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
    Ok(())
}

/// The one beside this program, or else the one on `PATH`.
fn daemon_program() -> PathBuf {
    let beside = std::env::current_exe().map(|own| own.with_file_name("fence-daemon"));
    beside.ok().filter(|path| path.exists()).unwrap_or_else(|| "fence-daemon".into())
}
