//! The one evaluator behind live sessions, recordings, strace logs and `explain`. It does no I/O.

mod case;
mod hint;
mod probes;
mod recorded;
mod verdict;

pub use crate::syscalls::Change;
pub(crate) use hint::danger;
pub use hint::{address_entry, path_entry, program_entry};
pub use probes::{LASTING_SHELL, Probes};
pub use recorded::{HANDSHAKE, UNSENT_CONNECT, bytes as event_bytes, rejudge};
pub use verdict::{judge, judge_unbound};

use fence_common::command::Finding;
use fence_model::{Entries, Event, Outcome, Verdict};
use std::net::SocketAddr;
use std::sync::Arc;

/// Something that a process did or tried.
#[derive(Clone, Copy, Debug)]
pub struct Attempt<'a> {
    pub act: Act<'a>,
    /// 0 if the call succeeded.
    pub errno: i32,
    /// fence killed the caller.
    pub killed: bool,
    /// fence was in force, so a failure may be its doing.
    pub enforced: bool,
    /// The caller's resolved executable.
    pub exe: &'a [u8],
}

/// Paths are absolute and resolved.
#[derive(Clone, Copy, Debug)]
pub enum Act<'a> {
    Read {
        path: &'a [u8],
    },
    Write {
        path: &'a [u8],
        /// The old name of a rename or hard link.
        from: Option<&'a [u8]>,
        change: Change,
    },
    Exec {
        program: &'a [u8],
        /// The name that it was started by, which differs for a link or a script.
        invoked: &'a [u8],
        /// With the program's name first.
        argv: &'a [Vec<u8>],
        /// The kernel's, which saw the arguments whole.
        finding: Option<Finding>,
    },
    Connect {
        peer: SocketAddr,
        host: Option<&'a str>,
        standing: PeerKind,
        /// False for a UDP `connect`, which sends nothing.
        sent: bool,
    },
    ConnectUnix {
        /// A path, or `@` and an abstract name.
        name: &'a [u8],
        standing: PeerKind,
    },
    Listen {
        address: SocketAddr,
    },
    Lookup {
        name: &'a str,
    },
    Syscall {
        name: &'a str,
    },
    ForeignAbi,
    RawSocket,
}

/// What a peer is to the session, apart from the rules on its address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PeerKind {
    Stranger,
    /// The session itself listens there.
    Own,
    /// The resolver opened it for an allowed name.
    Named,
    /// A loopback port with no listener, or a socket file that does not exist.
    Nobody,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Judgement {
    pub verdict: Verdict,
    pub outcome: Outcome,
    pub rule: Option<Arc<str>>,
    pub reason: Option<String>,
    /// The lines of a policy that would allow the act.
    pub hint: Option<String>,
    /// What following the hint would hand over.
    pub warning: Option<String>,
    /// The hint's entries, if a grant could do the same.
    pub grantable: Option<Entries>,
    /// As in an event.
    pub granted: Option<u32>,
    pub revoked: Option<u32>,
    pub ends_session: bool,
    /// The policy refuses the act, rather than let it pass or only report it.
    pub stops: bool,
}

impl Judgement {
    /// Writes the judgement into `event`, in place of any that it had.
    pub fn apply(self, event: &mut Event) {
        event.verdict = self.verdict;
        event.outcome = self.outcome;
        event.rule = self.rule;
        if self.reason.is_some()
            || self.hint.is_some()
            || self.granted.is_some()
            || event.details.is_some()
        {
            let details = event.details_mut();
            (details.reason, details.granted, details.revoked) =
                (self.reason, self.granted, self.revoked);
            (details.hint, details.warning, details.grantable) = (self.hint, self.warning, None);
        }
    }

    /// For an act that no hint should invite.
    pub fn drop_hint(&mut self) {
        (self.hint, self.warning, self.grantable) = (None, None, None);
    }
}
