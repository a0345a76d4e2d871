//! Puts whole calls together from lines.
//!
//! strace splits a call when another process speaks (`<unfinished ...>`). On stderr, its own
//! notices and the traced program's output also land in the middle of lines.

use super::line::{self, Body, Line, Pid, Stamp};
use super::syntax::{Returned, number};
use super::syscalls::{Syscall, SyscallNames};
use crate::offline::gaps::{Gap, Tally};
use fence_policy::syscalls::Role;
use memchr::memmem;
use rustc_hash::FxHashMap;
use std::ops::RangeInclusive;

/// Stands for the process of a line that names none.
pub const UNNAMED: u32 = 0;
/// Calls that wait for their second half. One for each blocked thread is normal.
const MAX_WAITING: usize = 65_536;
/// Numbers that no kernel gives a call.
const NO_SYSCALLS: RangeInclusive<i64> = 1024..=line::MAX_PID as i64;
const DAY: i64 = 86_400_000_000_000;

/// Who did something, and where the log says so.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mark {
    pub tid: u32,
    /// The file's place among those of the log.
    pub file: usize,
    pub line: u64,
    /// Nanoseconds; zero if the log has no times.
    pub time: i64,
}

#[derive(Clone, Copy, Debug)]
pub enum What {
    /// The text is what follows the opening parenthesis.
    Call(Syscall),
    Exited,
    Superseded {
        by: u32,
    },
    ChildEnded {
        child: u32,
    },
    Attached,
    ForeignAbi,
    Gap(Gap),
}

#[derive(Clone, Copy, Debug)]
pub struct Item<'a> {
    pub mark: Mark,
    pub what: What,
    pub text: &'a [u8],
}

/// How a piece of a call ends.
enum Ending<'a> {
    Result,
    /// Its text without the marker.
    Unfinished(&'a [u8]),
    /// An exec from a thread, which has succeeded.
    PidChanged(&'a [u8]),
    /// Something broke in, and the rest follows on a later line.
    Open,
}

fn ending(text: &[u8]) -> Ending<'_> {
    if text.ends_with(b" ...>")
        && let Some(at) = memchr::memrchr(b'<', text)
    {
        let before = text[..at].strip_suffix(b" ").unwrap_or(&text[..at]);
        return match text[at..].starts_with(b"<pid changed") {
            true => Ending::PidChanged(before),
            false => Ending::Unfinished(before),
        };
    }
    if Returned::at_end(text).is_some() { Ending::Result } else { Ending::Open }
}

/// The first part of a call.
struct Partial {
    mark: Mark,
    /// `None` if the rest is of no interest.
    syscall: Option<Syscall>,
    text: Vec<u8>,
}

/// What the lines showed of how the log was made.
#[derive(Default)]
pub struct Style {
    /// Calls that were recognised. None means that this is no strace log.
    pub calls: u64,
    /// Lines carry a pid, so children were followed.
    pub has_pids: bool,
    has_pid_column: bool,
    is_stderr: bool,
    pub shows_writes: bool,
}

pub struct Stitcher<'t> {
    table: &'t SyscallNames,
    /// The process of lines without a pid: in a file of `-ff`, the file's own.
    owner: u32,
    file: usize,
    waiting: FxHashMap<u32, Partial>,
    /// The call whose line was broken into.
    open: Option<Partial>,
    /// The process of the latest call that was left unfinished, and the line after that call's.
    latest: (u32, u64),
    spare: Vec<Vec<u8>>,
    time: i64,
    in_summary: bool,
    /// Execs of threads that were reported whole, so that the leader's second half is not news.
    execs_reported: usize,
    /// Text between calls. Whether a program could have written it shows only at the end.
    strays: Tally,
    pub style: Style,
}

impl<'t> Stitcher<'t> {
    /// `since` is a time no later than the first line's, which settles the day for `-t`.
    pub fn new(table: &'t SyscallNames, owner: u32, file: usize, since: i64) -> Self {
        Self {
            table,
            owner,
            file,
            waiting: FxHashMap::default(),
            open: None,
            latest: (UNNAMED, 0),
            spare: Vec::new(),
            time: since,
            in_summary: false,
            execs_reported: 0,
            strays: Tally::default(),
            style: Style::default(),
        }
    }

    /// When the line was written, if the log's times can be compared with another file's.
    pub fn time_of(&self, text: &[u8]) -> Option<i64> {
        match Line::parse(text)?.stamp {
            Stamp::Absent | Stamp::SinceLastLine(_) => None,
            stamp => Some(self.time_at(stamp)),
        }
    }

    pub fn mark(&self, tid: u32, line: u64) -> Mark {
        Mark { tid, file: self.file, line, time: self.time }
    }

    fn time_at(&self, stamp: Stamp) -> i64 {
        match stamp {
            Stamp::Absent => self.time,
            Stamp::SinceEpoch(time) => time,
            Stamp::SinceLastLine(passed) => self.time.saturating_add(passed),
            Stamp::SinceMidnight(clock) => {
                let today = (self.time / DAY * DAY).saturating_add(clock);
                if today < self.time - DAY / 2 { today.saturating_add(DAY) } else { today }
            }
        }
    }

    pub fn feed(&mut self, number: u64, text: &[u8], out: &mut impl FnMut(Item)) {
        if let Some((call, news)) = line::split_superseded(text.trim_ascii_end()) {
            self.feed_one(number, &[call, b" <unfinished ...>"].concat(), out);
            return self.feed_one(number, news, out);
        }
        self.feed_one(number, text, out);
    }

    fn feed_one(&mut self, number: u64, text: &[u8], out: &mut impl FnMut(Item)) {
        let notice = line::without_notice(text);
        let (text, attached) = notice.unwrap_or((text.trim_ascii_end(), None));
        self.style.is_stderr |= notice.is_some();
        if !text.is_empty() && !Line::parse(text).is_some_and(|line| self.take(number, line, out)) {
            self.take_other(number, text, out);
        }
        if let Some(tid) = attached {
            // `-p` announces its own process first, with or without `-f`.
            self.style.has_pids |= number > 1;
            out(Item { mark: self.mark(tid, number), what: What::Attached, text });
        }
    }

    /// Takes a last line that has no ending, and so may be only the start of one.
    pub fn feed_last(&mut self, number: u64, text: &[u8], out: &mut impl FnMut(Item)) {
        let is_whole = !matches!(ending(text), Ending::Open)
            || text.trim_ascii().is_empty()
            || self.in_summary;
        if !is_whole && Line::parse(text).is_none() {
            return out(Item {
                mark: self.mark(self.owner, number),
                what: What::Gap(Gap::CutShort),
                text,
            });
        }
        self.feed(number, text, out);
    }

    /// Returns false if the line only looks like strace's.
    fn take(&mut self, number: u64, line: Line, out: &mut impl FnMut(Item)) -> bool {
        let tid = match line.pid {
            Pid::Absent => self.owner,
            Pid::Column(tid) | Pid::Tag(tid) => tid,
        };
        let mark = Mark { time: self.time_at(line.stamp), ..self.mark(tid, number) };
        let what = match line.body {
            Body::Call { name, rest } => {
                let (syscall, ending) = (self.table.get(name), ending(rest));
                let is_doubtful = syscall.is_none() || self.open.is_some();
                if matches!(ending, Ending::Open) && is_doubtful && !matches!(line.pid, Pid::Tag(_))
                {
                    return false;
                }
                self.note(&line, mark, out);
                self.start(mark, name, syscall, (rest, ending), out);
                return true;
            }
            Body::Resumed { name, rest } => {
                self.note(&line, mark, out);
                self.resume(mark, name, rest, out);
                return true;
            }
            Body::Exited => Some(What::Exited),
            Body::Superseded { by } => Some(What::Superseded { by }),
            Body::ChildEnded { child } => Some(What::ChildEnded { child }),
            Body::ForeignAbi => Some(What::ForeignAbi),
            Body::Remark => None,
        };
        self.note(&line, mark, out);
        if matches!(what, Some(What::Exited | What::Superseded { .. })) {
            let dying = self.waiting.remove(&tid);
            self.report(dying, out);
        }
        if let Some(What::Superseded { by }) = what
            && let Some(exec) = self.waiting.remove(&by)
        {
            self.waiting.insert(tid, exec);
        }
        what.into_iter().for_each(|what| out(Item { mark, what, text: b"" }));
        true
    }

    /// Takes note of a line that is strace's own.
    fn note(&mut self, line: &Line, mark: Mark, out: &mut impl FnMut(Item)) {
        self.give_up_open(Gap::Unparsed, out);
        self.time = mark.time;
        self.in_summary = false;
        self.style.has_pids |= line.pid != Pid::Absent;
        self.style.has_pid_column = matches!(line.pid, Pid::Column(_));
        self.style.is_stderr |= matches!(line.pid, Pid::Tag(_));
    }

    fn start(
        &mut self,
        mark: Mark,
        name: &[u8],
        syscall: Option<Syscall>,
        (rest, ending): (&[u8], Ending),
        out: &mut impl FnMut(Item),
    ) {
        if syscall.is_none() {
            self.take_unknown(mark, name, rest, out);
        }
        self.style.calls += u64::from(syscall.is_some() && !matches!(ending, Ending::Open));
        self.style.shows_writes |= syscall.is_some_and(|call| call.role == Role::Write);
        let mut syscall = syscall.filter(|call| call.matters());
        let is_whole = matches!(ending, Ending::Result);
        if let Some(call) = syscall.take_if(|call| is_whole || call.is_settled_on_entry()) {
            out(Item { mark, what: What::Call(call), text: rest });
        }
        if !is_whole {
            let text = self.spare.pop().unwrap_or_default();
            self.extend(Partial { mark, syscall, text }, rest, ending, out);
        }
    }

    /// A call that strace gives by its number, or by a name that fence does not know.
    fn take_unknown(&self, mark: Mark, name: &[u8], rest: &[u8], out: &mut impl FnMut(Item)) {
        let raw = name.strip_prefix(b"syscall_");
        let (id, returned) = (raw.and_then(number), Returned::at_end(rest));
        // For a thread that is killed as it enters a call, strace may take a pid for the number.
        let is_unread = name == line::UNREAD || id.is_some_and(|id| NO_SYSCALLS.contains(&id));
        let what = match id.and_then(|id| self.table.by_number(id)) {
            // The rule is on the call itself, so its arguments are not needed.
            Some(call) if call.is_ruled && call.role == Role::Other => What::Call(call),
            Some(call) if !call.matters() => return,
            _ if returned == Some(Returned::Error(libc::ENOSYS)) => return,
            _ if is_unread && !matches!(returned, Some(Returned::Value(..))) => return,
            _ if raw.is_some() => What::Gap(Gap::Undecoded),
            _ => What::Gap(Gap::UnknownCall),
        };
        out(Item { mark, what, text: rest });
    }

    fn resume(&mut self, mark: Mark, name: &[u8], rest: &[u8], out: &mut impl FnMut(Item)) {
        let wanted = |call: &Syscall| call.matters() && !call.is_settled_on_entry();
        let syscall = self.table.get(name).filter(wanted);
        if self.table.get(name).is_none() && self.waiting.is_empty() {
            self.take_unknown(mark, name, rest, out);
        }
        // The pid in front comes and goes with the number of processes, even within a call.
        let started_by = match mark.tid {
            tid if self.waiting.contains_key(&tid) => tid,
            UNNAMED => {
                let mut alike = self.waiting.iter().filter(|(_, first)| first.syscall == syscall);
                alike.next().map_or(UNNAMED, |(&tid, _)| tid)
            }
            _ => UNNAMED,
        };
        let mut first = self.waiting.remove(&started_by);
        let mismatched = first.take_if(|first| first.syscall != syscall);
        self.report(mismatched, out);
        let is_exec = syscall.is_some_and(|call| matches!(call.role, Role::Exec(_)));
        if first.is_none() && is_exec && (self.execs_reported > 0 || self.owner != UNNAMED) {
            self.execs_reported = self.execs_reported.saturating_sub(1);
        } else if first.is_none() && syscall.is_some() {
            first = is_exec.then(|| self.take_only(syscall)).flatten();
            // `-qqq` leaves out the line that says which thread goes on as the leader.
            let superseded = |exec: &Partial| What::Superseded { by: exec.mark.tid };
            let what = first.as_ref().map_or(What::Gap(Gap::Unparsed), superseded);
            out(Item { mark, what, text: name });
        }
        let mut first = first.unwrap_or(Partial { mark, syscall: None, text: Vec::new() });
        if mark.tid != UNNAMED && first.mark.tid != UNNAMED || is_exec {
            first.mark.tid = mark.tid;
        }
        self.extend(first, rest, ending(rest), out);
    }

    /// The call of that kind that waits, if there is just one.
    fn take_only(&mut self, syscall: Option<Syscall>) -> Option<Partial> {
        let mut alike = self.waiting.iter().filter(|(_, first)| first.syscall == syscall);
        let (&tid, _) = alike.next().filter(|_| alike.next().is_none())?;
        self.waiting.remove(&tid)
    }

    fn extend(&mut self, mut call: Partial, piece: &[u8], end: Ending, out: &mut impl FnMut(Item)) {
        if call.syscall.is_some() {
            call.text.extend_from_slice(match end {
                Ending::Unfinished(piece) | Ending::PidChanged(piece) => piece,
                Ending::Result | Ending::Open => piece,
            });
        }
        match end {
            Ending::Result => self.report(Some(call), out),
            Ending::PidChanged(_) => {
                call.text.extend_from_slice(b") = 0");
                self.execs_reported += 1;
                self.report(Some(call), out);
            }
            Ending::Unfinished(_) if self.waiting.len() >= MAX_WAITING => {
                self.report(Some(call), out);
            }
            Ending::Unfinished(_) => {
                self.latest = (call.mark.tid, call.mark.line + 1);
                let never_resumed = self.waiting.insert(call.mark.tid, call);
                self.report(never_resumed, out);
            }
            Ending::Open => self.open = Some(call),
        }
    }

    fn report(&mut self, call: Option<Partial>, out: &mut impl FnMut(Item)) {
        let Some(Partial { mark, syscall, mut text }) = call else { return };
        if let Some(syscall) = syscall {
            out(Item { mark, what: What::Call(syscall), text: &text });
        }
        if text.capacity() > 0 && self.spare.len() < 64 {
            text.clear();
            self.spare.push(text);
        }
    }

    /// The rest of a broken line never came. What there is of it is still judged.
    fn give_up_open(&mut self, gap: Gap, out: &mut impl FnMut(Item)) {
        if let Some(call) = self.open.take() {
            out(Item { mark: call.mark, what: What::Gap(gap), text: &call.text });
            self.report(Some(call), out);
        }
    }

    /// A line that does not start as strace's lines do.
    fn take_other(&mut self, number: u64, text: &[u8], out: &mut impl FnMut(Item)) {
        let is_shared = !self.style.has_pid_column && self.owner == UNNAMED;
        let end = ending(text);
        let ends_a_call = !matches!(end, Ending::Open);
        if is_shared
            && ends_a_call
            && let Some(call) = self.open.take()
        {
            self.style.is_stderr = true;
            return self.extend(call, text, end, out);
        }
        // With `-z` or `-e status=`, the second half follows at once, and does not say whose it is.
        if !is_shared
            && ends_a_call
            && self.latest.1 == number
            && let Some(call) = self.waiting.remove(&self.latest.0)
        {
            return self.extend(call, text, end, out);
        }
        if is_shared && self.open.is_some() || line::is_aside(text) {
            return;
        }
        self.in_summary =
            self.in_summary && line::is_summary_row(text) || line::is_summary_heading(text);
        if self.in_summary {
            return;
        }
        let mark = self.mark(self.owner, number);
        if let Some(line) = self.line_after_output(text)
            && self.take(number, line, out)
            && is_shared
        {
            return;
        }
        if !is_shared || ends_a_call || memmem::find(text, b"[pid ").is_some() {
            out(Item { mark, what: What::Gap(Gap::Unparsed), text });
        } else if self.waiting.is_empty() {
            self.strays.add("", number, 1);
        }
    }

    /// Finds strace's line behind output that did not end in a newline.
    fn line_after_output<'a>(&self, text: &'a [u8]) -> Option<Line<'a>> {
        const LONGEST_NAME: usize = 24;
        let tagged = memmem::find(text, b"[pid ").and_then(|at| Line::parse(&text[at..]));
        let remark = |start: &[u8]| Line::parse(&text[memmem::find(text, start)?..]);
        let call = || {
            Some(ending(text)).filter(|end| !matches!(end, Ending::Open))?;
            let start = memchr::memchr_iter(b'(', text).find_map(|paren| {
                let mut starts = paren.saturating_sub(LONGEST_NAME)..paren;
                starts.find(|&start| self.table.get(&text[start..paren]).is_some())
            });
            Line::parse(&text[start?..])
        };
        tagged.or_else(call).or_else(|| remark(b"+++ ")).or_else(|| remark(b"--- SIG"))
    }

    /// Reports the calls that never returned, and returns the stray lines that no traced program
    /// can have written.
    pub fn finish(&mut self, out: &mut impl FnMut(Item)) -> Tally {
        self.give_up_open(Gap::CutShort, out);
        let mut waiting: Vec<_> = self.waiting.drain().map(|(_, call)| call).collect();
        waiting.sort_by_key(|call| call.mark.line);
        waiting.into_iter().for_each(|call| self.report(Some(call), out));
        // Where writes are traced, output comes only while a call is under way.
        match self.style.is_stderr && !self.style.shows_writes {
            true => Tally::default(),
            false => std::mem::take(&mut self.strays),
        }
    }
}
