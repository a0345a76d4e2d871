//! The layout of all that outlives a daemon in the kernel: pinned maps, records in the rings, and
//! the messages of running supervisors. These numbers are those of `LAYOUT_VERSION` 1. Never edit
//! one to make a test pass: add a map, or raise the version and drain the old one.

use fence_common::amended::{Amended, Stage};
use fence_common::attached::{Attachment, Mark, Network, Resolver};
use fence_common::automaton::{self, Endpoint, KernelAction, MatchResult, Roots};
use fence_common::command::{Finding, Term};
use fence_common::gateway::{Gate, OriginKey};
use fence_common::maps::*;
use fence_common::message::{PRCTL_MESSAGE, SupervisorMessage, Topic};
use fence_common::pinned::PINNED_MAPS;
use fence_common::record::{Header, RecordFlags, Subject};
use fence_common::sockets::{Attempt, Connection, Peer, SocketState};
use std::mem::offset_of;

/// The pattern has no `..`, so a field that is added must be listed too.
macro_rules! layouts {
    ($($name:ident($size:literal) { $($field:ident: $offset:literal),+ })+) => {$(
        let $name { $($field: _),+ } = bytemuck::Zeroable::zeroed();
        assert_eq!(size_of::<$name>(), $size, stringify!($name));
        $(assert_eq!(offset_of!($name, $field), $offset, stringify!($name.$field));)+
    )+};
}

macro_rules! codes {
    ($($name:ident { $($code:ident: $value:literal),+ })+) => {$($(
        assert_eq!($name::$code.0, $value, stringify!($name::$code));
    )+)+};
}

#[test]
fn every_pinned_type_has_its_released_size_and_offsets() {
    assert_eq!(fence_common::LAYOUT_VERSION, 1);
    layouts! {
        Control(4248) {
            generation: 0, handover: 4, reader_asleep: 8, attach_rule_count: 12, losses: 16,
            attach_rules: 24, calls: 152
        }
        AttachMatcher(8) { table: 0, root: 4 }
        SyscallSpec(8) { class: 0, named: 1, target: 2, source: 4, flags: 6, padding: 7 }
        Operand(2) { folder: 0, name: 1 }
        SessionRules(152) {
            supervisor: 0, lost: 8, syscalls: 16, bash: 80, table: 104, roots: 108, flags: 132,
            resolver_port: 136, commands: 140, doomed: 144, table_length: 148
        }
        BashSymbols(24) { inode: 0, last_status: 8, command_number: 12, executing: 16, edited_line: 20 }
        Roots(24) { paths: 0, connect: 4, listen: 8, unix: 12, programs: 16, words: 20 }
        Name(260) { length: 0, bytes: 4 }
        Process(296) {
            session: 0, parent: 8, command: 12, call: 16, leads: 20, exits: 24, padding: 28,
            flags: 32, exe: 36
        }
        Shell(8232) {
            bash: 0, active: 8, outer: 16, running: 20, status: 24, counted: 28, length: 32,
            padding: 36, line: 40
        }
        Endpoint(18) { address: 0, port: 16 }
        GrantKey(32) { session: 0, peer: 8, padding: 26 }
        Grant(272) { expires: 0, effect: 8, name: 12 }
        Peer(20) { words: 0, port: 16 }
        Attempt(28) { peer: 0, subject: 20, flags: 22, notable: 24 }
        SocketState(48) {
            session: 0, pid: 8, mute: 12, asks: 13, reports: 14, stops: 15, last: 16, padding: 44
        }
        Header(64) {
            time: 0, session: 8, pid: 16, parent: 20, command: 24, call: 28, subject: 32, flags: 34,
            syscall: 36, errno: 38, exe_length: 40, body: 42, detail: 44, parts: 48, padding: 60
        }
        Amended(16) { pointer: 0, length: 8, padding: 12 }
        Stage(40) {
            until: 0, generation: 8, flags: 12, table: 16, paths: 20, connect: 24, listen: 28,
            unix: 32, names: 36
        }
        Connection(300) { peer: 0, flags: 20, is_lookup: 22, is_cut: 23, generation: 24, pid: 28, command: 32, call: 36, host: 40 }
        Gate(48) { cgroup: 0, port: 8, padding: 12, ports: 16 }
        OriginKey(16) { session: 0, address: 8, port: 12 }
        Attachment(16) { since: 0, sidecars: 8 }
        Network(16) { session: 0, namespace: 8, stopped_for: 12 }
        Resolver(8) { port: 0, pid: 4 }
        Mark(32) { time: 0, execs: 8, program: 16, flags: 24, origin: 28 }
        Finding(4) { rank: 0, allowed: 2, stopped: 3 }
        SupervisorMessage(296) { topic: 0, number: 4, errno: 8, effect: 12, peer: 16, padding: 34, name: 36 }
    }
}

#[test]
fn every_released_map_is_still_pinned_with_its_sizes() {
    let pinned = PINNED_MAPS.map(|map| (map.name, map.key_bytes, map.value_bytes));
    for released in [
        ("URGENT", 0, 0),
        ("BULK", 0, 0),
        ("CONTROL", 4, 4248),
        ("CELLS", 4, 8),
        ("SESSIONS", 8, 152),
        ("PROCESSES", 4, 296),
        ("SHELLS", 4, 8232),
        ("PENDING", 4, 28),
        ("HANDLED", 4, 4),
        ("GRANTS", 32, 272),
        ("ASKERS", 16, 4),
        ("SOCKETS", 4, 48),
        ("HOSTS", 32, 272),
        ("PAGES", 4, 4000),
        ("OVERFLOWS", 8, 32),
    ] {
        assert!(pinned.contains(&released), "{released:?}");
    }
}

#[test]
fn every_code_has_its_released_number() {
    codes! {
        Class {
            IGNORED: 0, OPEN: 1, OPEN_HOW: 2, CHANGE: 3, RENAME: 4, LINK: 5, EXEC: 6, CONNECT: 7,
            BIND: 8, LISTEN: 9, SEND_TO: 10, SEND_MESSAGE: 11, SOCKET: 12, CLONE: 13, IOCTL: 14,
            DANGEROUS: 15, IO_URING: 16, READ: 17, WAIT: 18, PRCTL: 19
        }
        SessionFlags { ENFORCING: 1, ATTACHED: 2, REACHES_SELF: 4, MUTES_UNBOUND: 8 }
        ProcessFlags { SPAWNER: 1, NEWBORN: 2, IN_TOOL_CALL: 4, READS_COMMANDS: 8, FOREIGN: 16, EXE_CUT: 32 }
        Effect { NAMES: 0, OPENS: 1, CLOSES: 2 }
        Topic { AGENT: 1, TOOL_CALL: 2, LOOKUP: 3, GRANT: 4, FORGET: 5 }
        Subject {
            READ: 1, WRITE: 2, EXEC: 3, FAILED_EXEC: 4, EXIT: 5, CONNECT: 6, LISTEN: 7,
            UNIX_CONNECT: 8, UNIX_BIND: 9, SYSCALL: 10, FOREIGN_ABI: 11, RAW_SOCKET: 12, LOOKUP: 13,
            COMMAND_START: 14, COMMAND_MORE: 15, COMMAND_END: 16, ADOPTED: 17, REMOVED: 18
        }
        RecordFlags {
            KILLED: 1, CUT: 2, UNFINISHED: 4, RESOLVED: 8, ANONYMOUS: 16, MUST_KILL: 32, OWN: 64,
            NAMED: 128, NOBODY: 256, UNSENT: 512, ARGUMENTS: 1024
        }
    }
    assert_eq!((PRCTL_MESSAGE, template_key(1)), (0x4645_4e43, 0x8000_0000_0000_0001));
}

#[test]
fn a_compiled_policy_in_the_kernel_keeps_its_encoding() {
    use KernelAction::{Allow, Report, Stop};
    assert_eq!(MatchResult::for_path(Allow, Report, Stop, 5).0, 0x149);
    assert_eq!(automaton::pack(automaton::VALUE, automaton::SETTLED | 7), 0x8140_0007);
    assert_eq!(automaton::OTHERWISE, 256);
    let denies = [false, true].map(|stops| Term::Deny { rank: 3, stops }.pack());
    let others = [Term::End, Term::Word(9), Term::Allow, Term::Except { rank: 3 }].map(Term::pack);
    assert_eq!((others, denies), ([0, 0x1_0009, 0x2_0000, 0x3_0003], [0x4_0003, 0x5_0003]));
}
