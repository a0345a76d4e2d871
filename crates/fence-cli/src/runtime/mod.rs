//! `fence-runtime`: an OCI runtime that edits a container's config, and then becomes runc or crun.
//!
//! It adds fence's syscall filter, and a hook that makes a session of the container before any of
//! its own code runs. If the hook fails, the runtime gives the container up.

mod arguments;
mod bundle;
mod cube;
mod seccomp;

use crate::client::Client;
use anyhow::{Context as _, Result, bail};
use arguments::Arguments;
use fence_model::text::printable;
use fence_model::{CreatedContainer, NewSession, Session};
use fence_policy::{Context, NoSymlinks, host};
use serde::Deserialize;
use std::ffi::OsString;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};

const HOOK: &str = "fence-hook";
const RUNTIMES: [&str; 2] = ["runc", "crun"];
/// An engine may give its runtime no `PATH`.
const USUAL_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const HELP: &str = "\
fence-runtime is an OCI runtime that puts each container under fence. It takes these options, and
passes the others on:

  --fence-policy NAME|FILE  a shipped policy or a policy file [default: container]
  --fence-mode MODE         audit, enforce or kill [default: the policy's mode]
  --fence-runtime PROGRAM   the runtime that does the work [default: runc, or else crun]
  --fence-socket PATH       the daemon's socket [default: $FENCE_SOCKET, or /run/fence/fence.sock]
";

/// Returns only if it fails, or has run as a hook.
pub fn main() -> i32 {
    let given: Vec<OsString> = std::env::args_os().skip(1).collect();
    let done = match &given[..] {
        [first, socket, request] if first == HOOK => attach(socket.as_ref(), request),
        _ => Arguments::parse(&given).and_then(|arguments| run(&arguments)),
    };
    let Err(error) = done else { return 0 };
    let message = printable(&format!("fence: {error:#}")).into_owned();
    eprintln!("{message}");
    // containerd shows only what is in the runtime's log.
    if let Some(log) = arguments::value_of(&given, &["--log"]) {
        let entry = serde_json::json!({"level": "error", "msg": message});
        let log = std::fs::File::options().create(true).append(true).open(log);
        let _ = log.and_then(|mut log| writeln!(log, "{entry}"));
    }
    1
}

fn run(arguments: &Arguments) -> Result<()> {
    let is_up = || {
        let answer = Client::new(&arguments.socket).get_text("/healthz");
        answer.context("a container does not start without the daemon")
    };
    match arguments.command.as_deref() {
        Some("create" | "run") => is_up().and_then(|_| prepare(arguments))?,
        Some("start") => drop(is_up()?),
        Some("restore") => bail!("a checkpoint cannot be restored, since it would have no filter"),
        None if arguments.passed.is_empty()
            || arguments.passed.iter().any(|it| it == "--help" || it == "-h") =>
        {
            println!("{HELP}");
        }
        _ => {}
    }
    let runtime = arguments.runtime.clone().map_or_else(usual_runtime, Ok)?;
    let error = std::process::Command::new(&runtime).args(&arguments.passed).exec();
    Err(error).with_context(|| format!("cannot run {}", runtime.display()))
}

fn usual_runtime() -> Result<PathBuf> {
    let path = format!("{}:{USUAL_PATH}", std::env::var("PATH").unwrap_or_default());
    let folders = || std::env::split_paths(&path).filter(|folder| folder.is_absolute());
    let mut places = RUNTIMES.iter().flat_map(|name| folders().map(move |it| it.join(name)));
    places
        .find(|it| it.is_file())
        .context("there is no runc or crun; name one with --fence-runtime")
}

fn prepare(arguments: &Arguments) -> Result<()> {
    let loaded = host::load_policy(arguments.policy.as_deref().unwrap_or("container"))?;
    let mode = arguments.mode.unwrap_or(loaded.policy.mode);
    let anywhere = Context { workdir: "/".into(), home: "/".into(), mode, ..Context::default() };
    let bound = loaded.policy.bind(&anywhere, &NoSymlinks)?;
    let stopping = bound.denies.iter().filter(|rule| rule.stops(mode));
    let refused_syscalls: Vec<_> = stopping.flat_map(|rule| rule.syscalls.clone()).collect();

    let mut config = bundle::Config::read(&arguments.bundle)?;
    config.restrict(&refused_syscalls, mode)?;
    let created =
        CreatedContainer { rootfs: config.rootfs()?, refused_syscalls, ..Default::default() };
    let mut request = NewSession {
        workdir: config.workdir(),
        home: config.home(),
        mode: arguments.mode,
        created: Some(created),
        ..NewSession::default()
    };
    if arguments.policy.is_some() {
        request.policy_text = (!loaded.files.is_empty()).then(|| loaded.policy.to_toml());
        request.policy = Some(loaded.name);
    }
    let (own, socket) = (std::env::current_exe()?, std::path::absolute(&arguments.socket)?);
    let socket = socket.to_str().context("the socket's path is not UTF-8")?;
    config.set_hook(&own, &[HOOK, socket, &serde_json::to_string(&request)?])?;
    config.write()
}

/// The runtime has made the container's cgroup and mounts, and waits.
fn attach(socket: &Path, request: &OsString) -> Result<()> {
    #[derive(Deserialize)]
    struct State {
        id: String,
        pid: u32,
    }
    let State { id, pid } =
        serde_json::from_reader(std::io::stdin()).context("cannot read the container's state")?;
    let mut request: NewSession = serde_json::from_slice(request.as_encoded_bytes())?;
    request.created = request.created.map(|created| CreatedContainer { id, pid, ..created });
    Client::new(socket).post::<Session>("/v1/sessions", &request).map(drop)
}
