//! The BPF LSM layer: hooks that see each act's object before it happens, and can refuse it.
//!
//! A hook records what it refuses. What it allows is recorded as the call returns, by the names
//! that the hook has left in [`notes`].

mod files;
mod mounts;
pub mod notes;
mod sockets;

pub use mounts::MountSearch;

use crate::kernel::{self, Dentry, EACCES, File, Path, Registers, Sock, Task, Unpreempted};
use crate::records::Priority;
use crate::scratch::Scratch;
use crate::session::{self, Session};
use crate::verifier::{below, opaque};
use crate::{maps, runtime};
use aya_ebpf::macros::lsm;
use aya_ebpf::programs::LsmContext;
use fence_common::calls::{self, is_among};
use fence_common::maps::{Class, MAX_SYSCALLS, SessionFlags};
use fence_common::record::RecordFlags;
use files::Act;

const ENOMEM: i32 = 12;

/// Runs `judge` for a task of a session that has the layer. It gives true to refuse the act, and
/// has then built the record.
#[inline(always)]
fn decide(judge: impl FnOnce(&mut Scratch, &Session) -> bool) -> i32 {
    let Some(mut session) = Session::current().filter(|it| it.is(SessionFlags::BPF_LSM)) else {
        return 0;
    };
    if runtime::is_setting_up(&session, false) {
        return 0;
    }
    // The kernel lets any number of tasks into a hook, and each preempted one would keep its scratch.
    let _unpreempted = Unpreempted::begin();
    let Some(mut scratch) = Scratch::claim_for(&mut session) else {
        return if opaque(session.is(SessionFlags::ENFORCING).into()) == 0 { 0 } else { -ENOMEM };
    };
    let is_refused = judge(&mut scratch, &session);
    conclude(&mut scratch, &mut session, is_refused);
    if opaque(is_refused.into()) == 0 { 0 } else { -i32::from(EACCES) }
}

/// Leaves a note for the call's exit, and records a refusal unless that exit will.
#[inline(never)]
fn conclude(scratch: &mut Scratch, session: &mut Session, is_refused: bool) {
    // A core dump is the kernel's act, and not the agent's.
    if (!is_refused && scratch.notes.lengths[0] == 0) || Task::current().is_dumping_core() {
        return;
    }
    let (registers, Some(control)) = (Registers::current(), maps::control()) else { return };
    let class = control.calls[below::<MAX_SYSCALLS>(registers.number())].class;
    // An open asks whether it may make a file before it knows that it must, and may succeed after all.
    let is_open = matches!(class, Class::OPEN | Class::OPEN_HOW);
    if is_open && !scratch.header.flags.has(RecordFlags::RESOLVED) {
        return;
    }
    if notes::is_taken_at_exit(class, registers, is_refused) {
        // During an upgrade, the exit may be another generation's, which would not find the note.
        if !session::in_force(control) {
            return;
        }
        notes::leave(scratch, registers.number(), is_refused);
    }
    if is_refused {
        (scratch.header.syscall, scratch.header.errno) = (registers.number() as u16, EACCES);
        scratch.send(session, Priority::Now);
    }
}

macro_rules! hooks {
    ($($name:ident($hook:literal, $context:ident) => $body:expr;)+) => {$(
        #[lsm(hook = $hook)]
        pub fn $name($context: LsmContext) -> i32 {
            $body
        }
    )+};
}

hooks! {
    fence_lsm_open("file_open", context) => {
        decide(|scratch, session| files::open(scratch, session, File(context.arg(0))))
    };
    fence_lsm_mknod("path_mknod", context) => change_entry(&context, Act::Change);
    fence_lsm_mkdir("path_mkdir", context) => change_entry(&context, Act::MakeFolder);
    fence_lsm_symlink("path_symlink", context) => change_entry(&context, Act::Change);
    fence_lsm_unlink("path_unlink", context) => change_entry(&context, Act::Change);
    fence_lsm_rmdir("path_rmdir", context) => change_entry(&context, Act::Change);
    fence_lsm_truncate("path_truncate", context) => change_path(&context);
    fence_lsm_chmod("path_chmod", context) => change_path(&context);
    fence_lsm_chown("path_chown", context) => change_path(&context);
    fence_lsm_link("path_link", context) => decide(|scratch, session| {
        let new = entry(context.arg(1), context.arg(2));
        files::give_name(scratch, session, &[new, new.with(Dentry(context.arg(0)))], Act::Change)
    });
    fence_lsm_rename("path_rename", context) => decide(|scratch, session| {
        let paths = [entry(context.arg(2), context.arg(3)), entry(context.arg(0), context.arg(1))];
        files::give_name(scratch, session, &paths, Act::Rename)
    });
    fence_lsm_setattr("inode_setattr", context) => {
        // The verifier wants each load at a fixed place. After the last argument comes a result.
        let all = [opaque(context.arg(0)), opaque(context.arg(1)), opaque(context.arg(2))];
        let (dentry, attributes) =
            if kernel::setattr_has_idmap() { (all[1], all[2]) } else { (all[0], all[1]) };
        // Every other change of attributes has passed a hook that has its path.
        if kernel::sets_times(attributes) { change_dentry(dentry) } else { 0 }
    };
    fence_lsm_setxattr("inode_setxattr", context) => change_dentry(context.arg(1));
    fence_lsm_removexattr("inode_removexattr", context) => change_dentry(context.arg(1));
    fence_lsm_set_acl("inode_set_acl", context) => change_dentry(context.arg(1));
    fence_lsm_remove_acl("inode_remove_acl", context) => change_dentry(context.arg(1));
    fence_lsm_file_setattr("inode_file_setattr", context) => change_dentry(context.arg(0));
    fence_lsm_ioctl("file_ioctl", context) => {
        let request = context.arg::<u64>(1) as u32;
        if is_among(calls::CHANGING_IOCTLS, request) || calls::subvolume_name_offset(request).is_some() {
            decide(|scratch, session| {
                files::change(scratch, session, &File(context.arg(0)).path(), Act::Unnamed)
            })
        } else {
            0
        }
    };
    fence_lsm_unix_connect("unix_stream_connect", context) => decide(|scratch, session| {
        sockets::reach(scratch, session, Sock(context.arg(1)))
    });
    fence_lsm_unix_send("unix_may_send", context) => decide(|scratch, session| {
        sockets::reach(scratch, session, Sock::of_socket(context.arg(1)))
    });
}

/// The entry `dentry` of the folder whose `struct path` is at `folder`.
#[inline(always)]
fn entry(folder: u64, dentry: u64) -> Path {
    kernel::read::<Path>(folder).with(Dentry(dentry))
}

#[inline(always)]
fn change_entry(context: &LsmContext, act: Act) -> i32 {
    decide(|it, session| files::change(it, session, &entry(context.arg(0), context.arg(1)), act))
}

#[inline(always)]
fn change_path(context: &LsmContext) -> i32 {
    decide(|it, session| files::change(it, session, &kernel::read(context.arg(0)), Act::Change))
}

#[inline(always)]
fn change_dentry(dentry: u64) -> i32 {
    decide(|scratch, session| mounts::change(scratch, session, Dentry(dentry)))
}
