//! `fencectl report`: prints a session, recording or strace log as one HTML page.

use super::check::Setting;
use crate::client::{Address, Client, session_path, status_of};
use crate::offline::{self, Gap, Judged, Options, ShellStrings};
use anyhow::{Context, Result, ensure};
use fence_model::{Kind, SessionDetail};
use fence_policy::host::load_policies;
use fence_viewer::Report;
use std::io::Write;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Args {
    /// A session's id or name, or anything that `check` reads
    #[arg(value_name = "ID|LOG")]
    run: PathBuf,
    /// Judge a log by this policy [default: a recording's own verdicts, or `default`]
    #[arg(long, short, value_name = "NAME|FILE")]
    policy: Vec<String>,
    #[command(flatten)]
    setting: Setting,
}

pub fn run(args: Args, daemon: &Address) -> Result<i32> {
    let name = args.run.to_string_lossy();
    // A session is often named like a folder, and then it is the session that is meant.
    let is_session = || Client::at(daemon.clone()).session(&name).is_ok();
    let is_log = name == "-" || name.contains('/') || (args.run.exists() && !is_session());
    let page = if is_log {
        of_log(&args)?
    } else {
        ensure!(
            args.policy.is_empty(),
            "there is no file `{name}`, and --policy is for logs; to judge a session again, use \
             `fencectl events ID --json | fencectl report - --policy POLICY`"
        );
        of_session(&name, daemon).with_context(|| {
            format!("there is no file `{name}`, and it cannot be read as a session")
        })?
    };
    std::io::stdout().write_all(page.as_bytes())?;
    Ok(0)
}

fn of_session(key: &str, daemon: &Address) -> Result<String> {
    let client = crate::launch::reach(daemon)?;
    let id = client.session(key)?.id;
    match client.get_text(&format!("{}/report", session_path(&id))) {
        Err(error) if status_of(&error) == Some(404) => of_events(&client, &id),
        page => page,
    }
}

/// For the daemon of a release that makes no reports.
fn of_events(client: &Client, id: &str) -> Result<String> {
    let mut report = Report::default();
    client.each_event(&format!("session={id}"), |event| {
        report.add(&event);
        Ok(())
    })?;
    // Read last, so that it counts what was lost or has expired meanwhile.
    let SessionDetail { session, expired } = client.get(&session_path(id))?;
    Ok(report.of_session(&session, expired))
}

fn of_log(args: &Args) -> Result<String> {
    let loaded = load_policies(&args.policy)?;
    let keep_verdicts = args.policy.is_empty();
    let options =
        Options { all: true, exits: true, keep_verdicts, ..args.setting.options(&loaded.policy)? };
    let (mut report, mut commands) = (Report::default(), ShellStrings::default());
    let mut recorded_session = None;
    let add = |Judged { mut event, before, .. }: Judged| {
        if before.is_none() && event.kind == Kind::Exit {
            commands.note_exit(&event);
            return Ok(());
        } else if before.is_none() {
            commands.attribute(&mut event).inspect(|start| report.add(start));
        } else if !event.session.is_empty() {
            ensure!(
                *recorded_session.get_or_insert(event.session.clone()) == event.session,
                "{} holds several sessions; `fencectl events ID --json` prints one",
                args.run.display()
            );
        }
        report.add(&event);
        Ok(())
    };
    let summary = offline::read_events(std::slice::from_ref(&args.run), &options, add)?;
    // A recording's losses were among its events.
    let gaps = summary.gaps.events().filter(|gap| gap.op != Gap::Lost.id());
    commands.ends().chain(gaps).for_each(|event| report.add(&event));
    let policy = (recorded_session.is_none() || !keep_verdicts).then_some(&*loaded.name);
    let name = args.run.file_name().filter(|name| *name != "-").unwrap_or("log".as_ref());
    Ok(report.of_file(&name.to_string_lossy(), policy))
}
