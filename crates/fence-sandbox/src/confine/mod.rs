//! What a session can see and do: its mounts, its Landlock ruleset and its seccomp filters.
//!
//! Every file keeps the name that it has on the host, since the eBPF programs judge by that name.

mod amend;
mod caches;
pub mod container;
mod demote;
mod domain;
mod etc;
pub mod files;
mod git;
mod landlock;
pub mod layers;
mod layout;
pub mod made;
mod masks;
pub mod mounts;
mod named;
mod plan;
mod pnpm;
mod redact;
mod scan;
mod scratch;
mod seeds;
mod usage;
mod walk;

mod mask_watcher;
mod sockets;
mod staged;
mod stubs;
mod support;
mod survey;
mod system;
mod temp;
pub mod user;

pub use landlock::can_scope_abstract_sockets;
pub(crate) use staged::{Conflict, StagedFile, Unsaved};
pub use support::{check_kernel, check_lockdown};

use super::spec::{Account, Spec};
use crate::{privileges, seccomp};
use anyhow::{Context, Result};
use fence_policy::Assessment;
use rustix::thread::CapabilitySet;
use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::time::Instant;

/// A mount namespace that is ready for commands, and the restrictions that each of them gets.
pub struct Confinement {
    account: Account,
    layout: layout::Layout,
    masks: masks::Masks,
    watch: mask_watcher::MaskWatcher,
    /// For later calls.
    ruleset: landlock::Ruleset,
    /// Those that the session's oldest processes have.
    first_rules: landlock::Rules,
    /// How often the ruleset has been replaced.
    pub(crate) domains: u32,
    amends: amend::Amends,
    host_sockets: BTreeSet<PathBuf>,
    filters: seccomp::AgentFilters,
    history_file: PathBuf,
    assessment: Assessment,
    unsaved: Vec<Unsaved>,
    git_settings: Vec<git::Settings>,
    /// Those of them in which a change was undone, and that nobody has been told of.
    undone: Vec<PathBuf>,
    pub(crate) warnings: Vec<String>,
    /// `None` for a single command, which gets a domain of its own.
    domain: Option<domain::Domain>,
    is_tidy: bool,
    usage: Option<usage::Usage>,
    /// For a policy with `sudo`.
    demoter: Option<demote::Demoter>,
}

/// Turns the caller's new mount namespace into the session's.
///
/// The caller is root, and PID 1 of its namespace. Afterwards it too sees only what the session
/// sees, so it must already have opened its cgroups, its state folder and the host's `resolv.conf`.
pub fn enter(spec: &Spec) -> Result<Confinement> {
    check_kernel()?;
    // Not the daemon's, which could close the session's own folders to its user.
    let umask = rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    let confinement = build(spec);
    rustix::process::umask(umask);
    confinement
}

fn build(spec: &Spec) -> Result<Confinement> {
    let filters =
        seccomp::AgentFilters::new(&spec.bound).context("cannot build the syscall filters")?;
    let host_mounts = mounts::table()?;
    let host_sockets = sockets::on_host(&spec.bound)?;
    let replacements = etc::replacements(spec)?;
    let shown = sockets::allowed(&spec.bound, &host_sockets);
    let demoter = spec.bound.sudo.then(demote::Demoter::new);
    let mut warnings =
        user::as_user(&spec.account, || Ok(sockets::live_databases(&spec.bound, &host_sockets)))?;
    let pnpm = user::as_user(&spec.account, || Ok(pnpm::Store::find(spec)))?;
    let mut redactor = redact::Redactor::new(spec);
    redactor.check_whole(&spec.bound.unredacted)?;

    let (mut layout, mut stubs) =
        layout::Layout::build(spec, shown, &replacements, &mut redactor, &host_mounts)?;
    let proc_entries = system::mount_proc(spec.account.uid == 0 || spec.bound.sudo)?;
    if spec.bound.sudo {
        stubs.close_to_root();
    }
    system::cover_kernel_mounts(&host_mounts, &stubs)?;
    let mut masks = masks::Masks::new(spec, stubs, &replacements, redactor, &layout, proc_entries)?;
    let git_settings = git::Settings::all_of(spec);
    masks.drafts = git_settings.iter().map(|it| (it.path.clone(), it.draft.clone())).collect();
    masks.cover_sockets(&host_sockets)?;
    if let Some(failure) = masks.cover().into_iter().next() {
        return Err(failure.error);
    }
    warnings.append(&mut layout.scratch.warnings);
    warnings.extend(masks.redactor.iter().flat_map(|it| it.warnings.iter().cloned()));
    pnpm.inspect(|store| store.name_in_settings(spec));
    if spec.bound.sudo { privileges::limit_gaining() } else { privileges::forbid_gaining() }?;
    let ruleset = landlock::Ruleset::new(spec, &layout).context("cannot set up Landlock")?;

    Ok(Confinement {
        account: spec.account.clone(),
        assessment: survey::assess(&layout, &masks, &ruleset, &[]),
        unsaved: Vec::new(),
        git_settings,
        undone: Vec::new(),
        warnings,
        domain: (!spec.single_command).then(domain::Domain::default),
        is_tidy: false,
        usage: layout.scratch.usage(spec)?,
        demoter,
        layout,
        masks,
        watch: mask_watcher::MaskWatcher::new().context("cannot watch the masked paths")?,
        first_rules: ruleset.rules.clone(),
        domains: 0,
        amends: amend::Amends::default(),
        host_sockets,
        ruleset,
        filters,
        history_file: Path::new(spec.bound.own_temp()).join(".fence-history"),
    })
}

impl Confinement {
    /// Runs `fork`, whose child is to start a command.
    pub(crate) fn fork_for_command<T: Send>(&self, fork: impl FnOnce() -> T) -> Result<T> {
        match &self.domain {
            Some(domain) => domain.run(&self.ruleset, fork),
            None => Ok(fork()),
        }
    }

    /// Makes the calling process the agent, for good. It is the last step before `exec`, in a
    /// process with one thread, and opens no file.
    pub fn restrict_agent(&self) -> Result<()> {
        self.restrict_as(&self.account)
    }

    /// The session's root keeps its rights over files, which it needs before an exec gives it more.
    pub(crate) fn restrict_as(&self, account: &Account) -> Result<()> {
        // Without no_new_privs, the two steps below take a capability.
        let has_sudo = self.demoter.is_some();
        let is_root = has_sudo && account.uid == 0;
        let kept = if is_root { privileges::OVER_FILES } else { CapabilitySet::empty() };
        (!has_sudo).then(|| user::become_user(account, kept)).transpose()?;
        if self.domain.is_none() {
            self.ruleset.enforce().context("cannot enforce the Landlock ruleset")?;
        }
        self.filters.install().context("cannot install the syscall filters")?;
        has_sudo.then(|| user::become_user(account, kept)).transpose().map(drop)
    }

    pub fn redacted_files(&self) -> Vec<String> {
        let changed = self.masks.redactor.iter().flat_map(|it| &it.changed);
        changed.map(|path| path.to_string_lossy().into()).collect()
    }

    /// When [`Self::scratch_overrun`] next has something to do.
    pub fn next_look(&self) -> Option<Instant> {
        self.usage.as_ref().map(|usage| usage.next_look)
    }

    /// The bound that the scratch trees have passed, in bytes.
    pub fn scratch_overrun(&mut self) -> Option<u64> {
        let usage = self.usage.as_mut().filter(|usage| usage.next_look <= Instant::now())?;
        usage.is_exceeded().then_some(usage.limit)
    }

    /// Readable when [`Self::refresh_masks`] has work to do.
    pub fn watch_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.watch.descriptor())
    }

    /// Masks the denied paths that have appeared or been replaced. Until then only the tripwire guards them.
    pub fn refresh_masks(&mut self) {
        if !self.watch.needs_refresh(|path, is_new| self.masks.concerns(path, is_new)) {
            return;
        }
        // Watching comes first, so that no change falls between the two.
        self.follow_masked_paths();
        // A mask that is about to be renewed was missing until now.
        self.lower_coverage(&[]);
        let searched = self.masks.searched.clone();
        let failures = self.masks.cover();
        self.sync_git_settings();
        failures.iter().for_each(|failure| log::warn!("{:#}", failure.error));
        self.lower_coverage(&failures);
        if self.masks.searched != searched {
            self.watch.refresh_soon();
        }
    }

    fn follow_masked_paths(&mut self) {
        if let Err(error) = self.watch.follow(self.masks.folders_to_watch()) {
            log::warn!("cannot watch the masked paths: {error}");
            survey::note_polling(self.masks.bound(), &mut self.assessment);
        }
    }

    fn lower_coverage(&mut self, failures: &[masks::Failure]) {
        let now = survey::assess(&self.layout, &self.masks, &self.ruleset, failures);
        self.assessment.lower_to(&now);
    }

    /// The weakest that each rule has been so far.
    pub(crate) fn assessment(&self) -> &Assessment {
        &self.assessment
    }

    /// Where each mask was laid, by its mount's id.
    pub(crate) fn masks(&self) -> &BTreeMap<u64, PathBuf> {
        &self.masks.laid
    }

    /// Copies the allowed changes in staged folders to the host.
    pub fn sync_back(&mut self) {
        self.unsaved = self.layout.sync_back();
        self.sync_git_settings();
        self.demote(None);
    }

    fn sync_git_settings(&mut self) {
        for settings in &mut self.git_settings {
            let path = settings.path.clone();
            self.unsaved.retain(|it| it.path != path);
            match settings.sync(&self.account) {
                Ok(is_undone) => {
                    self.undone.extend((is_undone && !self.undone.contains(&path)).then_some(path))
                }
                Err(error) => self.unsaved.push(Unsaved { path, cause: format!("{error:#}") }),
            }
        }
    }

    pub(crate) fn take_undone(&mut self) -> Vec<PathBuf> {
        std::mem::take(&mut self.undone)
    }

    /// Whether git must compare less than usual, to take the masked files for unchanged.
    pub(crate) fn has_lookalikes(&self) -> bool {
        self.masks.has_lookalikes
    }

    fn demote(&mut self, heir: Option<&Account>) {
        let Some(demoter) = &self.demoter else { return };
        for path in self
            .layout
            .kept
            .iter()
            .chain(&self.layout.granted)
            .map(PathBuf::as_path)
            .chain(self.layout.writable_in_stages())
        {
            let sweep = || {
                anyhow::Ok(mounts::find(path)?.map(|top| demoter.sweep(&top, heir)).transpose()?)
            };
            if let Err(error) = sweep() {
                let cause = format!("a privileged file may be left there: {error:#}");
                self.unsaved.push(Unsaved { path: path.to_owned(), cause });
            }
        }
    }

    /// What the last [`Self::sync_back`] could not save.
    pub(crate) fn unsaved(&self) -> &[Unsaved] {
        &self.unsaved
    }

    /// Those of them that are files.
    pub(crate) fn unsaved_files(&self) -> Vec<StagedFile> {
        self.unsaved.iter().filter_map(|it| self.layout.staged_file(&it.path)).collect()
    }

    /// The files that the next [`Self::sync_back`] has to save.
    pub(crate) fn changed_files(&self) -> Vec<StagedFile> {
        self.layout.changed_files()
    }

    pub(crate) fn take_conflicts(&mut self) -> Vec<Conflict> {
        self.layout.take_conflicts()
    }

    /// Whether [`Self::finish`] has removed all that was made for the session.
    pub(crate) fn is_tidy(&self) -> bool {
        self.is_tidy
    }

    /// Saves what is staged, and removes the cache folders that were made and not used.
    pub fn finish(&mut self) {
        self.unsaved = self.layout.sync_back();
        self.sync_git_settings();
        self.demote(Some(&self.account.clone()));
        self.is_tidy = self.layout.remove_unused_caches();
    }

    pub fn abstract_sockets_scoped(&self) -> bool {
        self.ruleset.scopes_abstract_sockets()
    }

    /// A `HISTFILE` that ends with the session.
    pub fn history_file(&self) -> &Path {
        &self.history_file
    }
}
