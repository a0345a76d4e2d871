//! Acting on what a supervisor tells us.

use crate::maps::{ASKERS, ATTACHMENTS, HOSTS, PROCESSES};
use crate::records::Priority;
use crate::scratch::Scratch;
use crate::session::{self, Session};
use crate::stage::Stage;
use crate::{gateway, grants, kernel, overflows};
use fence_common::maps::{Effect, FullTable, GrantKey, ProcessFlags};
use fence_common::message::{MAX_GRANT_SECONDS, SupervisorMessage, Topic};
use fence_common::record::Subject;

const SECOND: u64 = 1_000_000_000;

#[inline(never)]
pub fn receive(message: u64, session: u64) -> Option<()> {
    let mut session = Session::by_key(session)?;
    let key = session.key;
    let sender = ATTACHMENTS.get(&key).map_or(session.rules().supervisor, |it| it.sidecars);
    let is_gateway = sender != kernel::cgroup_id();
    if (is_gateway && !gateway::is_sender(key)) || !session::my_turn() {
        return None;
    }
    let scratch = &mut *Scratch::claim_for(&mut session)?;
    kernel::copy_user((&raw mut scratch.message).cast(), size_of::<SupervisorMessage>(), message);
    match scratch.message.topic {
        _ if is_gateway => gateway::receive(scratch, &mut session),
        Topic::AGENT | Topic::TOOL_CALL | Topic::SHELL | Topic::LINE => {
            expect_call(scratch, &session)
        }
        Topic::SPAWN => expect_spawn(scratch, &session),
        Topic::LOOKUP => record_lookup(scratch, &mut session),
        Topic::GRANT => grant(scratch, &mut session),
        Topic::FORGET => forget(scratch, &session),
        _ => {}
    }
    None
}

/// Enters the caller as a process, so that its child inherits the call's number.
#[inline(always)]
fn expect_call(scratch: &mut Scratch, session: &Session) {
    let process = &mut scratch.process;
    kernel::clear(process);
    (process.session, process.call, process.flags) =
        (session.key, scratch.message.number, ProcessFlags::SPAWNER);
    let topic = scratch.message.topic;
    process.flags.set(ProcessFlags::IN_TOOL_CALL, topic != Topic::AGENT);
    process.flags.set(ProcessFlags::LASTING, topic == Topic::SHELL);
    process.flags.set(ProcessFlags::LINE, topic == Topic::LINE);
    process.padding = scratch.message.errno;
    kernel::assign(&mut process.exe, &scratch.message.name);
    if !PROCESSES.put(&kernel::pid(), process) {
        overflows::count(session.key, FullTable::Processes);
    }
}

/// The spawner is a call's first process that never runs a program itself.
#[inline(always)]
fn expect_spawn(scratch: &Scratch, session: &Session) {
    // SAFETY: it is this run's only reference.
    if let Some(spawner) = unsafe { PROCESSES.get_mut(&scratch.message.errno) }
        && spawner.session == session.key
        && spawner.flags.has(ProcessFlags::NEWBORN)
    {
        spawner.call = scratch.message.number;
        spawner.flags.set(ProcessFlags::SPAWNER, true);
    } else {
        overflows::count(session.key, FullTable::Processes);
    }
}

#[inline(always)]
fn record_lookup(scratch: &mut Scratch, session: &mut Session) {
    let asker = ASKERS.get(&[session.key, scratch.message.number.into()]).map_or(0, |pid| *pid);
    if asker == 0 {
        overflows::count(session.key, FullTable::Askers);
    }
    (scratch.header.syscall, scratch.header.errno) = (u16::MAX, scratch.message.errno as u16);
    scratch.begin(session.key, asker, Subject::LOOKUP);
    scratch.header.detail = scratch.message.effect.0;
    scratch.append(scratch.message.name.bytes.as_ptr() as u64, scratch.message.name.length);
    scratch.end_part::<0>();
    scratch.send(session, Priority::Now);
}

#[inline(always)]
fn grant(scratch: &mut Scratch, session: &mut Session) {
    let (message, now) = (&scratch.message, kernel::now());
    let key = key_of(message, session);
    let mut expires = now + u64::from(message.number) * SECOND;
    if let Some(old) = grants::find(&key).filter(|_| key.padding[0] == 0) {
        let port = u16::from_ne_bytes(message.peer.port).into();
        let (effect, until) = (grants::effect(old, Stage::of(session.key), port), old.expires);
        // Names may share an address: one that opens nothing must not undo one that does.
        let matters_until = if message.effect == Effect::NAMES { now } else { expires };
        if effect != Effect::NAMES && until > matters_until {
            if effect != message.effect {
                return;
            }
            // The next connection is likely to be the newer name's.
            expires = until;
        }
    }
    (scratch.grant.expires, scratch.grant.effect) = (expires, message.effect);
    kernel::assign(&mut scratch.grant.name, &message.name);
    session.set_has_grants();
    if !HOSTS.put(&key, &scratch.grant) {
        overflows::count(session.key, FullTable::Grants);
    }
}

#[inline(always)]
fn forget(scratch: &Scratch, session: &Session) {
    let key = key_of(&scratch.message, session);
    let Some(expires) = HOSTS.get(&key).map(|grant| grant.expires) else { return };
    // A grant for a name of `/etc/hosts` has no end, and is not the resolver's to count.
    if expires > kernel::now() + u64::from(MAX_GRANT_SECONDS) * SECOND {
        return;
    }
    HOSTS.remove(&key);
    if expires > kernel::now() && key.padding[0] == 0 {
        overflows::count(session.key, FullTable::Grants);
    }
}

#[inline(always)]
fn key_of(message: &SupervisorMessage, session: &Session) -> GrantKey {
    GrantKey {
        session: session.key,
        peer: message.peer,
        padding: [message.padding[0], 0, 0, 0, 0, 0],
    }
}
