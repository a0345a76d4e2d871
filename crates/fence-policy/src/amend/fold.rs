//! The policy that a session's changes add up to.
//!
//! A revoke removes the entries that it covers. Where it cuts into a wider one, it becomes a deny rule
//! with the id of the `default-*` rule, and later grants become that rule's exceptions.

use super::overlap::Overlap;
use super::{Amendment, Patterns};
use crate::builtin::{DEFAULT_CONNECT, DEFAULT_HTTP, DEFAULT_LISTEN, DEFAULT_READ, DEFAULT_WRITE};
use crate::coverage::{has_paths, has_sockets};
use crate::{Bound, BoundRule, Glob, PathPattern};

impl Bound {
    pub fn amended<'a>(&self, changes: impl IntoIterator<Item = &'a Amendment>) -> Self {
        let mut fold = Fold { base: self, bound: self.clone(), cuts: Vec::new() };
        for change in changes {
            match change.revokes {
                true => fold.revoke(&change.patterns),
                false => fold.allow(&change.patterns),
            }
        }
        let Fold { mut bound, cuts, .. } = fold;
        bound.any_abstract = bound.any_unix || !bound.abstract_names.is_empty();
        // They come last, so that the other rules keep their ranks.
        bound.denies.extend(cuts);
        bound
    }

    /// Whether the two need the same mounts and Landlock rules.
    pub fn has_same_files(&self, other: &Self) -> bool {
        fn files(it: &Bound) -> impl PartialEq {
            let has_files = |it: &&BoundRule| has_paths(it) || has_sockets(it);
            let rules = Vec::from_iter(it.denies.iter().filter(has_files));
            (&it.read, &it.write, &it.unix, &it.abstract_names, it.any_unix, rules)
        }
        let [own, other] = [self, other].map(files);
        own == other
    }

    /// What [`Self::host_rules`] needs of it, before and after [`Self::amended`].
    pub fn for_names(&self) -> Self {
        let rule = |it: &BoundRule| BoundRule {
            action: it.action,
            always: it.always,
            connect: it.connect.clone(),
            except_peers: it.except_peers.clone(),
            ..BoundRule::default()
        };
        let denies = self.denies.iter().filter(|it| !it.connect.is_empty()).map(rule).collect();
        Self { mode: self.mode, connect: self.connect.clone(), denies, ..Self::default() }
    }
}

struct Fold<'a> {
    base: &'a Bound,
    bound: Bound,
    cuts: Vec<BoundRule>,
}

impl Fold<'_> {
    fn allow(&mut self, new: &Patterns) {
        let bound = &mut self.bound;
        add(&mut bound.read, &new.read);
        add(&mut bound.write, &new.write);
        let hosts = Vec::from_iter(new.http.iter().map(|it| it.host.clone()));
        let closed = hosts.iter().filter(|host| !is_covered(*host, &bound.connect));
        add(&mut bound.listed_hosts, &Vec::from_iter(closed.cloned()));
        add(&mut bound.http, &new.http);
        add(&mut bound.connect, &hosts);
        add(&mut bound.connect, &new.connect);
        add(&mut bound.listen, &new.listen);
        add(&mut bound.unix, &new.unix);
        add(&mut bound.abstract_names, &new.abstract_names);
        bound.any_unix |= new.any_unix;
        bound.connect_self |= new.connect_self;
        for cut in &mut self.cuts {
            lift(&mut cut.read, &mut cut.except_paths, &new.read);
            lift(&mut cut.read, &mut cut.except_paths, &new.write);
            lift(&mut cut.write, &mut cut.except_paths, &new.write);
            lift(&mut cut.connect, &mut cut.except_peers, &new.connect);
            lift(&mut cut.http, &mut cut.except_http, &new.http);
            lift(&mut cut.listen, &mut cut.except_peers, &new.listen);
            lift(&mut cut.unix, &mut cut.except_unix, &new.unix);
            lift(&mut cut.abstract_names, &mut cut.except_abstract, &new.abstract_names);
            if new.any_unix {
                (cut.unix, cut.abstract_names) = Default::default();
            }
        }
        self.cuts.retain(has_entries);
    }

    fn revoke(&mut self, gone: &Patterns) {
        let mut cuts = [self.revoke_paths(gone), self.revoke_peers(gone)].concat();
        let is_closed = |it: &crate::HttpPattern| is_covered(&it.host, &gone.connect);
        self.bound.http.retain(|it| !is_covered(it, &gone.http) && !is_closed(it));
        cuts.push((DEFAULT_HTTP, BoundRule { http: gone.http.clone(), ..BoundRule::default() }));
        let rule = |(id, cut): (&str, BoundRule)| BoundRule {
            id: id.into(),
            reason: Some(crate::builtin::REVOKED.into()),
            ..cut
        };
        self.cuts.extend(cuts.into_iter().map(rule).filter(has_entries));
    }

    /// The session's own entries stay, since its mounts and Landlock were made for them.
    fn revoke_paths(&mut self, gone: &Patterns) -> [(&'static str, BoundRule); 2] {
        let (base, bound) = (self.base, &mut self.bound);
        let unwritable = [&*gone.read, &gone.write].concat();
        bound.read.retain(|it| base.read.contains(it) || !is_covered(it, &gone.read));
        bound.write.retain(|it| base.write.contains(it) || !is_covered(it, &unwritable));
        let with_temp = |allowed: Vec<PathPattern>, gone: &[PathPattern]| {
            let in_temp = gone.iter().filter(|it| bound.is_private(it.prefix().as_bytes()));
            shared(gone, &Vec::from_iter(allowed.into_iter().chain(in_temp.cloned())))
        };
        let write = with_temp(bound.write.clone(), &unwritable);
        let read = with_temp([&*bound.read, &bound.write].concat(), &gone.read);
        [
            (DEFAULT_WRITE, BoundRule { write, ..BoundRule::default() }),
            (DEFAULT_READ, BoundRule { read, ..BoundRule::default() }),
        ]
    }

    fn revoke_peers(&mut self, gone: &Patterns) -> [(&'static str, BoundRule); 2] {
        let bound = &mut self.bound;
        bound.connect_self &= !gone.connect_self;
        if gone.any_unix {
            (bound.any_unix, bound.unix, bound.abstract_names) = Default::default();
        }
        if gone.public_listeners {
            bound.listen = bound.listen.iter().flat_map(|it| it.on_loopback()).collect();
        }
        let mut connect = take(&mut bound.connect, &gone.connect);
        // An allowed name opens whatever address it has.
        let behind =
            gone.connect.iter().flat_map(|it| bound.connect.iter().map(|name| it.behind(name)));
        add(&mut connect, &Vec::from_iter(behind.flatten()));
        let mut cut = BoundRule {
            connect,
            unix: take(&mut bound.unix, &gone.unix),
            abstract_names: take::<Glob>(&mut bound.abstract_names, &gone.abstract_names),
            ..BoundRule::default()
        };
        if bound.any_unix {
            (cut.unix, cut.abstract_names) = (gone.unix.clone(), gone.abstract_names.clone());
        }
        let listen = take(&mut bound.listen, &gone.listen);
        [(DEFAULT_CONNECT, cut), (DEFAULT_LISTEN, BoundRule { listen, ..BoundRule::default() })]
    }
}

fn has_entries(rule: &BoundRule) -> bool {
    let BoundRule { read, write, connect, listen, http, unix, abstract_names, .. } = rule;
    read.len()
        + write.len()
        + connect.len()
        + listen.len()
        + http.len()
        + unix.len()
        + abstract_names.len()
        > 0
}

fn is_covered<T: Overlap>(entry: &T, by: &[T]) -> bool {
    by.iter().any(|outer| outer.covers(entry))
}

fn add<T: Overlap>(list: &mut Vec<T>, more: &[T]) {
    for entry in more {
        if !list.contains(entry) {
            list.push(entry.clone());
        }
    }
}

fn shared<T: Overlap>(gone: &[T], allowed: &[T]) -> Vec<T> {
    let mut parts = Vec::new();
    for part in gone.iter().flat_map(|it| allowed.iter().filter_map(|entry| it.shared_with(entry)))
    {
        add(&mut parts, &[part]);
    }
    parts
}

/// Removes the entries that `gone` covers, and gives its share of the others.
fn take<T: Overlap>(allowed: &mut Vec<T>, gone: &[T]) -> Vec<T> {
    allowed.retain(|entry| !is_covered(entry, gone));
    shared(gone, allowed)
}

fn lift<T: Overlap>(denied: &mut Vec<T>, exceptions: &mut Vec<T>, allowed: &[T]) {
    denied.retain(|entry| !is_covered(entry, allowed));
    let cuts_in = |entry: &&T| denied.iter().any(|it| it.shared_with(entry).is_some());
    exceptions.extend(allowed.iter().filter(cuts_in).cloned());
}
