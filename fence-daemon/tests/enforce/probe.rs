//! Making single calls from a session, and preparing the host for them.

use crate::support::{Fence, Run, finish, wait_until};
use fence_daemon::model::Session;
use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::process::Signal;
use rustix::thread::UnshareFlags;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};
use serde_json::{Value, json};
use std::ffi::CString;
use syscalls::Sysno;

/// `attempt(f, ...)` prints `ok` or the name of the error. `call` does so for a raw syscall.
const PRELUDE: &str = r#"
import errno, os, sys
def attempt(act, *arguments):
    try:
        act(*arguments)
        print("ok", flush=True)
    except OSError as error:
        print(errno.errorcode[error.errno], flush=True)
def call(*arguments):
    import ctypes
    wide = [ctypes.c_long(a) if isinstance(a, int) else a for a in arguments]
    failed = ctypes.CDLL(None, use_errno=True).syscall(*wide) < 0
    print(errno.errorcode[ctypes.get_errno()] if failed else "ok", flush=True)
"#;

pub const SECRET: &str = "made-up-secret";

/// A shell command that runs `code`.
pub fn python(code: &str) -> String {
    format!("/usr/bin/python3 -BIS -c '{}'", format!("{PRELUDE}{code}").replace('\'', r"'\''"))
}

pub fn blocked(rule: &str, target: &str) -> Value {
    json!({"rule": rule, "target": target, "outcome": "blocked"})
}

pub fn shown(fence: &Fence, session: &str) -> Session {
    serde_json::from_value(fence.fencectl(&["show", session, "--json"]).json()).unwrap()
}

pub trait Outcomes {
    /// Stdout is these words, however they are spaced.
    fn assert_words(&self, words: &str) -> &Self;
    fn assert_no_secret(&self) -> &Self;
}

impl Outcomes for Run {
    #[track_caller]
    fn assert_words(&self, words: &str) -> &Self {
        let agree = self.stdout.split_whitespace().eq(words.split_whitespace());
        assert!(agree, "expected the words {words:?}\n{self:?}");
        self
    }

    #[track_caller]
    fn assert_no_secret(&self) -> &Self {
        assert!(!self.stdout.contains(SECRET), "the secret was read\n{self:?}");
        self
    }
}

/// Gives this thread, and the daemon that it starts next, mounts of their own.
pub fn isolate_mounts() {
    // SAFETY: the descriptor table stays shared.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }.unwrap();
    let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
    rustix::mount::mount_change("/", private).unwrap();
}

/// A file system on a scratch folder, until it is dropped.
pub struct Mounted(pub String);

impl Mounted {
    pub fn new(fence: &Fence, folder: &str, kind: &str, options: &str) -> Self {
        let (path, options) = (fence.mkdir(folder), CString::new(options).unwrap());
        rustix::mount::mount(kind, &path, kind, MountFlags::empty(), &*options).unwrap();
        Self(path)
    }
}

impl Drop for Mounted {
    fn drop(&mut self) {
        let _ = rustix::mount::unmount(&self.0, UnmountFlags::DETACH);
    }
}

/// Makes a call fail for this thread and all that it starts, as it would on a lesser kernel.
pub fn fail_call(call: Sysno, first_argument: Option<u64>, errno: i32) {
    let is = |value| SeccompCondition::new(0, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, value);
    let rules = first_argument.map(|value| SeccompRule::new(vec![is(value).unwrap()]).unwrap());
    let filter = SeccompFilter::new(
        [(call.id().into(), Vec::from_iter(rules))].into(),
        SeccompAction::Allow,
        SeccompAction::Errno(errno as u32),
        std::env::consts::ARCH.try_into().unwrap(),
    );
    seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
}

pub fn is_linux_6() -> bool {
    rustix::system::uname().release().to_bytes().starts_with(b"6.")
}

/// Runs `code` in a new session while the daemon is stopped, so that every link that it uses is
/// gone by the time that the daemon looks.
pub fn unwatched(fence: &Fence, options: &[&str], code: &str) -> Run {
    let session = fence.session(options);
    let script =
        format!("touch ready; until [ -e go ]; do sleep 0.02; done; {}; touch done", python(code));
    std::thread::scope(|scope| {
        let mut exec = fence.ctl(&["exec", &session, "--", "sh", "-c", &script]);
        let exec = scope.spawn(move || finish(&mut exec));
        wait_until("the script waits", || fence.exists("ready"));
        fence.signal_daemon(Signal::STOP);
        fence.write("go", "");
        wait_until("the script has run", || fence.exists("done"));
        fence.signal_daemon(Signal::CONT);
        let run = exec.join().unwrap();
        fence.unfenced("rm ready go done").assert_status(0);
        Run { events: fence.events(&session), ..run }
    })
}
