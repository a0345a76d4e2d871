//! `fencectl learn`: prints the narrowest policy under which a run is clean.

use super::check::Setting;
use crate::client::{Address, session_path};
use crate::offline::learn::Learner;
use crate::offline::{self, Gaps, Judged, Options, Summary};
use anyhow::{Context, Result};
use fence_model::SessionDetail;
use fence_model::text::counted;
use fence_policy::host::{load_policies, load_policy};
use std::io::Write;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Args {
    /// A session's id or name, or anything that `check` reads
    #[arg(required = true, value_name = "ID|LOG")]
    runs: Vec<PathBuf>,
    /// The policy to extend; several add up
    #[arg(long, short, default_value = "default", value_name = "NAME|FILE")]
    policy: Vec<String>,
    #[command(flatten)]
    setting: Setting,
}

pub fn run(args: Args, daemon: &Address) -> Result<i32> {
    let base = load_policies(&args.policy)?;
    let options = Options { grants: true, ..args.setting.options(&base.policy)? };
    let is_log = |run: &PathBuf| run == "-" || run.exists() || run.to_string_lossy().contains('/');
    let (logs, sessions): (Vec<_>, Vec<_>) = args.runs.into_iter().partition(is_log);
    let (mut learner, mut gaps) = (Learner::default(), Gaps::default());
    let mut learn = |judged: Judged| learner.add(&judged);
    gaps.merge(offline::read_events(&logs, &options, &mut learn)?.gaps);
    for id in sessions.iter().map(|id| id.to_string_lossy()) {
        let summary = read_session(daemon, &id, &options, &mut learn).with_context(|| {
            format!("there is no file `{id}`, and it cannot be read as a session")
        })?;
        gaps.merge(summary.gaps);
    }
    gaps.lines().for_each(|line| eprintln!("fence: not learnt from: {line}"));
    if !gaps.is_empty() {
        eprintln!("fence: inconclusive: the run may need more than this policy allows");
    }
    if learner.denials > 0 {
        let violations = counted(learner.denials, "violation");
        eprintln!("fence: the policy leaves {violations} of deny rules, listed in its comments");
    }
    let entry = |given: String| {
        let file = load_policy(&given).ok().and_then(|loaded| loaded.files.into_iter().next());
        file.map_or(given, |file| file.to_string_lossy().into())
    };
    let extends: Vec<_> = args.policy.into_iter().map(entry).collect();
    std::io::stdout().write_all(learner.finish_over(&extends, &gaps).as_bytes())?;
    Ok(0)
}

fn read_session(
    daemon: &Address,
    id: &str,
    options: &Options,
    each: impl FnMut(Judged) -> Result<()>,
) -> Result<Summary> {
    let client = crate::launch::reach(daemon)?;
    let SessionDetail { session, expired } = client.get(&session_path(id))?;
    let filter = format!("session={}", session.id);
    offline::read_session(
        (session, expired),
        |take| client.each_event(&filter, take),
        options,
        each,
    )
}
