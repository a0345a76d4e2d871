//! Judging fence's own record again, as `--events` and `events --json` write it.

use super::input::Lines;
use super::output::Output;
use super::{Before, Gap};
use anyhow::{Result, bail, ensure};
use fence_model::{EVENT_VERSION, Event, Kind};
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
    Ok(())
}

fn check_version(name: &str, line: u64, version: u32) -> Result<()> {
    ensure!(
        version <= EVENT_VERSION,
        "{name}:{line}: the event has version {version}, and this fence reads up to {EVENT_VERSION}"
    );
    Ok(())
}

/// A session's work folder and home.
type Folders = (Option<String>, Option<String>);

pub struct Replay {
    name: String,
    sessions: FxHashMap<Arc<str>, Folders>,
    compiled: FxHashMap<Folders, Rc<Compiled>>,
}

impl Replay {
    pub fn new(name: &str) -> Self {
        Self { name: name.into(), sessions: FxHashMap::default(), compiled: FxHashMap::default() }
    }

    /// `line` is 0 for an event that comes from no file.
    pub fn feed(&mut self, mut event: Event, line: u64, output: &mut Output) -> Result<()> {
        let policy = self.policy_for(&event, output)?;
        let before = Before::of(&event);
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
        output.emit(event, Some(before), &policy)
    }

    fn policy_for(&mut self, event: &Event, output: &mut Output) -> Result<Rc<Compiled>> {
        const UNKNOWN: &Folders = &(None, None);
        if event.kind == Kind::Session && event.op == "start" {
            ensure!(
                self.sessions.len() < MAX_OPEN_SESSIONS,
                "{} has more than {MAX_OPEN_SESSIONS} sessions open at once",
                self.name
            );
            let absolute = |path: &Option<String>| path.clone().filter(|p| p.starts_with('/'));
            let folders = (absolute(&event.details().cwd), absolute(&event.details().home));
            self.sessions.insert(event.session.clone(), folders);
        }
        let folders = self.sessions.get(&event.session).unwrap_or(UNKNOWN);
        if !self.compiled.contains_key(folders) {
            if self.compiled.len() >= MAX_COMPILED {
                self.compiled.clear();
            }
            // The recorded paths have no links left, so the rules must lose theirs too.
            let policy =
                output.compile((folders.0.as_deref(), folders.1.as_deref()), &HostSymlinks)?;
            self.compiled.insert(folders.clone(), Rc::new(policy));
        }
        let policy = self.compiled[folders].clone();
        if event.kind == Kind::Session && event.op == "end" {
            self.sessions.remove(&event.session);
        }
        Ok(policy)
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
