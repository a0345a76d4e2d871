//! What each syscall means to the record. The programs' table, the pipeline, recordings and strace
//! logs all go by this one list, which has the names of every architecture.

use rustc_hash::FxHashMap;
use std::sync::LazyLock;

/// What a call does to a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Change {
    Open,
    MakeFolder,
    Remove,
    Rename,
    Link,
    Other,
}

/// How a call names a file.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    /// A path.
    Path,
    /// A folder's descriptor, then a path.
    At,
}

impl Form {
    /// How many arguments that takes.
    pub fn width(self) -> usize {
        match self {
            Self::Path => 1,
            Self::At => 2,
        }
    }
}

/// Whether a call on a symlink acts on what that leads to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Follow {
    Always,
    Never,
    /// Unless this argument has `AT_SYMLINK_NOFOLLOW`.
    ByFlags(usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    /// Its flags follow the file.
    Open(Form),
    /// `openat2`, whose flags lie behind a pointer.
    OpenHow,
    Creat,
    Change(Form, Change, Follow),
    ChangeByFd,
    /// The old name, then the new.
    Rename(Form),
    /// Makes a hard link: the old name, then the new.
    Link(Form),
    /// The symlink's text, then its name.
    Symlink(Form),
    Chdir,
    Fchdir,
    Getcwd,
    Exec(Form),
    Fork,
    Unshare,
    Wait,
    Exit,
    Prctl,
    Close,
    CloseRange,
    Dup,
    Fcntl,
    /// Returns a descriptor that is no file.
    MakeFd,
    Pipe,
    Socket,
    SocketPair,
    Connect,
    Bind,
    Listen,
    GetName,
    GetOption,
    SetOption,
    SendTo,
    SendMessage,
    SendMessages,
    Receive,
    Ioctl,
    /// Moves data on the descriptor in its first argument.
    Write,
    /// Asks io_uring for work that no syscall shows.
    Ring,
    /// Changes what paths mean, or reaches a file without one.
    Remap,
    /// Matters only if a rule names the syscall itself.
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Meaning {
    pub role: Role,
    /// The argument that holds its flags, if they matter.
    pub flags: Option<usize>,
}

const fn plain(role: Role) -> Meaning {
    Meaning { role, flags: None }
}

const fn flagged(role: Role, flags: usize) -> Meaning {
    Meaning { role, flags: Some(flags) }
}

const fn change(form: Form, change: Change, follow: Follow) -> Meaning {
    let flags = if let Follow::ByFlags(flags) = follow { Some(flags) } else { None };
    Meaning { role: Role::Change(form, change, follow), flags }
}

const MEANINGS: &[(&str, Meaning)] = {
    use Change::{MakeFolder, Other, Remove};
    use Follow::*;
    use Form::*;
    &[
        ("open", flagged(Role::Open(Path), 1)),
        ("openat", flagged(Role::Open(At), 2)),
        ("openat2", flagged(Role::OpenHow, 2)),
        ("creat", plain(Role::Creat)),
        ("mkdir", change(Path, MakeFolder, Never)),
        ("mkdirat", change(At, MakeFolder, Never)),
        ("unlink rmdir", change(Path, Remove, Never)),
        ("unlinkat", flagged(Role::Change(At, Remove, Never), 2)),
        ("chmod chown chown32 truncate truncate64 utime utimes", change(Path, Other, Always)),
        ("setxattr removexattr", change(Path, Other, Always)),
        ("mknod lchown lchown32 lsetxattr lremovexattr", change(Path, Other, Never)),
        ("mknodat", change(At, Other, Never)),
        ("fchmodat futimesat", change(At, Other, Always)),
        ("setxattrat removexattrat", change(At, Other, ByFlags(2))),
        ("fchmodat2 utimensat utimensat_time64", change(At, Other, ByFlags(3))),
        ("fchownat file_setattr", change(At, Other, ByFlags(4))),
        ("fchmod fchown fchown32 fsetxattr fremovexattr", plain(Role::ChangeByFd)),
        ("ftruncate ftruncate64", plain(Role::ChangeByFd)),
        ("rename", plain(Role::Rename(Path))),
        ("renameat", plain(Role::Rename(At))),
        ("renameat2", flagged(Role::Rename(At), 4)),
        ("link", plain(Role::Link(Path))),
        ("linkat", flagged(Role::Link(At), 4)),
        ("symlink", plain(Role::Symlink(Path))),
        ("symlinkat", plain(Role::Symlink(At))),
        ("chdir", plain(Role::Chdir)),
        ("fchdir", plain(Role::Fchdir)),
        ("getcwd", plain(Role::Getcwd)),
        ("execve", plain(Role::Exec(Path))),
        ("execveat", flagged(Role::Exec(At), 4)),
        ("fork vfork clone clone3", plain(Role::Fork)),
        ("unshare", plain(Role::Unshare)),
        ("wait4", plain(Role::Wait)),
        ("exit exit_group", plain(Role::Exit)),
        ("prctl", plain(Role::Prctl)),
        ("close", plain(Role::Close)),
        ("close_range", plain(Role::CloseRange)),
        ("dup dup2 dup3", plain(Role::Dup)),
        ("fcntl fcntl64", plain(Role::Fcntl)),
        ("memfd_create accept accept4", plain(Role::MakeFd)),
        ("pipe pipe2", plain(Role::Pipe)),
        ("socket", plain(Role::Socket)),
        ("socketpair", plain(Role::SocketPair)),
        ("connect", plain(Role::Connect)),
        ("bind", plain(Role::Bind)),
        ("listen", plain(Role::Listen)),
        ("getsockname", plain(Role::GetName)),
        ("getsockopt", plain(Role::GetOption)),
        ("setsockopt", plain(Role::SetOption)),
        ("send sendto", plain(Role::SendTo)),
        ("sendmsg", plain(Role::SendMessage)),
        ("sendmmsg", flagged(Role::SendMessages, 3)),
        ("read recv recvfrom recvmsg", plain(Role::Receive)),
        ("ioctl", plain(Role::Ioctl)),
        ("write writev sendfile sendfile64", plain(Role::Write)),
        ("io_uring_setup io_uring_enter io_uring_register", plain(Role::Ring)),
        ("chroot pivot_root mount move_mount setns open_by_handle_at", plain(Role::Remap)),
    ]
};

/// Every syscall whose role is not [`Role::Other`].
pub fn all() -> impl Iterator<Item = (&'static str, Meaning)> {
    MEANINGS.iter().flat_map(|&(names, meaning)| names.split(' ').map(move |name| (name, meaning)))
}

pub fn role(name: &str) -> Role {
    static ROLES: LazyLock<FxHashMap<&str, Role>> =
        LazyLock::new(|| all().map(|(name, meaning)| (name, meaning.role)).collect());
    ROLES.get(name).copied().unwrap_or(Role::Other)
}

impl Role {
    pub fn change(self) -> Change {
        match self {
            Self::Open(_) | Self::OpenHow | Self::Creat => Change::Open,
            Self::Change(_, change, _) => change,
            Self::Rename(_) => Change::Rename,
            Self::Link(_) => Change::Link,
            _ => Change::Other,
        }
    }

    /// Whether a call with these flags follows a symlink in the last name of its target.
    pub fn follows_target(self, flags: u32) -> bool {
        let has = |all: i32| flags & all as u32 == all as u32;
        match self {
            Self::Open(_) | Self::OpenHow => {
                !has(libc::O_NOFOLLOW) && !has(libc::O_CREAT | libc::O_EXCL)
            }
            Self::Creat | Self::Exec(Form::Path) | Self::Change(.., Follow::Always) => true,
            Self::Exec(Form::At) | Self::Change(.., Follow::ByFlags(_)) => {
                !has(libc::AT_SYMLINK_NOFOLLOW)
            }
            _ => false,
        }
    }
}

impl Change {
    /// An open for writing that would not make its file, and finds none, is a miss like a removal's.
    pub fn of_open(creates: bool, errno: i32) -> Self {
        if !creates && errno == libc::ENOENT { Self::Remove } else { Self::Open }
    }

    /// The change that the syscall of this name makes.
    pub fn of(syscall: &str) -> Self {
        role(syscall).change()
    }
}

/// The `syscalls` crate calls arm64's `newfstatat` by another name than the kernel and strace do.
pub fn usual_name(name: &str) -> &str {
    if name == "fstatat" { "newfstatat" } else { name }
}

/// `None` for a call that only other processors have.
pub fn on_this_processor(name: &str) -> Option<::syscalls::Sysno> {
    let names =
        if usual_name(name) == "newfstatat" { ["newfstatat", "fstatat"] } else { [name; 2] };
    names.iter().find_map(|name| name.parse().ok())
}
