//! Mounts over the denied paths that exist. Nothing is ever made in the user's tree to hold one.

use super::container::Shared;
use super::etc::Replacement;
use super::layout::Layout;
use super::mounts::{self, DetachedMount, bytes};
use super::redact::Redactor;
use super::stubs::{self, PASSAGE, Stubs};
use super::user::as_user;
use super::{scan, sockets};
use crate::spec::{Account, Spec};
use anyhow::{Context, Result, ensure};
use fence_model::Mode;
use fence_policy::{Bound, BoundRule, PathPattern};
use rustc_hash::FxHashSet;
use rustix::fs::{CWD, FileType, OFlags};
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// How many entries of a denied folder are looked at for its exceptions. The rest stay hidden.
const MAX_SIFTED: usize = 10_000;

pub struct Masks {
    /// `None` in a container, which has many users.
    account: Option<Account>,
    bound: Bound,
    /// The rules on paths that are in force.
    rules: Vec<BoundRule>,
    proc_entries: Vec<PathBuf>,
    stubs: Stubs,
    /// Paths, with the names of the stubs that stand for them.
    replacements: Vec<(PathBuf, String)>,
    /// `None` in a container.
    pub redactor: Option<Redactor>,
    /// The files that are to be redacted, and that no layer has replaced.
    redacted: Vec<PathBuf>,
    /// The files that are to be links to their drafts.
    pub drafts: Vec<(PathBuf, PathBuf)>,
    /// Some mask in the work folder has its file's size and time.
    pub has_lookalikes: bool,
    /// By device and inode. `None` in a container, where no folder is pinned.
    pinned: Option<FxHashSet<(u64, u64)>>,
    shared: Shared,
    /// The folders that were searched for wildcards.
    pub searched: Vec<PathBuf>,
    /// The folders at which the last search gave up.
    pub unsearched: Vec<PathBuf>,
    /// Where each mask was laid, by its mount's id.
    pub laid: BTreeMap<u64, PathBuf>,
    /// The exceptions that show through a mask.
    pub shown: Vec<PathBuf>,
}

/// A path that could not be masked, or a folder above one that could not be pinned.
pub struct Failure {
    pub path: PathBuf,
    pub error: anyhow::Error,
}

impl Masks {
    pub fn new(
        spec: &Spec,
        stubs: Stubs,
        replacements: &[Replacement],
        redactor: Redactor,
        layout: &Layout,
        proc_entries: Vec<PathBuf>,
    ) -> Result<Self> {
        let store = |file: &Replacement| Ok((file.path.clone(), stubs.add_text(&file.text)?));
        let redacted = spec.bound.redacted.iter().map(|it| PathBuf::from(&it.path));
        let redacted = redacted.filter(|path| !layout.sown.contains(path)).collect();
        let unsown = replacements.iter().filter(|it| !layout.sown.contains(&it.path));
        let replacements = unsown.map(store).collect::<Result<_>>()?;
        let mut masks = Self::in_container(&spec.bound, stubs, Shared::default());
        masks.rules.extend(unlisted(&spec.bound, layout, &proc_entries));
        masks.proc_entries = proc_entries;
        let (account, pinned) = (Some(spec.account.clone()), Some(FxHashSet::default()));
        Ok(Self { account, replacements, redactor: Some(redactor), redacted, pinned, ..masks })
    }

    pub(super) fn in_container(bound: &Bound, stubs: Stubs, shared: Shared) -> Self {
        Self {
            account: None,
            replacements: Vec::new(),
            redactor: None,
            redacted: Vec::new(),
            drafts: Vec::new(),
            has_lookalikes: false,
            rules: bound.denies.iter().filter(|rule| rule.stops(bound.mode)).cloned().collect(),
            bound: bound.clone(),
            proc_entries: Vec::new(),
            stubs,
            pinned: None,
            shared,
            searched: Vec::new(),
            unsearched: Vec::new(),
            laid: BTreeMap::new(),
            shown: Vec::new(),
        }
    }

    pub fn bound(&self) -> &Bound {
        &self.bound
    }

    pub fn stubs(&self) -> &Stubs {
        &self.stubs
    }

    /// Whether it shows a file of fence's making at `path`.
    pub fn replaces(&self, path: &Path) -> bool {
        self.replacements.iter().any(|it| it.0 == path) || self.redacted.iter().any(|it| it == path)
    }

    /// Takes an amended policy, and gives the masks that must go before [`Self::cover`] lays any anew.
    pub fn amend(&mut self, bound: &Bound, base: &Bound, layout: &Layout) -> Vec<PathBuf> {
        let stopping = bound.denies.iter().filter(|rule| rule.stops(bound.mode)).cloned();
        let rules = Vec::from_iter(stopping.chain(unlisted(bound, layout, &self.proc_entries)));
        let old = std::mem::replace(&mut self.rules, rules);
        self.bound = bound.clone();
        let names = |rule: &BoundRule, path: &Path| {
            rule.names_read(bytes(path)) || rule.names_socket(bytes(path))
        };
        // The exceptions in it, for each rule that denies it.
        let terms = |rules: &[BoundRule], path: &Path| {
            let exceptions = |rule: &BoundRule| {
                Vec::from_iter(
                    rule.except_paths.iter().filter(|it| scan::may_lie_below(it, path)).cloned(),
                )
            };
            Vec::from_iter(rules.iter().filter(|rule| names(rule, path)).map(exceptions))
        };
        let is_outdated = |path: &&PathBuf| {
            // Processes may be in what shows through the mask on a temp folder's unlisted files.
            let is_revoked = old.iter().any(|rule| !rule.id.is_empty() && names(rule, path));
            let is_in_use = !is_revoked && self.shown.iter().any(|it| it.starts_with(path));
            let is_stub = || {
                mounts::find(path).ok().flatten().is_some_and(|it| self.stubs.holds(it) == Ok(true))
            };
            !base.denies.iter().any(|rule| names(rule, path))
                && terms(&old, path) != terms(&self.rules, path)
                && !is_in_use
                && !self.replaces(path)
                && is_stub()
        };
        let outdated = BTreeSet::from_iter(self.laid.values().filter(is_outdated).cloned());
        self.laid.retain(|_, path| !outdated.contains(path));
        self.shown.retain(|path| !path.ancestors().any(|above| outdated.contains(above)));
        outdated.into_iter().rev().collect()
    }

    pub fn cover_sockets(&self, on_host: &BTreeSet<PathBuf>) -> Result<()> {
        for path in on_host.iter().filter(|path| !sockets::may_connect(&self.bound, path)) {
            if let Some(socket) = mounts::find(path)?
                && !self.stubs.holds(&socket)?
            {
                let hidden = self.stubs.hide(&socket).map_err(Into::into);
                unless_gone(hidden).with_context(|| format!("cannot mask {}", path.display()))?;
            }
        }
        Ok(())
    }

    /// Masks every denied path that is not masked yet.
    pub fn cover(&mut self) -> Vec<Failure> {
        let found = scan::search(self.patterns(), &self.bound);
        (self.searched, self.unsearched) = (found.searched, found.unsearched);
        let others = self.replacements.iter().map(|(path, _)| &**path).chain(self.sockets());
        let mut paths = found.paths;
        paths.extend(others.map(Path::to_owned).chain(self.redacted.iter().cloned()));
        let mut failures = Vec::new();
        let mut note = |step: &str, path: PathBuf, result| {
            if let Err(error) = unless_gone(result) {
                let error = error.context(format!("cannot {step} {}", path.display()));
                failures.push(Failure { path, error });
            }
        };
        for path in paths {
            let covered = match self.shared.holds(&path) && path.symlink_metadata().is_ok() {
                true => Err(anyhow::anyhow!("its mount has shared propagation")),
                false => self.cover_one(&path),
            };
            note("mask", path, covered);
        }
        let pinning = self.rules.iter().filter(|_| self.pinned.is_some());
        let ancestors = pinning.flat_map(BoundRule::ancestors);
        let ancestors: BTreeSet<PathBuf> =
            ancestors.map(|path| OsStr::from_bytes(path).into()).collect();
        for path in ancestors {
            let pinned = self.pin(&path);
            note("pin", path, pinned);
        }
        failures
    }

    fn patterns(&self) -> impl Iterator<Item = &PathPattern> {
        self.rules.iter().flat_map(|rule| rule.read.iter().chain(&rule.write))
    }

    /// The denied sockets that are named without a wildcard.
    fn sockets(&self) -> impl Iterator<Item = &Path> {
        let denied = self.rules.iter().flat_map(|rule| &rule.unix);
        denied.filter(|entry| entry.rest().is_none()).map(|entry| Path::new(entry.prefix()))
    }

    fn is_read_denied(&self, path: &Path) -> bool {
        self.rules.iter().any(|rule| rule.names_read(bytes(path)))
    }

    fn cover_one(&mut self, path: &Path) -> Result<()> {
        let Some(target) = mounts::find(path)? else { return Ok(()) };
        if self.stubs.holds(&target)? {
            return Ok(());
        }
        let kind = mounts::kind(&target)?;
        let is_redacted = self.redacted.iter().any(|it| it == path);
        let is_hidden = self.is_read_denied(path)
            || is_redacted
            || (kind == FileType::Socket && sockets::is_denied(&self.bound, path));
        let replacement = self.replacements.iter().find(|(replaced, _)| replaced == path);
        if let Some((_, stub)) = replacement.filter(|_| !is_hidden) {
            return Ok(self.stubs.lay(stub, &target)?);
        }
        if !is_hidden
            && (!scan::is_write_denied(&self.bound, path) || mounts::is_read_only(&target)?)
        {
            return Ok(());
        }
        ensure!(path.parent().is_some(), "a rule cannot deny all of `/`; use the allow lists");
        let redactor = self.redactor.as_mut().filter(|_| is_redacted);
        let copy = redactor.map(|it| it.copy_of(path)).transpose()?.flatten();
        match kind {
            _ if let Some(copy) = copy => {
                self.stubs.lay(&self.stubs.add_redacted(&copy)?, &target)?
            }
            FileType::RegularFile
                if let Some((_, draft)) = self.drafts.iter().find(|it| it.0 == path) =>
            {
                self.stubs.lay(&self.stubs.add_link(draft)?, &target)?
            }
            FileType::RegularFile
                if is_hidden && self.account.is_some() && path.starts_with(&self.bound.workdir) =>
            {
                self.stubs.lay(&self.stubs.add_lookalike(&target)?, &target)?;
                self.has_lookalikes = true;
            }
            FileType::Directory if is_hidden && self.may_hold_exception(path) => {
                self.sift(path, &target)?
            }
            // What a link leads to has a mask of its own.
            _ if is_hidden && kind != FileType::Symlink && !self.is_open_socket(path, kind) => {
                self.stubs.hide(&target)?
            }
            _ if mounts::is_read_only(&target)? => return Ok(()),
            _ => self.freeze(path, &target)?,
        }
        if let Some(mask) = mounts::find(path)?
            && mounts::is_mount_root(&mask)?
        {
            self.laid.insert(mounts::id(mask)?, path.to_owned());
        }
        Ok(())
    }

    fn may_hold_exception(&self, folder: &Path) -> bool {
        let leads_in =
            |patterns: &[PathPattern]| patterns.iter().any(|p| scan::may_lie_below(p, folder));
        let mut denying = self.rules.iter().filter(|rule| rule.names_read(bytes(folder)));
        denying.all(|rule| leads_in(&rule.except_paths)) || leads_in(&self.bound.unix)
    }

    /// An allowed socket, such as ssh-agent's, may lie in a denied folder of keys.
    fn is_open_socket(&self, path: &Path, kind: FileType) -> bool {
        kind == FileType::Socket
            && scan::any_matches(&self.bound.unix, path)
            && sockets::may_connect(&self.bound, path)
    }

    /// Covers a folder with an overlay of stubs, in which only the exceptions are real.
    fn sift(&mut self, path: &Path, target: &OwnedFd) -> Result<()> {
        // With root's rights, an exception would open a way into a folder that is closed to the user.
        let entries = match &self.account {
            Some(account) => as_user(account, || Ok(self.entries_below(path)))?,
            None => self.entries_below(path),
        };
        if entries.iter().all(|(.., shown)| shown.is_none()) {
            return Ok(self.stubs.hide(target)?);
        }
        let (name, overlay) = self.stubs.add(FileType::Directory, PASSAGE)?;
        let mut detached = Vec::new();
        for (entry, kind, shown) in entries {
            let is_passage = kind == FileType::Directory && self.may_hold_exception(&entry);
            let mode = if is_passage { PASSAGE } else { rustix::fs::Mode::empty() };
            stubs::make_node(&overlay, entry.strip_prefix(path)?, kind, mode)?;
            if let Some(handle) = shown {
                detached.push(DetachedMount { path: entry, tree: mounts::clone_tree(handle)? });
            }
        }
        self.stubs.lay(&name, target)?;
        self.show(detached)
    }

    /// What lies in `top` and on the way to its exceptions, with a handle on each exception.
    fn entries_below(&self, top: &Path) -> Vec<(PathBuf, FileType, Option<OwnedFd>)> {
        let (mut entries, mut pending) = (Vec::new(), vec![top.to_owned()]);
        while entries.len() < MAX_SIFTED
            && let Some(folder) = pending.pop()
        {
            for (name, listed_kind) in mounts::list(CWD, &folder).unwrap_or_default() {
                let path = folder.join(name);
                let is_shown =
                    !self.is_read_denied(&path) || self.is_open_socket(&path, listed_kind);
                if !is_shown && listed_kind == FileType::Directory && self.may_hold_exception(&path)
                {
                    pending.push(path.clone());
                }
                let handle = is_shown.then(|| mounts::open_at(CWD, &path, OFlags::PATH).ok());
                entries.push((path, listed_kind, handle.flatten()));
            }
        }
        entries
    }

    /// Makes a tree read-only, but for the exceptions in it.
    fn freeze(&mut self, path: &Path, target: &OwnedFd) -> Result<()> {
        let exceptions = self.rules.iter().flat_map(|rule| &rule.except_paths);
        let exceptions = exceptions.filter(|pattern| scan::may_lie_below(pattern, path));
        let mut detached = Vec::new();
        for kept in scan::existing(exceptions, &self.bound) {
            if kept.starts_with(path)
                && !scan::is_write_denied(&self.bound, &kept)
                && let Some(handle) = mounts::find(&kept)?
            {
                detached.push(DetachedMount { path: kept, tree: mounts::clone_tree(handle)? });
            }
        }
        mounts::attach(mounts::read_only_clone(target)?, target)?;
        self.show(detached)
    }

    fn show(&mut self, exceptions: Vec<DetachedMount>) -> Result<()> {
        for DetachedMount { path, tree } in exceptions {
            mounts::attach(tree, mounts::open_at(CWD, &path, OFlags::PATH)?)?;
            self.shown.push(path);
        }
        Ok(())
    }

    fn pin(&mut self, path: &Path) -> Result<()> {
        let Some(parent) = path.parent().map(mounts::find).transpose()?.flatten() else {
            return Ok(());
        };
        if !mounts::is_read_only(parent)?
            && let Some(target) = mounts::find(path)?
            && !mounts::is_mount_root(&target)?
        {
            let stat = rustix::fs::fstat(&target)?;
            let pinned = self.pinned.get_or_insert_default();
            if !pinned.contains(&(stat.st_dev, stat.st_ino)) {
                self.stubs.pin(&target)?;
                pinned.insert((stat.st_dev, stat.st_ino));
            }
        }
        Ok(())
    }

    /// Whether something new at `path` could need a mask, or a name that is gone could have had one
    /// that a rule's coverage rests on.
    pub fn concerns(&self, path: &Path, is_new: bool) -> bool {
        // Every new name could lead to a match of `**`, which would mean a search for each.
        let leads_on = |pattern: &PathPattern| {
            !scan::is_unbounded(pattern) && pattern.may_match_in(bytes(path)) && path.is_dir()
        };
        self.named().any(|named| named.starts_with(path))
            || (is_new && self.patterns().any(|it| it.matches(bytes(path)) || leads_on(it)))
    }

    /// The paths that are masked by name, and the folders from which wildcards start.
    fn named(&self) -> impl Iterator<Item = &Path> {
        let denied = self.patterns().map(|pattern| Path::new(pattern.prefix()));
        denied.chain(self.sockets()).chain(self.replacements.iter().map(|(path, _)| &**path))
    }

    /// The folders in which a denied path could appear, the most likely first.
    pub fn folders_to_watch(&self) -> Vec<&Path> {
        let above: BTreeSet<_> = self.named().flat_map(|path| path.ancestors().skip(1)).collect();
        above.into_iter().chain(self.searched.iter().map(PathBuf::as_path)).collect()
    }
}

/// Landlock allows all that is below an allowed folder. So under an allow list for reads, the
/// host's files that show in `/proc` or in a temp folder are denied by a rule of their own.
fn unlisted(bound: &Bound, layout: &Layout, proc_entries: &[PathBuf]) -> Option<BoundRule> {
    if bound.mode == Mode::Audit || scan::reads_everything(bound) {
        return None;
    }
    let in_temp = bound.real_in_private().filter(|path| !layout.is_staged(Path::new(path)));
    let paths = in_temp.chain(proc_entries.iter().filter_map(|path| path.to_str()));
    Some(BoundRule {
        read: paths.map(PathPattern::literal).collect(),
        except_paths: [&*bound.read, &bound.write].concat(),
        ..BoundRule::default()
    })
}

/// What the host has just removed needs no mask.
fn unless_gone(result: Result<()>) -> Result<()> {
    result.or_else(|error| match error.downcast_ref() {
        Some(&rustix::io::Errno::NOENT) => Ok(()),
        _ => Err(error),
    })
}
