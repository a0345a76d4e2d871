//! Judging fence's own record again, as `--events` and `events --json` write it.

use super::input::Lines;
use super::output::Output;
use super::wholeness::{Wholeness, is_end, is_start};
use super::{Before, Gap};
use anyhow::{Result, bail, ensure};
use fence_model::{Conclusion, EVENT_VERSION, Event, Kind};
use fence_policy::host::HostSymlinks;
use fence_policy::judge::rejudge;
use fence_policy::{Compiled, builtin};
use rustc_hash::FxHashMap;
use std::rc::Rc;
use std::sync::Arc;

/// Sessions that have started and not ended, as in the record of a whole daemon.
const MAX_OPEN_SESSIONS: usize = 100_000;
/// Compiled policies that are kept, one for each pair of folders.
const MAX_COMPILED: usize = 64;
/// A file with no event among this many lines is no recording.
const MAX_LINES_BEFORE_EVENT: u64 = 100;

#[derive(serde::Deserialize)]
struct Versioned {
    v: u32,
}

pub fn read(mut lines: Lines, output: &mut Output) -> Result<()> {
    let name = lines.name().to_owned();
    let (mut replay, mut has_event, mut first_error) = (Replay::new(&name), false, None);
    while lines.advance()? && (has_event || lines.number() <= MAX_LINES_BEFORE_EVENT) {
        let (text, line) = (lines.text(), lines.number());
        match serde_json::from_slice::<Event>(text) {
            Ok(event) => {
                check_version(&name, line, event.v)?;
                has_event = true;
                replay.feed(event, line, output)?;
            }
            Err(_) if text.trim_ascii().is_empty() => {}
            Err(error) => {
                if let Ok(Versioned { v }) = serde_json::from_slice(text) {
                    check_version(&name, line, v)?;
                }
                let gap = if lines.has_ending() { Gap::Unparsed } else { Gap::CutShort };
                output.summary.gaps.add(gap, &name, line);
                first_error.get_or_insert(error);
            }
        }
    }
    if let Some(error) = first_error.filter(|_| !has_event) {
        bail!("{name} is not an strace log, nor a fence recording with one event a line: {error}");
    }
    if lines.is_cut {
        output.summary.gaps.add(Gap::CutShort, &name, lines.number());
    }
    replay.finish(output);
    Ok(())
}

fn check_version(name: &str, line: u64, version: u32) -> Result<()> {
    ensure!(
        version <= EVENT_VERSION,
        "{name}:{line}: the event has version {version}, and this fence reads up to {EVENT_VERSION}"
    );
    Ok(())
}

/// A session's work folder, home and variables.
type Folders = (Option<String>, Option<String>, Option<std::collections::BTreeMap<String, String>>);

/// A session whose end has not been read.
#[derive(Default)]
struct OpenSession {
    folders: Folders,
    wholeness: Wholeness,
    last_line: u64,
    /// By the policy that judges it now.
    violations: u64,
    has_gaps: bool,
}

pub struct Replay {
    name: String,
    sessions: FxHashMap<Arc<str>, OpenSession>,
    compiled: FxHashMap<Folders, Rc<Compiled>>,
}

impl Replay {
    pub fn new(name: &str) -> Self {
        Self { name: name.into(), sessions: FxHashMap::default(), compiled: FxHashMap::default() }
    }

    /// `line` is 0 for an event that comes from no file.
    pub fn feed(&mut self, mut event: Event, line: u64, output: &mut Output) -> Result<()> {
        let mut session = self.take_session(&event, line)?;
        let policy = self.policy_for(&session.folders, output)?;
        let before = Before::of(&event);
        if event.details().policy_digest.is_some() {
            output.summary.described = Some(self.name.clone());
        }
        let is_act = !matches!(event.kind, Kind::Command | Kind::Exit | Kind::Session | Kind::Lost);
        let judgement = rejudge(&policy, &event);
        let is_readable = judgement.is_some();
        // No policy lifts this rule, and the record does not say which files were fence's own.
        if let Some(judgement) = judgement
            && !output.options.keep_verdicts
            && event.rule.as_deref() != Some(builtin::PROTECTED)
        {
            judgement.apply(&mut event);
        }
        if event.kind == Kind::Session && !output.options.keep_verdicts {
            // They are those of the run's own policy.
            let details = event.details_mut();
            (details.coverage, details.caveats) = (None, None);
        }
        let gap = match event.kind {
            Kind::Lost => Some(Gap::Lost),
            _ if event.is_violation() || !is_act => None,
            _ if event.unresolved => Some(Gap::Unresolved),
            _ if !is_readable => Some(Gap::Unparsed),
            _ if event.truncated && cut_matters(&policy, &event) => Some(Gap::CutArguments),
            _ => None,
        };
        if let Some(gap) = gap {
            output.summary.gaps.add_many(gap, &self.name, line, event.count.max(1));
        }
        if is_act {
            output.summary.events = output.summary.events.saturating_add(event.count);
        }
        if line > 0 && (event.is_violation() || before.is_violation()) {
            let details = event.details_mut();
            (details.file, details.line) = (Some(self.name.clone()), Some(line));
        }
        session.violations += u64::from(event.is_violation());
        session.has_gaps |= gap.is_some();
        if is_end(&event) {
            self.close(session, &mut event, output);
        } else {
            self.sessions.insert(event.session.clone(), session);
        }
        output.emit(event, Some(before), &policy)
    }

    /// Counts the sessions whose end never came.
    pub fn finish(self, output: &mut Output) {
        let mut lines: Vec<_> = self.sessions.values().map(|session| session.last_line).collect();
        lines.sort_unstable();
        lines.into_iter().for_each(|line| output.summary.gaps.add(Gap::NoEnd, &self.name, line));
    }

    /// The event's session, with the event counted.
    fn take_session(&mut self, event: &Event, line: u64) -> Result<OpenSession> {
        let mut session = self.sessions.remove(&event.session).unwrap_or_default();
        ensure!(
            self.sessions.len() < MAX_OPEN_SESSIONS,
            "{} has more than {MAX_OPEN_SESSIONS} sessions open at once",
            self.name
        );
        if is_start(event) {
            let absolute = |path: &Option<String>| path.clone().filter(|p| p.starts_with('/'));
            session.folders = (
                absolute(&event.details().cwd),
                absolute(&event.details().home),
                Some(event.details().variables.clone().unwrap_or_default()),
            );
        }
        session.wholeness.add(event);
        session.last_line = line;
        Ok(session)
    }

    fn close(&self, mut session: OpenSession, end: &mut Event, output: &mut Output) {
        for gap in session.wholeness.gaps(end) {
            output.summary.gaps.add(gap, &self.name, session.last_line);
            session.has_gaps = true;
        }
        end.details_mut().conclusion = Some(Conclusion::of(session.violations, session.has_gaps));
    }

    fn policy_for(&mut self, folders: &Folders, output: &mut Output) -> Result<Rc<Compiled>> {
        if !self.compiled.contains_key(folders) {
            if self.compiled.len() >= MAX_COMPILED {
                self.compiled.clear();
            }
            // The recorded paths have no links left, so the rules must lose theirs too.
            let policy = output.compile(
                (folders.0.as_deref(), folders.1.as_deref()),
                folders.2.clone(),
                &HostSymlinks,
            )?;
            self.compiled.insert(folders.clone(), Rc::new(policy));
        }
        Ok(self.compiled[folders].clone())
    }
}

/// Whether a rule might name the part of a value that the record lacks.
fn cut_matters(policy: &Compiled, event: &Event) -> bool {
    let programs = [Some(&event.target), event.details().from.as_ref()];
    let mut patterns = policy.bound().denies.iter().flat_map(|rule| &rule.exec);
    event.kind != Kind::Exec
        || patterns.any(|pattern| {
            programs.iter().flatten().any(|path| pattern.may_match(path.as_bytes(), &[], &[b""]))
        })
}
