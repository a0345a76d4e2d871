//! Putting what a supervisor reports into its session's record.

use super::live::Live;
use crate::kernel::Kernel;
use crate::pipeline::{Pipeline, bare_event, lower_coverage};
use anyhow::Result;
use fence_model::{Caveat, Coverage, End, Event, Kind, Session};
use fence_policy::{Assessment, builtin};
use fence_sandbox::client::{Follower, recorded_end};
use fence_sandbox::rescue;
use fence_sandbox::status::{Fault, FaultKind, Status};
use std::os::fd::AsFd;
use std::sync::mpsc::RecvTimeoutError;
use std::time::Duration;

const REASON_PAUSE: Duration = Duration::from_millis(20);
const SILENT: &str = "An earlier release started this session, so its coverage is a prediction. A \
    lost mask, a refusal at a file that the host renames and the resolver's death go unreported.";

pub struct StatusRecorder<'a> {
    live: &'a Live,
    pipeline: &'a Pipeline,
    kernel: &'a Kernel,
    /// The number of the last fault that this daemon has stored.
    stored: u32,
    has_asked_to_end: bool,
}

impl<'a> StatusRecorder<'a> {
    pub fn new(live: &'a Live, pipeline: &'a Pipeline, kernel: &'a Kernel) -> Self {
        Self { live, pipeline, kernel, stored: 0, has_asked_to_end: false }
    }

    /// Blocks until the supervisor has ended the session, or is gone.
    pub fn record_until_end(mut self) -> End {
        let error = match self.follow() {
            Ok(end) => return end,
            Err(error) => error,
        };
        // It saves its last status before it records its end.
        let recorded = recorded_end(&self.live.folder);
        let saved = Status::read(&self.live.folder).map(|it| it.map(|status| self.record(&status)));
        let why = match (recorded, saved) {
            (Some(end), Ok(_)) => return end,
            (Some(_), Err(error)) => format!("the supervisor's last report is missing: {error:#}"),
            (None, _) => {
                log::warn!("session {} is broken: {error:#}", self.live.id);
                "the supervisor was gone before it had ended the session, so a lookup may be \
                 missing, and staged files may be unsaved"
                    .into()
            }
        };
        let copies =
            rescue::places(&self.live.folder, &self.live.id).into_iter().find(|it| it.exists());
        let copies = copies.map(|it| {
            format!(
                "staged files were not saved; there are copies of some or all in {}",
                it.display()
            )
        });
        self.pipeline.update(self.live.key, |session| {
            session.warnings.extend(copies);
            vec![bare_event(Kind::Lost, "supervisor", "", why)]
        });
        recorded.unwrap_or(End::Broken)
    }

    fn follow(&mut self) -> Result<End> {
        let mut follower = Follower::connect(&self.live.control_socket())?;
        loop {
            if !self.has_asked_to_end {
                self.live.wait_for_reason_or(Some(follower.as_fd()));
                self.pass_on_reason();
            }
            let status = follower.receive()?;
            self.record(&status);
            if follower.is_silent() && status.end.is_none() {
                self.pipeline.queue_update(self.live.key, note_silence);
            }
            if !status.faults.is_empty() {
                follower.acknowledge(self.stored);
            }
            if let Some(end) = status.end {
                return Ok(end);
            }
        }
    }

    /// Tells the supervisor, once, if the session is to end.
    fn pass_on_reason(&mut self) {
        let Some(reason) = self.live.reason().filter(|_| !self.has_asked_to_end) else { return };
        self.has_asked_to_end = true;
        // If it has gone, the follower says so. If not, whoever asked kills it in time.
        if let Err(error) = self.live.control().and_then(|control| control.end(reason)) {
            log::warn!("cannot end session {}: {error:#}", self.live.id);
        }
    }

    /// A lost mask weakens no rule that the BPF LSM layer holds.
    fn weakened(&self, status: &Status) -> Assessment {
        let is_moot =
            status.weakened == Assessment::default() || self.kernel.has_lsm(self.live.key);
        if is_moot { Assessment::default() } else { status.weakened.clone() }
    }

    fn record(&mut self, status: &Status) {
        self.live.masks.replace(&status.masks);
        let faults = status.faults.iter().filter(|fault| fault.number > self.stored);
        let dropped = faults.clone().filter(|fault| fault.kind == FaultKind::Dropped);
        let warnings: Vec<_> = dropped.map(|fault| fault.reason.clone()).collect();
        let faults: Vec<_> = faults.map(fault_event).collect();
        let weakened = self.weakened(status);
        if faults.is_empty() && lower_coverage(&mut self.live.snapshot(), &weakened).is_empty() {
            return;
        }
        let update = move |session: &mut Session| {
            session.warnings.extend(warnings);
            [lower_coverage(session, &weakened), faults].concat()
        };
        let told = self.pipeline.queue_update(self.live.key, update);
        // The session's backlog must not put off its end.
        let is_stored = loop {
            match told.recv_timeout(REASON_PAUSE) {
                Err(RecvTimeoutError::Timeout) => self.pass_on_reason(),
                heard => break heard.is_ok(),
            }
        };
        if is_stored {
            self.stored = status.faults.iter().map(|it| it.number).fold(self.stored, u32::max);
        }
    }
}

/// For a session that the first release started. Nothing has changed, so there is no event.
fn note_silence(session: &mut Session) -> Vec<Event> {
    for (rule, &held) in &session.coverage {
        let caveat = Caveat { rule: rule.clone(), text: SILENT.into() };
        let is_concerned = held == Coverage::Killed || rule == builtin::DEFAULT_CONNECT;
        if is_concerned && !session.caveats.contains(&caveat) {
            session.caveats.push(caveat);
        }
    }
    Vec::new()
}

fn fault_event(fault: &Fault) -> Event {
    match &fault.kind {
        FaultKind::Resolver => bare_event(Kind::Lost, "resolver", "", fault.reason.clone()),
        FaultKind::Dropped => bare_event(Kind::Lost, "supervisor", "", fault.reason.clone()),
        FaultKind::Conflict(path) => {
            bare_event(Kind::Session, "conflict", path, fault.reason.clone())
        }
        FaultKind::Unsaved(path) => {
            bare_event(Kind::Session, "unsaved", path, fault.reason.clone())
        }
    }
}
