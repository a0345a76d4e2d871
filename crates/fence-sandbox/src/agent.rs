//! A command's first process, from its birth in the agent's cgroup to its exec.

use super::confine::Confinement;
use super::protocol::{Call, Inheritance, NOT_FOUND, NOT_RUNNABLE, NOT_STARTED, RESOURCES, Work};
use super::report::{Note, Reporter};
use super::spec::{Account, Spec};
use super::{accounts, process};
use anyhow::{Context, Result, ensure};
use fence_model::text::printable;
use rustix::fs::{Access, Mode};
use rustix::process::{Resource, Rlimit};
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";
/// What root has first on its `PATH`, as after `sudo`.
const ROOTS_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const LOGIN_UMASK: u32 = 0o022;
/// Programs that use `select` break on higher descriptors.
const LOGIN_OPEN_FILES: u64 = 1024;

pub struct Agent<'a> {
    spec: &'a Spec,
    confinement: &'a Confinement,
    call: &'a Call,
    caller_is_root: bool,
    cwd: PathBuf,
    pub argv: Vec<OsString>,
    pub env: BTreeMap<OsString, OsString>,
    /// Further descriptors for the program, with the numbers that they are to have.
    pub extras: Vec<(RawFd, OwnedFd)>,
    /// Its exec gives it no capability, even as the session's root.
    pub is_plain: bool,
}

impl<'a> Agent<'a> {
    pub fn new(
        spec: &'a Spec,
        confinement: &'a Confinement,
        call: &'a Call,
        caller_is_root: bool,
    ) -> Result<Self> {
        let is_program = matches!(call.work, Work::Program);
        ensure!(!is_program || !call.argv.is_empty(), "there is no command to run");
        // A line's folder and variables are set in its shell.
        let (own_cwd, own_env) =
            if is_program { (&call.cwd, &*call.env) } else { (&None, &[][..]) };
        let mut cwd = PathBuf::from(&spec.bound.workdir);
        cwd.extend(own_cwd);
        let cwd: PathBuf = cwd.components().collect();
        let mut env: BTreeMap<OsString, OsString> =
            spec.env.iter().map(|(name, value)| (name.into(), value.into())).collect();
        env.insert("HISTFILE".into(), confinement.history_file().into());
        let temp = confinement.history_file().with_file_name("");
        for (name, value) in super::tool_env::for_tools(&temp, spec) {
            env.entry(name.into()).or_insert(value);
        }
        super::trust::add_variables(spec, &mut env);
        env.insert("PWD".into(), cwd.clone().into());
        env.extend(own_env.iter().cloned());
        if confinement.has_lookalikes() {
            super::tool_env::compare_less_in_git(&mut env);
        }
        let is_name = |name: &OsString| !name.is_empty() && !name.as_bytes().contains(&b'=');
        ensure!(env.keys().all(is_name), "a variable's name cannot be empty or hold `=`");
        let mut words = call.argv.iter().chain(env.keys()).chain(env.values());
        ensure!(
            words.all(|word| !word.as_bytes().contains(&0)),
            "an argument or variable cannot hold a zero byte"
        );
        let (argv, extras) = (call.argv.clone(), Vec::new());
        Ok(Self {
            spec,
            confinement,
            call,
            caller_is_root,
            cwd,
            argv,
            env,
            extras,
            is_plain: false,
        })
    }

    pub fn run(
        mut self,
        streams: &[OwnedFd],
        terminal: Option<&OwnedFd>,
        mut reporter: Reporter,
    ) -> ! {
        let (status, why) = match (self.settle(streams, terminal, &mut reporter), &self.call.work) {
            (Err(error), _) => (NOT_STARTED, format!("{error:#}")),
            (Ok(()), Work::Transfer(transfer)) => transfer.run(&self.spec.bound, &reporter),
            (Ok(()), _) => self.load_program(),
        };
        let why = printable(&why).into_owned();
        match self.call.takes_outcome {
            true => reporter.send(Note::StartError(why)),
            false => drop(io::stderr().write_all(format!("fence: {why}\n").as_bytes())),
        }
        process::exit(status)
    }

    fn settle(
        &mut self,
        streams: &[OwnedFd],
        terminal: Option<&OwnedFd>,
        reporter: &mut Reporter,
    ) -> Result<()> {
        rustix::stdio::dup2_stdin(&streams[0])?;
        rustix::stdio::dup2_stdout(&streams[1])?;
        rustix::stdio::dup2_stderr(&streams[2])?;
        let is_inside = self.confine(terminal)?;
        let mut kept = self.place_extras(reporter)?;
        kept.push(reporter.as_fd());
        // Not left to the exec: a path through /proc/self/fd would lead to the host's folders.
        // SAFETY: this process ends in an exec or in `exit`, and so drops nothing.
        unsafe { process::close_all_but(&kept) }?;
        if !is_inside {
            self.enter_folder()?;
        }
        let ignored = self.call.inheritance.as_ref().map_or(&[][..], |it| &it.ignored_signals);
        Ok(process::unblock_signals(ignored)?)
    }

    /// True if it has entered its folder too.
    fn confine(&mut self, terminal: Option<&OwnedFd>) -> Result<bool> {
        // A lasting shell leads a session, and so a group, already.
        if rustix::process::getpgrp() != rustix::process::getpid() {
            rustix::process::setpgid(None, None)?;
        }
        if let Some(terminal) = terminal {
            rustix::termios::tcsetpgrp(terminal, rustix::process::getpid())?;
        }
        let inheritance = self.call.inheritance.clone().unwrap_or_else(as_from_login);
        inherit(&inheritance, self.caller_is_root);
        let account = self.choose_account()?;
        // As in a container, another user starts in the work folder even if that is closed to it.
        let is_guest = account.uid != self.spec.account.uid;
        let is_inside = is_guest
            && self.cwd == Path::new(&self.spec.bound.workdir)
            && std::env::set_current_dir(&self.cwd).is_ok();
        self.confinement.restrict_as(&account).context("cannot confine the command")?;
        if self.is_plain {
            rustix::thread::set_no_new_privs(true)?;
        }
        Ok(is_inside)
    }

    /// The supervisor has made sure that the session may have another user than its own.
    fn choose_account(&mut self) -> Result<Account> {
        let (account, home) = match &self.call.user {
            Some(user) if !accounts::is_own(self.spec, user) => accounts::find(self.spec, user)?,
            _ => return Ok(self.spec.account.clone()),
        };
        let mut path = self.env.get(OsStr::new("PATH")).cloned().unwrap_or(DEFAULT_PATH.into());
        if account.uid == 0 {
            path = [ROOTS_PATH.into(), path].join(OsStr::new(":"));
        }
        let name = OsString::from(&account.name);
        for (variable, value) in
            [("HOME", home.into()), ("USER", name.clone()), ("LOGNAME", name), ("PATH", path)]
        {
            if !self.call.env.iter().any(|(given, _)| given == variable) {
                self.env.insert(variable.into(), value);
            }
        }
        Ok(account)
    }

    /// Whatever had those numbers is lost, so all that is needed first moves above them.
    fn place_extras(&mut self, reporter: &mut Reporter) -> Result<Vec<BorrowedFd<'static>>> {
        let Some(last) = self.extras.iter().map(|(number, _)| *number).max() else {
            return Ok(Vec::new());
        };
        for fd in self.extras.iter_mut().map(|(_, fd)| fd).chain([&mut reporter.0]) {
            *fd = rustix::io::fcntl_dupfd_cloexec(&*fd, last + 1)?;
        }
        let place = |(number, fd): &(RawFd, OwnedFd)| {
            // SAFETY: the descriptor that this replaces is never used again.
            process::checked(unsafe { libc::dup2(fd.as_raw_fd(), *number) }.into())?;
            // SAFETY: it stays open until the exec.
            Ok(unsafe { BorrowedFd::borrow_raw(*number) })
        };
        self.extras.iter().map(place).collect()
    }

    pub fn enter_folder(&self) -> Result<()> {
        let entered = std::env::set_current_dir(&self.cwd);
        entered.with_context(|| format!("cannot start in {}", self.cwd.display()))
    }

    /// Returns only on failure, with the status and the message.
    fn load_program(&self) -> (i32, String) {
        let name = &self.argv[0];
        let exec = |program| {
            let mut command = Command::new(program);
            let error = command.arg0(name).args(&self.argv[1..]).env_clear().envs(&self.env).exec();
            Self::exec_failure(name, &error)
        };
        self.program().map_or_else(|missing| missing, exec)
    }

    pub fn program(&self) -> Result<PathBuf, (i32, String)> {
        let name = &self.argv[0];
        self.find(name).ok_or_else(|| (NOT_FOUND, format!("{}: command not found", name.display())))
    }

    pub fn exec_failure(name: &OsStr, error: &io::Error) -> (i32, String) {
        (Self::status_after(error), format!("cannot run {}: {error}", name.display()))
    }

    pub fn status_after(error: &io::Error) -> i32 {
        if error.kind() == ErrorKind::NotFound { NOT_FOUND } else { NOT_RUNNABLE }
    }

    /// As a shell searches: `execvp` would call a missing program unrunnable if a folder is closed.
    fn find(&self, name: &OsStr) -> Option<PathBuf> {
        if name.as_bytes().contains(&b'/') {
            return Some(name.into());
        }
        let path = self.env.get(OsStr::new("PATH")).map_or(DEFAULT_PATH.as_ref(), |path| &**path);
        let place =
            |folder: PathBuf| Path::new(".").join(&folder).join(name).components().collect();
        let mut files = std::env::split_paths(path).map(place).filter(|f: &PathBuf| f.is_file());
        let is_runnable = |file: &PathBuf| rustix::fs::access(file, Access::EXEC_OK).is_ok();
        let first = files.next()?;
        if is_runnable(&first) { Some(first) } else { files.find(is_runnable).or(Some(first)) }
    }
}

/// This runs as root, so a caller who is not root may lower limits and priority but not raise
/// them. A limit that cannot be set stays as it is.
fn inherit(inheritance: &Inheritance, caller_is_root: bool) {
    rustix::process::umask(Mode::from_bits_truncate(inheritance.umask));
    for (resource, &(soft, mut hard)) in RESOURCES.into_iter().zip(&inheritance.limits) {
        let own = rustix::process::getrlimit(resource).maximum.unwrap_or(u64::MAX);
        if !caller_is_root {
            hard = hard.min(own);
        }
        let set = |hard: u64| {
            let limit = Rlimit { current: Some(soft.min(hard)), maximum: Some(hard) };
            rustix::process::setrlimit(resource, limit)
        };
        let _ = set(hard).or_else(|_| set(hard.min(own)));
    }
    // With a daemon's real-time priority, it could preempt the daemon.
    // SAFETY: it only reads the parameters.
    unsafe {
        libc::sched_setscheduler(0, libc::SCHED_OTHER, &libc::sched_param { sched_priority: 0 })
    };
    let floor = if caller_is_root { i32::MIN } else { 0 };
    let _ = rustix::process::setpriority_process(None, inheritance.niceness.max(floor));
}

/// Takes the limits of a call that inherits none.
pub fn inherit_from_login() {
    inherit(&as_from_login(), false);
}

fn as_from_login() -> Inheritance {
    let mut limits = Inheritance::current().limits;
    for (resource, (soft, _)) in RESOURCES.into_iter().zip(&mut limits) {
        if resource == Resource::Nofile {
            *soft = LOGIN_OPEN_FILES;
        }
    }
    Inheritance { umask: LOGIN_UMASK, limits, ..Inheritance::default() }
}
