//! Scratch trees: overlays of the session's own, whose layers go with its folder.
//!
//! ```text
//! scratch/N/upper    a layer, in overlayfs's format
//! scratch/N          a tree that the host has nothing in, which needs no overlay
//! ```

use super::layers::{self, Layers, NewLayer, make_folder, mount_overlay};
use super::mounts::{self, NO_EXEC, NO_SETUID, bytes};
use super::seeds::Seeds;
use super::temp;
use super::usage::Usage;
use crate::spec::Spec;
use anyhow::{Context, Result};
use fence_model::text::printable;
use fence_policy::PathPattern;
use rustix::fs::{CWD, Mode, OFlags};
use std::os::fd::OwnedFd;
use std::path::Path;

const FOLDER: &str = "scratch";

#[derive(Default)]
pub struct Scratch {
    on_disk: Option<OwnedFd>,
    /// `default` has scratch trees, and a full disk is no reason to refuse its sessions.
    in_memory: Option<OwnedFd>,
    made: u32,
    /// The layers that are among an ephemeral session's changes.
    diffed: Vec<OwnedFd>,
    pub mount_ids: Vec<u64>,
    pub warnings: Vec<String>,
}

impl Scratch {
    pub fn add(
        &mut self,
        spec: &Spec,
        (path, lower): (&Path, &OwnedFd),
        seeds: &mut Seeds,
        layers: Option<&mut Layers>,
    ) -> Result<OwnedFd> {
        let is_spare = spec.bound.spare_scratch.iter().any(|it| it.matches(bytes(path)));
        let sown = seeds.sown.clone();
        let tree = match layers.filter(|_| !is_spare) {
            Some(layers) => {
                let layer = layers.add_scratch(path)?;
                self.diffed.push(layer.upper.try_clone()?);
                seeds.sow(path, lower, &layer.upper).and_then(|()| mount_overlay(lower, &layer))
            }
            None => self.disk(spec).and_then(|disk| self.make(&disk, path, lower, seeds)),
        };
        let tree = tree.or_else(|error| match is_spare {
            true => self.memory(spec).and_then(|memory| self.make(&memory, path, lower, seeds)),
            false => Err(error),
        });
        let names_it = |it: &PathPattern| {
            it.matches(bytes(path)) && !path.parent().is_some_and(|above| it.matches(bytes(above)))
        };
        let tree = match tree {
            // One of `default`'s, or a mount that merely lies in a scratch tree.
            Err(error) if is_spare || !spec.bound.scratch.iter().any(names_it) => {
                seeds.sown = sown;
                let tree = mounts::read_only_clone(lower)?;
                let name = printable(&path.to_string_lossy()).into_owned();
                self.warnings.push(format!(
                    "{name} is read-only, since it cannot be a scratch tree: {error:#}"
                ));
                return Ok(tree);
            }
            tree => tree.with_context(|| {
                format!("it cannot be a scratch tree with its layer in {}", spec.folder.display())
            })?,
        };
        if spec.bound.sudo {
            mounts::lift(&tree, NO_SETUID)?;
        }
        self.mount_ids.push(mounts::id(&tree)?);
        Ok(tree)
    }

    fn disk(&mut self, spec: &Spec) -> Result<OwnedFd> {
        let folder =
            self.on_disk.take().map_or_else(|| make_folder(&spec.folder.join(FOLDER)), Ok)?;
        Ok(self.on_disk.insert(folder).try_clone()?)
    }

    /// The session's `/dev` will cover it.
    fn memory(&mut self, spec: &Spec) -> Result<OwnedFd> {
        let mount = || {
            let root = temp::bounded_tmpfs(spec, &[("mode", "0700")])?;
            mounts::attach(&root, mounts::open_at(CWD, "/dev/pts", OFlags::PATH)?)?;
            anyhow::Ok(root)
        };
        let root = self.in_memory.take().map_or_else(mount, Ok)?;
        Ok(self.in_memory.insert(root).try_clone()?)
    }

    fn make(
        &mut self,
        base: &OwnedFd,
        path: &Path,
        lower: &OwnedFd,
        seeds: &mut Seeds,
    ) -> Result<OwnedFd> {
        self.made += 1;
        let folder = new_folder(base, &self.made.to_string())?;
        if mounts::list(lower, ".")?.is_empty() {
            layers::take_owner_and_mode(&folder, &rustix::fs::fstat(lower)?)?;
            seeds.note_empty(path);
            let tree = mounts::clone_one(&folder, "")?;
            mounts::lift(&tree, NO_EXEC)?;
            return Ok(tree);
        }
        let layer =
            NewLayer { upper: new_folder(&folder, "upper")?, work: new_folder(&folder, "work")? };
        seeds.sow(path, lower, &layer.upper)?;
        mount_overlay(lower, &layer)
    }

    /// `None` if nothing is on disk.
    pub fn usage(&mut self, spec: &Spec) -> Result<Option<Usage>> {
        let folders: Vec<_> =
            self.on_disk.take().into_iter().chain(self.diffed.drain(..)).collect();
        (!folders.is_empty()).then(|| Usage::new(folders, spec.scratch_bytes)).transpose()
    }
}

fn new_folder(base: &OwnedFd, name: &str) -> rustix::io::Result<OwnedFd> {
    rustix::fs::mkdirat(base, name, Mode::RWXU)?;
    mounts::open_at(base, name, OFlags::RDONLY | OFlags::DIRECTORY)
}
