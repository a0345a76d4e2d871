//! A policy with one session's folders filled in, its links resolved and the built-ins added.

use super::language::Action;
use super::pattern::{CommandPattern, Glob, HttpPattern, PathPattern, Peer, PeerPattern, Program};
use super::requests::BoundSecret;
use fence_model::Mode;
use serde::{Deserialize, Serialize};
use std::ffi::OsStr;
use std::net::SocketAddr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Bound {
    pub workdir: String,
    pub home: String,
    pub mode: Mode,
    /// The temp folders of which the session has its own.
    pub private: Vec<String>,
    /// The allow lists, without the entries that every policy has.
    pub read: Vec<PathPattern>,
    pub write: Vec<PathPattern>,
    /// Those of `write` that are thrown away.
    pub scratch: Vec<PathPattern>,
    /// The scratch trees that come from `default`. A session starts without one that cannot be made.
    pub spare_scratch: Vec<PathPattern>,
    /// It is attached, so its policy's scratch trees are only readable.
    pub lacks_scratch: bool,
    pub sudo: bool,
    pub quiet_retries: bool,
    pub redacted: Vec<Redacted>,
    /// The settings files that are given whole only because a folder above them is kept.
    pub unredacted: Vec<String>,
    /// The `config` of each shared git folder. The session changes a draft, of which the branches'
    /// settings are kept.
    pub git_settings: Vec<String>,
    pub exec: Vec<CommandPattern>,
    pub connect: Vec<PeerPattern>,
    pub listen: Vec<PeerPattern>,
    /// The sockets that may be connected to, by path and by `@name`.
    pub unix: Vec<PathPattern>,
    pub abstract_names: Vec<Glob>,
    /// `unix:*` is allowed.
    pub any_unix: bool,
    /// Some abstract socket is allowed.
    pub any_abstract: bool,
    pub connect_self: bool,
    /// Their hosts are in `connect` too.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub http: Vec<HttpPattern>,
    /// The hosts that take only the requests in `http`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub listed_hosts: Vec<PeerPattern>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub secrets: Vec<BoundSecret>,
    /// In the order of precedence, so that a rule's index is its rank.
    pub denies: Vec<BoundRule>,
    /// The `unless_allowed` rules, in the same order. They stop nothing by themselves.
    pub fallbacks: Vec<BoundRule>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct BoundRule {
    pub id: Arc<str>,
    pub action: Action,
    pub always: bool,
    pub quiet_probes: bool,
    pub reason: Option<String>,
    pub read: Vec<PathPattern>,
    pub write: Vec<PathPattern>,
    pub exec: Vec<CommandPattern>,
    pub connect: Vec<PeerPattern>,
    pub listen: Vec<PeerPattern>,
    pub unix: Vec<PathPattern>,
    pub abstract_names: Vec<Glob>,
    pub syscalls: Vec<String>,
    /// Exceptions to `read` and `write`.
    pub except_paths: Vec<PathPattern>,
    pub except_exec: Vec<CommandPattern>,
    /// Exceptions to `connect` and `listen`.
    pub except_peers: Vec<PeerPattern>,
    pub except_unix: Vec<PathPattern>,
    pub except_abstract: Vec<Glob>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub http: Vec<HttpPattern>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub except_http: Vec<HttpPattern>,
    pub quiet_for: Vec<Excuse>,
}

/// A file that the session sees without its secrets.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Redacted {
    pub path: String,
    /// To read the real file is a violation, and not merely more than a session is shown.
    pub is_denied: bool,
}

/// Programs whose attempts are routine: on these paths, or if there are none, on anything.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Excuse {
    pub programs: Vec<Program>,
    pub paths: Vec<PathPattern>,
}

impl Bound {
    /// The allowed host names that have no wildcard.
    pub fn exact_hosts(&self) -> Vec<String> {
        let exact = |pattern: &PeerPattern| match &pattern.peer {
            Peer::Host(name) => Some(name.clone()),
            _ => None,
        };
        let mut hosts: Vec<_> = self.connect.iter().filter_map(exact).collect();
        hosts.sort();
        hosts.dedup();
        hosts
    }

    pub fn writes_everything(&self) -> bool {
        any_matches(&self.write, b"/")
    }

    /// Whether reading this real path breaks no rule. It is slower than a compiled policy.
    pub fn allows_read(&self, path: &[u8]) -> bool {
        (any_matches(&self.read, path) || self.lists_for_writing(path))
            && !self.denies.iter().any(|rule| rule.names_read(path))
    }

    /// Likewise for writing it.
    pub fn allows_write(&self, path: &[u8]) -> bool {
        self.lists_for_writing(path) && !self.denies.iter().any(|rule| rule.names_write(path))
    }

    pub(crate) fn lists_for_writing(&self, path: &[u8]) -> bool {
        any_matches(&self.write, path) || self.is_private(path)
    }

    /// The entries of `write` whose changes reach the host.
    pub fn kept(&self) -> impl Iterator<Item = &PathPattern> {
        self.write.iter().filter(|entry| !self.scratch.contains(entry))
    }

    /// Whether a change at `path` is thrown away. The deeper entry wins.
    pub fn is_scratch(&self, path: &[u8]) -> bool {
        let depth = |entry: &PathPattern| entry.depth_in(path);
        let deepest = self.scratch.iter().filter_map(depth).max();
        deepest.is_some() && deepest > self.kept().filter_map(depth).max()
    }

    /// A temp folder of the session's own, for what fence puts there.
    pub fn own_temp(&self) -> &'static str {
        let is_private = |folder: &&str| self.private.iter().any(|private| private == folder);
        ["/dev/shm", "/var/tmp"].into_iter().find(is_private).unwrap_or("/tmp")
    }

    /// Where the draft of one of [`Self::git_settings`] is.
    pub fn draft_of(&self, settings: &str) -> String {
        format!("{}/.fence-git{settings}", self.own_temp())
    }

    pub fn redaction(&self, path: &[u8]) -> Option<&Redacted> {
        self.redacted.iter().find(|it| it.path.as_bytes() == path)
    }

    /// Also denies the files in another home that it denies in its own, if `exists` knows them.
    pub fn guard_home(&mut self, other: &str, exists: impl Fn(&str) -> bool) {
        for rule in &mut self.denies {
            let moved = |entry: &PathPattern| {
                let below =
                    entry.prefix().strip_prefix(&self.home).filter(|it| it.starts_with('/'))?;
                let moved = entry.with_prefix(format!("{other}{below}"));
                let is_needed =
                    [&self.workdir, &self.home].iter().any(|it| moved.matches(it.as_bytes()));
                let is_new =
                    entry.rest().is_none() && !is_needed && !any_matches(&rule.read, moved.stem());
                (is_new && exists(moved.prefix())).then_some(moved)
            };
            let more: Vec<_> = rule.read.iter().filter_map(moved).collect();
            rule.read.extend(more);
        }
    }

    /// Whether a session finds this folder made, because an entry such as `~/a/b/` lies below it.
    pub fn makes_folder(&self, path: &[u8]) -> bool {
        self.above_allowed_folders().any(|above| above == path)
    }

    pub(crate) fn above_allowed_folders(&self) -> impl Iterator<Item = &[u8]> {
        let is_made = |it: &&PathPattern| {
            it.is_folder() || (it.rest().is_none() && self.scratch.contains(it))
        };
        self.write.iter().filter(is_made).flat_map(PathPattern::ancestors)
    }

    /// Whether the session has its own file at `path`, and not the host's.
    pub fn is_private(&self, path: &[u8]) -> bool {
        let holds = |folder: &str| Path::new(OsStr::from_bytes(path)).starts_with(folder);
        self.private.iter().any(|folder| holds(folder)) && !self.real_in_private().any(holds)
    }

    /// The work folder, the home and the allowed paths that lie inside a private temp folder.
    /// They are the host's own, so being there gives no access to them.
    pub fn real_in_private(&self) -> impl Iterator<Item = &str> {
        let allowed = self.read.iter().chain(&self.write).map(PathPattern::prefix);
        [&*self.workdir, &*self.home].into_iter().chain(allowed).filter(|path| {
            let is_inside = |rest: &str| rest.starts_with('/');
            self.private.iter().any(|folder| path.strip_prefix(folder).is_some_and(is_inside))
        })
    }
}

pub(super) fn any_matches(patterns: &[PathPattern], path: &[u8]) -> bool {
    patterns.iter().any(|pattern| pattern.matches(path))
}

impl BoundRule {
    /// Whether it refuses what it names, rather than only report it.
    pub fn stops(&self, mode: Mode) -> bool {
        self.action != Action::Flag && (self.always || mode != Mode::Audit)
    }

    pub fn has_exec(&self) -> bool {
        !self.exec.is_empty()
    }

    /// It names addresses, to connect to or to listen on.
    pub fn has_network(&self) -> bool {
        !self.listen.is_empty() || self.connect.iter().any(|pattern| !pattern.is_name())
    }

    pub fn has_hosts(&self) -> bool {
        self.connect.iter().any(PeerPattern::is_name)
    }

    pub fn names_read(&self, path: &[u8]) -> bool {
        any_matches(&self.read, path) && !any_matches(&self.except_paths, path)
    }

    pub fn names_write(&self, path: &[u8]) -> bool {
        (any_matches(&self.read, path) || any_matches(&self.write, path))
            && !any_matches(&self.except_paths, path)
    }

    /// The folders whose renaming would move a path from under this rule.
    pub fn ancestors(&self) -> impl Iterator<Item = &[u8]> {
        let is_live = |pattern: &&PathPattern| !any_matches(&self.except_paths, pattern.stem());
        self.read.iter().chain(&self.write).filter(is_live).flat_map(PathPattern::ancestors)
    }

    /// `arguments` leaves out the program's name.
    pub fn names_command(&self, program: &[u8], arguments: &[Vec<u8>]) -> bool {
        let any = |list: &[CommandPattern]| list.iter().any(|p| p.matches(program, arguments));
        any(&self.exec) && !any(&self.except_exec)
    }

    pub fn names_peer(&self, peer: SocketAddr) -> bool {
        self.names_address(&self.connect, peer)
    }

    pub fn names_listener(&self, address: SocketAddr) -> bool {
        self.names_address(&self.listen, address)
    }

    fn names_address(&self, denied: &[PeerPattern], address: SocketAddr) -> bool {
        let any = |list: &[PeerPattern]| list.iter().any(|p| p.matches_address(address));
        any(denied) && !any(&self.except_peers)
    }

    /// `name` is a path, or `@` and an abstract name.
    pub fn names_socket(&self, name: &[u8]) -> bool {
        let any = |paths: &[PathPattern], names: &[Glob]| {
            any_matches(paths, name) || names.iter().any(|glob| glob.matches(name))
        };
        any(&self.unix, &self.abstract_names) && !any(&self.except_unix, &self.except_abstract)
    }

    /// Whether `quiet_for` lists this program, for this path if the act has one.
    pub fn excuses(&self, exe: &[u8], path: Option<&[u8]>) -> bool {
        self.quiet_for.iter().any(|Excuse { programs, paths }| {
            (paths.is_empty() || path.is_some_and(|path| any_matches(paths, path)))
                && programs.iter().any(|program| program.matches(exe))
        })
    }
}
