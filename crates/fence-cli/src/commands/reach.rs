//! `fencectl reach`: what an agent could do here under a policy, with none running.

use super::setting::Setting;
use crate::dry_run::DryRun;
use crate::reach::{Identity, Reach, Tree, survey};
use anyhow::{Context, Result, ensure};
use fence_model::text::{counted, printable};
use fence_model::{Coverage, Mode};
use rustix::process::{getegid, geteuid, getgroups};
use std::io::{self, Write};
use std::path::Path;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    setting: Setting,
    /// Look for credentials here too, besides the work folder, the homes, /etc and /srv
    #[arg(long, value_name = "DIR")]
    search: Vec<String>,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args, socket: &Path) -> Result<i32> {
    for folder in &args.search {
        ensure!(Path::new(folder).is_dir(), "cannot search {folder}: it is not a folder");
    }
    let (written, policy) = args.setting.compile(socket)?;
    let user = match args.setting.other_user()? {
        Some(user) => Identity {
            overrides_modes: false,
            uid: user.uid(),
            groups: user
                .groups()
                .context("cannot list the user's groups")?
                .iter()
                .map(uzers::Group::gid)
                .collect(),
        },
        None => Identity {
            overrides_modes: false,
            uid: geteuid().as_raw(),
            groups: getgroups()?.into_iter().chain([getegid()]).map(|gid| gid.as_raw()).collect(),
        },
    };
    let reach = survey(&written, &DryRun { policy: &policy, exe: b"" }, &user, &args.search);
    let out = &mut io::stdout().lock();
    match args.json {
        true => writeln!(out, "{}", serde_json::to_string_pretty(&reach)?)?,
        false => print(out, &args.setting.policy.join(" and "), &reach)?,
    }
    Ok(0)
}

fn print(out: &mut impl Write, policy: &str, reach: &Reach) -> io::Result<()> {
    let Reach { mode, workdir, home, .. } = reach;
    let title = format!("Under {policy} in {mode} mode, in {workdir}, with the home {home}");
    writeln!(out, "{}", printable(&title))?;
    if *mode == Mode::Audit {
        writeln!(out, "In this mode, only rules with `always` stop anything.")?;
    }
    let private = reach.private.iter().map(|folder| format!("{folder}  (the session's own)"));
    section(out, "Writable", reach.writable.iter().map(tree).chain(private))?;
    section(out, "Writable, and thrown away at the end", reach.scratch.iter().map(tree))?;
    section(out, "Readable, besides those and but for the deny rules", &reach.readable)?;
    let secrets = reach.credentials.iter().map(|file| format!("{}  ({})", file.path, file.kind));
    section(out, "Readable files that look like credentials", secrets)?;
    let searched = format!("searched by name: {}", reach.searched.join(", "));
    for remark in [&searched].into_iter().chain(&reach.gaps) {
        writeln!(out, "  ({})", printable(remark))?;
    }
    section(out, "Reachable servers on this machine", &reach.sockets)?;
    writeln!(out, "  (closed to it: {})", counted(reach.closed_sockets as u64, "other"))?;
    section(out, "Hosts that it may connect to", &reach.hosts)?;
    section(out, "Addresses that it may listen on", &reach.listen)?;
    section(out, "Secret variables that are passed in", &reach.env)?;
    let rules = |level| reach.coverage.iter().filter(move |(_, held)| **held == level).map(|r| r.0);
    section(
        out,
        "Rules held in part by killing the process after the call",
        rules(Coverage::Killed),
    )?;
    section(out, "Rules that are only detected", rules(Coverage::Detected))
}

fn tree(tree: &Tree) -> String {
    match &tree.except[..] {
        _ if !tree.exists => format!("{}  (not there yet)", tree.path),
        [] => tree.path.clone(),
        rules => format!("{}  (but for what these deny: {})", tree.path, rules.join(", ")),
    }
}

fn section(
    out: &mut impl Write,
    title: &str,
    lines: impl IntoIterator<Item = impl AsRef<str>>,
) -> io::Result<()> {
    writeln!(out, "\n{title}")?;
    let mut lines = lines.into_iter().peekable();
    if lines.peek().is_none() {
        writeln!(out, "  none")?;
    }
    lines.try_for_each(|line| writeln!(out, "  {}", printable(line.as_ref())))
}
