//! `fencectl test`: runs scenarios.

mod results;

use super::session_options::SessionOptions;
use crate::formats::Format;
use crate::scenario::{self, Runner, Status};
use anyhow::{Result, ensure};
use fence_model::exit_status::{INCONCLUSIVE, UNUSABLE};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use std::path::{Path, PathBuf};
use std::sync::Arc;

#[derive(clap::Args)]
pub struct Args {
    /// A file of scenarios, or a folder of such files
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    #[arg(long, value_enum, default_value_t)]
    format: Format,
    /// The same as `--format json`
    #[arg(long, conflicts_with = "format")]
    json: bool,
    /// Run only the scenarios whose name holds this text
    #[arg(long, value_name = "TEXT")]
    filter: Option<String>,
    /// The policy of scenarios that name none
    #[arg(long, short, value_name = "NAME|FILE", default_value = "default")]
    policy: String,
    /// The user whom commands run as [default: you, or who called sudo]
    #[arg(long, short)]
    user: Option<String>,
    /// Set a variable, or pass one of yours on even if it looks secret
    #[arg(long, short, value_name = "KEY[=VALUE]")]
    env: Vec<String>,
    /// Leave each scenario's home and work folder in place
    #[arg(long)]
    keep: bool,
}

pub fn run(args: Args, socket: &Path) -> Result<i32> {
    let Args { files, format, json, filter, policy, user, env, keep } = args;
    let format = if json { Format::Json } else { format };
    let mut scenarios = Vec::new();
    for file in &files {
        scenarios.extend(scenario::load(file)?);
    }
    if let Some(text) = &filter {
        scenarios.retain(|scenario| scenario.name.contains(text));
        ensure!(!scenarios.is_empty(), "no scenario's name holds `{text}`");
    }
    let options = SessionOptions { user, env, ..SessionOptions::default() };
    let new_session = move |policy: &str, workdir: &Path, home: &Path| {
        let (policy, workdir, home) =
            (Some(policy.into()), Some(workdir.into()), Some(home.into()));
        SessionOptions { policy, workdir, home, ..options.clone() }.request()
    };
    let runner = Arc::new(Runner::new(socket, policy, Box::new(new_session), keep));
    let (mut signals, interrupted) = (Signals::new([SIGINT, SIGTERM, SIGHUP])?, runner.clone());
    let signal =
        std::thread::spawn(move || signals.forever().next().inspect(|_| interrupted.interrupt()));

    let (mut out, mut reports) = (std::io::stdout(), Vec::new());
    for scenario in &scenarios {
        let report = runner.run(scenario);
        if runner.is_interrupted() {
            return Ok(128 + signal.join().ok().flatten().unwrap_or(SIGINT));
        }
        if format == Format::Text {
            results::write_one(&mut out, &report)?;
        }
        reports.push(report);
    }
    results::write_all(&mut out, format, &reports)?;
    Ok(match reports.iter().map(|report| report.status).max() {
        None | Some(Status::Passed) => 0,
        Some(Status::Inconclusive) => INCONCLUSIVE,
        Some(Status::Failed) => 1,
        Some(Status::Error) => UNUSABLE,
    })
}
