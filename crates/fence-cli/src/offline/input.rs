//! Lines from a file or stdin, gzipped or not, without their colours.

use anyhow::{Context, Result, ensure};
use fence_policy::host::open_to_read;
use std::io::{self, ErrorKind, Read};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A line that is longer comes in pieces, which do not parse.
const MAX_LINE_BYTES: usize = 64 << 20;
const BUFFER_BYTES: usize = 32 << 10;
const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

/// How far reading has come, in bytes as they are stored.
#[derive(Debug, Default)]
pub struct Progress {
    pub done: AtomicU64,
    /// Without the inputs whose size is unknown.
    pub total: AtomicU64,
}

struct Counted<R>(R, Arc<Progress>);

impl<R: Read> Read for Counted<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        self.1.done.fetch_add(length as u64, Relaxed);
        Ok(length)
    }
}

pub struct Lines {
    name: String,
    source: Box<dyn Read>,
    buffer: Vec<u8>,
    /// The current line, and what is still to come: `buffer[next..end]`.
    line: Range<usize>,
    next: usize,
    end: usize,
    number: u64,
    is_drained: bool,
    /// The compressed data ends too early.
    pub is_cut: bool,
}

impl Lines {
    pub fn open(path: &Path, progress: &Arc<Progress>) -> Result<Self> {
        if path == Path::new("-") {
            return Self::new("stdin".into(), Box::new(Counted(io::stdin(), progress.clone())));
        }
        let name = path.to_string_lossy().into_owned();
        let file = open_to_read(path).with_context(|| format!("cannot read {name}"))?.file;
        Self::new(name, Box::new(Counted(file, progress.clone())))
    }

    pub fn new(name: String, mut source: Box<dyn Read>) -> Result<Self> {
        let mut magic = Vec::new();
        let read = source.by_ref().take(GZIP_MAGIC.len() as u64).read_to_end(&mut magic);
        read.with_context(|| format!("cannot read {name}"))?;
        let is_gzip = magic == GZIP_MAGIC;
        let whole = io::Cursor::new(magic).chain(source);
        let source: Box<dyn Read> = match is_gzip {
            true => Box::new(flate2::read::MultiGzDecoder::new(whole)),
            false => Box::new(whole),
        };
        let buffer = vec![0; BUFFER_BYTES];
        let (line, next, end, number) = (0..0, 0, 0, 0);
        let mut lines = Self {
            name,
            source,
            buffer,
            line,
            next,
            end,
            number,
            is_drained: false,
            is_cut: false,
        };
        if lines.peek()?.starts_with(BYTE_ORDER_MARK) {
            lines.next = BYTE_ORDER_MARK.len();
        }
        Ok(lines)
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The first bytes of what is to come.
    pub fn peek(&mut self) -> Result<&[u8]> {
        while self.end - self.next < 16 && !self.is_drained {
            self.fill()?;
        }
        Ok(&self.buffer[self.next..self.end])
    }

    /// Moves to the next line, if there is one.
    pub fn advance(&mut self) -> Result<bool> {
        let mut searched = 0;
        let length = loop {
            let rest = &self.buffer[self.next..self.end];
            match memchr::memchr(b'\n', &rest[searched..]) {
                Some(at) => break searched + at + 1,
                None if self.is_drained || rest.len() >= MAX_LINE_BYTES => break rest.len(),
                None => searched = rest.len(),
            }
            self.fill()?;
        };
        let kept = remove_colours(&mut self.buffer[self.next..self.next + length]);
        (self.line, self.next) = (self.next..self.next + kept, self.next + length);
        self.number += u64::from(length > 0);
        // As one line, such a file would show only its first call.
        let is_unsplit = self.number == 1 && !self.has_ending() && self.text().contains(&b'\r');
        ensure!(!is_unsplit, "{} ends its lines with CR alone; convert them to LF", self.name);
        Ok(length > 0)
    }

    /// The current line without its ending.
    pub fn text(&self) -> &[u8] {
        let mut text = &self.buffer[self.line.clone()];
        while let [rest @ .., b'\n' | b'\r'] = text {
            text = rest;
        }
        text
    }

    pub fn number(&self) -> u64 {
        self.number
    }

    pub fn has_ending(&self) -> bool {
        self.buffer[self.line.clone()].ends_with(b"\n")
    }

    fn fill(&mut self) -> Result<()> {
        if self.next > 0 {
            self.buffer.copy_within(self.next..self.end, 0);
            (self.line, self.next, self.end) = (0..0, 0, self.end - self.next);
        }
        if self.end == self.buffer.len() {
            self.buffer.resize(self.end * 2, 0);
        }
        match self.source.read(&mut self.buffer[self.end..]) {
            Ok(0) => self.is_drained = true,
            Ok(length) => self.end += length,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                (self.is_drained, self.is_cut) = (true, true);
            }
            Err(error) => return Err(error).with_context(|| format!("cannot read {}", self.name)),
        }
        Ok(())
    }
}

/// Moves up what follows each `ESC [ … m`, and returns the new length. Both strace and JSON spell
/// out an ESC that is part of a value.
fn remove_colours(line: &mut [u8]) -> usize {
    let Some(first) = memchr::memchr(0x1b, line) else { return line.len() };
    let (mut kept, mut at) = (first, first);
    while at < line.len() {
        let colour = line[at..].strip_prefix(b"\x1b[").and_then(|rest| {
            let length = rest.iter().position(|byte| !byte.is_ascii_digit() && *byte != b';')?;
            (rest[length] == b'm').then_some(length + 3)
        });
        if colour.is_none() {
            line[kept] = line[at];
            kept += 1;
        }
        at += colour.unwrap_or(1);
    }
    kept
}
