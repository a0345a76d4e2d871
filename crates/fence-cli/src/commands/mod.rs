//! `fencectl`: one file for each command or family of commands.

mod call;
mod check;
mod command_list;
mod control;
mod doctor;
mod ephemeral;
mod events;
mod explain;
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

use clap::{CommandFactory, Parser, Subcommand};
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
    /// End a session
    Stop(control::EndArgs),
    /// Tag and watch a cgroup that someone else made, and print the session's id
    Attach(control::AttachArgs),
    /// Stop watching an attached cgroup; its processes go on
    Detach(control::EndArgs),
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
    /// Serve a fenced shell as an MCP tool, on stdio
    Mcp(mcp::Args),
    /// Prove what this machine supports, by trying it
    Doctor(doctor::Args),
    /// Write man pages and shell completions, for packaging
    #[command(hide = true)]
    Manual(manual::Args),
}

/// Runs `fencectl` and returns its exit status. `daemon_usage` is for the daemon's man page.
pub fn main(daemon_usage: fn() -> clap::Command) -> i32 {
    let Cli { socket, command } = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => return refuse_usage(&error),
    };
    let socket = &socket.unwrap_or_else(|| DEFAULT_SOCKET.into());
    let on_error = match command {
        Command::Run(_) | Command::Start(_) | Command::Exec(_) | Command::Attach(_) => NOT_STARTED,
        _ => UNUSABLE,
    };
    let result = match command {
        Command::Run(args) => run::run(args, socket),
        Command::Exec(args) => run::exec(args, socket),
        Command::Start(args) => control::start(args, socket),
        Command::Attach(args) => control::attach(args, socket),
        Command::Stop(args) | Command::Detach(args) => control::end(args, "stop", socket),
        Command::Freeze(target) => control::act(target, "freeze", socket),
        Command::Thaw(target) => control::act(target, "thaw", socket),
        Command::Kill(args) => control::end(args, "kill", socket),
        Command::Sessions(args) => sessions::list(args, socket),
        Command::Show(args) => sessions::show(args, socket),
        Command::Commands(args) => command_list::run(args, socket),
        Command::Events(args) => events::run(*args, socket),
        Command::Report(args) => report::run(args, socket),
        Command::Explain(args) => explain::run(args, socket),
        Command::Policy(args) => policy::run(args, socket),
        Command::Check(args) => check::run(args),
        Command::Test(args) => test::run(args, socket),
        Command::Reach(args) => reach::run(args, socket),
        Command::Learn(args) => learn::run(args, socket),
        Command::Diff(args) => ephemeral::diff(args, socket),
        Command::Apply(args) => ephemeral::apply(args, socket),
        Command::Discard(args) => ephemeral::discard(args, socket),
        Command::Mcp(args) => mcp::run(args, socket),
        Command::Doctor(args) => doctor::run(args, socket),
        Command::Manual(args) => manual::run(args, [(Cli::command(), "1"), (daemon_usage(), "8")]),
    };
    result.unwrap_or_else(|error| fail(&error, on_error))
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
