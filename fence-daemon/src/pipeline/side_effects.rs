//! Acts that the policy allows, and that still go otherwise than outside a session. They become quiet
//! events, so that a command which then fails can be told why.

use super::translator::Translator;
use fence_model::{Event, Kind, Outcome, Verdict};
use fence_policy::builtin;
use std::net::SocketAddr;

const FIRST_FREE_PORT: u16 = 1024;
const OWNERS: &str = "Root has no capabilities in this session, so it cannot give a file away. The machine policy can.";
const PORTS: &str = "Root has no capabilities in this session, so it needs a port from 1024 up. The machine policy has them all.";
const MODES: &str = "Root has no capabilities in this session, so a file's mode binds it too. Under the machine policy it does not.";
const MOUNTS: &str = "In a session these are on different mounts, so a rename cannot move it. Copy it, or make the temp file beside its target.";
const UNMADE: &str = "This scratch tree is read-only, since its folder could not be made or no overlay can cover it.";
const MOUNT_POINT: &str =
    "In a session this is a mount point, so it can be emptied, but not removed or renamed.";

impl Translator {
    pub(super) fn note_side_effect(&self, errno: i32, event: &mut Event) {
        let profile = &self.profile;
        if event.verdict != Verdict::Allow || profile.is_attached || event.unresolved {
            return;
        }
        let bound = self.version.policy.bound();
        let is_bare_root = profile.uid == 0 && !bound.sudo;
        let is_low =
            || event.target.parse::<SocketAddr>().is_ok_and(|it| it.port() < FIRST_FREE_PORT);
        let why = match (event.kind, errno) {
            (Kind::Read, 0) if bound.redaction(event.target.as_bytes()).is_some() => {
                event.details_mut().redacted = true;
                if profile.redacted_files.contains(&event.target) {
                    (event.verdict, event.rule) =
                        (Verdict::Quiet, Some(builtin::CONFINEMENT.into()));
                }
                return;
            }
            _ if let Some(why) = self.lag_behind_grant(errno, event) => why,
            (Kind::Write, libc::EPERM) if is_bare_root && event.op.contains("chown") => OWNERS,
            (Kind::Listen, libc::EACCES) if is_bare_root && is_low() => PORTS,
            (Kind::Read | Kind::Write, libc::EACCES)
                if is_bare_root && !event.target.starts_with("/proc/") =>
            {
                MODES
            }
            (Kind::Write, libc::EROFS) if bound.is_scratch(event.target.as_bytes()) => UNMADE,
            (Kind::Write, libc::EBUSY) => MOUNT_POINT,
            // mv copies by itself.
            (Kind::Write, libc::EXDEV)
                if event.op.starts_with("rename") && !event.exe.ends_with("/mv") =>
            {
                MOUNTS
            }
            _ => return,
        };
        (event.verdict, event.outcome) = (Verdict::Quiet, Outcome::Blocked);
        event.rule = Some(builtin::CONFINEMENT.into());
        event.details_mut().reason = Some(why.into());
    }
}
