//! Recovering the sessions that an earlier daemon left, and cleaning up after those that are broken.

use super::Registry;
use super::live::Live;
use super::saved::{Saved, UNSAVED};
use super::sidecars::Sidecars;
use crate::journal::Batch;
use crate::pipeline::{Root, ending_event};
use anyhow::{Context, Result};
use fence_common::maps::SessionFlags;
use fence_model::{End, Event, Kind, Session, State, Time};
use fence_policy::Compiled;
use rustc_hash::FxHashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

impl Registry {
    /// Before the pipeline reads its first record.
    pub fn recover(self: &Arc<Self>) {
        let unfinished = self.journal.unfinished_sessions().into_iter();
        let mut unfinished: FxHashMap<_, _> = unfinished.map(|it| (it.id.clone(), it)).collect();
        let mut policies = Vec::new();
        let ids = self.saved_ids().inspect_err(|error| log::error!("{error:#}"));
        for id in ids.unwrap_or_default() {
            let stored = unfinished.remove(&id);
            let finished = stored.is_none().then(|| self.journal.session(&id)).flatten();
            let warn = |error: &anyhow::Error| log::warn!("cannot recover session {id}: {error:#}");
            let saved = Saved::read(&self.folder_of(&id)).inspect_err(warn).unwrap_or_default();
            let saved = saved.filter(|_| finished.is_none());
            let unended =
                stored.clone().or(saved.as_ref().map(|it| it.session.clone().into_owned()));
            let recovered = saved.map(|saved| self.recover_one(saved, stored, &mut policies));
            if recovered.is_none_or(|recovered| recovered.inspect_err(warn).is_err()) {
                self.take_litter(&id);
                self.recover_changes(&id, unended.clone().or(finished));
                self.clean_up(&id, true);
                unended.into_iter().for_each(|session| self.mark_broken(session));
            }
        }
        unfinished.into_values().for_each(|session| self.mark_broken(session));
        let is_live = |id: &std::ffi::OsStr| self.live.lock().values().any(|live| *id == *live.id);
        for stray in self.base.children().iter().filter(|it| !it.0.file_name().is_some_and(is_live))
        {
            let _ = stray.remove().inspect_err(|error| log::warn!("{error:#}"));
        }
        self.recover_litter();
        self.recover_followed();
    }

    /// The sessions that have a folder.
    fn saved_ids(&self) -> Result<Vec<String>> {
        let folder = self.folder_of("");
        let name = |entry: std::fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
        let ids = std::fs::read_dir(&folder).and_then(|all| all.map(|it| it.map(name)).collect());
        ids.with_context(|| format!("cannot list {}", folder.display()))
    }

    fn recover_one(
        self: &Arc<Self>,
        saved: Saved,
        stored: Option<Session>,
        policies: &mut Vec<Arc<Compiled>>,
    ) -> Result<()> {
        let Saved { key, session, bound, account, deadline, .. } = saved;
        let rules = self.kernel.try_session(key)?.context("its rules in the kernel are gone")?;
        let policy = match policies.iter().find(|policy| *policy.bound() == *bound) {
            Some(policy) => policy.clone(),
            None => policies.push_mut(Compiled::new(bound.into_owned())?.into()).clone(),
        };
        let is_new = stored.is_none();
        let mut session = stored.unwrap_or(session.into_owned());
        session.warnings.retain(|warning| warning != UNSAVED);
        let (owner, uid) = (session.owner, account.uid);
        let is_frozen = super::Cgroup(session.cgroup.clone().into()).is_frozen();
        session.state = if is_frozen { State::Frozen } else { State::Running };
        let live = self.new_live(key, session, (policy.clone(), uid), deadline)?;
        let root = match live.own.child("supervisor").any_process() {
            _ if live.is_attached => self.root_of(&live),
            Some(pid) => Root::of_supervisor(pid, (owner != 0).then_some(account)),
            None => Root::default(),
        };
        if !live.is_attached {
            renew_links(live.clone(), self.kernel.wake()?)?;
        }
        let namespace = root.namespace().filter(|_| !live.is_attached);
        let has_sidecars = rules.flags.has(SessionFlags::HAS_SIDECARS);
        self.keep(&live, namespace, has_sidecars.then(|| Sidecars::recover(policy, &live)))?;
        self.pipeline.watch(self.watched(&live, root, is_new));
        self.resume_grants(&live);
        if live.is_attached && live.agent.is_gone(key) {
            live.ask_to_end(End::Exited);
        }
        Ok(())
    }

    /// Whatever it did after its last stored event is unknown.
    pub(super) fn mark_broken(&self, mut session: Session) {
        (session.state, session.end) = (State::Ended, Some(End::Broken));
        (session.ended, session.control) = (Some(Time::now()), None);
        session.events += 2;
        session.lost += 1;
        let end = ending_event(&session);
        let mut gap =
            Event { kind: Kind::Lost, op: "kernel".into(), target: String::new(), ..end.clone() };
        gap.details_mut().reason =
            Some("the session could not be followed, so its last events are missing".into());
        self.journal.append(Batch {
            events: vec![gap, end],
            sessions: vec![session],
            ..Batch::default()
        });
    }

    /// Removes the kernel's entries that no session owns. The pipeline must be running, since
    /// some may only be waiting for it to adopt them.
    pub fn remove_strays(self: &Arc<Self>) {
        let keys = self.kernel.cgroups().inspect_err(|error| log::error!("{error:#}"));
        self.pipeline.sync();
        for key in keys.unwrap_or_default() {
            if let Some(watched) = self.adopt_by_losses(key) {
                self.pipeline.watch(watched);
            }
            let _alone = self.attaching.lock();
            if self.by_key(key).is_none() {
                self.kernel.remove_session(key);
            }
        }
    }
}

/// Replaces the BPF links that a supervisor holds. One that is stuck must not hold up the daemon.
fn renew_links(live: Arc<Live>, links: Arc<[OwnedFd]>) -> Result<()> {
    let renew = move || {
        let links: Vec<_> = links.iter().map(AsFd::as_fd).collect();
        // A supervisor that is gone is noticed by `keep`.
        if let Ok(Err(error)) = live.control().map(|mut control| control.hold(&links)) {
            log::warn!("session {} does not hold the current programs: {error:#}", live.id);
        }
    };
    std::thread::Builder::new().name("renew-links".into()).spawn(renew)?;
    Ok(())
}
