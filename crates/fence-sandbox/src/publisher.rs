//! The supervisor's side of `Follow`: it keeps the status, and sends it without ever waiting.

use crate::confine::{Confinement, Conflict, Unsaved};
use crate::host_handles::HostHandles;
use crate::process;
use crate::protocol::{self, Channel, Reply, Request};
use crate::status::{self, Fault, FaultKind, Status};
use fence_model::End;
use fence_model::text::{printable, shortened};
use fence_policy::Assessment;
use rustc_hash::FxHashSet;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::SendFlags;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// An agent can make copies fail at will.
const MAX_UNSAVED_FAULTS: usize = 1000;
const MAX_NOTICES: usize = 20;
const MAX_PATH_CHARS: usize = 500;
/// A daemon that is stopped must not hold up a call for long.
const STORE_TIME: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Publisher {
    status: Status,
    at_start: Assessment,
    /// The file and the followers have an older status.
    is_changed: bool,
    /// The file has an older status, since the last try to write it failed.
    is_unsaved: bool,
    faults_made: u32,
    /// The paths that have had a fault and are still unsaved.
    unsaved: FxHashSet<PathBuf>,
    followers: Vec<Follower>,
}

struct Follower {
    channel: Channel,
    /// The rest of the message that is on its way.
    unsent: Vec<u8>,
    is_behind: bool,
}

impl Publisher {
    pub fn new(confinement: &Confinement) -> Self {
        let mut publisher = Self { at_start: confinement.assessment().clone(), ..Self::default() };
        publisher.note_masks(confinement);
        publisher
    }

    pub fn status(&self) -> &Status {
        &self.status
    }

    pub fn add_follower(&mut self, channel: Channel) {
        self.followers.push(Follower { channel, unsent: Vec::new(), is_behind: true });
    }

    pub fn drop_followers(&mut self) {
        self.followers.clear();
    }

    pub fn poll_fds(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.followers.iter().map(|follower| {
            let out = if follower.unsent.is_empty() { PollFlags::empty() } else { PollFlags::OUT };
            PollFd::new(&follower.channel, PollFlags::IN | out)
        })
    }

    pub fn note_masks(&mut self, confinement: &Confinement) {
        let masks = confinement.masks().iter().map(|(&id, path)| (id, path.into())).collect();
        let weakened = confinement.assessment().clone().since(&self.at_start);
        self.is_changed |= self.status.masks != masks || self.status.weakened != weakened;
        (self.status.masks, self.status.weakened) = (masks, weakened);
    }

    pub fn note_fault(&mut self, kind: FaultKind, reason: String) {
        log::warn!("{reason}");
        self.faults_made += 1;
        self.status.faults.push(Fault { number: self.faults_made, kind, reason });
        self.is_changed = true;
    }

    /// Gives the lines to tell a caller. A path that keeps failing is one fault.
    pub fn note_unsaved(&mut self, failures: &[Unsaved]) -> Vec<String> {
        let known = std::mem::take(&mut self.unsaved);
        let mut notices = Vec::new();
        for Unsaved { path, cause } in failures {
            let name = shortened(&path.to_string_lossy(), MAX_PATH_CHARS).to_string();
            let reason = format!("cannot save the session's change to {name}: {cause}");
            if notices.len() < MAX_NOTICES {
                notices.push(printable(&reason).into_owned());
            }
            if known.contains(path) {
                self.unsaved.insert(path.clone());
            } else if self.status.faults.len() < MAX_UNSAVED_FAULTS {
                self.unsaved.insert(path.clone());
                self.note_fault(FaultKind::Unsaved(name), reason);
            }
        }
        if failures.len() > notices.len() {
            notices.push(format!("nor {} more changes", failures.len() - notices.len()));
        }
        notices
    }

    /// For git's settings. Gives the lines to tell a caller.
    pub fn note_undone(&mut self, paths: Vec<PathBuf>) -> Vec<String> {
        let note = |path: PathBuf| {
            let name = shortened(&path.to_string_lossy(), MAX_PATH_CHARS).to_string();
            let reason = format!(
                "a change to {name} was undone: a session may only set what its branches track"
            );
            if self.status.faults.len() < MAX_UNSAVED_FAULTS {
                self.note_fault(FaultKind::Unsaved(name), reason.clone());
            }
            printable(&reason).into_owned()
        };
        paths.into_iter().map(note).collect()
    }

    /// Gives the lines to tell a caller.
    pub fn note_conflicts(&mut self, conflicts: Vec<Conflict>) -> Vec<String> {
        let shown = |path: &Path| shortened(&path.to_string_lossy(), MAX_PATH_CHARS).to_string();
        let mut notices = Vec::new();
        for Conflict { path, kept_as } in conflicts {
            let (name, kept_as) = (shown(&path), kept_as.as_deref().map(shown));
            let outcome = kept_as
                .map_or("it is not removed".into(), |it| format!("that version is now {it}"));
            let reason = format!("{name} was changed outside the session too, and {outcome}");
            if notices.len() < MAX_NOTICES {
                notices.push(printable(&reason).into_owned());
            }
            if self.status.faults.len() < MAX_UNSAVED_FAULTS {
                self.note_fault(FaultKind::Conflict(name), reason);
            }
        }
        notices
    }

    /// After the last copy-back, when no failure will be tried again. Gives the line to tell a caller.
    pub fn note_dropped(&mut self, failures: usize, copies: Option<String>) -> Option<String> {
        (failures > 0).then(|| {
            let copies = copies.map(|it| format!("; {it}"));
            let copies = copies.unwrap_or_default();
            let why =
                format!("{failures} of its changes to staged files never reached the host{copies}");
            self.note_fault(FaultKind::Dropped, why.clone());
            printable(&why).into_owned()
        })
    }

    /// Whether a daemon that finds the supervisor gone would learn of every fault.
    pub fn is_saved(&self) -> bool {
        !self.is_unsaved
    }

    /// Gives the daemon a moment to store a loss, so that it counts against the call that is ending.
    pub fn await_stored_losses(&mut self, host: &HostHandles) {
        let deadline = Some(Instant::now() + STORE_TIME);
        let is_loss = |fault: &Fault| fault.kind == FaultKind::Resolver;
        self.publish(host);
        while self.status.faults.iter().any(is_loss)
            && !self.followers.is_empty()
            && !process::has_passed(deadline)
            && process::poll_until(&mut self.poll_fds().collect::<Vec<_>>(), deadline).is_ok()
        {
            self.listen(|_| true);
            self.publish(host);
        }
    }

    pub fn note_end(&mut self, end: End) {
        self.status.end = Some(end);
        self.followers.iter_mut().for_each(|follower| follower.is_behind = true);
    }

    /// Reads what the followers for which `is_ready` holds have sent.
    pub fn listen(&mut self, is_ready: impl Fn(&dyn AsFd) -> bool) {
        let mut stored = 0;
        self.followers.retain_mut(|follower| {
            !is_ready(&follower.channel)
                || match follower.channel.receive() {
                    Ok((Request::Acknowledge(number), _)) => {
                        stored = number.max(stored);
                        true
                    }
                    Ok(_) => false,
                    Err(error) => error.kind() == ErrorKind::WouldBlock,
                }
        });
        self.is_changed |= self.status.faults.first().is_some_and(|it| it.number <= stored);
        self.status.faults.retain(|fault| fault.number > stored);
    }

    /// Saves a status that has changed, and sends each follower as much as it has room for.
    pub fn publish(&mut self, host: &HostHandles) {
        if self.is_changed || self.is_unsaved {
            let save = || host.replace(status::FILE_NAME, &self.status.to_file()?);
            let failure = save().err();
            if let Some(error) = failure.as_ref().filter(|_| !self.is_unsaved) {
                log::warn!("cannot save the session's status: {error}");
            }
            self.is_unsaved = failure.is_some();
        }
        if std::mem::take(&mut self.is_changed) {
            self.followers.iter_mut().for_each(|follower| follower.is_behind = true);
        }
        // A daemon that still runs takes a closed connection for a broken session.
        self.followers.retain_mut(|follower| follower.send(&self.status).is_ok());
    }
}

impl Follower {
    fn send(&mut self, status: &Status) -> io::Result<()> {
        loop {
            if self.unsent.is_empty() {
                if !std::mem::take(&mut self.is_behind) {
                    return Ok(());
                }
                self.unsent = protocol::encode(&Reply::Status(Box::new(status.clone())))?;
            }
            match rustix::net::send(&self.channel, &self.unsent, SendFlags::NOSIGNAL) {
                Ok(sent) => drop(self.unsent.drain(..sent)),
                Err(Errno::AGAIN | Errno::INTR) => return Ok(()),
                Err(error) => return Err(error.into()),
            }
        }
    }
}
