//! What an agent could do on this machine under a policy. Only names and modes of files are
//! looked at, and the kernel's tables of sockets: nothing is connected to.

mod secrets;
mod sockets;

pub use secrets::Secret;

use crate::dry_run::DryRun;
use fence_model::{Coverage, Mode};
use fence_policy::host::file_kind;
use fence_policy::judge::Judgement;
use fence_policy::{Bound, PathPattern, Peer, PeerPattern, Policy};
use fence_sandbox::confine::can_scope_abstract_sockets;
use serde::Serialize;
use std::collections::BTreeMap;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

#[derive(Debug, Serialize)]
pub struct Reach {
    pub v: u32,
    pub mode: Mode,
    pub workdir: String,
    pub home: String,
    pub readable: Vec<String>,
    pub writable: Vec<Tree>,
    /// Writable too, but nothing there reaches the host.
    pub scratch: Vec<Tree>,
    /// Its user may become root.
    pub sudo: bool,
    /// The temp folders of which a session has its own.
    pub private: Vec<String>,
    /// Files that look like credentials by their name, and that the agent could read.
    pub credentials: Vec<Secret>,
    /// The folders that were searched for those.
    pub searched: Vec<String>,
    /// Why the search may have missed some, or some servers.
    pub gaps: Vec<String>,
    /// Servers on this machine that the agent could reach now.
    pub sockets: Vec<String>,
    /// How many more it could not.
    pub closed_sockets: usize,
    /// The addresses and names that it may connect to.
    pub hosts: Vec<String>,
    pub listen: Vec<String>,
    /// The secret-looking variables that are passed in.
    pub env: Vec<String>,
    pub coverage: BTreeMap<String, Coverage>,
}

#[derive(Debug, Serialize)]
pub struct Tree {
    pub path: String,
    pub exists: bool,
    /// The deny rules that name something in it.
    pub except: Vec<String>,
}

/// The session's user. Even as root it has no capabilities, so a file's mode binds it.
pub struct Identity {
    pub uid: u32,
    pub groups: Vec<u32>,
    /// Unless its policy has `sudo`.
    pub overrides_modes: bool,
}

const READ: u32 = 4;
const WRITE: u32 = 2;
const ENTER: u32 = 1;

impl Identity {
    fn has(&self, right: u32, file: &Metadata) -> bool {
        let is_member = || self.groups.contains(&file.gid());
        let shift = if file.uid() == self.uid { 6 } else { 3 * u32::from(is_member()) };
        self.overrides_modes || file.mode() >> shift & right != 0
    }

    fn may(&self, right: u32, path: &Path) -> bool {
        let has = |right, path: &Path| path.metadata().is_ok_and(|file| self.has(right, &file));
        has(right, path) && path.ancestors().skip(1).all(|folder| has(ENTER, folder))
    }
}

pub fn survey(written: &Policy, dry_run: &DryRun, user: &Identity, search: &[String]) -> Reach {
    let bound = dry_run.policy.bound();
    let root = Identity { uid: 0, groups: Vec::new(), overrides_modes: true };
    let user = if bound.sudo { &root } else { user };
    let mut found = secrets::search(dry_run, user, search);
    let (sockets, closed_sockets) = sockets::survey(dry_run, user, &mut found.gaps);
    let everything = [PathPattern::literal("/")];
    let (read, write) = match bound.mode {
        Mode::Audit => (&everything[..], &everything[..]),
        _ => (&bound.read[..], &bound.write[..]),
    };
    let is_open =
        |tree: &&PathPattern, judgement: Judgement| tree.rest().is_some() || !judgement.stops;
    let readable = read.iter().filter(|tree| is_open(tree, dry_run.read(tree.prefix().as_bytes())));
    let writable =
        write.iter().filter(|tree| is_open(tree, dry_run.write(tree.prefix().as_bytes())));
    let writable = writable.filter(|tree| !bound.scratch.contains(tree));
    Reach {
        v: 1,
        scratch: bound.scratch.iter().map(|tree| describe(bound, tree)).collect(),
        sudo: bound.sudo,
        mode: bound.mode,
        workdir: bound.workdir.clone(),
        home: bound.home.clone(),
        readable: readable.map(PathPattern::to_string).collect(),
        writable: writable.map(|tree| describe(bound, tree)).collect(),
        private: bound.private.clone(),
        credentials: found.secrets,
        searched: found.roots,
        gaps: found.gaps,
        sockets,
        closed_sockets,
        hosts: hosts(dry_run),
        listen: bound.listen.iter().map(PeerPattern::to_string).collect(),
        env: written.allow.env.clone(),
        coverage: fence_policy::coverage(bound, file_kind, can_scope_abstract_sockets(), false),
    }
}

fn describe(bound: &Bound, tree: &PathPattern) -> Tree {
    let is_inside = |denied: &PathPattern| {
        tree.matches(denied.prefix().as_bytes())
            || (denied.rest().is_some() && Path::new(tree.prefix()).starts_with(denied.prefix()))
    };
    let rules = bound.denies.iter().filter(|rule| rule.stops(bound.mode));
    let rules = rules.filter(|rule| rule.read.iter().chain(&rule.write).any(is_inside));
    Tree {
        path: tree.to_string(),
        exists: file_kind(tree.prefix()).is_some(),
        except: rules.map(|rule| rule.id.to_string()).collect(),
    }
}

/// The allow entries, less those that a deny rule closes altogether.
fn hosts(dry_run: &DryRun) -> Vec<String> {
    let bound = dry_run.policy.bound();
    if bound.mode == Mode::Audit {
        return vec!["*".to_owned()];
    }
    let is_open = |entry: &&PeerPattern| match &entry.peer {
        Peer::Host(name) => !dry_run.connect_host(name, entry.port).stops,
        Peer::Range { address, bits: 128 } => {
            !dry_run.connect((*address, entry.port.unwrap_or(0)).into(), None).stops
        }
        _ => true,
    };
    let own = bound.connect_self.then(|| "self".to_owned());
    own.into_iter()
        .chain(bound.connect.iter().filter(is_open).map(PeerPattern::to_string))
        .collect()
}
