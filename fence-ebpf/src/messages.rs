//! Acting on what a supervisor tells us.

use crate::maps::{ASKERS, EFFECTS, GRANTS, PROCESSES};
use crate::records::Priority;
use crate::scratch::Scratch;
use crate::session::{self, Session};
use crate::{kernel, overflows};
use fence_common::maps::{Effect, FullTable, GrantEffect, GrantKey, ProcessFlags};
use fence_common::message::{SupervisorMessage, Topic};
use fence_common::record::Subject;

#[inline(never)]
pub fn receive(message: u64, session: u64) -> Option<()> {
    let mut session = Session::by_key(session)?;
    if session.rules().supervisor != kernel::cgroup_id() || !session::my_turn() {
        return None;
    }
    let scratch = &mut *Scratch::claim_for(&mut session)?;
    kernel::copy_user((&raw mut scratch.message).cast(), size_of::<SupervisorMessage>(), message);
    match scratch.message.topic {
        Topic::AGENT | Topic::TOOL_CALL => expect_call(scratch, &session),
        Topic::LOOKUP => record_lookup(scratch, &mut session),
        Topic::GRANT => grant(scratch, &session),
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
    process.flags.set(ProcessFlags::IN_TOOL_CALL, scratch.message.topic == Topic::TOOL_CALL);
    if !PROCESSES.put(&kernel::pid(), process) {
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
    scratch.append(scratch.message.name.bytes.as_ptr() as u64, scratch.message.name.length);
    scratch.end_part::<0>();
    scratch.send(session, Priority::Now);
}

#[inline(always)]
fn grant(scratch: &mut Scratch, session: &Session) {
    let (message, now) = (&scratch.message, kernel::now());
    let key = GrantKey { session: session.key, peer: message.peer, padding: [0; 6] };
    let expires = now + u64::from(message.number) * 1_000_000_000;
    // Names may share an address: one that opens nothing must not undo one that does.
    let outranks = |effect, until| {
        effect != Effect::NAMES
            && until > if message.effect == Effect::NAMES { now } else { expires }
    };
    let is_outranked = match GRANTS.get(&key) {
        Some(old) => outranks(old.effect, old.expires),
        // An evicted grant that says the same is put back, with its name.
        None => EFFECTS
            .get(&key)
            .is_some_and(|old| old.effect != message.effect && outranks(old.effect, old.expires)),
    };
    if is_outranked {
        return;
    }
    (scratch.grant.expires, scratch.grant.effect) = (expires, message.effect);
    kernel::assign(&mut scratch.grant.name, &message.name);
    let effect = GrantEffect { expires, effect: message.effect, padding: 0 };
    let is_named = GRANTS.put(&key, &scratch.grant);
    if !EFFECTS.put(&key, &effect) || !is_named {
        overflows::count(session.key, FullTable::Grants);
    }
}
