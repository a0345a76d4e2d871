//! Records of sockets and name lookups.

use super::naming::{Namer, Spelling};
use super::recent_peers::remember;
use super::record::{Record, text_for};
use super::translator::Translator;
use fence_common::automaton::Endpoint;
use fence_common::record::RecordFlags;
use fence_model::{Event, Kind, Outcome, Verdict};
use fence_policy::judge::{Act, Change, PeerKind, UNSENT_CONNECT};
use std::ffi::OsStr;
use std::net::SocketAddr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileTypeExt;

/// Within this many nanoseconds, one process's lookups of a name are one act.
const LOOKUP_SPAN: u64 = 2_000_000_000;
const NO_QUIC: &str = "A host with a secret or a rule on requests may be at this address, so its port takes only TCP.";
const NO_RESOLVER: &str = "fence had no resolver for this lookup, so it cannot tell the name.";

fn extends(name: &str, stem: &str) -> bool {
    name.strip_prefix(stem).is_some_and(|suffix| suffix.starts_with('.'))
}

fn address(record: &Record) -> Option<SocketAddr> {
    bytemuck::try_pod_read_unaligned::<Endpoint>(record.parts[0]).ok().map(Into::into)
}

impl Translator {
    pub(super) fn connect(&mut self, record: &Record, event: &mut Event) -> Option<()> {
        let (peer, sent) = (address(record)?, !record.has(RecordFlags::UNSENT));
        let host = (!record.parts[1].is_empty()).then(|| text_for(event, record.parts[1]));
        let is_own = record.has(RecordFlags::OWN);
        let standing = match record.flags {
            flags if flags.has(RecordFlags::NAMED) => PeerKind::Named,
            flags if flags.has(RecordFlags::NOBODY) => PeerKind::Nobody,
            _ if is_own => PeerKind::Own,
            _ => PeerKind::Stranger,
        };
        let judgement =
            self.judge(record, Act::Connect { peer, host: host.as_deref(), standing, sent });
        event.kind = Kind::Connect;
        event.op = if sent { record.syscall_or("connect") } else { UNSENT_CONNECT }.into();
        event.target = peer.to_string();
        if record.error() == libc::EINPROGRESS && judgement.outcome == Outcome::Allowed {
            event.result = "ok".into();
        }
        if is_own || host.is_some() {
            let details = event.details_mut();
            (details.own, details.host) = (is_own, host);
        }
        let is_unseen = record.has(RecordFlags::LOOKUP_UNSEEN) && sent;
        event.unresolved = is_unseen && judgement.outcome == Outcome::Allowed;
        self.apply(judgement, event);
        if record.has(RecordFlags::GATED)
            && record.error() == libc::EPERM
            && event.verdict == Verdict::Allow
        {
            (event.verdict, event.outcome) = (Verdict::Quiet, Outcome::Blocked);
            event.rule = Some(fence_policy::builtin::CONFINEMENT.into());
            event.details_mut().reason = Some(NO_QUIC.into());
        }
        if is_unseen {
            event.details_mut().reason = Some(NO_RESOLVER.into());
        }
        Some(())
    }

    pub(super) fn listen(&mut self, record: &Record, event: &mut Event) -> Option<()> {
        let (address, op) = (address(record)?, record.syscall_or("bind"));
        let judgement = self.judge(record, Act::Listen { address });
        if judgement.verdict != Verdict::Allow && judgement.outcome == Outcome::Allowed {
            let binds = &mut self.peers.flagged_binds;
            let is_its_bind = |&(pid, bound): &(u32, SocketAddr)| {
                pid == record.pid
                    && bound.ip() == address.ip()
                    && [0, address.port()].contains(&bound.port())
            };
            if op == "bind" {
                remember(binds, (record.pid, address));
            } else if let Some(place) = binds.iter().position(is_its_bind) {
                binds.remove(place);
                return None;
            }
        }
        (event.kind, event.op, event.target) = (Kind::Listen, op.into(), address.to_string());
        self.apply(judgement, event);
        Some(())
    }

    pub(super) fn lookup(&mut self, record: &Record, event: &mut Event) -> Option<()> {
        let name = text_for(event, record.parts[0]);
        self.peers.lookups.retain(|&(_, time, _)| record.time.saturating_sub(time) < LOOKUP_SPAN);
        let earlier = self.peers.lookups.iter().filter(|(pid, ..)| *pid == record.pid);
        let earlier = earlier.map(|(.., name)| name.as_str());
        if earlier.clone().any(|earlier| earlier == name) {
            return None;
        }
        let judge = |name| self.judge(record, Act::Lookup { name });
        let mut judgement = judge(&name);
        let mut related =
            earlier.filter(|earlier| extends(&name, earlier) || extends(earlier, &name));
        if judgement.verdict == Verdict::Violation
            && related.any(|it| judge(it).verdict == Verdict::Violation)
        {
            // The same name under a search suffix. It is kept, since it may be more than that.
            judgement.verdict = Verdict::Quiet;
        }
        remember(&mut self.peers.lookups, (record.pid, record.time, name.clone()));
        event.details_mut().host = Some(name.clone());
        (event.kind, event.op, event.target) = (Kind::Dns, "lookup".into(), name);
        self.apply(judgement, event);
        Some(())
    }

    fn socket_name(
        &mut self,
        record: &Record,
        follows: bool,
        event: &mut Event,
        namer: &Namer,
    ) -> Vec<u8> {
        let name = record.parts[0];
        if record.has(RecordFlags::RESOLVED) || !name.starts_with(b"/") {
            return name.to_vec();
        }
        let named = self.name(record, Spelling::of(record, 0), follows, event.time, namer);
        event.unresolved = record.errno == 0 && self.minds(named.doubt);
        named.path
    }

    /// Binding to a path makes a file. An abstract name is open to any session.
    pub(super) fn unix_bind(&mut self, record: &Record, event: &mut Event, namer: &Namer) {
        let name = self.socket_name(record, false, event, namer);
        let text = text_for(event, &name);
        event.op = "bind".into();
        if name.starts_with(b"/") {
            let judgement =
                self.judge(record, Act::Write { path: &name, from: None, change: Change::Other });
            (event.kind, event.target) = (Kind::Write, text);
            self.apply(judgement, event);
        } else {
            (event.kind, event.target) = (Kind::Listen, format!("unix:{text}"));
            event.outcome = if record.errno == 0 { Outcome::Allowed } else { Outcome::Failed };
        }
        if record.errno == 0 {
            remember(&mut self.peers.own_sockets, name);
        }
    }

    pub(super) fn unix_connect(&mut self, record: &Record, event: &mut Event, namer: &Namer) {
        let name = self.socket_name(record, true, event, namer);
        let standing = self.unix_peer_kind(record, &name);
        let judgement = self.judge(record, Act::ConnectUnix { name: &name, standing });
        let is_partial = record.has(RecordFlags::RESOLVED) && record.has(RecordFlags::UNFINISHED);
        event.unresolved |= is_partial && judgement.verdict == Verdict::Allow;
        (event.kind, event.op) = (Kind::Connect, record.syscall_or("connect").into());
        event.target = format!("unix:{}", text_for(event, &name));
        if standing == PeerKind::Own {
            event.details_mut().own = true;
        }
        self.apply(judgement, event);
    }

    fn unix_peer_kind(&self, record: &Record, name: &[u8]) -> PeerKind {
        if record.has(RecordFlags::RESOLVED) {
            return if record.has(RecordFlags::OWN) { PeerKind::Own } else { PeerKind::Stranger };
        }
        let is_unanswered = matches!(
            record.error(),
            libc::ENOENT | libc::ENOTDIR | libc::ECONNREFUSED | libc::ENOTCONN
        );
        // A path in a temp folder of the session's own has nothing to do with the host's.
        let is_path = name.starts_with(b"/") && !self.version.policy.bound().is_private(name);
        // The session's /run and its masks make the host's sockets look dead.
        let is_the_hosts = || {
            let found = || std::fs::metadata(OsStr::from_bytes(name));
            !self.root.is_blind() && found().is_ok_and(|found| found.file_type().is_socket())
        };
        // Before Linux 6.3 a machine's root gets past the mode of a mask, and finds it dead.
        let is_masked = || {
            let seen = self.root.nearest(name).and_then(|found| rustix::fs::fstat(found.0).ok());
            seen.is_some_and(|seen| seen.st_mode == libc::S_IFSOCK)
        };
        let is_stale = || {
            record.error() == libc::ECONNREFUSED && self.facts(name).is_writable() && !is_masked()
        };
        match self.peers.own_sockets.iter().any(|own| own == name) {
            true if is_unanswered => PeerKind::Nobody,
            true => PeerKind::Own,
            false if !is_unanswered => PeerKind::Stranger,
            false if is_path && !self.profile.is_attached && is_the_hosts() && !is_stale() => {
                PeerKind::Stranger
            }
            false => PeerKind::Nobody,
        }
    }
}
