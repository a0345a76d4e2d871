//! The agent's commands: each call, each `sh -c` string, and each line that a shell reads.
//!
//! This only labels the record. Nothing is allowed or refused here, and nothing is injected into
//! the shell: its input is seen as it reads it, and bash's state is read from its own variables.

use crate::kernel::{self, Task};
use crate::maps::{PROCESSES, SHELLS};
use crate::overflows;
use crate::records::{Priority, Small};
use crate::scratch::{MAX_STRING, Scratch, ShellOptions};
use crate::session::Session;
use crate::verifier::{below, repeat};
use fence_common::command::SHELLS as SHELL_NAMES;
use fence_common::maps::{FullTable, Name, Process, ProcessFlags, SessionFlags, Shell};
use fence_common::record::{RecordFlags, Subject, UNKNOWN_STATUS};

const MAX_LINE: usize = Shell::MAX_LINE;
/// The last eight bytes of a path that ends with a slash.
const NO_NAME: u64 = (b'/' as u64) << 56;

/// Called at each exec, with the arguments' range in `scratch.arguments`.
#[inline(never)]
pub fn program_started(scratch: &mut Scratch, session: &mut Session) {
    let pid = kernel::pid();
    let Some(process) = PROCESSES.get(&pid) else { return };
    let is_busybox = tail(&process.exe) == u64::from_ne_bytes(*b"/busybox");
    let mut is_shell = is_shell(tail(&process.exe));
    if is_shell || is_busybox {
        is_shell = read_options(scratch, is_busybox);
    }
    let options = &scratch.shell_options;
    let runs_string = is_shell && options.dash_c != 0;
    // What a lasting shell reads is fence's own. Each line's command comes from its stand-in.
    let is_lasting = process.flags.has(ProcessFlags::LASTING);
    let takes_input = options.dash_s != 0 || options.has_operand == 0;
    let reads_input = is_shell && !runs_string && takes_input && !is_lasting;
    let is_call = process.flags.has(ProcessFlags::NEWBORN) && !is_lasting;
    // A call that becomes a shell by a further exec is still that call.
    let is_tool = !is_call && process.leads == 0 && !process.flags.has(ProcessFlags::IN_TOOL_CALL);
    let starts_command = is_call || (is_tool && runs_string);
    if starts_command {
        begin_command(scratch, session, process.command);
        scratch.append_arguments();
        scratch.end_part::<1>();
        scratch.flag(RecordFlags::ARGUMENTS);
        // The daemon needs to hear of a tool call at once, to be able to answer on its stderr.
        let has_caller = is_call && !session.is(SessionFlags::ATTACHED);
        scratch.send(session, if has_caller { Priority::Kept } else { Priority::AtOnce });
    }
    hand_line_to_shell();
    // SAFETY: the reference above is not used again, and nothing below looks the process up.
    let Some(process) = (unsafe { PROCESSES.get_mut(&pid) }) else { return };
    if starts_command {
        process.leads = process.command;
    }
    // npx starts an agent through a shell, and the agent's own shells are the tool calls.
    if is_tool && (runs_string || reads_input) && !Task::current().parent().is_npm() {
        process.flags.set(ProcessFlags::IN_TOOL_CALL, true);
    }
    process.flags.set(ProcessFlags::NEWBORN | ProcessFlags::LASTING | ProcessFlags::LINE, false);
    process.flags.set(ProcessFlags::READS_COMMANDS, reads_input);

    if reads_input && SHELLS.get(&pid).is_none() {
        kernel::clear(&mut scratch.shell);
        scratch.shell.outer = process.command;
        if !SHELLS.put(&pid, &scratch.shell) {
            overflows::count(session.key, FullTable::Shells);
        }
    }
    // SAFETY: nothing in the block looks the shell up again.
    if reads_input && let Some(shell) = unsafe { SHELLS.get_mut(&pid) } {
        let memory = Task::current().memory();
        let is_known_bash = memory.exe().inode_number() == session.rules().bash.inode;
        shell.bash = if is_known_bash { memory.code_start() } else { 0 };
    }
}

/// If the current process stands for a line, what its shell does from now on is that line's.
#[inline(never)]
fn hand_line_to_shell() {
    let Some(line) = PROCESSES.get(&kernel::pid()).filter(|it| it.flags.has(ProcessFlags::LINE))
    else {
        return;
    };
    let (session, call, command, shell) = (line.session, line.call, line.command, line.padding);
    // SAFETY: `line` is not used again, and the caller holds no reference to the shell.
    if let Some(shell) = unsafe { PROCESSES.get_mut(&shell) }.filter(|it| it.session == session) {
        (shell.call, shell.command) = (call, command);
    }
}

#[inline(always)]
fn tail(exe: &Name) -> u64 {
    // The shortest that matters is `/bin/sh`, so the byte before the path may be read too.
    kernel::read(exe.bytes.as_ptr() as u64 + below::<{ Name::CAPACITY }>(exe.length) as u64 - 8)
}

/// By the last eight bytes of a path.
#[inline(always)]
fn is_shell(tail: u64) -> bool {
    /// Each name with a slash before it, as the last bytes of a word, and how many bits come first.
    const ENDINGS: [(u64, u32); SHELL_NAMES.len()] = {
        let (mut endings, mut shell) = ([(b'/' as u64, 56); SHELL_NAMES.len()], 0);
        while shell < SHELL_NAMES.len() {
            let (name, mut index) = (SHELL_NAMES[shell].as_bytes(), 0);
            while index < name.len() {
                endings[shell].0 |= (name[index] as u64) << (8 * (index + 1));
                endings[shell].1 -= 8;
                index += 1;
            }
            shell += 1;
        }
        endings
    };
    ENDINGS.into_iter().any(|(ending, skipped)| tail >> skipped == ending)
}

/// Reads a shell's options, which end at its first operand. False if BusyBox is to be no shell.
#[inline(never)]
fn read_options(scratch: &mut Scratch, is_busybox: bool) -> bool {
    kernel::clear(&mut scratch.shell_options);
    scratch.shell_options.applet = if is_busybox { NO_NAME } else { 0 };
    let length = (scratch.arguments[1] - scratch.arguments[0]).min(MAX_STRING as u64 - 1) as u32;
    kernel::copy_user(
        scratch.string.as_mut_ptr(),
        below::<MAX_STRING>(length),
        scratch.arguments[0],
    );
    repeat(length, |index| {
        let (options, byte) =
            (&mut scratch.shell_options, scratch.string[below::<MAX_STRING>(index)]);
        if options.applet != 0 {
            return read_applet(options, byte, index);
        }
        if options.start != 0 && options.skip == 0 {
            let start = below::<MAX_STRING>(options.start);
            let is_long = scratch.string[start + 1] == b'-';
            match (scratch.string[start], byte) {
                (b'-', b'c') if !is_long => options.dash_c = 1,
                (b'-', b's') if !is_long => options.dash_s = 1,
                (b'-' | b'+', b'o' | b'O') if !is_long => options.skip = 2,
                // --rcfile and --init-file, but not --noprofile.
                (b'-', b'f') if is_long && scratch.string[start + 2] != b'n' => options.skip = 2,
                (b'-' | b'+', _) => {}
                _ => options.has_operand = 1,
            }
        }
        if byte == 0 {
            options.start = index + 1;
            options.skip = options.skip.saturating_sub(1);
        }
        options.has_operand == 0
    });
    scratch.shell_options.applet == 0
}

/// BusyBox takes what it is to be from its name, or as `busybox` from its first argument.
#[inline(always)]
fn read_applet(options: &mut ShellOptions, byte: u8, index: u32) -> bool {
    if byte != 0 {
        // A login shell's name starts with a dash.
        let byte = if byte == b'-' { b'/' } else { byte };
        options.applet = options.applet >> 8 | u64::from(byte) << 56;
    } else if options.applet == u64::from_ne_bytes(*b"/busybox") {
        options.applet = NO_NAME;
    } else if is_shell(options.applet) {
        (options.applet, options.start) = (0, index + 1);
    } else {
        return false;
    }
    true
}

/// Numbers a new command of the current process, and starts its record with the current folder.
#[inline(always)]
fn begin_command(scratch: &mut Scratch, session: &mut Session, outer: u32) -> u32 {
    let number = session.next_command_number();
    set_command(number);
    scratch.begin(session.key, kernel::pid(), Subject::COMMAND_START);
    scratch.header.detail = outer;
    scratch.append_path(&Task::current().folder());
    scratch.end_part::<0>();
    number
}

#[inline(always)]
fn set_command(number: u32) {
    // SAFETY: no caller goes on to use a reference to the process that it took earlier.
    if let Some(process) = unsafe { PROCESSES.get_mut(&kernel::pid()) } {
        process.command = number;
    }
}

/// A process has read `count` bytes from standard input.
#[inline(never)]
pub fn input(scratch: &mut Scratch, session: &mut Session, count: u32) {
    let pid = kernel::pid();
    if !PROCESSES.get(&pid).is_some_and(|process| process.flags.has(ProcessFlags::READS_COMMANDS)) {
        return;
    }
    // SAFETY: nothing below looks the shell up again.
    let Some(shell) = (unsafe { SHELLS.get_mut(&pid) }) else { return };
    let symbols = &session.rules().bash;
    if shell.bash != 0 && bash_variable::<u32>(shell, symbols.executing) != 0 {
        // Data for `read`, which may be a password.
        return;
    }
    let (counted, edited) = match shell.bash {
        0 => (shell.counted + 1, 0),
        _ => (
            bash_variable(shell, symbols.command_number),
            bash_variable(shell, symbols.edited_line),
        ),
    };
    if shell.running != 0 && counted != shell.counted {
        if shell.bash != 0 {
            shell.status = bash_variable::<u32>(shell, symbols.last_status) << 8;
        }
        end_command(session, shell.running, shell.status, shell.active);
        shell.running = 0;
        set_command(shell.outer);
    }
    if !add_input(shell, scratch.arguments[1], count, edited) {
        return;
    }
    let length = core::mem::take(&mut shell.length);
    if shell.running != 0 {
        scratch.begin(session.key, pid, Subject::COMMAND_MORE);
    } else if length > 1 {
        let number = begin_command(scratch, session, shell.outer);
        (shell.running, shell.counted, shell.status) = (number, counted, UNKNOWN_STATUS);
    } else {
        return;
    }
    shell.active = scratch.header.time;
    if length as usize > MAX_LINE {
        scratch.flag(RecordFlags::CUT);
    }
    scratch.append(shell.line.as_ptr() as u64, (length - 1).min(MAX_LINE as u32 - 1));
    scratch.end_part::<1>();
    scratch.send(session, Priority::AtOnce);
}

#[inline(always)]
fn bash_variable<T: kernel::Plain>(shell: &Shell, distance: u32) -> T {
    kernel::read_user(shell.bash + u64::from(distance))
}

/// Adds input to the line, and tells whether the line is complete. `edited` is the address of
/// readline's buffer, which has the text after editing and completion, or 0.
#[inline(always)]
fn add_input(shell: &mut Shell, buffer: u64, count: u32, edited: u64) -> bool {
    if (shell.length as usize) < MAX_LINE {
        let to = shell.line.as_mut_ptr().wrapping_add(below::<MAX_LINE>(shell.length));
        kernel::copy_user(to, below::<MAX_LINE>(count.min(MAX_LINE as u32 - 1)), buffer);
    }
    shell.length = shell.length.saturating_add(count);
    match kernel::read_user::<u8>(buffer + u64::from(count) - 1) {
        b'\n' | b'\r' if edited != 0 => {
            shell.length = kernel::copy_user_string(shell.line.as_mut_ptr(), MAX_LINE + 1, edited)
                .unwrap_or(0)
                + 1;
            true
        }
        last => last == b'\n',
    }
}

/// A process has collected a child, whose wait status is at `status`.
#[inline(always)]
pub fn waited(status: u64) {
    // SAFETY: it is this run's only reference.
    if let Some(shell) = unsafe { SHELLS.get_mut(&kernel::pid()) } {
        shell.active = kernel::now();
        shell.status = kernel::read_user(status);
    }
}

#[inline(always)]
pub fn process_ended(session: &mut Session, process: &Process, status: u32) {
    if let Some(shell) = SHELLS.get(&kernel::pid()).filter(|shell| shell.running != 0) {
        // A shell exits with the status of its last command, unless that is still running.
        let was_done = status & 0x7f == 0 && process.flags.has(ProcessFlags::READS_COMMANDS);
        end_command(
            session,
            shell.running,
            status,
            if was_done { shell.active } else { kernel::now() },
        );
    }
    if process.leads != 0 {
        end_command(session, process.leads, status, kernel::now());
    }
}

#[inline(always)]
pub fn forget_shell(pid: u32) {
    SHELLS.remove(&pid);
}

#[inline(never)]
fn end_command(session: &mut Session, command: u32, status: u32, time: u64) {
    Small::send(session, kernel::pid(), Subject::COMMAND_END, Priority::Now, |record| {
        (record.header.command, record.header.detail, record.header.time) = (command, status, time);
    });
}
