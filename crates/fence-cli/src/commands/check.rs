//! `fencectl check`: judges strace logs and recordings.

mod findings;
mod meter;

use crate::formats::Format;
use crate::offline::{self, Options, Summary};
use anyhow::{Context, Result};
use fence_model::Conclusion;
use fence_model::text::{counted, printable};
use fence_policy::Policy;
use fence_policy::host::load_policies;
use findings::Findings;
use meter::Meter;
use std::io::{BufWriter, IsTerminal, Write};
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
pub struct Args {
    /// An strace log, a folder of `strace -ff` files or a fence recording; `-` is stdin
    #[arg(required = true, value_name = "LOG")]
    logs: Vec<PathBuf>,
    /// A shipped policy's name, or a file; several add up [default: default]
    #[arg(long, short, value_name = "NAME|FILE")]
    policy: Vec<String>,
    #[command(flatten)]
    setting: Setting,
    #[arg(long, value_enum, default_value_t)]
    format: Format,
    /// The same as `--format json`
    #[arg(long, conflicts_with = "format")]
    json: bool,
    /// Print allowed acts too, in text and JSON
    #[arg(long)]
    all: bool,
}

// Where a log was made. A doc comment here would become the command's summary.
#[derive(clap::Args)]
pub struct Setting {
    /// The folder in which the run started [default: a recording's own, or the current one]
    #[arg(long, value_name = "DIR")]
    workdir: Option<PathBuf>,
    /// What `~` stood for [default: a recording's own, or yours]
    #[arg(long, value_name = "DIR")]
    home: Option<PathBuf>,
    /// Follow this machine's symbolic links too, for an strace log that was made here
    #[arg(long)]
    host_links: bool,
}

impl Setting {
    pub fn options<'a>(&self, policy: &'a Policy) -> Result<Options<'a>> {
        let absolute = |path: &Path| {
            let text =
                std::path::absolute(path).ok().and_then(|path| Some(path.to_str()?.to_owned()));
            text.with_context(|| format!("cannot use `{}` as a folder", path.display()))
        };
        Ok(Options {
            workdir: self.workdir.as_deref().map(absolute).transpose()?,
            home: self.home.as_deref().map(absolute).transpose()?,
            host_links: self.host_links,
            ..Options::new(policy)
        })
    }
}

pub fn run(args: Args) -> Result<i32> {
    let loaded = load_policies(&args.policy)?;
    let options = Options { all: args.all, ..args.setting.options(&loaded.policy)? };
    let format = if args.json { Format::Json } else { args.format };
    // Someone may be watching a run as it goes.
    let is_watched = std::io::stdout().is_terminal() || args.logs.iter().any(|log| log == "-");
    let mut out = BufWriter::with_capacity(64 << 10, std::io::stdout().lock());
    let mut findings = Findings::new(format, &loaded);
    let meter = Meter::start(&options.progress);
    let mut summary = offline::read_events(&args.logs, &options, |judged| {
        let _cleared = is_watched.then(|| meter.clear());
        findings.add(&mut out, judged)?;
        if is_watched {
            out.flush()?;
        }
        Ok(())
    })?;
    drop(meter);
    if args.policy.is_empty() {
        summary.doubt_lifted_violations();
    }
    findings.finish(&mut out, &summary)?;
    out.flush()?;
    summary.gaps.lines().for_each(|line| eprintln!("fence: not judged: {line}"));
    eprintln!("fence: {}", printable(&closing_line(&summary, &loaded.name)));
    Ok(summary.conclusion().exit_status())
}

fn closing_line(summary: &Summary, policy: &str) -> String {
    let Summary { events, violations, changes, workdir, home, .. } = summary;
    let conclusion = summary.conclusion();
    let found = match conclusion {
        Conclusion::Clean => "clean: no violation".to_owned(),
        Conclusion::Inconclusive => "inconclusive: no violation seen".to_owned(),
        Conclusion::Violated => counted(*violations, "violation"),
    };
    let changes = changes.map_or_else(String::new, |changes| {
        format!(" ({} new, {} lifted since the recording)", changes.new, changes.lifted)
    });
    let acts = counted(*events, "act");
    format!(
        "{found} in {acts}{changes}; conclusion {conclusion}, policy {policy}, work folder {workdir}, home {home}"
    )
}
