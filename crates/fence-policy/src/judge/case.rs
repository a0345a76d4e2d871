//! What the compiled table says of an attempt, and which of the rules name it.

use super::{Act, Attempt, Change, PeerKind};
use crate::syscalls::usual_name;
use crate::{BoundRule, Compiled, Facts, Redacted, builtin};
use fence_common::command::{Finding, NO_RANK};
use std::net::SocketAddr;

/// One question to the policy. A rename asks two, as does a command.
#[derive(Clone, Copy)]
pub enum Question<'a> {
    Read(&'a [u8]),
    Write(&'a [u8]),
    Rename(&'a [u8]),
    Exec {
        program: &'a [u8],
        invoked: &'a [u8],
        arguments: &'a [Vec<u8>],
        finding: Finding,
    },
    Connect(SocketAddr, Option<&'a str>),
    Socket(&'a [u8]),
    Listen(SocketAddr),
    Lookup(&'a str),
    Syscall(&'a str),
    /// An act that only the built-in rule with this id names.
    BuiltIn(&'static str),
}

#[derive(Clone, Copy)]
pub struct Case<'a> {
    pub question: Question<'a>,
    /// Some deny rule names it.
    pub denied: bool,
    /// Some allow entry covers it.
    pub allowed: bool,
    /// It is a miss of the kind that ordinary programs make, which no `default-*` rule counts.
    pub routine: bool,
}

impl<'a> Case<'a> {
    /// The questions that an attempt raises. Nothing is allocated.
    pub fn all_of(policy: &Compiled, attempt: &Attempt<'a>) -> [Option<Self>; 2] {
        let (bound, errno) = (policy.bound(), attempt.errno);
        let absent = matches!(errno, libc::ENOENT | libc::ENOTDIR);
        let by_facts = |question, facts: Facts, vouched: bool, routine| Self {
            question,
            denied: facts.is_denied(),
            allowed: facts.is_allowed() || vouched,
            routine,
        };
        let read = |path, routine| {
            by_facts(Question::Read(path), policy.match_path(path).into(), false, routine)
        };
        let by_rules = |question: Question<'a>, allowed| Self {
            question,
            denied: bound.denies.iter().any(|rule| question.is_named_by(rule)),
            allowed,
            routine: false,
        };
        let is_vouched = |standing| match standing {
            PeerKind::Own => bound.connect_self,
            standing => standing == PeerKind::Named,
        };
        let case = match attempt.act {
            Act::Read { path } => {
                let mut case = read(path, absent);
                // A session that opens the real file is killed or refused.
                let is_shown = |file: &Redacted| {
                    errno == 0 && !attempt.killed && (attempt.enforced || !file.is_denied)
                };
                case.denied =
                    case.denied && !bound.redaction(path).is_some_and(|it| absent || is_shown(it));
                case
            }
            Act::Write { path, from, change } => {
                let routine = match change {
                    Change::MakeFolder => errno == libc::EEXIST || bound.makes_folder(path),
                    Change::Remove => absent,
                    _ => false,
                };
                // `git clone` and `cp -l` try a link across mounts, and copy when that fails.
                let falls_back = change == Change::Link && errno == libc::EXDEV;
                let old = from.map(|from| Self::write(policy, from, change, falls_back));
                return [Some(Self::write(policy, path, change, routine)), old];
            }
            Act::Exec { program, .. } if errno != 0 => read(program, true),
            Act::Exec { program, invoked, argv, finding } => {
                let arguments = argv.get(1..).unwrap_or_default();
                let finding =
                    finding.unwrap_or_else(|| policy.finding(program, invoked, arguments));
                let command = Self {
                    question: Question::Exec { program, invoked, arguments, finding },
                    denied: u32::from(finding.rank) != NO_RANK,
                    allowed: finding.allowed != 0,
                    routine: false,
                };
                return [Some(command), Some(read(program, false))];
            }
            Act::Connect { peer, host, standing, sent } => {
                let (question, port) = (Question::Connect(peer, host), peer.port());
                let routine = !sent || standing == PeerKind::Nobody;
                let facts = policy.match_connect(peer).into();
                let mut case = by_facts(question, facts, is_vouched(standing), routine);
                if let Some(host) = host {
                    case.denied |= bound.denies.iter().any(|rule| rule.names_host(host, port));
                    case.allowed = case.allowed
                        || bound.connect.iter().any(|p| p.matches_name(host) && p.has_port(port));
                }
                case
            }
            Act::ConnectUnix { name, standing } => {
                let (facts, routine) =
                    (policy.match_unix(name).into(), standing == PeerKind::Nobody);
                by_facts(Question::Socket(name), facts, is_vouched(standing), routine)
            }
            Act::Listen { address } => by_facts(
                Question::Listen(address),
                policy.match_listen(address).into(),
                false,
                false,
            ),
            Act::Lookup { name } => {
                let allowed = bound.connect.iter().any(|pattern| pattern.matches_name(name));
                by_rules(Question::Lookup(name), allowed)
            }
            Act::Syscall { name } => match by_rules(Question::Syscall(name), true) {
                case if !case.denied && builtin::SOMETIMES_DANGEROUS_SYSCALLS.contains(&name) => {
                    by_rules(Question::BuiltIn(builtin::SYSCALLS), true)
                }
                case => case,
            },
            Act::ForeignAbi => by_rules(Question::BuiltIn(builtin::FOREIGN_ABI), true),
            Act::RawSocket => by_rules(Question::BuiltIn(builtin::RAW_SOCKETS), true),
        };
        [Some(case), None]
    }

    fn write(policy: &Compiled, path: &'a [u8], change: Change, routine: bool) -> Self {
        let facts = Facts::from(policy.match_path(path));
        let (question, denied) = match change {
            Change::Rename => (Question::Rename(path), facts.is_rename_denied()),
            _ => (Question::Write(path), facts.is_write_denied()),
        };
        Self { question, denied, allowed: facts.is_writable(), routine }
    }

    /// Nothing allows it, and it counts.
    pub fn is_unlisted(&self) -> bool {
        !self.allowed && !self.routine
    }
}

impl<'a> Question<'a> {
    pub fn is_named_by(&self, rule: &BoundRule) -> bool {
        match *self {
            Self::Read(path) => rule.names_read(path),
            Self::Write(path) => rule.names_write(path),
            Self::Rename(path) => rule.names_write(path) || rule.ancestors().any(|a| a == path),
            Self::Exec { program, invoked, arguments, .. } => {
                rule.names_command(program, arguments) || rule.names_command(invoked, arguments)
            }
            Self::Connect(peer, host) => {
                rule.names_peer(peer) || host.is_some_and(|host| rule.names_host(host, peer.port()))
            }
            Self::Socket(name) => rule.names_socket(name),
            Self::Listen(address) => rule.names_listener(address),
            Self::Lookup(name) => rule.names_lookup(name),
            Self::Syscall(name) => {
                rule.syscalls.iter().any(|it| usual_name(it) == usual_name(name))
            }
            Self::BuiltIn(id) => &*rule.id == id,
        }
    }

    pub fn path(&self) -> Option<&'a [u8]> {
        match *self {
            Self::Read(path) | Self::Write(path) | Self::Rename(path) | Self::Socket(path) => {
                Some(path)
            }
            _ => None,
        }
    }

    /// The rule that denies it if nothing allows it, and that rule's reason.
    pub fn default_rule(&self) -> (&'static str, &'static str) {
        match self {
            Self::Read(_) => (builtin::DEFAULT_READ, "The policy does not allow reading here."),
            Self::Write(_) | Self::Rename(_) => (
                builtin::DEFAULT_WRITE,
                "The policy does not allow writing here. Use the work folder or /tmp.",
            ),
            Self::Connect(..) | Self::Socket(_) | Self::Lookup(_) => {
                (builtin::DEFAULT_CONNECT, "The policy does not allow this destination.")
            }
            Self::Listen(_) => {
                (builtin::DEFAULT_LISTEN, "The policy does not allow listening on this address.")
            }
            Self::Exec { .. } | Self::Syscall(_) | Self::BuiltIn(_) => {
                (builtin::DEFAULT_EXEC, "The policy does not allow this command.")
            }
        }
    }
}
