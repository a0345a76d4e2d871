//! Records of calls on files.

use super::naming::{Doubt, Moment, Named, Namer, Question, Spelling, change_in, needs_name};
use super::record::{Record, text_for};
use super::session_events::bare_event;
use super::translator::Translator;
use crate::kernel::clock;
use fence_common::record::{RecordFlags, Subject};
use fence_model::{Event, Kind, Outcome, Time, Verdict};
use fence_policy::judge::{Act, Attempt, Change, Judgement};
use fence_policy::syscalls::{self, Role};
use fence_policy::{Facts, builtin};

const TOO_DEEP: &str = "fence could not follow this path to its root, so it cannot be allowed.";
const LINK_GONE: &str =
    "The call led outside what the policy allows, by a link that has since changed.";
const LINK_UNKNOWN: &str =
    "This call, or one just before it, may have gone through a link that fence could not follow.";
const FOLDER_GONE: &str = "Calls went through this name, which something outside the session has \
                           since removed. It may have been a link.";
const DETACHED: &str = "The host has removed or unmounted a folder above this file, so the path \
                        starts at that folder.";

impl Translator {
    pub(super) fn file(&mut self, record: &Record, event: &mut Event, namer: &Namer) {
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
        let role = syscalls::role(op);
        let (target, source) = self.name_operands(record, role, event.time, namer);
        self.history.review_looks(&self.root);
        let casts_doubt =
            self.history.settle(&self.root, Moment::of(record), [Some(&target), source.as_ref()]);
        let doubt = source.as_ref().map_or(target.doubt, |source| source.doubt.max(target.doubt));
        let (path, from) = (target.path, source.map(|source| source.path));
        let settings = self.drafted_settings(record, &path);
        let path = settings.clone().map_or(path, String::into_bytes);
        let change = match role.change() {
            Change::Open => {
                Change::of_open(record.detail & libc::O_CREAT as u32 != 0, record.error())
            }
            change => change,
        };
        let mut judgement = self.judge_file(record, &path, from.as_deref(), change);
        if settings.is_some() {
            judgement.outcome = Outcome::Blocked;
        }
        let lists_folder = record.subject == Subject::READ
            && change == Change::of_open(false, record.error())
            && record.detail & libc::O_DIRECTORY as u32 != 0;
        if lists_folder && judgement.grantable.is_none() {
            // It would lift the rule from all that is in the folder, for a tool that only walks past.
            judgement.drop_hint();
        }

        let is_in_doubt = casts_doubt || (needs_name(record.error()) && self.minds(doubt));
        let climbs = || [0, 1].into_iter().any(|part| Spelling::of(record, part).climbs());
        let is_unseen = self.root.is_blind() && judgement.outcome == Outcome::Allowed;
        if record.has(RecordFlags::DETACHED) || (is_in_doubt && (is_unseen || climbs())) {
            // The path is a guess, which is no ground for a violation.
            judgement = Judgement { outcome: judgement.outcome, ..Judgement::default() };
        }
        if record.has(RecordFlags::DETACHED) {
            (event.unresolved, judgement.reason) = (true, Some(DETACHED.into()));
        } else if judgement.verdict == Verdict::Allow && !self.may_lag(record, &judgement) {
            judgement =
                self.recheck_allowed(record, &path, from.as_deref(), event).unwrap_or(judgement);
        }
        if is_in_doubt {
            event.unresolved = true;
            judgement.reason.get_or_insert_with(|| LINK_UNKNOWN.into());
        }
        if judgement.stops && judgement.outcome == Outcome::Allowed && from.is_some() {
            // By way of a link, which the programs cannot follow, a denied file may have a new name.
            let exchanges =
                role.change() == Change::Rename && record.detail & libc::RENAME_EXCHANGE != 0;
            let mut moved = from.iter().chain(exchanges.then_some(&path));
            self.must_kill |=
                moved.any(|moved| self.version.policy.match_path(moved).denies_read());
        }
        event.target = text_for(event, &path);
        if let Some(from) = from {
            event.details_mut().from = Some(text_for(event, &from));
        }
        self.apply(judgement, event);
    }

    /// The git settings that a call was meant for, if it has changed their draft in a way that the
    /// supervisor will undo.
    fn drafted_settings(&self, record: &Record, path: &[u8]) -> Option<String> {
        let (policy, bound) = (&self.version.policy, self.version.policy.bound());
        let mut all = bound.git_settings.iter().filter(|it| path.ends_with(it.as_bytes()));
        let settings = all.find(|it| bound.draft_of(it).as_bytes() == path)?;
        let attempt = Attempt {
            act: Act::Read { path },
            errno: 0,
            killed: false,
            enforced: true,
            exe: record.exe,
        };
        let is_change = record.subject == Subject::WRITE && record.error() == 0;
        (is_change && !self.probes.is_git_on_branches(policy, record.pid, &attempt))
            .then(|| settings.clone())
    }

    /// The file that a call acted on, and the old name of a rename or link.
    fn name_operands(
        &mut self,
        record: &Record,
        role: Role,
        time: Time,
        namer: &Namer,
    ) -> (Named, Option<Named>) {
        if record.has(RecordFlags::RESOLVED) {
            if record.subject == Subject::WRITE && self.minds(Doubt::Last) {
                self.history.add_file(Moment::of(record), record.parts[0]);
            }
            return (Named::sure(record.parts[0].to_vec()), None);
        }
        let change = role.change();
        let spelling = |part| match (change, role) {
            (Change::Open, _) | (Change::Other, Role::Change(..) | Role::Exec(_)) => {
                Spelling::of(record, part)
            }
            _ => Spelling::of_entry(record, part),
        };
        let follows_source =
            change == Change::Link && record.detail & libc::AT_SYMLINK_FOLLOW as u32 != 0;
        let target =
            self.name(record, spelling(0), role.follows_target(record.detail), time, namer);
        let source = (!record.parts[1].is_empty())
            .then(|| self.name(record, spelling(1), follows_source, time, namer));
        (target, source)
    }

    pub(super) fn name(
        &mut self,
        record: &Record,
        spelling: Spelling,
        follows: bool,
        time: Time,
        namer: &Namer,
    ) -> Named {
        self.root.look_through(record.pid);
        let follows = follows || spelling.names_a_folder();
        let (moment, errno) = (Moment::of(record), record.error());
        let minds_last = follows && errno == 0 && self.minds(Doubt::Last);
        let question = Question { spelling, follows, minds_last, moment, time, errno };
        namer.name(&mut self.history, &self.root, question)
    }

    /// An event for each folder that calls were named by, and that may have been a symlink.
    /// While the session runs, the record of its own removal of one is awaited for a while.
    pub(super) fn late_doubts(&mut self, has_ended: bool) -> Vec<Event> {
        let doubt = |path: Vec<u8>| {
            let bare = bare_event(Kind::Write, "unknown", "", FOLDER_GONE.into());
            let (time, session) = (Time::now(), self.profile.id.clone());
            let mut event = Event { time, session, unresolved: true, ..bare };
            event.target = text_for(&mut event, &path);
            event
        };
        let now = if has_ended { u64::MAX } else { clock::now() };
        let mut paths = self.history.unexplained(&self.root, now);
        // The supervisor makes these for its mounts, and removes them at the end.
        let bound = self.version.policy.bound();
        let is_top = |path: &[u8]| {
            bound.write.iter().any(|it| it.is_folder() && it.prefix().as_bytes() == path)
        };
        let is_provided = |path: &[u8]| {
            is_top(path)
                || bound.makes_folder(path)
                || bound.scratch.iter().any(|it| it.prefix().as_bytes() == path)
        };
        paths.retain(|path| self.profile.is_attached || !is_provided(path));
        // They are sorted, so the folders below one follow it.
        paths.dedup_by(|path, above| {
            path.strip_prefix(&**above).is_some_and(|it| it.starts_with(b"/"))
        });
        paths.into_iter().map(doubt).collect()
    }

    /// Whether this doubt about a call that succeeded could hide a violation.
    ///
    /// Any file that is gone may have been a symlink. But a call that follows the last name changes
    /// only a file that exists, and where mounts hold the rules it cannot have been a forbidden one.
    pub(super) fn minds(&self, doubt: Doubt) -> bool {
        match doubt {
            Doubt::None => false,
            Doubt::Last => self.has_unheld_files || self.has_unheld_revoke(),
            Doubt::Folder => true,
        }
    }

    /// No mount holds it, and the session's coverage may not say so yet.
    fn has_unheld_revoke(&self) -> bool {
        self.profile.is_attached
            && self.version.changes.iter().any(|it| it.revokes && it.patterns.has_paths())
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
        self.version.policy.match_path(path).into()
    }

    /// Whether the refusal may be that of a process which a grant has not reached.
    fn may_lag(&self, record: &Record, judgement: &Judgement) -> bool {
        judgement.granted.is_some() && matches!(record.error(), libc::EACCES | libc::EROFS)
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
        // The name of a writable tree itself lies in the folder above.
        let is_read_only = |path: &[u8]| {
            let above = path.iter().rposition(|&byte| byte == b'/').map(|at| &path[..at.max(1)]);
            let is_top = self.version.policy.bound().write.iter().any(|it| it.stem() == path);
            self.root.is_read_only(path)
                || above.is_some_and(|it| is_top && self.root.is_read_only(it))
        };
        match record.error() {
            _ if record.has(RecordFlags::KILLED) => {
                Some(self.unexplained_violation(rule, why, Outcome::Killed))
            }
            0 if is_unfinished => Some(self.unexplained_violation(rule, why, Outcome::Allowed)),
            _ if let Some(judgement) = self.judge_moved_mask(record, path, from, event) => {
                Some(judgement)
            }
            _ if self.profile.is_attached || record.subject == Subject::FAILED_EXEC => None,
            libc::EROFS if self.root.is_blind() => {
                event.unresolved = true;
                None
            }
            libc::EROFS if !paths.clone().any(is_read_only) => {
                event.unresolved = true;
                Some(self.unexplained_violation(rule, why, Outcome::Blocked))
            }
            libc::EACCES => {
                // Only where the session can write could it have removed a link.
                let is_explained = |path: &[u8]| {
                    !self.facts(path).is_writable()
                        || path.starts_with(b"/proc/")
                        || self.root.may_have_denied(path, self.profile.uid, writes, event.time)
                };
                event.unresolved |= !paths.any(is_explained);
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
    // No entry is made or removed in a pipe or the like: another thread swapped the descriptor.
    let was_swapped = change_in(record).is_some();
    event.unresolved = (record.has(RecordFlags::UNFINISHED) && is_refusal) || was_swapped;
}

#[cfg(test)]
mod tests {
    use super::*;
    use fence_common::record::Header;

    #[test]
    fn a_change_to_a_folder_without_a_path_is_a_doubt() {
        let is_unresolved = |syscall: libc::c_long, errno: i32| {
            let header = Header {
                subject: Subject::WRITE,
                flags: RecordFlags::ANONYMOUS,
                syscall: syscall as _,
                errno: errno as _,
                parts: [2, 0, 0],
                ..bytemuck::Zeroable::zeroed()
            };
            let (bytes, mut event) = ([b'/'; size_of::<Header>()], Event::default());
            without_path(&Record::parse(header, &bytes).unwrap(), &mut event);
            event.unresolved
        };
        assert!(is_unresolved(libc::SYS_unlinkat, 0));
        assert!(!is_unresolved(libc::SYS_unlinkat, libc::ENOTDIR));
        assert!(!is_unresolved(libc::SYS_fchmod, 0));
    }
}
