//! Changing a bound policy while its session runs.
//!
//! Changes apply in order, so the last one that speaks of an act decides it. None beats a deny rule.

mod check;
mod fold;
mod history;
mod overlap;

pub use history::{History, Step};

use crate::judge::{Act, PeerKind};
use crate::requests::HttpRequest;
use crate::{Context, Glob, HttpPattern, PathPattern, Peer, PeerPattern, Policy, Symlinks};
use anyhow::Result;
use fence_model::Entries;
use overlap::Overlap;
use serde::{Deserialize, Serialize};

/// One grant or revoke, with its session's folders filled in.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Amendment {
    pub number: u32,
    pub revokes: bool,
    /// In nanoseconds since boot.
    pub until: Option<u64>,
    pub patterns: Patterns,
}

/// As in a [`crate::Bound`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Patterns {
    pub read: Vec<PathPattern>,
    pub write: Vec<PathPattern>,
    pub connect: Vec<PeerPattern>,
    pub listen: Vec<PeerPattern>,
    pub http: Vec<HttpPattern>,
    pub unix: Vec<PathPattern>,
    pub abstract_names: Vec<Glob>,
    pub any_unix: bool,
    pub connect_self: bool,
    /// For a revoke: listening on anything but loopback.
    pub public_listeners: bool,
}

impl Patterns {
    pub fn bind(entries: &Entries, context: &Context, links: &impl Symlinks) -> Result<Self> {
        let mut policy = Policy::default();
        entries.iter().try_for_each(|(kind, entry)| policy.allow(kind, entry))?;
        let http =
            std::mem::take(&mut policy.allow.http).into_iter().map(|it| HttpPattern::parse(&it));
        let http = http.collect::<Result<Vec<_>>>()?.concat();
        let bound = policy.bind(context, links)?;
        Ok(Self {
            read: bound.read,
            write: bound.write,
            connect: bound.connect,
            listen: bound.listen,
            http,
            unix: bound.unix,
            abstract_names: bound.abstract_names,
            any_unix: bound.any_unix,
            connect_self: bound.connect_self,
            public_listeners: false,
        })
    }

    /// What `revoke --network` takes away.
    pub fn add_network(&mut self) {
        self.connect.push(PeerPattern { peer: Peer::Any, port: None });
        (self.any_unix, self.public_listeners) = (true, true);
    }

    pub fn has_paths(&self) -> bool {
        !self.read.is_empty() || !self.write.is_empty()
    }

    /// Whether mounts or Landlock have a part in holding it.
    pub fn has_files(&self) -> bool {
        self.has_paths()
            || !self.unix.is_empty()
            || !self.abstract_names.is_empty()
            || self.any_unix
    }

    pub fn covers_a_path_of(&self, other: &Self) -> bool {
        let covers = |own: &[PathPattern], theirs: &[PathPattern]| {
            theirs
                .iter()
                .any(|it| own.iter().any(|own| own == it || own.matches(it.prefix().as_bytes())))
        };
        covers(&self.write, &other.write)
            || covers(&self.write, &other.read)
            || covers(&self.read, &other.read)
            || covers(&self.unix, &other.unix)
    }

    /// Whether to revoke these leaves nothing of a grant.
    fn covers(&self, granted: &Self) -> bool {
        fn all<T: Overlap>(inner: &[T], outer: &[T]) -> bool {
            inner.iter().all(|it| outer.iter().any(|outer| outer.covers(it)))
        }
        let has_sockets = self.any_unix
            || (!granted.any_unix
                && all(&granted.unix, &self.unix)
                && all(&granted.abstract_names, &self.abstract_names));
        let is_public =
            |entry: &PeerPattern| self.public_listeners && entry.on_loopback().is_empty();
        let listen = Vec::from_iter(granted.listen.iter().filter(|it| !is_public(it)).cloned());
        has_sockets
            && all(&granted.read, &self.read)
            && all(&granted.write, &[&*self.read, &self.write].concat())
            && all(&granted.connect, &self.connect)
            && granted.http.iter().all(|it| {
                all(std::slice::from_ref(it), &self.http)
                    || all(std::slice::from_ref(&it.host), &self.connect)
            })
            && all(&listen, &self.listen)
            && (self.connect_self || !granted.connect_self)
    }
}

impl Amendment {
    /// Whether it has a say in this act.
    pub fn concerns(&self, act: &Act) -> bool {
        let own = &self.patterns;
        let any = |list: &[PathPattern], path: &[u8]| list.iter().any(|it| it.matches(path));
        match *act {
            Act::Read { path } | Act::Exec { program: path, .. } => {
                any(&own.read, path) || (!self.revokes && any(&own.write, path))
            }
            Act::Write { path, from, .. } => from
                .into_iter()
                .chain([path])
                .any(|path| any(&own.write, path) || (self.revokes && any(&own.read, path))),
            Act::Connect { standing: PeerKind::Own, .. }
            | Act::ConnectUnix { standing: PeerKind::Own, .. }
                if own.connect_self =>
            {
                true
            }
            Act::Connect { peer, host, .. } => self.peers().any(|it| {
                let has_name = host.is_some_and(|host| it.matches_name(host));
                it.matches_address(peer) || (has_name && it.has_port(peer.port()))
            }),
            Act::ConnectUnix { name, .. } => {
                own.any_unix
                    || any(&own.unix, name)
                    || own.abstract_names.iter().any(|it| it.matches(name))
            }
            Act::Listen { address } => {
                // An entry for loopback covers a bind to every address too.
                let is_widened = |it: &PeerPattern| {
                    address.ip().is_unspecified()
                        && it.has_port(address.port())
                        && !it.on_loopback().is_empty()
                };
                own.listen.iter().any(|it| it.matches_address(address) || is_widened(it))
                    || (own.public_listeners && !address.ip().to_canonical().is_loopback())
            }
            Act::Lookup { name } => self.peers().any(|it| it.matches_name(name)),
            Act::Syscall { .. } | Act::ForeignAbi | Act::RawSocket => false,
        }
    }

    pub fn concerns_request(&self, request: &HttpRequest) -> bool {
        let own = &self.patterns;
        match self.revokes {
            true => {
                own.http.iter().any(|it| it.may_match(request))
                    || own.connect.iter().any(|it| request.is_to(it))
            }
            false => {
                own.http.iter().any(|it| it.matches(request))
                    || own.connect.iter().any(|it| request.is_to(it))
            }
        }
    }

    /// To allow a request opens its host; to revoke one does not close it.
    fn peers(&self) -> impl Iterator<Item = &PeerPattern> {
        let opened = self.patterns.http.iter().filter(|_| !self.revokes).map(|it| &it.host);
        self.patterns.connect.iter().chain(opened)
    }

    /// Whether an earlier change has no more use once this one is made.
    pub fn replaces(&self, earlier: &Self) -> bool {
        let outlasts = self.until.is_none_or(|own| earlier.until.is_some_and(|it| it <= own));
        outlasts
            && match (self.revokes, earlier.revokes) {
                (true, false) => self.until.is_none() && self.patterns.covers(&earlier.patterns),
                // It must stay, in case this one is withdrawn.
                (false, true) => false,
                _ => self.patterns == earlier.patterns,
            }
    }
}
