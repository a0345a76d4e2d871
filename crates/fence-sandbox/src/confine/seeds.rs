//! What fence puts in a scratch tree's layer before it is mounted. The host's file of that name can
//! then never show, whatever the host or the session does.

use super::etc::Replacement;
use super::layers::{take_owner_and_mode, white_out};
use super::mounts::{self, open_at};
use super::plan::{Place, Plan};
use super::redact::Redactor;
use crate::spec::Spec;
use anyhow::{Context, Result};
use fence_policy::Bound;
use rustix::fs::{FileType, Gid, Mode, OFlags, XattrFlags};
use rustix::io::Errno;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

const SUDO: &str = include_str!("sudo.sh");
/// Where that script looks for it.
const OWN_SETPRIV: &str = "/usr/bin/fence-setpriv";

enum Seed {
    /// A denied path, which must stay absent if it is.
    Absence,
    /// Nothing, or an empty folder.
    Removal,
    /// With the host's owner and mode.
    Text(String),
    Program {
        bytes: Vec<u8>,
        mode: u32,
        group: u32,
    },
}

pub struct Seeds {
    /// By path, each with the top of the place that it is in.
    all: BTreeMap<PathBuf, (PathBuf, Seed)>,
    /// The files that a layer has replaced or removed, and that so need no mask.
    pub sown: BTreeSet<PathBuf>,
}

impl Seeds {
    pub fn new(
        spec: &Spec,
        plan: &Plan,
        replacements: &[Replacement],
        redactor: &mut Redactor,
    ) -> Result<Self> {
        let (bound, mut all) = (&spec.bound, BTreeMap::new());
        let is_scratch = |path: &Path| bound.is_scratch(mounts::bytes(path));
        let mut add = |path: &Path, seed| {
            let top = plan.top_of(path).filter(|_| is_scratch(path));
            all.extend(top.map(|top| (path.to_owned(), (top.to_owned(), seed))));
        };
        let denied =
            bound.denies.iter().filter(|rule| rule.stops(bound.mode)).flat_map(|rule| &rule.read);
        denied
            .filter(|it| it.rest().is_none())
            .for_each(|it| add(it.prefix().as_ref(), Seed::Absence));
        for path in bound.redacted.iter().map(|it| Path::new(&it.path)).filter(|it| is_scratch(it))
        {
            add(path, redactor.copy_of(path)?.map_or(Seed::Removal, Seed::Text));
        }
        replacements.iter().for_each(|it| add(&it.path, Seed::Text(it.text.clone())));
        if bound.sudo {
            let bytes = std::fs::read("/usr/bin/setpriv")
                .context("`sudo` needs util-linux's /usr/bin/setpriv")?;
            add(
                OWN_SETPRIV.as_ref(),
                Seed::Program { bytes, mode: 0o4750, group: spec.account.gid },
            );
            // The second outlasts an upgrade of the real one.
            for folder in
                ["/usr/bin", "/usr/local/bin"].map(Path::new).into_iter().filter(|it| it.is_dir())
            {
                add(
                    &folder.join("sudo"),
                    Seed::Program { bytes: SUDO.into(), mode: 0o755, group: 0 },
                );
            }
            others_secrets(&spec.bound, plan).iter().for_each(|path| add(path, Seed::Removal));
        }
        Ok(Self { all, sown: BTreeSet::new() })
    }

    /// For a tree that shows nothing of the host's.
    pub fn note_empty(&mut self, top: &Path) {
        let inside =
            self.all.iter().filter(|(_, (own, seed))| own == top && matches!(seed, Seed::Removal));
        self.sown.extend(inside.map(|(path, _)| path.clone()));
    }

    pub fn sow(&mut self, top: &Path, lower: &OwnedFd, upper: &OwnedFd) -> Result<()> {
        for (path, (_, seed)) in
            self.all.iter().filter(|(path, (own, _))| own == top && *path != top)
        {
            let is_sown = sow(lower, upper, path.strip_prefix(top)?, seed);
            if is_sown.with_context(|| format!("cannot put {} in its layer", path.display()))?
                && !matches!(seed, Seed::Absence)
            {
                self.sown.insert(path.clone());
            }
        }
        Ok(())
    }
}

/// What the rules guard in the session's home, as it is in root's and everyone else's.
fn others_secrets(bound: &Bound, plan: &Plan) -> Vec<PathBuf> {
    let denied =
        bound.denies.iter().filter(|rule| rule.stops(bound.mode)).flat_map(|rule| &rule.read);
    let guarded = denied
        .filter(|it| it.rest().is_none())
        .map(|it| it.prefix())
        .chain(bound.redacted.iter().map(|it| &*it.path));
    let names: Vec<_> =
        guarded.filter_map(|path| Path::new(path).strip_prefix(&bound.home).ok()).collect();
    let homes = std::fs::read_dir("/home").into_iter().flatten().flatten().map(|it| it.path());
    let is_overlaid = |home: &PathBuf| matches!(plan.enclosing(home), Some(Place::Scratch(_)));
    let homes =
        homes.chain(["/root".into()]).filter(is_overlaid).filter_map(|it| it.canonicalize().ok());
    let is_free = |path: &PathBuf| {
        let is_needed =
            [&bound.workdir, &bound.home].iter().any(|it| Path::new(it).starts_with(path));
        let has_mask = bound.denies.iter().any(|rule| rule.names_read(mounts::bytes(path)));
        // A link to /dev/null is a usual way to keep no history.
        !is_needed && !has_mask && !path.starts_with("/dev")
    };
    let in_home = |home: PathBuf| {
        Vec::from_iter(names.iter().filter_map(|name| home.join(name).canonicalize().ok()))
    };
    homes.filter(|home| *home != *bound.home).flat_map(in_home).filter(is_free).collect()
}

/// False if the path leads through a link, or is denied and there.
fn sow(lower: &OwnedFd, upper: &OwnedFd, path: &Path, seed: &Seed) -> Result<bool> {
    let look = |path: &Path| open_at(lower, path, OFlags::PATH).and_then(rustix::fs::fstat);
    let mut steps: Vec<_> = path.ancestors().filter(|it| *it != "").collect();
    steps.reverse();
    let mut found = Vec::new();
    for step in &steps {
        match look(step) {
            Ok(stat) => found.push(stat),
            Err(Errno::NOENT) => break,
            Err(Errno::LOOP | Errno::NOTDIR | Errno::ACCESS) => return Ok(false),
            Err(error) => return Err(error.into()),
        }
    }
    let existing = found.get(steps.len() - 1);
    if existing.is_some() && matches!(seed, Seed::Absence) {
        return Ok(false);
    }
    let folder_at = |path: &Path, like| {
        match rustix::fs::mkdirat(upper, path, Mode::RWXU) {
            Ok(()) | Err(Errno::EXIST) => {}
            Err(error) => return Err(error),
        }
        let folder = open_at(upper, path, OFlags::RDONLY | OFlags::DIRECTORY)?;
        take_owner_and_mode(&folder, like).map(|()| folder)
    };
    let last = found.len().min(steps.len() - 1);
    for (step, like) in steps[..last].iter().zip(&found) {
        folder_at(step, like)?;
    }
    let new_file = |bytes: &[u8]| {
        let mut file =
            File::from(open_at(upper, path, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?);
        file.write_all(bytes).map(|()| OwnedFd::from(file))
    };
    let kind = existing.map(|it| FileType::from_raw_mode(it.st_mode));
    match (seed, existing) {
        (Seed::Program { bytes, mode, group }, _) => {
            let file = new_file(bytes)?;
            rustix::fs::fchown(&file, None, Some(Gid::from_raw(*group)))?;
            rustix::fs::fchmod(file, Mode::from_raw_mode(*mode))?;
        }
        (Seed::Text(text), Some(like)) => {
            let file = new_file(text.as_bytes())?;
            take_owner_and_mode(&file, like)?;
            if kind != Some(FileType::RegularFile) {
                rustix::fs::fchmod(file, Mode::from_raw_mode(0o644))?;
            }
        }
        (_, Some(like)) if kind == Some(FileType::Directory) => {
            rustix::fs::fsetxattr(
                folder_at(path, like)?,
                "trusted.overlay.opaque",
                b"y",
                XattrFlags::empty(),
            )?;
        }
        // Another path may have the same first name that is missing.
        _ => white_out(upper, steps[last]).or_else(|error| match error.kind() {
            std::io::ErrorKind::AlreadyExists => Ok(()),
            _ => Err(error),
        })?,
    }
    Ok(true)
}
