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
    scopes: BitFlags<Scope>,
    pub limits_socket_paths: bool,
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
        if !scopes.is_empty() {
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
        }
        let descriptor = Option::from(ruleset).context("the kernel made no ruleset")?;
        Ok(Self { descriptor, scopes, limits_socket_paths: !connect.is_empty() })
    }

    /// The crate's own call sets `no_new_privs`, which a session with `sudo` must not have.
    pub fn enforce(&self) -> io::Result<()> {
        let ruleset = self.descriptor.as_raw_fd();
        // SAFETY: the call takes a descriptor and flags.
        let result = unsafe { libc::syscall(libc::SYS_landlock_restrict_self, ruleset, 0) };
        mounts::checked(result).map(drop)
    }

    pub fn scopes_abstract_sockets(&self) -> bool {
        self.scopes.contains(Scope::AbstractUnixSocket)
    }
}
