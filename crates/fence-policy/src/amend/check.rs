//! Refusing to allow what a deny rule covers, which would do nothing, and warning of what does much.

use super::Patterns;
use super::overlap::Overlap;
use crate::judge::danger;
use crate::{Action, Bound, BoundRule, PathPattern, PeerPattern, builtin, quoted};
use anyhow::{Result, bail};
use fence_model::Kind;

impl Patterns {
    /// `base` is the session's own policy, with no revoke in it.
    pub fn check_against(&self, base: &Bound) -> Result<()> {
        for rule in base.denies.iter().filter(|rule| rule.action != Action::Flag) {
            let Some((kind, entry)) = self.first_under(rule) else { continue };
            let id = &rule.id;
            if builtin::is_reserved(id) {
                let why = rule.reason.as_deref().unwrap_or_default();
                bail!("cannot allow {kind} `{entry}`: the built-in rule `{id}` denies it. {why}");
            }
            bail!(
                "cannot allow {kind} `{entry}`: the rule `{id}` denies it, and a deny wins. A new \
                 session's policy can lift it, with {} = [{}]",
                crate::print::lift_key(id),
                quoted(&entry)
            );
        }
        Ok(())
    }

    /// The host of an `http` entry whose requests the session's gateway does not see.
    pub fn ungated_host(&self, base: &Bound) -> Option<&PeerPattern> {
        let gated = base.gated_hosts();
        self.http.iter().map(|it| &it.host).find(|host| !gated.iter().any(|it| it.covers(host)))
    }

    /// A host of `connect` that takes only the requests which the policy lists.
    pub fn listed_host<'a>(&self, base: &'a Bound) -> Option<&'a PeerPattern> {
        base.listed_hosts.iter().find(|host| self.connect.iter().any(|it| it.covers(host)))
    }

    fn first_under(&self, rule: &BoundRule) -> Option<(Kind, String)> {
        fn under<'a, T: Overlap>(entries: &'a [T], denied: &[T], except: &[T]) -> Option<&'a T> {
            let any = |list: &[T], entry| list.iter().any(|it| it.covers(entry));
            entries.iter().find(|entry| any(denied, entry) && !any(except, entry))
        }
        let path = |kind, entries, denied| {
            under(entries, denied, &rule.except_paths)
                .map(|it: &PathPattern| (kind, it.to_string()))
        };
        let peer = |kind, entries, denied| {
            under(entries, denied, &rule.except_peers).map(|it| (kind, it.to_string()))
        };
        let socket = under(&self.unix, &rule.unix, &rule.except_unix).map(ToString::to_string);
        let name = under(&self.abstract_names, &rule.abstract_names, &rule.except_abstract);
        let socket = socket.or(name.map(|it| it.as_str().to_owned()));
        path(Kind::Read, &self.read, &rule.read)
            .or_else(|| path(Kind::Write, &self.write, &rule.read))
            .or_else(|| path(Kind::Write, &self.write, &rule.write))
            .or_else(|| peer(Kind::Connect, &self.connect, &rule.connect))
            .or_else(|| peer(Kind::Listen, &self.listen, &rule.listen))
            .or_else(|| {
                under(&self.http, &rule.http, &rule.except_http)
                    .map(|it| (Kind::Http, it.to_string()))
            })
            .or_else(|| {
                let hosts = Vec::from_iter(self.http.iter().map(|it| it.host.clone()));
                under(&hosts, &rule.connect, &rule.except_peers)
                    .map(|it| (Kind::Connect, it.to_string()))
            })
            .or(socket.map(|it| (Kind::Connect, format!("unix:{it}"))))
    }

    /// What to allow these would hand over.
    pub fn danger(&self, bound: &Bound) -> Option<&'static str> {
        let sockets = self.unix.iter().map(ToString::to_string);
        let names = self.abstract_names.iter().map(|it| it.as_str().to_owned());
        let mut all = self.write.iter().filter_map(|it| danger::of_write(bound, it));
        all.next()
            .or(self.any_unix.then_some(danger::RUNS_OUTSIDE))
            .or_else(|| sockets.chain(names).find_map(|it| danger::of_socket(it.as_bytes())))
            .or_else(|| self.connect.iter().find_map(danger::of_peer))
    }
}
