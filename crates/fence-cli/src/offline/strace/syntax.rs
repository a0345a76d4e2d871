//! strace's notation for values: strings, lists, flags, descriptors and results.
//!
//! Everything borrows from the line. A value may have a program's own output stuck to its end,
//! so numbers and flag names are read from the left and the rest is let be.

use memchr::{memchr, memchr2, memmem, memrchr};
use rustc_hash::FxHashMap;
use std::sync::LazyLock;

/// The comma-separated values up to the bracket that closes them.
pub struct Values<'a> {
    rest: &'a [u8],
}

impl<'a> Values<'a> {
    /// The members of a `{...}` or `[...]`.
    pub fn within(value: &'a [u8]) -> Option<Self> {
        matches!(value.first(), Some(b'{' | b'[')).then(|| Self { rest: &value[1..] })
    }
}

impl<'a> Iterator for Values<'a> {
    type Item = &'a [u8];

    fn next(&mut self) -> Option<&'a [u8]> {
        if matches!(self.rest.first(), None | Some(b')' | b']' | b'}')) {
            return None;
        }
        let (value, rest) = self.rest.split_at(value_length(self.rest));
        self.rest = rest.strip_prefix(b",").unwrap_or(rest).trim_ascii_start();
        Some(value)
    }
}

fn value_length(text: &[u8]) -> usize {
    let (mut at, mut depth) = (0, 0usize);
    while let Some(&byte) = text.get(at) {
        at += match byte {
            b',' | b')' | b']' | b'}' if depth == 0 => return at,
            b'(' | b'[' | b'{' => {
                depth += 1;
                1
            }
            b')' | b']' | b'}' => {
                depth -= 1;
                1
            }
            b'"' => string_length(&text[at..]).unwrap_or(text.len()),
            b'/' if text.get(at + 1) == Some(&b'*') => {
                memmem::find(&text[at..], b"*/").map_or(text.len(), |end| end + 2)
            }
            b'<' if text.get(at + 1) == Some(&b'<') => 2,
            b'<' => note_length(&text[at..]).unwrap_or(text.len()),
            _ => 1,
        };
    }
    text.len()
}

/// The length of the string that `text` starts with, both quotes included.
fn string_length(text: &[u8]) -> Option<usize> {
    let mut from = 1;
    loop {
        let quote = from + memchr(b'"', text.get(from..)?)?;
        let backslashes = text[..quote].iter().rev().take_while(|&&byte| byte == b'\\').count();
        if backslashes % 2 == 0 {
            return Some(quote + 1);
        }
        from = quote + 1;
    }
}

/// The length of the `<...>` that `-y` puts after a descriptor.
fn note_length(text: &[u8]) -> Option<usize> {
    if matches!(text.get(1), Some(b'/' | b'\\')) {
        // A path has its own angle brackets escaped. `-yy` may nest a device number.
        let end = 1 + memchr2(b'<', b'>', &text[1..])?;
        return match text[end] {
            b'>' => Some(end + 1),
            _ => Some(end + memchr(b'>', &text[end..])? + 2),
        };
    }
    let mut at = 1;
    loop {
        at += match text.get(at)? {
            b'>' if text[at - 1] != b'-' => return Some(at + 1),
            b'"' => string_length(&text[at..])?,
            b'\\' => 2,
            _ => 1,
        };
    }
}

/// The value of `name=` among the members of a structure. An old strace may write `name(LENGTH)=`.
pub fn member<'a>(structure: &'a [u8], name: &str) -> Option<&'a [u8]> {
    let name = name.trim_end_matches('=').as_bytes();
    Values::within(structure)?.find_map(|member| match member.strip_prefix(name)? {
        [b'=', value @ ..] => Some(value),
        [b'(', length @ ..] => length[digits(length, 10).1..].strip_prefix(b")="),
        _ => None,
    })
}

/// An argument without the `name=` that `-N` puts in front.
pub fn unnamed(argument: &[u8]) -> &[u8] {
    match argument[word(argument).len()..].strip_prefix(b"=") {
        Some(value) if !argument[0].is_ascii_digit() && !value.starts_with(b">") => value,
        _ => argument,
    }
}

/// How much of a string strace printed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Extent {
    Whole,
    Cut,
}

/// Appends the bytes that a quoted string stands for. `None` if the value is no string.
pub fn string(value: &[u8], into: &mut Vec<u8>) -> Option<Extent> {
    if value.first() != Some(&b'"') {
        return None;
    }
    let end = string_length(value)?;
    unescape(&value[1..end - 1], into);
    Some(if value[end..].starts_with(b"...") { Extent::Cut } else { Extent::Whole })
}

pub fn unescape(mut text: &[u8], into: &mut Vec<u8>) {
    while let Some(&first) = text.first() {
        if first != b'\\' {
            let plain = memchr(b'\\', text).unwrap_or(text.len());
            into.extend_from_slice(&text[..plain]);
            text = &text[plain..];
            continue;
        }
        let (byte, length) = match text.get(1) {
            Some(b'x') => {
                let (value, length) = digits(&text[2..text.len().min(4)], 16);
                (value as u8, 2 + length)
            }
            Some(b'0'..=b'7') => {
                let (value, length) = digits(&text[1..text.len().min(4)], 8);
                (value as u8, 1 + length)
            }
            Some(b'n') => (b'\n', 2),
            Some(b't') => (b'\t', 2),
            Some(b'r') => (b'\r', 2),
            Some(b'v') => (0x0b, 2),
            Some(b'f') => (0x0c, 2),
            Some(&other) => (other, 2),
            None => (b'\\', 1),
        };
        into.push(byte);
        text = &text[length..];
    }
}

/// The value of the leading digits, and how many they are.
pub fn digits(text: &[u8], radix: u32) -> (u64, usize) {
    let mut value = 0u64;
    for (at, &byte) in text.iter().enumerate() {
        match char::from(byte).to_digit(radix) {
            Some(digit) => value = value.wrapping_mul(radix.into()).wrapping_add(digit.into()),
            None => return (value, at),
        }
    }
    (value, text.len())
}

/// The number that a value starts with, in C's notation.
pub fn number(text: &[u8]) -> Option<i64> {
    let ((value, length), sign) = match text {
        [b'-', rest @ ..] => (digits(rest, 10), -1),
        [b'0', b'x', rest @ ..] => (digits(rest, 16), 1),
        [b'0', ..] => (digits(text, 8), 1),
        _ => (digits(text, 10), 1),
    };
    (length > 0).then_some((value as i64).wrapping_mul(sign))
}

/// The names that matter among a set of flags or constants, with their values.
pub type Names = [(&'static str, u64)];

/// A set of flags, whether by name, by number or both. Names outside `names` count as zero.
pub fn flags(value: &[u8], names: &Names) -> u64 {
    let by_name = |flag: &[u8]| names.iter().find(|(name, _)| flag.starts_with(name.as_bytes()));
    value.split(|&byte| byte == b'|').fold(0, |all, flag| match number(flag) {
        Some(bits) => all | bits as u64,
        None => all | by_name(flag).map_or(0, |&(_, bits)| bits),
    })
}

/// One constant, by number or by its whole name.
pub fn constant(value: &[u8], names: &Names) -> Option<u64> {
    let named = || names.iter().find(|(name, _)| name.as_bytes() == word(value));
    number(value).map(|number| number as u64).or_else(|| named().map(|&(_, number)| number))
}

/// The identifier that `text` starts with.
pub fn word(text: &[u8]) -> &[u8] {
    let is_part = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'_';
    &text[..text.iter().position(|byte| !is_part(byte)).unwrap_or(text.len())]
}

/// A file descriptor as an argument or result.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fd<'a> {
    pub number: i32,
    /// What `-y` says of it, still escaped.
    pub note: Option<&'a [u8]>,
}

impl<'a> Fd<'a> {
    pub const CWD: Fd<'static> = Fd { number: libc::AT_FDCWD, note: None };

    pub fn parse(value: &'a [u8]) -> Option<Self> {
        let number = match value.starts_with(b"AT_FDCWD") {
            true => libc::AT_FDCWD,
            false => number(value)? as i32,
        };
        // After a space it is the duration that `-T` prints.
        let start = memchr(b'<', value).filter(|&at| value[at - 1] != b' ');
        let note = start.and_then(|at| {
            let note = &value[at + 1..];
            Some(&note[..memchr2(b'<', b'>', note)?])
        });
        Some(Self { number, note })
    }
}

/// How a call ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Returned<'a> {
    /// The value, and the text that starts with it.
    Value(i64, &'a [u8]),
    Error(i32),
    /// The process died in the call, or the log ends before it returns.
    Unknown,
}

impl<'a> Returned<'a> {
    /// Reads what follows the `= `.
    fn parse(text: &'a [u8]) -> Option<Self> {
        match text {
            [b'-', b'1', b' ', error @ ..] => Some(Self::Error(errno(word(error)))),
            [b'?', b' ', b'E', ..] => Some(Self::Error(libc::EINTR)),
            [b'?', ..] => Some(Self::Unknown),
            _ => Some(Self::Value(number(text)?, text)),
        }
    }

    /// Reads `)   = 3`, if that is how `text` starts.
    fn after_arguments(text: &'a [u8]) -> Option<Self> {
        Self::parse(text.strip_prefix(b")")?.trim_ascii_start().strip_prefix(b"= ")?)
    }

    /// Finds the result from the end of a line, without reading the arguments.
    pub fn at_end(text: &'a [u8]) -> Option<Self> {
        let mut end = text.len();
        loop {
            end = memrchr(b'=', &text[..end])?;
            if text[..end].trim_ascii_end().ends_with(b")")
                && let Some(returned) = text[end..].strip_prefix(b"= ").and_then(Self::parse)
            {
                return Some(returned);
            }
        }
    }
}

pub fn errno(name: &[u8]) -> i32 {
    static BY_NAME: LazyLock<FxHashMap<&[u8], i32>> = LazyLock::new(|| {
        let named = |errno| Some((syscalls::Errno::new(errno).name()?.as_bytes(), errno));
        (1..600).filter_map(named).collect()
    });
    BY_NAME.get(name).copied().unwrap_or(libc::EIO)
}

/// The arguments and result of one call.
pub struct TracedCall<'a> {
    /// Empty where the call has fewer.
    pub args: [&'a [u8]; 6],
    /// The argument called `flags`. `clone` always names it, as its place differs by architecture.
    pub named_flags: Option<&'a [u8]>,
    pub returned: Returned<'a>,
}

impl<'a> TracedCall<'a> {
    /// Reads what follows the opening parenthesis.
    pub fn parse(text: &'a [u8]) -> Self {
        let mut values = Values { rest: text };
        let mut args: [&[u8]; 6] = [b""; 6];
        let mut named_flags = None;
        for (index, value) in values.by_ref().enumerate() {
            if let Some(arg) = args.get_mut(index) {
                *arg = unnamed(value).trim_ascii_end();
            }
            named_flags = named_flags.or(value.strip_prefix(b"flags="));
        }
        // From the left first, since a file's name in the result can look like a result.
        let returned = Returned::after_arguments(values.rest).or_else(|| Returned::at_end(text));
        Self { args, named_flags, returned: returned.unwrap_or(Returned::Unknown) }
    }

    /// Zero unless the call is known to have failed.
    pub fn errno(&self) -> i32 {
        match self.returned {
            Returned::Error(errno) => errno,
            _ => 0,
        }
    }

    pub fn succeeded(&self) -> bool {
        matches!(self.returned, Returned::Value(..))
    }

    pub fn fd(&self, index: usize) -> Option<Fd<'a>> {
        Fd::parse(self.args[index])
    }

    pub fn returned_fd(&self) -> Option<Fd<'a>> {
        match self.returned {
            Returned::Value(_, text) => Fd::parse(text),
            _ => None,
        }
    }

    /// The process that a fork made, by the number that strace knows it by.
    pub fn child(&self) -> Option<u32> {
        let Returned::Value(value @ 1.., text) = self.returned else { return None };
        let translated = memmem::find(text, b" /* ").and_then(|at| number(&text[at + 4..]));
        translated.unwrap_or(value).try_into().ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commas_and_brackets_in_strings_comments_and_notes_split_nothing() {
        let call =
            TracedCall::parse(br#"3</a, \"b)>, "x\", )\\", {a=[1, 2]}, 0x1 /* A, B */) = 0"#);
        let expected: [&[u8]; 4] =
            [br#"3</a, \"b)>"#, br#""x\", )\\""#, b"{a=[1, 2]}", b"0x1 /* A, B */"];
        assert_eq!(call.args[..4], expected);
        assert!(call.succeeded());
    }

    #[test]
    fn a_file_name_cannot_pose_as_the_result() {
        let call = TracedCall::parse(br#""x", O_RDONLY) = 3</w/a) = -1 ENOENT (x>"#);
        assert_eq!(call.returned_fd(), Some(Fd { number: 3, note: Some(b"/w/a) = -1 ENOENT (x") }));
    }

    #[test]
    fn socket_and_device_notes_end_where_strace_ends_them() {
        let call =
            TracedCall::parse(br#"6<TCP:[1:2->3:4]>, 7<UNIX:[9,@"a>b"]>, 1</t<char 1:3>>, 5) = 0"#);
        assert_eq!(call.args[3], b"5");
        assert_eq!(call.fd(2).unwrap().note, Some(&b"/t"[..]));
    }

    #[test]
    fn flags_read_alike_by_name_by_number_and_with_output_stuck_to_them() {
        let names = [("O_WRONLY", 1), ("O_CREAT", 0x40)];
        for text in ["O_WRONLY|O_CREAT", "0x41", "0x41 /* O_WRONLY|O_CREAT */", "1|O_CREAThello"] {
            assert_eq!(flags(text.as_bytes(), &names), 0x41, "{text}");
        }
    }
}
