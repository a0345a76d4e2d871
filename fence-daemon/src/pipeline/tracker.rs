//! One session as the pipeline follows it, and the steps that all its records share.

use super::feedback::Feedback;
use super::masks::MaskTable;
use super::misses::Activity;
use super::naming::Namer;
use super::recent_peers::RecentPeers;
use super::record::{Record, text_for};
use super::root::Root;
use fence_common::automaton::Endpoint;
use fence_common::record::{RecordFlags, Subject};
use fence_model::{Event, Kind, Labels, Mode, Outcome, Session, Time, Verdict, result_name};
use fence_policy::judge::{Act, Attempt, Judgement, judge};
use fence_policy::{Compiled, has_unheld_files};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use std::sync::Arc;

const MAX_KNOWN_PROGRAMS: usize = 256;

/// What the pipeline needs in order to follow a session.
pub struct Watched {
    pub key: u64,
    /// The pipeline keeps it current.
    pub session: Arc<Mutex<Session>>,
    pub policy: Arc<Compiled>,
    pub root: Root,
    pub masks: MaskTable,
    pub uid: u32,
    /// The journal has not heard of it yet.
    pub is_new: bool,
}

pub struct SessionTracker {
    pub session: Session,
    pub shared: Arc<Mutex<Session>>,
    pub policy: Arc<Compiled>,
    pub root: Root,
    pub masks: MaskTable,
    pub uid: u32,
    pub peers: RecentPeers,
    pub feedback: Feedback,
    pub activity: Activity,
    /// A violation has happened that ends the session.
    pub must_kill: bool,
    /// It has changed since the last batch.
    pub is_changed: bool,
    /// Some forbidden change to a file would only be recorded.
    pub has_unheld_files: bool,
    id: Arc<str>,
    labels: Option<Arc<Labels>>,
    programs: FxHashMap<Vec<u8>, (Arc<str>, bool)>,
}

impl SessionTracker {
    pub fn new(watched: Watched) -> Self {
        let Watched { session: shared, policy, root, masks, uid, is_new, .. } = watched;
        let session = shared.lock().clone();
        let mut tracker = Self {
            id: session.id.as_str().into(),
            labels: None,
            programs: FxHashMap::default(),
            peers: RecentPeers::default(),
            feedback: Feedback::default(),
            activity: if is_new && !session.attached {
                Activity::unused()
            } else {
                Activity::default()
            },
            must_kill: false,
            is_changed: false,
            has_unheld_files: false,
            session,
            shared,
            policy,
            root,
            masks,
            uid,
        };
        tracker.relabel(tracker.session.labels.clone());
        tracker.review_coverage();
        tracker
    }

    pub fn review_coverage(&mut self) {
        self.has_unheld_files = has_unheld_files(self.policy.bound(), &self.session.coverage);
    }

    pub fn relabel(&mut self, labels: Labels) {
        self.labels = (!labels.is_empty()).then(|| Arc::new(labels.clone()));
        self.session.labels = labels;
    }

    /// An event of the daemon's own making.
    pub fn own_event(&self, kind: Kind, op: &'static str) -> Event {
        let (session, labels) = (self.id.clone(), self.labels.clone());
        Event { time: Time::now(), session, labels, kind, op: op.into(), ..Event::default() }
    }

    /// Stands for `count` events that the record lacks.
    pub fn loss(&self, stage: &'static str, count: u64, why: &str) -> Event {
        let mut event = Event { count, ..self.own_event(Kind::Lost, stage) };
        event.details_mut().reason = Some(why.into());
        event
    }

    pub fn count(&mut self, event: &Event) {
        let session = &mut self.session;
        session.events += 1;
        session.violations += if event.is_violation() { event.count } else { 0 };
        session.lost += if event.kind == Kind::Lost { event.count } else { 0 };
        session.unresolved += u64::from(event.unresolved);
    }

    /// `None` for a record that only repeats an earlier one.
    pub fn event_of(&mut self, record: &Record, time: Time, namer: &mut Namer) -> Option<Event> {
        let mut event = Event {
            time,
            session: self.id.clone(),
            labels: self.labels.clone(),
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
                return Some(self.loss("decode", 1, "a record's address could not be read"));
            }
            Subject::CONNECT => self.connect(record, &mut event)?,
            Subject::LISTEN => self.listen(record, &mut event)?,
            Subject::LOOKUP => self.lookup(record, &mut event)?,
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
            _ => return Some(self.loss("decode", 1, "a record was of an unknown kind")),
        }
        if event.is_violation() {
            self.feedback.tell(&event);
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

    pub fn judge(&self, record: &Record, act: Act) -> Judgement {
        let killed = record.has(RecordFlags::KILLED);
        let attempt =
            Attempt { act, errno: record.error(), killed, enforced: true, exe: record.exe };
        judge(&self.policy, &attempt)
    }

    pub fn apply(&mut self, judgement: Judgement, event: &mut Event) {
        self.must_kill |= judgement.ends_session;
        judgement.apply(event);
    }

    /// For an act that was stopped, or that could not be followed, though no rule is seen to name it.
    pub fn unexplained_violation(&self, rule: &str, reason: &str, outcome: Outcome) -> Judgement {
        Judgement {
            verdict: Verdict::Violation,
            outcome,
            rule: Some(rule.into()),
            reason: Some(reason.into()),
            hint: None,
            ends_session: self.session.mode == Mode::Kill,
            stops: true,
        }
    }
}
