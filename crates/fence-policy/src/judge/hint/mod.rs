//! The narrowest lines of a policy that would allow what was refused.
//!
//! They are dotted keys, so they can follow a policy's `version` and `extends` as they are.

pub mod danger;
mod entries;
mod port;
mod saving;

pub use entries::{address_entry, path_entry, program_entry};
pub(super) use port::port_in;

use super::case::{Case, Question};
use super::{Act, Attempt, Change, Judgement, PeerKind};
use crate::bound::any_matches;
use crate::language::Syntax;
use crate::print::lift_key;
use crate::{Bound, BoundRule, Policy, builtin, parse_peer, quoted};
use fence_model::{Entries, Kind};
use std::collections::BTreeMap;

/// A lookup does not show which port is wanted.
const USUAL_PORT: u16 = 443;
const GUESSED: &str = "the port is a guess";
/// The shipped rule on sudo and the like, which cannot work even if it is lifted.
const ESCALATION: &str = "privilege-escalation";

#[derive(Default)]
pub(super) struct Hint {
    /// By key.
    lines: BTreeMap<String, Vec<String>>,
    grantable: Entries,
    needs_policy: bool,
    warning: Option<&'static str>,
    /// For a lookup.
    port: Option<u16>,
    is_guess: bool,
}

impl Hint {
    /// `None` where allowing cannot work.
    pub fn of(
        bound: &Bound,
        attempt: &Attempt,
        cases: &[Option<Case>],
        port: Option<u16>,
    ) -> Option<Self> {
        let mut hint = Self { port, ..Self::default() };
        for case in cases.iter().flatten().filter(|case| case.denied || case.is_unlisted()) {
            let naming =
                bound.denies.iter().filter(|rule| case.denied && case.question.is_named_by(rule));
            let (mut is_named, mut needs_entry) = (false, !is_listed(bound, case));
            for rule in naming {
                is_named = true;
                match &*rule.id {
                    id if builtin::is_default(id) => needs_entry = true,
                    builtin::PROGRAMS_ON_PATH => (needs_entry, hint.needs_policy) = (true, true),
                    id if builtin::is_reserved(id) || id == ESCALATION => return None,
                    _ => hint.lift(bound, rule, attempt, case.question)?,
                }
            }
            (is_named || !case.denied).then_some(())?;
            if needs_entry {
                hint.allow(bound, attempt, case.question)?;
            }
        }
        (!hint.lines.is_empty()).then_some(hint)
    }

    pub fn give_to(self, judgement: &mut Judgement) {
        let line = |(key, entries): (&String, &Vec<String>)| {
            format!("{key} = [{}]", Vec::from_iter(entries.iter().map(|it| quoted(it))).join(", "))
        };
        let mut text = Vec::from_iter(self.lines.iter().map(line)).join("\n");
        text.extend(self.is_guess.then(|| format!(" # {GUESSED}")));
        text.extend(self.warning.map(|warning| format!(" # warning: {warning}")));
        judgement.hint = Some(text);
        judgement.warning = self.warning.map(Into::into);
        judgement.grantable = (!self.needs_policy).then_some(self.grantable);
    }

    fn add(&mut self, key: String, entry: String) {
        let entries = self.lines.entry(key).or_default();
        if !entries.contains(&entry) {
            entries.push(entry);
        }
    }

    fn allow(&mut self, bound: &Bound, attempt: &Attempt, question: Question) -> Option<()> {
        let (kind, entry) = match question {
            Question::Read(path) => (Kind::Read, path_entry(bound, path)),
            Question::Write(path) | Question::Rename(path) => {
                let (entry, pattern) = saving::write_entry(bound, attempt, path)?;
                self.warning = self.warning.or(danger::of_write(bound, &pattern));
                (Kind::Write, entry)
            }
            Question::Exec { program, .. } => (Kind::Exec, program_entry(bound, program)),
            Question::Connect(..) | Question::Socket(_) if is_own(attempt) => {
                (Kind::Connect, "self".into())
            }
            Question::Listen(address) => (Kind::Listen, address_entry(address)),
            _ => (Kind::Connect, self.peer_entry(bound, question)?),
        };
        Policy::default().allow(kind, &entry).ok()?;
        self.needs_policy |= !self.grantable.add(kind, &entry);
        self.add(format!("allow.{kind}"), entry);
        Some(())
    }

    fn peer_entry(&mut self, bound: &Bound, question: Question) -> Option<String> {
        let entry = match question {
            Question::Connect(peer, Some(host)) => format!("{}:{}", plain(host)?, peer.port()),
            Question::Connect(peer, None) => {
                Some(address_entry(peer)).filter(|_| peer.port() != 0)?
            }
            Question::Lookup(name) => {
                self.is_guess = self.port.is_none();
                format!("{}:{}", plain(name)?, self.port.unwrap_or(USUAL_PORT))
            }
            Question::Socket(name) => {
                self.warning = self.warning.or(danger::of_socket(name));
                return Some(format!("unix:{}", path_entry(bound, name)));
            }
            _ => return None,
        };
        let peer = parse_peer(&entry).ok()?;
        // A name such as `localhost` or `1` would be read as an address.
        (peer.is_name() || matches!(question, Question::Connect(_, None))).then_some(())?;
        self.warning = self.warning.or(danger::of_peer(&peer));
        Some(entry)
    }

    /// Takes this one act out of a deny rule.
    fn lift(
        &mut self,
        bound: &Bound,
        rule: &BoundRule,
        attempt: &Attempt,
        question: Question,
    ) -> Option<()> {
        self.needs_policy = true;
        let entries = match question {
            Question::Read(path) | Question::Write(path) | Question::Rename(path) => {
                // An exception is a whole tree, and `?` would stand for other names too.
                let makes_folder =
                    matches!(attempt.act, Act::Write { change: Change::MakeFolder, .. });
                let is_exact = rule.names_write(path) && str::from_utf8(path).is_ok();
                (is_exact && !makes_folder).then_some(())?;
                let pattern = crate::PathPattern::literal(&String::from_utf8_lossy(path));
                let danger = match question {
                    Question::Read(_) => None,
                    _ => danger::of_write(bound, &pattern),
                };
                self.warning = danger.or(rule.names_read(path).then_some(danger::SECRET));
                vec![path_entry(bound, path)]
            }
            Question::Exec { program, invoked, arguments, .. } => {
                let named =
                    [program, invoked].into_iter().filter(|it| rule.names_command(it, arguments));
                named
                    .map(|it| entries::command_entry(bound, it, arguments))
                    .collect::<Option<_>>()?
            }
            Question::Connect(peer, _) if rule.names_peer(peer) => {
                let entry = self.peer_entry(bound, Question::Connect(peer, None))?;
                let by_name = |host| rule.names_host(host, peer.port());
                let is_twice =
                    matches!(question, Question::Connect(_, Some(host)) if by_name(host));
                let name = is_twice.then(|| self.peer_entry(bound, question));
                [Some(entry)].into_iter().chain(name).collect::<Option<_>>()?
            }
            // Only a rule that names hosts can have a name among its exceptions.
            Question::Lookup(_) if !rule.has_hosts() => return None,
            Question::Listen(address) => vec![address_entry(address)],
            Question::Syscall(_) => {
                let BoundRule { id, action, always, reason, syscalls, .. } = rule.clone();
                let alone =
                    BoundRule { id, action, always, reason, syscalls, ..BoundRule::default() };
                let is_all = rule.syscalls.len() == 1 && *rule == alone;
                return is_all.then(|| self.add("drop".into(), rule.id.to_string()));
            }
            _ => vec![self.peer_entry(bound, question)?],
        };
        self.warning = danger::of_rule(&rule.id).or(self.warning);
        for entry in entries {
            Syntax::Text.check(&entry).ok()?;
            self.add(lift_key(&rule.id), entry);
        }
        Some(())
    }
}

/// Whether it would be allowed but for the deny rules. Where one applies, the table leaves that out.
fn is_listed(bound: &Bound, case: &Case) -> bool {
    match case.question {
        _ if !case.denied => case.allowed,
        // Only an entry for the very file gives it with its secrets.
        Question::Read(path) if bound.redaction(path).is_some() => false,
        Question::Read(path) => any_matches(&bound.read, path) || bound.lists_for_writing(path),
        Question::Write(path) | Question::Rename(path) => bound.lists_for_writing(path),
        Question::Connect(peer, _) => {
            case.allowed || bound.connect.iter().any(|it| it.matches_address(peer))
        }
        Question::Listen(address) => bound.listen.iter().any(|it| it.matches_address(address)),
        Question::Socket(name) => bound.any_unix || any_matches(&bound.unix, name),
        // The policy may have the name on another port alone.
        Question::Lookup(_) => false,
        _ => case.allowed,
    }
}

fn is_own(attempt: &Attempt) -> bool {
    matches!(
        attempt.act,
        Act::Connect { standing: PeerKind::Own, .. }
            | Act::ConnectUnix { standing: PeerKind::Own, .. }
    )
}

/// The agent chose the name, which must not become a pattern.
fn plain(name: &str) -> Option<&str> {
    let name = name.strip_suffix('.').unwrap_or(name);
    name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte)).then_some(name)
}
