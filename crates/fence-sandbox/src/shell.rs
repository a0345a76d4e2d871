//! Lasting shells: an interactive bash with no terminal, which reads its lines from a pipe.
//!
//! Each line is an ordinary call, whose process is a stand-in: a `bash -c LINE` that never runs the
//! line. It lends the shell its streams through /proc, and exits with the status that the shell
//! reports. So a line has its own output, timeout and command in the record, like any call. The
//! eBPF programs give the shell the stand-in's call number, which its new jobs then keep.

use crate::agent::Agent;
use crate::calls::Session;
use crate::job::{children, state};
use crate::messages::Messenger;
use crate::protocol::{Call, NOT_STARTED, Work};
use crate::spec::Spec;
use crate::{process, report};
use anyhow::{Context, Result, bail, ensure};
use fence_policy::judge::LASTING_SHELL;
use rustix::event::{PollFd, PollFlags};
use rustix::fs::{MemfdFlags, Mode, OFlags};
use rustix::process::{Pid, Signal};
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, Instant};

/// Where the shell reports. It is a number that scripts leave alone, and is closed during a line.
const STATUS_FD: RawFd = 19;
/// A real-time signal that nothing else uses. bash takes a SIGINT of its own as the end of the
/// line, but one from outside only if its child dies of that too.
const INTERRUPT: i32 = 63;
/// `set -e` is put aside as each line returns, or the line's own status would end the shell.
const SET_UP: &str = r#"unset TMOUT; __fence_status=0 __fence_errexit=
__fence_leave='[[ $- != *e* ]] || { set +e; __fence_errexit=1; }'
__fence_return="{ (( \${#BASH_SOURCE[@]} )) || $__fence_leave; } 2>/dev/null"
__fence_enter() { [[ ! $__fence_errexit ]] || set -e; __fence_busy=1 __fence_errexit=; return $__fence_status; }
trap "[[ ! \${__fence_busy-} ]] || { __fence_busy=; $__fence_leave; trap - INT; builtin kill -INT $$; }""#;
/// Where a shell reads the state of the one that it replaces.
const HERITAGE_FD: RawFd = 18;
/// The state lies between two zero bytes, after whatever statuses nobody has read.
const BEQUEATH: &str = r#"{ \builtin printf '\0'; \builtin printf 'cd -- %q\n' "$PWD"; \builtin umask -p
while \builtin read -r __fence_name; do case $__fence_name in
BASH_ALIASES|BASH_CMDS|BASH_[^E]*|BASH|BASH[OP]*|COMP_*|DIRSTACK|EPOCH*|EUID|FUNCNAME|GROUPS|HISTCMD|LINENO|PIPESTATUS|PPID|PWD|RANDOM|SRANDOM|SECONDS|SHELLOPTS|UID|_|__fence_name) ;;
*) \builtin declare -p -- "$__fence_name";; esac; done < <(\builtin compgen -v)
\builtin shopt -p; \builtin declare -f; \builtin alias -p; \builtin set +o; \builtin printf '\0'; } >&19 2>/dev/null; \builtin trap - EXIT; \builtin exit"#;
const INHERIT: &str = r#"read -rt 5 -d '' -u 18 && IFS= read -rt 5 -d '' -u 18 __fence_state && eval "$__fence_state"; exec 18<&-; unset __fence_state REPLY"#;
const FORK_TIME: Duration = Duration::from_secs(5);
const KILL_TIME: Duration = Duration::from_secs(2);

pub struct Shell {
    pub pid: Pid,
    pub host_pid: u32,
    /// As [`Confinement::domains`](crate::confine::Confinement) was at its start.
    pub domain: u32,
    /// Once it has exited.
    pub status: Option<i32>,
    /// The reading end stays open too, so that a stand-in never gets SIGPIPE.
    input: (OwnedFd, OwnedFd),
    /// Lines of a call's number and its status.
    statuses: OwnedFd,
    /// Writes there. The shell's own end would do, but it could make that block.
    stand_by: OwnedFd,
}

impl Shell {
    /// For the line that `call` is. The shell is the supervisor's child. An `outdated` one hands it
    /// its state, and exits.
    pub fn start(
        (spec, confinement, host): Session,
        (call, number): (&Call, u32),
        caller_is_root: bool,
        outdated: Option<Self>,
    ) -> Result<Self> {
        let ((lines, mut input), (statuses, status_end)) = (io::pipe()?, io::pipe()?);
        writeln!(input, "{SET_UP} {INTERRUPT}")?;
        let flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let stand_by = format!("/proc/self/fd/{}", status_end.as_raw_fd());
        let stand_by = rustix::fs::open(stand_by, flags, Mode::empty())?;
        let null = OwnedFd::from(File::options().read(true).write(true).open("/dev/null")?);
        let streams = [lines.try_clone()?.into(), null.try_clone()?, null];
        let mut agent = Agent::new(spec, confinement, call, caller_is_root)?;
        agent.argv = LASTING_SHELL.map(Into::into).into();
        agent.extras.push((STATUS_FD, status_end.into()));
        if let Some(Self { input: (_, lines), statuses, .. }) = outdated {
            // One that has stopped reading must not hold the supervisor up.
            rustix::fs::fcntl_setfl(&lines, OFlags::NONBLOCK)?;
            let _ = rustix::io::write(&lines, format!("{BEQUEATH}\n").as_bytes());
            writeln!(input, "{INHERIT}")?;
            agent.extras.push((HERITAGE_FD, statuses));
        }

        // The programs label the sender's next child, so a process of its own must send.
        let (mut news, mut teller) = io::pipe()?;
        let become_shell = move || {
            let own = rustix::process::setsid()?;
            // A line's orphans come to it, so that they can be found if the line must be killed.
            rustix::process::set_child_subreaper(Some(own))?;
            agent.run(&streams, None, report::pipe()?.1)
        };
        let fork = move || {
            // SAFETY: any other thread of the supervisor's is waiting, and holds no lock.
            if unsafe { process::fork() }?.is_some() {
                return io::Result::Ok(());
            }
            Messenger(spec.key).shell(number);
            // SAFETY: the child of a fork has one thread.
            let told = match unsafe { process::fork_into(host.agent_cgroup.as_fd(), 0) } {
                Ok(Some(shell)) => shell.as_raw_pid(),
                Ok(None) => {
                    let _: io::Result<()> = become_shell();
                    process::exit(NOT_STARTED)
                }
                Err(error) => -error.raw_os_error().unwrap_or(libc::EIO),
            };
            let _ = teller.write_all(&told.to_ne_bytes());
            process::exit(0)
        };
        confinement.fork_for_command(fork)??;
        let mut fds = [PollFd::new(&news, PollFlags::IN)];
        process::poll_until(&mut fds, Some(Instant::now() + FORK_TIME))?;
        ensure!(!fds[0].revents().is_empty(), "it was not forked within {FORK_TIME:?}");
        let mut told = [0; 4];
        news.read_exact(&mut told)?;
        let told = i32::from_ne_bytes(told);
        let pid = Pid::from_raw(told.max(0)).ok_or_else(|| io::Error::from_raw_os_error(-told))?;
        let host_pid = host.pid_of(pid).inspect_err(|_| kill(pid));
        let host_pid = host_pid.context("cannot find it in the host's /proc")?;
        let (input, statuses) = ((lines.into(), input.into()), statuses.into());
        Ok(Self {
            pid,
            host_pid,
            domain: confinement.domains,
            status: None,
            input,
            statuses,
            stand_by,
        })
    }

    /// Has the stand-in of this call exit with the status of the shell, which has.
    pub fn report_exit(&self, number: u32, status: i32) {
        let _ = rustix::io::write(&self.stand_by, format!("\n{number} {status}\n").as_bytes());
    }

    /// bash runs `BASH_ENV` before the string of `-c`, and this one never returns. It starts itself
    /// anew without the line among its arguments, where `pkill -f` would find it. Its new name is a
    /// path, or bash would look its user up.
    pub fn make_stand_in(
        &self,
        agent: &mut Agent,
        spec: &Spec,
        call: &Call,
        number: u32,
    ) -> Result<()> {
        let Work::Line { line, .. } = &call.work else { bail!("the call is no line") };
        ensure!(!line.contains('\0'), "a line cannot hold a zero byte");
        // Its own redirections borrow 0 to 2, so it lends copies. The line is sourced, since bash
        // then says nothing of jobs and terminals. An interrupt drops the rest of the first line that
        // the shell is sent, and cannot reach the last.
        let script = format!(
            r#"trap '' HUP INT TERM
[[ $0 == /dev/fd/3 ]] || BASH_ENV= exec -a /fence-line "$BASH" /dev/fd/3
exec 7<&0 8>&1 9>&2
fd=/proc/$$/fd
echo "\\trap \"\$__fence_return\" RETURN; __fence_enter && \\:; \\builtin . $fd/6 <$fd/7 >$fd/8 2>$fd/9 {STATUS_FD}>&-
__fence_status=\$? __fence_busy= PS1= PROMPT_COMMAND=
\\builtin echo {number} \$__fence_status >&{STATUS_FD}" >&4
while read -r call status <&5; do [[ $call != {number} ]] || exit "$status"; done
exit {NOT_STARTED}
"#
        );
        let text = [preamble(spec, call), line.clone().into_bytes()].concat();
        agent.argv = ["bash", "-c", line].map(Into::into).into();
        // Without the last two, bash would look its user up.
        agent.env.retain(|name, _| ["PATH", "HOME", "SHELL"].iter().any(|it| name == it));
        agent.env.insert("BASH_ENV".into(), "/dev/fd/3".into());
        agent.extras = vec![
            (3, in_memory(script.as_bytes())?),
            (4, self.input.1.try_clone()?),
            (5, self.statuses.try_clone()?),
            (6, in_memory(&text)?),
        ];
        // An exec that gains capabilities would close its /proc folder to the shell.
        agent.is_plain = true;
        Ok(())
    }
}

/// Sets the call's folder and variables, on the same line so that no line number changes.
fn preamble(spec: &Spec, call: &Call) -> Vec<u8> {
    let quoted = |text: &OsStr| {
        let parts: Vec<_> = text.as_bytes().split(|&byte| byte == b'\'').collect();
        [&b"'"[..], &parts.join(&br"'\''"[..]), b"'"].concat()
    };
    let folder = call
        .cwd
        .iter()
        .map(|cwd| ("cd --", quoted(Path::new(&spec.bound.workdir).join(cwd).as_os_str())));
    let variables = call
        .env
        .iter()
        .map(|(name, value)| ("export --", [quoted(name), quoted(value)].join(&b'=')));
    let step = |(builtin, word): (&str, Vec<u8>)| {
        let (start, end) = (format!("builtin {builtin} "), format!(" || return {NOT_STARTED}; "));
        [start.into_bytes(), word, end.into_bytes()].concat()
    };
    folder.chain(variables).flat_map(step).collect()
}

fn in_memory(text: &[u8]) -> io::Result<OwnedFd> {
    let mut file = File::from(rustix::fs::memfd_create("line", MemfdFlags::CLOEXEC)?);
    file.write_all(text)?;
    Ok(file.into())
}

fn kill(process: Pid) {
    let _ = rustix::process::kill_process(process, Signal::KILL);
}

/// A line in progress, as its monitor sees it.
pub struct Line {
    shell: Pid,
    /// The jobs of earlier lines.
    earlier: Vec<Pid>,
}

impl Line {
    pub fn begin(shell: &Shell) -> Self {
        Self { shell: shell.pid, earlier: children(shell.pid).collect() }
    }

    /// Kills all that the line has started, and has the shell drop the rest of it.
    pub fn interrupt(&self) {
        self.kill_processes();
        // SAFETY: it takes plain numbers. rustix has no name for this signal.
        unsafe { libc::kill(self.shell.as_raw_pid(), INTERRUPT) };
        let _ = rustix::process::kill_process(self.shell, Signal::CONT);
    }

    /// It leaves the shell stopped. If that exited first, its children could no longer be found.
    fn kill_processes(&self) {
        let deadline = Some(Instant::now() + KILL_TIME);
        let _ = rustix::process::kill_process(self.shell, Signal::STOP);
        while self.kill_generation() && !process::has_passed(deadline) {
            let _ = process::poll_until(&mut [], Some(Instant::now() + Duration::from_millis(2)));
        }
    }

    /// For a shell that will not return to its prompt.
    pub fn kill_shell(&self) {
        self.kill_processes();
        kill(self.shell);
        // The supervisor must reap it before the call ends, or the caller is not told.
        let deadline = Some(Instant::now() + KILL_TIME);
        while rustix::process::test_kill_process(self.shell).is_ok()
            && !process::has_passed(deadline)
        {
            let _ = process::poll_until(&mut [], Some(Instant::now() + Duration::from_millis(2)));
        }
    }

    /// False if there was none. Their children then come to the shell.
    fn kill_generation(&self) -> bool {
        // A shell at its prompt reaps only when it next wakes.
        let is_alive = |child: &Pid| {
            let threads = std::fs::read_dir(format!("/proc/{child}/task"));
            state(*child) != Some(b'Z') || threads.is_ok_and(|threads| threads.count() > 1)
        };
        let own = children(self.shell).filter(|child| !self.earlier.contains(child));
        own.filter(is_alive).map(kill).count() > 0
    }
}
