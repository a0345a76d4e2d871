//! Moving files into and out of a session. A call's first process does it in place of an exec, so
//! it has the session's view, user and rules, and is recorded like any other.
//!
//! Once it has opened its path, it writes an [`Opened`] on stdout as a line of JSON. A download's
//! bytes follow. An upload's come on stdin, in [`frames`].

mod archive;
mod draft;
pub mod frames;

use crate::process;
use crate::report::{Note, Reporter};
use anyhow::{Context, Result};
use draft::Draft;
use fence_model::text::printable;
use fence_policy::Bound;
use frames::Frames;
use serde::{Deserialize, Serialize};
use std::fs::{File, Metadata};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

const BUFFER_BYTES: usize = 256 << 10;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Transfer {
    /// A relative one starts at the work folder, and `~` is the session's home.
    pub path: String,
    pub kind: Kind,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Kind {
    GetFile {
        offset: u64,
        length: Option<u64>,
    },
    PutFile {
        mode: Option<u32>,
    },
    /// A folder's content, as a tar archive.
    GetFolder,
    PutFolder,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Opened {
    /// How many bytes follow, if that is known.
    pub length: Option<u64>,
    /// Of the whole file.
    pub size: u64,
    pub mode: u32,
    /// How many of a folder's entries are left out, and the first few.
    pub omitted: u64,
    pub omitted_names: Vec<String>,
}

impl Transfer {
    pub(crate) fn run(&self, bound: &Bound, reporter: &Reporter) -> ! {
        // A panic must not unwind into the supervisor's code.
        let done = catch_unwind(AssertUnwindSafe(|| self.carry_out(bound)));
        let Err(error) = done.unwrap_or_else(|_| process::exit(1)) else { process::exit(0) };
        let errno = error.chain().find_map(|it| it.downcast_ref::<io::Error>()?.raw_os_error());
        let why = printable(&format!("{error:#}")).into_owned();
        reporter.send(Note::Failure(errno.unwrap_or(libc::EINVAL), why));
        process::exit(1)
    }

    fn carry_out(&self, bound: &Bound) -> Result<()> {
        let path = match self.path.strip_prefix('~') {
            Some(rest) if rest.is_empty() || rest.starts_with('/') => bound.home.clone() + rest,
            _ => self.path.clone(),
        };
        let path = PathBuf::from(path);
        let mut out = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        let mut input = Frames::new(File::from(io::stdin().as_fd().try_clone_to_owned()?));
        match self.kind {
            Kind::GetFile { offset, length } => {
                send_file(&path, offset, length, &mut out).with_context(|| cannot("read", &path))
            }
            Kind::PutFile { mode } => {
                let mut put = || {
                    let draft = Draft::begin(bound, &path, mode, false)?;
                    announce(&Opened::default(), &mut out)?;
                    draft.fill(&mut input)?.commit()
                };
                put().with_context(|| cannot("write", &path))
            }
            Kind::GetFolder => archive::send(bound, &path, &mut out),
            Kind::PutFolder => archive::receive(bound, &path, &mut input, &mut out),
        }
    }
}

fn cannot(verb: &str, path: &Path) -> String {
    format!("cannot {verb} {}", path.display())
}

fn announce(opened: &Opened, out: &mut File) -> io::Result<()> {
    out.write_all(format!("{}\n", serde_json::json!(opened)).as_bytes())
}

/// Opening never waits, as it would for a FIFO.
fn open_regular(path: &Path, options: &mut std::fs::OpenOptions) -> io::Result<(File, Metadata)> {
    let file = options.custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    let about = file.metadata()?;
    if about.is_dir() {
        Err(io::Error::from_raw_os_error(libc::EISDIR))
    } else if !about.is_file() {
        Err(io::Error::other("it is not a regular file"))
    } else if rustix::fs::fstatfs(&file)?.f_type == rustix::fs::PROC_SUPER_MAGIC {
        // Its own folder there would show the supervisor's memory.
        Err(io::Error::other("it is in /proc, which only a command can use"))
    } else {
        Ok((file, about))
    }
}

fn send_file(path: &Path, offset: u64, most: Option<u64>, out: &mut File) -> io::Result<()> {
    let (mut file, about) = open_regular(path, File::options().read(true))?;
    let (most, mut start) = (most.unwrap_or(u64::MAX), Vec::new());
    file.seek(SeekFrom::Start(offset))?;
    // A small file is as long as it reads: those in /sys claim another size.
    let read = (&mut file).take(BUFFER_BYTES as u64).read_to_end(&mut start)? as u64;
    let size = match read {
        0 if offset > 0 => about.len(),
        _ if read < BUFFER_BYTES as u64 => offset + read,
        _ => about.len().max(offset + read),
    };
    let length = size.saturating_sub(offset).min(most);
    let mode = about.mode() & 0o777;
    announce(&Opened { length: Some(length), size, mode, ..Opened::default() }, out)?;
    out.write_all(&start[..read.min(length) as usize])?;
    let mut rest = file.take(length.saturating_sub(read));
    copy(&mut rest, out)?;
    if rest.limit() == 0 { Ok(()) } else { Err(shrank()) }
}

fn shrank() -> io::Error {
    io::Error::other("it became shorter while it was read")
}

/// Not `io::copy`, whose `splice` would let a later write to the file change what has been sent.
fn copy(from: &mut impl Read, to: &mut impl Write) -> io::Result<u64> {
    let (mut buffer, mut total) = (vec![0; BUFFER_BYTES], 0);
    loop {
        match from.read(&mut buffer)? {
            0 => return Ok(total),
            length => {
                to.write_all(&buffer[..length])?;
                total += length as u64;
            }
        }
    }
}
