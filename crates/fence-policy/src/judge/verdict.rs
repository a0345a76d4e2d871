//! Choosing the rule to report for an attempt, and its outcome.

use super::case::{Case, Question};
use super::hint::Hint;
use super::{Act, Attempt, Change, Judgement, PeerKind};
use crate::{Action, BoundRule, Compiled, Facts};
use fence_model::{Mode, Outcome, Verdict};

const UNNAMED: &str = "The compiled policy denies this, but fence cannot tell by which rule.";

/// Gives the verdict on one attempt. It allocates nothing if the verdict is `allow`.
pub fn judge(policy: &Compiled, attempt: &Attempt) -> Judgement {
    decide(policy, attempt, Case::all_of(policy, attempt))
}

/// For a `listen` with no `bind`. That needs an entry for every address, since loopback's cover only a `bind`.
pub fn judge_unbound(policy: &Compiled, attempt: &Attempt) -> Judgement {
    decide(policy, attempt, unbound_cases(policy, attempt))
}

pub(super) fn unbound_cases<'a>(policy: &Compiled, attempt: &Attempt<'a>) -> [Option<Case<'a>>; 2] {
    let mut cases = Case::all_of(policy, attempt);
    if let (Act::Listen { address }, [Some(case), _]) = (attempt.act, &mut cases) {
        case.allowed &= !policy.match_listen(address).is_local_only();
    }
    cases
}

pub(super) fn decide<'a>(
    policy: &'a Compiled,
    attempt: &Attempt,
    all_cases: [Option<Case<'a>>; 2],
) -> Judgement {
    let cases = all_cases.iter().flatten().filter(|case| case.denied || case.is_unlisted());
    let mut hits = Vec::new();
    cases.for_each(|case| add_hits(policy, attempt, case, &mut hits));
    let stops = hits.iter().any(|hit| hit.stops);
    let outcome = outcome(attempt, stops);
    let Some(first) = hits.iter().min_by_key(|hit| (hit.action, hit.rank)) else {
        return Judgement { outcome, ..Judgement::default() };
    };
    let bound = policy.bound();
    let (default_id, default_reason) = first.question.default_rule();
    let default_reason = if first.is_unnamed { UNNAMED } else { default_reason };
    let ends_session = |hit: &RuleHit| match hit.action {
        Action::Kill => hit.stops,
        action => action == Action::Block && bound.mode == Mode::Kill,
    };
    let mut judgement = Judgement {
        verdict: if first.action == Action::Quiet { Verdict::Quiet } else { Verdict::Violation },
        outcome,
        rule: Some(first.rule.map_or_else(|| default_id.into(), |rule| rule.id.clone())),
        reason: first.rule.map_or_else(|| Some(default_reason.into()), |rule| rule.reason.clone()),
        ends_session: hits.iter().any(ends_session),
        stops,
        ..Judgement::default()
    };
    Hint::of(bound, attempt, &all_cases, None)
        .into_iter()
        .for_each(|it| it.give_to(&mut judgement));
    judgement
}

/// Gives a refused lookup the hint for this port.
pub(super) fn hint_at_port(
    policy: &Compiled,
    attempt: &Attempt,
    port: u16,
    judgement: &mut Judgement,
) {
    let hint = Hint::of(policy.bound(), attempt, &Case::all_of(policy, attempt), Some(port));
    hint.into_iter().for_each(|hint| hint.give_to(judgement));
}

/// One rule that an act breaks.
struct RuleHit<'a> {
    question: Question<'a>,
    /// `None` for a `default-*` rule.
    rule: Option<&'a BoundRule>,
    /// The rule's, or quiet for a program that it excuses.
    action: Action,
    rank: usize,
    stops: bool,
    /// The table denies the act, and no rule's own patterns do.
    is_unnamed: bool,
}

fn add_hits<'a>(
    policy: &'a Compiled,
    attempt: &Attempt,
    case: &Case<'a>,
    all: &mut Vec<RuleHit<'a>>,
) {
    let (bound, question) = (policy.bound(), case.question);
    let is_excused = |rule: &BoundRule| {
        (rule.excuses(attempt.exe, question.path()) || is_login(policy, rule, attempt))
            && is_installed(policy, attempt)
    };
    let action = |rule: &BoundRule| if is_excused(rule) { Action::Quiet } else { rule.action };
    // The recorded arguments may be cut short, so the kernel's finding counts as well.
    let (kernel_rank, kernel_stops) = match question {
        Question::Exec { finding, .. } => (Some(usize::from(finding.rank)), finding.stopped != 0),
        _ => (None, false),
    };
    let (mut is_refused, earlier_hits) = (false, all.len());
    for (rank, rule) in bound.denies.iter().enumerate().filter(|_| case.denied) {
        if kernel_rank == Some(rank) || question.is_named_by(rule) {
            let stops = rule.stops(bound.mode) || kernel_stops;
            all.push(RuleHit {
                question,
                rule: Some(rule),
                action: action(rule),
                rank,
                stops,
                is_unnamed: false,
            });
            is_refused |= rule.action != Action::Flag;
        }
    }
    if case.denied && all.len() == earlier_hits {
        let (rank, stops) = (bound.denies.len(), bound.mode != Mode::Audit || kernel_stops);
        let action = Action::Block;
        all.push(RuleHit { question, rule: None, action, rank, stops, is_unnamed: true });
    } else if case.is_unlisted() && !is_refused {
        // To make a cache, a program may first have to make the folders above it.
        let widened = match (attempt.act, question) {
            (Act::Write { change: Change::MakeFolder, .. }, Question::Write(path)) => {
                Question::Rename(path)
            }
            _ => question,
        };
        let rule = bound.fallbacks.iter().filter(|rule| {
            let is_for_some = rule.action == Action::Quiet && !rule.quiet_for.is_empty();
            widened.is_named_by(rule) && (!is_for_some || is_excused(rule))
        });
        let rule = rule.min_by_key(|rule| action(rule));
        let (action, stops) = (rule.map_or(Action::Block, action), bound.mode != Mode::Audit);
        all.push(RuleHit {
            question,
            rule,
            action,
            rank: bound.denies.len(),
            stops,
            is_unnamed: false,
        });
    }
}

/// In a container these work, and PAM has each of them try to start a keyring.
fn is_login(policy: &Compiled, rule: &BoundRule, attempt: &Attempt) -> bool {
    const PROGRAMS: [&[u8]; 6] =
        [b"/su", b"/sudo", b"/runuser", b"/login", b"/sshd", b"/sshd-session"];
    matches!(attempt.act, Act::Syscall { name: "keyctl" })
        && &*rule.id == crate::builtin::SYSCALLS
        && PROGRAMS.iter().any(|name| attempt.exe.ends_with(name))
        && policy.bound().writes_everything()
}

/// An agent could give any name to a program in a tree that it can write. Where it can write them
/// all, as in a container, the system's folders must do.
pub(super) fn is_installed(policy: &Compiled, attempt: &Attempt) -> bool {
    let facts = Facts::from(policy.match_path(attempt.exe));
    let is_the_systems = || {
        policy.bound().writes_everything()
            && [&b"/usr/"[..], b"/bin/", b"/opt/"].iter().any(|it| attempt.exe.starts_with(it))
    };
    let matched = policy.match_path(attempt.exe);
    let is_guarded = matched.denies_write() && !matched.denies_read();
    let is_fixed = (!facts.is_writable() || is_the_systems()) && !facts.is_denied();
    attempt.exe.starts_with(b"/") && (is_guarded || is_fixed)
}

fn outcome(attempt: &Attempt, stops: bool) -> Outcome {
    let is_refusal = match (attempt.act, attempt.errno) {
        _ if attempt.killed => return Outcome::Killed,
        (_, 0) => return Outcome::Allowed,
        (Act::Connect { standing, .. }, libc::EINPROGRESS) if standing != PeerKind::Nobody => {
            return Outcome::Allowed;
        }
        (_, libc::EACCES | libc::EROFS | libc::EPERM | libc::EBUSY | libc::EXDEV) => true,
        (Act::ConnectUnix { standing: PeerKind::Stranger, .. }, libc::ENOENT) => true,
        (Act::Lookup { .. }, _) | (Act::ForeignAbi, libc::ENOSYS) => true,
        _ => false,
    };
    if attempt.enforced && stops && is_refusal { Outcome::Blocked } else { Outcome::Failed }
}
