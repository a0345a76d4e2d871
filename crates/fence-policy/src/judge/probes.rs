//! Telling what a tool does by itself from what the agent asked for, by its command line.
//!
//! That can be imitated, so it decides only how an act is recorded, and never what it achieves.

use super::hint::port_in;
use super::verdict::{hint_at_port, is_installed};
use super::{Act, Attempt, Judgement};
use crate::Compiled;
use fence_model::Verdict;
use rustc_hash::{FxHashMap, FxHashSet};
use std::cell::RefCell;

const MAX_PROCESSES: usize = 1024;
const MAX_LINE_BYTES: usize = 4096;
/// These do whatever a script or their input says. A version may follow the name.
const STEERED: &str = "sh ash bash dash zsh ksh mksh fish csh tcsh busybox toybox python pypy node \
    nodejs deno bun perl ruby php lua luajit tclsh awk gawk mawk sed java R ed ex vi vim nvim emacs \
    nano make tar cpio rsync sqlite gdb cc as";

const ON_BRANCHES: &str = "branch switch checkout push pull fetch";

/// A lasting shell's arguments. It is interactive, since only such a shell survives an interrupt or a
/// syntax error.
pub const LASTING_SHELL: [&str; 8] =
    ["bash", "--norc", "--noediting", "+o", "history", "+H", "+m", "-i"];

/// The command lines of a session's processes. One that is not here gets no excuse.
#[derive(Default)]
pub struct Probes {
    lines: FxHashMap<u32, Vec<u8>>,
    /// The lasting shells that have yet to look their user up, as each does before its first line.
    new_shells: RefCell<FxHashSet<u32>>,
}

impl Probes {
    /// `arguments` is `None` if they were cut short.
    pub fn started(&mut self, pid: u32, arguments: Option<&[u8]>) {
        self.ended(pid);
        if self.lines.len() >= MAX_PROCESSES {
            *self = Self::default();
        }
        let words =
            arguments.map(|it| it.strip_suffix(b"\0").unwrap_or(it).split(|&byte| byte == 0));
        if words.is_some_and(|words| words.eq(LASTING_SHELL.map(str::as_bytes))) {
            self.new_shells.get_mut().insert(pid);
        }
        self.lines
            .extend(arguments.filter(|it| it.len() <= MAX_LINE_BYTES).map(|it| (pid, it.to_vec())));
    }

    pub fn ended(&mut self, pid: u32) {
        self.lines.remove(&pid);
        self.new_shells.get_mut().remove(&pid);
    }

    /// Whether the process is git, with a command that changes only branches' settings.
    pub fn is_git_on_branches(&self, policy: &Compiled, pid: u32, attempt: &Attempt) -> bool {
        let mut words =
            self.lines.get(&pid).into_iter().flat_map(|line| line.split(|&byte| byte == 0));
        let is_among = |list: &str, word: &[u8]| list.split(' ').any(|it| it.as_bytes() == word);
        let command =
            words.find(|word| is_among("config remote", word) || is_among(ON_BRANCHES, word));
        let is_on_branches = match command {
            Some(b"config") => words.any(|word| word.starts_with(b"branch.")),
            command => command.is_some_and(|word| is_among(ON_BRANCHES, word)),
        };
        is_on_branches && attempt.exe.ends_with(b"/git") && is_installed(policy, attempt)
    }

    pub fn excuse(
        &self,
        policy: &Compiled,
        pid: u32,
        attempt: &Attempt,
        judgement: &mut Judgement,
    ) {
        if let (Act::Lookup { name }, Some(_)) = (attempt.act, &judgement.hint)
            && let Some(port) = self.lines.get(&pid).and_then(|line| port_in(line, name))
        {
            hint_at_port(policy, attempt, port, judgement);
        }
        if may_be_shells_own(policy, attempt, judgement)
            && self.new_shells.borrow_mut().remove(&pid)
        {
            (judgement.verdict, judgement.ends_session) = (Verdict::Quiet, false);
        }
        let (Act::Read { path }, true) = (attempt.act, may_be_probe(policy, attempt, judgement))
        else {
            return;
        };
        let is_unnamed = |line: &Vec<u8>| {
            let below_home = path.strip_prefix(policy.bound().home.as_bytes());
            let names = below_home.unwrap_or(path).rsplit(|&byte| byte == b'/');
            // Its own name, and each dot-folder on the way.
            let mut names =
                names.enumerate().filter(|(at, name)| *at == 0 || name.starts_with(b"."));
            names.all(|(_, name)| memchr::memmem::find(line, name).is_none())
        };
        if self.lines.get(&pid).is_some_and(is_unnamed) {
            (judgement.verdict, judgement.ends_session) = (Verdict::Quiet, false);
        }
    }
}

pub(super) fn may_be_shells_own(
    policy: &Compiled,
    attempt: &Attempt,
    judgement: &Judgement,
) -> bool {
    judgement.verdict == Verdict::Violation
        && matches!(attempt.act, Act::Read { path: b"/etc/passwd" })
        && attempt.exe.ends_with(b"/bash")
        && is_installed(policy, attempt)
}

pub(super) fn may_be_probe(policy: &Compiled, attempt: &Attempt, judgement: &Judgement) -> bool {
    let (Act::Read { path }, libc::ENOENT, Verdict::Violation) =
        (attempt.act, attempt.errno, judgement.verdict)
    else {
        return false;
    };
    let program = String::from_utf8_lossy(attempt.exe);
    let name = program.rsplit('/').next().unwrap_or_default();
    let stem = name.split(|it: char| !it.is_ascii_alphabetic()).next().unwrap_or_default();
    let mut naming = policy.bound().denies.iter().filter(|rule| rule.names_read(path)).peekable();
    naming.peek().is_some()
        && naming.all(|rule| rule.quiet_probes)
        && !STEERED.split(' ').any(|it| it == stem)
        && is_installed(policy, attempt)
}
