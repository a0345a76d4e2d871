//! Judging a stored event again, under any policy.

use super::case::{Case, Question};
use super::hint::port_in;
use super::verdict::{decide, hint_at_port, unbound_cases};
use super::{Act, Attempt, Change, Judgement, PeerKind};
use crate::requests::{HttpRequest, judge_request};
use crate::{Compiled, builtin};
use fence_model::{Event, Kind, Outcome, Verdict, result_name};
use std::borrow::Cow;
use std::net::SocketAddr;

/// The `op` of a UDP `connect`, which sends nothing. A recording has no other sign of that.
pub const UNSENT_CONNECT: &str = "connect-udp";
/// The `op` of an `http` event for a connection that ended before any request.
pub const HANDSHAKE: &str = "handshake";
const LAST_ERRNO: i32 = 133;

/// `None` for a kind that is not judged, or a target that cannot be read. The outcome stays the
/// event's own, since another policy does not change what happened.
pub fn rejudge(policy: &Compiled, event: &Event) -> Option<Judgement> {
    let details = event.details();
    let target = &*bytes(event, &event.target);
    let from = details.from.as_deref().map(|from| bytes(event, from));
    let errno = (0..=LAST_ERRNO).find(|&errno| result_name(errno) == event.result);
    let errno = errno.unwrap_or(libc::EIO);
    let standing = |may_be_nobody: bool| match event.outcome {
        _ if details.own => PeerKind::Own,
        Outcome::Failed if may_be_nobody => PeerKind::Nobody,
        _ => PeerKind::Stranger,
    };
    let argv: Vec<_> =
        details.argv.iter().flatten().map(|a| bytes(event, a).into_owned()).collect();
    let act = match event.kind {
        Kind::Read => Act::Read { path: target },
        Kind::Write => {
            let change = match Change::of(&event.op) {
                // The event lacks the call's flags.
                Change::Open => Change::of_open(event.verdict != Verdict::Allow, errno),
                change => change,
            };
            Act::Write { path: target, from: from.as_deref(), change }
        }
        Kind::Exec => {
            let invoked = from.as_deref().unwrap_or(target);
            Act::Exec { program: target, invoked, argv: &argv, finding: None }
        }
        Kind::Connect => match target.strip_prefix(b"unix:") {
            Some(name) => {
                let standing = standing(matches!(errno, libc::ENOENT | libc::ECONNREFUSED));
                Act::ConnectUnix { name, standing }
            }
            None => {
                let peer: SocketAddr = event.target.parse().ok()?;
                let ip = peer.ip().to_canonical();
                let unanswered = matches!(errno, libc::ECONNREFUSED | libc::EINPROGRESS);
                Act::Connect {
                    peer,
                    host: details.host.as_deref(),
                    standing: standing(unanswered && (ip.is_loopback() || ip.is_unspecified())),
                    sent: event.op != UNSENT_CONNECT,
                }
            }
        },
        Kind::Listen => Act::Listen { address: event.target.parse().ok()? },
        Kind::Http => return rejudge_request(policy, event),
        Kind::Dns => Act::Lookup { name: &event.target },
        Kind::Syscall => match event.rule.as_deref() {
            Some(builtin::FOREIGN_ABI) => Act::ForeignAbi,
            Some(builtin::RAW_SOCKETS) => Act::RawSocket,
            _ => Act::Syscall { name: &event.target },
        },
        Kind::Command | Kind::Exit | Kind::Session | Kind::Lost => return None,
    };
    let exe = &bytes(event, &event.exe);
    let attempt = Attempt { act, errno, killed: false, enforced: details.redacted, exe };
    // A `listen` that follows its `bind` is never a violation of its own.
    let is_unbound = event.op == "listen" && event.is_violation();
    let mut cases =
        if is_unbound { unbound_cases(policy, &attempt) } else { Case::all_of(policy, &attempt) };
    // The change that had the last word on it then still has.
    let is_open = |case: &&mut Case| !matches!(case.question, Question::Exec { .. });
    for case in cases.iter_mut().flatten().filter(is_open) {
        case.allowed = (case.allowed || details.granted.is_some()) && details.revoked.is_none();
        case.routine &= details.revoked.is_none();
    }
    let mut judgement = Judgement {
        outcome: event.outcome,
        granted: details.granted,
        revoked: details.revoked,
        ..decide(policy, &attempt, cases)
    };
    // Of the command line that showed a lookup's port, only the hint is left.
    let hint = details.hint.as_ref().filter(|hint| event.kind == Kind::Dns && !hint.contains('#'));
    if let Some(port) = hint.and_then(|hint| port_in(hint.as_bytes(), &event.target)) {
        hint_at_port(policy, &attempt, port, &mut judgement);
    }
    // The command line that made it a tool's own probe is not in the event.
    let was_probe = event.verdict == Verdict::Quiet && event.rule == judgement.rule;
    let excuses = [super::probes::may_be_probe, super::probes::may_be_shells_own];
    if was_probe && excuses.iter().any(|excuses| excuses(policy, &attempt, &judgement)) {
        (judgement.verdict, judgement.ends_session) = (Verdict::Quiet, false);
    }
    Some(judgement)
}

fn rejudge_request(policy: &Compiled, event: &Event) -> Option<Judgement> {
    let (details, rule) = (event.details(), event.rule.clone());
    let (outcome, granted, revoked) = (event.outcome, details.granted, details.revoked);
    let own = Judgement {
        verdict: event.verdict,
        outcome,
        rule,
        reason: details.reason.clone(),
        ..Judgement::default()
    };
    // The record lacks the headers that these rules go by.
    if [builtin::AMBIGUOUS_REQUEST, builtin::OTHER_CREDENTIALS]
        .contains(&own.rule.as_deref().unwrap_or_default())
        || event.op == HANDSHAKE
    {
        return Some(own);
    }
    let word = granted.map(|_| true).or(revoked.map(|_| false));
    let judged = judge_request(policy.bound(), &HttpRequest::parse(&event.target).ok()?, word);
    let has_failed = own.rule.as_deref() == Some(builtin::CONFINEMENT);
    let judged = if has_failed && judged.verdict == Verdict::Allow { own } else { judged };
    Some(Judgement { outcome, granted, revoked, ..judged })
}

/// Undoes `model::text::from_bytes`. Only a value with a stray byte was escaped by it.
pub fn bytes<'a>(event: &Event, text: &'a str) -> Cow<'a, [u8]> {
    if !event.escaped {
        return text.as_bytes().into();
    }
    let hex = |digits| u8::from_str_radix(str::from_utf8(digits).ok()?, 16).ok();
    let (mut plain, mut rest) = (Vec::new(), text.as_bytes());
    while let Some(&first) = rest.first() {
        let stray = rest.strip_prefix(b"\\x").and_then(|digits| hex(digits.get(..2)?));
        plain.push(stray.unwrap_or(first));
        let length = if stray.is_some() { 4 } else { 1 + usize::from(rest.starts_with(b"\\\\")) };
        rest = &rest[length..];
    }
    if str::from_utf8(&plain).is_ok() { text.as_bytes().into() } else { plain.into() }
}
