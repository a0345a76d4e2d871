//! A process that is confined like an agent, and starts each of a [standby](crate::standby)'s commands.
//!
//! A command shares its memory until the exec, so nothing is copied. It is born as the monitor's child.

use crate::agent::Agent;
use crate::confine::Confinement;
use crate::process;
use crate::protocol::{Call, Channel, NOT_STARTED};
use crate::report::{Note, Reporter};
use crate::spec::Spec;
use anyhow::{Context, Result, anyhow};
use fence_model::text::printable;
use std::ffi::{CString, OsStr, c_char, c_int, c_void};
use std::io::{self, PipeWriter};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;

/// The syscalls that it makes and a plain start does not. A policy may deny any.
pub const NEEDS: [&str; 8] =
    ["recvmsg", "clone", "getpid", "write", "setpgid", "dup2", "dup3", "close"];
/// For a script with no `#!`, the C library puts a pointer to each argument there.
const STACK_BYTES: usize = 256 << 10;

/// All that the child needs, since it must not allocate.
struct Launch<'a> {
    streams: &'a [OwnedFd; 3],
    births: &'a PipeWriter,
    /// The program, and its arguments and variables, each ending in null. Or else an exit status.
    program: Result<(*const c_char, Vec<*const c_char>, Vec<*const c_char>), i32>,
    /// Set by the child if its exec fails.
    errno: Option<i32>,
}

/// Returns only on failure. Each command writes its pid to `births`, before it could kill the spawner.
pub fn serve(
    spec: &Spec,
    confinement: &Confinement,
    mut link: Channel,
    births: PipeWriter,
) -> Result<()> {
    rustix::thread::set_name(c"fence-spawner")?;
    rustix::process::setpgid(None, None)?;
    confinement.restrict_as(&spec.account)?;
    // SAFETY: the supervisor's descriptors are not used below, and `exit` drops nothing.
    unsafe { process::close_all_but(&[link.as_fd(), births.as_fd()]) }?;
    let mut stack = vec![0u128; STACK_BYTES / size_of::<u128>()];
    loop {
        let (call, given): (Call, _) = link.receive()?;
        let [stdin, stdout, stderr, reporter] =
            given.try_into().map_err(|_| anyhow!("no streams"))?;
        let (streams, reporter) = ([stdin, stdout, stderr], Reporter(reporter));
        let tell = |why: &str| reporter.send(Note::StartError(printable(why).into()));
        let words = prepare(spec, confinement, &call).inspect_err(|(_, why)| tell(why));
        let pointers = |words: &[CString]| {
            words.iter().map(|it| it.as_ptr()).chain([std::ptr::null()]).collect()
        };
        let program =
            words.as_ref().map(|(path, argv, env)| (path.as_ptr(), pointers(argv), pointers(env)));
        let mut launch = Launch {
            streams: &streams,
            births: &births,
            program: program.map_err(|it| it.0),
            errno: None,
        };
        let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_PARENT | libc::SIGCHLD;
        // SAFETY: this process has one thread, which sleeps until the child has left both of these.
        let pid = unsafe {
            libc::clone(child, stack.as_mut_ptr_range().end.cast(), flags, (&raw mut launch).cast())
        };
        if pid < 0 {
            tell(&format!("cannot start the command: {}", io::Error::last_os_error()));
            return Ok(());
        } else if let Some(errno) = launch.errno {
            tell(&Agent::exec_failure(&call.argv[0], &io::Error::from_raw_os_error(errno)).1);
        }
        drop((streams, reporter));
        std::env::set_current_dir("/")?;
    }
}

type Words = (CString, Vec<CString>, Vec<CString>);

/// Enters the command's folder. A failure has its status.
fn prepare(spec: &Spec, confinement: &Confinement, call: &Call) -> Result<Words, (i32, String)> {
    let not_started = |error: anyhow::Error| (NOT_STARTED, format!("{error:#}"));
    let agent = Agent::new(spec, confinement, call, false).map_err(not_started)?;
    agent.enter_folder().map_err(not_started)?;
    let program = agent.program()?;
    let word = |word: &OsStr| CString::new(word.as_bytes()).context("a word holds a zero byte");
    let words = || {
        let env = agent
            .env
            .iter()
            .map(|(name, value)| word(&[name.clone(), value.clone()].join(OsStr::new("="))));
        let argv = agent.argv.iter().map(|it| word(it)).collect::<Result<_>>()?;
        Ok((word(program.as_os_str())?, argv, env.collect::<Result<_>>()?))
    };
    words().map_err(not_started)
}

extern "C" fn child(launch: *mut c_void) -> c_int {
    // SAFETY: `serve` passes its own, and sleeps meanwhile.
    let launch = unsafe { &mut *launch.cast::<Launch>() };
    let pid = rustix::process::getpid().as_raw_pid();
    if rustix::io::write(launch.births, &pid.to_ne_bytes()).is_err() {
        return NOT_STARTED;
    }
    let (program, argv, env) = match &launch.program {
        Ok(program) => program,
        Err(status) => return *status,
    };
    let settle = || {
        rustix::stdio::dup2_stdin(&launch.streams[0])?;
        rustix::stdio::dup2_stdout(&launch.streams[1])?;
        rustix::stdio::dup2_stderr(&launch.streams[2])?;
        rustix::process::setpgid(None, None)?;
        process::block_only(&[])
    };
    let error = settle().err().unwrap_or_else(|| {
        // SAFETY: each is a string or a list that ends in null. The path has a slash, so there is no search.
        unsafe { libc::execvpe(*program, argv.as_ptr(), env.as_ptr()) };
        io::Error::last_os_error()
    });
    launch.errno = error.raw_os_error();
    Agent::status_after(&error)
}
