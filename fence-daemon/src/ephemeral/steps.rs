//! Comparing the layers with the host: one step for each path that differs.

use super::baseline::{self, Baseline};
use super::change_set::{ChangeSet, Layer};
use super::overlay::{self, Underneath};
use super::tree::Entry;
use super::{EntryKind, Failure, failure, git};
use anyhow::{Result, ensure};
use fence_sandbox::confine::files::Stamp;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

const MAX_STEPS: usize = 2_000_000;

#[derive(Default, Serialize, Deserialize)]
pub struct Steps {
    /// In an order in which they can be taken.
    pub steps: Vec<Step>,
    pub unreadable: Vec<Failure>,
}

#[derive(Serialize, Deserialize)]
pub struct Step {
    pub layer: usize,
    /// From the top of the layer.
    name: OsString,
    /// What the path is to become. `None` deletes it.
    pub source: Option<Source>,
    /// It deletes the path, or needs a folder there to be emptied first.
    pub removes: bool,
    /// What the host had there when the step was found.
    before: Option<Stamp>,
    /// By then the host had already changed it.
    conflict: bool,
}

#[derive(Serialize, Deserialize)]
pub enum Source {
    Layer,
    /// It is in a folder that the session renamed, and the host still has it at this path.
    Host(OsString),
    /// The same, once it has been copied under this number.
    Moved(usize),
}

/// A step, held against the host as it is now.
pub struct Pending<'a> {
    pub path: PathBuf,
    pub old: Option<Entry<'a>>,
    pub new: Option<Entry<'a>>,
    pub conflict: bool,
}

impl Step {
    pub fn path(&self, change_set: &ChangeSet) -> PathBuf {
        change_set.layers[self.layer].path.join(&self.name)
    }

    /// `None` if the step has been taken.
    pub fn pending<'a>(&self, change_set: &'a ChangeSet) -> io::Result<Option<Pending<'a>>> {
        let source = |source: &Source| {
            let entry = match source {
                Source::Layer => change_set.layers[self.layer].upper.entry(self.name.as_ref()),
                Source::Host(path) => change_set.host.entry(path.as_ref()),
                Source::Moved(number) => change_set.moved.entry(number.to_string().as_ref()),
            };
            entry?.ok_or_else(|| io::Error::other("the session's copy is missing"))
        };
        let path = self.path(change_set);
        let (old, new) =
            (change_set.host.entry(&path)?, self.source.as_ref().map(source).transpose()?);
        let is_as_before = match (&old, &new, &self.before) {
            (None, None, _) => return Ok(None),
            (Some(old), Some(new), _) if old.is_like(new)? => return Ok(None),
            (Some(old), _, Some(before)) => before.has_same_content(&Stamp::of(&old.stat)),
            // A file and a folder trade places in two calls, and the first may have been made.
            (None, Some(new), Some(before)) => before.is_folder() != new.is_folder(),
            (old, _, _) => old.is_none(),
        };
        Ok(Some(Pending { path, old, new, conflict: self.conflict || !is_as_before }))
    }
}

/// The caller has the user's rights.
pub fn find(change_set: &ChangeSet, baseline: &mut Baseline) -> Result<Steps> {
    find_in(change_set, baseline, false)
}

/// The same for its scratch trees. These steps are only ever shown.
pub fn find_scratch(change_set: &ChangeSet, baseline: &mut Baseline) -> Result<Steps> {
    find_in(change_set, baseline, true)
}

fn find_in(change_set: &ChangeSet, baseline: &mut Baseline, scratch: bool) -> Result<Steps> {
    let (mut found, layers) = (Steps::default(), change_set.layers.iter().enumerate());
    for (number, layer) in layers.filter(|(number, _)| change_set.is_scratch(*number) == scratch) {
        let mut walk = Walk { change_set, number, layer, baseline, found: &mut found };
        let top = Path::new("");
        if let Err(error) = walk.folder(top, layer.upper.entry(top)?, Some(&layer.path)) {
            found.unreadable.push(failure(&layer.path, error));
        }
    }
    ensure!(found.steps.len() <= MAX_STEPS, "the session changed over {MAX_STEPS} paths");
    Ok(found)
}

struct Walk<'a> {
    change_set: &'a ChangeSet,
    number: usize,
    layer: &'a Layer,
    baseline: &'a mut Baseline,
    found: &'a mut Steps,
}

impl Walk<'_> {
    /// The session saw this folder as `upper` laid over the host's folder at `lower`.
    fn folder(
        &mut self,
        name: &Path,
        upper: Option<Entry>,
        lower: Option<&Path>,
    ) -> io::Result<()> {
        let path = self.layer.path.join(name);
        let mut names = upper.map_or(Ok(BTreeSet::new()), |upper| upper.names())?;
        if lower != Some(&path) {
            for folder in lower.into_iter().chain([&*path]) {
                names.extend(
                    self.change_set
                        .host
                        .entry(folder)?
                        .map(|f| f.names())
                        .transpose()?
                        .unwrap_or_default(),
                );
            }
        }
        for child in names {
            let (name, lower) = (name.join(&child), lower.map(|lower| lower.join(&child)));
            if self.found.steps.len() <= MAX_STEPS
                && let Err(error) = self.entry(&name, lower.as_deref(), path.as_path())
            {
                self.found.unreadable.push(failure(&path.join(child), error));
            }
        }
        Ok(())
    }

    fn entry(&mut self, name: &Path, lower: Option<&Path>, parent: &Path) -> io::Result<()> {
        let (host, upper) = (&self.change_set.host, self.layer.upper.entry(name)?);
        let path = self.layer.path.join(name);
        if self.change_set.is_seeded(&path) {
            return Ok(());
        }
        let old = host.entry(&path)?;
        old.iter().for_each(|old| self.baseline.note(self.change_set, &path, old));
        let (new, source) = match (self.layer.upper.entry(name)?, lower) {
            (Some(entry), _) => {
                ((!overlay::is_whiteout(&entry.stat)).then_some(entry), Source::Layer)
            }
            (None, Some(lower)) => (host.entry(lower)?, Source::Host(lower.into())),
            (None, None) => (None, Source::Layer),
        };
        let new = new.filter(|entry| entry.kind().is_some());
        let is_folder = new.as_ref().is_some_and(Entry::is_folder);
        if !is_folder && old.as_ref().is_some_and(Entry::is_folder) {
            self.folder(name, None, None)?;
        }
        let differs = match (&old, &new) {
            (Some(old), Some(new)) => !old.is_like(new)?,
            (old, new) => old.is_some() || new.is_some(),
        };
        if differs && let Some(conflict) = self.conflict(&path, [&old, &new, &upper], parent)? {
            self.found.steps.push(Step {
                layer: self.number,
                name: name.into(),
                removes: new.is_none()
                    || old.as_ref().is_some_and(|old| old.is_folder() && !is_folder),
                source: new.map(|_| source),
                before: old.map(|old| Stamp::of(&old.stat)),
                conflict,
            });
        }
        if !is_folder {
            return Ok(());
        }
        let lower =
            match upper.as_ref().map(|upper| overlay::underneath(&upper.open()?)).transpose()? {
                None | Some(Underneath::SameName) => lower.map(Path::to_owned),
                Some(Underneath::Nothing) => None,
                Some(Underneath::Renamed(from)) => match from.strip_prefix("/") {
                    Ok(from_top) => Some(self.layer.path.join(from_top)),
                    Err(_) => lower.map(|lower| lower.with_file_name(from)),
                },
            };
        self.folder(name, upper, lower.as_deref())
    }

    /// Whether the host has changed the path too. `None` if only the host has, in effect.
    fn conflict(
        &self,
        path: &Path,
        [old, new, upper]: [&Option<Entry>; 3],
        parent: &Path,
    ) -> io::Result<Option<bool>> {
        let base = self.baseline.of(path);
        let may_conflict = match (old, upper) {
            (Some(old), _) => self.was_changed(old),
            (None, Some(upper)) => self.was_deleted(upper, parent)?,
            (None, None) => false,
        };
        if !may_conflict {
            return Ok(Some(false));
        }
        // A session that wrote after the host did may have meant to undo that.
        let is_older = |(new, old): (&Entry, &Entry)| {
            Stamp::of(&old.stat).changed_after((new.stat.st_ctime, new.stat.st_ctime_nsec as i64))
        };
        let may_be_moot =
            git::is_index(path) || new.as_ref().zip(old.as_ref()).is_some_and(is_older);
        let digest =
            |it: &Option<Entry>| it.as_ref().map_or(Ok(None), |it| baseline::digest(it, path));
        let (old, new) = (digest(old)?, digest(new)?);
        let is_moot = may_be_moot && new.is_some() && (new == old || new.as_ref() == base);
        Ok((!is_moot).then_some(old.is_none() || old.as_ref() != base))
    }

    /// A folder's status changes with its entries, and those have steps of their own.
    fn was_changed(&self, old: &Entry) -> bool {
        !old.is_folder() && Stamp::of(&old.stat).changed_after(self.change_set.started())
    }

    /// Whether the session edited a file that the host has since removed.
    fn was_deleted(&self, upper: &Entry, parent: &Path) -> io::Result<bool> {
        let folder = self.change_set.host.entry(parent)?.filter(Entry::is_folder);
        let is_untouched =
            |folder: &Entry| !Stamp::of(&folder.stat).changed_after(self.change_set.started());
        if upper.kind() != Some(EntryKind::File) || folder.as_ref().is_some_and(is_untouched) {
            return Ok(false);
        }
        match self.change_set.host.entry(&self.layer.path)? {
            Some(top) => overlay::has_lost_origin(&upper.open()?, &top.open()?),
            None => Ok(false),
        }
    }
}
