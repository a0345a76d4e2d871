//! `fencectl`: one file for each command or family of commands.

mod call;
mod check;
mod command_list;
mod control;
mod copy;
mod doctor;
mod ephemeral;
mod events;
mod explain;
mod flush;
mod grants;
mod learn;
mod manual;
mod mcp;
mod policy;
mod reach;
mod report;
mod run;
pub mod session_options;
mod sessions;
mod setting;
mod table;
mod test;

use crate::client::{Address, Remote};
use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use fence_model::DEFAULT_SOCKET;
use fence_model::exit_status::{NOT_STARTED, UNUSABLE};
use fence_model::text::printable;
use std::path::PathBuf;

/// Confine an AI agent's shell, record what it tries, and assert on the record.
#[derive(Parser)]
#[command(name = "fencectl", version, max_term_width = 100)]
pub struct Cli {
    /// The daemon's socket [default: /run/fence/fence.sock]
    #[arg(long, global = true, env = "FENCE_SOCKET", value_name = "PATH")]
    socket: Option<PathBuf>,
    /// Another machine's daemon, as in https://HOST:9477
    #[arg(long, global = true, env = "FENCE_URL", value_name = "URL")]
    url: Option<String>,
    /// With --url: a file that holds that daemon's token
    #[arg(long, global = true, env = "FENCE_TOKEN_FILE", value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// With --url: the certificate to trust [default: the system's authorities]
    #[arg(long, global = true, env = "FENCE_CA_FILE", value_name = "FILE")]
    ca_file: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

// Building every command's arguments would add most of a millisecond to each `run`.
#[derive(Subcommand)]
#[command(defer = true)]
enum Command {
    /// Run a command in a new session
    Run(run::RunArgs),
    /// Start a long-lived session and print its id
    Start(control::StartArgs),
    /// Run a command in a long-lived session
    Exec(run::ExecArgs),
    /// Copy a file or folder into or out of a session
    Cp(copy::Args),
    /// End a session
    Stop(control::EndArgs),
    /// Tag and watch a cgroup that someone else made, and print the session's id
    Attach(control::AttachArgs),
    /// Stop watching an attached cgroup; its processes go on
    Detach(control::EndArgs),
    /// Let a live session do more
    Allow(grants::Args),
    /// Take something away from a live session, and cut its connections
    Revoke(grants::RevokeArgs),
    /// List what was allowed and revoked in a session
    Grants(grants::ListArgs),
    /// Pause every process of a session
    Freeze(control::Target),
    /// Let a frozen session go on
    Thaw(control::Target),
    /// Kill every process of a session, and end it
    Kill(control::EndArgs),
    /// List sessions
    Sessions(sessions::ListArgs),
    /// Summarise one session
    Show(sessions::ShowArgs),
    /// List the agent's commands, with what each did
    Commands(command_list::Args),
    /// Print the record
    Events(Box<events::Args>),
    /// Wait until the exports have sent all that has happened
    Flush(flush::Args),
    /// Print a session's report as one self-contained HTML page
    Report(report::Args),
    /// Give the verdict on one act, and the rule behind it
    Explain(explain::Args),
    /// Check, print or list policies
    Policy(policy::Args),
    /// Judge strace logs or a fence recording against a policy
    Check(check::Args),
    /// Run scenarios and check what they did
    Test(test::Args),
    /// List what an agent could read, write and contact on this machine
    Reach(reach::Args),
    /// Print the narrowest policy under which a session or log is clean
    Learn(learn::Args),
    /// Show an ephemeral session's changes
    Diff(ephemeral::DiffArgs),
    /// Write an ephemeral session's changes to the real files
    Apply(ephemeral::ApplyArgs),
    /// Throw an ephemeral session's changes away
    Discard(ephemeral::DiscardArgs),
    /// Serve a fenced shell and its files as MCP tools, on stdio
    Mcp(mcp::Args),
    /// Prove what this machine supports, by trying it
    Doctor(doctor::Args),
    /// Write man pages and shell completions, for packaging
    #[command(hide = true)]
    Manual(manual::Args),
}

/// Runs `fencectl` and returns its exit status. `daemon_usage` is for the daemon's man page.
pub fn main(daemon_usage: fn() -> clap::Command) -> i32 {
    let Cli { socket, url, token_file, ca_file, command } = match parse() {
        Ok(cli) => cli,
        Err(error) => return refuse_usage(&error),
    };
    let needs_daemon = !matches!(
        command,
        Command::Explain(_)
            | Command::Policy(_)
            | Command::Check(_)
            | Command::Reach(_)
            | Command::Manual(_)
    );
    let socket = &socket.unwrap_or_else(|| DEFAULT_SOCKET.into());
    let on_error = match command {
        Command::Run(_) | Command::Start(_) | Command::Exec(_) | Command::Attach(_) => NOT_STARTED,
        _ => UNUSABLE,
    };
    let remote = |url: String| {
        let is_local = matches!(
            command,
            Command::Run(_) | Command::Test(_) | Command::Mcp(_) | Command::Doctor(_)
        );
        anyhow::ensure!(
            !is_local,
            "this command needs the daemon's own machine; with --url, use `start` and `exec`"
        );
        let remote = Remote::new(&url, token_file.as_deref(), ca_file.as_deref())?;
        if remote.is_exposed() {
            eprintln!("fence: {} has no TLS, so the token can be read on its way", remote.url);
        }
        Ok(Address::Remote(remote.into()))
    };
    let daemon = match url.filter(|url| !url.is_empty() && needs_daemon).map(remote) {
        Some(Err(error)) => return fail(&error, on_error),
        Some(Ok(remote)) => &{ remote },
        None => &Address::Socket(socket.clone()),
    };
    let result = match command {
        Command::Flush(args) => flush::run(args, daemon),
        Command::Run(args) => run::run(args, socket),
        Command::Exec(args) => run::exec(args, daemon),
        Command::Cp(args) => copy::run(args, daemon),
        Command::Start(args) => control::start(args, daemon),
        Command::Attach(args) => control::attach(args, daemon),
        Command::Stop(args) | Command::Detach(args) => control::end(args, "stop", daemon),
        Command::Allow(args) => grants::allow(args, daemon),
        Command::Revoke(args) => grants::revoke(args, daemon),
        Command::Grants(args) => grants::list(args, daemon),
        Command::Freeze(target) => control::act(target, "freeze", daemon),
        Command::Thaw(target) => control::act(target, "thaw", daemon),
        Command::Kill(args) => control::end(args, "kill", daemon),
        Command::Sessions(args) => sessions::list(args, daemon),
        Command::Show(args) => sessions::show(args, daemon),
        Command::Commands(args) => command_list::run(args, daemon),
        Command::Events(args) => events::run(*args, daemon),
        Command::Report(args) => report::run(args, daemon),
        Command::Explain(args) => explain::run(args, socket),
        Command::Policy(args) => policy::run(args, socket),
        Command::Check(args) => check::run(args),
        Command::Test(args) => test::run(args, socket),
        Command::Reach(args) => reach::run(args, socket),
        Command::Learn(args) => learn::run(args, daemon),
        Command::Diff(args) => ephemeral::diff(args, daemon),
        Command::Apply(args) => ephemeral::apply(args, daemon),
        Command::Discard(args) => ephemeral::discard(args, daemon),
        Command::Mcp(args) => mcp::run(args, socket),
        Command::Doctor(args) => doctor::run(args, socket),
        Command::Manual(args) => manual::run(args, [(Cli::command(), "1"), (daemon_usage(), "8")]),
    };
    result.unwrap_or_else(|error| fail(&error, on_error))
}

/// Of `--socket` and `--url`, an option beats the other's variable.
fn parse() -> Result<Cli, clap::Error> {
    let given = Cli::command().try_get_matches()?;
    let is_option = |name| given.value_source(name) == Some(ValueSource::CommandLine);
    let cli = Cli::from_arg_matches(&given)?;
    match (is_option("socket"), is_option("url")) {
        (true, true) => {
            Err(Cli::command()
                .error(ErrorKind::ArgumentConflict, "give --socket or --url, not both"))
        }
        (true, false) => Ok(Cli { url: None, ..cli }),
        (false, _) => Ok(cli),
    }
}

/// For `run` and `exec`, clap's status 2 would pass for the command's own.
fn refuse_usage(error: &clap::Error) -> i32 {
    let _ = error.print();
    let parsed = Cli::command().ignore_errors(true).try_get_matches().ok();
    match parsed.as_ref().and_then(|parsed| parsed.subcommand_name()) {
        Some("run" | "exec" | "start" | "attach") if error.use_stderr() => NOT_STARTED,
        _ => error.exit_code(),
    }
}

fn fail(error: &anyhow::Error, status: i32) -> i32 {
    let mut causes = error.chain().filter_map(|cause| cause.downcast_ref::<std::io::Error>());
    if status == UNUSABLE && causes.any(|cause| cause.kind() == std::io::ErrorKind::BrokenPipe) {
        // Whoever read our output has seen enough, as with `| head`.
        return 128 + libc::SIGPIPE;
    }
    let message = format!("{error:#}");
    let lines: Vec<_> = message.lines().map(printable).collect();
    eprintln!("fence: {}", lines.join("\n"));
    status
}
