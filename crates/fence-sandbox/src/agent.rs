//! A command's first process, from its birth in the agent's cgroup to its exec.

use super::confine::Confinement;
use super::process;
use super::protocol::{Call, Inheritance, NOT_FOUND, NOT_RUNNABLE, NOT_STARTED, RESOURCES};
use super::spec::Spec;
use anyhow::{Context, Result, ensure};
use fence_model::text::printable;
use rustix::fs::{Access, Mode};
use rustix::process::{Resource, Rlimit};
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";
const LOGIN_UMASK: u32 = 0o022;
/// Programs that use `select` break on higher descriptors.
const LOGIN_OPEN_FILES: u64 = 1024;

pub struct Agent<'a> {
    confinement: &'a Confinement,
    call: &'a Call,
    caller_is_root: bool,
    cwd: PathBuf,
    env: BTreeMap<OsString, OsString>,
}

impl<'a> Agent<'a> {
    pub fn new(
        spec: &Spec,
        confinement: &'a Confinement,
        call: &'a Call,
        caller_is_root: bool,
    ) -> Result<Self> {
        ensure!(!call.argv.is_empty(), "there is no command to run");
        let mut cwd = PathBuf::from(&spec.bound.workdir);
        cwd.extend(&call.cwd);
        let cwd: PathBuf = cwd.components().collect();
        let mut env: BTreeMap<OsString, OsString> =
            spec.env.iter().map(|(name, value)| (name.into(), value.into())).collect();
        env.insert("HISTFILE".into(), confinement.history_file().into());
        let temp = confinement.history_file().with_file_name("");
        for (name, value) in super::tool_env::for_tools(&temp, spec) {
            env.entry(name.into()).or_insert(value);
        }
        env.insert("PWD".into(), cwd.clone().into());
        env.extend(call.env.iter().cloned());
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
        Ok(Self { confinement, call, caller_is_root, cwd, env })
    }

    pub fn exec(&self, streams: &[OwnedFd], terminal: Option<&OwnedFd>) -> ! {
        let (status, message) = match self.settle(streams, terminal) {
            Ok(()) => self.load_program(),
            Err(error) => (NOT_STARTED, format!("{error:#}")),
        };
        let _ = io::stderr().write_all(format!("fence: {}\n", printable(&message)).as_bytes());
        process::exit(status)
    }

    fn settle(&self, streams: &[OwnedFd], terminal: Option<&OwnedFd>) -> Result<()> {
        rustix::stdio::dup2_stdin(&streams[0])?;
        rustix::stdio::dup2_stdout(&streams[1])?;
        rustix::stdio::dup2_stderr(&streams[2])?;
        rustix::process::setpgid(None, None)?;
        if let Some(terminal) = terminal {
            rustix::termios::tcsetpgrp(terminal, rustix::process::getpid())?;
        }
        let inheritance = self.call.inheritance.clone().unwrap_or_else(as_from_login);
        self.inherit(&inheritance);
        self.confinement.restrict_agent().context("cannot confine the command")?;
        // Not left to the exec: a path through /proc/self/fd would lead to the host's folders.
        // SAFETY: this process ends in an exec or in `exit`, and so drops nothing.
        unsafe { process::close_all_but(&[]) }?;
        std::env::set_current_dir(&self.cwd)
            .with_context(|| format!("cannot start in {}", self.cwd.display()))?;
        Ok(process::unblock_signals(&inheritance.ignored_signals)?)
    }

    /// This runs as root, so a caller who is not root may lower limits and priority but not raise
    /// them. A limit that cannot be set stays as it is.
    fn inherit(&self, inheritance: &Inheritance) {
        rustix::process::umask(Mode::from_bits_truncate(inheritance.umask));
        for (resource, &(soft, mut hard)) in RESOURCES.into_iter().zip(&inheritance.limits) {
            let own = rustix::process::getrlimit(resource).maximum.unwrap_or(u64::MAX);
            if !self.caller_is_root {
                hard = hard.min(own);
            }
            let set = |hard: u64| {
                let limit = Rlimit { current: Some(soft.min(hard)), maximum: Some(hard) };
                rustix::process::setrlimit(resource, limit)
            };
            let _ = set(hard).or_else(|_| set(hard.min(own)));
        }
        let floor = if self.caller_is_root { i32::MIN } else { 0 };
        let _ = rustix::process::setpriority_process(None, inheritance.niceness.max(floor));
    }

    /// Returns only on failure, with the status and the message.
    fn load_program(&self) -> (i32, String) {
        let name = &self.call.argv[0];
        let Some(program) = self.find(name) else {
            return (NOT_FOUND, format!("{}: command not found", name.display()));
        };
        let mut command = Command::new(program);
        let error =
            command.arg0(name).args(&self.call.argv[1..]).env_clear().envs(&self.env).exec();
        let status = if error.kind() == ErrorKind::NotFound { NOT_FOUND } else { NOT_RUNNABLE };
        (status, format!("cannot run {}: {error}", name.display()))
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

fn as_from_login() -> Inheritance {
    let mut limits = Inheritance::current().limits;
    for (resource, (soft, _)) in RESOURCES.into_iter().zip(&mut limits) {
        if resource == Resource::Nofile {
            *soft = LOGIN_OPEN_FILES;
        }
    }
    Inheritance { umask: LOGIN_UMASK, limits, ..Inheritance::default() }
}
