//! What a hook leaves for the exit of its syscall.

use crate::kernel::{self, EACCES, Registers};
use crate::maps::Hash;
use crate::scratch::Scratch;
use crate::session::Session;
use crate::verifier::below;
use aya_ebpf::macros::map;
use fence_common::maps::{Class, Operand, SessionFlags};
use fence_common::record::RecordFlags;

/// Longer paths are not noted, and are then named from the call's strings.
const MAX_NAMES: usize = 1024;

#[map]
static NOTES: Hash<u32, Notes> = Hash::lru(1024);

#[repr(C)]
pub struct Notes {
    syscall: u32,
    /// The hook has refused the call, and recorded it.
    pub is_recorded: u32,
    /// Of the target's path and the source's, which lie end to end in `names`. 0 for none.
    pub lengths: [u32; 2],
    names: [u8; MAX_NAMES],
}

#[inline(always)]
fn is_named_at_exit(class: Class) -> bool {
    matches!(class, Class::CHANGE | Class::RENAME | Class::LINK)
}

/// A note that no exit takes would be taken for a later call's.
#[inline(always)]
pub fn is_taken_at_exit(class: Class, registers: Registers, is_refused: bool) -> bool {
    match class {
        Class::OPEN | Class::OPEN_HOW | Class::IOCTL | Class::EXEC => is_refused,
        Class::CONNECT | Class::BIND | Class::SEND_MESSAGE => is_refused,
        Class::SEND_TO => is_refused && registers.argument::<4>() != 0,
        class => is_named_at_exit(class),
    }
}

#[inline(always)]
pub fn leave(scratch: &mut Scratch, syscall: u32, is_refused: bool) {
    (scratch.notes.syscall, scratch.notes.is_recorded) = (syscall, is_refused.into());
    NOTES.put(&kernel::thread_id(), &scratch.notes);
}

/// At a syscall's exit, whose number and error are in the header. True if it is recorded already.
#[inline(never)]
pub fn take(scratch: &mut Scratch, session: &Session, class: Class) -> bool {
    (scratch.notes.lengths, scratch.notes.is_recorded) = ([0; 2], 0);
    // A `sendmmsg` that has sent some of its messages gives no error.
    let may_have_one =
        is_named_at_exit(class) || class == Class::SEND_MESSAGE || scratch.header.errno == EACCES;
    if !session.is(SessionFlags::BPF_LSM) || !may_have_one {
        return false;
    }
    let thread = kernel::thread_id();
    let Some(notes) = NOTES.get(&thread) else { return false };
    kernel::assign(&mut scratch.notes, notes);
    NOTES.remove(&thread);
    if scratch.notes.syscall != u32::from(scratch.header.syscall) {
        (scratch.notes.lengths, scratch.notes.is_recorded) = ([0; 2], 0);
    }
    scratch.notes.is_recorded != 0 && scratch.header.errno == EACCES
}

impl Scratch {
    /// Notes the record's first two parts, if they are whole paths.
    #[inline(never)]
    pub fn note_names(&mut self) {
        let [target, source, _] = self.header.parts;
        let doubts = RecordFlags::UNFINISHED | RecordFlags::DETACHED | RecordFlags::ANONYMOUS;
        self.notes.lengths = [0; 2];
        if ((target + source) as usize) < MAX_NAMES && !self.header.flags.has(doubts) {
            let parts = self.at(self.header.body.into()) as u64;
            kernel::copy(self.notes.names.as_mut_ptr(), below::<MAX_NAMES>(target + source), parts);
            self.notes.lengths = [target, source];
        }
    }

    /// Adds a call's target (0) or source (1): as a hook saw it, or else by its string.
    #[inline(always)]
    pub fn append_object<const PART: usize>(&mut self, operand: Operand) {
        let length = self.notes.lengths[PART];
        if length == 0 {
            return self.append_operand(operand);
        }
        let start = if PART == 0 { 0 } else { self.notes.lengths[0] };
        self.append(self.notes.names.as_ptr() as u64 + below::<MAX_NAMES>(start) as u64, length);
        (self.name.walked, self.name.length) = (length, 0);
    }
}
