//! What a call's monitor and first process tell the supervisor, which an exit status cannot say.
//!
//! The pipe closes at the exec, so no program of the session can add to it.

use crate::protocol::Outcome;
use fence_model::text::shortened;
use rustix::pipe::PipeFlags;
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

const MAX_CHARS: usize = 800;

#[derive(Serialize, Deserialize)]
pub enum Note {
    TimedOut,
    /// Its caller hung up, or it was cancelled.
    Killed,
    StartError(String),
    Failure(i32, String),
    Notice(String),
    /// From a monitor that stays for another call.
    Status(i32),
}

pub struct Reporter(pub OwnedFd);

pub struct Report {
    /// `None` once it has been read.
    pipe: Option<File>,
    notes: Vec<Note>,
}

pub fn pipe() -> io::Result<(Report, Reporter)> {
    let (reader, writer) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
    Ok((Report { pipe: Some(reader.into()), notes: Vec::new() }, Reporter(writer)))
}

impl Reporter {
    pub fn send(&self, mut note: Note) {
        if let Note::StartError(text) | Note::Failure(_, text) | Note::Notice(text) = &mut note {
            *text = shortened(text, MAX_CHARS);
        }
        let _ = rustix::io::write(&self.0, &serde_json::to_vec(&note).unwrap_or_default());
    }
}

impl AsFd for Reporter {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Report {
    /// It hangs up when all is said.
    pub fn pipe(&self) -> Option<BorrowedFd<'_>> {
        self.pipe.as_ref().map(AsFd::as_fd)
    }

    /// Gives the call's status, if that was among the notes.
    pub fn read(&mut self) -> Option<i32> {
        let mut text = Vec::new();
        self.pipe.take().into_iter().for_each(|mut pipe| drop(pipe.read_to_end(&mut text)));
        let notes = serde_json::Deserializer::from_slice(&text).into_iter();
        self.notes.extend(notes.map_while(Result::ok));
        self.status()
    }

    fn status(&self) -> Option<i32> {
        self.notes
            .iter()
            .find_map(|note| if let Note::Status(it) = note { Some(*it) } else { None })
    }

    /// Once it has been read.
    pub fn add_to(self, outcome: &mut Outcome) {
        for note in self.notes {
            match note {
                Note::TimedOut => outcome.timed_out = true,
                Note::Killed => outcome.cancelled = true,
                Note::StartError(why) => drop(outcome.start_error.get_or_insert(why)),
                Note::Failure(errno, why) => outcome.failure = Some((errno, why)),
                Note::Notice(notice) => outcome.notices.push(notice),
                Note::Status(_) => {}
            }
        }
    }
}
