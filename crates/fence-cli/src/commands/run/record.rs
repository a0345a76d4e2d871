//! The file of `--events`.

use crate::client::Client;
use anyhow::{Context, Result};
use fence_model::{CallTally, Conclusion, Counts, End, Event, Kind, Time};
use fence_policy::host::open_to_write;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// Whose events are written. Each has the session's id.
pub enum Scope<'a> {
    Session(&'a str),
    Call(&'a str, &'a CallTally),
}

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

    pub fn write(mut self, client: &Client, scope: Option<Scope>) -> Result<()> {
        let mut write = || {
            self.reclaim()?;
            let mut out = BufWriter::with_capacity(64 << 10, &self.file);
            let mut put = |event: &Event| {
                serde_json::to_writer(&mut out, event)?;
                Ok(out.write_all(b"\n")?)
            };
            match scope.as_ref().context("the record could not be read")? {
                Scope::Call(id, tally) => each_of_call(client, id, tally, put)?,
                Scope::Session(id) => client.each_event(&format!("session={id}"), |it| put(&it))?,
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
fn each_of_call(
    client: &Client,
    id: &str,
    tally: &CallTally,
    mut put: impl FnMut(&Event) -> Result<()>,
) -> Result<()> {
    let (session, call) = (format!("session={id}"), tally.call());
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
    let closing = |kind, op: &'static str| Event {
        seq: last.seq,
        session: id.into(),
        labels: last.labels.clone(),
        time: Time::now(),
        kind,
        op: op.into(),
        call: Some(call),
        ..Event::default()
    };
    let counted = tally.counts();
    let unwritten = counted.violations.saturating_sub(counts.violations)
        + counted.lost.saturating_sub(counts.lost)
        + counted.unresolved.saturating_sub(counts.unresolved);
    if unwritten > 0 {
        let mut loss = Event { count: unwritten, ..closing(Kind::Lost, "call") };
        let why = "the session counted violations or gaps during the call that are not listed here";
        loss.details_mut().reason = Some(why.into());
        counts.add(&loss);
        put(&loss)?;
    }
    let target = if is_broken { End::Broken } else { End::Exited }.to_string();
    let mut end = Event { target, ..closing(Kind::Session, "call-end") };
    counts.add(&end);
    let has_gaps = is_broken || counts.lost > 0 || counts.unresolved > 0;
    let details = end.details_mut();
    details.counts = Some(counts);
    details.conclusion = Some(tally.conclusion().max(Conclusion::of(counts.violations, has_gaps)));
    put(&end)
}

/// Only for a file that we have just made. If this fails, the file stays ours.
fn give_to_sudo_caller(file: &File) {
    let [uid, gid] = crate::users::sudo_caller();
    let _ = std::os::unix::fs::fchown(file, uid, gid);
}
