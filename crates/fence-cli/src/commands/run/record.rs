//! The file of `--events`.

use crate::client::Client;
use anyhow::{Context, Result};
use fence_model::{Conclusion, Counts, End, Event, Kind, Time};
use fence_policy::host::open_to_write;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// Opened before the command starts, so that a bad path costs no run.
pub struct EventsFile {
    path: PathBuf,
    file: File,
    /// Its real path, if it is a file of its own rather than a pipe or one of our streams.
    place: Option<PathBuf>,
}

impl EventsFile {
    pub fn create(path: &Path) -> Result<Self> {
        let opened = open_to_write(path, false)
            .with_context(|| format!("cannot write the events to {}", path.display()))?;
        if opened.is_new {
            give_to_sudo_caller(&opened.file);
        }
        let place = opened.path.filter(|_| !opened.is_stream);
        Ok(Self { path: path.to_owned(), file: opened.file, place })
    }

    pub fn write(mut self, client: &Client, filter: &str) -> Result<()> {
        let mut write = || {
            self.reclaim()?;
            let mut out = BufWriter::with_capacity(64 << 10, &self.file);
            let mut put = |event: &Event| {
                serde_json::to_writer(&mut out, event)?;
                Ok(out.write_all(b"\n")?)
            };
            match filter.split_once("&call=") {
                Some((session, call)) => each_of_call(client, session, call.parse()?, put)?,
                None => client.each_event(filter, |event| put(&event))?,
            }
            anyhow::Ok(out.flush()?)
        };
        write().with_context(|| format!("cannot write the events to {}", self.path.display()))
    }

    /// The file may lie in the work folder, where the command could fill, remove or replace it.
    fn reclaim(&mut self) -> Result<()> {
        let Some(place) = &self.place else { return Ok(()) };
        let identity = |about: fs::Metadata| (about.dev(), about.ino());
        if fs::symlink_metadata(place).map(identity).ok() == Some(identity(self.file.metadata()?)) {
            return Ok(self.file.set_len(0)?);
        }
        // We may be root, so follow no link that the command has left on the way.
        use rustix::fs::{AtFlags, CWD, Mode, OFlags, ResolveFlags};
        let (folder, name) = place.parent().zip(place.file_name()).context("it has no folder")?;
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let folder =
            rustix::fs::openat2(CWD, folder, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)
                .context("its folder was moved")?;
        let _ = rustix::fs::unlinkat(&folder, name, AtFlags::empty());
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        self.file = rustix::fs::openat(&folder, name, flags, Mode::from_raw_mode(0o666))?.into();
        give_to_sudo_caller(&self.file);
        Ok(())
    }
}

/// One call's events, between a first and a last that make them a recording of their own.
/// `session` is the filter for the call's session.
fn each_of_call(
    client: &Client,
    session: &str,
    call: u32,
    mut put: impl FnMut(&Event) -> Result<()>,
) -> Result<()> {
    let (mut counts, mut last, mut is_broken) = (Counts::default(), Event::default(), false);
    let mut add = |event: Event| {
        counts.add(&event);
        put(&event)?;
        last = event;
        anyhow::Ok(())
    };
    client.each_event(&format!("{session}&kind=session"), |event| {
        is_broken |= event.op == "end" && event.target == End::Broken.as_str();
        match &*event.op {
            "start" => add(Event { op: "call-start".into(), call: Some(call), ..event }),
            _ => Ok(()),
        }
    })?;
    let mut began = None;
    client.each_event(&format!("{session}&call={call}"), |event| {
        // If its first event is missing, any earlier loss may be that.
        began.get_or_insert(if event.kind == Kind::Command { event.seq } else { 0 });
        if event.kind == Kind::Lost { Ok(()) } else { add(event) }
    })?;
    // A loss does not say which call it was from.
    let after = began.unwrap_or(0);
    client.each_event(&format!("{session}&kind=lost&after={after}"), &mut add)?;
    let Event { seq, session, labels, .. } = last;
    let mut end = Event {
        seq,
        session,
        labels,
        time: Time::now(),
        kind: Kind::Session,
        op: "call-end".into(),
        target: if is_broken { End::Broken } else { End::Exited }.to_string(),
        call: Some(call),
        ..Event::default()
    };
    counts.add(&end);
    let has_gaps = is_broken || counts.lost > 0 || counts.unresolved > 0;
    let details = end.details_mut();
    details.counts = Some(counts);
    details.conclusion = Some(Conclusion::of(counts.violations, has_gaps));
    put(&end)
}

/// Only for a file that we have just made. If this fails, the file stays ours.
fn give_to_sudo_caller(file: &File) {
    let id = |name| std::env::var(name).ok()?.parse().ok();
    let _ = std::os::unix::fs::fchown(file, id("SUDO_UID"), id("SUDO_GID"));
}
