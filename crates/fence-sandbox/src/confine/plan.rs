//! Deciding what is mounted where. This looks at the host with the rights of the session's user.

use super::caches::Caches;
use super::etc::Replacement;
use super::mounts::{self, Mount, bytes};
use super::{scan, system};
use crate::spec::Spec;
use anyhow::{Context, Result, ensure};
use fence_model::Mode;
use fence_policy::{Bound, PathPattern};
use rustix::fs::{Access, AtFlags, FileType};
use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

/// A mount of another kind within a scratch tree is read-only.
const OVERLAID: &str = "ext2 ext3 ext4 xfs btrfs bcachefs f2fs zfs tmpfs virtiofs 9p overlay";
/// Their server may be away, so only the home's is touched.
const OVERLAID_FOR_HOME: [&str; 2] = ["nfs", "nfs4"];

pub enum Place {
    /// The session's own temp folder.
    Temp,
    Dev,
    Terminals,
    Run,
    ReadOnly(OwnedFd),
    Writable(OwnedFd),
    /// Writable, and thrown away. See [`super::scratch`].
    Scratch(OwnedFd),
    /// A folder in which only some names may be written. See [`super::staged`].
    Staged(OwnedFd),
}

pub struct Plan {
    /// Whether what no place covers stays writable.
    pub root_is_writable: bool,
    /// A folder sorts before all that is below it, which is the order to mount in.
    pub places: BTreeMap<PathBuf, Place>,
    /// Folders of the host that a temp folder or scratch tree hides, but in which some names are kept.
    pub staged_in_temp: Vec<(PathBuf, OwnedFd)>,
    /// The places that are only there since the host had a mount or a socket, with its mount's number.
    carried: BTreeMap<PathBuf, u64>,
}

/// What a path is needed for. Of two needs, the greater holds.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Need {
    SomeNames,
    Sight,
    SightAndSomeNames,
    Scratch,
    Writing,
}

impl Plan {
    /// `shown` are further paths that the session's own folders must not hide.
    pub fn new(
        spec: &Spec,
        shown: &[PathBuf],
        replaced: &[Replacement],
        host_mounts: &[Mount],
        caches: &mut Caches,
    ) -> Result<Self> {
        let bound = &spec.bound;
        let writes_everything = bound.kept().any(|entry| entry.matches(b"/"));
        ensure!(
            !(spec.ephemeral && writes_everything),
            "an ephemeral session cannot be allowed to write all of `/`; name the folders instead"
        );
        let only_records = bound.mode == Mode::Audit && !spec.ephemeral;
        let mut plan = Self {
            root_is_writable: (only_records || writes_everything) && !bound.is_scratch(b"/"),
            places: own_folders(bound)?,
            staged_in_temp: Vec::new(),
            carried: BTreeMap::new(),
        };
        let mut needs = needs(spec, shown);
        // A mask on the host's own file would go when the host replaces that.
        needs.retain(|path, _| {
            !replaced.iter().any(|it| it.path == *path) || !plan.is_in_own_folder(path)
        });
        while let Some((path, mut need)) = needs.pop_first() {
            let is_scratch = need == Need::Scratch || bound.is_scratch(bytes(&path));
            if only_records && need != Need::SomeNames && !is_device(&path) && !is_scratch {
                need = Need::Writing;
            }
            let is_kernels =
                path.starts_with("/proc") || path.starts_with("/sys") || is_device(&path);
            ensure!(
                need != Need::Scratch || !is_kernels,
                "{} cannot be a scratch tree, since its files are the kernel's",
                path.display()
            );
            if plan.lacks(&path, need) {
                plan.add(spec, path, need, caches)?;
            }
        }
        let sockets = shown.iter().filter(|path| !path.is_dir()).map(|path| (path, None));
        let below = host_mounts.iter().map(|mount| (&mount.path, Some(mount)));
        plan.carry_over(spec, sockets.chain(below).collect())?;
        Ok(plan)
    }

    /// An overlay shows neither the mounts in its tree nor the listeners behind its sockets.
    fn carry_over(&mut self, spec: &Spec, paths: BTreeMap<&PathBuf, Option<&Mount>>) -> Result<()> {
        for (path, mount) in paths {
            let mut above = path.ancestors().filter_map(|folder| self.places.get(folder));
            let is_scratch = match above.find(|place| !matches!(place, Place::ReadOnly(_))) {
                _ if self.places.contains_key(path) || path.starts_with("/proc") => continue,
                Some(Place::Scratch(_)) => true,
                Some(Place::Writable(_)) if spec.ephemeral => false,
                _ => continue,
            };
            let holds_files = mount.is_some_and(|mount| match is_scratch {
                true => {
                    let has_home = OVERLAID_FOR_HOME.contains(&&*mount.file_system)
                        && Path::new(&spec.bound.home).starts_with(path);
                    (has_home || OVERLAID.split(' ').any(|it| it == mount.file_system))
                        && !path.starts_with("/sys")
                }
                false => !system::is_kernels(mount),
            });
            let is_carried = matches!(self.enclosing(path), Some(Place::ReadOnly(_)));
            if (holds_files || !is_carried)
                && let Some(handle) = mounts::find(path)?
            {
                let id = mounts::id(&handle)
                    .with_context(|| format!("cannot look up {}", path.display()))?;
                self.carried.insert(path.clone(), id);
                let place = match holds_files && can_overlay(&handle)? {
                    true if is_scratch => Place::Scratch(handle),
                    true => Place::Writable(handle),
                    false => Place::ReadOnly(handle),
                };
                self.places.insert(path.clone(), place);
            }
        }
        Ok(())
    }

    pub fn is_carried(&self, path: &Path) -> bool {
        self.carried.contains_key(path)
    }

    /// Whether the host has removed what was carried over, as when a container ends. It must be
    /// asked before anything is mounted.
    pub fn is_gone(&self, path: &Path) -> bool {
        self.carried.get(path).is_some_and(|&planned| match mounts::find(path) {
            Ok(Some(now)) => mounts::id(now).is_ok_and(|id| id != planned),
            found => found.is_ok(),
        })
    }

    pub fn is_in_own_folder(&self, path: &Path) -> bool {
        matches!(self.enclosing(path), Some(Place::Temp | Place::Run))
    }

    /// The top of the place that `path` is in.
    pub fn top_of<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        path.ancestors().find(|folder| self.places.contains_key(*folder))
    }

    pub fn enclosing(&self, path: &Path) -> Option<&Place> {
        path.ancestors().find_map(|folder| self.places.get(folder))
    }

    fn lacks(&self, path: &Path, need: Need) -> bool {
        if path.starts_with("/proc") || path.starts_with("/sys") || system::is_own_device(path) {
            return false;
        }
        let is_own = self.places.contains_key(path);
        match self.enclosing(path) {
            Some(Place::Temp) if is_own => {
                matches!(need, Need::SomeNames | Need::SightAndSomeNames)
            }
            Some(Place::Run) if is_own => need == Need::Writing,
            Some(Place::Writable(_)) => need == Need::Scratch,
            Some(Place::Scratch(_)) => !matches!(need, Need::Sight | Need::Scratch),
            Some(Place::ReadOnly(_) | Place::Staged(_)) => need != Need::Sight,
            Some(_) => !is_own,
            None if need == Need::Scratch => true,
            None => !self.root_is_writable && need != Need::Sight && path != Path::new("/"),
        }
    }

    fn add(&mut self, spec: &Spec, path: PathBuf, need: Need, caches: &mut Caches) -> Result<()> {
        let bound = &spec.bound;
        let may_write = need != Need::Sight && !scan::is_write_denied(bound, &path);
        let names_folder =
            |entry: &PathPattern| entry.is_folder() && Path::new(entry.prefix()) == path;
        if may_write
            && path.parent().is_some()
            && (need != Need::Writing || bound.write.iter().any(names_folder))
        {
            caches.provide(&path);
        }
        let Some(handle) = mounts::find(&path)? else {
            let is_spare = bound.spare_scratch.iter().any(|it| it.matches(bytes(&path)));
            ensure!(
                need != Need::Scratch || is_spare || !may_write,
                "cannot make the scratch tree {}: it does not exist, and {} cannot make it",
                path.display(),
                spec.account.name
            );
            return Ok(());
        };
        let kind = mounts::kind(&handle)?;
        let parent = path.parent().and_then(|parent| self.places.get(parent));
        let place = match need {
            _ if matches!(kind, FileType::Symlink | FileType::BlockDevice) => return Ok(()),
            // The stage has a copy, which can be replaced by a rename as a mount cannot.
            Need::Writing
                if kind == FileType::RegularFile && matches!(parent, Some(Place::Staged(_))) =>
            {
                return Ok(());
            }
            Need::Scratch if may_write && kind == FileType::Directory => Place::Scratch(handle),
            Need::Writing
                if may_write && (!spec.ephemeral || is_device(&path) || can_overlay(&handle)?) =>
            {
                Place::Writable(handle)
            }
            Need::SomeNames | Need::SightAndSomeNames if may_write && can_fill(&handle) => {
                let is_hidden = need == Need::SomeNames || self.places.contains_key(&path);
                let enclosing = self.enclosing(&path);
                if matches!(enclosing, Some(Place::Scratch(_)))
                    || (is_hidden && matches!(enclosing, Some(Place::Temp)))
                {
                    self.staged_in_temp.push((path, handle));
                    return Ok(());
                }
                Place::Staged(handle)
            }
            _ if need != Need::SomeNames && self.lacks(&path, Need::Sight) => {
                Place::ReadOnly(handle)
            }
            _ => return Ok(()),
        };
        // It spares the others a look at the disk.
        let is_near = |entry: &PathPattern| entry.prefix().as_bytes().starts_with(bytes(&path));
        let is_staged_too = matches!(place, Place::Scratch(_))
            && bound.kept().any(|it| is_near(it) && stage_for(spec, it) == Some(&path));
        if is_staged_too {
            self.staged_in_temp.extend(mounts::find(&path)?.map(|handle| (path.clone(), handle)));
        }
        self.places.insert(path, place);
        Ok(())
    }
}

fn own_folders(bound: &Bound) -> Result<BTreeMap<PathBuf, Place>> {
    let mut places =
        BTreeMap::from([("/dev".into(), Place::Dev), ("/dev/pts".into(), Place::Terminals)]);
    let temp = bound.private.iter().map(|folder| (folder.as_str(), Place::Temp));
    let has_own_run = (bound.mode != Mode::Audit && !bound.any_unix) || bound.is_scratch(b"/run");
    let run = has_own_run.then_some(("/run", Place::Run));
    for (folder, place) in temp.chain(run) {
        let kind = mounts::find(folder)?.map(mounts::kind).transpose()?;
        if kind == Some(FileType::Directory) || folder.starts_with("/dev/") {
            places.insert(folder.into(), place);
        }
    }
    Ok(places)
}

fn needs(spec: &Spec, shown: &[PathBuf]) -> BTreeMap<PathBuf, Need> {
    let bound = &spec.bound;
    let allowed = || bound.read.iter().chain(&bound.write);
    let mut seen: BTreeSet<PathBuf> = shown.iter().cloned().collect();
    seen.extend([&bound.workdir, &bound.home].map(PathBuf::from));
    seen.extend(allowed().map(|entry| entry.prefix().into()));
    seen.extend(scan::existing(allowed().filter(|entry| entry.prefix() == "/dev"), bound));
    let mut needs: BTreeMap<_, _> = seen.into_iter().map(|path| (path, Need::Sight)).collect();

    let mut stage = |folder: &Path| {
        let need = needs.entry(folder.to_owned()).or_insert(Need::SomeNames);
        if *need == Need::Sight {
            *need = Need::SightAndSomeNames;
        }
    };
    let mut whole = Vec::new();
    for entry in &bound.write {
        let (staged, is_scratch) = (stage_for(spec, entry), bound.scratch.contains(entry));
        // The folders that a staged glob names need overlays.
        let has_overlays = entry.rest().is_some() && (spec.ephemeral || is_scratch);
        whole.extend((staged.is_none() || has_overlays).then_some(entry));
        staged.into_iter().for_each(&mut stage);
    }
    let need = |path: PathBuf| match bound.is_scratch(bytes(&path)) {
        true => (path, Need::Scratch),
        false => (path, Need::Writing),
    };
    needs.extend(scan::existing(whole, bound).into_iter().map(need));
    let excepted = exceptions_in_denied_trees(bound, &needs);
    needs.extend(excepted.into_iter().map(need));
    needs
}

/// The folder that must be staged for an entry which no mount can give.
pub fn stage_for<'a>(spec: &Spec, entry: &'a PathPattern) -> Option<&'a Path> {
    let (prefix, is_scratch) = (Path::new(entry.prefix()), spec.bound.scratch.contains(entry));
    match (entry.rest(), prefix.symlink_metadata()) {
        _ if is_device(prefix) => None,
        (Some(_), _) => (entry.is_one_level() && prefix.parent().is_some()).then_some(prefix),
        (None, Err(_)) if !entry.is_folder() && !is_scratch => prefix.parent(),
        // An overlay cannot be put on one file.
        (None, Ok(file)) if (spec.ephemeral || is_scratch) && file.is_file() => prefix.parent(),
        _ => None,
    }
}

/// An allowed tree that a rule denies stays read-only, so its exceptions need mounts of their own.
fn exceptions_in_denied_trees(bound: &Bound, needs: &BTreeMap<PathBuf, Need>) -> Vec<PathBuf> {
    let is_denied = |path: &Path| scan::is_write_denied(bound, path);
    let mounted = needs.iter().filter(|(_, need)| **need != Need::Sight).map(|(path, _)| path);
    let staged = scan::existing(bound.write.iter().filter(|entry| entry.is_one_level()), bound);
    let trees: Vec<_> = mounted.chain(&staged).filter(|path| is_denied(path)).collect();
    let exceptions = bound.denies.iter().flat_map(|rule| &rule.except_paths);
    let inside = exceptions.filter(|entry| trees.iter().any(|t| scan::may_lie_below(entry, t)));
    let is_open = |path: &PathBuf| scan::any_matches(&bound.write, path) && !is_denied(path);
    scan::existing(inside, bound).into_iter().filter(is_open).collect()
}

fn can_overlay(handle: &OwnedFd) -> Result<bool> {
    Ok(mounts::kind(handle)? == FileType::Directory && !mounts::is_read_only(handle)?)
}

pub fn is_device(path: &Path) -> bool {
    path.starts_with("/dev") && !path.starts_with("/dev/shm")
}

/// Whether the user could make files in this folder without fence.
pub fn can_fill(folder: &OwnedFd) -> bool {
    let all = Access::READ_OK | Access::WRITE_OK | Access::EXEC_OK;
    rustix::fs::accessat(folder, ".", all, AtFlags::EACCESS).is_ok()
}
