//! Judging what has already happened: strace logs and fence's own recordings.
//!
//! It needs no root and no daemon, and holds no more of a log than a few megabytes.

mod gaps;
mod input;
pub mod learn;
mod output;
mod recording;
mod shell_strings;
mod sources;
mod strace;
mod wholeness;

pub use gaps::{Gap, Gaps, Tally};
pub use input::Progress;
pub use shell_strings::ShellStrings;

use anyhow::{Result, bail};
use fence_model::{Conclusion, Event, Session, State, Verdict};
use fence_policy::judge::Judgement;
use fence_policy::{Compiled, Policy};
use input::Lines;
use output::Output;
use recording::Replay;
use sources::Source;
use std::path::PathBuf;
use std::sync::Arc;

#[derive(Clone)]
pub struct Options<'a> {
    pub policy: &'a Policy,
    /// By default a recording's own, or else the current folder.
    pub workdir: Option<String>,
    /// By default a recording's own, or else the caller's.
    pub home: Option<String>,
    /// An strace log was made on this machine, so its links can be followed.
    pub host_links: bool,
    /// Pass on every event, not only violations and changed verdicts.
    pub all: bool,
    /// Pass on a recording's grants and revokes too.
    pub grants: bool,
    /// Pass on an `exit` event, with only its pid and time, for each process that ends in a log.
    pub exits: bool,
    /// Leave a recording's verdicts as they are. The policy then judges only strace logs.
    pub keep_verdicts: bool,
    pub progress: Arc<Progress>,
}

impl<'a> Options<'a> {
    pub fn new(policy: &'a Policy) -> Self {
        Self {
            policy,
            workdir: None,
            home: None,
            host_links: false,
            all: false,
            grants: false,
            exits: false,
            keep_verdicts: false,
            progress: Arc::default(),
        }
    }
}

pub struct Judged<'a> {
    pub event: Event,
    /// What a recording said of the event.
    pub before: Option<Before>,
    /// The policy, bound to the folders of the event's session.
    pub policy: &'a Compiled,
}

#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub struct Before {
    pub verdict: Verdict,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rule: Option<Arc<str>>,
}

impl Before {
    fn of(event: &Event) -> Self {
        Self { verdict: event.verdict, rule: event.rule.clone() }
    }

    pub fn is_violation(&self) -> bool {
        self.verdict == Verdict::Violation
    }
}

#[derive(Debug, Default)]
pub struct Summary {
    /// How many acts were judged.
    pub events: u64,
    pub violations: u64,
    /// For recordings: the violations that are new, and the old ones that are none now.
    pub changes: Option<Changes>,
    /// The folders that the last log was judged with.
    pub workdir: String,
    pub home: String,
    pub gaps: Gaps,
    /// The last recording that says which policy it ran under.
    pub described: Option<String>,
}

impl Summary {
    pub fn conclusion(&self) -> Conclusion {
        Conclusion::of(self.violations, !self.gaps.is_empty())
    }

    /// For when nobody chose the policy: a run that broke its own is not clean because another allows it.
    pub fn doubt_lifted_violations(&mut self) {
        let lifted = self.changes.map_or(0, |changes| changes.lifted);
        if let Some(name) = self.described.as_ref().filter(|_| lifted > 0) {
            self.gaps.add_many(Gap::OtherPolicy, name, 1, lifted);
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Changes {
    pub new: u64,
    pub lifted: u64,
}

/// Judges logs, `-ff` folders and recordings; `-` is stdin. Stops at the first error of `each`.
pub fn read_events(
    paths: &[PathBuf],
    options: &Options,
    mut each: impl FnMut(Judged) -> Result<()>,
) -> Result<Summary> {
    let mut output = Output::new(options, &mut each);
    for source in sources::find(paths, &options.progress)? {
        match source {
            Source::Split(files) => strace::read_split(&files, &mut output)?,
            Source::Whole(path) => read(Lines::open(&path, &options.progress)?, &mut output)?,
        }
    }
    Ok(output.summary)
}

/// Judges one log or recording from any reader.
pub fn read_stream(
    name: &str,
    stream: impl std::io::Read + 'static,
    options: &Options,
    mut each: impl FnMut(Judged) -> Result<()>,
) -> Result<Summary> {
    let mut output = Output::new(options, &mut each);
    read(Lines::new(name.to_owned(), Box::new(stream))?, &mut output)?;
    Ok(output.summary)
}

/// Judges a stored session. `events` passes on its events, of which `expired` are gone.
pub fn read_session(
    (session, expired): (Session, u64),
    events: impl FnOnce(&mut dyn FnMut(Event) -> Result<()>) -> Result<()>,
    options: &Options,
    mut each: impl FnMut(Judged) -> Result<()>,
) -> Result<Summary> {
    let id = &session.id;
    let options = &Options {
        workdir: options.workdir.clone().or(Some(session.workdir).filter(|w| !w.is_empty())),
        home: options.home.clone().or(Some(session.home).filter(|home| !home.is_empty())),
        ..options.clone()
    };
    let (mut output, mut replay) = (Output::new(options, &mut each), Replay::new(id));
    output.summary.gaps.add_many(Gap::Lost, id, 0, expired);
    events(&mut |event| replay.feed(event, 0, &mut output))?;
    // A live session's record is whole so far.
    if session.state == State::Ended {
        replay.finish(&mut output);
    }
    Ok(output.summary)
}

fn read(mut lines: Lines, output: &mut Output) -> Result<()> {
    let name = lines.name().to_owned();
    let start = lines.peek()?;
    match start.trim_ascii_start() {
        [] => bail!("{name} is empty, so it is not an strace log or a fence recording"),
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => bail!("{name} is UTF-16; convert it to UTF-8"),
        [b'{', ..] => recording::read(lines, output),
        [b'[', rest @ ..] if rest.trim_ascii_start().starts_with(b"{") => {
            bail!("{name} is a JSON array, and a recording has one event a line; try `jq -c '.[]'`")
        }
        _ if is_recording_after_first_line(start) => recording::read(lines, output),
        _ => strace::read_whole(lines, output),
    }
}

/// As when its head was cut in the middle of a line.
fn is_recording_after_first_line(start: &[u8]) -> bool {
    let (first, rest) = start.split_at(memchr::memchr(b'\n', start).unwrap_or(0));
    rest.starts_with(b"\n{\"v\":") && !strace::is_straces(first)
}

fn is_violation(judgement: &Judgement) -> bool {
    judgement.verdict == Verdict::Violation
}
