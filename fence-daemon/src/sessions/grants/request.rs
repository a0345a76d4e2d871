//! Checking what a caller asks to change.

use crate::kernel::LsmState;
use crate::service::{Caller, Refusal};
use crate::sessions::container::Links;
use crate::sessions::live::Live;
use crate::sessions::request::{self, User};
use crate::sessions::{Registry, invalid, sidecars, unavailable};
use anyhow::{Context as _, Result, ensure};
use fence_model::{Entries, Grant, Mode, NewGrant, Time};
use fence_policy::host::{self, CheckedSymlinks};
use fence_policy::{Amendment, Context, Patterns};
use fence_sandbox::grant_log;
use std::sync::Arc;
use std::time::Duration;

const MAX_ENTRIES: usize = 1024;
const WAS_SCRATCH: &str = "It was in a scratch tree. What the session has written there is now \
                           hidden, and what it writes from now on reaches the host.";
const STAGES: &str = "It allows only some names in a folder, so a process that writes another name \
                      there is now killed, and not refused.";
const AUDITS: &str = "The session is in audit mode, so this is reported and not stopped.";

/// A change that the session's policy lets be made.
pub struct Checked {
    grant: Grant,
    patterns: Patterns,
    duration: Option<Duration>,
}

impl Checked {
    /// Its time starts now.
    pub fn number(self, number: u32, by: String) -> (Grant, Amendment) {
        let Self { grant, patterns, duration } = self;
        let (made, nanos) = (Time::now(), duration.map(|it| it.as_nanos() as u64));
        let until = nanos.map(|nanos| grant_log::now() + nanos);
        let change = Amendment { number, revokes: grant.revoke, until, patterns };
        let until = nanos.map(|nanos| Time(made.0 + nanos as i64));
        (Grant { grant: number, by, made, until, ..grant }, change)
    }
}

impl Registry {
    pub(super) fn check_grant(
        &self,
        live: &Arc<Live>,
        caller: Caller,
        groups: &[u32],
        request: &NewGrant,
    ) -> Result<Checked, Refusal> {
        let (entries, &NewGrant { revoke, network, .. }) = (request.entries(), request);
        let duration = check_form(request, &entries).map_err(invalid)?;
        let bind = || self.bind_entries(live, &entries);
        // Symlinks are read with the caller's rights, or root's would show where they lead.
        let patterns = if caller.is_root() {
            bind()
        } else {
            let mut user = User::find(None, caller)?;
            (user.account.gid, user.account.groups) = (caller.gid, groups.to_vec());
            user.acts(bind).flatten()
        };
        let mut patterns = patterns.map_err(invalid)?;
        if network {
            patterns.add_network();
        }
        let (base, mut notes) = (live.grants.policies.base(), Vec::new());
        let base = base.bound();
        if let Some(host) = patterns.ungated_host(base) {
            return Err(Refusal::Conflict(format!(
                "the session cannot hold this: fence sees the requests only to hosts that had a secret or \
                 an `http` rule as it started, and {host} had none. `connect` works for the whole host"
            )));
        }
        if revoke {
            notes.extend((base.mode == Mode::Audit).then(|| AUDITS.into()));
        } else {
            patterns.check_against(base).map_err(invalid)?;
            notes.extend(patterns.danger(base).map(|danger| format!("Warning: {danger}")));
            if patterns.write.iter().any(|it| base.is_scratch(it.prefix().as_bytes())) {
                notes.push(WAS_SCRATCH.into());
            }
            let is_staged = |it: &fence_policy::PathPattern| {
                it.is_one_level() && !base.allows_write(it.prefix().as_bytes())
            };
            if !live.is_attached
                && self.kernel.lsm() != LsmState::On
                && patterns.write.iter().any(is_staged)
            {
                notes.push(STAGES.into());
            }
            let listed = patterns.listed_host(base);
            notes
                .extend(listed.map(|host| {
                    format!("{host} still takes only the requests that `http` lists.")
                }));
            let is_new =
                |it: &fence_policy::PathPattern| !base.allows_write(it.prefix().as_bytes());
            if patterns.write.iter().any(is_new) {
                if live.is_attached && !live.masks.is_empty() && base.mode != Mode::Audit {
                    let why = "the session cannot hold this: a container's read-only mounts are made \
                               as it is attached";
                    return Err(Refusal::Conflict(why.into()));
                }
                let trees = fence_policy::Bound { write: patterns.write.clone(), ..base.clone() };
                host::mark_writable(live.uid, &trees)
                    .context("cannot note in the state folder where the session may write")
                    .map_err(unavailable)?;
            }
        }
        let grant = Grant { revoke, network, entries, notes, ..Grant::default() };
        Ok(Checked { grant, patterns, duration })
    }

    fn bind_entries(&self, live: &Live, entries: &Entries) -> Result<Patterns> {
        let (session, base) = (live.snapshot(), live.grants.policies.base());
        let context = Context {
            workdir: base.bound().workdir.clone(),
            home: base.bound().home.clone(),
            mode: session.mode,
            attached: session.attached,
            variables: session.variables,
            ..Context::default()
        };
        let paths = || entries.read.iter().chain(&entries.write);
        let has_socket = entries.connect.iter().any(|entry| entry.starts_with("unix:"));
        if paths().next().is_none() && !has_socket {
            return Patterns::bind(entries, &context, &fence_policy::NoSymlinks);
        } else if !live.is_attached {
            let links = CheckedSymlinks::new(&context, paths(), &entries.connect)?;
            return Patterns::bind(entries, &context, &links);
        }
        let mut targets = sidecars::targets(live).into_iter();
        let container = targets.find(|it| self.is_contained(*it, &live.agent));
        let mut links = Links::of(container.map_or_else(std::process::id, |it| it.pid), "/")?;
        let now = live.grants.policies.unended()?.policy.clone();
        links.unresolved = (!now.bound().writes_everything()).then_some(now);
        Patterns::bind(entries, &context, &links)
    }
}

/// Gives how long it is to last.
fn check_form(request: &NewGrant, entries: &Entries) -> Result<Option<Duration>> {
    ensure!(request.revoke || !request.network, "`network` goes with `revoke`");
    ensure!(
        request.network || !entries.is_empty(),
        "there is nothing to change; give `connect`, `listen`, `read`, `write` or `http`"
    );
    ensure!(
        entries.iter().count() <= MAX_ENTRIES,
        "a change may have {MAX_ENTRIES} entries at most"
    );
    request::duration("the duration", request.duration.as_deref())
}
