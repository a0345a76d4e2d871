//! Command rules, matched on the arguments that were really loaded, before the program's first
//! instruction.

use crate::kernel::{self, Task};
use crate::maps::{Hash, PROCESSES};
use crate::records::Priority;
use crate::scratch::{MAX_STRING, Scratch, WordScan};
use crate::session::{self, PolicyTable, Session};
use crate::stage::Stage;
use crate::verifier::{below, repeat};
use crate::{commands, processes, runtime, sidecar};
use aya_ebpf::macros::map;
use fence_common::automaton::{KernelAction, MatchResult};
use fence_common::command::{ArgumentScan, Finding, MAX_LIST, NO_RANK, TermScan};
use fence_common::maps::{ProcessFlags, SessionFlags};
use fence_common::record::{MAX_RECORD, RecordFlags, Subject};

/// The kernel takes 6 MiB of arguments at most.
const MAX_CHUNKS: u32 = 2048;
/// The most that `bpf_loop` allows.
const MAX_TURNS: u32 = 1 << 23;

/// The last exec of each thread that one of this generation's programs has taken on.
#[map]
static JUDGED: Hash<u32, [u64; 2]> = Hash::lru(4096);

/// `filename` is the address of the name that was given to exec.
#[inline(always)]
pub fn on_exec(filename: u64) -> Option<()> {
    let Some(mut session) = Session::current() else {
        runtime::on_exec_outside(filename);
        return None;
    };
    if !is_first_to_see() || !session::my_turn() {
        return None;
    }
    let Some(mut scratch) = Scratch::claim_for(&mut session) else {
        return (session.strictest() == KernelAction::Stop && kernel::kill_current()).then_some(());
    };
    let scratch = &mut *scratch;
    let (pid, memory) = (kernel::pid(), Task::current().memory());
    (scratch.arguments[0], scratch.arguments[1]) = memory.arguments();
    (scratch.header.syscall, scratch.header.errno) = (u16::MAX, 0);
    let is_attached = session.is(SessionFlags::ATTACHED);
    scratch.standing = runtime::standing(session.key, is_attached);
    let is_new = processes::make_known(scratch, session.key);
    if is_attached && !begins_agents_program(scratch, &mut session, filename, is_new) {
        return None;
    }
    let program = memory.exe().path();
    // SAFETY: nothing in the block looks the process up again.
    if let Some(process) = unsafe { PROCESSES.get_mut(&pid) } {
        scratch.walk(&program);
        let (address, length) = scratch.walked();
        processes::set_exe(process, address, length);
        process.flags.set(ProcessFlags::FOREIGN, false);
    }
    commands::program_started(scratch, &mut session);

    let (table, roots) = (session.table(), &session.rules().roots);
    scratch.begin(session.key, pid, Subject::EXEC);
    scratch.append_path(&program);
    let (paths_table, paths_root) = Stage::of(session.key).paths(&session);
    let readable = MatchResult(scratch.match_part(paths_table, paths_root)).read();
    let program_terms = scratch.match_part(table, roots.programs);
    scratch.end_part::<0>();
    scratch.name.length =
        kernel::copy_string(scratch.string.as_mut_ptr(), MAX_STRING, filename).unwrap_or(0);
    let program_flags = scratch.header.flags;
    scratch.append_name();
    if scratch.length == scratch.part_start {
        // `fexecve` gives /dev/fd/N, and the exec has closed that descriptor.
        scratch.header.flags = program_flags;
        scratch.append(scratch.string.as_ptr() as u64, scratch.name.length);
    }
    let invoked_terms = scratch.match_part(table, roots.programs);
    scratch.end_part::<1>();

    scratch.find_words(table, roots.words);
    scratch.finding = Finding::NOTHING;
    scratch.match_terms(table, program_terms, true);
    scratch.match_terms(table, invoked_terms, false);
    scratch.append_arguments();
    scratch.end_part::<2>();

    let (finding, flags) = (scratch.finding, scratch.header.flags);
    let is_nameless = program_flags.has(RecordFlags::ANONYMOUS | RecordFlags::DETACHED);
    let readable = if is_nameless { KernelAction::Allow } else { readable };
    let action = if finding.stopped != 0 || readable == KernelAction::Stop || session.must_kill() {
        KernelAction::Stop
    } else if finding.allowed == 0 || flags.has(RecordFlags::UNFINISHED) {
        session.strictest()
    } else if u32::from(finding.rank) != NO_RANK {
        KernelAction::Report
    } else {
        readable
    };
    scratch.header.detail = u32::from(finding.rank)
        | u32::from(finding.allowed) << 16
        | u32::from(finding.stopped) << 24;
    scratch.trip(action);
    scratch.send(
        &mut session,
        if action == KernelAction::Allow { Priority::Kept } else { Priority::Now },
    );
    None
}

/// False if the process is still the runtime's. `scratch.standing` is what it was before.
#[inline(never)]
fn begins_agents_program(
    scratch: &Scratch,
    session: &mut Session,
    filename: u64,
    is_new: bool,
) -> bool {
    let (before, pid) = (scratch.standing, kernel::pid());
    let after = runtime::after_exec(session.key, before, filename);
    let is_payload = before.has(ProcessFlags::RUNTIME) && !after.has(ProcessFlags::RUNTIME);
    // SAFETY: nothing in the block looks the process up again.
    if let Some(process) = unsafe { PROCESSES.get_mut(&pid) } {
        after.give_to(process);
        let is_call = is_payload || process.flags.has(ProcessFlags::NEWCOMER);
        process.flags.set(ProcessFlags::NEWBORN, is_call && !after.has(ProcessFlags::RUNTIME));
        process.flags.set(ProcessFlags::NEWCOMER, false);
    }
    if is_payload {
        sidecar::call(session, Subject::PAYLOAD, true);
    } else if is_new && !after.has(ProcessFlags::RUNTIME) {
        sidecar::call(session, Subject::UNSERVED, false);
    }
    !after.has(ProcessFlags::RUNTIME)
}

/// Several programs may be attached, in case the kernel skips one.
#[inline(never)]
fn is_first_to_see() -> bool {
    let (thread, exec) = (kernel::thread_id(), Task::current().exec_identity());
    if JUDGED.get(&thread).is_some_and(|last| last[0] == exec[0] && last[1] == exec[1]) {
        return false;
    }
    JUDGED.put(&thread, &exec);
    true
}

impl Scratch {
    /// How many bytes of arguments lie at `offset`, a chunk at most. `arguments` holds their range.
    #[inline(always)]
    fn chunk_length(&self, offset: u32) -> usize {
        let left = (self.arguments[1] - self.arguments[0]).saturating_sub(offset.into());
        below::<{ 2 * MAX_STRING }>(left.min(MAX_STRING as u64) as u32)
    }

    /// Adds as much of the new program's arguments as the record can hold.
    #[inline(never)]
    pub fn append_arguments(&mut self) {
        repeat(MAX_CHUNKS, |chunk| {
            let offset = chunk * MAX_STRING as u32;
            let length = self.chunk_length(offset);
            if length == 0 {
                return false;
            }
            let from = self.arguments[0] + u64::from(offset);
            if self.length as usize + length >= MAX_RECORD
                || !kernel::copy_user(self.at(self.length), length, from)
            {
                self.flag(RecordFlags::CUT);
                return false;
            }
            self.length += length as u32;
            true
        });
    }

    /// Scans all the arguments, however long, for the words that the policy's patterns name.
    #[inline(never)]
    fn find_words(&mut self, table: PolicyTable, root: u32) {
        kernel::clear(&mut self.words);
        self.argument_scan = ArgumentScan::new(root);
        self.word_scan = WordScan { offset: 0, is_past_program_name: 0, is_complete: 0 };
        repeat(MAX_TURNS, |_| {
            if self.argument_scan.collect(&table, &mut self.words) {
                return true;
            }
            let length = self.chunk_length(self.word_scan.offset);
            if length == 0 {
                self.word_scan.is_complete = 1;
                return false;
            }
            let within = below::<MAX_STRING>(self.word_scan.offset);
            if within == 0
                && !kernel::copy_user(
                    self.string.as_mut_ptr(),
                    length,
                    self.arguments[0] + u64::from(self.word_scan.offset),
                )
            {
                return false;
            }
            let byte = self.string[below::<MAX_STRING>(self.word_scan.offset)];
            self.word_scan.offset += 1;
            if self.word_scan.is_past_program_name != 0 {
                self.argument_scan.feed(&table, &mut self.words, byte);
            } else if byte == 0 {
                self.word_scan.is_past_program_name = 1;
            }
            true
        });
        if self.word_scan.is_complete == 0 {
            self.flag(RecordFlags::UNFINISHED);
        }
    }

    #[inline(never)]
    fn match_terms(&mut self, table: PolicyTable, terms: u32, may_allow: bool) {
        self.term_scan = TermScan::new(terms, may_allow);
        repeat(MAX_LIST + 1, |_| self.term_scan.advance(&table, &self.words, &mut self.finding));
    }
}
