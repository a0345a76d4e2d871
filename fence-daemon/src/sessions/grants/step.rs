//! Putting one step in force.

use super::Writer;
use super::pause::Pause;
use crate::kernel::Lease;
use crate::pipeline::{Policies, Version, bare_event, lower_coverage};
use crate::service::Refusal;
use crate::sessions::live::Live;
use crate::sessions::{Registry, invalid, unavailable};
use anyhow::{Context, Result};
use fence_model::{Coverage, Entries, Event, Grant, GrantEnd, Kind, Reach, Time};
use fence_policy::builtin::{DEFAULT_READ, DEFAULT_WRITE};
use fence_policy::{
    Assessment, Attached, Bound, Compiled, History, Step, assess_attached, assess_names,
};
use fence_sandbox::client::SupervisorClient;
use fence_sandbox::grant_log::{self, GrantLog};
use fence_sandbox::protocol::Declined;
use fence_sandbox::sidecar::NEW_GRANT;
use parking_lot::MutexGuard;
use rustix::process::{Pid, PidfdFlags, pidfd_open, pidfd_send_signal};
use std::ops::Range;
use std::sync::Arc;

const LATER: &str =
    "Its paths hold for later calls. Processes that are running keep their old limits.";
const NO_LOG: &str = "the session cannot be changed: an earlier release of fence started it, or its \
                      folder could not be written then";
const UNMOUNTED: &str =
    "A process that uses its paths may be killed, since the mounts could not be changed";
const HAD_IT: &str = "The session was allowed this already, and does not lose it with this grant.";
const CUT: &str =
    "The log of the session's grants has lost changes, so a revoke may no longer hold.";
const STILL_OPEN: &str =
    "A file that was open when its path was taken away can still be read and written.";
const NO_CHANGE: &str = "The session was not allowed this anyway.";

/// Each with its generation and its end.
type Stages = Vec<(Arc<Version>, u32, u64)>;

impl Registry {
    pub(super) fn take_step(
        self: &Arc<Self>,
        live: &Arc<Live>,
        mut writer: MutexGuard<Writer>,
        step: Step,
    ) -> Result<Grant, Refusal> {
        let made = self.commit(live, &mut writer, step);
        self.keep_time(live, &mut writer);
        drop(writer);
        let (mut grant, [old, new]) = made?;
        match if is_narrowing(&grant) { self.cut_connections(live, &old, &new) } else { 0 } {
            0 => {}
            1 => grant.notes.push("1 open connection was cut.".into()),
            cut => grant.notes.push(format!("{cut} open connections were cut.")),
        }
        Ok(grant)
    }

    /// Gives the policies before and after it.
    fn commit(
        &self,
        live: &Live,
        writer: &mut Writer,
        mut step: Step,
    ) -> Result<(Grant, [Arc<Version>; 2]), Refusal> {
        let policies = &live.grants.policies;
        let log = match &mut writer.log {
            Some(log) => log,
            log @ None => {
                let opened =
                    GrantLog::open(&live.folder, true).map_err(|it| unavailable(it.into()))?;
                log.insert(opened.ok_or_else(|| Refusal::Conflict(NO_LOG.into()))?)
            }
        };
        let old = policies.unended().map_err(unavailable)?;
        let stages = stages_after(policies, Some(&step)).map_err(invalid)?;
        let (new, cells) = (stages[0].0.clone(), self.write_stages(&stages).map_err(unavailable)?);
        if step.made.is_some() && old.policy.bound() == new.policy.bound() {
            step.grant.notes.push(if step.grant.revoke { NO_CHANGE } else { HAD_IT }.into());
        }

        // Mounts and the kernel's rules cannot change together, so nothing runs between the two. An
        // expiry has happened in both already.
        let has_files = !old.policy.bound().has_same_files(new.policy.bound())
            && step.grant.end != Some(GrantEnd::Expired);
        let pause = has_files.then(|| Pause::of(live));
        (step.at, step.time) = (grant_log::now(), Time::now());
        let mut supervisor = None;
        if has_files && step.made.is_some() && !live.is_attached {
            let prepare = |mut it: SupervisorClient| Ok((it.prepare(step.clone())?, it));
            match live.control().and_then(prepare) {
                Ok((reach, control)) => (step.grant.reaches, supervisor) = (reach, Some(control)),
                // To refuse it would leave the session wider than its user wants.
                Err(error) if step.grant.revoke => {
                    step.grant.notes.push(format!("{UNMOUNTED}: {error:#}"));
                }
                Err(error) => return Err(refusal(error)),
            }
        }
        if step.grant.reaches == Reach::Later || repeats_later_grant(&policies.history(), &step) {
            step.grant.reaches = Reach::Later;
            step.grant.notes.extend(step.made.is_some().then(|| LATER.into()));
        }
        let grant = step.grant.clone();
        let saved = policies.add(step, |step| log.append(step));
        saved.context("cannot save the change").map_err(unavailable)?;
        let switched = self.kernel.amend_session(live.key, cells);
        writer.is_behind = switched.is_err();
        let since = Time::now();
        self.tell_helpers(live, supervisor, has_files);
        drop(pause);

        self.record_steps(live, writer, Some(since));
        switched
            .context("the change is saved, and fence goes on trying to put it in force")
            .map_err(unavailable)?;
        Ok((grant, [old, new]))
    }

    /// Brings the kernel, the helpers and the record up to the log.
    pub(super) fn catch_up(&self, live: &Live, writer: &mut Writer) -> Result<()> {
        if writer.is_behind {
            let cells = self.write_stages(&stages_after(&live.grants.policies, None)?)?;
            self.kernel.amend_session(live.key, cells)?;
            writer.is_behind = false;
            self.tell_helpers(live, None, true);
            let policies = &live.grants.policies;
            let history = policies.history();
            let is_owed = history.steps().last().is_some_and(|last| is_narrowing(&last.grant));
            let before = is_owed.then(|| history.before_last());
            drop(history);
            if let Some(before) = before {
                self.cut_connections(live, &*policies.with(before)?, &*policies.unended()?);
            }
        }
        self.record_steps(live, writer, None);
        Ok(())
    }

    fn write_stages(&self, stages: &Stages) -> Result<Arc<Lease>> {
        let stages =
            stages.iter().map(|(it, generation, until)| (&*it.policy, *generation, *until));
        self.kernel.write_dfa_table(&Compiled::staged(&Vec::from_iter(stages)))
    }

    /// They would read the log anyway, before the next call or lookup. But the names of `/etc/hosts` are
    /// never looked up, and running processes need the mounts.
    fn tell_helpers(&self, live: &Live, supervisor: Option<SupervisorClient>, has_files: bool) {
        if live.is_attached {
            let resolvers = self.kernel.attachments.resolvers(live.key).unwrap_or_default();
            for pid in resolvers.into_iter().map(|(_, resolver)| resolver.pid) {
                let open = |pid| pidfd_open(pid, PidfdFlags::empty()).ok();
                let process = Pid::from_raw(pid as i32).and_then(open);
                let process = process.filter(|_| self.is_within(pid, &live.own));
                process.map(|process| pidfd_send_signal(process, NEW_GRANT));
            }
            return;
        }
        let told = supervisor.map_or_else(|| live.control(), Ok).and_then(|mut it| it.follow_log());
        if let Some(error) = told.err().filter(|_| has_files && !live.is_ending()) {
            log::warn!("session {}: its mounts may lag behind its grants: {error:#}", live.id);
        }
    }

    /// `since` is when the last step came into force. It does not wait for the record, or a session
    /// could put off a revoke by flooding.
    pub(super) fn record_steps(&self, live: &Live, writer: &mut Writer, since: Option<Time>) {
        let history = live.grants.policies.history();
        let (count, new) = (history.steps().len(), history.steps().get(writer.recorded..));
        let events = match new {
            Some(new) => Vec::from_iter(new.iter().map(|it| event_of(it, since))),
            None => {
                let missing = (writer.recorded - count) as u64;
                vec![Event { count: missing, ..bare_event(Kind::Lost, "store", "", CUT.into()) }]
            }
        };
        drop(history);
        if !events.is_empty() {
            let weakened = self.weakened_by(live, writer.recorded..count);
            writer.recorded = count;
            self.pipeline.queue_update(live.key, move |session| {
                session.policy_changes = count as u32;
                [lower_coverage(session, &weakened), events].concat()
            });
        }
    }

    /// What these steps cost the session's coverage, beside what a supervisor reports of its mounts.
    fn weakened_by(&self, live: &Live, steps: Range<usize>) -> Assessment {
        let (policies, mut weakened) = (&live.grants.policies, Assessment::default());
        let has_lsm = self.kernel.has_lsm(live.key);
        let assess = |bound: &Bound| match live.is_attached {
            true => assess_attached(bound, Attached { has_lsm, filtered: None }),
            false => assess_names(bound),
        };
        let base = policies.base();
        let at_first = assess(base.bound());
        for step in steps {
            let history = policies.history();
            let (changes, grant) = (history.after(step + 1), &history.steps()[step].grant);
            if is_narrowing(grant) && (live.is_attached || has_lsm) {
                let Entries { read, write, .. } = &grant.entries;
                let lists = [(DEFAULT_READ, read), (DEFAULT_WRITE, write)];
                for (rule, _) in lists.into_iter().filter(|(_, paths)| !paths.is_empty()) {
                    weakened.qualify(rule, Coverage::Prevented, STILL_OPEN);
                }
            }
            drop(history);
            let bound = base.bound().amended(changes.iter().map(|it| &**it));
            weakened.lower_to(&assess(&bound).since(&at_first));
        }
        weakened
    }
}

fn is_narrowing(grant: &Grant) -> bool {
    grant.revoke == grant.end.is_none()
}

/// The mounts need no change for it, but the processes that the earlier one missed may still run.
fn repeats_later_grant(history: &History, step: &Step) -> bool {
    let Some(new) = step.made.as_ref().filter(|new| !new.revokes) else { return false };
    let later = history.steps().iter().filter(|it| it.grant.reaches == Reach::Later);
    later.filter_map(|it| it.made.as_ref()).any(|it| it.patterns.covers_a_path_of(&new.patterns))
}

fn stages_after(policies: &Policies, pending: Option<&Step>) -> Result<Stages> {
    let list = |history: &History| {
        let stage = |(generation, until)| (history.in_force(generation), generation, until);
        Vec::from_iter(history.stages().map(stage))
    };
    let mut history = policies.history();
    history.extend(pending.cloned());
    let stages = list(&history);
    pending.inspect(|_| history.pop());
    drop(history);
    let compile = |(changes, generation, until)| Ok((policies.with(changes)?, generation, until));
    stages.into_iter().map(compile).collect()
}

fn refusal(error: anyhow::Error) -> Refusal {
    match error.downcast() {
        Ok(Declined::Conflict(why)) => {
            Refusal::Conflict(format!("the session cannot hold this: {why}"))
        }
        Ok(other) => unavailable(other.into()),
        Err(error) => unavailable(error),
    }
}

/// What is allowed lies between the times of the events that open and close it.
fn event_of(step: &Step, since: Option<Time>) -> Event {
    let grant = &step.grant;
    let (op, time) = match grant.end {
        None if grant.revoke => ("revoke", since),
        None => ("grant", None),
        Some(GrantEnd::Expired) => ("expire", grant.until),
        Some(_) => ("withdraw", since.filter(|_| !grant.revoke)),
    };
    let (time, target) = (time.unwrap_or(step.time), grant.subject());
    let mut event = Event { time, kind: Kind::Session, op: op.into(), target, ..Event::default() };
    let details = event.details_mut();
    details.user = Some(step.by.clone()).filter(|by| !by.is_empty());
    details.grant = Some(grant.clone());
    event
}
