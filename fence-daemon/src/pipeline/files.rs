//! Records of calls on files.

use super::record::{Record, text_for};
use super::tracker::SessionTracker;
use fence_common::record::{RecordFlags, Subject};
use fence_model::{Event, Kind, Mode, Outcome, Verdict};
use fence_policy::judge::{Act, Change, Judgement};
use fence_policy::syscalls;
use fence_policy::{Facts, NoSymlinks, builtin};
use std::borrow::Cow;

const TOO_DEEP: &str = "fence could not follow this path to its root, so it cannot be allowed.";
const LINK_GONE: &str =
    "The call led outside what the policy allows, by a link that has since changed.";

impl SessionTracker {
    pub(super) fn file(&mut self, record: &Record, event: &mut Event) {
        let op = record.syscall_or("open");
        event.op = op.into();
        event.kind = match record.subject {
            Subject::READ => Kind::Read,
            Subject::FAILED_EXEC => Kind::Exec,
            _ => Kind::Write,
        };
        let [spelt, spelt_from, _] = record.parts;
        let is_nameless = record.has(RecordFlags::ANONYMOUS) && spelt_from.is_empty();
        if is_nameless || spelt.is_empty() || matches!(record.error(), libc::EFAULT | libc::EBADF) {
            return without_path(record, event);
        }
        self.root.look_through(record.pid);
        let role = syscalls::role(op);
        let change = role.change();
        let mut path = match record.has(RecordFlags::RESOLVED) {
            true => Cow::Borrowed(spelt),
            false => {
                self.root.resolve(spelt, role.follows_target(record.detail), event.time).into()
            }
        };
        let follows_from =
            change == Change::Link && record.detail & libc::AT_SYMLINK_FOLLOW as u32 != 0;
        let mut from = (!spelt_from.is_empty())
            .then(|| self.root.resolve(spelt_from, follows_from, event.time));
        let mut judgement = self.judge_file(record, &path, from.as_deref(), change);

        if self.was_misled(record, &judgement) {
            path = fence_policy::resolve(&NoSymlinks, spelt, false).into();
            from = from.map(|_| fence_policy::resolve(&NoSymlinks, spelt_from, false));
            judgement = self.judge_file(record, &path, from.as_deref(), change);
        }
        if judgement.verdict == Verdict::Allow {
            judgement =
                self.recheck_allowed(record, &path, from.as_deref(), event).unwrap_or(judgement);
        }
        if judgement.stops && judgement.outcome == Outcome::Allowed && from.is_some() {
            // By way of a link, which the programs cannot follow, a denied file may have a new name.
            self.must_kill |= from.as_deref().is_some_and(|from| self.facts(from).is_denied());
        }
        event.target = text_for(event, &path);
        if let Some(from) = from {
            event.details_mut().from = Some(text_for(event, &from));
        }
        self.apply(judgement, event);
    }

    pub(super) fn judge_file(
        &self,
        record: &Record,
        path: &[u8],
        from: Option<&[u8]>,
        change: Change,
    ) -> Judgement {
        let act = match record.subject {
            Subject::READ => Act::Read { path },
            Subject::FAILED_EXEC => {
                Act::Exec { program: path, invoked: path, argv: &[], finding: None }
            }
            _ => Act::Write { path, from, change },
        };
        self.judge(record, act)
    }

    pub(super) fn facts(&self, path: &[u8]) -> Facts {
        self.policy.match_path(path).into()
    }

    /// Whether a symlink that was made after the call gave the wrong path: a write that succeeded
    /// cannot have been on a read-only mount.
    fn was_misled(&self, record: &Record, judgement: &Judgement) -> bool {
        judgement.rule.as_deref() == Some(builtin::DEFAULT_WRITE)
            && judgement.outcome == Outcome::Allowed
            && !record.has(RecordFlags::RESOLVED)
            && !self.session.attached
            && self.session.mode != Mode::Audit
    }

    /// The path is allowed as it resolves now, but the kernel may have seen another.
    fn recheck_allowed(
        &self,
        record: &Record,
        path: &[u8],
        from: Option<&[u8]>,
        event: &mut Event,
    ) -> Option<Judgement> {
        let writes = record.subject == Subject::WRITE;
        let rule = if writes { builtin::DEFAULT_WRITE } else { builtin::DEFAULT_READ };
        let is_unfinished = record.has(RecordFlags::UNFINISHED);
        let why = if is_unfinished { TOO_DEEP } else { LINK_GONE };
        let mut paths = std::iter::once(path).chain(from);
        match record.error() {
            _ if record.has(RecordFlags::KILLED) => {
                Some(self.unexplained_violation(rule, why, Outcome::Killed))
            }
            0 if is_unfinished => Some(self.unexplained_violation(rule, why, Outcome::Allowed)),
            _ if let Some(judgement) = self.judge_moved_mask(record, path, from) => Some(judgement),
            _ if self.session.attached || record.subject == Subject::FAILED_EXEC => None,
            libc::EROFS if !paths.clone().any(|path| self.root.is_read_only(path)) => {
                event.unresolved = true;
                Some(self.unexplained_violation(rule, why, Outcome::Blocked))
            }
            libc::EACCES => {
                // Only where the session can write could it have removed a link.
                let is_explained = |path: &[u8]| {
                    !self.facts(path).is_writable()
                        || path.starts_with(b"/proc/")
                        || self.root.may_have_denied(path, self.uid, writes, event.time)
                };
                event.unresolved = !paths.any(is_explained);
                None
            }
            _ => None,
        }
    }
}

/// A pipe, a socket or a memfd, which is the session's own; or an operand that the kernel rejected.
fn without_path(record: &Record, event: &mut Event) {
    let name = if record.has(RecordFlags::ANONYMOUS) { record.parts[0] } else { b"" };
    let name = text_for(event, name);
    let name = Some(name.trim_matches('/')).filter(|name| !name.is_empty());
    event.target = format!("/dev/fd/{}", name.unwrap_or("unnamed"));
    event.outcome = match record.error() {
        _ if record.has(RecordFlags::KILLED) => Outcome::Killed,
        0 => Outcome::Allowed,
        _ => Outcome::Failed,
    };
    // The kernel could read the operand and the programs could not: another thread took it away.
    let is_refusal = matches!(record.error(), 0 | libc::EROFS | libc::EACCES);
    event.unresolved = record.has(RecordFlags::UNFINISHED) && is_refusal;
}
