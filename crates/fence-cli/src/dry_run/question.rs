//! The one `explain`, behind both the command and scenarios.

use super::DryRun;
use anyhow::{Context, Result};
use fence_model::text::from_bytes;
use fence_model::{Kind, Mode, Verdict};
use fence_policy::PathPattern;
use fence_policy::builtin::DEFAULT_CONNECT;
use fence_policy::judge::{Act, Judgement};
use fence_policy::requests::{HttpRequest, judge_request};
use std::net::SocketAddr;

/// An act to judge. Paths may be relative, or start with `~` or `$WORKDIR`.
pub enum Question {
    Read(Vec<u8>),
    Write(Vec<u8>),
    Connect(SocketAddr),
    /// The name is not looked up.
    ConnectHost(String, Option<u16>),
    /// A path, or `@` and an abstract name.
    ConnectUnix(String),
    Listen(SocketAddr),
    /// With the program first.
    Exec(Vec<Vec<u8>>),
    Syscall(String),
    Request(HttpRequest),
}

impl Question {
    pub fn request(text: &str) -> Result<Self> {
        let request = HttpRequest::parse(text).with_context(|| format!("cannot read `{text}`"))?;
        Ok(Self::Request(HttpRequest { method: request.method.to_ascii_uppercase(), ..request }))
    }
}

pub struct Answer {
    pub kind: Kind,
    /// As an event would give it.
    pub target: String,
    pub argv: Option<Vec<String>>,
    pub judgement: Judgement,
    /// What a real run could find otherwise.
    pub note: Option<&'static str>,
}

impl Answer {
    fn new(kind: Kind, target: impl ToString, judgement: Judgement) -> Self {
        Self { kind, target: target.to_string(), argv: None, judgement, note: None }
    }
}

impl DryRun<'_> {
    pub(crate) fn answer(&self, question: &Question) -> Result<Answer> {
        Ok(match question {
            Question::Read(path) => {
                let path = self.resolve(path);
                self.file_answer(Kind::Read, &path, self.read(&path))
            }
            Question::Write(path) => {
                let path = self.resolve(path);
                self.file_answer(Kind::Write, &path, self.write(&path))
            }
            Question::Connect(peer) => {
                let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
                let is_local = peer.ip().is_loopback() || peer.ip().is_unspecified();
                self.peer_answer(peer.to_string(), self.connect(peer, None), is_local)
            }
            Question::ConnectHost(name, port) => {
                let target = port.map_or_else(|| name.clone(), |port| format!("{name}:{port}"));
                let judgement = self.connect_host(name, *port);
                let note = (judgement.verdict == Verdict::Allow)
                    .then_some("The name was not looked up. A denied address stays closed.");
                Answer { note, ..Answer::new(Kind::Connect, target, judgement) }
            }
            Question::ConnectUnix(name) => {
                let is_abstract = name.starts_with('@');
                let name =
                    if is_abstract { name.clone().into() } else { self.resolve(name.as_bytes()) };
                let may_be_own = is_abstract || self.write(&name).verdict == Verdict::Allow;
                let target = format!("unix:{}", from_bytes(&name));
                self.peer_answer(target, self.connect_unix(&name), may_be_own)
            }
            &Question::Listen(address) => {
                let judgement = self.judge(Act::Listen { address });
                let is_local = judgement.verdict == Verdict::Allow
                    && self.policy.match_listen(address).is_local_only();
                let note = is_local.then_some(
                    "Only this machine can connect. `--allow-listen` opens it to others.",
                );
                Answer { note, ..Answer::new(Kind::Listen, address, judgement) }
            }
            Question::Request(request) => {
                let bound = self.policy.bound();
                let is_gated = bound.gated_hosts().iter().any(|host| request.is_to(host));
                let judgement = match (request.fault(), request.address()) {
                    (Some(fault), _) if is_gated => {
                        fault.judge(bound.mode, judge_request(bound, request, None))
                    }
                    _ if is_gated => judge_request(bound, request, None),
                    (_, Some(address)) => self.connect((address, request.port).into(), None),
                    _ => self.connect_host(&request.host, Some(request.port)),
                };
                let note = (!is_gated).then_some(
                    "This host has no `http` rule for that port, so only the connection is judged.",
                );
                Answer { note, ..Answer::new(Kind::Http, request, judgement) }
            }
            Question::Exec(argv) => self.exec_answer(argv)?,
            Question::Syscall(name) => {
                Answer::new(Kind::Syscall, name, self.judge(Act::Syscall { name }))
            }
        })
    }

    fn file_answer(&self, kind: Kind, path: &[u8], judgement: Judgement) -> Answer {
        let bound = self.policy.bound();
        let is_named = |it: &PathPattern| it.stem().starts_with(b"/run/") && it.matches(path);
        let is_hidden = path.starts_with(b"/run/")
            && bound.mode != Mode::Audit
            && !bound.any_unix
            && !bound.read.iter().chain(&bound.write).chain(&bound.unix).any(is_named);
        let note = match kind {
            _ if judgement.verdict != Verdict::Allow => None,
            Kind::Read if bound.redaction(path).is_some() => {
                Some("A session sees it without its secrets.")
            }
            Kind::Write if bound.is_scratch(path) => {
                Some("It is in a scratch tree, so the change is thrown away at the end.")
            }
            Kind::Read if is_hidden => Some(
                "A session has a /run of its own, which shows only what an entry or PATH names there.",
            ),
            _ => None,
        };
        Answer { note, ..Answer::new(kind, from_bytes(path), judgement) }
    }

    fn peer_answer(&self, target: String, judgement: Judgement, may_be_own: bool) -> Answer {
        let is_unlisted = judgement.rule.as_deref() == Some(DEFAULT_CONNECT);
        let note = (may_be_own && is_unlisted && self.policy.bound().connect_self)
            .then_some("`self` allows it if the session itself listens there.");
        Answer { note, ..Answer::new(Kind::Connect, target, judgement) }
    }

    /// Of the programs that the command starts, the first that is refused, or else the last.
    fn exec_answer(&self, argv: &[Vec<u8>]) -> Result<Answer> {
        let starts = self.starts(argv);
        let mut judged = starts.iter().map(|start| (start, self.exec(start)));
        let refusal = judged.clone().find(|(_, judgement)| judgement.verdict != Verdict::Allow);
        let (start, judgement) =
            refusal.or_else(|| judged.next_back()).context("nothing would start")?;
        Ok(Answer {
            argv: Some(argv.iter().map(|word| from_bytes(word).into_owned()).collect()),
            ..Answer::new(Kind::Exec, from_bytes(&start.program), judgement)
        })
    }
}
