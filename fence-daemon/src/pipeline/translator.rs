//! Turning one session's records into events: the steps that all kinds of record share.

use super::Arrival;
use super::feedback::Feedback;
use super::masks::MaskTable;
use super::naming::{History, Namer, News};
use super::policies::{Policies, Version};
use super::recent_peers::RecentPeers;
use super::record::{Record, text_for};
use super::root::Root;
use super::session_events::loss;
use super::stderr::StderrHandle;
use crate::kernel::clock;
use fence_common::automaton::Endpoint;
use fence_common::record::{Header, RecordFlags, Subject};
use fence_model::{Event, Mode, Outcome, Time, Verdict, result_name};
use fence_policy::Compiled;
use fence_policy::judge::{Act, Attempt, Judgement, Probes, judge, judge_unbound};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use std::sync::Arc;

const MAX_KNOWN_PROGRAMS: usize = 256;

/// What outlasts a translator that is stuck.
#[derive(Clone)]
pub struct Profile {
    pub id: Arc<str>,
    pub mode: Mode,
    pub is_attached: bool,
    pub is_ephemeral: bool,
    pub is_single_command: bool,
    /// With no grant or revoke.
    pub policy: Arc<Compiled>,
    pub policies: Policies,
    pub masks: MaskTable,
    pub uid: u32,
    /// The settings files from which a secret was taken.
    pub redacted_files: Vec<String>,
    /// It is only ever taken if a stuck worker has it.
    pub feedback: Arc<Mutex<Feedback>>,
}

/// Its events have no labels yet.
pub struct Translator {
    pub profile: Arc<Profile>,
    /// The policy of the record in hand, and its generation.
    pub version: Arc<Version>,
    pub generation: u32,
    pub root: Root,
    pub peers: RecentPeers,
    pub history: History,
    pub probes: Probes,
    /// The process, target and time of the last refused read that was a violation.
    last_refusal: (u32, String, u64),
    /// A violation has happened that ends the session.
    pub must_kill: bool,
    /// Some forbidden change to a file would only be recorded.
    pub has_unheld_files: bool,
    /// The wall clock's time at boot.
    pub booted: i64,
    programs: FxHashMap<Vec<u8>, (Arc<str>, bool)>,
}

impl Translator {
    pub fn new(profile: Arc<Profile>, root: Root) -> Self {
        Self {
            version: Version::unchanged(profile.policy.clone()),
            generation: 0,
            profile,
            root,
            peers: RecentPeers::default(),
            history: History::default(),
            probes: Probes::default(),
            last_refusal: Default::default(),
            must_kill: false,
            has_unheld_files: false,
            booted: 0,
            programs: FxHashMap::default(),
        }
    }

    pub fn blind(profile: Arc<Profile>) -> Self {
        Self::new(profile, Root::stand_in())
    }

    pub fn set_clock(&mut self) {
        self.booted = Time::now().0 - clock::now() as i64;
    }

    /// `record` is `None` if it could not be parsed. `read_ahead` gives the changes that have been
    /// recorded since it was last called. There is no event for a record that repeats an earlier one.
    pub fn translate(
        &mut self,
        record: Option<Record>,
        stderr: Option<Box<StderrHandle>>,
        read_ahead: &dyn Fn() -> Option<News>,
    ) -> Option<Event> {
        let Some(record) = record else {
            return Some(self.undecoded("a record could not be understood"));
        };
        if !self.choose_policy(&record) {
            return Some(self.undecoded("the policy of a record's moment could not be compiled"));
        }
        let mut event = self.event_of(&record, &Namer { read_ahead })?;
        self.note_side_effect(record.error(), &mut event);
        if self.is_retry(&record, &event) {
            event.verdict = Verdict::Quiet;
        } else if event.is_violation() {
            self.with_feedback(|feedback| feedback.tell(&event, !self.must_kill));
        } else if event.verdict == Verdict::Quiet {
            self.with_feedback(|feedback| feedback.suspect(&event));
        }
        if let Some(stderr) = stderr {
            self.with_feedback(|feedback| feedback.command_started(&event, *stderr));
        }
        Some(event)
    }

    pub fn arrival(&mut self, header: &Header) -> Arrival {
        let (pid, is_payload) = (header.pid, header.subject == Subject::PAYLOAD);
        if is_payload {
            self.root.move_into(pid);
        }
        Arrival { pid, is_payload, time: Time(self.booted + header.time as i64) }
    }

    pub fn with_feedback<T>(&self, work: impl FnOnce(&mut Feedback) -> T) -> Option<T> {
        self.profile.feedback.try_lock().map(|mut feedback| work(&mut feedback))
    }

    pub fn needs_tidying(&self) -> bool {
        self.history.has_missing() || self.with_feedback(|it| it.is_holding()) == Some(true)
    }

    fn undecoded(&self, why: &str) -> Event {
        loss(self.profile.id.clone(), "decode", 1, why)
    }

    fn event_of(&mut self, record: &Record, namer: &Namer) -> Option<Event> {
        let mut event = Event {
            time: Time(self.booted + record.time as i64),
            session: self.profile.id.clone(),
            result: result_name(record.error()).into(),
            pid: record.pid,
            ppid: record.parent,
            command: (record.command != 0).then_some(record.command),
            call: (record.call != 0).then_some(record.call),
            truncated: record.has(RecordFlags::CUT),
            ..Event::default()
        };
        self.name_program(record, &mut event);
        self.must_kill |= record.has(RecordFlags::MUST_KILL);
        match record.subject {
            Subject::READ | Subject::WRITE | Subject::FAILED_EXEC => {
                self.file(record, &mut event, namer)
            }
            Subject::UNIX_BIND => self.unix_bind(record, &mut event, namer),
            Subject::UNIX_CONNECT => self.unix_connect(record, &mut event, namer),
            Subject::CONNECT | Subject::LISTEN
                if record.parts[0].len() != size_of::<Endpoint>() =>
            {
                return Some(self.undecoded("a record's address could not be read"));
            }
            Subject::CONNECT => self.connect(record, &mut event)?,
            Subject::LISTEN => self.listen(record, &mut event)?,
            Subject::LOOKUP => self.lookup(record, &mut event)?,
            Subject::REQUEST => {
                if self.request(record, &mut event).is_none() {
                    return Some(self.undecoded("a gateway's report could not be read"));
                }
            }
            Subject::EXEC => self.exec(record, &mut event),
            Subject::EXIT => self.exit(record, &mut event),
            Subject::SYSCALL | Subject::FOREIGN_ABI | Subject::RAW_SOCKET => {
                self.syscall(record, &mut event)
            }
            Subject::OTHER_FAMILY => self.other_family(record, &mut event),
            Subject::UNKNOWN_SYSCALL => self.unknown_syscall(record, &mut event),
            Subject::COMMAND_START | Subject::COMMAND_MORE | Subject::COMMAND_END => {
                self.command(record, &mut event)
            }
            _ => return Some(self.undecoded("a record was of an unknown kind")),
        }
        Some(event)
    }

    fn name_program(&mut self, record: &Record, event: &mut Event) {
        if let Some((exe, escaped)) = self.programs.get(record.exe) {
            (event.exe, event.escaped) = (exe.clone(), *escaped);
            return;
        }
        if self.programs.len() >= MAX_KNOWN_PROGRAMS {
            self.programs.clear();
        }
        event.exe = text_for(event, record.exe).into();
        self.programs.insert(record.exe.to_vec(), (event.exe.clone(), event.escaped));
    }

    fn is_retry(&mut self, record: &Record, event: &Event) -> bool {
        const SPAN_NANOS: u64 = 1_000_000_000;
        let is_refused_read = record.subject == Subject::READ && event.outcome == Outcome::Blocked;
        if !(self.version.policy.bound().quiet_retries && is_refused_read && event.is_violation()) {
            return false;
        }
        let (pid, target, time) = &self.last_refusal;
        let is_retry =
            (*pid, target) == (record.pid, &event.target) && record.time < time + SPAN_NANOS;
        if !is_retry {
            self.last_refusal = (record.pid, event.target.clone(), record.time);
        }
        is_retry
    }

    pub fn judge(&self, record: &Record, act: Act) -> Judgement {
        let killed = record.has(RecordFlags::KILLED);
        let attempt =
            Attempt { act, errno: record.error(), killed, enforced: true, exe: record.exe };
        let judge = if record.has(RecordFlags::UNBOUND) { judge_unbound } else { judge };
        let mut judgement = judge(&self.version.policy, &attempt);
        self.probes.excuse(&self.version.policy, record.pid, &attempt, &mut judgement);
        self.note_change(&act, &mut judgement);
        judgement
    }

    pub fn apply(&mut self, mut judgement: Judgement, event: &mut Event) {
        self.must_kill |= judgement.ends_session;
        let grantable = self.grantable(&mut judgement);
        judgement.apply(event);
        if grantable.is_some() {
            event.details_mut().grantable = grantable;
        }
    }

    /// For an act that was stopped, or that could not be followed, though no rule is seen to name it.
    pub fn unexplained_violation(&self, rule: &str, reason: &str, outcome: Outcome) -> Judgement {
        Judgement {
            verdict: Verdict::Violation,
            outcome,
            rule: Some(rule.into()),
            reason: Some(reason.into()),
            ends_session: self.profile.mode == Mode::Kill,
            stops: true,
            ..Judgement::default()
        }
    }
}
