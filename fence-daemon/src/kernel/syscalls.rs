//! The syscalls that the programs watch, and where each has its operands.

use bytemuck::Zeroable;
use fence_common::calls::LAST_REVIEWED;
use fence_common::maps::{Class, MAX_SYSCALLS, NO_ARGUMENT, Operand, SyscallSpec};
use fence_policy::DANGEROUS_SYSCALLS;
use fence_policy::syscalls::{self as meanings, Follow, Form, Meaning, Role};
use std::sync::LazyLock;
use syscalls::Sysno;

const NOTHING: Operand = Operand { folder: NO_ARGUMENT, name: NO_ARGUMENT };
const DESCRIPTOR: Operand = Operand { folder: 0, name: NO_ARGUMENT };

const UNDESCRIBED: SyscallSpec = SyscallSpec {
    class: Class::IGNORED,
    named: 0,
    target: NOTHING,
    source: NOTHING,
    flags: NO_ARGUMENT,
    padding: 0,
};

/// Newer than the `syscalls` crate may be. They have one number on every architecture.
const RECENT: [(&str, usize); 5] = [
    ("fchmodat2", 452),
    ("setxattrat", 463),
    ("removexattrat", 466),
    ("open_tree_attr", 467),
    ("file_setattr", 469),
];

pub fn number(name: &str) -> Option<usize> {
    let recent = RECENT.iter().find(|(recent, _)| *recent == name).map(|&(_, number)| number);
    let number = recent.or_else(|| Some(meanings::on_this_processor(name)?.id() as usize));
    number.filter(|&number| number < MAX_SYSCALLS)
}

pub fn name(number: u16) -> Option<&'static str> {
    static NAMES: LazyLock<[Option<&str>; MAX_SYSCALLS]> = LazyLock::new(|| {
        let name_of = |number| Some(meanings::usual_name(Sysno::new(number)?.name()));
        let mut names = std::array::from_fn(name_of);
        RECENT.into_iter().for_each(|(name, number)| names[number] = Some(name));
        names
    });
    *NAMES.get(usize::from(number))?
}

/// By syscall number. A name that this architecture lacks is passed over.
pub fn table() -> [SyscallSpec; MAX_SYSCALLS] {
    let watched = meanings::all().filter_map(|(name, meaning)| Some((name, spec(name, meaning)?)));
    let dangerous = SyscallSpec { class: Class::DANGEROUS, ..UNDESCRIBED };
    let mut specs = [SyscallSpec::zeroed(); MAX_SYSCALLS];
    specs[LAST_REVIEWED as usize + 1..].fill(SyscallSpec { class: Class::UNKNOWN, ..UNDESCRIBED });
    for (name, spec) in watched.chain(DANGEROUS_SYSCALLS.iter().map(|&name| (name, dangerous))) {
        number(name).into_iter().for_each(|number| specs[number] = spec);
    }
    specs
}

/// `None` for a call that the programs have no use for.
fn spec(name: &str, Meaning { role, flags }: Meaning) -> Option<SyscallSpec> {
    let (class, target) = match role {
        Role::Open(form) => (Class::OPEN, operand(form, 0)),
        Role::OpenHow => (Class::OPEN_HOW, operand(Form::At, 0)),
        Role::Creat => (Class::OPEN, operand(Form::Path, 0)),
        Role::Change(form, ..) => (Class::CHANGE, operand(form, 0)),
        Role::ChangeByFd => (Class::CHANGE, DESCRIPTOR),
        Role::Symlink(form) => (Class::CHANGE, operand(form, 1)),
        Role::Ioctl => (Class::IOCTL, DESCRIPTOR),
        Role::Rename(form) => (Class::RENAME, operand(form, form.width())),
        Role::Link(form) => (Class::LINK, operand(form, form.width())),
        Role::Exec(form) => (Class::EXEC, operand(form, 0)),
        Role::Connect => (Class::CONNECT, NOTHING),
        Role::Bind => (Class::BIND, NOTHING),
        Role::Listen => (Class::LISTEN, NOTHING),
        Role::SendTo => (Class::SEND_TO, NOTHING),
        Role::SendMessage | Role::SendMessages => (Class::SEND_MESSAGE, NOTHING),
        Role::Socket | Role::SocketPair => (Class::SOCKET, NOTHING),
        Role::SetOption => (Class::SET_OPTION, NOTHING),
        Role::Wait => (Class::WAIT, NOTHING),
        Role::Prctl => (Class::PRCTL, NOTHING),
        // Only these of their roles have namespace flags in a register, make a ring, or feed a shell.
        Role::Fork if name == "clone" => (Class::CLONE, NOTHING),
        Role::Ring if name == "io_uring_setup" => (Class::IO_URING, NOTHING),
        Role::Receive if name == "read" => (Class::READ, NOTHING),
        _ => return None,
    };
    let source = match role {
        Role::Rename(form) | Role::Link(form) => operand(form, 0),
        Role::Symlink(_) => operand(Form::Path, 0),
        _ => NOTHING,
    };
    let flags = flags.map_or(NO_ARGUMENT, |flags| flags as u8);
    let padding = matches!(role, Role::Change(.., follow) if follow != Follow::Never).into();
    Some(SyscallSpec { class, target, source, flags, padding, ..UNDESCRIBED })
}

/// The file whose arguments start at `first`.
fn operand(form: Form, first: usize) -> Operand {
    match form {
        Form::Path => Operand { folder: NO_ARGUMENT, name: first as u8 },
        Form::At => Operand { folder: first as u8, name: first as u8 + 1 },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_watched_name_is_a_syscall_of_x86_64() {
        let watched = meanings::all().filter(|&(name, meaning)| spec(name, meaning).is_some());
        let is_of_32_bits =
            |name: &str| name.ends_with("32") || name.ends_with("64") || name == "send";
        for name in watched.map(|(name, _)| name).filter(|name| !is_of_32_bits(name)) {
            let is_recent = RECENT.iter().any(|(recent, _)| *recent == name);
            assert!(is_recent || name.parse::<syscalls::x86_64::Sysno>().is_ok(), "{name}");
        }
    }

    #[test]
    fn recent_numbers_agree_with_the_crate_where_it_knows_them() {
        let known = RECENT.iter().filter_map(|&(name, number)| Some((name, Sysno::new(number)?)));
        let known: Vec<_> = known.collect();
        assert!(!known.is_empty());
        known.into_iter().for_each(|(name, call)| assert_eq!(call.name(), name));
    }
}
