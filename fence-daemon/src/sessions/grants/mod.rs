//! Changing a live session's policy.
//!
//! A step is tried on the mounts, written to the session's log, and then given to the kernel. The log
//! is what counts: after a restart, the kernel and the record are brought up to it.

mod expiry;
mod pause;
mod request;
mod sockets;
mod step;

use super::Registry;
use super::live::Live;
use crate::pipeline::Policies;
use crate::service::{Caller, Refusal};
use anyhow::Result;
use fence_model::{Grant, GrantEnd, GrantList, NewGrant, Time};
use fence_policy::{Compiled, History, Step};
use fence_sandbox::grant_log::{self, GrantLog};
use parking_lot::{Condvar, Mutex, MutexGuard};
use std::path::Path;
use std::sync::Arc;

const MAX_CHANGES: u32 = 50_000;
const MAX_IN_FORCE: usize = 4096;
/// Every step stays in memory. Past this much of them, only small changes are taken.
const MAX_LOG_BYTES: u64 = 32 << 20;
const MAX_NAMED: usize = 5;
const SMALL_BYTES: usize = 1024;

/// One session's.
pub struct Grants {
    pub policies: Policies,
    writer: Mutex<Writer>,
    /// Wakes the thread that keeps their time.
    changed: Condvar,
}

#[derive(Default)]
struct Writer {
    /// It is opened for the first change.
    log: Option<GrantLog>,
    /// The kernel may lack the last step.
    is_behind: bool,
    /// An earlier daemon has left the session frozen for a change.
    is_paused: bool,
    /// How many steps have their event.
    recorded: usize,
    has_timer: bool,
    is_closed: bool,
}

impl Grants {
    /// With the steps that an earlier daemon has made, `recorded` of which have their event.
    pub fn open(folder: &Path, base: Arc<Compiled>, recorded: u32) -> Result<Self> {
        let (mut history, mut log) = (History::default(), GrantLog::open(folder, true)?);
        let is_behind =
            log.as_mut().map(|log| log.read_into(&mut history)).transpose()? == Some(true);
        let (log, recorded) = (log.filter(|_| is_behind), recorded as usize);
        Ok(Self {
            policies: Policies::new(base, history),
            writer: Writer { log, is_behind, recorded, ..Writer::default() }.into(),
            changed: Condvar::new(),
        })
    }

    /// No change is made while this is held.
    pub fn hold(&self) -> impl Drop {
        self.writer.lock()
    }

    fn begin(&self, id: &str) -> Result<MutexGuard<'_, Writer>, Refusal> {
        let writer = Some(self.writer.lock()).filter(|writer| !writer.is_closed);
        writer.ok_or_else(|| Refusal::Conflict(format!("session {id} has ended")))
    }
}

impl Registry {
    /// `by` names the caller in the record.
    pub(crate) fn grant(
        self: &Arc<Self>,
        id: &str,
        (caller, groups): (Caller, &[u32]),
        by: String,
        request: &NewGrant,
    ) -> Result<Grant, Refusal> {
        let live = self.by_id(id)?;
        let checked = self.check_grant(&live, caller, groups, request)?;
        let writer = live.grants.begin(id)?;
        let history = live.grants.policies.history();
        let (number, in_force) = (history.next_number(), history.unended().count());
        let (mut grant, change) = checked.number(number, by.clone());
        let replaced = history.unended().filter(|earlier| change.replaces(earlier));
        grant.replaces = replaced.map(|earlier| earlier.number).collect();
        let is_lifted = |it: &&Arc<fence_policy::Amendment>| {
            it.revokes && !change.revokes && change.patterns.covers_a_path_of(&it.patterns)
        };
        let warn = |it: &Arc<fence_policy::Amendment>| {
            format!("It overrides revoke #{} for the paths that both cover.", it.number)
        };
        grant.notes.extend(history.unended().filter(is_lifted).map(warn).take(MAX_NAMED));
        drop(history);
        if number > MAX_CHANGES {
            return Err(Refusal::TooMany(format!("the session has had {MAX_CHANGES} changes")));
        } else if in_force - grant.replaces.len() >= MAX_IN_FORCE {
            return Err(Refusal::TooMany(format!("{MAX_IN_FORCE} changes are in force already")));
        } else if writer.log.as_ref().is_some_and(|log| log.length() > MAX_LOG_BYTES)
            && grant.entries.iter().map(|(_, it)| it.len() + 64).sum::<usize>() > SMALL_BYTES
        {
            let why =
                "the session has had 32 MiB of changes, so each may now have only a few entries";
            return Err(Refusal::TooMany(why.into()));
        }
        self.take_step(&live, writer, new_step(by, grant, Some(change.into())))
    }

    pub(crate) fn withdraw(
        self: &Arc<Self>,
        id: &str,
        number: u32,
        by: String,
    ) -> Result<Grant, Refusal> {
        let live = self.by_id(id)?;
        let mut writer = live.grants.begin(id)?;
        self.catch_up(&live, &mut writer).map_err(super::unavailable)?;
        let grant = live.grants.policies.history().grant(number);
        match grant {
            None => Err(Refusal::NotFound(format!("session {id} has no grant {number}"))),
            Some(grant) if grant.end.is_some() => Ok(ended(grant.clone(), grant.end)),
            Some(grant) => {
                let step = new_step(by, ended(grant, Some(GrantEnd::Withdrawn)), None);
                self.take_step(&live, writer, step)
            }
        }
    }

    /// Waits for a change that is being made, and lets no other follow.
    pub(super) fn close_grants(&self, live: &Live) {
        let mut writer = live.grants.writer.lock();
        // An earlier daemon may have died before it recorded them.
        self.record_steps(live, &mut writer, None);
        writer.is_closed = true;
        live.grants.changed.notify_all();
    }

    /// `None` once the session is gone.
    pub(crate) fn grants(&self, id: &str) -> Option<GrantList> {
        let live = self.by_id(id).ok()?;
        Some(GrantList { grants: live.grants.policies.history().grants().collect() })
    }

    /// For a session whose own policy has been bound anew.
    pub(super) fn rebase_grants(&self, live: &Live, base: Arc<Compiled>) -> Result<()> {
        let mut writer = live.grants.writer.lock();
        live.grants.policies.set_base(base);
        writer.is_behind = writer.log.is_some();
        self.catch_up(live, &mut writer)
    }
}

fn ended(grant: Grant, end: Option<GrantEnd>) -> Grant {
    Grant { end, notes: Vec::new(), ..grant }
}

fn new_step(by: String, grant: Grant, made: Option<Arc<fence_policy::Amendment>>) -> Step {
    Step { at: grant_log::now(), time: Time::now(), by, grant, made }
}
