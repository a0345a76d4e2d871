//! Asks the judge about each act, and makes an event of those that are wanted.

use super::links::UsualSymlinks;
use super::stitch::Mark;
use super::syntax::{Returned, TracedCall};
use super::tasks::Task;
use crate::offline::input::Lines;
use crate::offline::output::Output;
use crate::offline::{Gap, Gaps, Tally, is_violation};
use anyhow::Result;
use fence_model::{Event, Kind, Time, result_name, text};
use fence_policy::Compiled;
use fence_policy::judge::{Act, Attempt, Judgement, PeerKind, judge, judge_unbound};
use std::borrow::Cow;
use std::net::SocketAddr;
use std::rc::Rc;

/// A call: who made it, where the log shows it, and how it ended.
#[derive(Clone)]
pub struct Origin {
    pub task: Rc<Task>,
    pub mark: Mark,
    pub op: &'static str,
    /// `None` if the log does not show the result.
    pub errno: Option<i32>,
}

impl Origin {
    pub fn new(task: Rc<Task>, mark: Mark, op: &'static str, call: &TracedCall) -> Self {
        Self { task, mark, op, errno: (call.returned != Returned::Unknown).then(|| call.errno()) }
    }
}

pub struct Recorder<'a, 'o> {
    pub policy: &'a Compiled,
    /// The log's files.
    names: &'a [String],
    output: &'a mut Output<'o>,
    failure: Option<anyhow::Error>,
}

impl<'a, 'o> Recorder<'a, 'o> {
    pub fn new(policy: &'a Compiled, names: &'a [String], output: &'a mut Output<'o>) -> Self {
        Self { policy, names, output, failure: None }
    }

    /// Fails if an event could not be passed on.
    pub fn check(&mut self) -> Result<()> {
        self.failure.take().map_or(Ok(()), Err)
    }

    pub fn gaps(&mut self) -> &mut Gaps {
        &mut self.output.summary.gaps
    }

    pub fn gap(&mut self, gap: Gap, mark: Mark) {
        self.output.summary.gaps.add(gap, &self.names[mark.file], mark.line);
    }

    pub fn exit(&mut self, pid: u32, mark: Mark) {
        if self.output.options.exits && self.failure.is_none() {
            let exit = Event { kind: Kind::Exit, pid, time: Time(mark.time), ..Event::default() };
            self.failure = self.output.emit(exit, None, self.policy).err();
        }
    }

    /// Counts what shows only at a file's end.
    pub fn note_end(&mut self, lines: &Lines, strays: &Tally) {
        self.gaps().add_tally(Gap::Unparsed, lines.name(), strays);
        self.gaps().add_many(Gap::CutShort, lines.name(), lines.number(), lines.is_cut.into());
    }

    /// The name by which the rules know a path.
    pub fn ruled<'p>(&self, path: &'p [u8]) -> Cow<'p, [u8]> {
        if self.output.options.host_links { path.into() } else { UsualSymlinks::follow(path) }
    }

    pub fn judge(&self, origin: &Origin, act: Act) -> Judgement {
        let exe = origin.task.process.exe.borrow();
        let errno = origin.errno.unwrap_or(0);
        let ask = |act: Act| {
            judge(self.policy, &Attempt { act, errno, killed: false, enforced: false, exe: &exe })
        };
        match act {
            Act::Read { path } => ask(Act::Read { path: &self.ruled(path) }),
            Act::Write { path, from, change } => {
                let from = from.map(|from| self.ruled(from));
                ask(Act::Write { path: &self.ruled(path), from: from.as_deref(), change })
            }
            Act::Exec { program, invoked, argv, finding } => {
                let (program, invoked) = (&self.ruled(program), &self.ruled(invoked));
                ask(Act::Exec { program, invoked, argv, finding })
            }
            Act::ConnectUnix { name, standing } => {
                ask(Act::ConnectUnix { name: &self.ruled(name), standing })
            }
            act => ask(act),
        }
    }

    /// Returns whether the act is a violation.
    pub fn record(&mut self, origin: &Origin, act: Act) -> bool {
        self.record_as(origin, act, self.judge(origin, act), |_| {})
    }

    pub fn record_unbound(&mut self, origin: &Origin, address: SocketAddr) {
        let (act, errno) = (Act::Listen { address }, origin.errno.unwrap_or(0));
        let exe = origin.task.process.exe.borrow().clone();
        let attempt = Attempt { act, errno, killed: false, enforced: false, exe: &exe };
        self.record_as(origin, act, judge_unbound(self.policy, &attempt), |_| {});
    }

    pub fn record_as(
        &mut self,
        origin: &Origin,
        act: Act,
        judgement: Judgement,
        amend: impl FnOnce(&mut Event),
    ) -> bool {
        self.output.summary.events += 1;
        let is_violation = is_violation(&judgement);
        if (is_violation || self.output.options.all) && self.failure.is_none() {
            let mut event = self.event(origin, act);
            judgement.apply(&mut event);
            amend(&mut event);
            self.failure = self.output.emit(event, None, self.policy).err();
        }
        is_violation
    }

    fn event(&self, Origin { task, mark, op, errno }: &Origin, act: Act) -> Event {
        let mut escaped = false;
        let mut spell = |bytes: &[u8]| {
            let text = text::from_bytes(bytes);
            escaped |= matches!(text, Cow::Owned(_));
            text.into_owned()
        };
        let address =
            |at: SocketAddr| SocketAddr::new(at.ip().to_canonical(), at.port()).to_string();
        let mut event = Event {
            seq: self.output.summary.events,
            time: Time(mark.time),
            session: self.names[0].as_str().into(),
            op: Cow::Borrowed(op),
            result: errno.map_or("unknown", result_name).into(),
            pid: task.process.pid.get(),
            ppid: task.process.parent,
            exe: spell(&task.process.exe.borrow()).into(),
            ..Event::default()
        };
        let details = event.details_mut();
        (details.file, details.line) = (Some(self.names[mark.file].clone()), Some(mark.line));
        (event.kind, event.target) = match act {
            Act::Read { path } => (Kind::Read, spell(path)),
            Act::Write { path, from, .. } => {
                details.from = from.map(&mut spell);
                (Kind::Write, spell(path))
            }
            Act::Exec { program, invoked, argv, .. } => {
                details.from = (invoked != program).then(|| spell(invoked));
                let argv: Vec<_> = argv.iter().map(|argument| spell(argument)).collect();
                fence_model::secrets::mask_arguments(details.argv.insert(argv).as_mut_slice());
                (Kind::Exec, spell(program))
            }
            Act::Connect { peer, host, standing, .. } => {
                (details.host, details.own) = (host.map(Into::into), standing == PeerKind::Own);
                (Kind::Connect, address(peer))
            }
            Act::ConnectUnix { name, standing } => {
                details.own = standing == PeerKind::Own;
                (Kind::Connect, format!("unix:{}", spell(name)))
            }
            Act::Listen { address: at } => (Kind::Listen, address(at)),
            Act::Lookup { name } => (Kind::Dns, name.to_owned()),
            Act::Syscall { name } => (Kind::Syscall, name.to_owned()),
            Act::ForeignAbi | Act::RawSocket => (Kind::Syscall, (*op).to_owned()),
        };
        Event { escaped, ..event }
    }
}
