//! The narrowest readable policy under which a run is clean.

mod paths;

use super::{Gaps, Judged};
use anyhow::{Result, ensure};
use fence_model::text::printable;
use fence_model::{Entries, Event, Kind};
use fence_policy::judge::{Change, address_entry, event_bytes, path_entry, program_entry};
use fence_policy::requests::{HttpRequest, request_entry};
use fence_policy::{Compiled, Facts, builtin, escape, quoted};
use paths::Paths;
use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

const MAX_ENTRIES: usize = 1_000_000;
const MAX_LISTED_DENIALS: usize = 200;
const MAX_COMMENT_CHARS: usize = 200;

#[derive(Default)]
pub struct Learner {
    read: Paths,
    write: Paths,
    exec: BTreeSet<String>,
    connect: BTreeSet<String>,
    listen: BTreeSet<String>,
    http: BTreeSet<String>,
    /// What the run's user allowed as it went, whether or not it was used.
    granted: Entries,
    /// Each name that was looked up, and whether a connection or a grant shows its port.
    hosts: BTreeMap<String, bool>,
    /// The acts that a deny rule names, each with its rule.
    denied: BTreeSet<(String, String)>,
    /// How many violations those are, listed or not.
    pub denials: u64,
}

impl Learner {
    /// Takes an event as it was judged under the policy to extend.
    pub fn add(&mut self, Judged { event, policy, .. }: &Judged) -> Result<()> {
        let details = event.details();
        if let Some(grant) = details.grant.as_ref().filter(|it| !it.revoke && it.end.is_none()) {
            grant.entries.iter().for_each(|(kind, entry)| self.grant(kind, entry, policy));
        }
        let Some(rule) = event.rule.as_deref().filter(|_| event.is_violation()) else {
            return Ok(());
        };
        if details.revoked.is_some() {
            // The user has said no to it.
        } else if builtin::is_default(rule) {
            self.allow(event, policy, rule);
        } else {
            self.denials = self.denials.saturating_add(event.count);
            if self.denied.len() < MAX_LISTED_DENIALS {
                self.denied.insert((rule.into(), summary(event, policy)));
            }
        }
        let others = self.exec.len()
            + self.connect.len()
            + self.listen.len()
            + self.http.len()
            + self.hosts.len();
        ensure!(
            self.read.len() + self.write.len() + others <= MAX_ENTRIES,
            "the run needs more than {MAX_ENTRIES} entries; allow its widest folder by hand, and give that file as --policy"
        );
        Ok(())
    }

    fn grant(&mut self, kind: Kind, entry: &str, policy: &Compiled) {
        if let (Kind::Connect, Some((host, _port))) = (kind, entry.rsplit_once(':')) {
            self.hosts.insert(host.into(), true);
        }
        let is_plain_path = matches!(kind, Kind::Read | Kind::Write)
            && entry.starts_with('/')
            && escape(entry) == entry;
        let anchored = is_plain_path.then(|| path_entry(policy.bound(), entry.as_bytes()));
        self.granted.add(kind, anchored.as_deref().unwrap_or(entry));
    }

    fn allow(&mut self, event: &Event, policy: &Compiled, rule: &str) {
        let (bound, details) = (policy.bound(), event.details());
        let target = &*event_bytes(event, &event.target);
        let facts = |path: &[u8]| Facts::from(policy.match_path(path));
        match (event.kind, event.target.parse::<SocketAddr>()) {
            (Kind::Read, _) => self.read.add(policy, target, false),
            (Kind::Write, _) if Change::of(&event.op) == Change::MakeFolder => {
                self.write.add_folder(policy, target);
            }
            (Kind::Write, _) => {
                let change = Change::of(&event.op);
                let from = details.from.as_deref().map(|from| event_bytes(event, from));
                let old = from.as_deref().map(|from| (from, change == Change::Rename));
                for (path, goes) in old.into_iter().chain([(target, change == Change::Remove)]) {
                    if !facts(path).is_writable() && !facts(path).is_write_denied() {
                        self.write.add(policy, path, goes);
                    }
                }
            }
            (Kind::Exec, _) => {
                if rule == builtin::DEFAULT_EXEC {
                    self.exec.insert(program_entry(bound, target));
                }
                if !facts(target).is_allowed() {
                    self.read.add(policy, target, false);
                }
            }
            (Kind::Connect, Ok(peer)) => match &details.host {
                _ if details.own => drop(self.connect.insert("self".into())),
                Some(host) => {
                    self.hosts.insert(host.clone(), true);
                    self.connect.insert(format!("{host}:{}", peer.port()));
                }
                None => drop(self.connect.insert(address_entry(peer))),
            },
            (Kind::Connect, Err(_)) => {
                let name = target.strip_prefix(b"unix:").unwrap_or(target);
                self.connect.insert(format!("unix:{}", path_entry(bound, name)));
            }
            (Kind::Dns, _) => {
                self.hosts.entry(event.target.trim_end_matches('.').to_owned()).or_default();
            }
            (Kind::Http, _) => {
                self.http.extend(
                    HttpRequest::parse(&event.target).ok().as_ref().and_then(request_entry),
                );
            }
            (Kind::Listen, Ok(address)) => drop(self.listen.insert(address_entry(address))),
            _ => {}
        }
    }

    /// The policy, as TOML that extends `base`.
    pub fn finish(self, base: &str, gaps: &Gaps) -> String {
        self.finish_over(&[base.to_owned()], gaps)
    }

    pub fn finish_over(mut self, bases: &[String], gaps: &Gaps) -> String {
        let (scratch, write) = self.write.fold().into_iter().partition(|it| paths::is_cache(it));
        let portless = self.hosts.into_iter().filter(|(_, has_port)| !has_port);
        let portless: BTreeSet<String> = portless.map(|(name, _)| name).collect();
        self.connect.extend(portless.iter().cloned());
        let mut lists = [
            ("read", Kind::Read, self.read.fold()),
            ("write", Kind::Write, write),
            ("scratch", Kind::Write, scratch),
            ("exec", Kind::Exec, self.exec),
            ("connect", Kind::Connect, self.connect),
            ("listen", Kind::Listen, self.listen),
            ("http", Kind::Http, fold_requests(self.http)),
        ];
        for (key, kind, entries) in &mut lists {
            let granted = self.granted.iter().filter(|(own, _)| own == kind && *key != "scratch");
            entries.extend(granted.map(|(_, entry)| entry.to_owned()));
        }
        let mut lines = vec![
            "# Learnt from a run. It allows whatever that run tried, so read it before you use it."
                .to_owned(),
            "version = 1".to_owned(),
            format!("extends = [{}]", Vec::from_iter(bases.iter().map(|it| quoted(it))).join(", ")),
        ];
        if lists.iter().any(|(.., entries)| !entries.is_empty()) {
            lines.push("\n[allow]".into());
        }
        for (key, kind, entries) in lists.into_iter().filter(|(.., entries)| !entries.is_empty()) {
            lines.push(format!("{key} = ["));
            lines.extend(entries.iter().map(|entry| {
                match self.granted.iter().any(|it| it == (kind, entry)) {
                    true => format!("  {}, # granted during the run", quoted(entry)),
                    false => list_line(kind, entry, portless.contains(entry)),
                }
            }));
            lines.push("]".into());
        }
        if self.denials > 0 {
            lines.push(
                "\n# Deny rules name these acts, so they are not allowed and remain violations:"
                    .into(),
            );
            lines.extend(self.denied.iter().map(|(rule, act)| comment(&format!("{act} [{rule}]"))));
            lines.extend((self.denied.len() == MAX_LISTED_DENIALS).then(|| comment("and more")));
        }
        if !gaps.is_empty() {
            lines.push("\n# The record is incomplete, so the run may have needed more:".into());
            lines.extend(gaps.lines().map(|line| comment(&line)));
        }
        lines.join("\n") + "\n"
    }
}

/// Many that differ only in their last name become one, with a `*`.
fn fold_requests(entries: BTreeSet<String>) -> BTreeSet<String> {
    const MAX_SIBLINGS: usize = 4;
    let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for entry in &entries {
        groups.entry(entry.rsplit_once('/').map_or("", |it| it.0)).or_default().push(entry.clone());
    }
    let fold = |(above, all): (&str, Vec<_>)| {
        if all.len() > MAX_SIBLINGS { vec![format!("{above}/*")] } else { all }
    };
    groups.into_iter().flat_map(fold).collect()
}

/// The agent chose these names, so one that is no plain entry must not become a pattern.
fn list_line(kind: Kind, entry: &str, lacks_port: bool) -> String {
    let is_network = kind == Kind::Connect && !entry.starts_with("unix:");
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.:[]".contains(c);
    let is_valid = fence_policy::Policy::default().allow(kind, entry).is_ok();
    match quoted(entry) {
        quoted if !is_valid || is_network && !entry.chars().all(is_plain) => {
            format!("  # {quoted} cannot be written as an entry")
        }
        quoted if paths::is_shared(entry) => {
            format!("  {quoted}, # the run needed the folder itself, and this allows all in it")
        }
        quoted if lacks_port => format!("  {quoted}, # only looked up; add its port"),
        quoted => format!("  {quoted},"),
    }
}

fn summary(event: &Event, policy: &Compiled) -> String {
    let act = match event.kind {
        Kind::Read | Kind::Write if event.details().from.is_none() => {
            format!("{} {}", event.kind, path_entry(policy.bound(), event.target.as_bytes()))
        }
        _ => event.act(),
    };
    act.chars().take(MAX_COMMENT_CHARS).collect()
}

fn comment(text: &str) -> String {
    format!("#   {}", printable(text))
}
