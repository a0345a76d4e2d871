//! Landlock: the allow list for reads, a second wall against writes, and the scopes.

use super::layout::Layout;
use super::{mounts, scan, system};
use crate::spec::Spec;
use ::landlock::{
    ABI, AccessFs, BitFlags, CompatLevel, Compatible, PathBeneath, RulesetAttr, RulesetCreatedAttr,
    Scope,
};
use anyhow::{Context, Result};
use fence_model::Mode;
use rustix::fs::FileType;
use rustix::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

const ASK_VERSION: u32 = 1;
const FIRST_WITH_SCOPES: u32 = 6;
const FIRST_WITH_SOCKET_PATHS: u32 = 9;

pub fn abi() -> io::Result<u32> {
    let no_attributes = std::ptr::null::<u8>();
    // SAFETY: asked for its version, the call reads no memory.
    let result = unsafe {
        libc::syscall(libc::SYS_landlock_create_ruleset, no_attributes, 0usize, ASK_VERSION)
    };
    mounts::checked(result).map(|abi| abi as u32)
}

/// Whether this kernel can keep a session from the host's abstract sockets.
pub fn can_scope_abstract_sockets() -> bool {
    abi().is_ok_and(|abi| abi >= FIRST_WITH_SCOPES)
}

pub struct Ruleset {
    descriptor: OwnedFd,
    /// The scopes, if they are in a layer beneath this one. All of a session's domains share that, so
    /// that its calls can signal each other.
    shared: Option<OwnedFd>,
    scopes: BitFlags<Scope>,
    pub limits_socket_paths: bool,
    pub rules: Rules,
}

/// What a ruleset allows, and below which paths.
#[derive(Clone)]
pub struct Rules(Vec<(PathBuf, BitFlags<AccessFs>)>);

impl Rules {
    fn above(&self, path: &Path) -> BitFlags<AccessFs> {
        let above = self.0.iter().filter(|(tree, _)| path.starts_with(tree));
        above.fold(BitFlags::EMPTY, |all, (_, access)| all | *access)
    }

    /// The rules of `other` that allow more than these do.
    pub fn lacking(&self, other: &Ruleset) -> Vec<(PathBuf, BitFlags<AccessFs>)> {
        let lacks = |(path, access): &&(PathBuf, _)| !self.above(path).contains(*access);
        other.rules.0.iter().filter(lacks).cloned().collect()
    }

    /// Whether to cover this very folder with another would take something away.
    pub fn hangs_on(&self, folder: &Path) -> bool {
        folder.parent().is_some_and(|parent| self.above(parent) != self.above(folder))
    }
}

fn restrict_self(ruleset: &OwnedFd) -> io::Result<()> {
    // The crate's own call sets `no_new_privs`, which a session with `sudo` must not have.
    // SAFETY: the call takes a descriptor and flags.
    let result = unsafe { libc::syscall(libc::SYS_landlock_restrict_self, ruleset.as_raw_fd(), 0) };
    mounts::checked(result).map(drop)
}

/// Any layer forbids moving a file to another folder, unless it says otherwise.
fn scopes_alone(scopes: BitFlags<Scope>) -> Result<OwnedFd> {
    let root = mounts::find("/")?.context("there is no root folder")?;
    let ruleset = ::landlock::Ruleset::default()
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(AccessFs::Refer)?
        .scope(scopes)?
        .create()?
        .add_rule(PathBeneath::new(root, AccessFs::Refer))?;
    Option::from(ruleset).context("the kernel made no ruleset")
}

impl Ruleset {
    /// Rules hold on inodes, so this comes after the last mount.
    pub fn new(spec: &Spec, layout: &Layout) -> Result<Self> {
        let (bound, abi) = (&spec.bound, abi()?);
        // Truncation is left to the mounts: to govern it, Landlock walks the path of every open.
        let level = ABI::V2;
        let limits_reads = bound.mode != Mode::Audit && !scan::reads_everything(bound);
        let read = if limits_reads { AccessFs::from_read(level) } else { BitFlags::EMPTY };
        let mut connect = BitFlags::EMPTY;
        let limits_sockets = bound.mode != Mode::Audit && !bound.any_unix;
        connect.set(AccessFs::ResolveUnix, limits_sockets && abi >= FIRST_WITH_SOCKET_PATHS);
        let write = read | connect | AccessFs::from_write(level);

        let mut scopes = BitFlags::EMPTY;
        if abi >= FIRST_WITH_SCOPES {
            scopes.set(Scope::AbstractUnixSocket, bound.mode != Mode::Audit && !bound.any_abstract);
            scopes.insert(Scope::Signal);
        }
        let mut ruleset = ::landlock::Ruleset::default()
            .set_compatibility(CompatLevel::HardRequirement)
            .handle_access(write)?;
        let shares_scopes = !scopes.is_empty() && !spec.single_command;
        if !scopes.is_empty() && !shares_scopes {
            ruleset = ruleset.scope(scopes)?;
        }
        let mut ruleset = ruleset.create()?;

        let mut grants: Vec<_> = layout.writable().map(|path| (path.to_owned(), write)).collect();
        grants.extend(system::open_paths().map(|path| (path, write)));
        if limits_reads {
            // What a deny rule keeps from being written can still be read.
            let readable = scan::existing(bound.read.iter().chain(&bound.write), bound).into_iter();
            grants.extend(readable.map(|path| (path, read)));
            grants.push((PathBuf::from("/dev"), AccessFs::ReadDir.into()));
        }
        for allowed in bound.unix.iter().filter(|_| !connect.is_empty()) {
            // The socket may be made later, or made anew. The tripwire holds for those beside it.
            let folder = Path::new(allowed.prefix()).ancestors().find(|path| path.is_dir());
            grants.extend(folder.map(|folder| (folder.to_owned(), connect)));
        }
        let mut rules = Vec::new();
        for (path, access) in grants {
            let Some(handle) = mounts::find(&path)? else { continue };
            let access = match mounts::kind(&handle)? {
                FileType::Directory => access,
                FileType::Symlink => continue,
                _ => access & AccessFs::from_file(level),
            };
            ruleset = ruleset
                .add_rule(PathBeneath::new(handle, access))
                .with_context(|| format!("cannot allow {}", path.display()))?;
            rules.push((path, access));
        }
        let descriptor = Option::from(ruleset).context("the kernel made no ruleset")?;
        let shared = shares_scopes.then(|| scopes_alone(scopes)).transpose()?;
        let (limits_socket_paths, rules) = (!connect.is_empty(), Rules(rules));
        Ok(Self { descriptor, shared, scopes, limits_socket_paths, rules })
    }

    pub fn enforce_shared(&self) -> io::Result<()> {
        self.shared.as_ref().map_or(Ok(()), restrict_self)
    }

    pub fn enforce(&self) -> io::Result<()> {
        restrict_self(&self.descriptor)
    }

    pub fn scopes_abstract_sockets(&self) -> bool {
        self.scopes.contains(Scope::AbstractUnixSocket)
    }
}
