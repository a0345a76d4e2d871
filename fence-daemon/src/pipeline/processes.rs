//! Records of programs, commands and watched syscalls.

use super::record::{Record, arguments, text_for};
use super::translator::Translator;
use fence_common::calls::SNAPSHOT_IOCTLS;
use fence_common::command::{Finding, is_shell};
use fence_common::record::{RecordFlags, Subject, UNKNOWN_STATUS};
use fence_model::secrets;
use fence_model::{Event, Kind, Outcome, Verdict, text};
use fence_policy::judge::Act;
use fence_policy::{NoSymlinks, builtin};

const UNREAD: &str = "fence could not read the whole of this command, so it cannot be allowed.";
const MUST_KILL: &str = "A denied file was given another name, so nothing more may run.";
const SNAPSHOT: &str = "A snapshot would copy or remove denied files with the rest. Use cp or rm.";
const ROUTE: &str = "A route of its own would take a packet round the rules on addresses.";
const OTHER_FAMILY: &str = "fence cannot see where a socket of this family connects.";
const UNKNOWN_SYSCALL: &str = "This syscall is newer than fence, which cannot tell what it did.";
const IO_URING: &str = "fence cannot see what is done through io_uring.";

impl Translator {
    pub(super) fn exec(&mut self, record: &Record, event: &mut Event) {
        let [program, invoked, argv] = record.parts;
        self.probes.started(record.pid, (!record.has(RecordFlags::CUT)).then_some(argv));
        let (invoked, argv) = (fence_policy::resolve(&NoSymlinks, invoked, false), arguments(argv));
        let [low, high, allowed, stopped] = record.detail.to_le_bytes();
        let finding = Some(Finding { rank: u16::from_le_bytes([low, high]), allowed, stopped });
        let mut judgement =
            self.judge(record, Act::Exec { program, invoked: &invoked, argv: &argv, finding });
        let is_unread = record.has(RecordFlags::UNFINISHED);
        if judgement.verdict == Verdict::Allow
            && (is_unread || judgement.outcome == Outcome::Killed)
        {
            let why = if is_unread { UNREAD } else { MUST_KILL };
            judgement = self.unexplained_violation(builtin::DEFAULT_EXEC, why, judgement.outcome);
        }
        (event.kind, event.op) = (Kind::Exec, "execve".into());
        event.target = text_for(event, program);
        event.unresolved = record.has(RecordFlags::DETACHED);
        let shown = masked(event, &argv);
        if !shown.iter().map(String::as_bytes).eq(argv.iter().map(Vec::as_slice)) {
            // It would spell out a secret.
            judgement.drop_hint();
        }
        event.details_mut().argv = Some(shown);
        if invoked != program {
            event.details_mut().from = Some(text_for(event, &invoked));
        }
        self.apply(judgement, event);
    }

    pub(super) fn exit(&mut self, record: &Record, event: &mut Event) {
        self.probes.ended(record.pid);
        (event.kind, event.op, event.target) = (Kind::Exit, "exit".into(), event.exe.to_string());
        event.details_mut().status = exit_status(record.detail);
    }

    pub(super) fn syscall(&mut self, record: &Record, event: &mut Event) {
        let name = record.syscall_or("syscall");
        let (act, op, target) = match record.subject {
            Subject::FOREIGN_ABI => (Act::ForeignAbi, "syscall", "32-bit or x32 syscall"),
            Subject::RAW_SOCKET => (Act::RawSocket, "socket", "socket"),
            _ => (Act::Syscall { name }, name, name),
        };
        (event.kind, event.op, event.target) = (Kind::Syscall, op.into(), target.into());
        self.apply(self.judge(record, act), event);
        if name == "io_uring_setup" && record.errno == 0 {
            event.unresolved = true;
            event.details_mut().reason.get_or_insert_with(|| IO_URING.into());
        }
        let why = match name {
            _ if event.rule.as_deref() != Some(builtin::SYSCALLS) => return,
            "ioctl" if SNAPSHOT_IOCTLS.contains(&record.detail) => SNAPSHOT,
            "setsockopt" => ROUTE,
            _ => return,
        };
        event.details_mut().reason = Some(why.into());
    }

    /// Programs probe for families and do without, so a refusal is no violation.
    pub(super) fn other_family(&mut self, record: &Record, event: &mut Event) {
        (event.kind, event.op) = (Kind::Syscall, record.syscall_or("socket").into());
        event.target = format!("socket family {}", record.detail as i32);
        if record.errno == 0 && record.detail == libc::AF_ALG as u32 {
            return;
        }
        event.details_mut().reason = Some(OTHER_FAMILY.into());
        match record.errno {
            0 => event.unresolved = true,
            _ if self.profile.is_attached => event.outcome = Outcome::Failed,
            _ => {
                (event.verdict, event.outcome) = (Verdict::Quiet, Outcome::Blocked);
                event.rule = Some(builtin::DEFAULT_CONNECT.into());
            }
        }
    }

    /// Only an attached session, which has no seccomp filter of fence's, can make one.
    pub(super) fn unknown_syscall(&mut self, record: &Record, event: &mut Event) {
        (event.kind, event.op) = (Kind::Syscall, "syscall".into());
        event.target = format!("syscall {}", record.detail);
        event.outcome = if record.errno == 0 { Outcome::Allowed } else { Outcome::Failed };
        event.unresolved = record.errno == 0;
        event.details_mut().reason = Some(UNKNOWN_SYSCALL.into());
    }

    pub(super) fn command(&mut self, record: &Record, event: &mut Event) {
        let [folder, line, _] = record.parts;
        event.kind = Kind::Command;
        event.target = match record.has(RecordFlags::ARGUMENTS) {
            true => command_text(masked(event, &arguments(line)), record.exe),
            false => secrets::mask(&text_for(event, line)).into_owned(),
        };
        event.op = match record.subject {
            Subject::COMMAND_START => {
                event.details_mut().cwd = Some(text_for(event, folder));
                event.details_mut().parent = (record.detail != 0).then_some(record.detail);
                "start"
            }
            Subject::COMMAND_END => {
                event.details_mut().status = exit_status(record.detail);
                let has_failed = event.details().status.is_some_and(|status| status != 0);
                self.with_feedback(|feedback| feedback.command_ended(record.command, has_failed));
                "end"
            }
            _ => "more",
        }
        .into();
    }
}

fn masked(event: &mut Event, argv: &[Vec<u8>]) -> Vec<String> {
    let mut argv: Vec<_> = argv.iter().map(|argument| text_for(event, argument)).collect();
    secrets::mask_arguments(&mut argv);
    argv
}

/// What a shell was given with `-c`, or else the whole command line.
fn command_text(mut argv: Vec<String>, exe: &[u8]) -> String {
    let applet = argv.iter().map(String::as_bytes).find(|it| !it.ends_with(b"busybox"));
    let is_shell = is_shell(exe) || (exe.ends_with(b"/busybox") && applet.is_some_and(is_shell));
    let is_dash_c = |it: &String| it.starts_with('-') && !it.starts_with("--") && it.contains('c');
    let dash_c =
        argv.iter().skip(1).position(is_dash_c).map(|place| place + 1).filter(|_| is_shell);
    // With further arguments, the string alone would not say what ran.
    let string = dash_c.and_then(|at| (at..argv.len()).find(|&at| !argv[at].starts_with('-')));
    match string {
        Some(last) if last + 1 == argv.len() => argv.swap_remove(last),
        _ => text::command_line(&argv),
    }
}

fn exit_status(wait_status: u32) -> Option<i32> {
    match (wait_status & 0x7f) as i32 {
        _ if wait_status == UNKNOWN_STATUS => None,
        0 => Some((wait_status >> 8 & 0xff) as i32),
        signal => Some(128 + signal),
    }
}
