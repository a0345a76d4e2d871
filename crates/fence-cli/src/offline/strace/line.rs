//! One line of a log: the process and time in front, and what kind of line it is.

use super::syntax::{digits, member, number, word};
use memchr::{memchr, memmem};

/// The kernel's `PID_MAX_LIMIT`. A larger number in the first column is a time.
pub const MAX_PID: u64 = 1 << 22;
const SECOND: i64 = 1_000_000_000;
/// The name of a call whose thread was killed before strace could read it, and so before it ran.
pub const UNREAD: &[u8] = b"???";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pid {
    Absent,
    /// The first column, as `-f -o FILE` writes it.
    Column(u32),
    /// `[pid N]`, as `-f` writes it to stderr while it traces more than one process.
    Tag(u32),
}

/// In nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stamp {
    Absent,
    SinceEpoch(i64),
    SinceMidnight(i64),
    SinceLastLine(i64),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Body<'a> {
    /// `name(rest`
    Call {
        name: &'a [u8],
        rest: &'a [u8],
    },
    /// `<... name resumed>rest`
    Resumed {
        name: &'a [u8],
        rest: &'a [u8],
    },
    Exited,
    /// A thread called exec, and goes on under this line's pid.
    Superseded {
        by: u32,
    },
    /// SIGCHLD for a child that has ended.
    ChildEnded {
        child: u32,
    },
    /// The process runs 32-bit code.
    ForeignAbi,
    /// A signal, or another remark that bears on no rule.
    Remark,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Line<'a> {
    pub pid: Pid,
    pub stamp: Stamp,
    pub body: Body<'a>,
}

impl<'a> Line<'a> {
    pub fn parse(text: &'a [u8]) -> Option<Self> {
        let (pid, mut rest) = pid(text)?;
        let mut stamp = Stamp::Absent;
        loop {
            rest = rest.trim_ascii_start();
            let length = match rest.first()? {
                b'0'..=b'9' if stamp == Stamp::Absent => {
                    let length;
                    (stamp, length) = time(rest)?;
                    length
                }
                // `-r` beside `-t`.
                b'(' if rest.starts_with(b"(+") => memchr(b')', rest)? + 1,
                // `-n`, `-i` and `--secontext`.
                b'[' if !rest.starts_with(b"[ Process") => memchr(b']', rest)? + 1,
                _ => return Some(Self { pid, stamp, body: body(rest)? }),
            };
            rest = &rest[length..];
        }
    }
}

/// `-Y` puts the command's name after the pid.
fn past_name(text: &[u8]) -> Option<&[u8]> {
    match text {
        [b'<', name @ ..] => Some(&name[memchr(b'>', name)? + 1..]),
        _ => Some(text),
    }
}

fn pid(text: &[u8]) -> Option<(Pid, &[u8])> {
    let text = text.trim_ascii_start();
    if let Some(tag) = text.strip_prefix(b"[pid ") {
        let tag = tag.trim_ascii_start();
        let (pid, length) = digits(tag, 10);
        return Some((Pid::Tag(pid as u32), past_name(&tag[length..])?.strip_prefix(b"]")?));
    }
    match digits(text, 10) {
        (pid @ 1..=MAX_PID, length) if matches!(text.get(length), Some(b' ' | b'\t' | b'<')) => {
            Some((Pid::Column(pid as u32), past_name(&text[length..])?))
        }
        _ => Some((Pid::Absent, text)),
    }
}

fn time(text: &[u8]) -> Option<(Stamp, usize)> {
    let (mut seconds, mut at) = digits(text, 10);
    let is_clock = text.get(at) == Some(&b':');
    while text.get(at) == Some(&b':') {
        let (part, length) = digits(&text[at + 1..], 10);
        seconds = seconds.checked_mul(60)?.checked_add(part)?;
        at += 1 + length;
    }
    let mut nanos = i64::try_from(seconds).ok()?.checked_mul(SECOND)?;
    if text.get(at) == Some(&b'.') {
        let (fraction, length) = digits(&text[at + 1..], 10);
        let scale = 10i64.pow(9u32.checked_sub(length.try_into().ok()?)?);
        nanos = nanos.checked_add(fraction as i64 * scale)?;
        at += 1 + length;
    }
    let stamp = match is_clock {
        true => Stamp::SinceMidnight(nanos),
        false if seconds > MAX_PID => Stamp::SinceEpoch(nanos),
        false => Stamp::SinceLastLine(nanos),
    };
    text.get(at)?.is_ascii_whitespace().then_some((stamp, at))
}

fn call_name(text: &[u8]) -> &[u8] {
    if text.starts_with(UNREAD) { UNREAD } else { word(text) }
}

fn body(text: &[u8]) -> Option<Body<'_>> {
    let name = call_name(text);
    if let Some(rest) = text[name.len()..].strip_prefix(b"(") {
        return (!name.is_empty()).then_some(Body::Call { name, rest });
    }
    if let Some(rest) = text.strip_prefix(b"<... ") {
        let name = call_name(rest);
        return Some(Body::Resumed { name, rest: rest[name.len()..].strip_prefix(b" resumed>")? });
    }
    if let Some(news) = text.strip_prefix(b"+++ ").filter(|news| news.ends_with(b" +++")) {
        return match news.strip_prefix(b"superseded by execve in pid ") {
            Some(thread) => Some(Body::Superseded { by: number(thread)? as u32 }),
            None => (news.starts_with(b"exited with") || news.starts_with(b"killed by"))
                .then_some(Body::Exited),
        };
    }
    if let Some(signal) = text.strip_prefix(b"--- ").filter(|signal| signal.ends_with(b" ---")) {
        return Some(ended_child(signal).map_or(Body::Remark, |child| Body::ChildEnded { child }));
    }
    let mode = text.strip_prefix(b"strace: ").unwrap_or(text).strip_prefix(b"[ Process PID=")?;
    Some(if mode.ends_with(b"64 bit mode. ]") { Body::Remark } else { Body::ForeignAbi })
}

fn ended_child(signal: &[u8]) -> Option<u32> {
    const ENDINGS: &super::syntax::Names =
        &[("CLD_EXITED", 1), ("CLD_KILLED", 2), ("CLD_DUMPED", 3)];
    let info = signal.strip_prefix(b"SIGCHLD ")?;
    let code = super::syntax::constant(member(info, "si_code=")?, ENDINGS)?;
    (1..=3).contains(&code).then_some(number(member(info, "si_pid=")?)? as u32)
}

/// Splits off a notice such as `strace: Process N attached`, which strace writes even in the middle
/// of a line, and an old one without its name. Also gives the process, if that was attached.
pub fn without_notice(text: &[u8]) -> Option<(&[u8], Option<u32>)> {
    const START: &[u8] = b"Process ";
    const MAX_BYTES: usize = 80;
    // Spares nearly every call the search.
    if !matches!(text.last()?, b'd' | b's' | b't' | b')') {
        return None;
    }
    let from = text.len().saturating_sub(MAX_BYTES);
    let at = from + memmem::rfind(&text[from..], START)?;
    let (pid, length) = digits(&text[at + START.len()..], 10);
    let news = text[at + START.len() + length..].strip_prefix(b" ").filter(|_| length > 0)?;
    let news = news.strip_suffix(b" - interrupt to quit").unwrap_or(news);
    let wording: Vec<u8> = news.iter().copied().filter(|byte| !byte.is_ascii_digit()).collect();
    let attached = match &*wording {
        b"attached" | b"attached (waiting for parent)" | b"attached with  threads" => {
            Some(pid as u32)
        }
        b"detached" | b"suspended" | b"resumed" | b"resumed (parent  ready)" => None,
        _ => return None,
    };
    let names: [&[u8]; 3] = [b"/usr/local/bin/strace: ", b"/usr/bin/strace: ", b"strace: "];
    let before = names.iter().find_map(|name| text[..at].strip_suffix(*name));
    Some((before.unwrap_or(&text[..at]), attached))
}

/// When a thread's exec ends the leader within a call, strace says so without ending that call's line.
pub fn split_superseded(text: &[u8]) -> Option<(&[u8], &[u8])> {
    let news = memmem::rfind(text.strip_suffix(b" +++")?, b"+++ superseded")?;
    let Line { pid: leader, body: Body::Call { name, rest }, .. } = Line::parse(text)? else {
        return None;
    };
    // Nothing marks where the last argument ends, but both lines begin alike. On stderr, the second
    // has no pid if no other process is left.
    let with_pid = text.len() - rest.len() - name.len() - 1;
    let without = with_pid.saturating_sub(text.len() - pid(text)?.1.trim_ascii_start().len());
    [(with_pid, leader), (without, Pid::Absent)].into_iter().find_map(|(prefix, pid)| {
        let (call, news) = text.split_at(news.checked_sub(prefix)?);
        let line = Line::parse(news).filter(|line| line.pid == pid)?;
        matches!(line.body, Body::Superseded { .. }).then_some((call, news))
    })
}

/// Whether the line is a stack frame of `-k`, a dump of `-e write=`, or a message of strace's own.
pub fn is_aside(text: &[u8]) -> bool {
    let starts: [&[u8]; 6] =
        [b" > ", b" | ", b" * ", b"strace: ", b"/usr/bin/strace: ", b"System call usage summary"];
    starts.iter().any(|start| text.starts_with(start))
}

/// Whether the line is the heading of the table that `-c` and `-C` print.
pub fn is_summary_heading(text: &[u8]) -> bool {
    let headings = "% time seconds usecs/call calls errors syscall shortest longest \
                    wall-total wall-min wall-max wall-avg";
    let is_heading = |word: &[u8]| headings.split(' ').any(|known| known.as_bytes() == word);
    text.split(|&byte| byte == b' ').all(|word| word.is_empty() || is_heading(word))
}

/// Whether the line could be a rule or a row of that table: figures and at most one name.
pub fn is_summary_row(text: &[u8]) -> bool {
    let is_figure = |word: &&[u8]| word.iter().all(|byte| b"0123456789.,-".contains(byte));
    text.split(|&byte| byte == b' ').filter(|word| !is_figure(word)).count() <= 1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_prefix_gives_the_same_call() {
        let body = Body::Call { name: b"close", rest: b"3) = 0" };
        for (prefix, pid, stamp) in [
            ("", Pid::Absent, Stamp::Absent),
            ("12    ", Pid::Column(12), Stamp::Absent),
            ("[pid    12<a b>] ", Pid::Tag(12), Stamp::Absent),
            ("12<sh> 00:01:01 ", Pid::Column(12), Stamp::SinceMidnight(61 * SECOND)),
            ("1700000000 ", Pid::Absent, Stamp::SinceEpoch(1_700_000_000 * SECOND)),
            ("     0.000002 [   3] [00007fd8] ", Pid::Absent, Stamp::SinceLastLine(2000)),
            ("00:00:00.5 (+     0.001) ", Pid::Absent, Stamp::SinceMidnight(SECOND / 2)),
        ] {
            let text = format!("{prefix}close(3) = 0");
            assert_eq!(Line::parse(text.as_bytes()), Some(Line { pid, stamp, body }), "{text}");
        }
    }
}
